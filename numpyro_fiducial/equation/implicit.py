"""Solve the equation for its noise numerically, where no closed form applies.

Inside this module the noise is one vector, ordered so that element i is solved from row i.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import describe_row
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.sparsity import Blocks, arrange, find_entries, match_rows
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics import linalg
from numpyro_fiducial.numerics.batching import batched
from numpyro_fiducial.numerics.roots import solve_increasing

MAX_STEPS = 100
# Where the search starts, in unconstrained noise: not at 0, where u³ has no slope.
START = 0.125

Map = Callable[[Array], Array]


class _System(NamedTuple):
    """G at fixed unknowns, and the map from the real line onto each element's support."""

    generate: Map
    onto_support: Map
    y: Array
    blocks: Blocks


def matching(equation: Equation) -> np.ndarray:
    """For each row, the index in the concatenated noise that is solved from it."""
    return _blocks(equation).matching


def is_elementwise(equation: Equation) -> bool:
    """Whether each row reads one noise value, which no other row reads."""
    return _blocks(equation).num_stages == 1


def num_elements(equation: Equation) -> int:
    """About how many numbers one call of `invert` holds, for `compiled.batched`."""
    return equation.num_rows * (1 if equation.blocks is None else _blocks(equation).size)


def _blocks(equation: Equation) -> Blocks:
    return equation.blocks  # type: ignore[return-value]


def _join(equation: Equation, noise: Values) -> Array:
    return jnp.concatenate([noise[name].ravel() for name in equation.noise_names])


def _maps(equation: Equation, data: Data, params: Values) -> tuple[Map, Map]:
    """G, and the map onto the support, for the concatenated noise."""

    def onto_support(free: Array) -> Array:
        noise = equation.unflatten_noise(free)
        for name in noise:
            if equation.program.reads("law", name) <= params.keys():
                support = equation.law(data, params, name).support
                if support is not None and not support.event_dim:
                    noise[name] = biject_to(support)(noise[name]).astype(free.dtype)
        return _join(equation, noise)

    def generate(flat: Array) -> Array:
        return equation.generate(data, params, equation.unflatten_noise(flat))

    return generate, onto_support


def _reorder(values: Array, order: np.ndarray) -> Array:
    return values if (np.diff(order) > 0).all() else values[order]


def _system(equation: Equation, data: Data, params: Values) -> _System:
    generate, onto_support = _maps(equation, data, params)
    order = matching(equation)
    back = np.argsort(order)
    return _System(
        lambda u: generate(_reorder(u, back)),
        lambda free: _reorder(onto_support(_reorder(free, back)), order),
        jnp.asarray(data.y, float),
        _blocks(equation),
    )


@np.errstate(all="ignore")
def find_blocks(equation: Equation, data: Data, z: np.ndarray) -> Blocks:
    """The sparsity of ∂G/∂u, from probes at z and around it. There is as much noise as data."""
    size, generator = equation.num_rows, np.random.default_rng(0)
    for name in equation.noise_names:
        if not np.issubdtype(equation.dtype(name), np.floating):
            raise FiducialError(
                f"Noise site {name!r} is discrete, so the equation cannot be solved for it. "
                "Use continuous noise, or observe counts with a `numpyro.sample` site."
            )
    entries, affine = [], True
    # A coefficient that is zero, or a factor that underflows, hides entries from one probe.
    for probe, (keep, jump) in enumerate([(1, 0), (1, 0.3), (1, 1e-3), (0, 1), (0, 1e-9), (1, 3)]):
        point = keep * z + jump * generator.normal(size=len(z))
        free = generator.normal(size=size)
        product = functools.partial(_product, equation, data, point, free)
        entries.append(find_entries(product, size))
        affine = affine and _looks_affine(equation, data, point, generator)
        if probe >= 2 and (order := match_rows(np.hstack(entries), size)).min() >= 0:
            return arrange(np.hstack(entries), order, affine)
    raise FiducialError(
        f"Observation {describe_row(equation, int(order.argmin()))} has no noise of its own, so "
        "the equation cannot be solved for its noise. Let one noise value enter each observation "
        "smoothly, and check that the equation is finite at the first guess."
    )


def _product(equation: Equation, data: Data, z: Any, free: Any, tangents: Any) -> np.ndarray:
    return np.asarray(_probe(equation, data, z, free, tangents)[2])


@kernel
def _probe(
    equation: Equation, data: Data, z: Array, free: Array, tangents: Array
) -> tuple[Array, Array, Array]:
    generate, onto_support = _maps(equation, data, equation.unknowns(data, z))
    noise = onto_support(free)
    value, linear = jax.linearize(generate, noise)
    return noise, value, jax.vmap(linear)(tangents)


def _looks_affine(equation: Equation, data: Data, z: Any, generator: np.random.Generator) -> bool:
    """Whether the slopes are the same to the last bit at noise of all sizes, with no jumps."""
    free, tangents = generator.normal(size=(2, 3, equation.num_rows))
    noise, value, slopes = jax.device_get(_probe(equation, data, z, free[0], tangents))
    for far in (-free[0], 5 * free[1], -5 * free[1], 300 * free[2], -300 * free[2]):
        other, other_value, other_slopes = jax.device_get(_probe(equation, data, z, far, tangents))
        if np.isfinite(other).all() and not np.array_equal(slopes, other_slopes, equal_nan=True):
            return False
        rise = _product(equation, data, z, free[0], np.tile(other - noise, (3, 1)))[0]
        slack = 1e-9 * np.abs(rise).max() + 1e-13 * np.abs(value)
        if np.any(np.abs(other_value - value - rise) > slack):
            return False
    return bool(np.isfinite(slopes).any())


def invert(equation: Equation, data: Data, params: Values) -> tuple[Values, Array]:
    """The noise that gives `data.y` (NaN if none does), and each row's share of log |det ∂u/∂y|."""
    system = _system(equation, data, params)
    noise, log_slope = (_solve_blocks if system.blocks.groups else _substitute)(system)
    # This catches a search that ended at a jump or a pole, and an atom of the data's law.
    value = system.generate(noise)
    size = jnp.abs(system.y) + jnp.exp(-log_slope) * (1 + jnp.abs(noise))
    tolerance = jnp.finfo(value.dtype).eps ** 0.4 * size
    if system.blocks.num_stages > 1:
        tolerance += jnp.finfo(value.dtype).eps ** 0.7 * jnp.abs(system.y).max()
    found = (jnp.abs(value - system.y) <= tolerance) & jnp.isfinite(log_slope)
    noise, log_slope = jnp.where(found, noise, jnp.nan), jnp.where(found, log_slope, jnp.nan)
    return equation.unflatten_noise(_reorder(noise, np.argsort(matching(equation)))), log_slope


def _substitute(system: _System) -> tuple[Array, Array]:
    """Solve a triangular system one stage at a time. An elementwise one has a single stage."""
    generate, onto_support, y, blocks = system
    start, eps = jnp.full_like(y, START), jnp.finfo(y.dtype).eps

    def solve_stage(state: tuple[Array, Array], stage: Any) -> tuple[tuple[Array, Array], None]:
        noise, slopes = state
        active = blocks.stage == stage
        tangent = jnp.asarray(active, y.dtype)
        value, slope = jax.jvp(generate, (noise,), (tangent,))
        if blocks.affine:
            noise -= jnp.where(active, value - y, 0.0) / jnp.where(active, slope, 1.0)
            return (noise, jnp.where(active, slope, slopes)), None
        sign = jnp.where(slope * jax.jvp(onto_support, (start,), (tangent,))[1] < 0, -1.0, 1.0)

        def mismatch(free: Array) -> Array:
            error = sign * (generate(jnp.where(active, onto_support(free), noise)) - y)
            # Rounding error counts as zero, which ends the search, but keeps its derivative.
            rounding = jnp.where(jnp.abs(error) <= 2 * eps * jnp.abs(y), error, 0.0)
            return jnp.where(active, error - jax.lax.stop_gradient(rounding), free - start)

        free = solve_increasing(mismatch, start, atol=16 * eps)
        found = jnp.where(jnp.isfinite(free), onto_support(free), jnp.nan)
        noise = jnp.where(active, found, noise)
        return (noise, jnp.where(active, jax.jvp(generate, (noise,), (tangent,))[1], slopes)), None

    state = onto_support(start), jnp.ones_like(y)
    if blocks.num_stages == 1:
        (noise, slopes), _ = solve_stage(state, 0)
    else:
        (noise, slopes), _ = jax.lax.scan(solve_stage, state, jnp.arange(blocks.num_stages))
    return noise, -jnp.log(jnp.abs(slopes))


def _matrices(blocks: Blocks, linear: Map, dtype: Any) -> list[Array]:
    """For each group, the diagonal blocks of a linear map, as (blocks, size, size)."""
    tangents = jnp.asarray(blocks.stage == jnp.arange(blocks.num_stages)[:, None], dtype)
    columns = jax.vmap(linear, out_axes=1)(tangents)
    return [columns[rows, : rows.shape[1]] for rows in blocks.groups]


def _scatter(blocks: Blocks, parts: list[Array]) -> Array:
    """Put each group's values, by row or by block, into the order of the rows."""
    pairs = zip(parts, blocks.groups, strict=True)
    flat = jnp.concatenate([jnp.broadcast_to(part, rows.shape).ravel() for part, rows in pairs])
    return _reorder(flat, np.argsort(np.concatenate([rows.ravel() for rows in blocks.groups])))


def _divide(blocks: Blocks, matrices: list[Array], values: Array) -> Array:
    pairs = zip(matrices, blocks.groups, strict=True)
    return _scatter(blocks, [_solve_linear(matrix, values[rows]) for matrix, rows in pairs])


def _solve_linear(matrix: Array, vector: Array) -> Array:
    if matrix.shape[-1] != 2:
        return (linalg.inverse(matrix) * vector[..., None, :]).sum(axis=-1)
    # Points in the plane are common, and LAPACK is slow on many tiny systems.
    (a, b), (c, d), (x, y) = matrix[:, 0].T, matrix[:, 1].T, vector.T
    return (jnp.stack([d * x - b * y, a * y - c * x]) / (a * d - b * c)).T


def _signed_log_determinants(blocks: Blocks, matrices: list[Array]) -> tuple[Array, Array]:
    """For each row, the sign of its block's determinant, and its share of the logarithm."""
    signs, shares = [], []
    for matrix in matrices:
        if (width := matrix.shape[-1]) == 2:
            determinant = jnp.linalg.det(matrix)
            sign, logarithm = jnp.sign(determinant), jnp.log(jnp.abs(determinant))
        else:
            sign, logarithm = linalg.slogdet(matrix)
        signs.append(sign[:, None])
        shares.append(logarithm[:, None] / width)
    return _scatter(blocks, signs), _scatter(blocks, shares)


def _solve_blocks(system: _System) -> tuple[Array, Array]:
    generate, onto_support, y, blocks = system
    free = jnp.full_like(y, START)
    if not blocks.affine:
        free = jax.lax.custom_root(
            lambda free: generate(onto_support(free)) - y,
            free,
            lambda mismatch, start: _newton(blocks, mismatch, start, y),
            lambda linear, values: _divide(blocks, _matrices(blocks, linear, y.dtype), values),
        )
    noise = onto_support(free)
    value, linear = jax.linearize(generate, noise)
    matrices = _matrices(blocks, linear, y.dtype)
    if blocks.affine:
        noise -= _divide(blocks, matrices, value - y)
    return noise, -_signed_log_determinants(blocks, matrices)[1]


def _newton(blocks: Blocks, mismatch: Map, start: Array, y: Array) -> Array:
    """Newton's method, damped in each block apart, with one evaluation of G for all blocks."""
    eps = jnp.finfo(start.dtype).eps

    def by_block(values: Array) -> Array:
        return _scatter(blocks, [values[rows].sum(axis=1, keepdims=True) for rows in blocks.groups])

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        point, damping, done, steps = state
        error, linear = jax.linearize(mismatch, point)
        matrices = _matrices(blocks, linear, start.dtype)
        step = -_divide(blocks, matrices, error)
        length = jnp.sqrt(by_block(step**2))
        # Noise is of order one, and a longer step would often overflow.
        reach = 2 + jnp.sqrt(by_block(point**2))
        share = damping * jnp.minimum(1.0, reach / length)
        trial = point + share * jnp.nan_to_num(step)
        following = jnp.sqrt(by_block(_divide(blocks, matrices, mismatch(trial)) ** 2))
        last = (length <= 0.1 * eps**0.5 * reach) | (by_block(abs(error) > 4 * eps * abs(y)) == 0)
        accepted = (following <= (1 - share / 8) * length) | (last & jnp.isfinite(length))
        return (
            jnp.where(accepted & ~done, trial, point),
            jnp.where(accepted, jnp.minimum(1.0, 2 * damping), damping / 4),
            done | last | ~jnp.isfinite(length) | (damping < 1e-6),
            steps + 1,
        )

    first = start, jnp.ones_like(start), jnp.zeros(start.shape, bool), jnp.array(0)
    return jax.lax.while_loop(lambda s: ~s[2].all() & (s[3] < MAX_STEPS), advance, first)[0]


def check_monotone(equation: Equation, data: Data, z: np.ndarray) -> None:
    """Refuse an equation in which, at z, two likely values of the noise give the same data."""
    blocks = equation.blocks
    if not isinstance(blocks, Blocks) or blocks.affine:
        return
    count = int(np.clip(2**20 // (equation.num_rows * blocks.num_stages), 16, 512))
    pivots = draw_pivots(equation, data, np.zeros(2, np.uint32), count, equation.noise_names)
    signs = np.asarray(_slope_signs(equation, data, z, pivots))
    turns = (signs > 0).any(axis=0) & (signs < 0).any(axis=0)
    if (bad := turns | ((signs == 0).mean() > 0.25) & (signs == 0).any(axis=0)).any():
        raise FiducialError(
            f"The equation of {describe_row(equation, int(bad.argmax()))} is not monotone in its "
            "noise, so the data do not determine the noise. Draw the transformed noise itself, "
            "such as `dist.Chi2(1)` for u² or `dist.HalfNormal()` for |u|."
        )


@kernel
def _slope_signs(equation: Equation, data: Data, z: Any, pivots: Values) -> Array:
    """By draw and row, the sign of ∂G/∂u: of its diagonal, or of its block's determinant."""
    params = equation.unknowns(data, z)
    generate, _, y, blocks = _system(equation, data, params)
    draws = jax.vmap(lambda u: _join(equation, equation.noise_from_pivots(data, params, u)))(pivots)
    draws = draws[:, blocks.matching]

    def signs(noise: Array) -> Array:
        if blocks.groups:
            matrices = _matrices(blocks, jax.linearize(generate, noise)[1], y.dtype)
            return _signed_log_determinants(blocks, matrices)[0]

        # Earlier noise may set a row's direction, as in y = u₁u₂, so it is held fixed.
        def add_stage(stage: Array, signs: Array) -> Array:
            active = blocks.stage == stage
            point = jnp.where(active, noise, draws[0])
            slope = jax.jvp(generate, (point,), (active.astype(y.dtype),))[1]
            return jnp.where(active, jnp.sign(slope), signs)

        return jax.lax.fori_loop(0, blocks.num_stages, add_stage, jnp.zeros_like(y))

    return batched(signs, draws, num_elements(equation))
