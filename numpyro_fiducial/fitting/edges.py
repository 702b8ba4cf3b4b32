"""Boundaries that the data do not exclude.

Where the likelihood stays positive at a constraint's boundary, as at a between-group scale of
zero, every quantile of the fiducial lies inside it, and limits near it would seldom cover. So
the boundary is tested, and stands in for any limit at which the test does not reject it.

The test is a score test, calibrated by simulating data at the boundary and refitting the other
unknowns. It is exact when a group acts on those, as in the F test of a one-way layout.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.distributions.standard import bounds, innermost
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import EXACT, MISSING, Data, Equation, Values
from numpyro_fiducial.equation.density import log_likelihood
from numpyro_fiducial.equation.implicit import num_elements
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.numerics import linalg
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS
from numpyro_fiducial.numerics.keys import next_key
from numpyro_fiducial.samplers.draws import Draws
from numpyro_fiducial.structure.fit import PROBE_KEY, STEP_LENGTHS
from numpyro_fiducial.structure.latent import Block, Effects, LatentStructure, given_data, residuals
from numpyro_fiducial.structure.record import Structure

# A boundary this many standard deviations from the median is excluded at any level.
OUT_OF_REACH = 12.0
# Points on the way to a boundary, as shares of the median's distance from it.
APPROACH = np.array([1e-2, 1e-8, 1e-12])
FEWEST_SIMULATIONS, MOST_SIMULATIONS, ENOUGH_EXCEEDANCES = 100, 2000, 100
BATCH_SIZE = 50
MAX_REFIT_STEPS = 60
NUM_PROBES = 8


class Edge(NamedTuple):
    """One end (0 low, 1 high) of the range of one element of an unknown."""

    name: str
    element: tuple[int, ...]
    end: int
    boundary: float


def edges(
    structure: Structure, draws: Draws, variables: Mapping[str, Any]
) -> dict[str, dict[str, np.ndarray]]:
    """The groups `edges` and `edge_pvalues` of a result; none if no boundary is in doubt."""
    equation, data = structure.equation, structure.data
    if structure.explicit_group or structure.route in ("solve", "sets"):
        return {}
    if not equation.constrained.any():
        return {}
    boundaries: dict[str, np.ndarray] = {}
    pvalues: dict[str, np.ndarray] = {}
    params = {name: np.asarray(value) for name, value in draws.params.items()}
    centre, ranges = on_host(_ranges(equation, data, structure.geometry.centre))
    for edge, median in _within_reach(ranges, params):
        path = edge.boundary + APPROACH * (median - edge.boundary)
        # The simulation's seed follows the fit's.
        key = np.array([median]).view(np.uint32)
        pvalue = _test(structure, _placed(centre, edge, path), key)
        if pvalue == 0:
            continue
        for name, limit in _limits(equation, data, edge, params, variables).items():
            old = pvalues.setdefault(name, np.full(limit.shape, np.nan))
            larger = ~np.isnan(limit) & ~(old >= pvalue)
            old[larger] = pvalue
            boundaries[name] = np.where(larger, limit, boundaries.get(name, np.nan))
    return {"edges": boundaries, "edge_pvalues": pvalues} if boundaries else {}


@kernel
def _ranges(equation: Equation, data: Data, z: Array) -> tuple[Values, Values]:
    """The unknowns at z, and the fixed ends of those that are constrained element by element."""
    params, ranges = equation.unknowns(data, z), {}
    for name, value in params.items():
        if equation.has_fixed_range(name):
            limit = innermost(equation.constraint(data, params, name))
            ends = [jnp.broadcast_to(jnp.asarray(e, float), value.shape) for e in bounds(limit)]
            ranges[name] = jnp.stack(ends, axis=-1)
    return params, ranges


def _within_reach(ranges: Values, params: Mapping[str, Any]) -> Iterator[tuple[Edge, float]]:
    for name, ends in ranges.items():
        if not np.isfinite(ends).any():
            continue
        low, median, high = np.quantile(params[name], [0.16, 0.5, 0.84], axis=0)[..., None]
        for *element, end in np.argwhere(np.abs(ends - median) < OUT_OF_REACH * (high - low) / 2):
            edge = Edge(name, tuple(element), end, float(ends[*element, end]))
            yield edge, float(median[*element, 0])


def _placed(params: Mapping[str, Any], edge: Edge, values: np.ndarray) -> dict[str, np.ndarray]:
    """Copies of the unknowns, with the edge's element at each of `values`."""
    copies: dict[str, Any] = {
        name: np.repeat(value[None], len(values), axis=0) for name, value in params.items()
    }
    copies[edge.name][:, *edge.element] = values
    return copies


def _test(structure: Structure, path: dict[str, Any], key: np.ndarray) -> float:
    """The p-value of the boundary at the end of `path`; zero if the likelihood vanishes there."""
    equation, data = structure.equation, structure.data
    if isinstance(structure, LatentStructure):
        effects, block = structure.effects, structure.block._replace(locations=())
    else:
        effects, block = Effects({}, {}, structure.objective), Block()
    # The Gaussian stand-in serves where bounded or carried noise obstructs the likelihood.
    for exact in (np.False_,) if effects.size else (np.True_, np.False_):
        effects = effects._replace(objective=effects.objective._replace(exact=exact))
        points, heights = on_host(_approach(equation, data, effects, path, block=block))
        if np.isfinite(heights).all():
            break
    if not np.isfinite(heights).all() or abs(heights[2] - heights[1]) > 0.01:
        return 0.0

    width = len(points[0]) + len(STEP_LENGTHS) * (1 + block.dense * effects.size)
    size = int(np.clip(MAX_BATCH_ELEMENTS // (width * num_elements(equation)), 1, BATCH_SIZE))
    refit = functools.partial(_scores, equation, effects, points[0], points[0] != points[2])
    # Repeating the data lets one compiled batch serve them and the simulations.
    scores, fits = on_host(refit(data, np.tile(data.y, (size, 1)), points[2], block=block))
    observed, fit, simulated = scores[0], fits[0], np.empty(0)
    if data.status is not None:  # how other data would have been censored is not known
        data = data._replace(status=np.where(data.status == MISSING, data.status, EXACT))
    while not _settled(simulated, observed):
        stream = next_key(key, len(simulated))
        pivots = draw_pivots(equation, data, stream, size, equation.noise_names)
        scores = refit(data, _generate(equation, data, fit, pivots), fit, block=block)[0]
        simulated = np.concatenate([simulated, scores])
    # A score that cannot be computed is no evidence against the boundary.
    return float(np.mean(~(simulated < observed)))


def _settled(simulated: np.ndarray, observed: Any) -> bool:
    """Whether more simulation is pointless: the p-value is known to a tenth, or is negligible."""
    if len(simulated) < FEWEST_SIMULATIONS:
        return False
    far = observed > 3 * simulated.max() - 2 * np.median(simulated)
    enough = np.count_nonzero(~(simulated < observed)) >= ENOUGH_EXCEEDANCES
    return bool(far or enough or len(simulated) >= MOST_SIMULATIONS)


def _height(equation: Equation, data: Data, effects: Effects, block: Block, z: Array) -> Array:
    """The log likelihood, with carried noise integrated out; or its Gaussian stand-in."""
    s = jnp.zeros(effects.size)
    if effects.size:
        return given_data(equation, data, effects, block, z, z, s).marginal
    w, log_slope = residuals(equation, data, effects, z, s)
    terms = log_likelihood(equation, data, equation.unknowns(data, z), {})[0]
    return jnp.where(effects.objective.exact, terms, log_slope - w**2 / 2).sum()


@kernel
def _approach(
    equation: Equation, data: Data, effects: Effects, path: Values, *, block: Block
) -> tuple[Array, Array]:
    points = jax.vmap(lambda params: equation.coordinates(data, params))(path)
    return points, jax.vmap(lambda z: _height(equation, data, effects, block, z))(points)


@kernel
def _scores(
    equation: Equation,
    effects: Effects,
    inside: Array,
    held: Array,
    data: Data,
    ys: Any,
    start: Array,
    *,
    block: Block,
) -> tuple[Array, Array]:
    """For each y, the gain from a step to `inside` per unit of change; and the boundary's fit."""
    s = jnp.zeros(effects.size)
    sizes = [part.size for part in jax.tree.leaves(effects.centre)]
    by_site = np.repeat(np.eye(len(sizes)), sizes, axis=1)

    def one(y: Array) -> tuple[Array, Array]:
        height = functools.partial(_height, equation, data._replace(y=y), effects, block)

        def noise(z: Array, s: Array) -> Array:
            return jnp.concatenate(residuals(equation, data._replace(y=y), effects, z, s))

        def state(z: Array) -> tuple[Array, Array, Array]:
            values, respond = jax.linearize(lambda s: noise(z, s), s)
            return height(z), values, (jax.vmap(respond)(by_site) ** 2).sum(axis=0)

        # The scale of an effect does not move the noise at s = 0, so it gets a unit of its own.
        rows = jnp.concatenate([jax.jacfwd(noise)(start, s), 2.0 * np.diag(equation.constrained)])
        fit = _maximize(height, start, jnp.where(held, 0.0, jnp.nan_to_num(rows)), held)
        pair = jax.vmap(state)(jnp.stack([fit, jnp.where(held, inside, fit)]))
        gain, shift, variance = (part[1] - part[0] for part in pair)
        return gain / (jnp.linalg.norm(shift) + jnp.abs(variance).sum()), fit

    return jax.vmap(one)(ys)


def _maximize(height: Any, start: Array, rows: Array, held: Array) -> Array:
    """BFGS over the coordinates that are not held, from the metric `rows.T @ rows`."""
    size = jnp.linalg.norm(rows, axis=0)
    size = jnp.where(size > 0, size, 1.0)
    metric = (rows / size).T @ (rows / size) + jnp.diag(jnp.where(held, 1.0, 1e-10))
    first = linalg.inverse(metric) / jnp.outer(size, size)

    def step(last: Any) -> Any:
        z, move, previous, inverse, _, steps = last
        value, gradient = jax.value_and_grad(height)(z)
        gradient = jnp.where(held, 0.0, gradient)
        bend = previous - gradient
        turn = jnp.eye(len(z)) - jnp.outer(move, bend) / (move @ bend)
        updated = turn @ inverse @ turn.T + jnp.outer(move, move) / (move @ bend)
        inverse = jnp.where(move @ bend > 0, updated, inverse)
        moves = jnp.where(held, 0.0, STEP_LENGTHS[:, None] * (inverse @ gradient))
        gains = jnp.nan_to_num(jax.vmap(height)(z + moves) - value, nan=-jnp.inf)
        move = jnp.where(gains.max() > 0, moves[gains.argmax()], 0.0)
        return z + move, move, gradient, inverse, gains.max(), steps + 1

    zero = jnp.zeros_like(start)
    return jax.lax.while_loop(
        lambda last: (last[4] > 1e-5) & (last[5] < MAX_REFIT_STEPS),
        step,
        (start, zero, zero, first, jnp.inf, 0),
    )[0]


@kernel
def _generate(equation: Equation, data: Data, z: Array, pivots: Values) -> Array:
    params = equation.unknowns(data, z)
    return jax.vmap(functools.partial(equation.generate_from_pivots, data, params))(pivots)


def _limits(
    equation: Equation,
    data: Data,
    edge: Edge,
    params: Mapping[str, Any],
    variables: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """For the variables that the edge pins at one of their own ends: (low, high), or NaN."""
    index = np.linspace(0, len(params[edge.name]) - 1, NUM_PROBES).astype(int)
    probes = {name: value[index] for name, value in params.items()}
    probes[edge.name][:, *edge.element] = edge.boundary
    pivots = draw_pivots(equation, data, PROBE_KEY, NUM_PROBES)
    limits = {}
    for name, values in on_host(_variables(equation, data, probes, pivots)).items():
        if name not in variables or values.dtype.kind != "f":
            continue
        pinned = np.isclose(values, values[0], rtol=1e-12, atol=0).all(axis=0)
        least, greatest = np.min(variables[name], axis=0), np.max(variables[name], axis=0)
        ends = np.stack([values[0] <= least, values[0] >= greatest], axis=-1)
        ends &= (pinned & (least < greatest))[..., None]
        if ends.any():
            limits[name] = np.where(ends, values[0][..., None], np.nan)
    return limits


@kernel
def _variables(equation: Equation, data: Data, params: Values, pivots: Values) -> Values:
    def one(params: Values, pivots: Values) -> Values:
        return equation.variables(data, params, equation.noise_from_pivots(data, params, pivots))

    return jax.vmap(one)(params, pivots)
