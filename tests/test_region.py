"""Joint confidence sets, against closed forms and by their coverage."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from tests.support import Z, assert_share

X = np.array([1.0, 2.0, 3.5, 4.0, 6.0, 7.5])
Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def location_scale(law):
    def model(y):
        mu, sigma = numpyro.param("mu", 0.0), positive("sigma")
        nf.observe("y", mu + sigma * numpyro.sample("u", law.expand([len(y)])), obs=y)

    return nf.FiducialModel(model)


def test_with_a_known_scale_the_set_is_the_chi_square_ellipse():
    def model(design, y):
        numpyro.sample("y", dist.Normal(design @ numpyro.param("beta", np.zeros(2)), 0.5), obs=y)

    fitted, design = nf.FiducialModel(model), np.vander(X, 2)
    region = fitted.region(fitted.sample(0, design, Y), 0.9)
    centre = np.linalg.lstsq(design, Y)[0]
    points = centre + np.random.default_rng(0).normal(size=(40, 50, 2)) * [0.2, 1.0]
    level = stats.chi2.cdf(np.sum(((points - centre) @ design.T / 0.5) ** 2, axis=-1), 2)
    clear = np.abs(level - 0.9) > Z * region.mcse
    assert region.guarantee == "exact" and 0 < region.mcse < 0.01
    np.testing.assert_array_equal(region.contains({"beta": points})[clear], level[clear] < 0.9)


@pytest.mark.parametrize("size", [2, 6])
def test_a_normal_sample_gives_the_likelihood_ratio_set(size):
    def statistic(y, mu, sigma):
        ratio = y.var(axis=-1) / sigma**2
        return ((y.mean(axis=-1) - mu) / sigma) ** 2 + ratio - np.log(ratio)

    model = location_scale(dist.Normal())
    region = model.region(model.sample(0, Y[:size]), 0.9)
    null = np.sort(statistic(np.random.default_rng(0).normal(size=(400_000, size)), 0, 1))
    mu, sigma = np.meshgrid(np.linspace(9, 15, 60), np.geomspace(0.05, 20, 60))
    level = np.searchsorted(null, statistic(Y[:size], mu, sigma)) / null.size
    clear = np.abs(level - 0.9) > Z * region.mcse
    inside = region.contains({"mu": mu, "sigma": sigma})
    np.testing.assert_array_equal(inside[clear], level[clear] < 0.9)


def test_coverage_with_skewed_noise():
    model, count = location_scale(dist.Gumbel()), 200
    samples = stats.gumbel_r(3, 2).rvs((count, 5), random_state=0)
    covered = [
        model.region(model.sample(key, y), 0.7).contains({"mu": 3, "sigma": 2})
        for key, y in enumerate(samples)
    ]
    assert_share(np.mean(covered), 0.7, count)


def test_a_flat_likelihood_still_gives_the_level():
    def model(y):
        u = numpyro.sample("u", dist.Uniform(-1, 1).expand([len(y)]))
        nf.observe("y", numpyro.param("mu", 0.0) + u, obs=y)

    fitted = nf.FiducialModel(model)
    region = fitted.region(fitted.sample(0, Y), 0.5)
    inside = region.contains({"mu": np.linspace(Y.max() - 1, Y.min() + 1, 2001)})
    assert inside.mean() == pytest.approx(0.5, abs=Z * region.mcse)


def test_a_simple_model_without_a_group():
    """The set moves with the data, and holds the truth when their noise lies in a disc."""

    def model(y):
        a, b = numpyro.param("a", 0.0), numpyro.param("b", 0.0)
        u = numpyro.sample("u", dist.Normal().expand([2]))
        nf.observe("y", jnp.stack([a + u[0], b + (2 + jnp.tanh(a * b / 50)) * u[1]]), obs=y)

    fitted = nf.FiducialModel(model)
    region = fitted.region(fitted.sample(0, [1.0, 2.0]))
    a, b = np.meshgrid(np.linspace(-3, 5, 40), np.linspace(-6, 10, 40))
    level = stats.chi2.cdf((1 - a) ** 2 + ((2 - b) / (2 + np.tanh(a * b / 50))) ** 2, 2)
    clear = np.abs(level - 0.95) > Z * region.mcse
    np.testing.assert_array_equal(region.contains({"a": a, "b": b})[clear], level[clear] < 0.95)
    assert region.guarantee == "exact"


def test_one_unknown_with_more_noise_than_data():
    def model(y):
        u = numpyro.sample("u", dist.Normal().expand([4]))
        nf.observe("y", numpyro.param("mu", 0.0) + u.mean(), obs=y)

    fitted = nf.FiducialModel(model)
    region = fitted.region(fitted.sample(0, 1.0))
    assert region.contains({"mu": [-0.3, 0.3, 1.7, 2.3]}).tolist() == [False, True, True, False]


def test_edges_and_refusals():
    model = location_scale(dist.Normal())
    idata = model.sample(0, Y)
    region = model.region(idata)
    assert region.contains({"mu": 12.3, "sigma": 0.6}) is True
    assert region.contains({"mu": 12.3, "sigma": -0.6}) is False
    assert "95% joint" in str(region)
    with pytest.raises(nf.FiducialError, match="a value for each"):
        region.contains({"mu": 12.3})
    with pytest.raises(nf.FiducialError, match="`level`"):
        model.region(idata, 95)

    def bounded(y):
        numpyro.sample("y", dist.Normal(positive("mu"), positive("sigma")).expand([6]), obs=y)

    def curved(y):
        numpyro.sample("y", dist.Normal(12 + jnp.exp(numpyro.param("b", 0.0) * X - 2), 0.5), obs=y)

    fitted = nf.FiducialModel(bounded)
    assert fitted.region(fitted.sample(0, Y)).guarantee == "approximate"
    fitted = nf.FiducialModel(curved)
    with pytest.raises(nf.FiducialError, match="no pivot"):
        fitted.region(fitted.sample(0, Y))
