"""Climb from many first guesses, where a model may have plateaus or several peaks."""

from typing import Any

import numpy as np

from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.structure.fit import MAX_STEPS, PROBE_KEY, Fit, Objective, climb

NUM_STARTS = 12


def _settle(equation: Equation, data: Data, objective: Objective, start: Any) -> Fit:
    """Climb, and go on while an unknown that has no effect near its bound is gaining one."""

    def effect(fit: Fit) -> float:
        with np.errstate(all="ignore"):
            sizes = np.abs(fit.noise_slopes[:, equation.constrained]).max(axis=0)
            return float(np.log(np.minimum(sizes, 0.05)).sum())

    fit = climb(equation, data, objective, start)
    while fit.found and effect(fit) < np.log(0.05) * equation.constrained.sum() - 0.5:
        further = climb(equation, data, objective, fit.z)
        if not (further.found and effect(further) > effect(fit) + 0.5):
            break
        fit = further
    return fit


def scattered(generator: np.random.Generator, z: np.ndarray, count: int) -> np.ndarray:
    """Other first guesses: some coordinates of z replaced by either sign times a power of ten."""
    shape = (count, len(z))
    decades = generator.normal(size=shape) * generator.choice([1.0, 3.0, 7.0], (count, 1))
    replaced = generator.choice([-1.0, 1.0], shape, p=[0.35, 0.65]) * 10.0**decades
    return np.where(generator.random(shape) < max(0.5, 1 / len(z)), replaced, z)


def _magnitudes(data: Data) -> np.ndarray:
    """Values that an unknown is likely to resemble: each argument's middle, spread and rate."""
    values = [1.0]
    for leaf in (*data.leaves, data.y):
        if np.issubdtype(leaf.dtype, np.number) and np.isrealobj(leaf) and leaf.size > 1:
            sample = np.asarray(leaf, float).ravel()[:: 1 + leaf.size // 1000]
            if np.isfinite(sample).all() and (spread := sample.std()) > 0:
                values += [np.median(sample), np.median(sample), spread, 1 / spread, -1 / spread]
    return np.array(values)


def _on_plateau(equation: Equation, objective: Objective, fit: Fit) -> bool:
    """Whether some unknown has no effect, so that a far better fit may lie elsewhere."""
    # The volume term alone gives a constrained coordinate a width of 1 / volume. The scale of
    # carried noise often has no more than that at the best fit.
    idle = np.linalg.norm(fit.spread, axis=1) * objective.volume > 0.9
    return bool(fit.deficient or (not objective.carried and idle[equation.constrained].any()))


def best_of_many(equation: Equation, data: Data, objective: Objective, guess: np.ndarray) -> Fit:
    """The fit from `guess`, or a clearly better one that is reached from other first guesses."""
    fit, generator = _settle(equation, data, objective, guess), np.random.default_rng(PROBE_KEY)
    starts = np.concatenate(
        [scattered(generator, z, 96) for z in (guess, fit.z if fit.found else guess)]
    )
    # A constrained coordinate is already a logarithm.
    starts = np.where(equation.constrained, np.arcsinh(starts), starts)
    natural = generator.choice(_magnitudes(data), (128, len(guess)))
    with np.errstate(divide="ignore"):
        natural = np.where(equation.constrained, np.log(np.abs(natural)).clip(-80, 80), natural)
    natural = np.where(generator.random(natural.shape) < 0.6, natural, guess)
    starts = generator.permutation(np.concatenate([starts, natural]))
    # While the scale is far off, a step that wrecks one unknown can pass for a gain. So each
    # start first holds some unknowns fixed: one at the user's guess, or those that were scattered.
    held = np.eye(len(guess), dtype=bool)[~equation.constrained][:6]
    masks = np.concatenate([~held, generator.random(starts.shape) < 0.6])
    starts = np.concatenate([np.broadcast_to(guess, held.shape), starts])
    tried = 0
    for start, movable in zip(starts, masks, strict=True):
        partly = climb(equation, data, objective._replace(movable=movable), start, MAX_STEPS // 10)
        if partly.value == -np.inf:
            continue
        other = _settle(equation, data, objective, partly.z)
        if other.found and (not fit.found or other.value > fit.value + 1):
            fit = other
        if (tried := tried + 1) >= NUM_STARTS * (8 if _on_plateau(equation, objective, fit) else 1):
            break
    return fit
