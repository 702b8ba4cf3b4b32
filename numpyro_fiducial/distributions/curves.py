"""A law as its two log tails and their inverse, and the ways to build one law from others."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_fiducial.distributions.logspace import (
    Tails,
    as_real,
    from_smaller,
    log_add,
    log_complement,
    log_or_minus_inf,
    swap_where,
)
from numpyro_fiducial.distributions.standard import Map, Step, is_constant
from numpyro_fiducial.numerics.roots import solve_increasing

TailFunction = Callable[[Array], Tails]


class Curve(NamedTuple):
    """A continuous law.

    Attributes
    ----------
    tails
        The log CDF and log survival function, on the whole line and at both infinities.
    quantile
        The point at which the first exceeds the second by a given amount.
    """

    tails: TailFunction
    quantile: Map


def within(tails: TailFunction, low: Any = -math.inf, high: Any = math.inf) -> TailFunction:
    """Extend tails that hold strictly between two ends, with zero derivatives outside."""

    def extended(x: Array) -> Tails:
        below, above = x <= low, x >= high
        log_cdf, log_sf = tails(jnp.where(below | above, _interior(low, high), x))
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0.0, log_cdf)),
            jnp.where(above, -jnp.inf, jnp.where(below, 0.0, log_sf)),
        )

    return extended


def _interior(low: Any, high: Any) -> Any:
    if isinstance(low, float) and isinstance(high, float) and low < 0.5 < high:
        return 0.5
    low, high = jax.lax.stop_gradient((as_real(low), as_real(high)))
    inset = jnp.minimum(high / 2 - low / 2, 1 + jnp.minimum(jnp.abs(low), jnp.abs(high)))
    from_high = jnp.where(jnp.isfinite(high), high - inset, 0.0)
    return jnp.where(jnp.isfinite(low), low + inset, from_high)


def mapped(curve: Curve, *steps: Step) -> Curve:
    """Return the law that results from taking monotone, elementwise steps in turn."""
    if not steps:
        return curve
    forward, inverse, low, high, sign, _ = steps[0]
    assert inverse is not None
    increasing = isinstance(sign, float) and sign > 0

    def tails(x: Array) -> Tails:
        pair = curve.tails(inverse(x))
        return pair if increasing else swap_where(sign < 0, *pair)

    def quantile(w: Array) -> Array:
        return forward(curve.quantile(w if increasing else sign * w))

    return mapped(Curve(within(tails, low, high), quantile), *steps[1:])


def symmetric(log_upper: Map, upper_quantile: Map) -> Curve:
    """Build a law that is symmetric about 0 from its log survival function there and above."""

    # `where` in place of `abs` keeps the derivatives right at the centre.
    def tails(x: Array) -> Tails:
        smaller = log_upper(jnp.where(x > 0, x, -x))
        return swap_where(x > 0, smaller, jnp.log1p(-jnp.exp(smaller)))

    def quantile(w: Array) -> Array:
        side = jnp.where(w > 0, 1.0, -1.0)
        return side * upper_quantile(jax.nn.log_sigmoid(-side * w))

    return Curve(within(tails), quantile)


def solved(
    tails: TailFunction,
    start: Map = jnp.zeros_like,
    to_support: Map | None = None,
    *,
    unitless: bool = True,
) -> Curve:
    """Complete a law by root finding, over the line or its increasing image `to_support`.

    A `unitless` line, such as a logarithm, lets the search stop at a fixed, small step.
    """

    def quantile(w: Array) -> Array:
        def excess(point: Array) -> Array:
            log_cdf, log_sf = tails(to_support(point) if to_support else point)
            return log_cdf - log_sf - target

        target = jnp.where(jnp.isfinite(w), w, 0.0)
        guess = jax.lax.stop_gradient(start(target))
        guess = jnp.broadcast_to(guess, jax.eval_shape(excess, guess).shape)
        atol = float(jnp.finfo(w.dtype).eps) ** 0.7 if unitless else 0.0
        root = jnp.where(jnp.isfinite(w), solve_increasing(excess, guess, atol=atol), w)
        return to_support(root) if to_support else root

    return Curve(tails, quantile)


def truncated(curve: Curve, log_density: Map | None, low: Any, high: Any) -> Curve:
    """Condition a law on lying between two ends, which may be infinite."""
    # An end that is known to be open costs nothing to compile.
    open_below, open_above = is_constant(low, -math.inf), is_constant(high, math.inf)
    never, always = as_real(-math.inf), as_real(0.0)
    at_low = (never, always) if open_below else curve.tails(as_real(low))
    at_high = (always, never) if open_above else curve.tails(as_real(high))

    def log_below(x: Any, at_x: Tails) -> Array:
        return at_x[0] if open_below else _log_mass(low, at_low, x, at_x, log_density)

    def log_above(x: Any, at_x: Tails) -> Array:
        return at_x[1] if open_above else _log_mass(x, at_x, high, at_high, log_density)

    log_total = at_low[1] if open_above else log_below(high, at_high)

    def tails(x: Array) -> Tails:
        at_x = curve.tails(x)
        return from_smaller(log_below(x, at_x) - log_total, log_above(x, at_x) - log_total)

    def quantile(w: Array) -> Array:
        log_cdf = log_add(at_low[0], log_total + jax.nn.log_sigmoid(w))
        log_sf = log_add(at_high[1], log_total + jax.nn.log_sigmoid(-w))
        x = curve.quantile(log_cdf - log_sf)
        return jnp.where(x < low, low, jnp.where(x > high, high, x))

    return Curve(within(tails, low, high), quantile)


def folded(curve: Curve, log_density: Map | None) -> Curve:
    """Return the law of the absolute value."""

    def tails(x: Array) -> Tails:
        left, right = curve.tails(-x), curve.tails(x)
        return from_smaller(_log_mass(-x, left, x, right, log_density), log_add(left[0], right[1]))

    return solved(within(tails, 0.0), to_support=jnp.exp)


def _log_mass(
    low: Array, at_low: Tails, high: Array, at_high: Tails, log_density: Map | None
) -> Array:
    """Return the log probability of an interval, as a difference of the smaller tails.

    Where that cancels, the midpoint rule takes over; `log_density` must be finite at 1.
    """
    upper = at_low[1] < at_high[0]
    whole, part = jnp.where(upper, at_low[1], at_high[0]), jnp.where(upper, at_high[1], at_low[0])
    log_share = part - jnp.where(jnp.isneginf(whole), 0.0, whole)
    if log_density is None:
        return whole + log_complement(log_share)
    narrow = log_share > -(float(jnp.finfo(whole.dtype).eps) ** (1 / 3))
    low, high = jnp.where(narrow, low, 0.0), jnp.where(narrow, high, 2.0)
    midpoint_rule = log_or_minus_inf(high - low) + log_density((low + high) / 2)
    return jnp.where(
        narrow, midpoint_rule, whole + log_complement(jnp.where(narrow, -1, log_share))
    )
