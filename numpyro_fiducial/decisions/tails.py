"""Which moments a variable has, and their values where its law is known."""

from collections.abc import Callable

import numpy as np

from numpyro_fiducial.distributions.laws import Law

_LEAST_TAIL = 25


def thinned(values: np.ndarray, size: int = 50_000) -> np.ndarray:
    """At most `size` evenly spaced draws; the default is plenty to judge a tail by."""
    return np.ascontiguousarray(values.ravel()[:: -(-values.size // size)])


def pareto_k(values: np.ndarray) -> tuple[float, int]:
    """The Pareto shape k of the draws' tails, and how many draws it rests on.

    Moments below 1/k exist. Hill's estimator is precise for heavy tails but too high for light
    ones, where the moment estimator of Dekkers, Einmahl and de Haan is lower; this is their mean.
    """
    if not np.isfinite(values).all():
        return np.inf, values.size
    flat = thinned(values)
    sample = np.sort(thinned(flat, 4000).real)
    low, center, high = sample[(np.array([0.02, 0.5, 0.98]) * (sample.size - 1)).astype(int)]
    # A lone tail, as of a scale, follows its power law from the other end, not from the median.
    if 0 < 2.5 * min(high - center, center - low) < max(high - center, center - low):
        center = low if high - center > center - low else high
    distance = np.abs(flat - center)
    # Only draws off the center count, since a loss is often flat over most of them.
    size = int(min(3 * np.sqrt(flat.size), np.count_nonzero(distance) / 5))
    if size < _LEAST_TAIL:
        return 0.0, size
    distance.partition(flat.size - size - 1)
    tail = np.sort(distance[-size - 1 :])
    # In a power tail these are exponential with mean k. One far above the rest is a gap between
    # modes, or a jump in a loss, and says nothing about the tail.
    ranks = np.arange(size, 0, -1)
    spacings = ranks * np.diff(np.log(tail))
    typical = np.sort(spacings)[:-3].mean()
    if typical == 0 or tail[-size // 5] == tail[-1]:  # atoms bound the draws
        return 0.0, size
    excess = np.cumsum(np.where(spacings > 20 * typical, typical, spacings) / ranks)
    hill, square = excess.mean(), np.mean(excess**2)
    return float(hill + min(0.0, 1 - 0.5 / (1 - hill**2 / square)) / 2), size


def mean_is_estimable(values: np.ndarray) -> bool:
    """Whether the average of these draws can be trusted to settle, by their Pareto k."""
    return pareto_k(values)[0] < 0.7


def has_moment(values: np.ndarray, power: float, declared: float = np.nan) -> bool:
    """Whether E|X|^power is finite: by the `declared` bound on the power, or else by Pareto k."""
    if not np.isnan(declared):
        return bool(power < declared and np.isfinite(values).all())
    k, size = pareto_k(values)
    # A tail right at the limit, as in Student's t, is the usual way for a moment to diverge.
    return k * power < 1 - 2 / np.sqrt(max(size, 180))


def expectation(law: Law, function: Callable[[np.ndarray], np.ndarray]) -> float:
    """The mean of `function` under `law`, or NaN if the quadrature does not settle.

    A fixed tanh-sinh rule over the probabilities needs one call for each tail's quantiles.
    """
    steps = np.arange(0, 33) / 8
    tail = 1 / (1 + np.exp(np.pi * np.sinh(steps)))
    weights = np.pi * np.cosh(steps) * tail * (1 - tail) / 8 * np.where(steps == 0, 0.5, 1)
    with np.errstate(all="ignore"):
        terms = weights * np.array([function(law.ppf(tail)), function(law.isf(tail))])
        error = abs(terms.sum() - 2 * terms[:, ::2].sum()) + np.abs(terms[:, -1]).sum()
        return float(terms.sum()) if error <= 1e-5 * np.abs(terms).sum() < np.inf else np.nan
