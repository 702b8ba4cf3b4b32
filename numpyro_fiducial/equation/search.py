"""Solve a square equation at many draws of the noise, and look for second solutions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to

from numpyro_fiducial.distributions.standard import has_density, innermost
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.solve import follow, residual, solve
from numpyro_fiducial.numerics.arrays import namespace, on_host, take
from numpyro_fiducial.numerics.batching import (
    MAX_BATCH_ELEMENTS,
    Report,
    batched,
    ignore,
    in_pieces,
)
from numpyro_fiducial.numerics.control import repeat
from numpyro_fiducial.numerics.roots import solve_increasing

PIECE = 512
MAX_RETRIES = 4
UPHILL_REACH = 100
NUM_NEIGHBOURS = 256


class Search(NamedTuple):
    """An equation and its data, with the place and the spread of its solutions in z."""

    equation: Equation
    data: Data
    centre: Any
    unit: Any


def piece_size(equation: Equation) -> int:
    """How many draws are solved at once."""
    elements = equation.num_unknowns * (equation.num_rows + equation.num_noise)
    return int(np.clip(MAX_BATCH_ELEMENTS // elements, 1, PIECE))


def roots_from(search: Search, pivots: Values, starts: Any, report: Report = ignore) -> Any:
    """Each draw's solution in z, searched for from its own start; NaN where none was found."""
    equation, data, _, unit = search
    method = _bracket if equation.num_unknowns == 1 else _newton
    function = functools.partial(method, equation, data, unit)
    return in_pieces(function, piece_size(equation), pivots, starts, report=report)


def roots(search: Search, pivots: Values, report: Report) -> Any:
    """Each draw's solution in z, or NaN.

    A draw that fails is reached again from the most similar draw that is solved, so that a
    failure of the search is not taken for a draw without a solution.
    """
    xp, count = namespace(search.data, pivots), len(next(iter(pivots.values())))
    z = roots_from(search, pivots, xp.tile(search.centre, (count, 1)), report)
    if xp is np and np.isfinite(z).all():
        return z
    features = xp.concatenate([value.reshape(count, -1) for value in pivots.values()], axis=1)
    features = features - xp.median(features, axis=0)
    features = xp.arcsinh(features / (xp.median(xp.abs(features), axis=0) + 1e-300))

    def retry(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        z, fresh, tries = state
        failed = xp.isnan(z[:, 0])
        known = xp.argsort(2 * failed + ~fresh, stable=True)[:NUM_NEIGHBOURS]
        penalty = xp.where(failed[known], np.inf, xp.sum(features[known] ** 2, axis=1))

        def from_neighbour(noise: Values, own: Any, wanted: Any) -> Any:
            nearest = known[xp.argmin(penalty - 2 * own @ features[known].T, axis=1)]
            starts = xp.where(wanted[:, None], z[nearest], np.nan)
            if search.equation.num_unknowns == 1:
                return roots_from(search, noise, starts)
            return _follow(search.equation, search.data, noise, take(pivots, nearest), starts)

        # Only the host can leave out the draws that are solved already.
        index = np.flatnonzero(failed) if xp is np else np.arange(count)
        size = piece_size(search.equation)
        found = in_pieces(from_neighbour, size, *take((pivots, features, failed), index))
        if xp is np:
            found = found[np.maximum(np.cumsum(failed) - 1, 0)]
        return xp.where(failed[:, None], found, z), failed & ~xp.isnan(found[:, 0]), tries + 1

    def running(state: tuple[Any, Any, Any]) -> Any:
        z, fresh, tries = state
        return xp.isnan(z).any() & fresh.any() & (tries < MAX_RETRIES)

    return repeat(running, retry, (z, ~xp.isnan(z[:, 0]), 0))[0]


@kernel
def _newton(equation: Equation, data: Data, _: Array, pivots: Values, starts: Array) -> Array:
    z, solved = jax.vmap(lambda u, start: solve(equation, data, u, data.y, start))(pivots, starts)
    return jnp.where(solved[:, None], z, jnp.nan)


@kernel
def _follow(equation: Equation, data: Data, pivots: Values, known: Values, starts: Array) -> Array:
    z, solved = jax.vmap(functools.partial(follow, equation, data))(pivots, known, starts)
    return jnp.where(solved[:, None], z, jnp.nan)


@kernel
def _bracket(equation: Equation, data: Data, unit: Array, pivots: Values, starts: Array) -> Array:
    """With one unknown, look for a change of sign downhill, and failing that uphill."""

    def mismatch(t: Array) -> Array:
        one = functools.partial(_mismatch, equation, data)
        return jax.vmap(one)(pivots, starts + unit * t[:, None])

    origin = jnp.zeros(len(starts))
    atol = 1e-13 + 4 * jnp.finfo(float).eps * jnp.abs(starts[:, 0] / unit)
    _, slope = jax.jvp(mismatch, (origin,), (jnp.ones_like(origin),))

    def look(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        t, sign, passes = state
        open_ = ~jnp.isfinite(t)
        found = solve_increasing(
            lambda t: jnp.where(open_, sign * mismatch(t), t), origin, atol=atol
        )
        # Far uphill, a change of sign is more likely an overflow than a root.
        spurious = (passes > 0) & (jnp.abs(slope) > 0) & (jnp.abs(found) > UPHILL_REACH)
        return jnp.where(open_ & ~spurious, found, t), -sign, passes + 1

    t, _, _ = jax.lax.while_loop(
        lambda state: ~jnp.isfinite(state[0]).all() & (state[2] < 2),
        look,
        (origin + jnp.nan, jnp.where(slope < 0, -1.0, 1.0), jnp.array(0)),
    )
    return jnp.where(jnp.isfinite(t)[:, None], starts + unit * t[:, None], jnp.nan)


def _mismatch(equation: Equation, data: Data, pivots: Values, z: Array) -> Array:
    return residual(equation, data, equation.unknowns(data, z), pivots, data.y)[0][0]


def _on_grid(equation: Equation, data: Data, pivots: Values, grid: Array) -> Array:
    """The residual of one unknown's equation, by draw and by value of z."""

    def along(noise: Values) -> Array:
        return jax.vmap(lambda z: _mismatch(equation, data, noise, z[None]))(grid)

    return batched(along, pivots, len(grid) * (1 + equation.num_noise))


def has_second_root(search: Search, pivots: Values, z: Any) -> Any:
    """Whether any of these draws, solved at z, has another solution."""
    equation, data, centre, unit = search
    if equation.num_unknowns == 1:
        return on_host(_changes_sign_twice(equation, data, centre, unit, pivots))
    xp, size = namespace(data, pivots, z), piece_size(equation)
    generator, shape = np.random.default_rng(0), (max(size, 64), equation.num_unknowns)
    pivots, z = take((pivots, z), np.arange(shape[0]) % len(z))
    # Second roots mostly come from a symmetry: a change of sign, a period, or an exchange.
    flips = generator.choice([-1.0, 1.0], shape)
    jumps = generator.normal(size=shape) * 10 ** generator.uniform(0, 1.5, (shape[0], 1))
    shuffled = xp.take_along_axis(z, generator.random(shape).argsort(axis=1), axis=1)
    method = np.arange(shape[0])[:, None] % 5
    starts = xp.select(
        [method < 2, method == 2, method == 3],
        [z * flips, z + unit * jumps, z + jumps / 3],
        shuffled,
    )
    gap = xp.abs(roots_from(search, pivots, starts) - z)
    return xp.any(gap > 0.01 * (unit + xp.abs(z - centre)) + 1e-12 * xp.abs(z))


@kernel
def _changes_sign_twice(
    equation: Equation, data: Data, centre: Array, unit: Array, pivots: Values
) -> Array:
    ladder = np.geomspace(0.03, 12, 10)
    offsets = jnp.concatenate(
        [
            unit * np.sinh(np.linspace(-7, 7, 41)),
            centre * np.array([-9, -4, -2.5, -1.9, -1.5, -1, -0.5, 0.5, 2, 7]),
            np.concatenate([-ladder, ladder]) - centre,
        ]
    )
    # A constrained unknown is exponential in z, and special functions fail at absurd values.
    offsets = jnp.where(equation.constrained[0], jnp.clip(offsets, -20, 20), offsets)
    values = _on_grid(equation, data, pivots, centre + jnp.sort(offsets))
    clear = jnp.abs(values) > 64 * jnp.finfo(float).eps * jnp.abs(data.y)
    position = jnp.arange(values.shape[1])

    def surrounds(outer: Array, inner: Array) -> Array:
        first = jnp.where(outer, position, len(position)).min(axis=1, keepdims=True)
        last = jnp.where(outer, position, -1).max(axis=1, keepdims=True)
        return jnp.any(inner & (position > first) & (position < last))

    above, below = clear & (values > 0), clear & (values < 0)
    return surrounds(above, below) | surrounds(below, above)


def overshoots(search: Search, pivots: Values) -> tuple[Any, Any]:
    """For one unknown: where each draw belongs if it has no root, and whether it must have one.

    The place is z = -inf or inf, the end of the range at which G comes nearest to the data. It
    is NaN for a draw that an invariant rules out, as the sign of y does in y = θu with θ > 0.
    """
    equation, data, centre, unit = search
    return on_host(_overshoots(equation, data, centre, unit, pivots))


def is_possible(search: Search, pivots: Values) -> Any:
    """For one unknown: whether noise far in its tails has a root, if none of `pivots` has."""
    return overshoots(search, _exaggerate(search.equation, search.data, pivots))[1].any()


@kernel
def _exaggerate(equation: Equation, data: Data, pivots: Values) -> Values:
    def stretch(name: str, values: Array) -> Array:
        law = equation.pivot_law(data, name)
        # Only a density vouches for the support.
        if not has_density(law) or law.support.is_discrete:
            return values
        transform, factors = biject_to(law.support), np.geomspace(1, 100, len(values))
        return jax.vmap(lambda u, factor: transform(factor * transform.inv(u)))(values, factors)

    return {name: stretch(name, values) for name, values in pivots.items()}


@kernel
def _overshoots(
    equation: Equation, data: Data, centre: Array, unit: Array, pivots: Values
) -> tuple[Array, Array]:
    reach = jnp.where(
        equation.constrained[0],
        jnp.array([3.0, 10.0, 30.0, 100.0]),
        unit * jnp.array([1e1, 1e3, 1e8, 1e20]),
    )
    values = _on_grid(equation, data, pivots, centre + jnp.concatenate([-reach, reach, 0 * unit]))
    middle = values[:, -1]
    ends = jnp.stack([middle, middle])
    for rung in range(len(reach)):
        further = values[:, [rung, len(reach) + rung]].T
        ends = jnp.where(jnp.isnan(further), ends, further)

    # Where G no longer feels the noise, the model there cannot have produced the data.
    def spread(values: Array) -> Array:
        return jnp.nanmax(values, axis=-1) - jnp.nanmin(values, axis=-1)

    degenerate = spread(ends) <= 1e-12 * spread(middle)
    distance = jnp.where(degenerate[:, None], jnp.inf, jnp.abs(ends))
    approached = (distance.min(axis=0) <= jnp.abs(middle)) & (ends[0] != ends[1])

    # If G rises for some draws and falls for others, and the two never meet, y shows which.
    rising, falling = ends[1] > ends[0], ends[1] < ends[0]

    def cut_off(group: Array, other: Array, values: Array) -> Array:
        top = jnp.where(group, values, -jnp.inf).max()
        apart = other.any() & (top <= jnp.where(other, values, jnp.inf).min())
        return group & apart & (top < 0)

    for group, other in ((rising, falling), (falling, rising)):
        approached &= ~cut_off(group, other, ends) & ~cut_off(group, other, -ends)
    place = jnp.where(distance[0] <= distance[1], -jnp.inf, jnp.inf)
    return jnp.where(approached, place, jnp.nan)[:, None], jnp.sign(ends).prod(axis=0) < 0


@kernel
def unknowns_at(equation: Equation, data: Data, z: Any) -> Values:
    """The unknowns for many z. An infinite coordinate gives the boundary exactly."""

    def one(z: Array) -> Values:
        params = equation.unknowns(data, z)
        for name, columns in equation.columns.items():
            limit = innermost(equation.constraint(data, params, name))
            # NumPyro's sigmoid stops just short of 0 and 1.
            if hasattr(limit, "lower_bound") and hasattr(limit, "upper_bound"):
                own = z[columns].reshape(equation.shape(name))
                edge = jnp.where(own < 0, limit.lower_bound, limit.upper_bound)
                params[name] = jnp.where(jnp.isinf(own), edge, params[name])
        return params

    return jax.vmap(one)(z)
