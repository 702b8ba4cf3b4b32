"""Judge a mixture by a block of its proposals, and refit it to them.

On the host this is NumPy, so that a harder data set needs nothing more compiled.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_fiducial.equation.density import IMPOSSIBLE
from numpyro_fiducial.numerics.arrays import namespace, running_maximum
from numpyro_fiducial.numerics.control import repeat
from numpyro_fiducial.samplers.mixture import (
    FIRST_TAILS,
    NUM_COMPONENTS,
    Component,
    Mixture,
    choose,
    full_power,
    log_shares,
    moved,
    pick,
    single,
    straighten,
)

LEAST_TAILS = np.array([0.1, 0.16, 0.015])
THINNINGS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])
# The autocorrelation time that is aimed at, in the bulk and in each tail.
AIMS = np.where(THINNINGS < 16, 1.55, 2.2)


class Block(NamedTuple):
    """Proposed states, with their log densities under the proposal and the target."""

    z: Any
    log_proposal: Any
    log_target: Any


class Quality(NamedTuple):
    """The thinning that makes draws nearly independent; the autocorrelation time without it."""

    thinning: Any
    cost: Any


def log_weights(block: Block) -> Any:
    """Importance weights; impossible states keep their rank."""
    xp = namespace(block)
    weight = block.log_target - block.log_proposal
    return xp.where(xp.isfinite(weight), weight, -np.inf)


def assess(block: Block) -> Quality:
    """Predict a chain's autocorrelation from how long each proposed state would be held."""
    xp, log_weight = namespace(block), log_weights(block)
    weight = xp.exp(log_weight - log_weight.max())
    share = weight / weight.sum()
    leave = xp.minimum(weight[:48, None], weight).mean(axis=0) / (weight + 1e-300)
    # A small reference sample errs in its mean, which the whole block knows better.
    leave = (leave * weight.mean() / (weight[:48].mean() + 1e-300)).clip(weight.mean(), 1 - 1e-9)
    stay = xp.exp(THINNINGS[:, None] * xp.log(1 - leave))
    regions = _regions(block.z, share)
    times = ((1 + stay) / (1 - stay)) @ regions / (regions.sum(axis=0) + 0.002)
    # If a few states carry all the weight, nothing can be predicted.
    times = xp.where((share @ share < 0.1) & (log_weight.max() > IMPOSSIBLE / 4), times, np.inf)
    thinning = xp.where(times.max(axis=1) <= AIMS, THINNINGS, THINNINGS[-1]).min()
    return Quality(thinning, times[0, 0])


def holding_time(z: Any) -> Any:
    """The autocorrelation time that repeated states cause, in the worst of the bulk and tails.

    `z` has the shape (draw, chain, p).
    """
    xp, steps = namespace(z), np.arange(len(z))[:, None]
    fresh = xp.concatenate([np.ones((1, z.shape[1]), bool), z[1:, :, 0] != z[:-1, :, 0]])
    age = steps - running_maximum(xp.where(fresh, steps, 0))
    regions = _regions(z.reshape(age.size, -1), np.full(age.size, 1 / age.size))
    return ((2 * age.ravel() + 1) @ regions / (regions.sum(axis=0) + 0.002)).max()


def _regions(z: Any, share: Any) -> Any:
    """Each state's share, in columns for the bulk and for both tails of each coordinate."""
    xp, offset = namespace(z, share), z - share @ z
    far = offset / (share @ xp.abs(offset))
    return (xp.vstack([np.ones(len(far), bool), far.T > 2, far.T < -2]) * share).T


def fit_quadratic(mixture: Mixture, block: Block) -> Mixture:
    """Match the lone component to a least-squares quadratic through the log density.

    Unlike weighted moments, this has no sampling error where the target is Gaussian.
    """
    xp, component = namespace(mixture, block), pick(mixture, 0)
    white, log_stretch = straighten(component, block.z)
    size = white.shape[1]
    near = ((white**2).sum(axis=1) < size + 3 * math.sqrt(2 * size)) & (block.log_proposal < np.inf)
    white = xp.where(near[:, None], white, 0.0)
    first, second = np.triu_indices(size)
    features = xp.vstack([near, white.T, white.T[first] * white.T[second]]).T
    height = xp.where(near, block.log_target + log_stretch - block.log_target.max(), 0.0)
    usable = height.min() > IMPOSSIBLE / 4
    height = xp.where(usable, height, 0.0)
    solution = xp.linalg.solve(
        features.T @ features + 1e-9 * np.eye(features.shape[1]), height @ features
    )
    position = np.zeros((size, size), int)
    position[first, second] = position[second, first] = np.arange(len(first)) + size + 1
    curvatures, axes = xp.linalg.eigh(-solution[position] * (1 + np.eye(size)))
    curvatures = xp.where(usable, curvatures.clip(1 / 16, 1e4), 1.0)
    mean = axes @ (solution[1 : size + 1] @ axes / curvatures)
    # The worse a quadratic fits, the more the target is skewed, and the more room it needs.
    misfit = xp.sqrt(((features @ solution - height) ** 2).sum() / near.sum()).clip(0.06, 0.4)
    heavy = xp.where(usable, misfit, FIRST_TAILS[1])
    fitted = moved(component, mean, axes, (1 + misfit / size) / curvatures)
    return single(fitted)._replace(tails=xp.asarray([0.985 - heavy, heavy, 0.015]))


def fit_moments(mixture: Mixture, block: Block) -> Mixture:
    """One weighted EM step. Clipping the largest weights tempers a target that is still far."""
    xp, size, log_weight = namespace(mixture, block), block.z.shape[1], log_weights(block)
    elite = min(24 + 4 * size, len(log_weight))
    plain = xp.exp(log_weight - log_weight.max())
    clipped = xp.exp(xp.minimum(log_weight - xp.sort(log_weight)[-elite], 0.0))
    weight = xp.where(plain.sum() ** 2 / (plain @ plain) > 2 * elite, plain, clipped)
    return _maximize(mixture, block.z, xp.nan_to_num(weight) / xp.nan_to_num(weight).sum())


def fit_chains(mixture: Mixture, z: Any, log_target: Any, exponential: Any) -> Mixture:
    """Refit to a run's own draws, which show the narrow ridges that a pilot block seldom meets."""
    _, log_proposal = responsibilities(mixture, z)
    mixture = enlarge(mixture, Block(z, log_proposal, log_target), exponential)

    def step(state: tuple[Mixture, Any]) -> tuple[Mixture, Any]:
        return _maximize(state[0], z, np.full(len(z), 1 / len(z))), state[1] + 1

    return repeat(lambda state: state[1] < 10, step, (mixture, np.int64(0)))[0]


def responsibilities(mixture: Mixture, z: Any) -> tuple[Any, Any]:
    """The part of each state that each slot's three shares explain; and its log density."""
    xp = namespace(mixture, z)

    def terms(component: Component, weight: Any) -> Any:
        white, log_stretch = straighten(component, z)
        return xp.stack(log_shares(white, mixture.tails)) - log_stretch + xp.log(weight)

    logs = _each(terms, mixture.components, mixture.weights)
    top = logs.max(axis=(0, 1))
    parts = xp.exp(logs - top)
    total = parts.sum(axis=(0, 1))
    return xp.nan_to_num(parts / total), top + xp.log(total)


def _maximize(mixture: Mixture, z: Any, weight: Any) -> Mixture:
    """One EM step, shrunk towards the present components where they have few states."""
    xp, size = namespace(mixture, z, weight), z.shape[1]

    def update(component: Component, shares: Any) -> tuple[Component, Any]:
        white, _ = straighten(component, z)
        white = xp.where(shares.sum(axis=0)[:, None] > 0, white, 0.0)
        radius = (white**2).sum(axis=1)
        pull = (
            shares[0]
            + shares[1] * (4 + size) / (4 + radius)
            + shares[2] * (1 + size) / (1 + radius)
        )
        total = shares.sum() + 1e-300
        count = total / (weight @ weight)
        trust = count / (count + size + 2)
        mean = pull @ white / (pull.sum() + 1e-300)
        scatter = ((white - mean).T * pull) @ (white - mean) / total
        variances, axes = xp.linalg.eigh(
            xp.nan_to_num(trust * scatter + (1 - trust) * np.eye(size))
        )
        return moved(component, trust * mean, axes, variances), shares.sum(axis=1)

    components, shares = _each(update, mixture.components, responsibilities(mixture, z)[0] * weight)
    weights = xp.where(mixture.weights > 0, shares.sum(axis=1) + 0.01, 0.0)
    tails = xp.maximum(shares.sum(axis=0), LEAST_TAILS)
    return Mixture(components, weights / weights.sum(), mixture.active, tails / tails.sum())


def enlarge(mixture: Mixture, block: Block, exponential: Any) -> Mixture:
    """Fill the idle and the lightest slots with components at states that are underweighted."""
    xp, size = namespace(mixture, block, exponential), block.z.shape[1]
    rank = 2 * log_weights(block) - xp.log(exponential[:, 0])
    seeds = block.z[xp.argsort(-rank)[: 2 * NUM_COMPONENTS : 2]]
    whites = _each(lambda component: straighten(component, seeds)[0], mixture.components)
    distances = xp.nan_to_num((whites**2).sum(axis=2), nan=np.inf)
    nearest = xp.where(mixture.weights[:, None] > 0, distances, np.inf).argmin(axis=0)
    slots = np.arange(NUM_COMPONENTS)

    def seed(component: Component, white: Any, slot: Any) -> Component:
        # Heavy-tailed noise puts narrow ridges at small scales, which a bent component misses.
        fresh = moved(component, white, np.eye(size), np.full(size, 0.6))
        power = full_power(fresh.funnel) * (slot % 3) / 2
        return fresh._replace(funnel=fresh.funnel * (slot % 3 != 0), power=power)

    fresh = _each(seed, pick(mixture, nearest), whites[nearest, slots], slots)
    idle = mixture.weights <= xp.sort(mixture.weights)[2]
    weights = xp.where(idle, 1.0 / NUM_COMPONENTS, mixture.weights / 2)
    components = choose(idle, fresh, mixture.components)
    return Mixture(components, weights / weights.sum(), np.int64(NUM_COMPONENTS), mixture.tails)


def _each(function: Callable[..., Any], *stacked: Any) -> Any:
    """`vmap` over a mixture's slots."""
    if namespace(stacked) is not np:
        return jax.vmap(function)(*stacked)
    results = [function(*jax.tree.map(lambda x, k=k: x[k], stacked)) for k in range(NUM_COMPONENTS)]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)
