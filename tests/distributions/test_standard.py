"""Unwrapping, and the split of a law into standard noise and an increasing map."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform, PowerTransform, SoftplusTransform
from scipy import stats

from numpyro_fiducial.distributions.standard import Reflected, split, unwrap
from numpyro_fiducial.distributions.tails import from_logit
from tests.distributions.test_tails import WITH_SCIPY, float64, transformed  # noqa: F401
from tests.support import assert_law

NUMERICAL = {"beta", "bounded_power", "folded", "far_truncated", "own_cdf"}
LAWS = {
    **{name: case[:2] for name, case in WITH_SCIPY.items() if name not in NUMERICAL},
    "nested": (
        lambda a: transformed(dist.Weibull(2.0, a), PowerTransform(-2.0), AffineTransform(1, -3)),
        (1.5,),
    ),
    "flipped_normal": (lambda b: transformed(dist.Normal(), AffineTransform(1.0, b)), (-2.0,)),
    "half_student": (lambda s: dist.FoldedDistribution(dist.StudentT(3.0, 0.0, s)), (2.0,)),
}


@pytest.mark.parametrize("name", LAWS)
def test_forward_increases_and_carries_the_density(name):
    make, parameters = LAWS[name]
    w = np.array([0.2, 0.7]) * (-1 if name == "decreasing" else 1)

    def densities(parameters):
        law = make(*parameters)
        standard, forward = split(law)
        x, slope = jax.jvp(forward, (w,), (np.ones(2),))
        return standard.log_prob(w) - jnp.log(slope), law.log_prob(x)

    carried, expected = jax.jit(densities)(parameters)
    assert np.isfinite(expected).all()
    assert_allclose(carried, expected, rtol=1e-10)


@pytest.mark.parametrize("make", [dist.Normal, dist.Weibull, dist.Pareto, dist.LogNormal])
def test_noise_without_shapes_holds_python_floats_and_the_map_is_plain(make):
    def apply(a, b, w):
        standard, forward = split(make(a, b))
        assert {type(leaf) for leaf in jax.tree.leaves(standard)} == {float}
        return forward(w)

    used = {equation.primitive.name for equation in jax.make_jaxpr(apply)(1.0, 2.0, 3.0).eqns}
    assert "pow" not in used
    assert "mul" in used


def test_weibull_noise_is_the_gumbel_law_of_minima():
    standard, _ = split(dist.Weibull(2.0, 3.0))
    assert type(standard) is Reflected
    assert_law(np.asarray(standard.sample(jax.random.key(0), (4, 2000))), stats.gumbel_l())
    assert_allclose(jax.jit(from_logit)(standard, 0.0), stats.gumbel_l.median())


def test_multivariate_normal_is_a_triangular_map():
    covariance, loc = np.array([[4.0, 1.0], [1.0, 2.0]]), np.array([1.0, -1.0])
    standard, forward = split(dist.MultivariateNormal(loc, covariance))
    assert (type(standard), standard.shape()) == (dist.Normal, ())
    assert_allclose(forward(np.eye(2)) - loc, np.linalg.cholesky(covariance).T)


def test_a_law_with_no_plain_form_is_its_own_noise():
    for law in dist.Kumaraswamy(2.0, 3.0), transformed(dist.Normal(), SoftplusTransform()):
        standard, forward = split(law)
        assert standard is law
        assert forward(0.3) == 0.3


def test_unwrap_joins_masks_and_aligns_them_with_the_values():
    inner = dist.Normal(0.0, 1.0)
    columns, rows = np.array([True, False, True]), np.array([False, True])
    law, mask = unwrap(inner.expand([2, 3]).mask(columns).to_event(1).mask(rows))
    assert law is inner
    assert_array_equal(mask, np.outer(rows, columns))
    assert unwrap(inner.expand([2]).mask(True)) == (inner, None)
    assert not unwrap(inner.mask(False))[1]
