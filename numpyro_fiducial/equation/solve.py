"""Solve the equation for its unknowns, at one draw of the noise."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_fiducial.distributions.tails import logit
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.inverse import closed_form
from numpyro_fiducial.equation.symbolic import Step, undo
from numpyro_fiducial.numerics import linalg

MAX_STEPS = 120
LEAST_DAMPING = 1e-14
MAX_SETBACKS = 6
CORRECTOR_STEPS = 8
MAX_PATH_STEPS = 60

Residual = Callable[[Array], tuple[Array, Array]]


def solve(
    equation: Equation,
    data: Data,
    noise: Values,
    y: Array,
    start: Array,
    rows: Any = None,
    max_steps: int = MAX_STEPS,
) -> tuple[Array, Array]:
    """Find z with G(z, noise)[rows] = y[rows], and tell whether it was found.

    `noise` holds pivots, and `y` has every row. A start that is not finite fails at once.
    """

    def mismatch(z: Array) -> tuple[Array, Array]:
        value, size = residual(equation, data, equation.unknowns(data, z), noise, y)
        return (value, size) if rows is None else (value[rows], size[rows])

    def bend(z: Array, step: Array) -> Array:
        # A straight step in the unknowns themselves solves at once an equation linear in them.
        params, change = jax.jvp(lambda z: equation.unknowns(data, z), (z,), (step,))
        return equation.coordinates(data, jax.tree.map(jnp.add, params, change))

    return newton(mismatch, start, bend, max_steps)


class _Path(NamedTuple):
    z: Array
    velocity: Array
    position: Array
    stride: Array
    steps: Array


def follow(
    equation: Equation, data: Data, noise: Values, known_noise: Values, known_z: Array
) -> tuple[Array, Array]:
    """Solve at `noise` by carrying a known solution along the straight path between the two.

    This fails only where the path leaves the set of noise that has a solution.
    """

    def between(share: Array, known: Array, wanted: Array) -> Array:
        if not jnp.issubdtype(wanted.dtype, jnp.inexact):
            return wanted
        return wanted + (1 - share) * (known - wanted)

    def advance(path: _Path) -> _Path:
        position = jnp.minimum(1.0, path.position + path.stride)
        stride = position - path.position
        pivots = jax.tree.map(functools.partial(between, position), known_noise, noise)
        # In a batch, a path that has ended must not keep the corrector running.
        start = jnp.where(running(path), path.z + stride * path.velocity, jnp.nan)
        z, solved = solve(equation, data, pivots, data.y, start, max_steps=CORRECTOR_STEPS)
        moved = _Path(z, (z - path.z) / stride, position, 3 * stride, path.steps + 1)
        stayed = path._replace(stride=stride / 5, steps=path.steps + 1)
        return jax.tree.map(functools.partial(jnp.where, solved), moved, stayed)

    def running(path: _Path) -> Array:
        least = 1e-3 * jnp.minimum(path.position + 1e-5, 1 - path.position)
        going = (path.position < 1) & (path.stride > least) & (path.steps < MAX_PATH_STEPS)
        return going & jnp.isfinite(path.z).all()

    first = _Path(known_z, 0 * known_z, jnp.zeros(()), jnp.ones(()), jnp.array(0))
    end = jax.lax.while_loop(running, advance, first)
    return end.z, end.position == 1


def residual(
    equation: Equation, data: Data, params: Values, pivots: Values, y: Array
) -> tuple[Array, Array]:
    """A vector that is zero where G(θ, u) = y, and the size on which each row is rounded.

    It is G - y, except at a site read through its CDF. There it compares pivots, as a CDF
    costs much less than its inverse.
    """
    program, direct = equation.program, _read_through_cdf(equation)
    skipped = {name for name, _ in direct.values()}
    rest = {name: value for name, value in pivots.items() if name not in skipped}
    values = params | equation.noise_from_pivots(data, params, rest)
    others = [site for site in equation.site_names if site not in direct]
    sides = program.read("generated", data.leaves, values, others)
    targets, known = equation.unflatten(y), program.environment(data.leaves, values)
    sizes = dict(targets)
    for site, (name, steps) in direct.items():
        noise, _ = undo(program.graph, steps, targets[site], known)
        targets[site] = logit(equation.law(data, values, name), noise)
        sides[site], sizes[site] = pivots[name], 16 * (1 + jnp.abs(pivots[name]))
    return equation.flatten(sides) - equation.flatten(targets), jnp.abs(equation.flatten(sizes))


def _read_through_cdf(equation: Equation) -> dict[str, tuple[str, list[Step]]]:
    """The sites that can be solved for a shaped noise site which nothing else reads."""
    plan, program = closed_form(equation), equation.program

    def is_private(name: str) -> bool:
        readers = [site for site in equation.site_names if name in program.reads("generated", site)]
        return len(readers) == 1 and all(
            name not in program.reads("law", other) for other in equation.noise_names
        )

    return {
        site: (name, steps)
        for site, (name, steps) in ({} if plan is None else plan.solved).items()
        if name in equation.shaped_noise and is_private(name)
    }


class _Iterate(NamedTuple):
    point: Array
    damping: Array
    first_error: Array
    setbacks: Array
    solved: Array
    done: Array
    steps: Array


def newton(
    function: Residual,
    start: Array,
    bend: Callable[[Array, Array], Array] | None = None,
    max_steps: int = MAX_STEPS,
) -> tuple[Array, Array]:
    """Find a root of a square system by damped Newton steps, and tell whether it was found.

    A step is kept if it shrinks the next Newton correction (Deuflhard's natural monotonicity
    test). Neither that test nor convergence depends on the units of a row or of a coordinate.

    Parameters
    ----------
    function
        Returns the residual, and the size of the numbers that each row compares.
    start
        A point at which the residual is finite.
    bend
        Another way to take a step, equal to `point + step` to first order. The better is kept.
    """
    eps = jnp.finfo(start.dtype).eps

    def with_value(point: Array) -> tuple[Array, tuple[Array, Array]]:
        value, size = function(point)
        return value, (value, size)

    def advance(state: _Iterate) -> _Iterate:
        point, damping = state.point, state.damping
        jacobian, (value, size) = jax.jacfwd(with_value, has_aux=True)(point)
        error, inverse = jnp.abs(value), _inverse(jacobian)
        size += _apply(jnp.abs(jacobian), jnp.abs(point))
        step = -_apply(inverse, value)
        reach = _apply(jnp.abs(inverse), error + eps * size) + jnp.finfo(start.dtype).tiny

        def length(correction: Array) -> Array:
            norm = jnp.sqrt(jnp.sum((correction / reach) ** 2))
            return jnp.where(jnp.isnan(norm), jnp.inf, norm)

        trials = [point + damping * step] + ([] if bend is None else [bend(point, damping * step)])
        lengths = jax.vmap(lambda z: length(_apply(inverse, function(z)[0])))(jnp.stack(trials))
        trial = jnp.where(lengths[-1] < lengths[0], trials[-1], trials[0])
        ratio = lengths.min() / length(step)
        accepted = (ratio <= 1 - damping / 8) & jnp.isfinite(trial).all()

        # Where G is computed with less than full precision, steps stop helping near the root.
        first_error = jnp.where(state.steps == 0, error, state.first_error)
        floor = eps * (512 * size + 1e6 * jnp.minimum(first_error, size))
        tolerance = jnp.where(accepted, 4 * eps * size, floor)
        solved = jnp.all((error <= tolerance) & jnp.isfinite(size))
        # A first step may need any damping, but later steps that keep failing have no root ahead.
        setbacks = state.setbacks + (~accepted & (damping < 0.02) & (point != start).any())
        stuck = ~jnp.isfinite(step).all() | (damping < LEAST_DAMPING) | (setbacks > MAX_SETBACKS)
        longer = jnp.where(ratio < 0.5, 1.0, jnp.minimum(1.0, 4 * damping))
        return _Iterate(
            point=jnp.where(accepted & ~solved, trial, point),
            damping=jnp.where(accepted, longer, damping * jnp.where(ratio < 2, 0.25, 0.05)),
            first_error=first_error,
            setbacks=setbacks,
            solved=solved,
            done=solved | stuck | (state.steps >= max_steps),
            steps=state.steps + 1,
        )

    false, zero = jnp.array(False), jnp.array(0)
    first = _Iterate(start, jnp.ones((), start.dtype), start, zero, false, false, zero)
    end = jax.lax.while_loop(lambda state: ~state.done, advance, first)
    return end.point, end.solved


def _apply(matrix: Array, vector: Array) -> Array:
    # Unlike a batch of tiny matrix products, this fuses with its neighbours.
    return jnp.sum(matrix * vector, axis=-1)


def _inverse(matrix: Array) -> Array:
    if len(matrix) == 1:
        return 1 / matrix
    if len(matrix) == 2:
        (a, b), (c, d) = matrix
        return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)
    # Pivoting needs rows of like size.
    columns = jnp.abs(matrix).max(axis=0)
    rows = jnp.abs(matrix / columns).max(axis=1)
    return linalg.inverse(matrix / columns / rows[:, None]) / columns[:, None] / rows
