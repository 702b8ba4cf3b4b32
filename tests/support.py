"""Reference values, and checks whose tolerances come from Monte Carlo error."""

import json
from pathlib import Path

import arviz as az
import numpy as np
from scipy import stats

REFERENCE = Path(__file__).parent / "reference"
ORACLES = json.loads((REFERENCE / "oracles.json").read_text())
CASES = json.loads((REFERENCE / "cases.json").read_text())

# Correct code fails any one check with this probability, whatever the seed.
FALSE_ALARM = 2e-5
Z = stats.norm.isf(FALSE_ALARM / 2)


def draws(result, name, group="posterior"):
    return result[group][name].values


def assert_mean(values, expected):
    """`values`, of shape (chain, draw), average to `expected` within Monte Carlo error."""
    values = np.asarray(values, float)
    error = values.std() / np.sqrt(min(float(az.ess(values, method="mean")), values.size))
    assert abs(values.mean() - expected) <= Z * error, (values.mean(), expected, error)


def assert_quantiles(values, expected):
    """The share of `values` (chain, draw) below each quantile in {probability: quantile} fits."""
    for probability, quantile in expected.items():
        below = np.asarray(values <= quantile, float)
        size = min(float(az.ess(below, method="mean")), below.size)
        assert size > below.size / 20, (probability, size)
        assert_share(below.mean(), float(probability), size)


def assert_law(values, law, probabilities=(0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995)):
    """`values` (chain, draw) follow a frozen SciPy distribution, tails included."""
    assert_quantiles(values, {p: law.ppf(p) for p in probabilities})


def assert_share(share, expected, size):
    """A frequency among `size` independent trials fits the probability `expected`."""
    size = round(size)
    low, high = stats.binom.interval(1 - FALSE_ALARM, size, expected)
    assert low - 0.5 <= share * size <= high + 0.5, (share, expected, size)
