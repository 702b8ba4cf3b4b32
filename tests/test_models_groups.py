"""The common mean, and one-way random effects."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import numpyro_fiducial as nf
from tests.support import CASES, assert_law, assert_quantiles, assert_share, draws

COMMON, RANDOM = nf.models.common_mean(), nf.models.random_effects()
BATCH = np.repeat(list("abcdef"), 5)
YIELDS = np.array(CASES["dyestuff"]["data"]["groups"], float)


@pytest.mark.parametrize("name", ["dyestuff", "dyestuff2"])
def test_balanced_pivots(name):
    known = CASES[name]["computed"]
    result = RANDOM.sample(0, BATCH, np.ravel(CASES[name]["data"]["groups"]), num_samples=5000)
    assert tuple(nf.interval(result, "mu")) == pytest.approx(known["mean_ci95"], rel=1e-6)
    assert np.square([*nf.interval(result, "sigma")]) == pytest.approx(known["within_var_ci95"])
    between = draws(result, "sigma_between") ** 2
    for values, ends in [
        (draws(result, "mu"), known["mean_ci95"]),
        (draws(result, "sigma") ** 2, known["within_var_ci95"]),
        (draws(result, "icc"), known["icc_ci95_untruncated"]),
        (between, known["between_var_pivot_ci95_truncated"]),
    ]:
        assert_quantiles(values, {p: x for p, x in zip((0.025, 0.975), ends, strict=True) if x > 0})
    assert_share((between == 0).mean(), known["pivot_mass_at_zero"], between.size)


def test_unbalanced_icc_is_walds_interval():
    keep = np.r_[0:5, 5:7, 10, 15:20, 20:23, 25:29]
    frame = pd.DataFrame({"batch": BATCH[keep], "y": YIELDS.ravel()[keep]})
    by = frame.groupby("batch").y
    within = ((frame.y - by.transform("mean")) ** 2).sum() / 14

    def statistic(icc):
        weights = 1 / (icc / (1 - icc) + 1 / by.size())
        return weights @ (by.mean() - np.average(by.mean(), weights=weights)) ** 2 / 5 / within

    def quantile(p):
        return optimize.brentq(lambda icc: stats.f(5, 14).sf(statistic(icc)) - p, 0, 0.9999)

    result = RANDOM.sample(0, frame.batch, frame.y)
    assert_quantiles(draws(result, "icc"), {p: quantile(p) for p in (0.25, 0.5, 0.975)})
    assert nf.interval(result, "mu").guarantee == "approximate"


def test_means_that_agree_too_well():
    y = [49, 51, 50.3, 48.5, 50.4, 51.5, 50.9, 49.2, 49.8, 51.2, 48.9, 50.1]
    result = RANDOM.sample(0, np.repeat(range(4), 3), y)
    assert np.median(draws(result, "mu")) == pytest.approx(50.0667, abs=0.01)
    low, high = nf.interval(result, "sigma_between")
    assert low == 0
    assert high > 0.1
    assert_share((draws(result, "sigma_between") == 0).mean(), 7 / 8, 4000)


@pytest.mark.parametrize("model", [COMMON, RANDOM])
def test_labels_order_and_units_do_not_matter(model):
    expected = draws(model.sample(0, BATCH, YIELDS.ravel()), "mu")
    order = np.random.default_rng(0).permutation(30)
    codes = np.repeat(np.arange(6), 5)[order]
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(codes, "D")
    for labels in (10 * codes - 7, pd.Categorical(BATCH[order]), days, [(c, "x") for c in codes]):
        result = model.sample(0, labels, 1e-9 * (YIELDS.ravel()[order] + 1e7))
        assert 1e9 * draws(result, "mu") - 1e7 == pytest.approx(expected, abs=1e-4)


def test_a_fitted_batch_keeps_its_effect():
    result = RANDOM.sample(0, BATCH, YIELDS.ravel())
    future = draws(RANDOM.predict(1, result, ["new", "e"]), "y", "posterior_predictive")
    mu, between, sigma = (draws(result, name) for name in ("mu", "sigma_between", "sigma"))
    assert_law((future[..., 0] - mu) / np.hypot(between, sigma), stats.norm())
    share = between**2 / (between**2 + sigma**2 / 5)
    centre = mu + share * (YIELDS[4].mean() - mu)
    assert_law((future[..., 1] - centre) / (sigma * np.sqrt(1 + share / 5)), stats.norm())
    assert RANDOM.log_likelihood(result)["log_likelihood"]["y"].shape == (4, 1000, 30)


def test_reports_equal_raw_data():
    raw = COMMON.sample(0, BATCH, YIELDS.ravel())
    mean = pd.Series(YIELDS.mean(axis=1), list("abcdef"))
    reported = COMMON.sample(0, mean=mean, se=stats.sem(YIELDS, axis=1), df=4)
    for name in ("mu", "sigma"):
        assert draws(reported, name) == pytest.approx(draws(raw, name))
    assert list(reported["posterior"]["label"].values) == list("abcdef")
    squares = 4 * YIELDS[0].var(ddof=1)
    assert_law(squares / draws(raw, "sigma")[..., 0] ** 2, stats.chi2(4))


def test_one_laboratory_gives_students_t():
    result = COMMON.sample(0, mean=[3.0], se=[0.5], df=[1])
    assert_law(draws(result, "mu"), stats.t(1, 3.0, 0.5))


def test_known_errors_give_the_weighted_mean_and_the_q_profile():
    mean, se = np.array([9.0, 10.4, 12.5, 10.0, 11.1, 8.7]), np.array([1, 0.3, 0.8, 0.2, 0.5, 2])
    result = COMMON.sample(0, mean=mean, se=se, df=1e7)
    law = stats.norm(np.average(mean, weights=se**-2), (se**-2).sum() ** -0.5)
    assert_law(draws(result, "mu"), law)

    def tail(between):
        weights = 1 / (se**2 + between**2)
        return stats.chi2(5).sf(weights @ (mean - np.average(mean, weights=weights)) ** 2)

    result = RANDOM.sample(0, mean=mean, se=se, df=1e7)
    assert_quantiles(draws(result, "sigma_between"), {tail(x): x for x in (0.4, 1.0, 3.0)})


@pytest.mark.parametrize("model", [COMMON, RANDOM])
def test_ten_laboratories_with_two_degrees_of_freedom(model):
    generator, count = np.random.default_rng(0), 500
    between = 0.1 * (model is RANDOM)
    observed = {
        "mean": generator.normal(size=(count, 10)) * np.hypot(1, between),
        "se": np.sqrt(generator.chisquare(2, (count, 10)) / 2),
    }
    first = {name: values[0] for name, values in observed.items()}
    fit = model.sampler(**first, df=2, num_samples=400)
    with jax.enable_x64(True):
        found, info = jax.device_get(
            jax.vmap(fit)(jax.random.split(jax.random.key(0), count), observed)
        )
    assert info.ok.all()
    low, high = np.quantile(found["mu"], [0.025, 0.975], axis=1)
    assert_share(((low < 0) & (high > 0)).mean(), 0.95, count)
    if model is RANDOM:
        covered = np.quantile(found["sigma_between"], 0.05, axis=1) <= between
        assert_share(min(covered.mean(), 0.95), 0.95, count)


@pytest.mark.parametrize("model", [COMMON, RANDOM])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group": ["a", None, "b", "b"], "y": [1, 2, 3, 5]}, "missing at position 1"),
        ({"group": list("aabb"), "y": [1, 2, 3]}, "one label for each"),
        ({"group": list("aabb"), "y": [1, 1, 3, 3]}, "equal|different values"),
        ({"group": list("abc"), "y": [1, 2, 3]}, "one value|different values"),
        ({"mean": [1, 2], "se": [1, 1]}, "all of"),
        ({"mean": [1, 2], "se": [1, 0], "df": 3}, "position 1"),
        ({"mean": [1, 2], "se": [1, 1, 1], "df": 3}, "shapes"),
        ({"group": ["a", "a"], "mean": [1, 2], "se": [1, 1], "df": 3}, "distinct"),
    ],
)
def test_refusals(model, arguments, message):
    with pytest.raises(nf.FiducialError, match=message):
        model.sample(0, **arguments)


def test_random_effects_need_two_different_means():
    with pytest.raises(nf.FiducialError, match="same mean"):
        RANDOM.sample(0, list("aaa"), [1, 2, 4])
