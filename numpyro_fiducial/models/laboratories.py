"""The common mean of several laboratories, each with its own precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtri
from numpyro.distributions import constraints

from numpyro_fiducial.distributions.special import student_tails
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.models import groups, ready
from numpyro_fiducial.models.location import Report, observe_report
from numpyro_fiducial.models.pivotal import PivotalModel
from numpyro_fiducial.primitives import observe

# Steps from the centre, in standard errors: fine nearby, and reaching the tails of one df.
_NEAR = np.sinh(np.linspace(0.0, 4.0, 160)[1:]) / 2
_FAR = np.geomspace(_NEAR[-1], 1e13, 160)[1:]
_STEPS = np.concatenate([-_FAR[::-1], -_NEAR[::-1], [0.0], _NEAR, _FAR])


def own_sigmas(count: int) -> Any:
    """Declare `sigma`, one standard deviation for each group."""
    return numpyro.param("sigma", jnp.ones(count), constraint=constraints.positive)


def sigmas_from(noise: Any, observed: Any, df: Any) -> Any:
    """Solve each group's equation for its standard error."""
    return observed["se"] * jnp.sqrt(df * (df + 1) / noise["chi2"])


def _common_mean(
    group: Any = None,
    sizes: Any = None,
    y: Any = None,
    mean: Any = None,
    se: Any = None,
    df: Any = None,
) -> None:
    if group is None:
        return _from_reports(Report(mean, se, df))
    mu, sigma = numpyro.param("mu", 0.0), own_sigmas(len(sizes))
    with numpyro.plate("point", len(group)):
        observe("y", mu + sigma[group] * numpyro.sample("u", dist.Normal(0.0, 1.0)), obs=y)


_common_mean.__name__ = "common_mean"


def _from_reports(report: Report) -> None:
    mu, sigma = numpyro.param("mu", 0.0), own_sigmas(len(report.df))
    with numpyro.plate(groups.LABEL, len(report.df)):
        observe_report(mu, sigma, report)


def _df(sizes: Any = None, df: Any = None, **_: Any) -> Any:
    return sizes - 1.0 if df is None else df


def _reduced(**arguments: Any) -> None:
    _from_reports(Report(None, None, _df(**arguments)))


def _pivot(mu: Any, mean: Any, se: Any, df: Any) -> Any:
    """A weighted sum of the groups' normal scores, exactly standard normal at the true mean.

    The weights read only the squares about `mu`, of which the t statistics are independent. With
    many df they are one over the errors; with few they are drawn towards each other.
    """
    t = (mean - mu) / se
    scores = -jnp.sign(t) * ndtri(jnp.exp(student_tails(df, -jnp.abs(t))[0]).clip(1e-300))
    log_error = jnp.log(se) + jnp.log((t**2 + df) / (df + 1)) / 2
    trust = df / (df + 2)
    weights = jax.nn.softmax(trust * (trust @ log_error / trust.sum() - log_error))
    return weights @ scores / jnp.linalg.norm(weights)


@jax.jit
def _mean_at(z: Any, mean: Any, se: Any, df: Any) -> Any:
    """Where the pivot equals z; if at several places, the outermost, which keeps the coverage."""

    def table(centre: Any, unit: Any) -> tuple[Any, Any]:
        grid = centre + unit * _STEPS
        values = -jax.lax.map(lambda mu: _pivot(mu, mean, se, df), grid, batch_size=len(grid) // 7)
        from_left, from_right = jax.lax.cummax(values), jax.lax.cummin(values, reverse=True)
        return grid, jnp.stack([from_left, from_right])

    def refine(place: Any, _: None) -> tuple[Any, Any]:
        grid, ends = table(*place)
        low, high = jnp.interp(-1.0, ends[0], grid), jnp.interp(1.0, ends[1], grid)
        return ((low + high) / 2, (high - low) / 2), (grid, ends)

    # The tables read no noise, so they serve all draws. The first only places the second.
    weights = (se.min() / se) ** 2
    start = weights @ mean / weights.sum(), se.min() / jnp.sqrt(weights.sum())
    grids, ends = jax.lax.scan(refine, start, length=2)[1]
    return jnp.where(z > 0, *(jnp.interp(-z, end, grids[-1]) for end in ends[-1]))


def _solve(noise: Any, observed: Any, **arguments: Any) -> dict[str, Any]:
    df, origin = _df(**arguments), observed["mean"][0]
    z = noise["z"].sum() / len(df) ** 0.5
    mu = origin + _mean_at(z, observed["mean"] - origin, observed["se"], df)
    return {"mu": mu, "sigma": sigmas_from(noise, observed, df)}


class _CommonMean(PivotalModel):
    def _declare(self, **arguments: Any) -> Declared:
        report = groups.checked_reports(**arguments)
        return ready.declare(None, {"sigma": groups.sigma_laws(report)}, {"mu": "approximate"})


@ready.constructor
def common_mean() -> ready.ReadyModel:
    """Several groups that measure one mean, each with its own unknown precision.

    The data are `group`, a label of any type for each value, and `y`; or each group's reported
    `mean`, standard error `se` and degrees of freedom `df`. The errors count as estimates. The
    variables are `mu`, and `sigma`, the standard deviation of one value in each group.

    `mu` solves a weighted sum of the normal scores of the groups' t statistics. With many degrees
    of freedom that gives the usual weighted mean. If the groups may be biased, use
    `random_effects`.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> model = nf.models.common_mean()
    >>> idata = model.sample(0, mean=[10.1, 10.4, 9.8], se=[0.1, 0.3, 0.2], df=[4, 2, 9])
    """
    options: Any = {"reduced": (groups.reports, _reduced), "solve": _solve}
    dims = groups.DIMS | {"sigma": groups.LABEL}
    return _CommonMean(_common_mean, prepare=groups.prepare, dims=dims, **options)
