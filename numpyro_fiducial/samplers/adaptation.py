"""Judge a mixture by a block of its proposals, and refit it to them.

On the host this is NumPy, so that a harder data set needs nothing more compiled.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..equation.arrays import namespace
from ..equation.density import IMPOSSIBLE
from .mixture import (
    FIRST_TAILS,
    NUM_COMPONENTS,
    Component,
    Mixture,
    choose,
    log_shares,
    moved,
    pick,
    single,
    straighten,
)

LEAST_TAILS = np.array([0.1, 0.16, 0.015])
THINNINGS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])
# The autocorrelation time that is aimed at, in the bulk and in each tail.
AIMS = np.where(THINNINGS < 16, 1.45, 2.2)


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
    leave = xp.minimum(weight[:48], weight[:, None]).mean(axis=1) / (weight + 1e-300)
    # A small reference sample errs in its mean, which the whole block knows better.
    leave = (leave * weight.mean() / (weight[:48].mean() + 1e-300)).clip(weight.mean(), 1 - 1e-9)
    stay = xp.exp(THINNINGS[:, None] * xp.log(1 - leave))
    # Limits depend on the tails of each coordinate, where states are held longest.
    offset = block.z - share @ block.z
    far = offset / (share @ xp.abs(offset))
    regions = xp.column_stack([xp.ones(len(far)), far > 2, far < -2]) * share[:, None]
    times = ((1 + stay) / (1 - stay)) @ regions / (regions.sum(axis=0) + 0.002)
    # If a few states carry all the weight, nothing can be predicted.
    times = xp.where((share @ share < 0.1) & (log_weight.max() > IMPOSSIBLE / 4), times, np.inf)
    thinning = xp.where(times.max(axis=1) <= AIMS, THINNINGS, THINNINGS[-1]).min()
    return Quality(thinning, times[0, 0])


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
    features = xp.column_stack([near, white, white[:, first] * white[:, second]])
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
    weight = xp.nan_to_num(weight) / xp.nan_to_num(weight).sum()

    def update(component: Component, prior: Any) -> tuple[Component, Any]:
        white, log_stretch = straighten(component, block.z)
        shares = xp.stack(log_shares(white, mixture.tails)) - log_stretch - block.log_proposal
        shares = xp.nan_to_num(xp.exp(shares) * prior * weight, posinf=0.0)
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

    components, shares = _each(update, mixture.components, mixture.weights)
    weights = xp.where(mixture.weights > 0, shares.sum(axis=1) + 0.01, 0.0)
    tails = xp.maximum(shares.sum(axis=0), LEAST_TAILS)
    return Mixture(components, weights / weights.sum(), mixture.active, tails / tails.sum())


def enlarge(mixture: Mixture, block: Block, exponential: Any) -> Mixture:
    """Fill the idle slots with narrower components, at states that the mixture underweights."""
    xp, size = namespace(mixture, block, exponential), block.z.shape[1]
    rank = 2 * log_weights(block) - xp.log(exponential[:, 0])
    seeds = block.z[xp.argsort(-rank)[:NUM_COMPONENTS]]
    whites = _each(lambda component: straighten(component, seeds)[0], mixture.components)
    distances = xp.nan_to_num((whites**2).sum(axis=2), nan=np.inf)
    nearest = xp.where(mixture.weights[:, None] > 0, distances, np.inf).argmin(axis=0)
    slots = np.arange(NUM_COMPONENTS)

    def seed(component: Component, white: Any, slot: Any) -> Component:
        # Heavy-tailed noise puts narrow ridges at small scales, which a bent component misses.
        fresh = moved(component, white, np.eye(size), np.full(size, 0.6))
        return fresh._replace(funnel=fresh.funnel * (slot % 4 != 0), power=fresh.power * (slot % 2))

    fresh = _each(seed, pick(mixture, nearest), whites[nearest, slots], slots)
    idle = slots >= mixture.active
    weights = xp.where(idle, 1.0 / NUM_COMPONENTS, mixture.weights / 2)
    components = choose(idle, fresh, mixture.components)
    return Mixture(components, weights / weights.sum(), np.int64(NUM_COMPONENTS), mixture.tails)


def _each(function: Callable[..., Any], *stacked: Any) -> Any:
    """`vmap` over a mixture's slots."""
    if namespace(stacked) is not np:
        return jax.vmap(function)(*stacked)
    results = [function(*jax.tree.map(lambda x, k=k: x[k], stacked)) for k in range(NUM_COMPONENTS)]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)
