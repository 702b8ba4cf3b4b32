"""A safeguarded Newton iteration for many scalar equations at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

MAX_STEPS = 200


class _Search(NamedTuple):
    point: Array
    low: Array
    high: Array
    last_defined: Array
    last_step: Array
    seen_below: Array
    seen_above: Array
    found: Array
    done: Array
    steps: Array


def solve_increasing(
    function: Callable[[Array], Array], start: Array, *, atol: ArrayLike = 0.0
) -> Array:
    """Find the root of each element of an elementwise, increasing function on the real line.

    Newton steps are taken while they stay inside a bracket and shrink; otherwise the bracket
    is widened or halved. NaN marks the end of the function's domain, which must hold `start`.
    The result is differentiable, to any order, in whatever `function` closes over.

    Parameters
    ----------
    function
        Element i of its result depends on element i of its argument alone.
    start
        A first guess, with the shape of the result.
    atol
        A step this small ends the search, as does one that is small relative to the point.

    Returns
    -------
    Array
        The roots: -inf where the function is positive throughout, and inf where it is negative.
    """
    return jax.lax.custom_root(
        function,
        start,
        lambda f, guess: _search(f, guess, atol),
        lambda tangent, value: value / tangent(jnp.ones_like(value)),
    )


def _search(function: Callable[[Array], Array], start: Array, atol: ArrayLike) -> Array:
    limits = jnp.finfo(start.dtype)
    far = float(limits.max) ** 0.5

    def advance(state: _Search) -> _Search:
        point = state.point
        value, slope = jax.jvp(function, (point,), (jnp.ones_like(point),))
        defined = ~jnp.isnan(value)
        above = jnp.where(defined, value > 0, point > state.last_defined)
        low, high = jnp.where(above, state.low, point), jnp.where(above, point, state.high)
        seen_below, seen_above = state.seen_below | (value < 0), state.seen_above | (value > 0)

        step = jnp.where(value == 0, 0.0, -value / slope)
        newton = point + step
        tolerance = 16 * limits.eps * jnp.abs(point) + atol
        converged = (value == 0) | ((jnp.abs(step) <= tolerance) & jnp.isfinite(slope))
        trusted = (newton > low) & (newton < high) & (jnp.abs(step) < 0.7 * state.last_step)
        trusted &= jnp.abs(newton) < far
        following = jnp.where(converged | trusted, newton, _fallback(low, high, state.last_step))

        collapsed = high - low <= tolerance
        found = converged | (collapsed & seen_below & seen_above)
        return _Search(
            point=jnp.where(state.done, point, following),
            low=low,
            high=high,
            last_defined=jnp.where(defined, point, state.last_defined),
            last_step=jnp.abs(following - point),
            seen_below=seen_below,
            seen_above=seen_above,
            found=jnp.where(state.done, state.found, found),
            done=state.done | found | collapsed | (jnp.abs(point) > far),
            steps=state.steps + 1,
        )

    infinite, false = jnp.full_like(start, jnp.inf), jnp.zeros(start.shape, bool)
    first = _Search(
        start, -infinite, infinite, start, infinite, false, false, false, false, jnp.array(0)
    )
    end = jax.lax.while_loop(lambda s: ~s.done.all() & (s.steps < MAX_STEPS), advance, first)
    missed = jnp.where(end.seen_above, -jnp.inf, jnp.where(end.seen_below, jnp.inf, jnp.nan))
    return jnp.where(end.found | (end.seen_below & end.seen_above), end.point, missed)


def _fallback(low: Array, high: Array, last_step: Array) -> Array:
    """Step far out of an open bracket; halve a closed one, by decades while it spans many."""
    edge = jnp.where(jnp.isfinite(low), low, high)
    reach = jnp.where(jnp.isfinite(last_step), 4 * last_step, 1.0)
    reach *= jnp.sqrt(jnp.maximum(1.0, reach))
    outward = jnp.where(jnp.isfinite(low), edge + reach, edge - reach)
    near, far = jnp.minimum(abs(low), abs(high)), jnp.maximum(abs(low), abs(high))
    by_decades = jnp.sign(low + high) * jnp.sqrt(jnp.maximum(near, 1.0) * far)
    middle = jnp.where(far > 8 * jnp.maximum(near, 1.0), by_decades, low + (high - low) / 2)
    return jnp.where(jnp.isfinite(high - low), middle, outward)
