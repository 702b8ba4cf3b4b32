"""The kinds `conditional`, `generalized` and `selected`, against independent routes."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import optimize, stats

import numpyro_fiducial as nf
from tests import equations as eq
from tests.support import CASES, FALSE_ALARM, ORACLES, assert_law, assert_quantiles, draws

LOCATION_SCALE = [name for name in ORACLES if name.startswith("location_scale/")]


def kind(result):
    return result["posterior"].attrs["fiducial_kind"]


@pytest.mark.parametrize("name", LOCATION_SCALE)
def test_location_scale_oracles(name):
    inputs, values = ORACLES[name]["inputs"], ORACLES[name]["values"]
    model = eq.location_scale(inputs["noise"])
    result = model.sample(1, inputs["x"], num_samples=4000)
    assert kind(result) == "conditional"
    assert_quantiles(draws(result, "mu"), values["mu_quantiles"])
    assert_quantiles(draws(result, "sigma"), values["sigma_quantiles"])
    smooth = inputs["noise"] == "normal"
    assert min(eq.least_ess(model.sample(2, inputs["x"]))) > (0.5 if smooth else 0.1)


def test_normal_sample_of_three_has_student_tails():
    y = [0.3, -1.2, 0.8]
    result = eq.location_scale("normal").sample(0, y, num_samples=25_000)
    mean, precision = eq.normal_laws(y)
    assert_law(draws(result, "mu"), mean)
    assert_law(draws(result, "sigma") ** -2, precision)
    assert min(eq.least_ess(result)) > 0.5


def test_darwins_maize():
    case = CASES["darwin-student"]
    result = eq.location_scale("t3").sample(0, case["data"]["y"], num_samples=4000)
    for name, key in [("mu", "loc_ci95"), ("sigma", "scale_ci95")]:
        limits = dict(zip((0.025, 0.975), case["computed"]["t3"][key], strict=True))
        assert_quantiles(draws(result, name), limits)


def test_ball_bearings():
    case = CASES["ball-bearings"]
    result = nf.FiducialModel(eq.weibull).sample(0, case["data"]["time"], num_samples=4000)
    for name in ("shape", "scale"):
        limits = dict(zip((0.025, 0.975), case["computed"][f"{name}_ci95"], strict=True))
        assert_quantiles(draws(result, name), limits)
    assert_quantiles(draws(result, "b10"), {0.05: case["computed"]["q0.1_lower95"]})


def test_heavy_censoring_reaches_small_shapes():
    times, running = np.r_[3, 7, 12, [20] * 197], np.arange(200) > 3
    result = nf.FiducialModel(eq.weibull).sample(0, times, running, num_samples=4000)
    assert_quantiles(draws(result, "shape"), {0.025: 0.180639, 0.975: 2.097090})
    assert_quantiles(draws(result, "b10"), {0.05: 44.4233})
    assert result["posterior"].attrs["num_censored"] == 196


def test_conditioned_noise_matches_rejection_sampling():
    y = np.array([0.0, 1.0, 0.3])
    result = eq.location_scale("gumbel").sample(0, y, keep_noise=True, num_samples=4000)
    u, mu, sigma = draws(result, "u", "noise"), draws(result, "mu"), draws(result, "sigma")
    np.testing.assert_allclose(mu[..., None] + sigma[..., None] * u - y, 0, atol=1e-9)

    def invariant(u):
        return (u[..., 2] - u[..., 0]) / (u[..., 1] - u[..., 0])

    np.testing.assert_allclose(invariant(u), 0.3, atol=1e-8)
    free = np.random.default_rng(0).gumbel(size=(3_000_000, 3))
    kept = free[(abs(invariant(free) - 0.3) < 0.005) & (free[:, 1] > free[:, 0])]
    for column in range(3):
        # Every fifth state is as good as independent.
        test = stats.ks_2samp(u[:, ::5, column].ravel(), kept[:, column])
        assert test.pvalue > FALSE_ALARM


def test_four_points_in_the_plane():
    def plane(x, y):
        mu_x, mu_y = numpyro.param("mu_x", 0.0), numpyro.param("mu_y", 0.0)
        sigma_x, sigma_y = eq.positive("sigma_x"), eq.positive("sigma_y")
        rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
        u, v = eq.noise(len(x)), eq.noise(len(x), name="v")
        numpyro.deterministic("slope", rho * sigma_y / sigma_x)
        nf.observe("x", mu_x + sigma_x * u, obs=x)
        nf.observe("y", mu_y + sigma_y * (rho * u + jnp.sqrt(1 - rho**2) * v), obs=y)

    case = ORACLES["binormal/four_points"]
    result = nf.FiducialModel(plane).sample(0, **case["inputs"], num_samples=3000)
    for name in ("mu_x", "sigma_x", "rho", "slope"):
        quantiles = {p: values[name] for p, values in case["values"]["quantiles"].items()}
        assert_quantiles(draws(result, name), quantiles)


def test_matrix_unknown_gives_student_marginals():
    def multivariate(y):
        mu = numpyro.param("mu", jnp.zeros(2))
        factor = numpyro.param("factor", jnp.eye(2), constraint=constraints.lower_cholesky)
        u = numpyro.sample("u", dist.Normal().expand(y.shape))
        nf.observe("y", mu + u @ factor.T, obs=y)

    y = np.random.default_rng(3).normal(size=(9, 2)) @ [[1.0, 0.6], [0.0, 0.5]]
    result = nf.FiducialModel(multivariate).sample(0, y)
    mean, precision = eq.normal_laws(y[:, 0])
    assert_law(draws(result, "mu")[..., 0], mean)
    assert_law(draws(result, "factor")[..., 0, 0] ** -2, precision)
    assert kind(result) == "conditional"


def test_nonlinear_regression_has_hannigs_jacobian():
    def decay(x, y):
        rate = eq.positive("rate")
        nf.observe("y", jnp.exp(-rate * x) + 0.1 * eq.noise(len(x)), obs=y)

    x, y = np.array([0.5, 1, 2, 4]), np.array([0.7, 0.3, 0.25, 0.02])
    result = nf.FiducialModel(decay).sample(0, x, y, num_samples=4000)
    rate = np.linspace(0.001, 6, 6000)[:, None]
    mass = np.exp(-((y - np.exp(-rate * x)) ** 2).sum(axis=1) / 0.02)
    mass *= np.linalg.norm(x * np.exp(-rate * x), axis=1)
    assert kind(result) == "generalized"
    assert_quantiles(draws(result, "rate"), eq.grid_quantiles(rate[:, 0], mass))
    assert nf.interval(result, "rate").guarantee == "approximate"


def test_common_mean_ignores_one_sites_units():
    def common(a, b, unit):
        mu = numpyro.param("mu", 0.0)
        nf.observe("a", mu + eq.positive("s") * eq.noise(len(a)), obs=a)
        nf.observe("b", unit * (mu + eq.positive("t") * eq.noise(len(b), name="v")), obs=b)

    a, b = np.array([10.1, 9.4, 10.9, 10.3]), np.array([11.9, 10.2, 9.1, 12.5, 11.0])
    model = nf.FiducialModel(common)
    first, second = (model.sample(0, a, b * unit, unit) for unit in (1.0, 1e6))
    assert kind(first) == "generalized"
    np.testing.assert_allclose(draws(first, "mu"), draws(second, "mu"), rtol=1e-5)


def test_a_lone_location_overshoots_onto_its_boundary():
    def shifted(y):
        nf.observe("y", eq.positive("theta") + eq.noise(len(y)), obs=y)

    y = np.array([0.5, -0.9, 0.3, 0.6])
    result = nf.FiducialModel(shifted).sample(0, y)
    law = stats.norm(y.mean(), 0.5)
    assert_quantiles(draws(result, "theta"), {law.cdf(0): 0.0, 0.9: law.ppf(0.9)})
    assert result["posterior"].attrs["boundary_share"] == (draws(result, "theta") == 0).mean()


def test_peaks_far_apart_are_weighed():
    def location(y):
        nf.observe("y", numpyro.param("mu", 0.0) + eq.noise(len(y), "cauchy"), obs=y)

    y = np.array([-500.4, -500.0, -498.3, 499.5, 500.1, 500.9])
    mu = np.linspace(-600, 600, 600_000)
    mass = stats.cauchy.pdf(y - mu[:, None]).prod(axis=1)
    result = nf.FiducialModel(location).sample(0, y)
    assert_quantiles(draws(result, "mu"), eq.grid_quantiles(mu, mass, (0.05, 0.2, 0.6, 0.95)))


def test_an_unconstrained_scale_takes_both_signs():
    def signed(y):
        mu, sigma = numpyro.param("mu", 0.0), numpyro.param("sigma", 1.0)
        nf.observe("y", mu + sigma * eq.noise(len(y)), obs=y)

    y = np.random.default_rng(0).normal(3, 2, 20)
    result = nf.FiducialModel(signed).sample(0, y)
    assert_quantiles(draws(result, "sigma"), {0.5: 0.0})
    assert_law(draws(result, "mu"), eq.normal_laws(y)[0])


def test_pareto_noise_from_a_guess_that_the_data_rule_out():
    def scaled(y):
        nf.observe("y", eq.positive("theta") * eq.noise(len(y), "pareto"), obs=y)

    y = np.array([0.021, 0.034, 0.0205, 0.09, 0.026])
    result = nf.FiducialModel(scaled).sample(0, y)
    assert_law(draws(result, "theta"), stats.powerlaw(15, scale=y.min()))
    assert min(eq.least_ess(result)) > 0.1


def test_a_hundred_unknowns():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(300, 99))
    y = X @ generator.normal(size=99) + generator.normal(size=300)
    result = nf.FiducialModel(eq.regression).sample(0, X, y)
    laws = eq.coefficient_laws(X, y)
    for column in (0, 50, 98):
        assert_law(draws(result, "beta")[..., column], laws[column], (0.05, 0.5, 0.95))
    assert min(eq.least_ess(result)) > 0.1


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_dependent_columns_are_named_and_fitted_values_are_kept(unit):
    x, y = np.arange(1.0, 9), np.array([2.3, 1.1, 3.4, 2.0, 2.9, 1.7, 3.8, 2.6])
    X = np.column_stack([np.ones(8), x, unit * (1.8 * x + 32)])
    result = nf.FiducialModel(eq.regression).sample(0, X, y)
    assert kind(result) == "selected"
    with pytest.raises(nf.FiducialError, match=r"beta\[2\]"):
        nf.interval(result, "beta")
    at_first = eq.coefficient_laws(np.column_stack([np.ones(8), x - 1]), y)[0]
    assert_law(draws(result, "beta") @ X[0], at_first)
    least_norm = np.linalg.pinv(X) @ X @ draws(result, "beta")[0, 0]
    np.testing.assert_allclose(draws(result, "beta")[0, 0], least_norm, atol=1e-7)


def test_more_coefficients_than_rows():
    def wide(X, y):
        nf.observe("y", X @ numpyro.param("beta", np.zeros(4)) + eq.noise(2), obs=y)

    case = ORACLES["linear/wide"]
    result = nf.FiducialModel(wide).sample(0, case["inputs"]["X"], case["inputs"]["y"])
    law = stats.norm(case["values"]["estimate"], np.sqrt(case["values"]["risk_over_sigma2"]))
    assert kind(result) == "selected"
    assert_law(draws(result, "beta") @ case["inputs"]["x_new"], law)


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
@pytest.mark.parametrize("law", ["normal", "exponential"])
def test_units_and_offsets(law, unit, offset):
    inputs, values = (ORACLES[f"location_scale/{law}"][part] for part in ("inputs", "values"))
    result = eq.location_scale(law).sample(3, np.array(inputs["x"]) * unit + offset)
    assert_quantiles((draws(result, "mu") - offset) / unit, values["mu_quantiles"])
    assert_quantiles(draws(result, "sigma") / unit, values["sigma_quantiles"])
    assert (kind(result), nf.interval(result, "mu").guarantee) == ("conditional", "exact")


def test_bounded_noise_is_fitted_from_a_scale_that_is_far_too_large():
    inputs, values = (ORACLES["location_scale/exponential"][part] for part in ("inputs", "values"))
    model = eq.location_scale("exponential")
    for unit in 10.0 ** -np.arange(12):
        result = model.sample(0, np.array(inputs["x"]) * unit)
        assert_quantiles(draws(result, "sigma") / unit, {0.5: values["sigma_quantiles"]["0.5"]})


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_of_a_weibull_sample(unit):
    case = CASES["ball-bearings"]
    result = nf.FiducialModel(eq.weibull).sample(0, np.array(case["data"]["time"]) * unit)
    assert_quantiles(draws(result, "b10") / unit, {0.05: case["computed"]["q0.1_lower95"]})
    assert nf.interval(result, "b10").guarantee == "exact"


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_known_errors_plus_an_unknown_scale_are_no_group(unit):
    def pooled(s, y):
        mu, tau = numpyro.param("mu", 0.0), eq.positive("tau")
        nf.observe("y", mu + jnp.sqrt(s**2 + tau**2) * eq.noise(len(y)), obs=y)

    s, y = np.array([0.3, 1.0, 0.5, 2.0, 0.8]), np.array([1.1, 2.9, -0.4, 4.0, 1.7])
    assert nf.FiducialModel(pooled).explain(s * unit, y * unit).kind == "generalized"


def test_norris():
    case = CASES["nist-norris"]
    X = np.column_stack([np.ones(36), case["data"]["x"]])
    result = nf.FiducialModel(eq.regression).sample(0, X, case["data"]["y"])
    for column, pair in enumerate(
        zip(case["expected"]["coef"], case["expected"]["se"], strict=True)
    ):
        assert_law(draws(result, "beta")[..., column], stats.t(34, *pair))


def test_the_first_guess_does_not_matter():
    x = np.linspace(50, 800, 12)
    y = 240 * (1 - np.exp(-2e-3 * x)) + np.random.default_rng(0).normal(0, 0.5, 12)
    near, far = (
        nf.FiducialModel(functools.partial(eq.saturation, start=start)).sample(seed, x, y)
        for seed, start in enumerate([(240.0, 2e-3), (1.0, 1.0)])
    )
    test = stats.ks_2samp(*(draws(fit, "top")[:, ::4].ravel() for fit in (near, far)))
    assert test.pvalue > FALSE_ALARM


def test_a_steep_decay_from_default_guesses():
    def decay(x, y):
        top, rate = numpyro.param("top", 1.0), numpyro.param("rate", 0.0)
        nf.observe("y", top * jnp.exp(rate * x) + eq.positive("sigma") * eq.noise(len(x)), obs=y)

    generator = np.random.default_rng(1)
    x = generator.uniform(0, 1000, 25)
    y = 3e6 * np.exp(-4e-3 * x) + 1e3 * generator.normal(size=25)
    result = nf.FiducialModel(decay).sample(0, x, y)
    # The noise is so small that the model is linear over the fiducial.
    best, covariance = optimize.curve_fit(lambda x, a, b: a * np.exp(b * x), x, y, (3e6, -4e-3))
    assert kind(result) == "generalized"
    assert_law(draws(result, "rate"), stats.t(23, best[1], covariance[1, 1] ** 0.5))


def test_one_wild_value_under_heavy_tails():
    y = np.array([0.3, -1.2, 0.8, 1.9, 0.1, -0.4, 1.1, 0.6, 1e14])
    result = eq.location_scale("t3").sample(0, y)
    mu, log_sigma = np.linspace(-60, 60, 2400)[:, None], np.linspace(-3, 6, 500)
    terms = stats.t(3).logpdf((y[:, None, None] - mu) / np.exp(log_sigma)) - log_sigma
    mass = np.exp(terms.sum(axis=0) - terms.sum(axis=0).max()).sum(axis=0)
    assert_quantiles(np.log(draws(result, "sigma")), eq.grid_quantiles(log_sigma, mass))


def test_masked_values_may_be_missing():
    def with_gaps(y):
        mu, sigma = numpyro.param("mu", 0.0), eq.positive("sigma")
        numpyro.sample("y", dist.Normal(mu, sigma).mask(~jnp.isnan(y)), obs=y)

    model, y = nf.FiducialModel(with_gaps), np.array([np.nan, 1.2, 0.4, np.nan, 3.0, 2.6])
    assert_law(draws(model.sample(0, y), "mu"), eq.normal_laws(y[~np.isnan(y)])[0])
    with pytest.raises(nf.FiducialError, match=r"y\[6\] is inf"):
        model.sample(0, np.r_[y, np.inf])


def test_a_bound_far_from_the_data_still_denies_exactness():
    def bounded(y):
        nf.observe("y", eq.positive("mu") + eq.positive("sigma") * eq.noise(len(y)), obs=y)

    y = 1e9 + np.array([0.3, -1.2, 0.8, 1.9, 0.1])
    result = nf.FiducialModel(bounded).sample(0, y)
    assert_law(draws(result, "mu"), eq.normal_laws(y)[0])
    assert nf.interval(result, "mu").guarantee == "approximate"


def test_a_boundary_moves_limits_but_not_the_compared_distribution():
    def pooled(s, y):
        mu, tau = numpyro.param("mu", 0.0), eq.positive("tau")
        nf.observe("y", mu + jnp.sqrt(s**2 + tau**2) * eq.noise(len(y)), obs=y)

    result = nf.FiducialModel(pooled).sample(0, [0.3, 1, 0.5, 2, 0.8], [1.1, 1.2, 1, 1.4, 0.9])
    assert nf.interval(result, "tau").low == 0
    table = nf.compare({"first": result, "second": result})
    assert (table.loc["tau", "first"] > 0).all()
    with pytest.raises(nf.FiducialError, match="positions"):
        nf.interval(result, lambda v: v["tau"]["label"])
