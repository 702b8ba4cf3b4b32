"""Arithmetic on log probabilities, with finite derivatives wherever the value is finite.

A branch that `where` discards still sends 0 * inf = NaN to a gradient, so each branch is
given a harmless argument when it is not the one chosen.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

LOG_2 = math.log(2)
LOG_2PI = math.log(2 * math.pi)
# Below this, exp(x) is lost when added to 1.
NEGLIGIBLE = -40.0

Tails = tuple[Array, Array]
"""The logarithms of the CDF and of the survival function."""


def as_real(value: ArrayLike) -> Array:
    """Convert to the ambient floating type."""
    return jnp.asarray(value).astype(jnp.result_type(float))


def swap_where(condition: ArrayLike, first: Array, second: Array) -> Tails:
    """Exchange two arrays where the condition holds."""
    return jnp.where(condition, second, first), jnp.where(condition, first, second)


def log_or_minus_inf(x: Array) -> Array:
    """Take log(x), which is -inf with zero derivatives at 0 and below."""
    return jnp.where(x <= 0, -jnp.inf, jnp.log(jnp.where(x <= 0, 1.0, x)))


def log_complement(log_p: Array) -> Array:
    """Take log(1 - p)."""
    small = log_p < -LOG_2
    return jnp.where(
        small,
        jnp.log1p(-jnp.exp(jnp.where(small, log_p, -1.0))),
        log_or_minus_inf(-jnp.expm1(log_p)),
    )


def from_smaller(log_cdf: Array, log_sf: Array) -> Tails:
    """Recompute the larger tail from the smaller, which holds more of its digits."""
    upper = log_sf < log_cdf
    smaller = jnp.where(upper, log_sf, log_cdf)
    return swap_where(upper, smaller, jnp.log1p(-jnp.exp(smaller)))


def log_weighted_sum(log_terms: Array, weights: ArrayLike = 1.0) -> Array:
    """Take log(sum(weights * exp(log_terms))) over the last axis; every term may be -inf."""
    largest = jax.lax.stop_gradient(log_terms).max(-1, keepdims=True)
    shift = jnp.where(jnp.isfinite(largest), largest, 0.0)
    return shift[..., 0] + log_or_minus_inf((weights * jnp.exp(log_terms - shift)).sum(-1))


def log_add(first: ArrayLike, second: ArrayLike) -> Array:
    """Take log(exp(first) + exp(second)); both may be -inf."""
    return log_weighted_sum(jnp.stack(jnp.broadcast_arrays(first, second), -1))


def log_softplus(x: Array) -> Array:
    """Take log(log(1 + exp(x)))."""
    far = x < NEGLIGIBLE
    return jnp.where(far, x, jnp.log(jax.nn.softplus(jnp.where(far, 0.0, x))))


def log_expm1(x: Array) -> Array:
    """Take log(exp(x) - 1) for positive x."""
    return x + log_complement(-x)


def expm1_ratio(x: Array) -> Array:
    """Take (exp(x) - 1) / x, smoothly through 0."""
    return _ratio(jnp.expm1, [1 / math.factorial(k + 1) for k in range(_SERIES_TERMS)], x)


def log1p_ratio(x: Array) -> Array:
    """Take log(1 + x) / x, smoothly through 0."""
    return _ratio(jnp.log1p, [(-1) ** k / (k + 1) for k in range(_SERIES_TERMS)], x)


# The quotient's second derivative loses eps / x^2, so the series has to reach well past 0.
_SERIES_TERMS, _SERIES_RADIUS = 14, 0.05


def _ratio(function: Callable[[Array], Array], series: list[float], x: Array) -> Array:
    near = jnp.abs(x) < _SERIES_RADIUS
    away = jnp.where(near, 1.0, x)
    return jnp.where(near, polynomial(series, jnp.where(near, x, 0.0)), function(away) / away)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial, constant term first, without the loop that `jnp.polyval` compiles."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
