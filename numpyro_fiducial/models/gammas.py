"""The gamma law with unknown shape."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtri
from scipy import special

from numpyro_fiducial.distributions import gamma_shape
from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.distributions.tails import from_logit
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.models import covariates, ready
from numpyro_fiducial.models.life import spare_lifetimes
from numpyro_fiducial.models.pivotal import PivotalModel
from numpyro_fiducial.numerics.arrays import library_of
from numpyro_fiducial.numerics.roots import solve_increasing
from numpyro_fiducial.primitives import observe

# Normal scores at which the law of the shape is tabulated.
_SCORES = np.linspace(-7.5, 7.5, 384)
_LARGEST = 1e300


def _unknowns() -> tuple[Any, Any]:
    shape, scale = ready.positive("shape"), ready.positive("scale")
    numpyro.deterministic("expectation", shape * scale)
    return shape, scale


def _gamma(y: Any = None, *, X: Any = None, size: Any = None, **censoring: Any) -> None:
    if X is None:
        shape, scale = _unknowns()
    else:
        shape = ready.positive("shape")
        scale = jnp.exp(covariates.predictor(X)) / shape
    with covariates.rows(y, X, size):
        observe("y", scale * numpyro.sample("u", dist.Gamma(shape, 1.0)), obs=y, **censoring)


_gamma.__name__ = "gamma"


def _statistics(observed: Mapping[str, Any], X: Any = None, **_: Any) -> dict[str, Any] | None:
    if X is not None:
        return None
    y = observed["y"]
    xp, mean = library_of(y), y.mean()
    change = (y - mean) / mean
    logs = xp.where(change > -0.5, xp.log1p(xp.maximum(change, -0.5)), xp.log(y) - xp.log(mean))
    return {"total": y.sum(), "spread": (change - logs).sum()}


def _score(shape: Any, spread: Any, n: int) -> Any:
    """The standard normal pivot of the statistic `spread`."""
    below, above = gamma_shape.tails(shape, spread, n)
    return jnp.where(below < above, 1.0, -1.0) * ndtri(jnp.minimum(below, above).clip(1e-300))


@jax.jit(static_argnames="n")
def _spread_at(shape: Any, z: Any, n: int) -> Any:
    start = jnp.log((n - 1) / shape)
    return jnp.exp(solve_increasing(lambda log_w: _score(shape, jnp.exp(log_w), n) - z, start))


@jax.jit(static_argnames="n")
def _shape_at(spread: Any, z: Any, n: int) -> Any:
    # The table reads no noise, so one serves all draws. Its steps suit a chi-squared pivot.
    half = (n - 1) / 2
    steps = special.gammaincinv(half, special.ndtr(_SCORES)) / half
    grid = gamma_shape.saddle(spread, n) * steps
    return jnp.exp(jnp.interp(z, _score(grid, spread, n), jnp.log(grid)))


@jax.jit
def _standard_total(shape: Any, log_odds: Any) -> Any:
    return from_logit(dist.Gamma(shape, 1.0), log_odds)


def _reduced(y: Any, **_: Any) -> None:
    shape, scale = _unknowns()
    z, v = numpyro.sample("z", dist.Normal(0.0, 1.0)), numpyro.sample("v", dist.Logistic(0.0, 1.0))
    observe("spread", _spread_at(shape, z, len(y)))
    observe("total", scale * _standard_total(len(y) * shape, v))


def _solve(noise: Any, observed: Any, y: Any, **_: Any) -> dict[str, Any]:
    shape = _shape_at(observed["spread"], noise["z"], len(y))
    # Near a shape of zero the scale overflows, and such draws must stay in the upper tail.
    scale = observed["total"] / _standard_total(len(y) * shape, noise["v"])
    return {"shape": shape, "scale": jnp.minimum(scale, _LARGEST)}


class _Gamma(covariates.CovariateModel, PivotalModel):
    def _declare(self, y: Any = None, X: Any = None, **options: Any) -> Declared:
        df = spare_lifetimes(y, X, options)
        if X is not None:
            return Declared()
        # Shapes near zero send the scale to infinity faster than any power.
        moments = dict.fromkeys(("scale", "expectation"), np.array([np.nan, 0.0]))
        if ready.is_censored(options):
            return Declared(moments=moments)
        statistics = _statistics({"y": y})
        assert statistics is not None
        return Declared(
            guarantees={"shape": "exact"} | dict.fromkeys(moments, "approximate"),
            laws={"shape": np.array(Law("gamma_shape", (statistics["spread"], len(y))).to_json())},
            moments=moments | {"shape": np.array([-df, np.inf])},
        )


@ready.constructor
def gamma() -> ready.ReadyModel:
    """The gamma law with unknown shape and scale.

    The data are `y`, with `observe`'s censoring arguments. The variables are `shape`, `scale` and
    `expectation`. With covariates `X=`, the log of the mean is ``X @ beta``, no intercept is added,
    and the variables are `shape` and `beta`.

    A complete sample is reduced to its sufficient statistics. The ratio of arithmetic to geometric
    mean gives exact limits for the shape, and the total then gives the scale.
    """
    return _Gamma(_gamma, reduced=(_statistics, _reduced), solve=_solve)
