"""Bartlett's (1939) rules and laws that need no sampling.

As in his paper, `se1` and `se2` are the standard errors of two means, `df1` and `df2` their
degrees of freedom, and `phi` is Var(mean 1) / Var(mean 2). A law is returned as a
`distributions.Law`, with `cdf`, `sf`, `ppf` and `isf`.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from numpyro_fiducial.distributions.formulas import beta_nodes, in_numpy
from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.inputs import as_key, check_between, check_count

# A tail that equals the allowed error, as 1/20 does 0.05, must not be decided by rounding.
_TIE = 1 + 1e-12
# The coin must be unrelated to data that were simulated from the same seed.
_COIN_STREAM = 0xC011


class FutureSample(NamedTuple):
    """The laws of a future normal sample's statistics, and of both samples taken together.

    `variance` is None when the future sample has one value.
    """

    mean: Law
    variance: Law | None
    combined_mean: Law
    combined_variance: Law


class ApproximateTest(NamedTuple):
    """The unpooled statistic, its two-sided p-value on ``df1 + df2``, and bounds on the truth."""

    statistic: float
    pvalue: float
    bounds: tuple[float, float]


def future_count(
    successes: int, trials: int, future_trials: int, level: float = 0.95
) -> tuple[int, int]:
    """Limits, both included, for the number of successes in future trials (section 3).

    Given the total of both samples, the future count is hypergeometric whatever the chance of
    success. The limits keep each count whose two tails both exceed ``(1 - level) / 2``, so they
    cover with probability at least `level`.

    Examples
    --------
    >>> future_count(3, 10, 20)
    (0, 14)
    """
    from scipy.stats import hypergeom

    successes, trials = _counts(successes, trials)
    future_trials = check_count("future_trials", future_trials, least=1)
    error = _TIE * (1 - check_between("level", level, 0, 1)) / 2

    def given_total(count: int) -> Any:
        return hypergeom(trials + future_trials, successes + count, future_trials)

    counts = range(future_trials + 1)
    low = bisect_left(counts, True, key=lambda count: given_total(count).cdf(count) > error)
    end = bisect_left(counts, True, key=lambda count: given_total(count).sf(count - 1) <= error)
    return low, end - 1


def next_trial(successes: int, trials: int, error: float = 0.05) -> bool | None:
    """Predict one more trial: True for a success, False for a failure, None to abstain.

    The chance of predicting and being wrong is at most `error` (section 3). That does not
    bound the chance of being wrong given that a prediction is made.

    Examples
    --------
    >>> next_trial(0, 19), next_trial(1, 19), next_trial(19, 19)
    (False, None, True)
    """
    successes, trials = _counts(successes, trials)
    allowed = _TIE * check_between("error", error, 0, 0.5) * (trials + 1)
    if successes + 1 <= allowed:
        return False
    return True if trials - successes + 1 <= allowed else None


def future_sample(mean: float, sd: float, size: int, future_size: int) -> FutureSample:
    """Exact laws for the mean and variance of a future normal sample (section 5).

    Parameters
    ----------
    mean, sd, size
        The known sample's mean, standard deviation (with divisor ``size - 1``) and size.
    future_size
        The number of future values.

    Examples
    --------
    >>> future_sample(1.0, 2.0, 5, 4).mean.ppf([0.025, 0.975]).round(3)
    array([-2.725,  4.725])
    """
    mean, sd = check_between("mean", mean), check_between("sd", sd, 0)
    size, future_size = (
        check_count("size", size, least=2),
        check_count("future_size", future_size, least=1),
    )
    df, total = size - 1, size + future_size
    spread = sd * np.sqrt(1 / size + 1 / future_size)
    share = sd**2 / (total - 1)
    return FutureSample(
        mean=Law("t", (df,), mean, spread),
        variance=Law("f", (future_size - 1, df), 0, sd**2) if future_size > 1 else None,
        combined_mean=Law("t", (df,), mean, spread * future_size / total),
        combined_variance=Law("f", (future_size, df), df * share, future_size * share),
    )


def difference_given_ratio(
    difference: float, se1: float, se2: float, df1: float, df2: float, phi: float
) -> Law:
    """The exact law of a difference of means when the variance ratio `phi` is known (section 7).

    `phi` is the ratio of the population variances only for samples of equal size; in general
    it is that ratio times ``size2 / size1``.
    """
    se1, se2, df1, df2, phi = _positive(se1=se1, se2=se2, df1=df1, df2=df2, phi=phi)
    pooled = np.hypot(se1 * np.sqrt(df1 / phi), se2 * np.sqrt(df2))
    scale = pooled * np.sqrt((1 + phi) / (df1 + df2))
    return Law("t", (df1 + df2,), check_between("difference", difference), scale)


def random_sign(rng_key: int | jax.Array, difference: float, se1: float, se2: float) -> Law:
    """Bartlett's exact law for a difference of means, from two samples of two (section 6).

    It is Cauchy with scale ``abs(se1 + se2)`` or ``abs(se1 - se2)``, chosen by a fair coin. Use
    a fresh key for each data set and toss once: averaging or choosing between the two laws
    loses exactness.
    """
    difference = check_between("difference", difference)
    se1, se2 = _positive(se1=se1, se2=se2)
    heads = np.random.default_rng([*as_key(rng_key), _COIN_STREAM]).integers(2)
    scale = se1 + se2 if heads else abs(se1 - se2)
    return Law("t", (1,), difference, scale) if scale else Law("point", loc=difference)


def approximate_test(
    difference: float, se1: float, se2: float, df1: float, df2: float
) -> ApproximateTest:
    """Test that two means are equal by the unpooled statistic (section 7).

    The p-value takes the statistic to be Student on ``df1 + df2``, which is liberal. The true
    level lies within `bounds`, whose upper end is the Student tail on ``min(df1, df2)``. Bartlett
    proved this for ``df1 == df2`` and conjectured it otherwise.
    """
    se1, se2, df1, df2 = _positive(se1=se1, se2=se2, df1=df1, df2=df2)
    statistic = float(check_between("difference", difference) / np.hypot(se1, se2))
    low, high = 2 * special.stdtr([df1 + df2, min(df1, df2)], -abs(statistic))
    return ApproximateTest(statistic, float(low), (float(low), float(high)))


def true_size(threshold: float, df1: float, df2: float, phi: ArrayLike) -> Any:
    """The chance that the unpooled statistic exceeds `threshold` in size, at each `phi`.

    Examples
    --------
    >>> true_size(2.5, 4, 4, [0.1, 1.0]).round(4)
    array([0.0531, 0.0369])
    """
    threshold = check_between("threshold", threshold, 0)
    df1, df2 = check_between("df1", df1, 0.5), check_between("df2", df2, 0.5)
    for ratio in np.ravel(phi):
        check_between("phi", ratio, 0)
    odds, weights = beta_nodes(np.array(df1 / 2), np.array(df2 / 2), 1024)

    def size(phi: Any) -> Any:
        # The two chi-square variables are these shares of their independent total.
        first, second = phi[:, None] * special.expit(odds) / df1, special.expit(-odds) / df2
        factor = np.sqrt((df1 + df2) * (first + second) / (1 + phi[:, None]))
        return 2 * special.stdtr(df1 + df2, -threshold * factor) @ np.exp(weights)

    return in_numpy(size)(phi)


def _positive(**values: Any) -> list[float]:
    return [check_between(name, value, 0) for name, value in values.items()]


def _counts(successes: Any, trials: Any) -> tuple[int, int]:
    successes = check_count("successes", successes, least=0)
    return successes, check_count("trials", trials, least=max(successes, 1))
