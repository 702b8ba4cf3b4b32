"""Maximum likelihood in a trace, for the methods that a fiducial is compared with."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.core import Values
from numpyro_fiducial.equation.density import log_likelihood
from numpyro_fiducial.equation.implicit import num_elements
from numpyro_fiducial.equation.inverse import invert
from numpyro_fiducial.numerics.batching import batched
from numpyro_fiducial.structure.record import Structure

MAX_STEPS = 100
STEP_LENGTHS = np.array([1, 0.4, 0.1, 0.01, 1e-4])
# Twice the log likelihood that one more step may promise at a maximum.
TOLERANCE = 1e-8
NUM_RESAMPLES = 400


def _height(structure: Structure, z: Array, weights: Any) -> Array:
    equation, data = structure.equation, structure.data
    terms = log_likelihood(equation, data, equation.unknowns(data, z), {})[0]
    return jnp.where(weights > 0, weights * terms, 0.0).sum()


def _maximize(
    structure: Structure, start: Array, spread: Array, weights: Any
) -> tuple[Array, Array]:
    """The top, or NaN, by Newton steps in the coordinates `spread`; and the curvature there."""

    def height(x: Array) -> Array:
        return _height(structure, start + spread @ x, weights)

    def slope(x: Array) -> Any:
        value, gradient = jax.value_and_grad(height)(x)
        return gradient, (value, gradient)

    def step(state: Any) -> Any:
        x, _, _, _, steps = state
        hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(x)
        newton = _solve_positive(-hessian, gradient)
        promise = gradient @ newton
        # Where the likelihood is not concave, the gradient leads on.
        uphill = gradient / jnp.maximum(1.0, jnp.linalg.norm(gradient) / 2)
        moves = jnp.concatenate([STEP_LENGTHS[:, None] * newton, STEP_LENGTHS[:3, None] * uphill])
        gains = jnp.nan_to_num(jax.vmap(height)(x + moves) - value, nan=-jnp.inf)
        moving = gains.max() > 0
        return jnp.where(moving, x + moves[gains.argmax()], x), -hessian, promise, moving, steps + 1

    def running(state: Any) -> Array:
        return ~(state[2] < TOLERANCE) & state[3] & (state[4] < MAX_STEPS)

    first = jnp.zeros_like(start), jnp.zeros_like(spread), jnp.asarray(np.inf, float), True, 0
    x, curvature, promise, *_ = jax.lax.while_loop(running, step, first)
    return jnp.where(promise < 1e3 * TOLERANCE, start + spread @ x, jnp.nan), curvature


def _solve_positive(matrix: Array, vector: Array) -> Array:
    """Solve by elimination, which batches well; NaN unless the matrix is positive definite."""

    def eliminate(row: Any, system: Array) -> Array:
        pivot = system[row] / jnp.where(system[row, row] > 1e-9, system[row, row], jnp.nan)
        return (system - jnp.outer(system[:, row], pivot)).at[row].set(pivot)

    system = jnp.column_stack([matrix, vector])
    return jax.lax.fori_loop(0, len(vector), eliminate, system, unroll=len(vector) <= 4)[:, -1]


def _fit(structure: Structure, start: Values) -> tuple[Array, Array]:
    """The maximum and a factor of its covariance, from the fiducial draws `start`."""
    equation, data = structure.equation, structure.data
    points = jax.vmap(lambda params: equation.coordinates(data, params))(start)
    points = jnp.where(jnp.isfinite(points), points, structure.geometry.centre)
    heights = batched(lambda z: _height(structure, z, 1.0), points, num_elements(equation))
    best = points[jnp.argmax(jnp.where(jnp.isnan(heights), -jnp.inf, heights))]
    spread = jnp.diag(jnp.median(jnp.abs(points - best), axis=0) + 1e-12 * structure.geometry.unit)
    z, curvature = _maximize(structure, best, spread, 1.0)
    return z, spread @ jnp.linalg.cholesky(jnp.linalg.inv(curvature))


def _variables(structure: Structure, points: Array) -> Values:
    """The variables at each point; NaN for those that have noise of their own."""
    equation, data = structure.equation, structure.data
    others = set(equation.program.names("law")) - set(equation.noise_names)
    blank = {name: jnp.full(equation.shape(name), jnp.nan) for name in others}

    def evaluate(z: Array) -> Values:
        params = equation.unknowns(data, z)
        return equation.variables(data, params, invert(equation, data, params, {}).noise | blank)

    return batched(evaluate, points, num_elements(equation))


def around_maximum(structure: Structure, start: Values, key: Any, *, step: float) -> Any:
    """The variables at the maximum, and then `step` standard errors up and down each axis."""
    z, factor = _fit(structure, start)
    points = jnp.concatenate([z[None], z + step * factor.T, z - step * factor.T])
    return _variables(structure, points), jnp.isfinite(points).all()


def resampled(structure: Structure, start: Values, key: Any) -> Any:
    """The variables at the maxima for rows drawn with replacement, and which maxima exist."""
    z, factor = _fit(structure, start)
    size = structure.equation.num_rows

    def refit(key: Array) -> Array:
        weights = jnp.zeros(size).at[jax.random.randint(key, (size,), 0, size)].add(1.0)
        return _maximize(structure, z, factor, weights)[0]

    keys = jax.random.split(jax.random.wrap_key_data(key), NUM_RESAMPLES)
    points = batched(refit, keys, num_elements(structure.equation) * (8 + len(z)))
    return _variables(structure, points), jnp.isfinite(points).all(axis=1)


def far_and_wide(structure: Structure, start: Values, key: Any) -> Values:
    """The variables at points all over the range of the unknowns, which show their own range."""
    z, equation = structure.geometry.centre, structure.equation
    steps = (
        np.random.default_rng(0).normal(size=(256, len(z))) * np.geomspace(0.1, 30, 256)[:, None]
    )
    reach = jnp.where(equation.constrained, 1.0, jnp.abs(z) + structure.geometry.unit)
    return _variables(structure, z + steps * reach)
