"""The extreme value laws against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto
from numpyro_fiducial.distributions.tails import logit
from tests.distributions.test_tails import float64  # noqa: F401
from tests.support import assert_law

SCIPY = {
    GEV: lambda shape: stats.genextreme(-shape, 1, 2),
    GeneralizedPareto: lambda shape: stats.genpareto(shape, 1, 2),
}
SHAPES = np.array([[-0.6], [-1e-9], [0.0], [0.01], [0.8]])
POINTS = np.array([-3.0, 0.5, 1.2, 4.0, 30.0])
each_family = pytest.mark.parametrize("family", SCIPY)


@each_family
def test_density_cdf_and_quantile_match_scipy(family):
    q = np.array([0, 1e-6, 0.5, 0.999, 1])
    law, reference = family(1, 2, SHAPES), SCIPY[family](SHAPES)
    run = jax.jit(lambda law: (law.log_prob(POINTS), law.cdf(POINTS), law.icdf(q)))
    log_prob, cdf, icdf = run(law)
    assert law.shape() == (5, 1)
    assert_allclose(log_prob, reference.logpdf(POINTS), rtol=1e-10)
    assert_allclose(cdf, reference.cdf(POINTS), rtol=1e-10)
    assert_allclose(icdf, reference.ppf(q), rtol=1e-10)


@each_family
def test_draws_follow_the_law(family):
    values = jax.jit(lambda key: family(1, 2, 0.3).sample(key, (4, 5000)))(jax.random.key(0))
    assert_law(np.asarray(values), SCIPY[family](0.3))


@each_family
def test_density_is_smooth_through_shape_zero(family):
    curvature = jax.jit(jax.vmap(jax.hessian(lambda shape: family(1, 2, shape).log_prob(4.0))))
    shapes, step = np.array([0, 1e-9, -0.033, 0.034]), 1e-4
    below, at, above = (SCIPY[family](shapes + k * step).logpdf(4.0) for k in (-1, 0, 1))
    assert_allclose(curvature(shapes), (below - 2 * at + above) / step**2, atol=1e-6)


@each_family
def test_logit_is_infinite_and_flat_outside_the_support(family):
    run = jax.jit(jax.vmap(jax.value_and_grad(lambda shape, x: logit(family(1, 2, shape), x))))
    values, slopes = run(np.array([0.5, 0.5, -0.5, -0.5]), np.array([-9.0, -3.0, 5.0, 9.0]))
    assert_array_equal(values, [-np.inf, -np.inf, np.inf, np.inf])
    assert_array_equal(slopes, 0)
