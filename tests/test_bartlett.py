"""Bartlett's closed-form rules against reference values, enumeration and simulation."""

import numpy as np
import pytest
from scipy import stats

from numpyro_fiducial import bartlett
from numpyro_fiducial.distributions import BehrensFisher
from numpyro_fiducial.errors import FiducialError
from tests.support import ORACLES, assert_share


def oracle(name):
    return ORACLES[name]["inputs"], ORACLES[name]["values"]


@pytest.mark.parametrize("name", [name for name in ORACLES if name.startswith("binomial/r")])
def test_future_count_matches_reference(name):
    inputs, values = oracle(name)
    limits = bartlett.future_count(inputs["r"], inputs["n"], inputs["n2"])
    assert list(limits) == values["future_count"]


def test_future_count_covers_at_every_chance():
    low, high = np.array([bartlett.future_count(r, 10, 20) for r in range(11)]).T
    p = np.linspace(0.001, 0.999, 999)[:, None]
    inside = stats.binom.cdf(high, 20, p) - stats.binom.cdf(low - 1, 20, p)
    coverage = (stats.binom.pmf(np.arange(11), 10, p) * inside).sum(1)
    assert coverage.min() == pytest.approx(0.979, abs=1e-3)


def test_next_trial_errs_no_more_than_allowed():
    inputs, values = oracle("binomial/next_trial")
    n = inputs["n1"]
    calls = [bartlett.next_trial(r, n, inputs["eps"]) for r in range(n + 1)]
    for p, expected in zip(inputs["prob"], values["error"], strict=True):
        wrong = [{None: 0, False: p, True: 1 - p}[call] for call in calls]
        assert stats.binom.pmf(range(n + 1), n, p) @ wrong == pytest.approx(expected)
    assert bartlett.next_trial(0, 18) is None


def test_future_sample_matches_reference():
    inputs, values = oracle("normal/future_sample")
    laws = bartlett.future_sample(*(inputs[name] for name in ("mean", "sd", "n1", "n2")))
    for level, expected in values["quantiles"].items():
        for name, value in expected.items():
            law = getattr(laws, name.removeprefix("future_"))
            assert law.ppf(float(level)) == pytest.approx(value, rel=1e-8)
    assert bartlett.future_sample(0, 1, 5, 1).variance is None


@pytest.mark.parametrize("name", [name for name in ORACLES if name.startswith("behrens_fisher/se")])
def test_difference_given_ratio_matches_reference(name):
    inputs, values = oracle(name)
    law = bartlett.difference_given_ratio(3.0, **{k: v for k, v in inputs.items() if k != "points"})
    expected = stats.t.ppf(0.9, inputs["df1"] + inputs["df2"], 3.0, values["scale_given_phi"])
    assert law.ppf(0.9) == pytest.approx(expected)


def test_a_ratio_of_equal_variances_gives_the_pooled_test():
    x, y = np.array([1.2, 3.1, 2.2]), np.array([0.3, 1.1, -0.4, 0.9, 1.8])
    law = bartlett.difference_given_ratio(
        x.mean() - y.mean(), stats.sem(x), stats.sem(y), 2, 4, phi=5 / 3
    )
    assert 2 * law.cdf(0) == pytest.approx(stats.ttest_ind(x, y).pvalue)


def test_random_sign_gives_both_reference_laws():
    inputs, values = oracle("behrens_fisher/random_sign")
    laws = {bartlett.random_sign(seed, 0.0, **inputs) for seed in range(30)}
    minus, plus = sorted(laws, key=lambda law: law.scale)
    for level, expected in values["quantiles"].items():
        assert plus.ppf(float(level)) == pytest.approx(expected["plus"])
        assert minus.ppf(float(level)) == pytest.approx(expected["minus"])


def test_random_sign_is_exact():
    x, y = np.random.default_rng(0).normal(size=(2, 3000, 2))
    summaries = zip(x.mean(1) - y.mean(1), stats.sem(x, 1), stats.sem(y, 1), strict=True)
    levels = np.array([bartlett.random_sign(i, *row).cdf(0) for i, row in enumerate(summaries)])
    for level in (0.05, 0.25):
        assert_share(np.mean(np.abs(levels - 0.5) > 0.5 - level), 2 * level, len(levels))


def test_behrens_fisher_is_conservative_on_one_degree_of_freedom():
    inputs, values = oracle("behrens_fisher/coverage_df1")
    # The two standard errors are a radius times the cosine and sine of a uniform angle.
    nodes, weights = np.polynomial.legendre.leggauss(100)
    angle = np.pi / 4 * (nodes + 1)
    for phi, expected in zip(inputs["phi"], values["coverage"], strict=True):
        limit = BehrensFisher(phi**0.5 * np.cos(angle), np.sin(angle), 1, 1).icdf(0.975)
        inside = 1 - 2 * stats.t.sf(limit * np.sqrt(2 / (1 + phi)), 2)
        assert inside @ weights / 2 == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", ["unpooled_t/df4_4", "unpooled_t/df2_10"])
def test_approximate_test_bounds_its_true_size(name):
    inputs, values = oracle(name)
    df = inputs["df1"], inputs["df2"]
    size = bartlett.true_size(inputs["t"], *df, inputs["phi"])
    test = bartlett.approximate_test(-5 * inputs["t"], 3.0, 4.0, *df)
    np.testing.assert_allclose(size, values["size"], rtol=1e-8)
    np.testing.assert_allclose(test.bounds, values["bounds"], rtol=1e-8)
    assert test.statistic == pytest.approx(-inputs["t"])
    assert test.pvalue - 1e-12 <= size.min() and size.max() <= test.bounds[1]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: bartlett.future_count(11, 10, 5), "trials"),
        (lambda: bartlett.future_count(1.5, 10, 5), "successes"),
        (lambda: bartlett.future_count(1, 10, 5, level=95), "level"),
        (lambda: bartlett.next_trial(1, 10, error=0.6), "error"),
        (lambda: bartlett.future_sample(0, 1, 1, 3), "size"),
        (lambda: bartlett.approximate_test(np.nan, 1, 1, 2, 2), "difference"),
        (lambda: bartlett.true_size(2, 3, 3, [1, -1]), "phi"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises(FiducialError, match=f"`{name}`"):
        call()
