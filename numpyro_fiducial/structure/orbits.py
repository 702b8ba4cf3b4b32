"""Make the draws that the order test compares: by the group's law, or by solving the equation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.inverse import (
    by_row,
    carried_noise,
    closed_form,
    invert,
    is_invertible,
)
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.program import EQUATION_ROLES
from numpyro_fiducial.equation.solve import solve
from numpyro_fiducial.numerics.arrays import on_host, take
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS, batched, in_pieces
from numpyro_fiducial.structure.order import EPS, NUM_NOISE, Probes, full_coordinates, unknowns_at
from numpyro_fiducial.structure.record import Structure

KEY = np.array([0, 1], np.uint32)
PIECE = 128

# The true values tried: whether each is near the fit or near z = 0, and the log of the factor
# that widens it. Wide ones reach a fold far from the fit, whatever the data's units.
_AT_FIT = np.array([1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0], bool)
_WIDENING = np.array([0, 0, 2.5, 6, 12, 19, 27, -5, -13, 0, 0, 3])


def make_probes(structure: Structure) -> list[Probes] | None:
    """The probes that an exact variable must all pass; None if the group is truncated."""
    geometry = structure.geometry
    if structure.explicit_group:
        return [_by_group_law(geometry.centre, geometry.unit, geometry.funnel)]
    # Solving is slow, and its outcome does not depend on the observed values. Those of a like
    # data set serve again.
    program, key = structure.equation.program, (make_probes, structure.equation)
    read = program.role_sources(*EQUATION_ROLES)
    pairs = zip(structure.data.leaves, program.leaf_inputs, strict=True)
    fixed = [np.asarray(leaf).tobytes() for leaf, var in pairs if var in read]
    old_fixed, old, probes = program.kernels.get(key, (None, geometry, None))
    shift = np.abs(geometry.centre - old.centre) / np.minimum(geometry.unit, old.unit)
    if fixed != old_fixed or not (shift < 10).all():
        probes = _by_solving(structure)
        program.kernels[key] = fixed, geometry, probes
    return probes


@functools.lru_cache(maxsize=8)
def _deviates(size: int) -> tuple[np.ndarray, ...]:
    generator, count = np.random.default_rng(0), NUM_NOISE if size <= 100 else 16
    shape = (len(_WIDENING), count, size)
    decades = (
        generator.uniform(-1, 1, shape) * np.resize([1.0, 0.3, 1.5], len(_WIDENING))[:, None, None]
    )
    return generator.normal(size=shape), decades, *generator.normal(size=(2, len(_WIDENING), size))


@np.errstate(all="ignore")
def _by_group_law(centre: np.ndarray, unit: np.ndarray, funnel: np.ndarray) -> Probes:
    """θ ∘ gᵢ ∘ gⱼ⁻¹, where z ∘ h = z + exp(funnel @ (z - centre)) * h."""
    normal, decades, offset, scatter = _deviates(len(centre))
    is_scale, is_governed = funnel.any(axis=0), funnel.any(axis=1)
    strongest = funnel[np.abs(funnel).argmax(axis=0), np.arange(len(centre))]
    per_log_width = np.divide(1, strongest, out=np.zeros_like(centre), where=is_scale)
    away = np.arange(len(_WIDENING))[:, None] > 0
    widening = _WIDENING[:, None] + away * scatter

    def widths(z: np.ndarray) -> np.ndarray:
        return np.exp((z - centre) @ funnel.T)

    truth = np.where(_AT_FIT[:, None], centre, 0.0) + per_log_width * widening
    # A coordinate that no scale governs reaches far by longer steps instead.
    reach = np.where(is_governed, unit, unit * np.exp(widening))
    reach[-2:] = np.where(is_governed, unit, np.exp(widening[-2:]))
    truth += np.where(is_scale, 0.0, away * offset * reach * widths(truth))
    steps = normal * np.where(
        is_scale, per_log_width * 10 ** (decades / 2 - 0.2), reach[:, None] * 10**decades
    )
    forward = truth[:, None] + widths(truth)[:, None] * steps
    backward = -steps / np.exp(steps @ funnel.T)
    points = forward[:, :, None] + widths(forward)[:, :, None] * backward[:, None]
    return _probes(points, truth, 1e-13 * np.where(is_scale, 1.0, reach * widths(truth)))


def _probes(points: np.ndarray, truth: np.ndarray, error: np.ndarray) -> Probes:
    diagonal = np.arange(points.shape[1])
    points[:, diagonal, diagonal] = truth[:, None]
    return Probes(points, error + 4 * EPS * np.abs(truth))


@np.errstate(all="ignore")
def _by_solving(structure: Structure) -> list[Probes] | None:
    equation, data = structure.equation, Data(structure.data.leaves, structure.data.y)
    centre, unit = structure.geometry.centre, structure.geometry.unit
    size, generator = len(centre), np.random.default_rng(0)
    work = equation.num_rows * size
    count = 8 if work > 5000 else 16 if size == 1 or structure.group else 24

    # A stride is an e-fold of a scale, or of the odds of a correlation.
    stride = np.where(equation.constrained, 1.0, np.clip(1.0, unit, 100 * unit))
    pivots = _orbit(
        structure, data, count, np.where(equation.constrained, np.minimum(unit, 1.0), unit)
    )
    if pivots is None:
        return None
    has_edge, is_shift = _explore(structure, data, {name: u[0] for name, u in pivots.items()})
    if has_edge:
        return None

    near = [centre, *(centre + np.minimum(unit, stride) * generator.uniform(-1.5, 1.5, (2, size)))]
    origin = np.where(is_shift, 0.0, generator.uniform(-0.3, 0.3, size))
    far = [centre + ~is_shift * stride * length for length in (5, 13, -6)] if size > 1 else []
    truth = np.array([*near, origin, *far])
    anchor, first, second = np.indices((len(truth), count, count)).reshape(3, -1)
    y = on_host(_generate(equation, data, truth, pivots))
    z = _roots(structure, data, pivots, y, truth[anchor], anchor * count + first, second)
    # A search that went astray starts again from the solution for other noise.
    for offset in (1, 2, 3):
        other = np.roll(z.reshape(-1, count, size), offset, axis=1).reshape(z.shape)
        lost = np.flatnonzero(np.isnan(z[:, 0]) & ~np.isnan(other[:, 0]) & (anchor <= len(near)))
        if 0 < len(lost) <= len(z) / 8:
            pair = (anchor * count + first)[lost], second[lost]
            z[lost] = _roots(structure, data, pivots, y, other[lost], *pair)
    z = z.reshape(len(truth), count, count, size)
    # Far away the solver may fail where a solution exists; `_explore` answers for those parts.
    unsolved = np.isnan(z[..., 0]).mean(axis=(1, 2))
    if unsolved[: len(near)].max() > 0.01 or unsolved[len(near)] > 0.2:
        return None
    distance = np.nan_to_num(np.abs(z - truth[:, None, None]), nan=np.inf)
    found = [_probes(z, truth, 1e-10 * np.median(distance, axis=(1, 2)))]

    # Noise of ordinary size meets no fold far away along a shift, so those are tried apart.
    if (shifts := is_shift | (size == 1)).any():
        along = _by_group_law(centre[shifts], unit[shifts], np.zeros((shifts.sum(),) * 2))
        points = np.tile(centre, (*along.points.shape[:3], 1))
        nudges = np.tile(4 * EPS * np.abs(centre), (len(points), 1))
        points[..., shifts], nudges[:, shifts] = along
        found.append(Probes(points, nudges))
    return found


def _orbit(structure: Structure, data: Data, count: int, step: np.ndarray) -> Values | None:
    """`count` well spread values of the pivots, each of which has a solution at the data."""
    equation, centre = structure.equation, structure.geometry.centre
    generator = np.random.default_rng(1)
    has_inverse = is_invertible(equation)
    if structure.group and has_inverse and not carried_noise(equation):
        shape = (2 * count, len(centre))
        steps = generator.choice([-1, 1], shape) * 10 ** generator.uniform(-1, 0.2, shape)
        pivots = on_host(pivots_at(equation, data, centre + step * steps))
        finite = [np.isfinite(u).reshape(len(u), -1).all(axis=1) for u in pivots.values()]
        chosen = np.flatnonzero(np.all(finite, axis=0))
    else:
        pivots = on_host(draw_pivots(equation, data, KEY, 8 * count, equation.noise_names))
        index, start = np.arange(8 * count), np.tile(centre, (8 * count, 1))
        z = _roots(structure, data, pivots, data.y[None], start, 0 * index, index)
        chosen = np.flatnonzero(~np.isnan(z[:, 0]))
    if len(chosen) < count:
        return None
    return {name: value[chosen[:count]] for name, value in pivots.items()}


def _roots(
    structure: Structure,
    data: Data,
    pivots: Values,
    y: np.ndarray,
    start: np.ndarray,
    which_y: np.ndarray,
    which_pivots: np.ndarray,
) -> np.ndarray:
    """The solution from each start, or NaN. Pieces of one size share a compiled solver."""
    equation = structure.equation
    size = min(PIECE, max(8, MAX_BATCH_ELEMENTS // (equation.num_noise * len(structure.base))))

    def piece(which_y: np.ndarray, which_pivots: np.ndarray, start: np.ndarray) -> Array:
        return _solve(equation, data, structure.base, take(pivots, which_pivots), y[which_y], start)

    return in_pieces(piece, size, which_y, which_pivots, start)


@kernel
def _solve(equation: Equation, data: Data, rows: Any, pivots: Values, y: Any, start: Any) -> Any:
    z, solved = jax.vmap(functools.partial(solve, equation, data, rows=rows))(pivots, y, start)
    return jnp.where(solved[:, None], z, jnp.nan)


@kernel
def _generate(equation: Equation, data: Data, truth: Any, pivots: Values) -> Any:
    def one(z: Array, pivots: Values) -> Array:
        return equation.generate_from_pivots(data, equation.unknowns(data, z), pivots)

    y = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(truth, pivots)
    return y.reshape(-1, equation.num_rows)


@kernel
def pivots_at(equation: Equation, data: Data, points: Any) -> Values:
    """The pivots behind the data at each row of coordinates."""

    def one(z: Array) -> Values:
        params = equation.unknowns(data, z)
        return equation.pivots_from_noise(data, params, invert(equation, data, params, {}).noise)

    return jax.vmap(one)(points)


def _explore(structure: Structure, data: Data, pivots: Values) -> tuple[bool, np.ndarray]:
    """Whether the unknowns run into an edge, and which coordinates only shift the data.

    In a whole group a coordinate keeps moving the noise however far it goes. Where that motion
    dies away, as it does in `exp(a) + u` for falling a, some noise has no solution.
    """
    centre, unit = structure.geometry.centre, structure.geometry.unit
    size = len(centre)
    lengths = np.stack(
        [0 * unit + 12, 12 * unit, 14 + np.abs(centre), 0 * unit + 25, 1e6 * unit], axis=1
    )
    lengths = np.column_stack([0 * unit, lengths, -lengths])
    axes = np.repeat(np.eye(size), lengths.shape[1], axis=0)
    points = centre + axes * lengths.reshape(-1, 1)
    valid = unknowns_at(structure, full_coordinates(structure, points))[1]
    speeds = on_host(_speeds(structure.equation, data, points, axes, pivots))
    speeds = np.where(valid & (speeds > 0), speeds, np.nan).reshape(size, -1)
    ratios = speeds / speeds[:, :1]
    return bool((ratios < 1e-3).any()), np.asarray((np.abs(ratios - 1) < 0.1).all(axis=1))


@kernel
def _speeds(equation: Equation, data: Data, points: Any, axes: Any, pivots: Values) -> Any:
    """How fast a step along each axis moves the data, in units of the noise's effect on them."""
    generator, plan = np.random.default_rng(0), closed_form(equation)
    real = [name for name, u in pivots.items() if jnp.issubdtype(u.dtype, jnp.floating)]
    shake = {name: generator.uniform(1, 2, pivots[name].shape) for name in real}

    def one(inputs: tuple[Array, Array]) -> Array:
        z, axis = inputs

        def generate(z: Array, varied: Values) -> Array:
            return equation.generate_from_pivots(data, equation.unknowns(data, z), pivots | varied)

        varied = {name: pivots[name] for name in real}
        y, linear = jax.linearize(generate, z, varied)
        motion = linear(axis, jax.tree.map(jnp.zeros_like, varied))
        if plan is not None and not plan.carried:
            # Rows that share noise move together, which only the inverse takes apart.
            params = equation.unknowns(data, z)

            def pivot_rows(y: Array) -> Array:
                noise = invert(equation, data._replace(y=y), params, {}).noise
                return by_row(equation, equation.pivots_from_noise(data, params, noise))

            ratio = jax.jvp(pivot_rows, (y,), (motion,))[1]
        else:
            ratio = motion / linear(jnp.zeros_like(z), shake)
        return jnp.where(jnp.isfinite(ratio), jnp.abs(ratio), 0.0).max()

    return batched(one, (points, axes), equation.num_noise)
