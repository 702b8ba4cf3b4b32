"""NumPyro's NUTS, for many unknowns, for carried noise, and when independent proposals fail."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values, located
from numpyro_fiducial.equation.density import Jacobian, log_jacobian, log_likelihood
from numpyro_fiducial.equation.inverse import invert
from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.numerics.arrays import is_traced, namespace, on_host
from numpyro_fiducial.numerics.batching import Report, batched, ignore
from numpyro_fiducial.numerics.control import repeat
from numpyro_fiducial.samplers.diagnostics import chains_pass
from numpyro_fiducial.samplers.draws import Draws
from numpyro_fiducial.structure.fit import climb, refit
from numpyro_fiducial.structure.latent import (
    Block,
    Effects,
    LatentStructure,
    carried_at,
    given_data,
)
from numpyro_fiducial.structure.record import Structure

WARMUP = 300
MAX_TREE_DEPTH = 9
MAX_DENSE_MASS = 20
# Each attempt adapts afresh from where the last one ended, with these settings.
ACCEPTANCE = np.array([0.8, 0.9, 0.97, 0.99])
THINNING = np.array([1, 2, 3, 6])
MAX_DIVERGENT_SHARE = 0.002
# Trajectories this long on average will not be cured by smaller steps.
HOPELESS_STEPS = 300
# The arithmetic in one segment, after which the host can hear Ctrl-C.
SEGMENT_WORK = 2e7


class Target(NamedTuple):
    """A density and its coordinates: `z = centre + exp(funnel @ h) * h`, with `h = spread @ x`."""

    data: Data
    jacobian: Jacobian
    centre: Any
    spread: Any
    funnel: Any
    effects: Effects | None


class Chains(NamedTuple):
    """Each chain's state, its draws so far, its totals since warm-up, and any hopeless fault."""

    state: HMCState
    positions: Values
    potential: Any
    diverging: Any
    divergences: Any
    steps: Any
    fault: Any


class Attempt(NamedTuple):
    number: Any
    chains: Chains
    draws: Draws
    hopeless: Any


def draw(
    structure: Structure,
    data: Data,
    key: Any,
    num_chains: int,
    num_samples: int,
    report: Report = ignore,
) -> Draws:
    """Run chains until they pass their checks. Traceable in `data` and `key`."""
    equation, target = structure.equation, _target(structure, data)
    block = structure.block if isinstance(structure, LatentStructure) else Block()
    size = equation.num_unknowns + (target.effects.size if target.effects else 0)
    check_limit("drawn values", num_chains * num_samples * size, MAX_RESULT_VALUES)
    width = equation.num_unknowns + block.dense * size
    budget = max(1.0, SEGMENT_WORK / (num_chains * (equation.num_rows * width + 500)))

    def attempt(last: Attempt) -> Attempt:
        xp = namespace(last)
        acceptance, thinning = (xp.take(row, last.number) for row in (ACCEPTANCE, THINNING))

        def advance(chains: Chains) -> Chains:
            return _advance(equation, target, chains, acceptance, thinning, budget, block=block)

        def running(chains: Chains) -> Any:
            share = on_host(chains.state.i).min() / (WARMUP + thinning * num_samples)
            if not is_traced(share):
                report(float(share))
            return (share < 1) & (on_host(chains.fault).max() == Status.OK)

        chains = repeat(running, advance, _restart(equation, last.chains))
        draws, z = on_host(_collect(equation, target, chains, block=block))
        divergences, steps = on_host((chains.divergences, chains.steps))
        transitions = num_chains * num_samples * thinning
        mixed = chains_pass(xp.concatenate([z, on_host(chains.positions["s"])], axis=-1))
        mixed &= divergences.sum() <= MAX_DIVERGENT_SHARE * transitions
        status = xp.where(mixed | (draws.status != Status.OK), draws.status, Status.POOR_MIXING)
        hopeless = (last.number > 0) & (steps.sum() > HOPELESS_STEPS * transitions)
        return Attempt(last.number + 1, chains, draws._replace(status=status), hopeless)

    def failing(last: Attempt) -> Any:
        again = (last.draws.status == Status.POOR_MIXING) & (last.number < len(THINNING))
        return again & ~last.hopeless

    chains = _start(equation, target, key, block=block, shape=(num_chains, num_samples))
    draws = Draws({}, {}, np.int64(Status.POOR_MIXING), {})
    if namespace(chains) is jnp:  # a traced loop needs its final shapes at once
        blank = jax.eval_shape(lambda: _collect(equation, target, chains, block=block)[0])
        draws = jax.tree.map(jnp.zeros_like, blank)._replace(status=draws.status)
    return repeat(failing, attempt, Attempt(np.int64(0), chains, draws, np.False_)).draws


def _target(structure: Structure, data: Data) -> Target:
    equation, geometry, jacobian = structure.equation, structure.geometry, structure.jacobian
    effects = structure.effects if isinstance(structure, LatentStructure) else None
    centre, spread = geometry.centre, geometry.spread
    if data is not structure.data:
        if effects:
            fit = climb(equation, data, effects.objective, centre)
        else:
            fit = refit(equation, data, structure.objective, centre)
        centre, spread = fit.z, fit.spread
        jacobian = jacobian.rescaled(equation, data)
    return Target(data, jacobian, centre, spread, geometry.funnel, effects)


def _locate(
    equation: Equation, target: Target, block: Block, x: Values
) -> tuple[Array, Values, Array]:
    """z, the carried noise, and the log density that this noise and the coordinates add."""
    if target.effects is None:
        step = target.spread @ x["z"]
        widening = target.funnel @ step
        return target.centre + jnp.exp(widening) * step, {}, widening.sum()
    locations, unit = np.array(block.locations, int), jnp.linalg.norm(target.spread, axis=1)
    step = (unit * x["z"]).at[locations].set(0.0) if block.dense else target.spread @ x["z"]
    v = jnp.concatenate([x["z"][locations], x["s"]])
    point = given_data(equation, target.data, target.effects, block, target.centre + step, unit, v)
    carried, density = carried_at(equation, target.data, target.effects, point.z, point.s)
    return point.z, carried, density + point.log_volume


@kernel
def _potential(equation: Equation, target: Target, x: Values, *, block: Block) -> Array:
    z, carried, density = _locate(equation, target, block, x)
    terms, noise = log_likelihood(equation, target.data, equation.unknowns(target.data, z), carried)
    return -(density + terms.sum() + log_jacobian(equation, target.data, target.jacobian, z, noise))


def _sampler(potential: Any, info: ParamInfo, key: Array, acceptance: Any = 0.8) -> Any:
    """A fresh state at `info`, and the transition, which NumPyro sets up along with it."""
    initialize, transition = hmc(potential, algo="NUTS")
    state = initialize(
        info,
        WARMUP,
        step_size=0.3,
        dense_mass=[("z",)] if info.z["z"].size <= MAX_DENSE_MASS else [],
        target_accept_prob=acceptance,
        trajectory_length=None,
        max_tree_depth=MAX_TREE_DEPTH,
        rng_key=key,
    )
    # Fixed types let one compilation serve the first segment and the later ones.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state), transition


def _info(state: HMCState) -> ParamInfo:
    return ParamInfo(state.z, state.potential_energy, state.z_grad)


@kernel
def _start(equation: Equation, target: Target, key: Any, *, block: Block, shape: Any) -> Chains:
    """Scatter the chains about the centre, as widely as the density allows."""
    size, extra = len(target.centre), target.effects.size if target.effects else 0
    first, second = jax.random.split(jax.random.wrap_key_data(key))
    scatter = jax.random.normal(first, (shape[0], size + extra))

    def one(inputs: tuple[Array, Array]) -> HMCState:
        def shrink(last: tuple[Any, ParamInfo]) -> tuple[Any, ParamInfo]:
            x = jax.tree.map(lambda part: part * 0.25 ** last[0], start)
            evaluate = jax.value_and_grad(lambda x: _potential(equation, target, x, block=block))
            return last[0] + 1, ParamInfo(x, *evaluate(x))

        start = {"z": inputs[0][:size], "s": inputs[0][size:]}
        _, info = jax.lax.while_loop(
            lambda last: (last[0] < 30) & ~jnp.isfinite(last[1].potential_energy),
            shrink,
            (0, ParamInfo(start, jnp.asarray(np.float64(np.inf)), start)),
        )
        return _sampler(None, info, inputs[1])[0]

    states = jax.lax.map(one, (scatter, jax.random.split(second, shape[0])))
    positions = {"z": jnp.zeros((*shape, size)), "s": jnp.zeros((*shape, extra))}
    zero = jnp.zeros(shape[0], int)
    return Chains(states, positions, jnp.zeros(shape), jnp.zeros(shape, bool), zero, zero, zero)


@kernel
def _restart(equation: Equation, chains: Chains) -> Chains:
    """Begin warm-up again, from each chain's position, step size and mass matrix."""
    adapt, zero = chains.state.adapt_state, jnp.zeros_like(chains.steps)
    *averages, count, _ = adapt.ss_state
    averaging = (*map(jnp.zeros_like, (*averages, count)), jnp.log(10 * adapt.step_size))
    adapt = adapt._replace(ss_state=averaging, window_idx=zero)
    state = chains.state._replace(i=zero, adapt_state=adapt)
    return chains._replace(state=state, divergences=zero, steps=zero)


@kernel
def _advance(
    equation: Equation,
    target: Target,
    chains: Chains,
    acceptance: Array,
    thinning: Array,
    budget: float,
    *,
    block: Block,
) -> Chains:
    """Continue each chain for about `budget` leapfrog steps."""

    def potential(x: Values) -> Array:
        return _potential(equation, target, x, block=block)

    def one(chain: Chains) -> Chains:
        transition = _sampler(potential, _info(chain.state), chain.state.rng_key, acceptance)[1]
        last = WARMUP + thinning * len(chain.potential)

        def step(carry: tuple[Any, Chains]) -> tuple[Any, Chains]:
            spent, chain = carry
            state = transition(chain.state)
            # Later draws overwrite those of warm-up and those that are thinned out.
            slot, kept = jnp.maximum(chain.state.i - WARMUP, 0) // thinning, state.i > WARMUP
            return spent + state.num_steps, Chains(
                state,
                jax.tree.map(lambda drawn, x: drawn.at[slot].set(x), chain.positions, state.z),
                chain.potential.at[slot].set(state.potential_energy),
                chain.diverging.at[slot].set(state.diverging),
                chain.divergences + (kept & state.diverging),
                chain.steps + kept * state.num_steps,
                chain.fault,
            )

        def running(carry: tuple[Any, Chains]) -> Array:
            return (carry[0] < budget) & (carry[1].state.i < last)

        chain = jax.lax.while_loop(running, step, (0, chain))[1]
        return chain._replace(fault=_fault(equation, target, block, chain.state))

    return jax.lax.map(one, chains)


def _fault(equation: Equation, target: Target, block: Block, state: HMCState) -> Array:
    """The status of a chain that no further attempt would cure."""
    data, (z, carried, _) = target.data, _locate(equation, target, block, state.z)
    log_scale = -invert(equation, data, equation.unknowns(data, z), carried).log_slope
    # Noise as small as the rounding error of the data marks a perfect fit.
    collapsed = located(data) & (log_scale < jnp.log(100 * jnp.finfo(float).eps * jnp.abs(data.y)))
    faults = [~jnp.isfinite(state.potential_energy), collapsed.any()]
    return jnp.select(faults, [np.int64(Status.IMPOSSIBLE), np.int64(Status.IMPROPER)], Status.OK)


@kernel
def _collect(
    equation: Equation, target: Target, chains: Chains, *, block: Block
) -> tuple[Draws, Array]:
    """The draws, and their coordinates z by chain."""

    def one(x: Values) -> tuple[Array, Values, Values]:
        z, carried, _ = _locate(equation, target, block, x)
        return z, equation.unknowns(target.data, z), carried

    count = chains.potential.size
    flat = jax.tree.map(lambda x: x.reshape(count, x.shape[-1]), chains.positions)
    width = 1 + block.dense * (len(block.locations) + flat["s"].shape[1])
    z, params, carried = batched(one, flat, equation.num_rows * width if target.effects else 1)
    stats = {"lp": -chains.potential.ravel(), "diverging": chains.diverging.ravel()}
    return Draws(params, carried, chains.fault.max(), stats), z.reshape(*chains.potential.shape, -1)
