"""Markov chains over U^a: independent proposals, evaluated in batches, and Metropolis-Hastings.

A state is held as coordinates of its solution; `equation.inverse` turns it into the noise.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.core import Data
from numpyro_fiducial.equation.dataset import unknowns_of
from numpyro_fiducial.equation.density import IMPOSSIBLE
from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.numerics.arrays import is_traced, namespace, on_host, put, running_maximum
from numpyro_fiducial.numerics.batching import Report, ignore, in_pieces
from numpyro_fiducial.numerics.control import branch, repeat
from numpyro_fiducial.samplers import adaptation, modes, targets
from numpyro_fiducial.samplers.adaptation import Block, Quality
from numpyro_fiducial.samplers.diagnostics import chains_pass
from numpyro_fiducial.samplers.draws import Draws
from numpyro_fiducial.samplers.mixture import NUM_COMPONENTS, Mixture, propose, single, variates
from numpyro_fiducial.structure.fit import Fit, refit
from numpyro_fiducial.structure.record import Structure

PILOT_SIZE = 1024
# Each attempt multiplies the thinning that its pilot block suggests by one of these.
CAUTION = np.array([1, 2, 5, 16])
ROUNDS_PER_ATTEMPT = 30
MAX_PIECES = 8


class Pilot(NamedTuple):
    """Adaptation so far: the latest mixture with its block, and the best mixture."""

    mixture: Mixture
    block: Block
    best: Mixture
    best_block: Block
    quality: Quality
    rounds: Any
    stale: Any
    counter: Any


class Chains(NamedTuple):
    """Present states; the kept ones, by draw and chain; and the weights of all proposals."""

    state: Any
    log_weight: Any
    kept: Any
    steps: Any
    top: Any
    total: Any
    counter: Any


class Attempt(NamedTuple):
    """A run, which is `close` if twice its thinning would do."""

    pilot: Pilot
    kept: Any
    passed: Any
    close: Any
    number: Any


class Target(NamedTuple):
    """The density to sample, and the source of randomness."""

    log_density: Callable[[Any], Any]
    key: Any
    size: int
    piece: int
    cheap: bool

    def block(self, mixture: Mixture, counter: Any, count: int) -> tuple[Block, Any]:
        normal, exponential = variates(self.key, counter, count, self.size)
        z, log_proposal = propose(mixture, normal, exponential)
        return Block(z, log_proposal, in_pieces(self.log_density, self.piece, z)), exponential


@np.errstate(all="ignore")
def draw(
    structure: Structure,
    data: Data,
    key: Any,
    num_chains: int,
    num_samples: int,
    report: Report = ignore,
) -> Draws:
    """Adapt a proposal, run the chains, check them, and try harder until they pass."""
    equation, fit = structure.equation, _fit(structure, data)
    count = num_chains * -(-PILOT_SIZE // num_chains)
    chart = targets.direct(structure, data)
    in_z = functools.partial(in_pieces, chart.log_density, count)
    # Locations and scales have a second peak only if many observations lie far from the first.
    mixture, crowded = branch(
        True if not structure.explicit_group else (abs(fit.noise) > 5).mean() >= 0.1,
        lambda: modes.search(structure, data, fit, in_z, count),
        lambda: (single(modes.component_at(structure, fit)), np.False_),
    )
    several_peaks = mixture.active > 1
    if targets.suits_base_noise(structure):
        chart, component = targets.base_noise(structure, data, fit)
        mixture = single(component)
    elif structure.heavy_tailed and structure.geometry.funnel.any():
        mixture = modes.add_ridges(structure, data, fit, mixture, in_z, count)
    # Such a density costs less to compile for a second size than to call in pieces.
    cheap = structure.explicit_group and equation.blocks is None and equation.num_rows <= 256
    cheap = cheap and data.status is None
    target = Target(chart.log_density, key, equation.num_unknowns, count, cheap)
    # A round of adaptation is worth while only if it costs less than the thinning that it saves.
    patience = 1 + int(np.log2(1 + num_chains * num_samples / count))

    def attempt(last: Attempt) -> Attempt:
        pilot = branch(
            (last.pilot.quality.cost < np.inf) & ~last.close & (num_chains * num_samples >= 200),
            lambda: _learn_from_run(target, last.pilot, last.kept),
            lambda: _adapt(target, last.pilot, patience, count),
        )
        thinning = pilot.quality.thinning * namespace(last.number).asarray(CAUTION)[last.number]
        chains = branch(
            pilot.quality.cost < np.inf,
            lambda: _run(target, pilot, thinning, num_chains, num_samples, report),
            lambda: _start(pilot.best_block, pilot.counter, num_chains, num_samples),
        )
        z = chains.kept[..., :-1].transpose(1, 0, 2)
        # No single proposal may deserve more than a small share of the draws.
        heaviest = np.log(max(0.004, 8 / (num_chains * num_samples)))
        passed = (chains.steps > 0) & (chains.top < chains.total + heaviest) & chains_pass(z)
        # Where it is affordable, more than half of the draws are to be effective.
        holding = adaptation.holding_time(chains.kept[: MAX_PIECES * count // num_chains, :, :-1])
        brisk, close = holding < 1.8, passed & (holding < 2.2)
        passed &= brisk | (last.number > 0) | (thinning > 12) | (num_chains * num_samples < 1000)
        pilot = pilot._replace(counter=chains.counter, stale=np.int64(0))
        return Attempt(pilot, chains.kept, passed, close, last.number + 1)

    def unfinished(last: Attempt) -> Any:
        return ~last.passed & (last.number < len(CAUTION)) & fit.found & ~crowded

    blank = Block(np.zeros((count, target.size)), np.zeros(count), np.full(count, 2 * IMPOSSIBLE))
    unknown = Quality(adaptation.THINNINGS[-1], np.float64(np.inf))
    zero = np.int64(0)
    pilot = Pilot(mixture, blank, mixture, blank, unknown, zero, zero, zero)
    kept = np.zeros((num_samples, num_chains, target.size + 1))
    last = repeat(unfinished, attempt, Attempt(pilot, kept, np.False_, np.False_, zero))

    possible = last.pilot.best_block.log_target.max() > IMPOSSIBLE / 4
    status = branch(
        last.passed,
        lambda: np.int64(Status.OK),
        lambda: _diagnose(fit.unbounded, fit.found, crowded, possible),
    )
    states = last.kept.transpose(1, 0, 2).reshape(-1, target.size + 1)
    params = unknowns_of(equation, data, chart.to_z(states[:, :-1]))
    return Draws(params, {}, status, {"lp": states[:, -1]}, several_peaks=several_peaks)


def _fit(structure: Structure, data: Data) -> Fit:
    if data is structure.data and structure.fit is not None:
        return structure.fit
    start, rough = structure.geometry.centre, structure.explicit_group
    return refit(structure.equation, data, structure.objective, start, rough=rough)


def _adapt(target: Target, pilot: Pilot, patience: int, count: int) -> Pilot:
    """Refit the mixture to its own proposals, with more components once one stops improving."""
    last_round = pilot.rounds + ROUNDS_PER_ATTEMPT

    def improved(pilot: Pilot) -> Mixture:
        lone, cost = pilot.mixture.active == 1, pilot.quality.cost
        quadratic = lone & ((pilot.rounds == 1) | ((pilot.rounds == 2) & (cost > 3)))
        enlarge = (pilot.stale >= 1) & (cost < np.inf) & (pilot.mixture.active < NUM_COMPONENTS)

        def larger() -> Mixture:
            exponential = variates(target.key, pilot.counter + 1, count, target.size)[1]
            return adaptation.enlarge(pilot.best, pilot.best_block, exponential)

        return branch(
            quadratic,
            lambda: adaptation.fit_quadratic(pilot.mixture, pilot.block),
            lambda: branch(
                enlarge, larger, lambda: adaptation.fit_moments(pilot.mixture, pilot.block)
            ),
        )

    def step(pilot: Pilot) -> Pilot:
        mixture = on_host(branch(pilot.rounds == 0, lambda: pilot.mixture, lambda: improved(pilot)))
        block, _ = target.block(mixture, pilot.counter, count)
        quality = adaptation.assess(block)
        cost = pilot.quality.cost
        # An old record may have been luck, so a recent mixture that comes close replaces it.
        best, best_block, best_quality = branch(
            (quality.cost <= 1.1 * cost) | (cost == np.inf),
            lambda: (mixture, block, quality),
            lambda: (pilot.best, pilot.best_block, pilot.quality),
        )
        progress = (quality.cost < 0.9 * cost) | (cost == np.inf) | (pilot.rounds < 3)
        progress |= mixture.active > pilot.mixture.active
        stale = (pilot.stale + 1) * ~progress
        return Pilot(
            mixture,
            block,
            best,
            best_block,
            best_quality,
            pilot.rounds + 1,
            stale,
            pilot.counter + 2,
        )

    def unfinished(pilot: Pilot) -> Any:
        cheap = pilot.quality.thinning <= pilot.rounds.clip(0, 3)
        return ~cheap & (pilot.stale < patience) & (pilot.rounds < last_round)

    return repeat(unfinished, step, pilot)


def _learn_from_run(target: Target, pilot: Pilot, kept: Any) -> Pilot:
    """Refit the mixture to the draws of a run that fell short."""
    states = kept.reshape(-1, target.size + 1)
    # A short run is repeated to fill a block, and a long one is thinned.
    size = int(np.clip(len(states), PILOT_SIZE, 8 * PILOT_SIZE))
    states = states[np.arange(size) * len(states) // size]
    _, exponential = variates(target.key, pilot.counter, len(states), target.size)
    mixture = adaptation.fit_chains(pilot.best, states[:, :-1], states[:, -1], exponential)
    block, _ = target.block(mixture, pilot.counter + 1, len(pilot.block.z))
    quality = adaptation.assess(block)
    learnt = pilot._replace(best=mixture, best_block=block, quality=quality)
    pilot = branch(quality.cost < 3 * pilot.quality.cost, lambda: learnt, lambda: pilot)
    return pilot._replace(counter=pilot.counter + 2)


def _run(
    target: Target,
    pilot: Pilot,
    thinning: Any,
    num_chains: int,
    num_samples: int,
    report: Report,
) -> Chains:
    # Sizes come in whole pilot blocks, so that few compile; a block's arrays fit in the cache.
    count = target.piece * min(-(-num_chains * num_samples // target.piece), MAX_PIECES)
    if target.cheap:
        target = target._replace(piece=count)

    def step(chains: Chains) -> Chains:
        block, exponential = target.block(pilot.best, chains.counter, count)
        chains = _walk(chains, block, exponential, thinning)
        if not is_traced(chains):
            report(min(1.0, float(chains.steps / (thinning * num_samples))))
        return chains

    chains = _start(pilot.best_block, pilot.counter, num_chains, num_samples)
    return repeat(lambda chains: chains.steps < thinning * num_samples, step, chains)


def _start(block: Block, counter: Any, num_chains: int, num_samples: int) -> Chains:
    """Start each chain from its own part of the pilot block, resampled by weight."""
    xp, log_weight = namespace(block), adaptation.log_weights(block).reshape(-1, num_chains)
    # The proposals are in random order, so the weighted middle one is a weighted draw.
    before = xp.exp(log_weight - log_weight.max(axis=0)).cumsum(axis=0)
    chosen = (before >= before[-1] / 2).argmax(axis=0) * num_chains + np.arange(num_chains)
    state = xp.column_stack([block.z, block.log_target])[chosen]
    kept, empty = xp.tile(state, (num_samples, 1, 1)), np.float64(-np.inf)
    return Chains(state, log_weight.ravel()[chosen], kept, np.int64(0), empty, empty, counter)


def _walk(chains: Chains, block: Block, exponential: Any, thinning: Any) -> Chains:
    """Accept or reject a block of proposals in turn, and keep every `thinning`-th state."""
    xp, (num_samples, num_chains) = namespace(chains, block), chains.kept.shape[:2]
    log_weight = adaptation.log_weights(block)
    offers = log_weight.reshape(-1, num_chains)
    accepted = on_host(_accept(chains.log_weight, offers, exponential[:, -1].reshape(offers.shape)))
    # The present states stand first among the candidates.
    number = np.arange(num_chains + offers.size).reshape(-1, num_chains)
    path = running_maximum(xp.where(accepted, number[1:], number[:1]))
    states = xp.concatenate([chains.state, xp.column_stack([block.z, block.log_target])])
    first = chains.steps // thinning
    slots = first + np.arange(
        len(path) if xp is jnp else (chains.steps + len(path)) // thinning - first
    )
    due = (slots + 1) * thinning - 1 - chains.steps
    slots = xp.where(due < len(path), slots, num_samples)
    top = xp.maximum(chains.top, log_weight.max())
    return Chains(
        state=states[path[-1]],
        log_weight=xp.concatenate([chains.log_weight, log_weight])[path[-1]],
        kept=put(chains.kept, slots, states.take(path[xp.minimum(due, len(path) - 1)], axis=0)),
        steps=chains.steps + len(path),
        top=top,
        total=xp.logaddexp(chains.total, top + xp.log(xp.exp(log_weight - top).sum())),
        counter=chains.counter + 1,
    )


@jax.jit
def _accept(held: Any, offers: Any, exponential: Any) -> Array:
    """Metropolis-Hastings decisions, from log weights by step and chain."""

    def decide(held: Array, step: Array) -> tuple[Array, Array]:
        return jnp.where(step[1] > held, step[0], held), held

    steps = jnp.stack([offers, offers + exponential], axis=1)
    return steps[:, 1] > jax.lax.scan(decide, held, steps)[1]


def _diagnose(unbounded: Any, found: Any, crowded: Any, possible: Any) -> Any:
    causes = [Status.IMPROPER, Status.NO_FIT, Status.MANY_PEAKS, Status.IMPOSSIBLE]
    conditions = [unbounded, ~found, crowded, ~possible]
    return namespace(conditions).select(
        conditions, [np.int64(c) for c in causes], np.int64(Status.POOR_MIXING)
    )
