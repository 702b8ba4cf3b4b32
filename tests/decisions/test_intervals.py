import math

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, special, stats

from numpyro_fiducial import results
from numpyro_fiducial.decisions import compare, interval, pvalue, summary
from numpyro_fiducial.decisions.display import digits
from numpyro_fiducial.errors import FiducialError
from tests.decisions import closed
from tests.decisions.closed import Y
from tests.support import ORACLES, Z, assert_share


def test_a_known_law_gives_limits_free_of_monte_carlo_error(tmp_path):
    closed.normal(laws=True).to_netcdf(tmp_path / "fit.nc")
    fit = az.from_netcdf(tmp_path / "fit.nc")
    found = interval(fit, "mu")
    assert tuple(found) == pytest.approx((11.663381, 12.936619), rel=1e-7)
    assert (found.mcse, found.guarantee) == (0, "exact")
    assert pvalue(fit, "mu", 10) == pytest.approx(0.000243453, rel=1e-5)
    for alternative in ("less", "greater"):
        expected = stats.ttest_1samp(Y, 12, alternative=alternative).pvalue
        assert pvalue(fit, "mu", 12, alternative) == pytest.approx(expected)
    assert summary(fit).loc["mu", "sd"] == pytest.approx(closed.student().std())


def test_limits_from_draws():
    fit, law = closed.normal(), closed.student()
    low, high = interval(fit, "mu", 0.9)
    assert_share(law.cdf(low), 0.05, 4000)
    assert_share(law.sf(high), 0.05, 4000)
    assert tuple(interval(fit, "mu", side="lower")) == (pytest.approx(low), np.inf)
    assert tuple(interval(fit, "mu", side="upper")) == (-np.inf, pytest.approx(high))
    assert pvalue(fit, "mu", low) == pytest.approx(0.1, abs=2 / 4000)
    assert pvalue(fit, "mu", -1e6) == 2 / 4001


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_mcse_is_the_spread_over_repeats(correlation):
    noise = np.random.default_rng(0).normal(size=(200, 4, 1100))
    chains = signal.lfilter([1], [1, -correlation], noise)[..., 100:]
    found = interval(closed.result(x=np.moveaxis(chains, 0, -1)), "x")
    ratio = np.sqrt(np.mean(found.mcse_low**2)) / found.low.std()
    assert abs(ratio - 1) < Z / np.sqrt(2 * 200)


def test_far_tails_are_refused_unless_the_law_is_known():
    with pytest.raises(FiducialError, match="at least 100,000 draws"):
        interval(closed.normal(), "mu", 0.9999)
    found = interval(closed.normal(laws=True), "mu", 1 - 1e-8)
    assert found.high == pytest.approx(closed.student().isf(5e-9))


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v["mu"] + np.log(v["sigma"]),
        lambda v: v["mu"] + jnp.log(v["sigma"]),
        lambda v: v["mu"] + math.log(v["sigma"]) if v["sigma"] > 0 else 0,
        lambda v: np.array([v["mu"], special.xlogy(1, v["sigma"])]).sum(),
    ],
)
def test_functions_in_any_dialect_agree_in_float64(function):
    fit = closed.normal()
    values = results.read(fit, "posterior")
    found = interval(fit, function)
    expected = np.quantile(values["mu"] + np.log(values["sigma"]), [0.025, 0.975])
    assert tuple(found) == pytest.approx(expected, rel=1e-13)
    assert found.guarantee == "unchecked"


def test_a_function_never_mixes_draws():
    x = np.random.default_rng(0).normal(size=(4, 1000, 3))
    expected = np.quantile(x - x.mean(axis=-1, keepdims=True), 0.025, axis=(0, 1))
    for function in (lambda v: v["x"] - np.mean(v["x"]), lambda v: v["x"] - v["x"].mean()):
        np.testing.assert_allclose(interval(closed.result(x=x), function).low, expected)


def test_set_valued_limits_use_the_outer_ends():
    exact = closed.binomial([3, 0], 10, laws=True)
    found = interval(exact, "p")
    assert [found.low[0], found.high[0]] == pytest.approx(
        ORACLES["binomial/r3_n10"]["values"]["bounds"]
    )
    assert [found.low[1], found.high[1]] == pytest.approx([0, 1 - 0.025**0.1])
    assert interval(exact, lambda v: v["p"][0]).low == found.low[0]
    assert interval(exact, "p[1]").high == found.high[1]
    with pytest.raises(FiducialError, match="no single element of `p`"):
        interval(exact, "p[9]")
    assert pvalue(exact, "p", 0.6, "less") == pytest.approx(stats.binom.cdf([3, 0], 10, 0.6))
    assert pvalue(exact, "p", 0.0, "greater")[1] == 1
    drawn = interval(closed.binomial([3, 0], 10), "p")
    assert_share(stats.beta(4, 7).sf(drawn.high[0]), 0.025, 4000)
    assert np.isfinite(summary(exact)[["median", "sd"]].to_numpy()).all()


@pytest.mark.parametrize("size", [2, 12])
def test_functions_of_sets_are_evaluated_at_the_corners(size):
    fit = closed.binomial([3] * size, 10)
    ends = results.read(fit, "bounds")["p"]
    signs = np.resize([1, -1], size)
    lowest = ends[:, :, ::2, 0].sum(axis=-1) - ends[:, :, 1::2, 1].sum(axis=-1)
    found = interval(fit, lambda v: np.sum(signs * v["p"]))
    assert found.low == pytest.approx(np.quantile(lowest, 0.025))


def test_a_ratio_of_two_zero_counts_is_unbounded():
    found = interval(closed.binomial([0, 0], 10), lambda v: v["p"][0] / v["p"][1])
    assert (found.low, found.high, found.mcse) == (0, np.inf, 0)


def test_only_estimable_functions_get_limits():
    fit = closed.rank_deficient()
    for var in ("beta", lambda v: v["beta"][0], lambda v: v["beta"][0] - v["beta"][1]):
        with pytest.raises(FiducialError, match="columns 0 and 1"):
            interval(fit, var)
    assert interval(fit, lambda v: v["beta"][2]).guarantee == "exact"
    total = interval(fit, lambda v: v["beta"][0] + v["beta"][1])
    assert_share(stats.norm(0, 2**0.5).cdf(total.low), 0.025, 4000)
    assert list(summary(fit)["low"].isna()) == [True, True, False]


def test_a_boundary_stays_in_unless_the_data_exclude_it():
    fit = results.extend(
        closed.normal(),
        {"edges": {"sigma": [0, np.nan]}, "edge_pvalues": {"sigma": [0.04, np.nan]}},
    )
    assert interval(fit, "sigma", 0.95).low == 0
    assert interval(fit, "sigma", 0.9).low > 0
    assert pvalue(fit, "sigma", 0) == 0.08
    assert interval(fit, lambda v: v["sigma"] ** 2).low == 0
    assert interval(fit, lambda v: v["mu"] / v["sigma"]).high == np.inf
    assert interval(fit, lambda v: v["mu"] + v["sigma"]).mcse_low > 0


def test_data_sets_are_kept_apart_and_a_failed_one_spares_the_rest():
    beta = np.random.default_rng(0).normal(size=(4, 1000, 3, 2))
    beta[:, :, 1] = np.nan
    fit = results.build({"posterior": {"beta": beta}}, dims={"beta": ["dataset"]})
    found = interval(fit, lambda v: v["beta"][1])
    np.testing.assert_allclose(found.low, np.quantile(beta[..., 1], 0.025, axis=(0, 1)))


def test_summary_agrees_with_arviz():
    noise = np.random.default_rng(0).normal(size=(4, 1000))
    x = signal.lfilter([1], [1, -0.5], noise) + np.array([[0], [0], [0], [0.1]])
    row = summary(closed.result(x=x)).loc["x"]
    assert row["ess_bulk"] == pytest.approx(float(az.ess(x)), rel=0.02)
    assert row["ess_tail"] == pytest.approx(
        float(az.ess(x, method="tail", prob=(0.05, 0.95))), rel=0.02
    )
    assert row["r_hat"] == pytest.approx(float(az.rhat(x)))
    assert (row["median"], row["sd"]) == pytest.approx((np.median(x), x.std(ddof=1)))
    assert row["guarantee"] == "unchecked"
    assert summary(closed.normal(Y[:2], laws=True)).loc["mu", "sd"] == np.inf


def test_repeated_labels_keep_their_rows():
    x = np.random.default_rng(0).normal(size=(4, 1000, 2))
    fit = results.build({"posterior": {"x": x}}, dims={"x": ["k"]}, coords={"k": ["a", "a"]})
    np.testing.assert_allclose(summary(fit)["median"], np.median(x, axis=(0, 1)))


def test_compare_measures_differences_in_monte_carlo_errors():
    fits = {"a": closed.normal(laws=True), "b": closed.normal(seed=1), "c": closed.normal(Y + 0.2)}
    table = compare(fits)
    assert table.loc[("mu", 0.5), "a"] == pytest.approx(Y.mean())
    assert table["z_b"].abs().max() < Z
    assert table.loc[("mu", 0.5), "z_c"] > 3 * Z


def test_printing_keeps_significant_digits_and_escapes_names():
    tiny = closed.normal(Y * 1e-9, laws=True)
    for shown in (interval(tiny, "mu"), summary(tiny)):
        assert "1.16634e-08" in repr(shown)
        assert "exact" in repr(shown)
        assert "6 observed, 0 censored" in repr(shown)
    assert "1000000011.663" in repr(interval(closed.normal(Y + 1e9, laws=True), "mu"))
    assert [digits(12.3456, 0.03), digits(12345.6, 40), digits(1.2345e-8, 2e-10)] == [
        "12.35",
        "12350",
        "1.23e-08",
    ]
    fit = closed.result(**{"<b>": results.read(tiny, "posterior")["mu"]})
    for shown in (interval(fit, "<b>"), summary(fit), compare({"<b>": fit, "other": fit})):
        assert "<b>" not in shown._repr_html_()
    table = summary(tiny)
    table["low"] = 7.5
    assert "7.5" in repr(table)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: interval(fit, "tau"), "no variable `tau`"),
        (lambda fit: interval(fit, lambda v: v["tau"]), "no variable `tau`"),
        (lambda fit: interval(fit, "mu", 95), "`level`"),
        (lambda fit: interval(fit, "mu", side="left"), "`side`"),
        (lambda fit: interval(fit, "mu", group="prior"), "no draws"),
        (lambda fit: interval(fit, lambda v: np.log(v["mu"] - 12)), "is NaN in"),
        (lambda fit: interval(fit, lambda v: 1j * v["mu"]), "complex"),
        (lambda fit: pvalue(fit, "mu", np.nan), "`null`"),
        (lambda fit: pvalue(fit, "mu", 0, "larger"), "`alternative`"),
        (lambda fit: compare({"one": fit}), "two or more"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(FiducialError, match=message):
        call(closed.normal())
