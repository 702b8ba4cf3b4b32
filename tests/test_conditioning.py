"""A larger model conditioned on a constraint among its unknowns."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import integrate, stats

import numpyro_fiducial as nf
from tests.support import assert_law, assert_quantiles, draws

Y = np.array([2.6, 1.4])


def two_scales(y):
    first = numpyro.param("first", 1.0, constraint=constraints.positive)
    second = numpyro.param("second", 1.0, constraint=constraints.positive)
    u = numpyro.sample("u", dist.Uniform(0.5, 1.5).expand([2]))
    nf.observe("y", jnp.stack([first, second]) * u, obs=y)


def two_samples(x, y):
    for name, values in {"x": x, "y": y}.items():
        mu = numpyro.param(f"mu_{name}", 0.0)
        sigma = numpyro.param(f"sigma_{name}", 1.0, constraint=constraints.positive)
        numpyro.sample(name, dist.Normal(mu, sigma), obs=values)


def difference(params):
    return params["first"] - params["second"]


def ratio(params):
    return params["first"] / params["second"] - 1


def power_law(index, y):
    """The density θ^(-index - 1), on the values of θ that can produce y."""
    low, high = y.max() / 1.5, y.min() / 0.5
    return stats.truncpareto(index, high / low, scale=low)


# Each scale has the density θ^-2, and the ratio's slope adds a factor θ.
@pytest.mark.parametrize(("condition", "index"), [(difference, 3), (ratio, 2)])
@pytest.mark.parametrize("eliminate", ["first", "second"])
def test_the_answer_depends_on_the_condition_but_not_on_what_is_eliminated(
    condition, index, eliminate
):
    model, y = (
        nf.FiducialModel(two_scales).given(condition, eliminate=eliminate),
        np.array([2, 2.1]),
    )
    idata = model.sample(0, y)
    assert_law(draws(idata, "first"), power_law(index, y))
    np.testing.assert_allclose(draws(idata, "first"), draws(idata, "second"), rtol=1e-13)
    assert nf.interval(idata, "first").guarantee == "approximate"


def test_other_units_compile_nothing(caplog):
    model = nf.FiducialModel(two_scales).given(difference, eliminate="second")
    model.sample(0, Y)
    with jax.log_compiles():
        idata = model.sample(0, 1e12 * Y)
    assert "Compiling" not in caplog.text
    assert_law(draws(idata, "first"), power_law(3, 1e12 * Y))


def test_equal_means_give_the_product_of_two_t_densities():
    x, y = np.array([1.1, 2.9, 2.0, 3.4]), np.array([3.2, 2.4, 4.1, 3.0, 3.9])
    model = nf.FiducialModel(two_samples).given(lambda p: p["mu_x"] - p["mu_y"], eliminate="mu_x")
    grid = np.linspace(-5, 10, 30_001)
    one, other = (stats.t.pdf(grid, len(s) - 1, s.mean(), stats.sem(s)) for s in (x, y))
    cdf = integrate.cumulative_trapezoid(one * other, grid, initial=0)
    expected = {p: np.interp(p, cdf / cdf[-1], grid) for p in (0.005, 0.05, 0.5, 0.95, 0.995)}
    assert_quantiles(draws(model.sample(0, x, y), "mu_y"), expected)


@pytest.mark.parametrize(
    ("condition", "eliminate", "message"),
    [
        (difference, "third", "one of several unknowns"),
        (lambda p: p["first"] == p["second"], "second", "one real number"),
        (lambda p: p["first"] - 2, "second", "must determine"),
        (lambda p: difference(p) ** 2 - 0.1, "second", "monotone"),
        (lambda p: difference(p) ** 3, "second", "have a slope"),
    ],
)
def test_a_condition_without_one_clear_root_is_refused(condition, eliminate, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(two_scales).given(condition, eliminate=eliminate).sample(0, Y)


def test_there_is_no_numpyro_form():
    model = nf.FiducialModel(two_scales).given(difference, eliminate="second")
    with pytest.raises(nf.FiducialError, match="given"):
        model.density_model(Y)
