"""One sample of any location-scale law, and two normal samples (Bartlett, sections 5 to 7)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.distributions.standard import is_standard_normal
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.limits import MAX_OBSERVATIONS
from numpyro_fiducial.models import ready
from numpyro_fiducial.primitives import observe


class Report(NamedTuple):
    """A normal sample's mean, the standard error of that mean, and its degrees of freedom."""

    mean: Any
    se: Any
    df: Any

    @classmethod
    def of(cls, values: Any) -> "Report":
        """Summarise raw values."""
        mean, deviations = ready.centred(values)
        size = len(values)
        return cls(mean, ready.norm(deviations) / (size * (size - 1)) ** 0.5, size - 1)

    def laws(self, suffix: str = "") -> dict[str, Law]:
        """The exact laws of the population's mean and standard deviation."""
        return {
            f"mu{suffix}": Law("t", (self.df,), self.mean, self.se),
            f"sigma{suffix}": ready.scale_law(self.se * np.sqrt(self.df * (self.df + 1)), self.df),
        }


def observe_report(mu: Any, sigma: Any, report: Report, suffix: str = "") -> tuple[Any, Any]:
    """State the equations of the mean and standard error of `df` + 1 values; return the noise."""
    z = numpyro.sample(f"z{suffix}", dist.Normal(0.0, 1.0))
    chi2 = numpyro.sample(f"chi2{suffix}", dist.Chi2(report.df))
    error = sigma / jnp.sqrt(report.df + 1)
    observe(f"mean{suffix}", mu + error * z, obs=report.mean)
    observe(f"se{suffix}", error * jnp.sqrt(chi2 / report.df), obs=report.se)
    return z, chi2


def solve_report(noise: Any, observed: Any, df: Any, suffix: str = "") -> dict[str, Any]:
    """Solve the equations of `observe_report` for the mean and standard deviation."""
    error = observed[f"se{suffix}"] * jnp.sqrt(df / noise[f"chi2{suffix}"])
    return {
        f"mu{suffix}": observed[f"mean{suffix}"] - error * noise[f"z{suffix}"],
        f"sigma{suffix}": error * jnp.sqrt(df + 1),
    }


def checked_report(name: str, values: Any, reported: Report) -> Report:
    """The report of raw `values`, or else the one that was given."""
    if reported.df is None:
        ready.check_size(name, values, 2)
        report = Report.of(values)
        if report.se == 0:
            raise FiducialError(
                f"`{name}` is constant, so it says nothing about its own spread. Add "
                "observations, or record them to more digits."
            )
        return report
    if reported.mean is None or reported.se is None or not (reported.se > 0 and reported.df >= 0.5):
        raise FiducialError(
            f"A reported result needs `mean`, `se` > 0 and `df` >= 0.5; got {reported}."
        )
    return reported


def _is_reported(report: Report, shape: tuple[int, ...], *raw: Any) -> bool:
    given = [value for value in report if value is not None]
    if given and (report.df is None or any(value is not None for value in raw)):
        raise FiducialError("Pass either the raw data, or all of `mean`, `se` and `df`.")
    if any(jnp.shape(value) != shape for value in given):
        raise FiducialError(
            f"`mean`, `se` and `df` must each have shape {shape}, one value for each sample; got "
            f"{[jnp.shape(value) for value in given]}."
        )
    return bool(given)


def _normal(
    y: Any = None,
    *,
    mean: Any = None,
    se: Any = None,
    df: Any = None,
    size: int | None = None,
    left_censored: Any = None,
    right_censored: Any = None,
    type_ii: bool = False,
) -> None:
    report = Report(mean, se, df)
    if _is_reported(report, (), y, size, left_censored, right_censored):
        observe_report(numpyro.param("mu", 0.0), ready.positive("sigma"), report)
    else:
        _location_scale(dist.Normal(0.0, 1.0))(
            y,
            size=size,
            left_censored=left_censored,
            right_censored=right_censored,
            type_ii=type_ii,
        )


def _location_scale(noise: dist.Distribution) -> Any:
    def location_scale(
        y: Any = None,
        *,
        size: int | None = None,
        left_censored: Any = None,
        right_censored: Any = None,
        type_ii: bool = False,
    ) -> None:
        mu, sigma = numpyro.param("mu", 0.0), ready.positive("sigma")
        flags = {"left_censored": left_censored, "right_censored": right_censored}
        with ready.rows({"y": y}, size):
            u = numpyro.sample("u", noise)
            observe("y", mu + sigma * u, obs=y, type_ii=type_ii, **flags)

    return location_scale


class _Normal(ready.ReadyModel):
    def __init__(self) -> None:
        def df_of(y: Any = None, *, df: Any = None, **_: Any) -> Any:
            return jnp.asarray(len(y) - 1 if df is None else df, float)

        def statistics(observed: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
            if "y" not in observed:
                return dict(observed)
            report = Report.of(observed["y"])
            return {"mean": report.mean, "se": report.se}

        def reduced(*args: Any, **kwargs: Any) -> None:
            report = Report(None, None, df_of(*args, **kwargs))
            observe_report(numpyro.param("mu", 0.0), ready.positive("sigma"), report)

        def solve(noise: Any, observed: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return solve_report(noise, observed, df_of(*args, **kwargs))

        super().__init__(_normal, reduced=(statistics, reduced), solve=solve)

    def _population_call(self, idata: Any) -> Call:
        """For a report, any sample that gives it: they all have the same fiducial."""
        call = super()._population_call(idata)
        mean, se, df = map(call.kwargs.get, Report._fields)
        if df is None or df % 1 or df >= MAX_OBSERVATIONS:
            return call
        pattern = np.arange(df + 1) - df / 2
        return Call((), {"y": mean + pattern * (se / Report.of(pattern).se)}, call.coords)

    def _declare(self, y: Any = None, **options: Any) -> Declared:
        if ready.is_censored(options):
            return Declared()
        reported = Report(*map(options.get, Report._fields))
        _is_reported(reported, (), y)
        report = checked_report("y", y, reported)
        return ready.declare(ready.kind_of(np.size(y) if y is not None else 2, 2), report.laws())


class _LocationScale(ready.ReadyModel):
    def _declare(self, y: Any = None, **options: Any) -> Declared:
        if ready.is_censored(options):
            return Declared()
        df = checked_report("y", y, Report(None, None, None)).df
        # How many negative moments the scale has depends on the noise's tails.
        moments = {"mu": np.array([-1.0, df]), "sigma": np.array([np.nan, df])}
        return Declared(guarantees=dict.fromkeys(moments, "exact"), moments=moments)


@ready.constructor
def normal() -> ready.ReadyModel:
    """One normal sample: ``y = mu + sigma * u``.

    The data are `y`, with `observe`'s censoring arguments; or a reported `mean`, its standard
    error `se`, and `df`, one less than the sample size. The variables are `mu` and `sigma`.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> idata = nf.models.normal().sample(0, y=[12.1, 11.4, 13.0, 12.6, 11.9, 12.8])
    >>> [round(limit, 3) for limit in nf.interval(idata, "mu")]
    [11.663, 12.937]
    """
    return _Normal()


@ready.constructor
def location_scale(noise: dist.Distribution) -> ready.ReadyModel:
    """One sample ``y = mu + sigma * u``, where each u has the law `noise`.

    The data are `y`, with `observe`'s censoring arguments. The variables are `mu` and `sigma`.
    This is Bartlett's complete simultaneous fiducial: both marginals and both conditionals are
    fiducials of one parameter.
    """
    noise = ready.noise_law(noise)
    return _Normal() if is_standard_normal(noise) else _LocationScale(_location_scale(noise))


_SUFFIXES = ("_x", "_y")


def _pair(report: Report) -> list[Report]:
    return [Report(*(None if both is None else both[i] for both in report)) for i in range(2)]


def _two_populations(sizes: Any) -> list[tuple[Any, Any]]:
    mu_x, sigma_x = numpyro.param("mu_x", 0.0), ready.positive("sigma_x")
    mu_y, sigma_y = numpyro.param("mu_y", 0.0), ready.positive("sigma_y")
    numpyro.deterministic("delta", mu_x - mu_y)
    numpyro.deterministic("phi", (sigma_x / sigma_y) ** 2 * sizes[1] / sizes[0])
    return [(mu_x, sigma_x), (mu_y, sigma_y)]


def _two_reports(reports: list[Report]) -> None:
    populations = _two_populations([report.df + 1 for report in reports])
    for (mu, sigma), report, suffix in zip(populations, reports, _SUFFIXES, strict=True):
        observe_report(mu, sigma, report, suffix)


def _behrens_fisher(
    x: Any = None,
    y: Any = None,
    *,
    mean: Any = None,
    se: Any = None,
    df: Any = None,
    size: int | None = None,
) -> None:
    report = Report(mean, se, df)
    if _is_reported(report, (2,), x, y, size):
        return _two_reports(_pair(report))
    samples = {"x": x, "y": y}
    sizes = [size or (1 if values is None else jnp.size(values)) for values in samples.values()]
    for (mu, sigma), (name, values) in zip(_two_populations(sizes), samples.items(), strict=True):
        with ready.rows({name: values}, size, plate=f"{name}_point"):
            observe(name, mu + sigma * numpyro.sample(f"u_{name}", dist.Normal()), obs=values)


class _BehrensFisher(ready.ReadyModel):
    def __init__(self) -> None:
        def df_of(x: Any = None, y: Any = None, *, df: Any = None, **_: Any) -> Any:
            return jnp.asarray([len(x) - 1, len(y) - 1] if df is None else df, float)

        def statistics(observed: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
            if "x" not in observed:
                return dict(observed)
            x, y = Report.of(observed["x"]), Report.of(observed["y"])
            return {"mean_x": x.mean, "se_x": x.se, "mean_y": y.mean, "se_y": y.se}

        def reduced(*args: Any, **kwargs: Any) -> None:
            _two_reports(_pair(Report(None, None, df_of(*args, **kwargs))))

        def solve(noise: Any, observed: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
            df_x, df_y = df_of(*args, **kwargs)
            first = solve_report(noise, observed, df_x, "_x")
            return first | solve_report(noise, observed, df_y, "_y")

        super().__init__(_behrens_fisher, reduced=(statistics, reduced), solve=solve)

    def _declare(self, x: Any = None, y: Any = None, **options: Any) -> Declared:
        reported = Report(*map(options.get, Report._fields))
        _is_reported(reported, (2,), x, y)
        first, second = map(checked_report, "xy", (x, y), _pair(reported))
        laws = first.laws("_x") | second.laws("_y")
        shape = first.se, second.se, first.df, second.df
        laws["delta"] = Law("behrens_fisher", shape, first.mean - second.mean)
        laws["phi"] = Law("f", (second.df, first.df), scale=(first.se / second.se) ** 2)
        kind = ready.kind_of(4 if x is None else len(x) + len(y), 4)
        return ready.declare(kind, laws, {"delta": "approximate"})


@ready.constructor
def behrens_fisher() -> ready.ReadyModel:
    """Two normal samples with unrelated variances.

    The data are `x` and `y`; or reported `mean`, `se` and `df`, each a pair. The variables are
    `delta` (``mu_x - mu_y``), `phi` (the variance of the mean of x over that of the mean of y),
    `mu_x`, `sigma_x`, `mu_y` and `sigma_y`.

    `delta` follows `distributions.BehrensFisher`. As Bartlett showed, its limits are not exact;
    they are wider than needed in every case that has been computed.
    """
    return _BehrensFisher()
