"""Models with as many equations as unknowns."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import numpyro_fiducial as nf
from tests.support import assert_law, assert_quantiles, assert_share, draws

SIZE = 4000


def scalar(generate, constraint=constraints.real, guess=0.5):
    def model(y):
        theta = numpyro.param("theta", guess, constraint=constraint)
        nf.observe("y", generate(theta, numpyro.sample("u", dist.Normal())), obs=y)

    return nf.FiducialModel(model)


def pair(y):
    mu = numpyro.param("mu", 0.0)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def elfving(n, r):
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    u, v = (numpyro.sample(name, dist.Chi2(n - lost)) for name, lost in [("u", 1), ("v", 2)])
    z = numpyro.sample("z", dist.Normal())
    ratio = (jnp.sqrt(u) * rho / jnp.sqrt(1 - rho**2) + z) / jnp.sqrt(v)
    nf.observe("r", ratio / jnp.sqrt(1 + ratio**2), obs=r)


def basu(theta, u):
    return theta + jnp.sqrt(1 - theta**2) * u


def shares(idata):
    return idata.posterior.attrs["boundary_share"], idata.posterior.attrs["unsolved_share"]


def test_noise_may_have_more_dimensions_than_the_data():
    idata = nf.FiducialModel(elfving).sample(0, 4, 0.9)
    law = nf.distributions.Law("correlation", (0.9, 4))
    assert idata.posterior.attrs["fiducial_kind"] == "simple"
    assert_law(draws(idata, "rho"), law)


def test_an_observed_site_is_read_through_its_cdf():
    def model(y):
        shape = numpyro.param("shape", 1.0, constraint=constraints.positive)
        numpyro.sample("y", dist.Gamma(shape), obs=y)

    shape = draws(nf.FiducialModel(model).sample(0, 3.0), "shape")
    assert_law(special.gammaincc(shape, 3.0), stats.uniform())


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (0, 1e-12), (0, 1e12), (1e9, 1)])
def test_a_normal_pair_gives_cauchys_law_in_any_units(offset, unit):
    idata = nf.FiducialModel(pair).sample(0, offset + unit * np.array([1.0, 3.0]))
    assert_law((draws(idata, "mu") - offset) / unit, stats.cauchy(2, 1))
    assert_law(2 * (unit / draws(idata, "sigma")) ** 2, stats.chi2(1))
    assert_share(shares(idata)[1], 0.5, 2 * SIZE)


def test_a_draw_that_overshoots_goes_on_the_boundary():
    idata = scalar(jnp.add, constraints.positive).sample(0, 0.5)
    theta = draws(idata, "theta")
    assert shares(idata) == ((theta == 0).mean(), 0)
    assert ((theta == 0) == draws(idata, "on_boundary", "sample_stats")).all()
    assert_quantiles(theta, {stats.norm.cdf(-0.5): 0, 0.5: 0.5, stats.norm.cdf(2): 2.5})


def test_every_draw_may_overshoot_if_the_data_are_possible():
    assert shares(scalar(jnp.add, constraints.positive).sample(0, -6.0)) == (1, 0)
    with pytest.raises(nf.FiducialError, match="no solution"):
        scalar(lambda theta, u: theta + u**2, constraints.positive).sample(0, -1.0)


def test_the_boundary_of_a_real_unknown_is_infinite():
    theta = draws(scalar(lambda theta, u: jnp.tanh(theta) + u).sample(0, 0.5), "theta")
    assert_share((theta == np.inf).mean(), stats.norm.cdf(-0.5), SIZE)
    assert_share((theta == -np.inf).mean(), stats.norm.cdf(-1.5), SIZE)


def test_draws_of_the_wrong_sign_are_replaced():
    idata = scalar(jnp.multiply, constraints.positive).sample(0, -2e-12)
    assert_law(2e-12 / draws(idata, "theta"), stats.halfnorm())
    assert shares(idata)[0] == 0


def test_the_sign_is_conditioned_on_where_the_boundary_is_not_degenerate():
    model = scalar(lambda theta, u: jnp.hypot(1, theta) * u, constraints.positive)
    theta = draws(model.sample(0, 1.0), "theta")
    assert_quantiles(theta, {stats.halfnorm.sf(1 / np.hypot(1, t)): t for t in (0, 1, 10)})


def test_a_unique_root_is_found_where_the_equation_is_not_monotone():
    theta = draws(scalar(basu, constraints.interval(-1, 1)).sample(0, 0.6), "theta")
    assert_law((0.6 - theta) / np.sqrt(1 - theta**2), stats.norm())


def test_tails_are_reached_where_newtons_method_fails_from_the_centre():
    def model(y):
        a, b = numpyro.param("a", 0.0), numpyro.param("b", 0.0)
        u = numpyro.sample("u", dist.Cauchy().expand([2]))
        nf.observe("y", jnp.sinh(jnp.stack([a + b, 2 * a - b])) + u, obs=y)

    idata = nf.FiducialModel(model).sample(0, [1.0, 50.0])
    assert shares(idata) == (0, 0)
    assert_law(np.sinh(2 * draws(idata, "a") - draws(idata, "b")), stats.cauchy(50))


def squared_scale(y):
    u = numpyro.sample("u", dist.Normal().expand([2]))
    nf.observe("y", numpyro.param("mu", 0.0) + numpyro.param("root", 1.0) ** 2 * u, obs=y)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (scalar(lambda theta, u: theta**2 + u), 30.0),
        (scalar(basu, constraints.interval(-1, 1)), 1.1),
        (nf.FiducialModel(squared_scale), [1.0, 3.0]),
    ],
)
def test_several_solutions_are_refused(model, y):
    with pytest.raises(nf.FiducialError, match="several solutions"):
        model.sample(0, y)


def test_data_that_no_draw_solves_are_refused():
    with pytest.raises(nf.FiducialError, match="no solution"):
        scalar(lambda theta, u: theta * u**2, constraints.positive).sample(0, -1.0)
    with pytest.raises(nf.FiducialError, match="constant"):
        nf.FiducialModel(pair).sample(0, [2.0, 2.0])


def test_the_sampler_redraws_under_jit_and_vmap():
    sampler = nf.FiducialModel(pair).sampler([1.0, 3.0], num_samples=SIZE)
    y = np.array([[0.0, 2.0], [1e6, -1e6], [2.0, 2.0]])
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), 3)
        values, info = jax.device_get(jax.jit(jax.vmap(sampler))(keys, {"y": y}))
    assert info.ok.tolist() == [True, True, False]
    assert_law(values["mu"][:1], stats.cauchy(1, 1))
    assert_law(values["mu"][1:2], stats.cauchy(0, 1e6))
