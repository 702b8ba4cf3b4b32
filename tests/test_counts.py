"""Set-valued fiducials of counts, through hand-written models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import numpyro_fiducial as nf
from tests.support import assert_law, assert_share, draws


def binomial(trials, y):
    p = numpyro.param("p", jnp.full(jnp.shape(y), 0.5), constraint=constraints.unit_interval)
    numpyro.sample("y", dist.Binomial(trials, p), obs=y)
    numpyro.deterministic("difference", p[0] - p[1])


def poisson(exposure, y, background=0.0):
    rate = numpyro.param("rate", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Poisson(background + exposure * rate), obs=y)


def test_limits_are_clopper_and_pearsons_for_zero_and_full_counts_too():
    trials, y = np.array([14, 14, 14]), np.array([0, 5, 14])
    idata = nf.FiducialModel(binomial).sample(0, trials, y)
    limits = nf.interval(idata, "p")
    expected = [stats.binomtest(k, 14).proportion_ci() for k in y]
    np.testing.assert_allclose(np.transpose([limits.low, limits.high]), expected, atol=1e-10)
    assert idata.posterior.attrs["fiducial_kind"] == "set-valued"
    assert (np.asarray(limits.guarantee) == "conservative").all()

    ends, p = draws(idata, "p", "bounds"), draws(idata, "p")
    assert (ends[..., 0, 0] == 0).all() and (ends[..., 2, 1] == 1).all()
    assert_law(ends[..., 1, 0], stats.beta(5, 10))
    assert_law(ends[..., 1, 1], stats.beta(6, 9))
    assert ((p == ends[..., 0]) | (p == ends[..., 1])).all()
    assert_share((p == ends[..., 0]).mean(), 0.5, p.size)
    outer = ends[..., 0, :] - ends[..., 1, ::-1]
    np.testing.assert_allclose(draws(idata, "difference", "bounds"), outer)


@pytest.mark.parametrize(("exposure", "y"), [(2.5, 0), (1e12, 7), (1e-12, 10**9)])
def test_limits_are_garwoods_in_any_units(exposure, y):
    idata = nf.FiducialModel(poisson).sample(0, exposure, y)
    expected = [stats.chi2.ppf(0.025, 2 * y) if y else 0, stats.chi2.ppf(0.975, 2 * y + 2)]
    np.testing.assert_allclose(
        np.multiply(tuple(nf.interval(idata, "rate")), 2 * exposure), expected
    )
    assert_law(exposure * draws(idata, "rate", "bounds")[..., 1], stats.gamma(y + 1))


def test_a_signal_below_the_background_goes_on_its_boundary():
    idata = nf.FiducialModel(poisson).sample(0, 1.0, 4, background=3.0)
    ends = draws(idata, "rate", "bounds")
    assert_share((ends[..., 0] == 0).mean(), stats.gamma(4).cdf(3), 4000)
    assert_share(idata.posterior.attrs["boundary_share"], stats.gamma(5).cdf(3), 4000)
    assert_share((ends[..., 1] < 5).mean(), stats.gamma(5).cdf(8), 4000)


def test_the_unknown_may_be_any_monotone_function_of_the_probability():
    def model(y):
        against = numpyro.param("against", jnp.zeros(2))
        numpyro.sample("y", dist.Binomial(10, logits=-against[::-1]), obs=y)

    ends = draws(nf.FiducialModel(model).sample(0, [3, 0]), "against", "bounds")
    assert (ends[..., 0, 1] == np.inf).all()
    assert_law(special.expit(-ends[..., 0, 0]), stats.beta(1, 10))
    assert_law(special.expit(-ends[..., 1, 1]), stats.beta(3, 8))


def test_the_sampler_flags_a_value_that_is_no_count():
    sampler = nf.FiducialModel(poisson).sampler(2.0, 3, num_samples=4000)
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0))
        values, info = jax.device_get(jax.vmap(sampler)(keys, {"y": np.array([9, -1])}))
    assert info.ok.tolist() == [True, False]
    assert_share((values["rate"][0] < 4).mean(), stats.gamma([9, 10]).cdf(8).mean(), 4000)


@pytest.mark.parametrize("y", [[0, 15, 1], [0, -1, 1], [0, 0.5, 1]])
def test_invalid_counts_are_named(y):
    with pytest.raises(nf.FiducialError, match=r"y\[1\] is .* not a count"):
        nf.FiducialModel(binomial).sample(0, [14, 14, 14], y)


def regression(x, y):
    logits = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def geometric(y):
    p = numpyro.param("p", 0.5, constraint=constraints.unit_interval)
    numpyro.sample("y", dist.Geometric(p), obs=y)


def squared(y):
    numpyro.sample("y", dist.Poisson(numpyro.param("root", 1.0) ** 2), obs=y)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (regression, ([0.0, 1.0, 2.0], [0, 1, 1]), "Regression on counts"),
        (regression, ([1.0, 2.0], [0, 1]), "Regression on counts"),
        (poisson, (1.0, [3, 4]), "Add up counts"),
        (poisson, (0.0, 3), "depends on 0 unknowns"),
        (poisson, (-1.0, 3), "exposures are positive"),
        (geometric, (3,), "binomial, Bernoulli or Poisson"),
        (squared, (3,), "not monotone"),
    ],
)
def test_other_discrete_models_are_refused(model, args, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(model).sample(0, *args)
