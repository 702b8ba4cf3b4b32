"""Log tails of NumPyro laws, their logit and its inverse.

Everything here is elementwise, traceable, and differentiable in the point and in every
parameter. Masks are ignored, and a result has the broadcast shape of the point and the
parameters, whatever shape the law was expanded to.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to

from numpyro_fiducial.distributions.curves import (
    Curve,
    TailFunction,
    folded,
    mapped,
    solved,
    truncated,
    within,
)
from numpyro_fiducial.distributions.families import CURVES
from numpyro_fiducial.distributions.logspace import (
    Tails,
    as_real,
    from_smaller,
    log_or_minus_inf,
    log_weighted_sum,
)
from numpyro_fiducial.distributions.special import beta_tails, gamma_tails
from numpyro_fiducial.distributions.standard import (
    Reflected,
    bounds,
    decompose,
    family_of,
    scaled,
    unwrap,
)
from numpyro_fiducial.errors import FiducialError


def log_tails(law: Distribution, x: ArrayLike) -> Tails:
    """Return log P(X <= x) and log P(X > x), for the price of one.

    The law is continuous and univariate, or else binomial, Bernoulli or Poisson.
    """
    law, _ = unwrap(law)
    family = family_of(law, _COUNTS)
    return _COUNTS[family](law, jnp.floor(as_real(x))) if family else _curve(law).tails(as_real(x))


def log_cdf(law: Distribution, x: ArrayLike) -> Array:
    """Return log P(X <= x)."""
    return log_tails(law, x)[0]


def log_sf(law: Distribution, x: ArrayLike) -> Array:
    """Return log P(X > x)."""
    return log_tails(law, x)[1]


def logit(law: Distribution, x: ArrayLike) -> Array:
    """Return the log odds of X <= x: -inf below the support, and inf above it."""
    lower, upper = log_tails(law, x)
    return lower - upper


def from_logit(law: Distribution, w: ArrayLike) -> Array:
    """Invert `logit` for a continuous law, to which it takes standard logistic noise."""
    return _curve(law).quantile(as_real(w))


def _curve(law: Distribution) -> Curve:
    law, _ = unwrap(law)
    standard, steps = decompose(law)
    if standard.event_shape or any(step.inverse is None for step in steps):
        raise FiducialError(
            f"{type(law).__name__} is multivariate, so it has no CDF to be read through. "
            "Write it as a function of univariate noise."
        )
    family = family_of(standard, _CURVES)
    return mapped(_CURVES[family](standard) if family else _from_own_cdf(standard), *steps)


def _truncated(law: Any) -> Curve:
    return truncated(_curve(law.base_dist), law.base_dist.log_prob, *bounds(law.support))


def _folded(law: Any) -> Curve:
    base = law.base_dist
    return folded(_curve(base), base.log_prob if base.support is constraints.real else None)


def _mixture(law: Any) -> Curve:
    same = isinstance(law, dist.MixtureSameFamily)
    components = [law.component_distribution] if same else law.component_distributions
    curves = [_curve(component) for component in components]

    def tails(x: Array) -> Tails:
        if same:
            parts = list(curves[0].tails(x[..., None]))
        else:
            pairs = [curve.tails(x) for curve in curves]
            parts = [
                jnp.stack(jnp.broadcast_arrays(*side), -1) for side in zip(*pairs, strict=True)
            ]
        weights = as_real(law.mixing_distribution.probs)
        # A component without weight must not set the scale of the sum.
        lower, upper = (jnp.where(weights > 0, part, -jnp.inf) for part in parts)
        return from_smaller(log_weighted_sum(lower, weights), log_weighted_sum(upper, weights))

    return _solved_on_support(law, tails)


def _solved_on_support(law: Distribution, tails: TailFunction) -> Curve:
    to_support = None if law.support is None else biject_to(law.support)
    return solved(tails, to_support=to_support, unitless=False)


def _from_own_cdf(law: Distribution) -> Curve:
    name = type(law).__name__
    if law.support is not None and law.support.is_discrete:
        raise FiducialError(
            f"{name} is discrete, so it cannot be read through a continuous CDF. "
            "Use a ready model for counts, or a continuous family."
        )
    if not _defines(law, "cdf"):
        raise FiducialError(
            f"{name} has no continuous CDF to be read through. Give its class a `cdf` method, "
            "or write the data as a function of noise with `observe`."
        )

    def tails(x: Array) -> Tails:
        cdf = law.cdf(x)
        return log_or_minus_inf(cdf), log_or_minus_inf(1 - cdf)

    curve = _solved_on_support(law, within(tails, *bounds(law.support)))
    if _defines(law, "icdf"):
        return curve._replace(quantile=lambda w: law.icdf(jax.nn.sigmoid(w)))
    return curve


def _defines(law: Distribution, method: str) -> bool:
    """Tell whether a method is there, and is not inherited from a law with another density."""
    for family in type(law).__mro__:
        if method in vars(family):
            return family is not Distribution
        if {"log_prob", "cdf"} & vars(family).keys():
            break
    return False


def _binomial(law: Any, k: Array) -> Tails:
    if isinstance(law, dist.BinomialLogits | dist.BernoulliLogits):
        logits = as_real(law.logits)
    else:
        p = as_real(law.probs)
        logits = log_or_minus_inf(p) - log_or_minus_inf(1 - p)
    n = as_real(getattr(law, "total_count", 1))
    never, always = jnp.isneginf(logits), jnp.isposinf(logits)
    logits = jnp.where(never | always, 0.0, logits)

    def tails(k: Array) -> Tails:
        return beta_tails(jnp.maximum(n - k, 1), jnp.maximum(k + 1, 1), -logits)

    return _counts_between(tails, k, jnp.where(always, n, 0), jnp.where(never, 0, n))


def _poisson(law: Any, k: Array) -> Tails:
    rate = as_real(law.rate)
    log_rate = jnp.log(jnp.where(rate == 0, 1.0, rate))
    return _counts_between(
        lambda k: gamma_tails(k + 1, log_rate)[::-1], k, 0, jnp.where(rate == 0, 0, jnp.inf)
    )


def _counts_between(tails: TailFunction, k: Array, least: Any, most: Any) -> Tails:
    return within(tails, least - 0.5, most - 0.5)(k)


_COUNTS: dict[type, Callable[[Any, Array], Tails]] = {
    dist.BinomialProbs: _binomial,
    dist.BinomialLogits: _binomial,
    dist.BernoulliProbs: _binomial,
    dist.BernoulliLogits: _binomial,
    dist.Poisson: _poisson,
}

_CURVES: dict[type, Callable[[Any], Curve]] = {
    **CURVES,
    Reflected: lambda law: mapped(_curve(law.base_dist), scaled(law.sign, law.sign)),
    dist.FoldedDistribution: _folded,
    dist.LeftTruncatedDistribution: _truncated,
    dist.RightTruncatedDistribution: _truncated,
    dist.TwoSidedTruncatedDistribution: _truncated,
    dist.LeftTruncatedGamma: _truncated,
    dist.RightTruncatedGamma: _truncated,
    dist.TwoSidedTruncatedGamma: _truncated,
    dist.MixtureSameFamily: _mixture,
    dist.MixtureGeneral: _mixture,
}
