"""Estimates from draws of shape (chain, draw), with their Monte Carlo errors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy import special

from numpyro_fiducial.errors import FiducialError

# With fewer draws beyond a limit, its true tail probability may be off severalfold.
_LEAST_TAIL_DRAWS = 5
_FEWEST_BLOCKS, _MAX_BLOCKS = 16, 500
_PIECE = 2**15


def mean_and_mcse(
    draws: np.ndarray, function: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> tuple[Any, float]:
    """The mean of an elementwise function, and its error given the correlation along chains."""
    chains, length = draws.shape
    # Means of blocks keep the transform short. Pieces keep the function's arrays in the cache.
    block = -(-length // _MAX_BLOCKS)
    piece = block * max(1, _PIECE // (block * chains))
    parts = []
    for start in range(0, length, piece):
        values = function(draws[:, start : start + piece])
        parts.append(np.add.reduceat(values, np.arange(0, values.shape[1], block), axis=1))
    sums = np.concatenate(parts, axis=1)
    mean = sums.sum() / draws.size
    if not np.isfinite(mean):
        return mean, np.nan
    deviations = sums[:, : length // block] / block - mean
    errors = [_standard_error(part) for part in (deviations.real, deviations.imag)]
    return mean, math.hypot(*errors)


def mcse_of_mean(values: np.ndarray) -> float:
    """The Monte Carlo error of the mean."""
    return mean_and_mcse(values)[1]


def _standard_error(values: np.ndarray) -> float:
    scale = np.ptp(values)
    return float(scale and scale * (values / scale).std() / np.sqrt(_ess(values / scale)))


def _ess(values: np.ndarray) -> float:
    if values.shape[1] < 4:
        return values.size
    with np.errstate(all="ignore"):
        size = float(effective_sample_size(values))
    return size if 0 < size < 2 * values.size else values.size


class Sorted:
    """Quantiles of one scalar's draws, which may be infinite or have atoms.

    `block_length` is that of the independent blocks in which Sobol' points were drawn, if any.
    """

    def __init__(self, draws: np.ndarray, label: str, block_length: int = 0) -> None:
        self.draws, self.label, self.block_length = draws, label, block_length
        self.discrete = draws.dtype.kind != "f"
        self.order = np.sort(draws, axis=None).astype(float, copy=False)

    def quantile(self, p: float) -> float:
        """As `numpy.quantile`; for whole numbers, the nearest draw on the outer side."""
        position = min(max(p, 0.0), 1.0) * (self.order.size - 1)
        below, above = self.order[[math.floor(position), math.ceil(position)]].tolist()
        if self.discrete or not math.isfinite(above - below):
            return float(below if p <= 0.5 else above)
        return float(below + (above - below) * (position % 1))

    def estimate(self, p: float) -> tuple[float, float]:
        """The quantile and its Monte Carlo error. One too far out for the draws is refused."""
        size, tail = self.order.size, min(p, 1 - p)
        if size * tail * (1 + 1e-6) < _LEAST_TAIL_DRAWS:
            needed = float(f"{_LEAST_TAIL_DRAWS / max(tail, 1e-17):.6g}")
            raise FiducialError(
                f"{size:,} draws of `{self.label}` cannot resolve a tail probability of "
                f"{tail:.3g}: that needs at least {math.ceil(needed):,} draws. Raise "
                "`num_samples`, or ask for a less extreme level."
            )
        value = self.quantile(p)
        beyond = self.draws <= value if p <= 0.5 else self.draws >= value
        inflation = self._inflation(beyond)
        # The density is read over no less than the error of independent draws.
        reach = math.sqrt(max(inflation, 1.0) * p * (1 - p) / size)
        low, high = self.quantile(p - reach), self.quantile(p + reach)
        return value, 0.0 if low == high else (high - low) / 2 * math.sqrt(min(inflation, 1.0))

    def _inflation(self, flags: np.ndarray) -> float:
        """The variance of the share that is flagged, over that of independent draws."""
        share, length = np.count_nonzero(flags) / flags.size, self.block_length
        if share == 1:
            return 1.0
        if length and flags.shape[1] % length == 0 and flags.size >= _FEWEST_BLOCKS * length:
            # A block's count is whole, and so uncertain by a rounding even if all agree.
            counts = flags.reshape(-1, length).sum(axis=1)
            return float(max(counts.var(ddof=1), 0.25) / (length * share * (1 - share)))
        return float(max(mcse_of_mean(flags) ** 2 * flags.size / (share * (1 - share)), 1.0))


def diagnostics(draws: np.ndarray) -> tuple[float, float, float]:
    """Bulk ESS, tail ESS and R-hat, on the normal scores of the ranks in split chains."""
    half = draws.shape[1] // 2
    if half < 4 or draws.min() == draws.max():
        return np.nan, np.nan, np.nan
    draws = np.concatenate([draws[:, :half], draws[:, -half:]], axis=1) * 1.0
    scores, order = _normal_scores(draws)
    last = draws.size - 1
    tails = [draws <= order[int(0.05 * last)], draws <= order[int(0.95 * last)]]
    with np.errstate(all="ignore"):
        middle = (order[last // 2] + order[(last + 1) // 2]) / 2
        folded, _ = _normal_scores(np.nan_to_num(np.abs(draws - middle)))
        r_hat = np.fmax(split_gelman_rubin(scores), split_gelman_rubin(folded))
    tail = min(_ess(flags.reshape(-1, half) * 1.0) for flags in tails)
    return _ess(scores.reshape(-1, half)), tail, float(r_hat)


def _normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Several times faster than `scipy.stats.rankdata`, whose sort is a stable one."""
    order = np.argsort(draws, axis=None)
    ordered = draws.ravel()[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    counts = np.diff(starts, append=draws.size)
    ranks = starts + (counts + 1) / 2
    scores = np.empty(draws.size)
    scores[order] = np.repeat(special.ndtri((ranks - 3 / 8) / (draws.size + 1 / 4)), counts)
    return scores.reshape(draws.shape), ordered
