"""The Weibull, lognormal and gamma models."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial.distributions.laws import Law
from tests.support import CASES, assert_law, assert_quantiles, assert_share, draws
from tests.support_quadrature import assert_fiducial, assert_weighted, integrate

WEIBULL, LOGNORMAL, GAMMA = nf.models.weibull(), nf.models.lognormal(), nf.models.gamma()


def assert_interval(values, ends, level=0.95):
    assert_quantiles(values, {(1 - level) / 2: ends[0], (1 + level) / 2: ends[1]})


@pytest.mark.parametrize("name", ["ball-bearings", "generator-fans"])
def test_lawless_limits(name):
    data, known = CASES[name]["data"], CASES[name]["computed"]
    running = {"right_censored": 1 - np.array(data["failed"])} if "failed" in data else {}
    result = WEIBULL.sample(0, data["time"], **running, num_samples=2500)
    result = WEIBULL.derive(result, **{f"q{q}": nf.quantile(q) for q in (0.01, 0.1, 0.5)})
    for variable in ("shape", "scale"):
        assert_interval(draws(result, variable), known[f"{variable}_ci95"])
        assert_interval(draws(result, variable), known[f"{variable}_ci90"], 0.9)
    for life in ("q0.01", "q0.1", "q0.5"):
        assert_quantiles(draws(result, life), {0.05: known[f"{life}_lower95"]})
    future = draws(WEIBULL.predict(1, result, size=1), "y", "posterior_predictive")
    assert_quantiles(future[..., 0], {0.05: known["next_unit_lower95"]})
    assert nf.interval(result, "q0.1").guarantee == ("approximate" if running else "exact")
    assert nf.interval(result, "expectation").guarantee == "approximate"


def test_four_failures_among_200():
    times, running = [3, 7, 12, 20] + [20] * 196, np.arange(200) > 3
    result = WEIBULL.sample(0, times, right_censored=running, type_ii=True)
    result = WEIBULL.derive(result, b10=nf.quantile(0.1))
    assert_interval(draws(result, "shape"), (0.180639, 2.097090))
    assert_quantiles(draws(result, "b10"), {0.05: 44.4233})
    assert nf.interval(result, "b10").guarantee == "exact"
    assert "4 observed, 196 censored" in str(nf.interval(result, "b10"))


def test_a_scale_has_no_mean():
    result = WEIBULL.sample(0, CASES["ball-bearings"]["data"]["time"], num_samples=2500)
    with pytest.raises(nf.FiducialError, match="scale"):
        nf.decide(result, "scale", loss="squared")


@pytest.mark.parametrize("model", [WEIBULL, LOGNORMAL, GAMMA])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [410, 520, 655, 700], "right_censored": [1, 1, 1, 0]}, "unbounded"),
        ({"y": [4, 0, 5]}, "position 1"),
        ({"y": [4, 4, 4]}, "constant"),
        ({"y": [4, 5, 6], "right_censored": [0, 1]}, "flag for each"),
        ({"y": [4, 5, 6], "censored": [0, 1, 0]}, "no argument `censored`"),
        ({"y": [4, 5, 6], "X": np.ones((4, 1))}, "equal length"),
        ({"y": [[4, 5], [6, 7]]}, "flat"),
        ({"size": 3}, "`y` has 0"),
    ],
)
def test_refusals(model, arguments, message):
    with pytest.raises(nf.FiducialError, match=message):
        model.sample(0, **arguments)


def test_lognormal_mean():
    case = CASES["epa-chromium-land"]
    result, logs = LOGNORMAL.sample(0, case["data"]["x"]), np.log(case["data"]["x"])
    known = case["computed"]["generalized_pivot_upper95"]
    assert_quantiles(draws(result, "expectation"), {0.95: known})
    law = stats.t(len(logs) - 1, logs.mean(), stats.sem(logs))
    assert_law(draws(result, "mu"), law)
    assert tuple(nf.interval(result, "mu")) == pytest.approx(law.interval(0.95))


def test_lognormal_below_a_detection_limit():
    x = np.array(CASES["epa-chromium-land"]["data"]["x"])
    y, below = np.maximum(x, 25), x < 25
    result = LOGNORMAL.sample(0, y, left_censored=below)

    def law(mu, sigma):
        return stats.lognorm(sigma, scale=np.exp(mu))

    assert_fiducial(result, law, y, ["mu"], ["sigma"], left=below)


def test_gamma_alkalinity():
    case = CASES["alkalinity-gamma"]
    result, known = GAMMA.sample(0, case["data"]["x"]), case["computed"]
    limits = nf.interval(result, "shape")
    assert tuple(limits) == pytest.approx(known["shape_ci95_exact"], rel=1e-6)
    assert (limits.mcse, limits.guarantee) == (0, "exact")
    assert_interval(draws(result, "shape"), known["shape_ci95_exact"])
    assert_interval(draws(result, "expectation"), known["mean_ci95_rstar"])
    upper = GAMMA.tolerance_interval(result, 0.9, side="upper").high
    future = draws(GAMMA.predict(1, result, size=5), "y", "posterior_predictive")
    peer = case["expected"]["q90_upper95"], case["expected"]["next_upper90"]
    assert (upper, np.quantile(future, 0.9)) == pytest.approx(peer, case["tolerance"]["limits_rel"])


@pytest.mark.parametrize("shape", [0.05, 0.3, 5.0, 1e5])
@pytest.mark.parametrize("q", [1e-8, 0.05, 0.9])
def test_gamma_shape_law_for_two_values(shape, q):
    # Then exp(-W) is Beta(shape, 1/2).
    statistic = (
        -np.log1p(-stats.beta(0.5, shape).ppf(q))
        if q < 0.5
        else -np.log(stats.beta(shape, 0.5).isf(q))
    )
    law = Law("gamma_shape", (statistic, 2))
    assert law.cdf(shape) == pytest.approx(q, rel=1e-7)
    assert law.ppf(q) == pytest.approx(shape, rel=1e-6)
    assert law.isf(law.sf(shape)) == pytest.approx(shape, rel=1e-6)


@pytest.mark.parametrize(("size", "shape"), [(3, 0.05), (7, 1.0), (500, 40.0)])
def test_gamma_shape_law_by_simulation(size, shape):
    y = np.random.default_rng(0).gamma(shape, size=(10_000, size))
    statistics = size * np.log(y.mean(axis=1)) - np.log(y).sum(axis=1)
    for q in (0.02, 0.5, 0.98):
        statistic = np.quantile(statistics, q)
        assert_share(q, Law("gamma_shape", (statistic, size)).cdf(shape), len(y))


@pytest.mark.parametrize("y", [[1.0, 30.0], [1e-9, 1.00001e-9], [1e-30, 1.0]])
def test_gamma_draws_follow_the_law_at_any_spread(y):
    result = GAMMA.sample(0, y)
    assert result["posterior"].attrs["unsolved_share"] == 0
    assert_interval(draws(result, "shape"), tuple(nf.interval(result, "shape", 0.99)), 0.99)


def test_gamma_mean_covers_at_five_values():
    truth = {"shape": 1.0, "scale": 2.0}
    study = nf.coverage(GAMMA, 0, truth, size=5, num_datasets=400, num_samples=200)
    for share in study.coverage.sel(level=0.95, side=["lower", "upper"]).values.ravel():
        assert_share(share, 0.95, 400)


def test_gamma_has_no_density_model():
    with pytest.raises(nf.FiducialError, match="pivots"):
        GAMMA.density_model([1.0, 2.0, 4.0])


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=12), "g": list("ab") * 6})
    return frame.assign(y=np.exp(frame.x) * generator.weibull(2, 12))


def test_weibull_regression_from_a_formula(frame):
    y, X = formulaic.model_matrix("y ~ x + C(g)", frame)
    result = WEIBULL.sample(0, y=y, X=X)
    assert list(result["posterior"]["coefficient"].values) == list(X.columns)
    beta, shape = draws(result, "beta"), draws(result, "shape")

    def law(a, b, c, log_shape):
        return stats.weibull_min(np.exp(log_shape), scale=np.exp(np.hstack([a, b, c]) @ X.values.T))

    points, weights = integrate([*np.moveaxis(beta, -1, 0), np.log(shape)], law, frame.y)
    assert_weighted(beta[..., 1], points[1], weights)
    assert_weighted(np.log(shape), points[3], weights)

    new = X.model_spec.get_model_matrix(pd.DataFrame({"x": [2.0], "g": ["b"]}))
    shuffled = new[new.columns[::-1]]
    future = draws(WEIBULL.predict(1, result, X=shuffled), "y", "posterior_predictive")[..., 0]
    scale = np.exp(beta @ new.values[0])
    assert_law((future / scale) ** shape, stats.expon())
    result = WEIBULL.derive(result, b10=nf.quantile(0.1, at={"X": shuffled}))
    assert draws(result, "b10") == pytest.approx(scale * (-np.log(0.9)) ** (1 / shape))
    with pytest.raises(nf.FiducialError, match="X="):
        WEIBULL.predict(1, result, size=2)


def test_lognormal_regression_is_least_squares(frame):
    y, X = formulaic.model_matrix("y ~ x", frame)
    result, fit = LOGNORMAL.sample(0, y=y, X=X), stats.linregress(frame.x, np.log(frame.y))
    assert_law(draws(result, "beta")[..., 1], stats.t(10, fit.slope, fit.stderr))


def test_gamma_regression(frame):
    x = frame.x.to_numpy()
    result = GAMMA.sample(0, frame.y, X=frame[["x"]], right_censored=x > 1)
    cloud = draws(result, "beta")[..., 0], np.log(draws(result, "shape"))

    def law(slope, log_shape):
        return stats.gamma(np.exp(log_shape), scale=np.exp(slope * x - log_shape))

    points, weights = integrate(cloud, law, frame.y, right=x > 1)
    for values, column in zip(cloud, points, strict=True):
        assert_weighted(values, column, weights)
