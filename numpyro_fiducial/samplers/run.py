"""Draw by whichever route a structure names, and complete the draws into variables."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values, located
from numpyro_fiducial.equation.implicit import num_elements
from numpyro_fiducial.equation.inverse import invert
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.numerics.arrays import is_traced, on_host
from numpyro_fiducial.numerics.batching import Report, batched, ignore
from numpyro_fiducial.samplers import chain, nuts, sets, simple
from numpyro_fiducial.samplers.draws import Draws
from numpyro_fiducial.structure.record import Structure

NUM_CHECKED = 8
LEAST_NUTS_UNKNOWNS = 8


class Completed(NamedTuple):
    """A sampler's draws, with every variable and, on request, the noise sites."""

    draws: Draws
    variables: Values
    noise: Values
    status: Any


def run(
    structure: Structure,
    data: Data,
    key: Any,
    num_chains: int,
    num_samples: int,
    solve: Any = None,
    report: Report = ignore,
    verify: bool = True,
) -> Draws:
    """Draw the unknowns. Traceable in `data` and `key`, though NUTS is then no fallback."""
    count = num_chains * num_samples
    if structure.route == "solve":
        return simple.draw(structure, data, key, count, solve, verify, report)
    if structure.route == "sets":
        return sets.draw(structure, data, key, count)
    if structure.route == "nuts":
        return nuts.draw(structure, data, key, num_chains, num_samples, report)
    draws = chain.draw(structure, data, key, num_chains, num_samples, report)
    concrete = not is_traced(draws.status)
    # With few unknowns the fault is a funnel or a second peak, which NUTS would miss unawares.
    local = structure.equation.num_unknowns >= LEAST_NUTS_UNKNOWNS
    if concrete and draws.status == Status.POOR_MIXING and local and not draws.several_peaks:
        draws = nuts.draw(structure, data, key, num_chains, num_samples, report)
    if structure.bounds is not None:
        ((name, value),) = on_host(draws.params).items()
        clipped = value.clip(*structure.bounds)
        stats = draws.stats | {"on_boundary": (clipped != value).reshape(-1)}
        draws = draws._replace(params={name: clipped}, stats=stats, unclipped=draws.params)
    return draws


def complete(
    structure: Structure, data: Data, key: Any, draws: Draws, *, keep_noise: bool = False
) -> Completed:
    """Evaluate the variables, and put some of the draws back into the equation. Traceable."""
    equation, program = structure.equation, structure.equation.program
    params = on_host(draws.params)
    if structure.aliases is not None:
        params = on_host(along_aliases(equation, data, params, structure.aliases, None))
    count = len(next(iter(params.values())))
    others = [name for name in program.names("law") if name not in equation.noise_names]
    pivots = draw_pivots(equation, data, key, count, others)
    inverted = structure.route in ("chain", "nuts")
    variables = params
    noise: Values = {}
    if keep_noise or program.names("variable"):
        arrays = params, draws.unclipped or params, draws.noise, pivots
        variables, noise = _evaluate(equation, data, *arrays, inverted=inverted, keep=keep_noise)
    status = draws.status
    # A closed form is exact algebra, but a numerical inverse rests on probes.
    if inverted and equation.blocks is not None:
        sound = on_host(_reproduces(equation, data, draws.unclipped or params, draws.noise))
        status = status + (status == Status.OK) * ~sound * int(Status.NOT_REPRODUCED)
    names = equation.unknown_names + program.names("variable")
    return Completed(draws, {name: on_host(variables[name]) for name in names}, noise, status)


@kernel
def along_aliases(equation: Equation, data: Data, params: Values, basis: Any, steps: Any) -> Values:
    """The solutions of least norm, moved by `basis @ steps` if that is given."""
    full = Equation(equation.program)

    def move(params: Values, step: Array | None) -> Values:
        z = full.coordinates(data, params)
        return full.unknowns(data, z - basis @ (z @ basis - (0.0 if step is None else step)))

    return jax.vmap(move)(params, steps)


@kernel
def _evaluate(
    equation: Equation,
    data: Data,
    params: Values,
    solutions: Values,
    noise: Values,
    pivots: Values,
    *,
    inverted: bool,
    keep: bool,
) -> tuple[Values, Values]:
    program = equation.program

    def evaluate(draw: tuple[Values, Values, Values, Values]) -> tuple[Values, Values]:
        params, solution, noise, pivots = draw
        if inverted:
            noise = invert(equation, data, solution, noise).noise
        noise = noise | equation.noise_from_pivots(data, params | noise, pivots)
        sites = equation.noise_sites(data, params, noise) if keep else {}
        return equation.variables(data, params, noise), sites

    names = program.names("variable")
    reads_noise = keep or any(program.reads("variable", v) - set(params) for v in names)
    size = program.num_variable_values
    size += reads_noise * num_elements(equation)
    return batched(evaluate, (params, solutions, noise, pivots), size)


@kernel
def _reproduces(equation: Equation, data: Data, params: Values, carried: Values) -> Array:
    """Whether the first draws, and the most extreme, give back the data from their noise."""
    columns = jnp.column_stack([value.real.reshape(len(value), -1) for value in params.values()])
    columns = columns[:, :: -(-columns.shape[1] // NUM_CHECKED)]
    first = np.arange(min(NUM_CHECKED, len(columns)))
    chosen = jnp.concatenate([first, columns.argmin(axis=0), columns.argmax(axis=0)])

    def check(draw: tuple[Values, Values]) -> Array:
        noise, log_slope = invert(equation, data, *draw)
        error = jnp.abs(equation.generate(data, draw[0], noise) - data.y)
        size = jnp.abs(data.y).max()
        sound = (error <= 1e-9 * size) | (error <= 1e-6 * jnp.exp(-log_slope))
        return (sound | ~located(data)).all()

    sample = jax.tree.map(lambda value: value[chosen], (params, carried))
    return batched(check, sample, num_elements(equation)).all()
