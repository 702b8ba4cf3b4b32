"""NumPy's draws follow the NumPyro law."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_fiducial.distributions.host import host_sampler
from numpyro_fiducial.distributions.standard import Reflected
from tests.distributions.test_tails import WITH_SCIPY, Sharpened
from tests.support import assert_law

COMMON = (
    "normal cauchy laplace logistic gumbel student uniform exponential half_normal half_cauchy "
    "chi2 inverse_gamma beta weibull lognormal pareto gev gpd"
)
LAWS = {
    **{name: WITH_SCIPY[name] for name in COMMON.split()},
    "gamma": (dist.Gamma, (3, 2), stats.gamma(3, scale=0.5)),
    "reflected": (lambda: Reflected(dist.Gumbel()), (), stats.gumbel_l()),
}


@pytest.mark.parametrize("name", LAWS)
def test_draws_follow_the_law_without_jax(name):
    make, parameters, reference = LAWS[name]
    law, drawn = make(*parameters), []
    trace = jax.make_jaxpr(
        lambda: drawn.append(host_sampler(law)(np.random.default_rng(0), (4, 5000)))
    )()
    assert not trace.eqns
    assert type(drawn[0]) is np.ndarray
    assert_law(drawn[0], reference)


def test_parameters_broadcast_against_the_full_shape():
    values = host_sampler(dist.Gamma(np.array([1.0, 9.0])))(np.random.default_rng(0), (4, 2000, 2))
    assert_law(values[..., 0], stats.gamma(1))
    assert_law(values[..., 1], stats.gamma(9))


def test_other_classes_and_traced_parameters_have_no_sampler():
    assert host_sampler(Sharpened()) is None
    assert host_sampler(Reflected(dist.Kumaraswamy(1.0, 2.0))) is None
    assert jax.eval_shape(lambda a: host_sampler(dist.Gamma(a)), 2.0) is None
