"""Simulated data, predictions and the pointwise likelihood."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from tests.support import assert_law, assert_share, draws

X = np.column_stack([np.ones(7), np.arange(7.0)])
Y = np.array([1.2, 2.9, 2.7, 4.6, 5.1, 5.4, 7.7])


def linear(X, y=None):
    beta = numpyro.param("beta", jnp.zeros(X.shape[1]))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    with numpyro.plate("row", len(X)):
        u = numpyro.sample("u", dist.Normal())
        nf.observe("y", X @ beta + sigma * u, obs=y)


MODEL = nf.FiducialModel(linear)


@pytest.fixture(scope="module")
def fit():
    return MODEL.sample(0, X, y=Y)


def next_value(row):
    beta, (sse,), *_ = np.linalg.lstsq(X, Y)
    return stats.t(5, row @ beta, np.sqrt(sse / 5 * (1 + row @ np.linalg.solve(X.T @ X, row))))


def test_simulated_data_follow_the_equation():
    rows = np.tile([1.0, 2.0], (4000, 1))
    y = MODEL.simulate(0, {"beta": [1, 3], "sigma": 2}, rows)["y"]
    assert type(y) is np.ndarray
    assert_law(y.reshape(4, -1), stats.norm(7, 2))
    again = MODEL.simulate(0, {"beta": [1, 3], "sigma": 2}, rows, y=np.zeros(4000))["y"]
    np.testing.assert_array_equal(y, again)


def test_a_plain_site_is_simulated_with_its_unknown_shape():
    def gamma(data=None):
        shape = numpyro.param("shape", 1.0, constraint=constraints.positive)
        numpyro.sample("life", dist.Gamma(shape, 2.0).expand([4, 1000]), obs=data)

    sites = nf.FiducialModel(gamma).simulate(1, {"shape": 0.4})
    assert_law(sites["life"], stats.gamma(0.4, scale=0.5))


@pytest.mark.parametrize(
    ("params", "match"),
    [
        ({"beta": [1, 2]}, "sigma"),
        ({"beta": [1, 2], "sigma": 1, "tau": 1}, "tau"),
        ({"beta": [1, 2, 3], "sigma": 1}, "shape"),
        ({"beta": [1, np.nan], "sigma": 1}, "NaN"),
        ({"beta": [1, 2], "sigma": -1}, "constraint"),
    ],
)
def test_unknowns_are_checked(params, match):
    with pytest.raises(nf.FiducialError, match=match):
        MODEL.simulate(0, params, X)


def test_simulation_refuses_shared_noise_and_lagged_data():
    def shared(x, y=None):
        nf.observe("y", numpyro.param("a", 0.0) * x + numpyro.sample("u", dist.Normal()), obs=y)

    def lagged(y):
        u = numpyro.sample("u", dist.Normal().expand([6]))
        nf.observe("y", numpyro.param("a", 0.0) * y[:-1] + u, obs=y[1:])

    for fn, match in [(shared, "own noise"), (lagged, "outside `obs=`")]:
        with pytest.raises(nf.FiducialError, match=match):
            nf.FiducialModel(fn).simulate(0, {"a": 0.5}, Y)


def test_predictions_are_students_t_even_with_the_seed_of_the_fit(fit):
    rows = np.array([[1.0, 3.0], [1.0, 20.0]])
    predicted = MODEL.predict(0, fit, rows)
    assert predicted["posterior_predictive"]["y"].dims == ("chain", "draw", "row")
    assert "posterior_predictive" not in fit
    for index, row in enumerate(rows):
        assert_law(draws(predicted, "y", "posterior_predictive")[..., index], next_value(row))
    with pytest.raises(nf.FiducialError, match="'beta' has shape"):
        MODEL.predict(0, fit, np.ones((2, 3)))


def test_large_predictions_have_fresh_noise_in_every_chunk(fit):
    y = draws(MODEL.predict(1, fit, np.tile([1.0, 0.0], (1200, 1))), "y", "posterior_predictive")
    noise = (y - draws(fit, "beta")[..., :1]) / draws(fit, "sigma")[..., None]
    assert len(np.unique(noise[..., 0].round(11))) == 4000
    assert_law(noise[..., -1], stats.norm())
    with pytest.raises(nf.FiducialError, match="limit"):
        MODEL.predict(1, fit, np.ones((200_000, 2)))


def test_only_identified_predictions_are_made():
    idata = MODEL.sample(0, X[:, [0, 1, 1]], y=Y)
    y = draws(MODEL.predict(0, idata, [[1.0, 9.0, 9.0]]), "y", "posterior_predictive")
    assert_law(y[..., 0], next_value(np.array([1.0, 9.0])))
    with pytest.raises(nf.FiducialError, match="unidentified"):
        MODEL.predict(0, idata, [[1.0, 9.0, 8.0]])


def test_a_predicted_count_is_a_set():
    def binomial(trials, y=None):
        p = numpyro.param("p", 0.5, constraint=constraints.unit_interval)
        numpyro.sample("y", dist.Binomial(trials, p), obs=y)

    model = nf.FiducialModel(binomial)
    predicted = model.predict(0, model.sample(0, 10, y=3), 1)
    ends = draws(predicted, "y", "bounds")
    assert_share(ends[..., 0].mean(), 3 / 11, 4000)
    assert_share(ends[..., 1].mean(), 4 / 11, 4000)


def test_the_pointwise_likelihood_is_the_normal_density(fit):
    scored = MODEL.log_likelihood(fit)
    expected = stats.norm.logpdf(Y, draws(fit, "beta") @ X.T, draws(fit, "sigma")[..., None])
    np.testing.assert_allclose(draws(scored, "y", "log_likelihood"), expected, rtol=1e-9)
    assert scored["log_likelihood"]["y"].dims == ("chain", "draw", "row")


def test_a_multivariate_observation_has_one_term():
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])

    def points(y):
        mu = numpyro.param("mu", jnp.zeros(2))
        numpyro.sample("y", dist.MultivariateNormal(mu, covariance).expand([len(y)]), obs=y)

    model, y = nf.FiducialModel(points), Y[:6].reshape(3, 2)
    scored = model.log_likelihood(model.sample(0, y))
    expected = stats.multivariate_normal(cov=covariance).logpdf(y - draws(scored, "mu")[:, :, None])
    np.testing.assert_allclose(draws(scored, "y", "log_likelihood"), expected, rtol=1e-9)


def test_prediction_limits_state_their_guarantee(fit):
    predicted = MODEL.predict(0, MODEL.predict(0, fit, X), [[1.0, 9.0]])
    limits = nf.interval(predicted, "y", group="posterior_predictive")
    assert np.all(np.asarray(limits.guarantee) == "exact")
