"""Observed `numpyro.sample` sites, censored or not, against quadrature of SciPy's CDFs."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import stats

import numpyro_fiducial as nf
from tests.support import assert_law, draws
from tests.support_quadrature import assert_fiducial


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def model_of(family):
    def fn(y, keep=True):
        law = family(positive("a"), positive("b"))
        with numpyro.plate("row", len(y)), numpyro.handlers.mask(mask=keep):
            numpyro.sample("y", law, obs=y)

    return nf.FiducialModel(fn)


FAMILIES = {
    "gamma": (dist.Gamma, lambda a, b: stats.gamma(a, scale=1 / b)),
    "beta": (dist.Beta, stats.beta),
    "inverse gamma": (dist.InverseGamma, lambda a, b: stats.invgamma(a, scale=b)),
    "weibull": (dist.Weibull, lambda a, b: stats.weibull_min(b, scale=a)),
    "gompertz": (
        lambda a, b: dist.Gompertz(a, b),
        lambda a, b: stats.gompertz(a, scale=1 / b),
    ),
    "pareto": (dist.Pareto, lambda a, b: stats.pareto(b, scale=a)),
    "log-logistic": (
        lambda a, b: dist.TransformedDistribution(
            dist.Logistic(jnp.log(a), 1 / b), transforms.ExpTransform()
        ),
        lambda a, b: stats.fisk(b, scale=a),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_families_with_unknown_shapes(name):
    family, scipy_law = FAMILIES[name]
    y = scipy_law(2.0, 3.0).rvs(12, np.random.default_rng(1))
    result = model_of(family).sample(0, y)
    assert_fiducial(result, scipy_law, y, positive="ab")
    has_group = name in ("weibull", "pareto", "log-logistic")
    assert result["posterior"].attrs["fiducial_kind"] == (
        "conditional" if has_group else "generalized"
    )


def test_student_degrees_of_freedom():
    def fn(y):
        numpyro.sample("y", dist.StudentT(positive("df"), 0.0, positive("scale")), obs=y)

    y = stats.t(1.5).rvs(40, np.random.default_rng(1))
    result = nf.FiducialModel(fn).sample(0, y)
    assert_fiducial(result, lambda df, s: stats.t(df, 0, s), y, positive=["df", "scale"])


def test_masked_values_are_left_out():
    family, scipy_law = FAMILIES["weibull"]
    y, keep = scipy_law(2.0, 3.0).rvs(12, np.random.default_rng(2)), np.arange(12) % 3 > 0
    result = model_of(family).sample(0, np.where(keep, y, -1.0), keep)
    assert_fiducial(result, scipy_law, y[keep], positive="ab")
    assert result["posterior"].attrs["num_observed"] == 8


def test_nested_plates():
    def fn(y):
        mu, sigma = numpyro.param("mu", jnp.zeros(2)), positive("sigma")
        with numpyro.plate("arm", 2), numpyro.plate("repeat", 4):
            numpyro.sample("y", dist.Normal(mu, sigma), obs=y)

    y = np.random.default_rng(1).normal([0, 5], size=(4, 2))
    result = nf.FiducialModel(fn).sample(0, y)
    error = np.sqrt(y.var(axis=0, ddof=1).mean() / 4)
    assert_law(draws(result, "mu")[..., 1], stats.t(6, y[:, 1].mean(), error))
    assert result["observed_data"]["y"].dims == ("repeat", "arm")


def test_multivariate_normal():
    shape = np.array([[1.0, 0.8], [0.8, 2.0]])

    def fn(y):
        mu, sigma = numpyro.param("mu", jnp.zeros(2)), positive("sigma")
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.MultivariateNormal(mu, sigma**2 * shape), obs=y)

    y = np.random.default_rng(1).multivariate_normal([1, 2], shape, 5)
    result, residuals = nf.FiducialModel(fn).sample(0, y), y - y.mean(axis=0)
    squares = np.sum(residuals @ np.linalg.inv(shape) * residuals)
    assert_law(squares / draws(result, "sigma") ** 2, stats.chi2(8))
    assert_law(draws(result, "mu")[..., 1], stats.t(8, y[:, 1].mean(), np.sqrt(squares / 20)))
    assert nf.interval(result, "sigma").guarantee == "exact"


def test_a_discrete_regression_is_refused():
    def fn(x, y):
        logits = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    with pytest.raises(nf.FiducialError, match="6 counts for 2 unknowns"):
        nf.FiducialModel(fn).sample(0, np.arange(6.0), np.array([0, 1, 0, 1, 1, 1]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_numpyro_censored_laws(side):
    wrapper = {"left": dist.LeftCensoredDistribution, "right": dist.RightCensoredDistribution}[side]

    def fn(y, flags):
        law = dist.Gumbel(numpyro.param("loc", 0.0), positive("scale"))
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", wrapper(law, flags), obs=y)

    y, flags = np.random.default_rng(1).gumbel(size=12), np.arange(12) < 4
    result = nf.FiducialModel(fn).sample(0, y, flags)
    assert_fiducial(result, stats.gumbel_r, y, ["loc"], ["scale"], **{side: flags})
    assert nf.interval(result, "loc").guarantee == "approximate"
    assert "8 observed, 4 censored" in str(nf.interval(result, "loc"))


def test_numpyro_intervals():
    def fn(ends, left, right):
        law = dist.Normal(numpyro.param("loc", 0.0), positive("scale"))
        with numpyro.plate("row", len(ends)):
            numpyro.sample("y", dist.IntervalCensoredDistribution(law, left, right), obs=ends)

    y = np.array([-1.0, 2, 0, 0, 1, 1, 0, 2, -1, 1])
    left, right = np.arange(10) == 0, np.arange(10) == 1
    ends = np.column_stack([y - 0.5, y + 0.5])
    ends[0], ends[1] = (-99, -1), (2, 99)
    result = nf.FiducialModel(fn).sample(0, ends, left, right)
    censoring = {"left": left, "right": right, "half_width": 0.5}
    assert_fiducial(result, stats.norm, y, ["loc"], ["scale"], **censoring)


def test_type_ii_exponential_is_the_chi_squared_pivot():
    def fn(y, running):
        u = numpyro.sample("u", dist.Exponential().expand([len(y)]))
        nf.observe("y", positive("mean") * u, obs=y, right_censored=running, type_ii=True)

    y = np.array([3.0, 7, 12, 12, 12, 12])
    result = nf.FiducialModel(fn).sample(0, y, np.arange(6) > 2)
    assert_law(draws(result, "mean"), stats.invgamma(3, scale=y.sum()))
    assert nf.interval(result, "mean").guarantee == "exact"
