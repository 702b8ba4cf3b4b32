"""Random points in the plane (Taraldsen & Lindqvist, equation 17).

One coordinate is generated first, and the other is regressed on it. Names here are for y on x;
for x on y the two letters are exchanged.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.distributions.standard import is_standard_normal
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import check_between
from numpyro_fiducial.models import ready
from numpyro_fiducial.models.binormal import correlation_law, sample_correlation
from numpyro_fiducial.models.location import Report, observe_report, solve_report
from numpyro_fiducial.numerics.arrays import library_of
from numpyro_fiducial.primitives import observe

MOMENT_FORM = ("mu_x", "mu_y", "sigma_x", "sigma_y", "rho")
REGRESSION_FORM = ("mu_x", "sigma_x", "slope", "intercept", "sigma")
# The components of the other form from which each is computed.
_SOURCES = {
    "slope": ("rho", "sigma_x", "sigma_y"),
    "intercept": MOMENT_FORM,
    "sigma": ("rho", "sigma_y"),
    "mu_y": ("intercept", "slope", "mu_x"),
    "sigma_y": ("slope", "sigma_x", "sigma"),
    "rho": ("slope", "sigma_x", "sigma"),
}


def _complete(values: Mapping[str, Any]) -> dict[str, Any]:
    """All eight components, from the five of either form."""
    mu_x, sigma_x = values["mu_x"], values["sigma_x"]
    if "rho" in values:
        rho, sigma_y = values["rho"], values["sigma_y"]
        slope, sigma = rho * sigma_y / sigma_x, ready.complement(rho) * sigma_y
        return {
            **values,
            "slope": slope,
            "intercept": values["mu_y"] - slope * mu_x,
            "sigma": sigma,
        }
    mu_y = values["intercept"] + values["slope"] * mu_x
    sigma_y = library_of(sum(values.values())).hypot(values["slope"] * sigma_x, values["sigma"])
    return {**values, "mu_y": mu_y, "sigma_y": sigma_y, "rho": values["slope"] * sigma_x / sigma_y}


def _checked(name: str, value: Any) -> float:
    limits = {"rho": (-1, 1), "sigma": (0,)}.get(name.partition("_")[0], ())
    return check_between(name, value, *limits)


def _unknown(name: str) -> Any:
    if name == "rho":
        return ready.correlation_unknown()
    return ready.positive(name) if name.startswith("sigma") else numpyro.param(name, 0.0)


def _statistics(x: Any, y: Any) -> dict[str, Any]:
    """The sufficient statistics under Gaussian noise."""
    report, (mean_y, rise) = Report.of(x), ready.centred(y)
    run = ready.centred(x)[1]
    slope = (run / ready.norm(run) * rise).sum() / ready.norm(run)
    return {
        "mean_first": report.mean,
        "se_first": report.se,
        "mean_second": mean_y,
        "fitted_slope": slope,
        "residual": ready.norm(rise - slope * run),
    }


class _Plane(ready.ReadyModel):
    def __init__(self, noise: list[dist.Distribution], order: str, known: dict[str, float]) -> None:
        self.noise, self.order = noise, order
        self.known = {self._named(name): value for name, value in known.items()}
        self.form = MOMENT_FORM if self.known.keys() <= set(MOMENT_FORM) else REGRESSION_FORM
        if not self.known.keys() < set(self.form):
            forms = [list(map(self._named, form)) for form in (MOMENT_FORM, REGRESSION_FORM)]
            raise FiducialError(
                f"`known` must hold some but not all of {forms[0]}, or of {forms[1]}; got "
                f"{list(known)}."
            )
        self.closed_form = not known and all(map(is_standard_normal, noise))

        def plane(x: Any = None, y: Any = None, *, size: int | None = None) -> None:
            points, theta = {"x": x, "y": y}, self._components()
            first, second = order[0], order[1]
            with ready.rows(points, size):
                u, v = self._draw_noise()
                observe(first, theta["mu_x"] + theta["sigma_x"] * u, obs=points[first])
                spread = theta["slope"] * theta["sigma_x"] * u + theta["sigma"] * v
                observe(second, theta["mu_y"] + spread, obs=points[second])

        def statistics(observed: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
            return _statistics(*(observed[name] for name in order))

        if self.closed_form:
            super().__init__(plane, reduced=(statistics, self._reduced), solve=self._solve_reduced)
        else:
            super().__init__(plane)

    def simulate(
        self, rng_key: Any, params: Mapping[str, Any], /, *args: Any, **kwargs: Any
    ) -> dict[str, np.ndarray]:
        """One set of points. With nothing known, `params` may be in either form."""
        regression = set(map(self._named, REGRESSION_FORM))
        if not self.known and isinstance(params, Mapping) and params.keys() == regression:
            theta = _complete({self._named(n): _checked(n, value) for n, value in params.items()})
            params = {self._named(name): theta[name] for name in MOMENT_FORM}
        return super().simulate(rng_key, params, *args, **kwargs)

    def _named(self, name: str) -> str:
        """Translate between the names for y on x and the user's, in either direction."""
        stem, _, letter = name.partition("_")
        return f"{stem}_{self.order['xy'.index(letter)]}" if letter in ("x", "y") else name

    def _components(self) -> dict[str, Any]:
        unknowns = {n: _unknown(self._named(n)) for n in self.form if n not in self.known}
        theta = _complete(unknowns | self.known)
        # What the known components fix by themselves is no variable.
        fixed = set(self.known)
        for name, sources in _SOURCES.items():
            if name not in self.form and not fixed.issuperset(sources):
                numpyro.deterministic(self._named(name), theta[name])
        return theta

    def _draw_noise(self) -> tuple[Any, Any]:
        if len(self.noise) == 1:
            pair = numpyro.sample("uv", self.noise[0])
            return pair[..., 0], pair[..., 1]
        return numpyro.sample("u", self.noise[0]), numpyro.sample("v", self.noise[1])

    def _reduced(self, x: Any = None, *_: Any, **__: Any) -> None:
        theta, n = self._components(), float(len(x))
        z, chi2 = observe_report(
            theta["mu_x"], theta["sigma_x"], Report(None, None, n - 1), "_first"
        )
        lift, tilt = (numpyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("lift", "tilt"))
        scatter = numpyro.sample("scatter", dist.Chi2(n - 2))
        slope, sigma, sigma_x = theta["slope"], theta["sigma"], theta["sigma_x"]
        observe("mean_second", theta["mu_y"] + (slope * sigma_x * z + sigma * lift) / n**0.5)
        observe("fitted_slope", slope + sigma * tilt / (sigma_x * jnp.sqrt(chi2)))
        observe("residual", sigma * jnp.sqrt(scatter))

    def _solve_reduced(self, noise: Any, observed: Any, x: Any = None, *_: Any, **__: Any) -> Any:
        n = float(len(x))
        mu_x, sigma_x = solve_report(noise, observed, n - 1, "_first").values()
        sigma = observed["residual"] / jnp.sqrt(noise["scatter"])
        run = observed["se_first"] * (n * (n - 1)) ** 0.5
        slope = observed["fitted_slope"] - sigma * noise["tilt"] / run
        centre = observed["mean_second"] - sigma * noise["lift"] / n**0.5
        values = mu_x, sigma_x, slope, centre - slope * observed["mean_first"], sigma
        theta = _complete(dict(zip(REGRESSION_FORM, values, strict=True)))
        theta["mu_y"] = centre + slope * (mu_x - observed["mean_first"])
        return {self._named(name): theta[name] for name in MOMENT_FORM}

    def _declare(self, x: Any = None, y: Any = None, **_: Any) -> Declared:
        ready.check_points(x, y, 1)
        if not self.closed_form:
            # With independent noise the second equation is a regression, whatever the first.
            separate = len(self.noise) == 2 and self.known.keys() <= {"mu_x", "sigma_x"}
            return Declared(guarantees={"intercept": "exact"} if separate else {})
        first, second = (np.atleast_1d({"x": x, "y": y}[name]) for name in self.order)
        n = len(first)
        rho = correlation_law(sample_correlation(first, second), n)
        mean_x, se_x, mean_y, slope, residual = _statistics(first, second).values()
        spread, run = residual / np.sqrt(n - 2), se_x * np.sqrt(n * (n - 1))
        leverage = np.hypot(n**-0.5, mean_x / run)
        laws = Report(mean_x, se_x, n - 1).laws(f"_{self.order[0]}") | {
            "rho": rho,
            "slope": Law("t", (n - 2,), slope, spread / run),
            "intercept": Law("t", (n - 2,), mean_y - slope * mean_x, spread * leverage),
            "sigma": ready.scale_law(residual, n - 2),
        }
        mu_y, sigma_y = self._named("mu_y"), self._named("sigma_y")
        declared = ready.declare("conditional", laws, {mu_y: "approximate", sigma_y: "approximate"})
        moments = {mu_y: np.array([-1.0, n - 2]), sigma_y: np.array([-np.inf, n - 2])}
        return declared._replace(moments={**declared.moments, **moments})


@ready.constructor
def plane(
    noise: Any = None, regress: str = "y_on_x", known: Mapping[str, float] | None = None
) -> ready.ReadyModel:
    """Random points: ``x = mu_x + sigma_x * u`` and ``y = intercept + slope * x + sigma * v``.

    The data are `x` and `y`. The variables are those five, with `mu_y`, `sigma_y` and `rho`;
    the known ones are left out.

    Parameters
    ----------
    noise
        The law of both u and v, a pair of laws, or one bivariate law. By default standard normal.
    regress
        ``"y_on_x"`` gives the posterior under the paper's prior 20. ``"x_on_y"`` exchanges the
        coordinates, so that `slope`, `intercept` and `sigma` describe x, and gives prior 19.
    known
        Values by name, from ``(mu_x, mu_y, sigma_x, sigma_y, rho)`` or else from
        ``(mu_x, sigma_x, slope, intercept, sigma)``. The unknowns are the rest of the first of
        these lists that holds them all.
    """
    if regress not in ("y_on_x", "x_on_y"):
        raise FiducialError(f'`regress` must be "y_on_x" or "x_on_y"; got {regress!r}.')
    if isinstance(noise, dist.Distribution) and noise.event_shape == noise.shape() == (2,):
        laws = [noise]
    else:
        pair = noise if isinstance(noise, tuple | list) and len(noise) == 2 else (noise, noise)
        laws = [ready.noise_law(law) for law in pair]
    values = {name: _checked(name, value) for name, value in (known or {}).items()}
    return _Plane(laws, "xy" if regress == "y_on_x" else "yx", values)
