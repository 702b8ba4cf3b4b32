"""Look for peaks of the fiducial beyond the one that was climbed first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_fiducial.equation.core import Data, located
from numpyro_fiducial.equation.density import IMPOSSIBLE
from numpyro_fiducial.numerics.arrays import namespace
from numpyro_fiducial.numerics.control import repeat
from numpyro_fiducial.samplers.adaptation import responsibilities
from numpyro_fiducial.samplers.mixture import (
    NUM_COMPONENTS,
    Component,
    Mixture,
    bent,
    choose,
    single,
)
from numpyro_fiducial.structure.fit import PROBE_KEY, Fit, climb
from numpyro_fiducial.structure.record import Structure
from numpyro_fiducial.structure.starts import scattered

MAX_CLIMBS = 12
# A peak whose mass is this many e-folds below the largest is left out.
NEGLIGIBLE = 12.0
SLOTS = np.arange(NUM_COMPONENTS)


class Search(NamedTuple):
    """The peaks so far, and the height of each candidate that may belong to another."""

    components: Component
    log_masses: Any
    promise: Any
    climbs: Any


def component_at(structure: Structure, fit: Fit) -> Component:
    return bent(fit.z, fit.spread, fit.whiten, fit.log_det, structure.geometry.funnel)


def search(
    structure: Structure, data: Data, fit: Fit, log_target: Callable[[Any], Any], count: int
) -> tuple[Mixture, Any]:
    """A component for each peak, and whether there may be more than a mixture holds.

    Candidates are exact fits to a few observations, mirror images and far points. The best
    that a valley separates from every known peak is climbed, again and again.
    """
    xp, candidates = namespace(fit), _candidates(structure, data, fit, count)

    def beyond_valley(promise: Any, peak: Any) -> Any:
        # An irrational step does not fall in time with a periodic model.
        between = log_target(candidates + (2**0.5 - 1) * (peak - candidates))
        return xp.where((promise > between + 0.5) & (promise > IMPOSSIBLE / 4), promise, -np.inf)

    def log_mass(peak: Fit) -> Any:
        return log_target(xp.broadcast_to(peak.z, candidates.shape))[0] + peak.log_det

    def step(state: Search) -> Search:
        index = state.promise.argmax()
        other = climb(structure.equation, data, structure.objective, candidates[index])
        mass = log_mass(other)
        new = _is_new(state, other) & (mass > state.log_masses.max() - NEGLIGIBLE)
        slot = new & ((state.log_masses > -np.inf).sum() == SLOTS)
        return Search(
            choose(slot, component_at(structure, other), state.components),
            xp.where(slot, mass, state.log_masses),
            beyond_valley(xp.where(np.arange(count) == index, -np.inf, state.promise), other.z),
            state.climbs + 1,
        )

    first = single(component_at(structure, fit))
    log_masses = xp.where(SLOTS == 0, log_mass(fit), -np.inf)
    promise = beyond_valley(log_target(candidates), fit.z)
    state = Search(first.components, log_masses, promise, np.int64(0))
    state = repeat(lambda s: (s.promise.max() > -np.inf) & (s.climbs < MAX_CLIMBS), step, state)
    active, relative = (
        (state.log_masses > -np.inf) | (SLOTS == 0),
        state.log_masses - state.log_masses.max(),
    )
    weights = xp.nan_to_num(xp.exp(relative)) + active / 4
    mixture = Mixture(state.components, weights / weights.sum(), active.sum(), first.tails)
    unfinished = (state.climbs >= MAX_CLIMBS) & (active.sum() >= NUM_COMPONENTS // 2)
    return mixture, active.all() | unfinished


def add_ridges(
    structure: Structure,
    data: Data,
    fit: Fit,
    mixture: Mixture,
    log_target: Callable[[Any], Any],
    count: int,
) -> Mixture:
    """Cover the ridges that heavy-tailed noise raises at small scales, along exact fits.

    They hold a few percent of the mass but are too narrow for proposals to find.
    """
    xp, funnel = namespace(fit, mixture), structure.geometry.funnel
    shifts = -np.linspace(1.5, 5.0, count)[:, None] * np.sign(funnel.sum(axis=0))
    points = _exact_fits(structure, data, fit, count) + shifts
    heights, log_widths = log_target(points), shifts @ funnel.T
    level = log_target(xp.broadcast_to(fit.z, points.shape))[0]
    matters = heights + log_widths.sum(axis=1) > level - 7
    usual = level - responsibilities(mixture, fit.z[None])[1][0]

    def excess(mixture: Mixture) -> Any:
        return xp.where(matters, heights - responsibilities(mixture, points)[1] - usual, -np.inf)

    def step(state: tuple[Mixture, Any]) -> tuple[Mixture, Any]:
        mixture, index = state[0], state[1].argmax()
        # Along a ridge the log scales spread by about one unit, whatever the sample size.
        lengths = xp.sqrt((fit.spread**2).sum(axis=1))
        stretch = xp.where(
            shifts[0] != 0, fit.unit / lengths, xp.exp(xp.asarray(log_widths)[index])
        )
        spread, whiten = stretch[:, None] * fit.spread, fit.whiten / stretch
        log_det = fit.log_det + xp.log(stretch).sum()
        ridge = Component(points[index], spread, whiten, log_det, funnel, np.zeros(len(funnel)))
        slot = mixture.active == SLOTS
        weights = xp.where(slot, 0.08, 0.92 * mixture.weights)
        components = choose(slot, ridge, mixture.components)
        mixture = Mixture(components, weights, mixture.active + 1, mixture.tails)
        return mixture, excess(mixture)

    def uncovered(state: tuple[Mixture, Any]) -> Any:
        return (state[1].max() > 2.5) & (state[0].active < NUM_COMPONENTS - 1)

    return repeat(uncovered, step, (mixture, excess(mixture)))[0]


def _exact_fits(structure: Structure, data: Data, fit: Fit, count: int) -> Any:
    """The locations at which the noise of a few random rows vanishes, to first order."""
    xp, generator = namespace(fit), np.random.default_rng(PROBE_KEY)
    # A larger scale would fit any subset, by shrinking its noise, so scales stay as they are.
    movable = ~structure.geometry.funnel.any(axis=0)
    subsets = generator.integers(len(fit.noise), size=(count, max(1, movable.sum())))
    slopes = xp.nan_to_num(fit.noise_slopes[subsets] * fit.unit * movable)
    noise = xp.nan_to_num(xp.where(located(data), fit.noise, 0.0))[subsets]
    gram = slopes @ slopes.mT
    ridge = 1e-10 * (gram.max(axis=(1, 2), keepdims=True) + 1e-100) * np.eye(gram.shape[1])
    steps = slopes.mT @ xp.linalg.solve(gram + ridge, noise[..., None])
    return fit.z - steps[..., 0] * fit.unit


def _candidates(structure: Structure, data: Data, fit: Fit, count: int) -> Any:
    xp, equation, quarter = namespace(fit), structure.equation, count // 4
    generator, size = np.random.default_rng(PROBE_KEY), len(fit.z)
    flips = np.where(generator.random((quarter, size)) < max(0.3, 1 / size), -1.0, 1.0)
    factors = np.exp(
        generator.normal(size=(quarter, size)) * generator.integers(2, size=(quarter, size))
    )
    far = scattered(generator, np.full(size, np.nan), count - 3 * quarter)
    far = xp.where(np.isnan(far), fit.z, np.where(equation.constrained, np.arcsinh(far), far))
    return xp.concatenate(
        [_exact_fits(structure, data, fit, quarter), fit.z * flips, fit.z * factors, far]
    )


def _is_new(state: Search, fit: Fit) -> Any:
    xp, known = namespace(state, fit), state.components
    offsets = fit.z - known.centre
    apart = xp.minimum(
        ((known.whiten @ offsets[..., None]) ** 2).sum(axis=(1, 2)),
        ((offsets @ fit.whiten.T) ** 2).sum(axis=1),
    )
    separate = ((apart > 6) | (state.log_masses == -np.inf)).all()
    peak = fit.found & ~fit.deficient & ~fit.climbing
    return separate & peak
