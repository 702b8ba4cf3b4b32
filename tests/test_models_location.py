"""The normal, location-scale, Behrens-Fisher and linear ready models."""

import formulaic
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import numpyro_fiducial as nf
from tests.support import CASES, ORACLES, Z, assert_law, assert_mean, assert_quantiles, draws
from tests.support_models import assert_action, assert_limits, general, guarantee, oracle

Y = [12.1, 11.4, 13.0, 12.6, 11.9, 12.8]
NOISE = {
    "normal": dist.Normal(),
    "cauchy": dist.Cauchy(),
    "laplace": dist.Laplace(),
    "exponential": dist.Exponential(),
    "uniform(-1,1)": dist.Uniform(-1, 1),
    "gumbel_max": dist.Gumbel(),
}


@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e170])
def test_normal_limits_are_students_in_any_unit(unit):
    idata = nf.models.normal().sample(0, y=np.multiply(Y, unit))
    limits = nf.interval(idata, "mu")
    np.testing.assert_allclose(np.divide(tuple(limits), unit), [11.663381, 12.936619], rtol=1e-7)
    assert (limits.guarantee, limits.mcse) == ("exact", pytest.approx(0))
    assert nf.pvalue(idata, "mu", 10 * unit) == pytest.approx(0.000243453, rel=1e-5)


def test_a_report_gives_what_its_sample_gives():
    model = nf.models.normal()
    raw, reported = model.sample(0, y=Y), model.sample(0, mean=np.mean(Y), se=stats.sem(Y), df=5)
    for name in ("mu", "sigma"):
        np.testing.assert_allclose(draws(reported, name), draws(raw, name))
        assert tuple(nf.interval(reported, name)) == pytest.approx(tuple(nf.interval(raw, name)))


def test_a_report_gives_exact_tolerance_limits():
    model = nf.models.normal()
    idata = model.sample(0, mean=3.0, se=0.5, df=8)
    factor = stats.nct.ppf(0.95, 8, 3 * stats.norm.ppf(0.9))
    assert model.tolerance_interval(idata, side="upper").high == pytest.approx(3 + 0.5 * factor)


def test_normal_functionals_and_future_sample():
    inputs, values = oracle("normal/functionals")
    model, n = nf.models.normal(), inputs["n"]
    idata = model.sample(0, mean=inputs["mean"], se=inputs["sd"] / n**0.5, df=n - 1)
    assert_limits(idata, "mu", values["m"])
    idata = model.derive(
        idata,
        m_plus_sigma=lambda v: v["mu"] + v["sigma"],
        m_plus_sigma2=lambda v: v["mu"] + v["sigma"] ** 2,
    )
    for name, verdict in [("m_plus_sigma", "exact"), ("m_plus_sigma2", "approximate")]:
        assert_quantiles(draws(idata, name), values[name])
        assert guarantee(idata, name) == verdict

    inputs, values = oracle("normal/future_sample")
    future = draws(model.predict(1, idata, size=inputs["n2"]), "y", "posterior_predictive")
    past = inputs["mean"] + inputs["sd"] * stats.zscore(np.arange(n), ddof=1)
    both = np.concatenate([np.broadcast_to(past, (4, 1000, n)), future], -1)
    for prefix, sample in [("future", future), ("combined", both)]:
        for name, value in [("mean", sample.mean(-1)), ("variance", sample.var(-1, ddof=1))]:
            table = values["quantiles"].items()
            assert_quantiles(value, {p: row[f"{prefix}_{name}"] for p, row in table})


@pytest.mark.parametrize("name", [name for name in ORACLES if name.startswith("location_scale/")])
def test_location_scale_matches_reference(name):
    inputs, values = oracle(name)
    idata = nf.models.location_scale(NOISE[inputs["noise"]]).sample(0, y=inputs["x"])
    mu, sigma = draws(idata, "mu"), draws(idata, "sigma")
    assert_quantiles(mu, values["mu_quantiles"])
    assert_quantiles(sigma, values["sigma_quantiles"])
    assert_mean(mu, values["mu_mean"])
    assert_mean(sigma, values["sigma_mean"])
    assert_action(idata, "sigma", "log", values["sigma_action_loss14"])
    if name.endswith("two_clusters"):
        # The mean of 1 / sigma² rests on scales so small and rare that draws cannot find it.
        with pytest.raises(nf.FiducialError, match="inverse square"):
            nf.decide(idata, "sigma", loss="relative")
    else:
        assert_action(idata, "sigma", "relative", values["sigma_action_loss13"])
        assert_mean((mu - values["mu_action_scaled_squared_loss"]) / sigma**2, 0)
    assert guarantee(idata, "mu") == guarantee(idata, "sigma") == "exact"


def test_the_general_route_gives_both_normal_factorisations():
    y = np.array(Y)
    idata = general(nf.models.normal()).sample(0, y=y)
    mu, sigma = draws(idata, "mu"), draws(idata, "sigma")
    assert_law(mu, stats.t(5, y.mean(), stats.sem(y)))
    assert_law(5 * y.var(ddof=1) / sigma**2, stats.chi2(5))
    # Each conditional pivot keeps its law in either half of the other unknown.
    given_sigma = stats.norm.cdf((mu - y.mean()) / sigma * 6**0.5)
    given_mu = stats.chi2.cdf(((y - mu[..., None]) ** 2).sum(-1) / sigma**2, 6)
    for uniform, other in [(given_sigma, sigma), (given_mu, np.abs(mu - y.mean()))]:
        assert_law(uniform, stats.uniform())
        assert_mean((np.abs(uniform - 0.5) - 0.25) * (other > np.median(other)), 0)


def test_both_factorisations_hold_for_exponential_noise():
    y = np.array(ORACLES["location_scale/exponential"]["inputs"]["x"])
    # The ESS of a 0.5% tail can only be estimated from many draws in it.
    idata = nf.models.location_scale(NOISE["exponential"]).sample(1, y=y, num_samples=10_000)
    mu, sigma = draws(idata, "mu"), draws(idata, "sigma")
    given_sigma = stats.expon.cdf(5 * (y.min() - mu) / sigma)
    given_mu = stats.gamma.cdf((y.sum() - 5 * mu) / sigma, 5)
    for uniform, other in [(given_sigma, sigma), (given_mu, mu)]:
        assert_law(uniform, stats.uniform())
        assert_mean((uniform - 0.5) * (other > np.median(other)), 0)


@pytest.mark.parametrize("df", [3, 6])
def test_darwins_maize(df):
    case = CASES["darwin-student"]
    idata = nf.models.location_scale(dist.StudentT(df)).sample(0, **case["data"])
    for name, key in [("mu", "loc_ci95"), ("sigma", "scale_ci95")]:
        limits = case["expected"][f"t{df}"][key]
        assert_quantiles(draws(idata, name), dict(zip((0.025, 0.975), limits, strict=True)))


def test_censoring_turns_the_closed_form_off():
    y, stopped = np.minimum(Y, 12.6), np.greater(Y, 12.6)
    idata = nf.models.normal().sample(0, y=y, right_censored=stopped)
    mu, log_sigma = np.meshgrid(np.linspace(2, 26, 1201), np.linspace(-3, 3, 301), indexing="ij")
    z = (y - mu[..., None]) / np.exp(log_sigma)[..., None]
    terms = np.where(stopped, stats.norm.logsf(z), stats.norm.logpdf(z) - log_sigma[..., None])
    mass = np.exp(terms.sum(-1)).sum(1)
    cdf = (mass.cumsum() - mass / 2) / mass.sum()
    assert_quantiles(
        draws(idata, "mu"), {p: np.interp(p, cdf, mu[:, 0]) for p in (0.05, 0.5, 0.95)}
    )
    limits = nf.interval(idata, "mu")
    assert limits.guarantee == "approximate" and np.all(np.greater(limits.mcse, 0))


def test_behrens_fisher_from_reports_matches_reference():
    inputs, values = oracle("behrens_fisher/se1_2_df1_30")
    se, df = [inputs["se1"], inputs["se2"]], [inputs["df1"], inputs["df2"]]
    idata = nf.models.behrens_fisher().sample(0, mean=[3, 3], se=se, df=df)
    assert_limits(idata, "delta", values["quantiles"])
    assert_law(0.25 / draws(idata, "phi"), stats.f(*df))
    assert (guarantee(idata, "delta"), guarantee(idata, "phi")) == ("approximate", "exact")


def test_behrens_fisher_is_a_mixture_of_known_ratio_laws():
    x, y = np.array([4.1, 6.0, 5.2]), np.array(Y) - 9
    idata = nf.models.behrens_fisher().sample(0, x=x, y=y)
    report = x.mean() - y.mean(), stats.sem(x), stats.sem(y), 2, 5
    phi, delta = draws(idata, "phi"), draws(idata, "delta")
    scale = np.vectorize(lambda phi: nf.bartlett.difference_given_ratio(*report, phi).scale)(phi)
    assert_law((delta - report[0]) / scale, stats.t(7))


def as_complex(value):
    if isinstance(value, list):
        return np.array([as_complex(item) for item in value])
    return complex(value["re"], value["im"]) if isinstance(value, dict) else value


@pytest.mark.parametrize("name", ["linear/rank_deficient", "linear/wide", "linear/complex"])
def test_estimable_predictions_match_reference(name):
    inputs, values = oracle(name)
    X, y, row = (as_complex(inputs[key]) for key in ("X", "y", "x_new"))
    estimate, parts = as_complex(values["estimate"]), [np.real, np.imag][: 1 + (X.dtype == complex)]
    known = nf.models.linear(sigma=2.0).sample(0, X=X, y=y)
    assert_mean(np.abs(draws(known, "beta") @ row - estimate) ** 2, 4 * values["risk_over_sigma2"])
    if not values["df"]:
        return
    model = nf.models.linear()
    idata = model.predict(1, model.sample(0, X=X, y=y), X=[row])
    fitted, new = draws(idata, "beta") @ row, draws(idata, "y", "posterior_predictive")[..., 0]
    for value, width in [(fitted, values["half_width_mean"]), (new, values["half_width_new"])]:
        for part in parts:
            scale = width / stats.t.ppf(0.975, values["df"])
            assert_law(part(value), stats.t(values["df"], part(estimate), scale))


def test_complex_coefficients_stay_complex_at_real_rows():
    model, X = nf.models.linear(sigma=1e-6), np.vander([1.0, 2.0, 4.0], 2)
    y = model.simulate(0, {"beta": [1j, 2]}, X)["y"]
    new = model.predict(1, model.sample(0, X, y), [[3.0, 1.0]])
    np.testing.assert_allclose(draws(new, "y", "posterior_predictive"), 2 + 3j, atol=1e-4)


def test_what_is_not_estimable_is_refused():
    inputs, values = oracle("linear/not_estimable")
    model, row = nf.models.linear(), np.array(inputs["x_new"])
    idata = model.sample(0, X=inputs["X"], y=inputs["y"])
    assert idata["posterior"].attrs["fiducial_kind"] == "selected"
    scale = values["half_width_mean"] / stats.t.ppf(0.975, 3)
    assert_law(draws(idata, "beta") @ row, stats.t(3, values["estimate"], scale))
    for refused in (nf.interval, nf.decide):
        with pytest.raises(nf.FiducialError, match="beta"):
            refused(idata, lambda v: v["beta"] @ row)
    with pytest.raises(nf.FiducialError, match="unidentified"):
        model.predict(0, idata, X=[row])


def test_dependent_columns_are_named_and_fitted_values_keep_their_limits():
    y, x = np.array([2.3, 1.1, 3.4, 2.0, 2.9, 1.7, 3.8, 2.6]), np.arange(1.0, 9)
    X = pd.DataFrame({"one": 1.0, "celsius": x, "fahrenheit": 1.8 * x + 32})
    model = nf.models.linear()
    idata = model.sample(0, X=X, y=y)
    with pytest.raises(nf.FiducialError, match=r"one.*celsius.*fahrenheit"):
        nf.interval(idata, "beta")
    centre = X.mean().to_numpy()
    idata = model.derive(idata, fitted=lambda v: v["beta"] @ centre)
    spread = np.std(y - np.polyval(np.polyfit(x, y, 1), x), ddof=2)
    assert_law(draws(idata, "fitted"), stats.t(6, y.mean(), spread / 8**0.5))
    assert guarantee(idata, "fitted") == "exact"
    full_rank = model.sample(0, X=X.iloc[:, :2], y=y)
    assert tuple(nf.interval(idata, "sigma")) == pytest.approx(
        tuple(nf.interval(full_rank, "sigma"))
    )


@pytest.mark.parametrize("unit", [1.0, 1e-30])
def test_norris_from_a_formula(unit):
    case, model = CASES["nist-norris"], nf.models.linear()
    frame = pd.DataFrame(case["data"]).assign(x=lambda frame: frame.x * unit)
    y, X = formulaic.model_matrix("y ~ x", frame)
    idata = model.sample(0, X=X, y=y)
    assert list(idata["posterior"]["coefficient"].values) == ["Intercept", "x"]
    low, high = (np.asarray(limit) * [1, unit] for limit in nf.interval(idata, "beta"))
    np.testing.assert_allclose((low + high) / 2, case["expected"]["coef"], rtol=1e-9)
    errors = (high - low) / 2 / stats.t.ppf(0.975, 34)
    np.testing.assert_allclose(errors, case["expected"]["se"], rtol=1e-9)

    new = pd.DataFrame({"x": [500 * unit], "Intercept": 1.0})
    predicted = draws(model.predict(1, idata, X=new), "y", "posterior_predictive")
    assert_mean(predicted[..., 0], np.dot(case["expected"]["coef"], [1, 500]))
    with pytest.raises(nf.FiducialError, match="columns"):
        model.predict(1, idata, X=new.rename(columns={"x": "z"}))


@pytest.mark.parametrize("noise", ["normal", "cauchy", "laplace", "gumbel_max"])
def test_the_best_action_is_pitmans_estimate(noise):
    inputs, values = oracle("location/pitman")
    idata = nf.models.linear(NOISE[noise], sigma=1).sample(0, X=np.ones(5), y=inputs["x"])
    decision = nf.decide(idata, "beta")
    assert abs(decision.action - values[noise]) <= Z * decision.action_mcse + 1e-9


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nf.models.normal(), {"y": [2.5]}, "at least 2"),
        (nf.models.normal(), {"y": [0.1, 0.1, 0.1]}, "constant"),
        (nf.models.normal(), {"y": [[1.0, 2.0], [3.0, 5.0]]}, "one vector"),
        (nf.models.normal(), {"y": Y, "mean": 1.0, "se": 1.0, "df": 3}, "either"),
        (nf.models.normal(), {"mean": 1.0, "se": 1.0}, "`df`"),
        (nf.models.normal(), {"mean": 1.0, "se": -1.0, "df": 3}, "`se`"),
        (nf.models.normal(), {}, "`y`"),
        (nf.models.behrens_fisher(), {"x": [1.0], "y": Y}, "`x`"),
        (nf.models.behrens_fisher(), {"mean": 1.0, "se": 1.0, "df": 3}, "shape"),
        (nf.models.linear(), {"X": np.ones((5, 1)), "y": Y}, "rows"),
        (nf.models.linear(), {"X": np.vander([1, 2, 4], 2), "y": [0.3, 0.5, 0.9]}, "perfectly"),
        (nf.models.linear(), {"X": np.vander([1, 2], 2), "y": [0.3, 0.9]}, "sigma"),
    ],
)
def test_data_without_a_fiducial_are_refused(model, data, message):
    with pytest.raises(nf.FiducialError, match=message):
        model.sample(0, **data)
