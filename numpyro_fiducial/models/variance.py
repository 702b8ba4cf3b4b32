"""One-way random effects, by mean-square pivots."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import special

from numpyro_fiducial import results
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import calls
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import as_key
from numpyro_fiducial.models import groups, ready
from numpyro_fiducial.models.laboratories import own_sigmas, sigmas_from
from numpyro_fiducial.models.location import Report, observe_report
from numpyro_fiducial.models.pivotal import PivotalModel
from numpyro_fiducial.primitives import observe

# Group means that agree by luck would put nearly all the mass at zero, and give the interval
# [0, 0]. They are read as if they agreed only as well as leaves this much there.
LARGEST_ATOM = 7 / 8


def _unknowns(count: int | None) -> tuple[Any, Any, Any]:
    """Declare the unknowns, with one `sigma` or else one for each of `count` groups."""
    mu = numpyro.param("mu", 0.0)
    sigma = ready.positive("sigma") if count is None else own_sigmas(count)
    between = numpyro.param("sigma_between", 1.0, constraint=constraints.nonnegative)
    numpyro.deterministic("icc", (between / jnp.hypot(between, sigma)) ** 2)
    return mu, sigma, between


def _random_effects(
    group: Any = None,
    sizes: Any = None,
    y: Any = None,
    mean: Any = None,
    se: Any = None,
    df: Any = None,
) -> None:
    mu, sigma, between = _unknowns(len(df) if group is None else None)
    with numpyro.plate(groups.LABEL, len(df if group is None else sizes)):
        level = mu + between * numpyro.sample("effect", dist.Normal(0.0, 1.0))
        if group is None:
            observe_report(level, sigma, Report(mean, se, df))
            return
    with numpyro.plate("point", len(group)):
        observe("y", level[group] + sigma * numpyro.sample("u", dist.Normal(0.0, 1.0)), obs=y)


_random_effects.__name__ = "random_effects"


def _statistics(observed: Mapping[str, Any], group: Any = None, sizes: Any = None, **_: Any) -> Any:
    if group is None:
        return dict(observed)
    means, squares = groups.means_and_squares(observed["y"], group, sizes)
    return {"mean": means, "within": squares.sum() ** 0.5}


def _reduced(group: Any = None, sizes: Any = None, df: Any = None, **_: Any) -> None:
    mu, sigma, between = _unknowns(len(df) if group is None else None)
    if group is None:
        sizes = df + 1
        chi2 = numpyro.sample("chi2", dist.Chi2(df))
        observe("se", sigma * jnp.sqrt(chi2 / (df * sizes)))
    else:
        chi2 = numpyro.sample("chi2", dist.Chi2(float(len(group) - len(sizes))))
        observe("within", sigma * jnp.sqrt(chi2))
    with numpyro.plate(groups.LABEL, len(sizes)):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        observe("mean", mu + jnp.hypot(between, sigma / jnp.sqrt(sizes)) * z)


def _pooled(mean: Any, variances: Any) -> tuple[Any, Any, Any]:
    """The weighted mean, its variance, and the weighted squares about it."""
    variance = 1 / (1 / variances).sum()
    centre = variance * (mean / variances).sum()
    return centre, variance, ((mean - centre) ** 2 / variances).sum()


def _scored_squares(mean: Any, errors: Any, df: Any, between: Any) -> Any:
    """The least sum of squared normal scores, where each deviation follows Student's t.

    The df are Satterthwaite's, from squared `errors` that are drawn towards a typical one: an
    error that is small by luck must not pass as well known. The scores are Wallace's.
    """
    typical = jnp.minimum(errors.mean(), 3 * jnp.exp(jnp.log(errors).mean()))
    df = df * (1 + between * (df + 1) / (df * errors + typical)) ** 2
    variances, factor = errors + between, ((8 * df + 1) / (8 * df + 3)) ** 2

    def reweigh(_: Any, centre: Any) -> Any:
        return _pooled(mean, (variances + (mean - centre) ** 2 / df) / factor)[0]

    centre = jax.lax.fori_loop(0, 8, reweigh, _pooled(mean, variances + typical)[0])
    return factor * df @ jnp.log1p((mean - centre) ** 2 / (variances * df))


def _between_at(
    squares: Callable[..., Any], mean: Any, errors: Any, least: float, chi2: Any
) -> Any:
    """The variance between groups at which `squares(mean, variance)` is `chi2`, or else zero.

    Also gives the factor by which the means were spread out to have the squares `least` at zero.
    """
    stretch = jnp.sqrt(jnp.maximum(1.0, least / squares(mean, 0.0)))
    # The table reads no noise, so one serves all draws. For balanced data it is a straight line.
    reach = errors.max() + (stretch * jnp.ptp(mean)) ** 2
    grid = jnp.geomspace(errors.min() / 100, 100 * reach, 510)
    grid = jnp.concatenate([jnp.zeros(1), grid, 1e30 * reach[None]])
    table = 1 / jax.lax.map(lambda variance: squares(stretch * mean, variance), grid, batch_size=64)
    return jnp.interp(1 / chi2, jax.lax.cummax(table), grid), stretch


@jax.jit(static_argnames="within_df")
def _solve_raw(z: Any, chi2: Any, mean: Any, sigma: Any, sizes: Any, within_df: int) -> Any:
    """In units of the estimate of sigma. The ratio of the variances solves Wald's F pivot."""
    between_df, errors = len(sizes) - 1, 1 / sizes
    least = between_df * special.fdtri(between_df, within_df, 1 - LARGEST_ATOM)

    def squares(mean: Any, ratio: Any) -> Any:
        return _pooled(mean, ratio + errors)[2]

    ratio, stretch = _between_at(squares, mean, errors, least, chi2 * sigma**2)
    centre, variance, left = _pooled(mean, ratio + errors)
    # The scale comes from the group means alone, which for balanced data gives Student's t.
    stretch = jnp.where(jnp.ptp(sizes) == 0, 1.0, stretch)
    return centre - z * stretch * jnp.sqrt(variance * left / chi2), sigma * jnp.sqrt(ratio)


@jax.jit
def _solve_reported(z: Any, chi2: Any, mean: Any, se: Any, df: Any, errors: Any) -> Any:
    least = special.chdtri(len(df) - 1, LARGEST_ATOM)

    def squares(mean: Any, between: Any) -> Any:
        return _scored_squares(mean, se**2, df, between)

    between, _ = _between_at(squares, mean, se**2, least, chi2)
    centre, variance, left = _pooled(mean, between + errors)
    return centre - z * jnp.sqrt(variance * jnp.maximum(left / chi2, 1.0)), jnp.sqrt(between)


def _solve(
    noise: Any, observed: Any, group: Any = None, sizes: Any = None, df: Any = None, **_: Any
) -> dict[str, Any]:
    origin, count = observed["mean"][0], len(noise["z"])
    # The noise of the means splits into a normal for their centre and a chi-squared about it.
    pivots = noise["z"].sum() / count**0.5, count * noise["z"].var()
    if group is None:
        unit, sigma = observed["se"].max(), sigmas_from(noise, observed, df)
        data = observed["se"] / unit, df, (sigma / unit) ** 2 / (df + 1)
        mu, between = _solve_reported(*pivots, (observed["mean"] - origin) / unit, *data)
    else:
        within_df = len(group) - count
        unit, sigma = observed["within"] / within_df**0.5, observed["within"] / noise["chi2"] ** 0.5
        mean = (observed["mean"] - origin) / unit
        mu, between = _solve_raw(*pivots, mean, sigma / unit, sizes, within_df)
    return {"mu": origin + unit * mu, "sigma": sigma, "sigma_between": unit * between}


class _RandomEffects(PivotalModel):
    def _declare(self, y: Any = None, sizes: Any = None, **arguments: Any) -> Declared:
        laws: dict[str, Any] = {}
        if sizes is None:
            report = groups.checked_reports(**arguments)
            means, size, laws["sigma"] = report.mean, 0.0, groups.sigma_laws(report)
        else:
            ready.check_size("y", y, 3)
            means, squares = groups.means_and_squares(y, arguments["group"], sizes)
            if not squares.any():
                raise FiducialError(
                    "No group has two different values of `y`, so the data say nothing about "
                    "`sigma`. Add replicates, or record them to more digits."
                )
            size, laws["sigma"] = (
                np.abs(y).max(),
                ready.scale_law(squares.sum() ** 0.5, len(y) - len(sizes)),
            )
        if np.ptp(means) <= 4 * np.finfo(float).eps * size:
            raise FiducialError(
                f"The {len(means)} group(s) have one and the same mean, which leaves the pivot for "
                "`sigma_between` without a solution. Add groups, or record more digits."
            )
        if sizes is not None and np.ptp(sizes) == 0:
            laws["mu"] = Report.of(means).laws()["mu"]
        others = {"mu", "sigma_between", "icc"} - laws.keys()
        declared = ready.declare(None, laws, dict.fromkeys(others, "approximate"))
        df = len(means) - 1.0
        moments = {"mu": np.array([-1.0, df]), "sigma_between": np.array([0.0, df])}
        return declared._replace(moments=moments | dict(declared.moments))

    def _dims(self, program: Any) -> dict[str, Any]:
        own = program.aval("guess", "sigma").shape
        return super()._dims(program) | dict.fromkeys(("sigma", "icc"), [groups.LABEL] * len(own))

    def predict(self, rng_key: Any, idata: Any, /, *args: Any, **kwargs: Any) -> Any:
        """New values for the labels in `group`. A fitted label keeps its effect; others are new."""
        return super().predict(rng_key, _with_effects(idata, as_key(rng_key)), *args, **kwargs)

    def log_likelihood(self, idata: Any) -> Any:
        """`idata` with the pointwise `log_likelihood` group, given draws of the groups' effects."""
        seed = results.read_attrs(idata).get("seed", 0)
        return super().log_likelihood(_with_effects(idata, as_key(seed)))


def _with_effects(idata: Any, key: np.ndarray) -> Any:
    """`idata` with each group's standard effect, drawn given the unknowns and the group's mean."""
    arguments, draws = calls.restore(idata).kwargs, results.read(idata, "posterior")
    means = _statistics(results.read(idata, "observed_data"), **arguments)["mean"]
    mu, between, sigma = (np.atleast_3d(draws[name]) for name in ("mu", "sigma_between", "sigma"))
    error = sigma / np.sqrt(arguments["sizes"] if "sizes" in arguments else arguments["df"] + 1)
    total = np.hypot(between, error)
    z = np.random.default_rng([*key.tolist(), *b"effect"]).normal(size=total.shape)
    effect = between / total * (means - mu) / total + error / total * z
    labels = {groups.LABEL: results.read_coords(idata, "constant_data")[groups.LABEL]}
    return results.extend(
        idata, {"noise": {"effect": effect}}, dims={"effect": [groups.LABEL]}, coords=labels
    )


@ready.constructor
def random_effects() -> ready.ReadyModel:
    """One-way random effects: ``y = mu + sigma_between * effect[group] + sigma * u``.

    The data are `group`, a label of any type for each value, and `y`; groups may differ in size.
    The variables are `mu`, `sigma`, `sigma_between` and `icc`, the share of the variance that lies
    between groups. The last two have an atom at zero.

    The data may instead be each group's reported `mean`, standard error `se` and degrees of freedom
    `df`. The errors count as estimates, and `sigma` and `icc` then have one value for each group.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> y = [5.1, 5.3, 5.9, 6.2, 6.0, 4.6, 4.9]
    >>> idata = nf.models.random_effects().sample(0, group=list("aabbbcc"), y=y)
    """
    options: Any = {"reduced": (_statistics, _reduced), "solve": _solve}
    return _RandomEffects(_random_effects, prepare=groups.prepare, dims=groups.DIMS, **options)
