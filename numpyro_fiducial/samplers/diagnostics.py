"""Check chains for mixing, with one implementation for NumPy arrays and JAX traces."""

import math
from typing import Any

TAIL = 0.05
BATCH_LENGTH = 50
# Autocorrelation times: the longest accepted, and the longest that should never be refused.
LONGEST_TIME = 10.0
GOOD_TIME = 4.0
FALSE_ALARM_SCORE = 5.0
FEWEST_DRAWS = 40


def chains_pass(z: Any) -> Any:
    """Whether draws of shape (chain, draw, p) mix, in the bulk and in both tails.

    Each coordinate gives three bounded series: itself, clipped at its tail quantiles, and the
    indicators of the two tails. Their means over batches estimate the autocorrelation time, and
    so the ESS; their means over half chains give split R-hat, on the same scale.
    """
    xp = z.__array_namespace__()
    chains, draws, size = z.shape
    finite = xp.all(xp.isfinite(z))
    if chains * draws < FEWEST_DRAWS or draws < 2:
        return finite

    batches = max(1, draws // 2 // BATCH_LENGTH)
    length = draws // 2 // batches
    values = xp.where(xp.isfinite(z), z, 0.0)[:, : 2 * batches * length]
    values = xp.reshape(xp.permute_dims(values, (2, 0, 1)), (size * chains, -1)).ravel()
    values = xp.reshape(values, (size, -1))
    # Rough quantiles will do, and XLA sorts slowly.
    ordered = xp.sort(values[:, :: max(1, values.shape[1] // 256)], axis=1, stable=False)
    cut = int(TAIL * ordered.shape[1])
    low, high = ordered[:, cut, None], ordered[:, -1 - cut, None]
    moves = xp.all(high > low)
    bulk = (xp.minimum(xp.maximum(values, low), high) - low) / xp.where(high > low, high - low, 1.0)

    def batch_means(series: Any) -> Any:
        return xp.reshape(series, (size, -1, length)) @ xp.full(length, 1 / length)

    tails = [batch_means(xp.astype(beyond, z.dtype)) for beyond in (values < low, values > high)]
    means = xp.stack([batch_means(bulk), *tails])
    squares = xp.stack([batch_means(bulk * bulk), *tails])
    variance = xp.mean(squares, axis=-1) - xp.mean(means, axis=-1) ** 2
    halves = xp.mean(xp.reshape(means, (3, size, 2 * chains, batches)), axis=-1)

    def agree(parts: Any, draws_each: int) -> Any:
        limit = _time_limit(parts.shape[-1] - 1)
        return xp.all(draws_each * xp.var(parts, axis=-1, correction=1) <= limit * variance)

    return finite & moves & agree(means, length) & agree(halves, batches * length)


def _time_limit(df: int) -> float:
    """The limit on an estimated time, raised where few parts make the estimate noisy."""
    spread = 2 / (9 * df)  # Wilson and Hilferty's quantile of a chi-square over its df
    return max(LONGEST_TIME, GOOD_TIME * (1 - spread + FALSE_ALARM_SCORE * math.sqrt(spread)) ** 3)
