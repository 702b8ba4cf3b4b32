"""Three models for a binormal correlation (Taraldsen & Lindqvist, sections 3.1 and 4)."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fiducial.distributions.correlation import solve_elfving
from numpyro_fiducial.distributions.laws import Law, solve_basu
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.problem import Declared, Problem, with_statistics
from numpyro_fiducial.inputs import check_count, clean
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.models import ready
from numpyro_fiducial.numerics.arrays import library_of
from numpyro_fiducial.primitives import observe


def sample_correlation(x: Any, y: Any) -> float:
    """The sample correlation; 1 or -1 for points on a line, to within rounding."""
    first, second = ready.centred(x)[1], ready.centred(y)[1]
    if not (first.any() and second.any()):
        return 1.0
    first, second = first / ready.norm(first), second / ready.norm(second)
    # Unlike the inner product of the two, this keeps the digits of 1 - |r|.
    together, apart = ((first + second) ** 2).sum(), ((first - second) ** 2).sum()
    return float(1 - apart / 2 if together > apart else together / 2 - 1)


def correlation_law(r: Any, n: Any) -> Law:
    """Equation 1, for data that allow it."""
    if n < 3:
        raise FiducialError(
            f"A correlation needs at least three points, and there are {n:g}: any two lie on a "
            "line. Add points."
        )
    if not abs(r) < 1:
        raise FiducialError(
            f"The sample correlation `r` is {r:g}, and must lie strictly between -1 and 1. Points "
            "that lie on a line, or have constant `x` or `y`, give no fiducial. Add points."
        )
    return Law("correlation", (r, n))


def _elfving(r: Any = None, n: Any = None) -> None:
    rho = ready.correlation_unknown()
    m1 = numpyro.sample("m1", dist.Chi2(n - 1))
    m2 = numpyro.sample("m2", dist.Chi2(n - 2))
    m3 = numpyro.sample("m3", dist.Normal(0.0, 1.0))
    numerator = jnp.sqrt(m1) * rho - m3 * ready.complement(rho)
    observe("r", numerator / jnp.hypot(numerator, jnp.sqrt(m2) * ready.complement(rho)), obs=r)


def _points_to_r(
    x: Any = None, y: Any = None, *, r: Any = None, n: Any = None, size: Any = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    n = size if n is None else n
    if x is None and y is None and n is not None and np.ndim(r) == 0:
        return {"r": r, "n": float(check_count("n", n))}, {}
    if x is None or y is None or r is not None or n is not None:
        raise FiducialError("Pass either the points, as `x` and `y`, or one `r` and its `n`.")
    x, y = clean("x", x), clean("y", y)
    ready.check_points(x, y, 1)
    return {"r": sample_correlation(np.atleast_1d(x), np.atleast_1d(y)), "n": float(np.size(x))}, {}


class _Correlation(ready.ReadyModel):
    def __init__(self) -> None:
        def solve(noise: Any, observed: Any, *_: Any, **__: Any) -> dict[str, Any]:
            return {"rho": solve_elfving(observed["r"], noise["m1"], noise["m2"], noise["m3"])}

        super().__init__(_elfving, solve=solve, prepare=_points_to_r)

    def _declare(self, r: Any = None, n: Any = None) -> Declared:
        ready.check_size("r", r, 1)
        return ready.declare("simple", {"rho": correlation_law(r, n)})


@ready.constructor
def correlation() -> ready.ReadyModel:
    """The correlation of a binormal population, by Elfving's equation (18).

    The data are the points `x` and `y`, or their sample correlation `r` and number `n`. The
    variable `rho` follows `distributions.Correlation`. The observed site is `r`, so that is what
    `.simulate` and `.predict` give; `plane` models the points themselves.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> idata = nf.models.correlation().sample(0, x=[773, 777, 284, 519], y=[727, 735, 286, 573])
    >>> round(nf.interval(idata, "rho", side="lower").low, 4)
    0.6738
    """
    return _Correlation()


class _Basu(ready.ReadyModel):
    def __init__(self, given: str, response: str) -> None:
        def basu(x: Any = None, y: Any = None) -> None:
            points = {"x": x, "y": y}
            if points[given] is None:
                raise FiducialError(f"This model is conditional on `{given}`. Pass its values.")
            rho = ready.correlation_unknown()
            with ready.rows(points):
                v = numpyro.sample("v", dist.Normal(0.0, 1.0))
                value = rho * points[given] + ready.complement(rho) * v
                observe(response, value, obs=points[response])

        def given_of(x: Any = None, y: Any = None) -> Any:
            values = x if given == "x" else y
            return library_of(values).asarray(values, float)

        def statistics(observed: Mapping[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
            values = given_of(*args, **kwargs)
            slope = (values * observed[response]).sum() / (values**2).sum()
            return {"slope": library_of(slope).where(abs(slope) < 1, slope, np.nan)}

        def reduced(*args: Any, **kwargs: Any) -> None:
            rho, z = ready.correlation_unknown(), numpyro.sample("z", dist.Normal(0.0, 1.0))
            error = ready.complement(rho) / ready.norm(given_of(*args, **kwargs))
            observe("slope", rho + error * z)

        def solve(noise: Any, observed: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
            norm = ready.norm(given_of(*args, **kwargs))
            return {"rho": solve_basu(-noise["z"], observed["slope"], norm)}

        super().__init__(basu, reduced=(statistics, reduced), solve=solve)
        self.names = given, response

        def slope_only(x: Any = None, y: Any = None) -> None:
            with_statistics(statistics({"x": x, "y": y}, x, y), reduced, (x, y), {})

        self.slope_model = FiducialModel(slope_only)

    # The slope is not sufficient, so the equations of all the points have another fiducial.
    def _problem(self, call: Call, *, full: bool = False) -> Problem:
        return super()._problem(call)

    def density_model(self, *args: Any, **kwargs: Any) -> Any:
        """The fiducial density from the slope, as a NumPyro model."""
        return self.slope_model.density_model(*args, **kwargs)

    def _declare(self, x: Any = None, y: Any = None) -> Declared:
        ready.check_points(x, y, 1)
        given, response = (np.asarray({"x": x, "y": y}[name], float) for name in self.names)
        slope = (given * response).sum() / (given**2).sum() if given.any() else np.inf
        if abs(slope) >= 1:
            raise FiducialError(
                f"Given `{self.names[0]}`, Basu's model has a fiducial only if the slope of "
                f"`{self.names[1]}` on it is between -1 and 1, but that is {slope:.6g}: the "
                "equation for `rho` has two roots or none. Use `models.equal_variance()`."
            )
        law = Law("basu", (slope, ready.norm(given)))
        # The pivot is exact, but the data sets that are refused are not a random share.
        return ready.declare("simple", {"rho": law}, {"rho": "approximate"})


@ready.constructor
def basu(given: str = "x") -> ready.ReadyModel:
    """Basu's example: a binormal sample with zero means and unit variances.

    The data are `x` and `y`, and the variable is `rho`. The model is conditional on the
    coordinate `given`, and the two choices disagree. It solves the equation of the slope through
    the origin, and refuses data whose slope is not between -1 and 1. Because of those refusals
    its limits are only approximate; `equal_variance` has neither fault.
    """
    if given not in ("x", "y"):
        raise FiducialError(f'`given` must be "x" or "y"; got {given!r}.')
    return _Basu(given, "y" if given == "x" else "x")


def _equal_variance(x: Any = None, y: Any = None, *, size: int | None = None) -> None:
    along, across = _axes()
    with ready.rows({"x": x, "y": y}, size):
        u, v = numpyro.sample("u", dist.Normal()), numpyro.sample("v", dist.Normal())
        observe("x", (along * u + across * v) / 2, obs=x)
        observe("y", (along * u - across * v) / 2, obs=y)


def _axes() -> tuple[Any, Any]:
    """The standard deviations of x + y and x - y."""
    sigma, rho = ready.positive("sigma"), ready.correlation_unknown()
    return sigma * jnp.sqrt(2 * (1 + rho)), sigma * jnp.sqrt(2 * (1 - rho))


def _diagonal_norms(observed: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
    x, y = observed["x"], observed["y"]
    return {"along": ready.norm(1.0 * x + y), "across": ready.norm(1.0 * x - y)}


class _EqualVariance(ready.ReadyModel):
    def __init__(self) -> None:
        def reduced(x: Any = None, *_: Any, **__: Any) -> None:
            for name, scale in zip(("along", "across"), _axes(), strict=True):
                chi2 = numpyro.sample(f"chi2_{name}", dist.Chi2(float(jnp.size(x))))
                observe(name, scale * jnp.sqrt(chi2))

        def solve(noise: Any, observed: Any, *_: Any, **__: Any) -> dict[str, Any]:
            along, across = (
                observed[n] / jnp.sqrt(noise[f"chi2_{n}"]) for n in ("along", "across")
            )
            return {"sigma": jnp.hypot(along, across) / 2, "rho": jnp.tanh(jnp.log(along / across))}

        super().__init__(_equal_variance, reduced=(_diagonal_norms, reduced), solve=solve)

    def _declare(self, x: Any = None, y: Any = None, **_: Any) -> Declared:
        ready.check_points(x, y, 1)
        along, across = _diagonal_norms({"x": np.asarray(x), "y": np.asarray(y)}).values()
        if not (along and across):
            raise FiducialError(
                "Every point has `x` equal to `y`, or every point has `x` equal to minus `y`, "
                "which gives no fiducial. Add points."
            )
        n = np.size(x)
        law = Law("f", (n, n), scale=(along / across) ** 2, map="tanh_half_log")
        declared = ready.declare(ready.kind_of(n, 1), {"rho": law}, {"sigma": "approximate"})
        return declared._replace(moments={**declared.moments, "sigma": np.array([-np.inf, n])})


@ready.constructor
def equal_variance() -> ready.ReadyModel:
    """A binormal sample with zero means and one unknown standard deviation.

    The data are `x` and `y`. The variables are `rho`, which is exact, and `sigma`.
    """
    return _EqualVariance()
