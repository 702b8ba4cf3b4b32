"""Plain functions and Bayesian models, read as data generating equations."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from tests.support import assert_law, draws

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 10.2])
MEAN = stats.t(5, Y.mean(), stats.sem(Y))
GROUP = np.repeat(np.arange(3), 2)
PARAMS = {"mu": 0, "sigma": (1.0, constraints.positive)}


def located(params, u):
    return params["mu"] + params["sigma"] * u


def bayesian(y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 0.1))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(0.01))
    with numpyro.plate("row", 6):
        numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def hierarchy(group, centred, y=None):
    mu = numpyro.sample("mu", dist.Normal())
    tau = numpyro.sample("tau", dist.HalfNormal())
    sigma = numpyro.sample("sigma", dist.Uniform(0, 5))
    with numpyro.plate("groups", 3):
        b = numpyro.sample("b", dist.Normal(mu, tau) if centred else dist.Normal())
    numpyro.sample("y", dist.Normal((b if centred else mu + tau * b)[group], sigma), obs=y)


def test_a_plain_function_gives_students_t_and_pickles():
    model = nf.FiducialModel.from_function(located, PARAMS, dist.Normal().expand([6]))
    idata = pickle.loads(pickle.dumps(model)).sample(0, y=Y)
    assert_law(draws(idata, "mu"), MEAN)
    scalar = nf.FiducialModel.from_function(located, PARAMS, dist.Normal())
    np.testing.assert_array_equal(draws(scalar.sample(0, y=Y), "mu"), draws(idata, "mu"))


def test_noise_may_be_a_function_of_a_key_that_returns_several_arrays():
    def noise(key):
        normal = jax.random.normal(key, (5,))
        return normal[0], normal[1:]

    def generate(params, u, se):
        return params["mu"] + se * u[0] / jnp.sqrt(jnp.mean(u[1] ** 2))

    idata = nf.FiducialModel.from_function(generate, {"mu": 0.0}, noise).sample(1, 2.0, y=7.0)
    assert_law(draws(idata, "mu"), stats.t(4, 7, 2))


@pytest.mark.parametrize(
    ("params", "noise", "match"),
    [({}, dist.Normal(), "`params`"), (PARAMS, dist.Normal, "`noise`"), (PARAMS, 1.0, "`noise`")],
)
def test_a_plain_function_is_checked(params, noise, match):
    with pytest.raises(nf.FiducialError, match=match):
        nf.FiducialModel.from_function(located, params, noise)


def test_priors_leave_no_trace():
    model = pickle.loads(pickle.dumps(nf.FiducialModel.from_bayesian(bayesian)))
    idata = model.sample(2, Y)
    assert_law(draws(idata, "mu"), MEAN)
    assert_law(draws(idata, "sigma") ** 2, stats.invgamma(2.5, scale=2.5 * Y.var(ddof=1)))


@pytest.mark.parametrize(("centred", "keep"), [(True, ()), (False, "b")])
def test_random_effects_stay_noise(centred, keep):
    model = nf.FiducialModel.from_bayesian(hierarchy, keep=keep)
    y = model.simulate(0, {"mu": 5, "tau": 1, "sigma": 0}, GROUP, centred)["y"]
    np.testing.assert_array_equal(y[::2], y[1::2])
    assert len(set(y)) == 3
    with pytest.raises(nf.FiducialError, match="constraint"):
        model.simulate(0, {"mu": 5, "tau": 1, "sigma": 6}, GROUP, centred)


def test_a_non_centred_model_is_told_to_use_keep():
    with pytest.raises(nf.FiducialError, match="keep="):
        nf.FiducialModel.from_bayesian(hierarchy).sample(0, GROUP, False, y=Y)
    with pytest.raises(nf.FiducialError, match="typo"):
        nf.FiducialModel.from_bayesian(bayesian, keep=["typo"]).sample(0, Y)
