"""Log tails of the gamma, beta and Student laws, differentiable in their shapes to any order.

JAX's incomplete gamma and beta functions underflow, and lack these derivatives. Here the tail
that lies away from the mean is a density-like factor over a continued fraction (DiDonato and
Morris, 1992, ACM TOMS 18, 360-373), and the other tail is its complement.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from numpyro_fiducial.distributions.logspace import (
    LOG_2,
    LOG_2PI,
    Tails,
    log_complement,
    polynomial,
    swap_where,
)

# Enough at the mean of a law with shapes of 1e9; a fraction that needs more terms gives NaN.
MAX_TERMS = 12_000
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _differentiated_forwards(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let reverse mode pass an elementwise loop of unknown length, by its partial derivatives."""

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_partials(*arguments: Array) -> tuple[Any, Any]:
            def along(direction: Array) -> tuple[Any, Any]:
                def moved(*values: Array) -> Any:
                    new = dict(zip(moving, values, strict=True))
                    return function(*(new.get(i, old) for i, old in enumerate(arguments)))

                seeds = [jnp.full_like(arguments[i], direction[k]) for k, i in enumerate(moving)]
                return jax.jvp(moved, [arguments[i] for i in moving], seeds)

            return jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(moving)))

        value, partials = _differentiated_forwards(with_partials)(*primals)
        return value, jax.tree.map(
            lambda partial: sum(partial[k] * tangents[i] for k, i in enumerate(moving)), partials
        )

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


@jax.jit
@_differentiated_forwards
def gamma_tails(a: Array, log_x: Array) -> Tails:
    """Return the log tails of Gamma(a, 1) at exp(log_x), for a finite `log_x`."""
    x = jnp.exp(jnp.minimum(log_x, math.log(jnp.finfo(log_x.dtype).max) - 1))
    log_factor = a * _log_ratio(x - a, a, log_x - jnp.log(a)) - (x - a)
    log_factor += (jnp.log(a) - LOG_2PI) / 2 - _stirling_error(a)
    direct = log_factor - _log_gamma_fraction(a, x)
    return swap_where(x > a + 1, direct, log_complement(direct))


@jax.jit
@_differentiated_forwards
def beta_tails(a: Array, b: Array, log_odds: Array) -> Tails:
    """Return the log tails of Beta(a, b) at the x that has the given, finite log odds."""
    log_x, log_y = jax.nn.log_sigmoid(log_odds), jax.nn.log_sigmoid(-log_odds)
    x, y, total = jnp.exp(log_x), jnp.exp(log_y), a + b
    gap = a * y - b * x
    log_factor = a * _log_ratio(-gap, a, log_x + jnp.log(total / a))
    log_factor += b * _log_ratio(gap, b, log_y + jnp.log(total / b))
    log_factor += (jnp.log(a / total * b) - LOG_2PI) / 2
    log_factor += _stirling_error(total) - _stirling_error(a) - _stirling_error(b)
    upper, log_fraction = _nearer_beta_fraction(a, b, x, y)
    direct = log_factor - log_fraction
    return swap_where(upper, direct, log_complement(direct))


@jax.jit
@_differentiated_forwards
def student_tails(df: Array, t: Array) -> Tails:
    """Return the log tails of Student's law at a finite `t`."""
    a, z = df / 2, t / jnp.sqrt(df)
    # x = 1 / (1 + z^2) has a beta law. Beyond 1, work with 1 / z, whose square cannot overflow.
    large = jnp.abs(z) > 1
    size = jnp.where(large, jnp.abs(z), 1.0)
    square = jnp.where(large, 1 / size, z) ** 2
    x, y = swap_where(large, 1 / (1 + square), square / (1 + square))
    log_density = -(df + 1) * (jnp.log1p(square) / 2 + jnp.log(size)) - LOG_2PI / 2
    log_density += a * jnp.log1p(0.5 / a) - 0.5 + _stirling_error(a + 0.5) - _stirling_error(a)
    central, log_fraction = _nearer_beta_fraction(a, jnp.full_like(a, 0.5), x, y)
    log_ratio = log_density - log_fraction

    # The mass between 0 and t keeps its sign, which makes the result smooth at 0.
    between = jnp.where(central, t, 0.0) * jnp.exp(log_ratio)
    beyond = jnp.log(jnp.where(central, 1.0, jnp.abs(t))) + log_ratio - LOG_2
    log_cdf, log_sf = swap_where(t > 0, beyond, log_complement(beyond))
    return (
        jnp.where(central, jnp.log1p(between) - LOG_2, log_cdf),
        jnp.where(central, jnp.log1p(-between) - LOG_2, log_sf),
    )


def _log_ratio(excess: Array, base: Array, from_logs: Array) -> Array:
    """Take log(1 + excess / base) near 0, where a large shape multiplies its rounding error."""
    near = jnp.abs(excess) < base / 2
    return jnp.where(near, jnp.log1p(jnp.where(near, excess, 0.0) / base), from_logs)


def _stirling_error(a: Array) -> Array:
    """Return log Gamma(a) less Stirling's formula; a small argument is first raised by 8."""
    small = a < 8
    low = jnp.where(small, a, 1.0)
    rising = math.prod((low + k) / (low + 8) for k in range(1, 8))
    shift = (low + 0.5) * (jnp.log(low + 8) - jnp.log(low)) - 8 - jnp.log(rising)
    inverse = 1 / jnp.where(small, a + 8, a)
    return inverse * polynomial(STIRLING, inverse**2) + jnp.where(small, shift, 0.0)


def _log_fraction(
    level: Callable[[Array], tuple[Array, Array]], variance: Array, distance: Array
) -> Array:
    """Evaluate log(b0 + a1 / (b1 + a2 / ...)) from the bottom up; `level(m)` is (b_m, a_{m+1}).

    The depth is set beforehand, because at a whole-number shape the value settles long before
    its derivatives do. It grows with `variance`, which is on the scale of the smaller shape,
    and falls with `distance` from the mean, in standard deviations.
    """
    variance, distance = jax.lax.stop_gradient((variance, distance))
    digits = math.log(jnp.finfo(variance.dtype).eps) / math.log(2**-52)
    central = 10 * jnp.cbrt(variance) + 90 / (1 + variance)
    needed = 6 + digits * jnp.minimum(central, 20 + (400 + 90 / variance) / distance**2)
    feasible = needed <= MAX_TERMS
    depth = jnp.max(jnp.where(feasible, needed, 0), initial=1).astype(int)

    def climb(step: Array, below: Array) -> Array:
        denominator, numerator = level((depth - 1 - step).astype(below.dtype))
        return denominator + numerator / below

    bottom, _ = level(depth.astype(variance.dtype))
    return jnp.where(feasible, jnp.log(jax.lax.fori_loop(0, depth, climb, bottom)), jnp.nan)


def _beta_level(m: Array, a: Array, bx: Array, x: Array | float, gap: Array) -> tuple[Array, Array]:
    """Give a level of the lower beta tail's fraction, which is the gamma's when x is 0."""
    inverse = 1 / (a + (2 * m + 1))
    denominator = m + m * (bx - m * x) / (a + jnp.maximum(2 * m - 1, 1))
    denominator += (a + m) * inverse * (gap + 1 + m * (2 - x))
    numerator = (a + m) * inverse * ((a + m) * x + bx) * inverse * (m + 1) * (bx - (m + 1) * x)
    return denominator, numerator


def _log_gamma_fraction(a: Array, x: Array) -> Array:
    upper = x > a + 1
    below = jnp.where(upper, 0.0, x)

    def level(m: Array) -> tuple[Array, Array]:
        denominator, numerator = _beta_level(m, a, below, 0.0, a - below)
        return (
            jnp.where(upper, x - a + (2 * m + 1), denominator),
            jnp.where(upper, (m + 1) * (a - (m + 1)), numerator),
        )

    return _log_fraction(level, a, (x - a) / jnp.sqrt(a))


def _nearer_beta_fraction(a: Array, b: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Return where the upper tail converges faster, and the log fraction of the faster tail."""
    upper = (b + 1) * x > (a + 1) * y
    (a, b), (x, y) = swap_where(upper, a, b), swap_where(upper, x, y)
    gap, variance = a * y - b * x, a / (a + b) * b
    return upper, _log_fraction(
        lambda m: _beta_level(m, a, b * x, x, gap), variance, gap / jnp.sqrt(variance)
    )
