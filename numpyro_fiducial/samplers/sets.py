"""Counts, for which each draw of the noise fits a whole interval of the unknown.

A binomial count is the number of uniforms below p, which therefore lies between two of their
order statistics. A Poisson count likewise holds its mean between two arrivals of a unit process.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.search import unknowns_at
from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.corners import range_over_corners
from numpyro_fiducial.numerics.roots import solve_increasing
from numpyro_fiducial.samplers.draws import Draws
from numpyro_fiducial.structure.counts import (
    GRID,
    is_count,
    parameter_names,
    read_limits,
    read_parameter,
    survey_counts,
)
from numpyro_fiducial.structure.record import Structure


def draw(structure: Structure, data: Data, key: Any, count: int) -> Draws:
    """`count` independent sets, with one end of each chosen at random. Traceable."""
    centre = structure.geometry.centre
    return on_host(_draw(structure.equation, data, key, centre, structure.base, count=count))


@kernel
def _draw(equation: Equation, data: Data, key: Any, centre: Any, base: Any, *, count: int) -> Draws:
    gaps_key, choice_key = jax.random.split(jax.random.wrap_key_data(key))
    limits, (trials, _) = read_limits(equation, data)
    valid = is_count(data.y, trials)
    y, kinds = jnp.where(valid, data.y, 0.0), parameter_names(equation)

    # The gaps between order statistics, or between arrivals, add up to gamma variables.
    shapes = jnp.stack([y, jnp.ones_like(y), jnp.where(kinds == "rate", 0.0, trials - y)])[:, None]
    gaps = jax.random.gamma(gaps_key, jnp.maximum(shapes, 1.0), (3, count, len(y)))
    before, gap, after = jnp.where(shapes > 0, gaps, 0.0)
    below, above = jnp.concatenate([before, before + gap]), jnp.concatenate([gap + after, after])
    targets = jnp.select(
        [kinds == "rate", kinds == "logits"],
        [below, jnp.log(below / above)],
        below / (below + above),
    )[:, base]

    def parameter(z: Array) -> Array:
        return read_parameter(equation, data, z)[base]

    sign = jnp.where(parameter(centre + 0.01) < parameter(centre), -1.0, 1.0)
    first, last = sign * limits[:, base]
    at_first, at_last = sign * targets <= first, sign * targets >= last
    z = solve_increasing(
        lambda z: jnp.where(
            at_first | at_last, z - centre, sign * (jax.vmap(parameter)(z) - targets)
        ),
        jnp.broadcast_to(centre, targets.shape),
        atol=1e-15,
    )
    z = jnp.where(at_first, -jnp.inf, jnp.where(at_last, jnp.inf, z))
    one, other = z[:count], z[count:]
    chosen = jnp.where(jax.random.bernoulli(choice_key, shape=one.shape), one, other)
    ends = [unknowns_at(equation, data, end) for end in (one, other)]
    noise = {
        site: jnp.broadcast_to(value, (count, *value.shape)).astype(equation.dtype(site))
        for site, value in equation.unflatten(y).items()
    }
    status = jnp.where(jnp.isnan(z).any(), Status.NO_SOLUTION, Status.OK)
    return Draws(
        params=unknowns_at(equation, data, chosen),
        noise=noise,
        status=jnp.where(valid.all(), status, Status.IMPOSSIBLE),
        stats={"on_boundary": (jnp.isinf(one) & (one == other)).any(axis=1)},
        ends=(jax.tree.map(jnp.minimum, *ends), jax.tree.map(jnp.maximum, *ends)),
    )


def variable_ends(structure: Structure, draws: Draws) -> dict[str, np.ndarray]:
    """Each variable's least and greatest value over each draw's set, along a last axis.

    A variable that draws noise of its own is left out.
    """
    equation, data, program = structure.equation, structure.data, structure.equation.program
    assert draws.ends is not None
    low, high = draws.ends
    ends = {name: np.stack([low[name], high[name]], axis=-1) for name in low}

    def evaluate(name: str, corner: np.ndarray) -> np.ndarray:
        flags = {n: corner[part].reshape(equation.shape(n)) for n, part in equation.columns.items()}
        params = {n: np.where(flags[n], high[n], low[n]) for n in low}
        return np.asarray(_variable(equation, data, params | draws.noise, name=name))

    for name in program.names("variable"):
        if program.reads("variable", name) <= {*low, *draws.noise}:
            at = functools.partial(evaluate, name)
            ends[name] = range_over_corners(at, equation.num_columns, 1, name)
    return ends


@kernel
def _variable(equation: Equation, data: Data, values: Values, *, name: str) -> Array:
    return jax.vmap(lambda v: equation.program.read("variable", data.leaves, v, [name])[name])(
        values
    )


@np.errstate(all="ignore")
def laws(structure: Structure) -> dict[str, np.ndarray]:
    """The laws of the sets' low and high ends, as JSON along a last axis; "" where unknown.

    They are known where a probability or a mean is a multiple of its unknown, and the
    constraint cuts none of its range off.
    """
    equation, data = structure.equation, structure.data
    survey, kinds, found = on_host(survey_counts(equation, data)), parameter_names(equation), {}
    for name, columns in equation.columns.items():
        rows, values = structure.base[columns], survey.unknowns[name].reshape(len(GRID), -1)
        if values.shape[1] != len(rows):
            continue
        pairs = []
        for row, ratios in zip(rows, (survey.parameter[:, rows] / values).T, strict=True):
            low, high = np.sort(survey.limits[:, row])
            known = np.allclose(ratios, ratios[0], rtol=1e-13, atol=0) and ratios[0] > 0
            known &= low <= 0 and high >= (np.inf if kinds[row] == "rate" else 1)
            known &= kinds[row] != "logits"
            pairs.append(_ends(data.y[row], survey.trials[row], ratios[0]) if known else ["", ""])
        if any(pair[0] for pair in pairs):
            found[name] = np.array(pairs, object).reshape(*equation.shape(name), 2)
    return found


def _ends(count: float, trials: float, multiple: float) -> list[str]:
    def order_statistic(rank: float) -> Law:
        if rank in (0, trials + 1):
            return Law("point", loc=min(rank, 1) / multiple)
        if np.isinf(trials):
            return Law("gamma", (rank,), scale=1 / multiple)
        return Law("beta", (rank, trials + 1 - rank), scale=1 / multiple)

    return [order_statistic(rank).to_json() for rank in (count, count + 1)]
