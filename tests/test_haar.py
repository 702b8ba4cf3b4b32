"""The Bayesian counterparts, under NumPyro's own inference."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import initialize_model, log_density
from scipy import stats

import numpyro_fiducial as nf
from tests.support import CASES, Z, assert_law, assert_quantiles, draws

X = np.array([0.5, 1.1, 1.9, 3.2, 4.0, 5.5])
Y = np.array([1.2, 2.9, 2.7, 4.6, 5.1, 5.4])
LIVES = np.array(CASES["ball-bearings"]["data"]["time"])


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def noise(name, size, law=None):
    return numpyro.sample(name, (law or dist.Normal()).expand([size]))


def location_scale(x, y=None):
    u = noise("u", len(x), dist.StudentT(4))
    nf.observe("y", numpyro.param("a", 0.0) + positive("s") * u, obs=y)


def line(x, y=None):
    a, b = numpyro.param("a", 0.0), numpyro.param("b", 0.0)
    numpyro.deterministic("at_ten", a + 10 * b)
    nf.observe("y", a + b * x + positive("s") * noise("u", len(x)), obs=y)


def weibull(x, y=None):
    shape, scale = positive("k"), positive("s")
    numpyro.deterministic("b10", scale * (-jnp.log(0.9)) ** (1 / shape))
    numpyro.sample("y", dist.Weibull(scale, shape).expand([len(x)]), obs=y)


def two_samples(x, y):
    nf.observe("x", numpyro.param("a", 0.0) + positive("s") * noise("u", 6), obs=x)
    nf.observe("y", numpyro.param("b", 0.0) + positive("k") * noise("v", 6), obs=y)


def plane(x, y):
    """Equation 17 of Taraldsen and Lindqvist, in the usual parameters of a binormal law."""
    rho = numpyro.param("r", 0.0, constraint=constraints.interval(-1, 1))
    u, v = noise("u", 6), noise("v", 6)
    nf.observe("x", numpyro.param("a", 0.0) + positive("s") * u, obs=x)
    mixed = rho * u + jnp.sqrt(1 - rho**2) * v
    nf.observe("y", numpyro.param("b", 0.0) + positive("k") * mixed, obs=y)


def growth(x, y=None):
    nf.observe("y", jnp.exp(numpyro.param("b", 0.0) * x) + noise("u", len(x)), obs=y)


def binormal(a, b, s, k, r):
    covariance = [[s**2, r * s * k], [r * s * k, k**2]]
    return stats.multivariate_normal([a, b], covariance).logpdf(np.column_stack([X, Y]))


POINTS = [
    {"a": 0.3, "b": 1.0, "s": 0.7, "k": 2.0, "r": 0.4},
    {"a": 2.0, "b": -0.2, "s": 3.0, "k": 0.6, "r": -0.8},
    {"a": -1.0, "b": 0.4, "s": 9.0, "k": 1.3, "r": 0.95},
]
# The model, its log likelihood, and its known prior.
KNOWN = [
    (location_scale, lambda a, s, **_: stats.t.logpdf(Y, 4, a, s), lambda s, **_: 1 / s),
    (line, lambda a, b, s, **_: stats.norm.logpdf(Y, a + b * X, s), lambda s, **_: 1 / s),
    (
        weibull,
        lambda s, k, **_: stats.weibull_min.logpdf(Y, k, scale=s),
        lambda s, k, **_: 1 / (s * k),
    ),
    (
        two_samples,
        lambda a, b, s, k, **_: stats.norm.logpdf(X, a, s) + stats.norm.logpdf(Y, b, k),
        lambda s, k, **_: 1 / (s * k),
    ),
    (plane, binormal, lambda s, r, **_: 1 / (s**2 * (1 - r**2))),
]


def assert_proportional(model, args, expected):
    with jax.enable_x64(True):
        gaps = [float(log_density(model, args, {}, p)[0]) - expected(p) for p in POINTS]
    assert np.ptp(gaps) < 1e-7


def run_nuts(model, *args, **options):
    kernel = NUTS(model, init_strategy=model.init_strategy)
    mcmc = MCMC(kernel, num_warmup=400, num_samples=4000, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), *args)
    return mcmc


@pytest.mark.parametrize(("fn", "likelihood", "prior"), KNOWN)
def test_the_haar_prior_is_the_known_one(fn, likelihood, prior):
    model = nf.FiducialModel(fn).haar_model()
    assert_proportional(model, (X, Y), lambda p: likelihood(**p).sum() + np.log(prior(**p)))


def test_without_a_group_there_is_only_the_density():
    model = nf.FiducialModel(growth)
    with pytest.raises(nf.FiducialError, match="density_model"):
        model.haar_model(X, Y)
    with pytest.raises(nf.FiducialError, match="density_model"):
        log_density(model.haar_model(), (X, Y), {}, POINTS[0])

    def expected(p):
        mean = np.exp(p["b"] * X)
        return stats.norm.logpdf(Y, mean).sum() + np.log(np.linalg.norm(X * mean))

    assert_proportional(model.density_model(), (X, Y), expected)


def test_other_data_are_analysed_afresh():
    # With equal x the model is a location model, and otherwise it has no group.
    model = nf.FiducialModel(growth).density_model(np.ones(6), Y)
    log_density(model, (np.ones(6), Y), {}, POINTS[0])
    fresh = nf.FiducialModel(growth).density_model()
    with jax.enable_x64(True):
        expected = {p["b"]: float(log_density(fresh, (X, Y), {}, p)[0]) for p in POINTS}
    assert_proportional(model, (X, Y), lambda p: expected[p["b"]])


# The longest life is influential, as ArviZ may point out.
@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
def test_nuts_on_the_twin_agrees_with_the_fiducial_and_feeds_loo():
    model = nf.FiducialModel(weibull)
    mcmc = run_nuts(model.haar_model(), LIVES, LIVES)
    assert mcmc.get_samples()["k"].dtype == np.float32
    bayes = az.from_numpyro(mcmc, log_likelihood=True)
    expected = CASES["ball-bearings"]["computed"]
    assert_quantiles(draws(bayes, "b10"), {0.05: expected["q0.1_lower95"]})
    assert_quantiles(
        draws(bayes, "k"), dict(zip([0.05, 0.95], expected["shape_ci90"], strict=True))
    )
    fiducial = model.log_likelihood(model.sample(0, LIVES, LIVES))
    assert nf.compare({"fiducial": fiducial, "bayes": bayes})["z_bayes"].abs().max() < Z
    scores = [az.loo(result, pointwise=True).pareto_k for result in (bayes, fiducial)]
    assert [score.size for score in scores] == [23, 23]


def test_float32_nuts_runs_on_closed_over_arrays_before_and_after_a_fit():
    x, y = X.copy(), Y.copy()

    def closed():
        line(x, y)

    def by_hand():
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x), obs=y)

    def by_hand_runs():
        mcmc = MCMC(NUTS(by_hand), num_warmup=5, num_samples=5, progress_bar=False)
        mcmc.run(jax.random.key(0))
        assert mcmc.get_samples()["b"].dtype == np.float32

    by_hand_runs()
    model = nf.FiducialModel(closed)
    slope = np.asarray(run_nuts(model.haar_model()).get_samples()["b"])
    fit = stats.linregress(X, Y)
    assert_law(slope[None], stats.t(4, fit.slope, fit.stderr), (0.05, 0.5, 0.95))
    model.sample(0)
    by_hand_runs()


def test_traced_arguments_need_a_known_structure():
    def density(model, y):
        return log_density(model, (X, y), {}, POINTS[0])[0]

    model = nf.FiducialModel(line)
    with pytest.raises(nf.FiducialError, match="traced arguments"):
        jax.jit(density, static_argnums=0)(model.haar_model(), Y)
    twin = model.haar_model(X, Y)
    traced = jax.jit(density, static_argnums=0)(twin, 2 * Y)
    np.testing.assert_allclose(traced, density(twin, 2 * Y), rtol=1e-5)


def test_the_structure_is_found_inside_a_trace_whose_arguments_are_concrete():
    twin = nf.FiducialModel(line).haar_model()
    traced = jax.jit(lambda params: log_density(twin, (X, Y), {}, params)[0])(POINTS[0])
    np.testing.assert_allclose(traced, log_density(twin, (X, Y), {}, POINTS[0])[0], rtol=1e-5)


def test_svi_and_predictive():
    twin = nf.FiducialModel(line).haar_model(X, Y)
    guide = autoguide.AutoDelta(twin, init_loc_fn=twin.init_strategy)
    svi = SVI(twin, guide, numpyro.optim.Adam(0.005), Trace_ELBO())
    mode = guide.median(svi.run(jax.random.key(0), 1000, X, Y, progress_bar=False).params)
    fit = stats.linregress(X, Y)
    sse = ((Y - fit.intercept - fit.slope * X) ** 2).sum()
    np.testing.assert_allclose([mode["b"], mode["s"]], [fit.slope, np.sqrt(sse / 7)], rtol=0.01)

    posterior = {
        name: np.full(4000, value) for name, value in {"a": 1.0, "b": 2.0, "s": 3.0}.items()
    }
    predicted = Predictive(twin, posterior)(jax.random.key(1), np.array([10.0]))
    assert_law(np.asarray(predicted["y"]).reshape(4, -1), stats.norm(21, 3))
    np.testing.assert_allclose(predicted["at_ten"], 21)


def test_the_start_is_possible_under_bounded_noise():
    def uniform(y):
        u = noise("u", 6, dist.Uniform(-1, 1))
        nf.observe("y", numpyro.param("a", 0.0) + positive("s") * u, obs=y)

    y = 1000 + np.array([0, 0.1, 0.1, 0.2, 0.3, 9])
    twin = nf.FiducialModel(uniform).haar_model()
    info = initialize_model(
        jax.random.key(0), twin, init_strategy=twin.init_strategy, model_args=(y,)
    )
    assert np.isfinite(info.param_info.potential_energy)
