"""`precision=`, whose stated Monte Carlo errors must be the real ones."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import numpyro_fiducial as nf
from tests import equations as eq
from tests.support import FALSE_ALARM, assert_law, draws

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9])
MEAN = eq.normal_laws(Y)[0]


def statistics(mean, sd, n):
    mu, sigma = numpyro.param("mu", 0.0), eq.positive("sigma")
    z, chi2 = numpyro.sample("z", dist.Normal()), numpyro.sample("chi2", dist.Chi2(n - 1.0))
    nf.observe("mean", mu + sigma * z / n**0.5, obs=mean)
    nf.observe("sd", sigma * (chi2 / (n - 1)) ** 0.5, obs=sd)


SIMPLE, REPORT = nf.FiducialModel(statistics), (Y.mean(), Y.std(ddof=1), len(Y))


def assert_settled(result, precision):
    for name in result["posterior"].data_vars:
        limits = nf.interval(result, name)
        assert limits.mcse <= precision * (limits.high - limits.low)


def standard_errors(limits):
    return (np.array(tuple(limits)) - MEAN.interval(0.95)) / [limits.mcse_low, limits.mcse_high]


def test_a_chain_draws_until_the_limits_settle():
    result = eq.location_scale("normal").sample(0, Y, precision=0.004)
    assert_settled(result, 0.004)
    assert_law(draws(result, "mu"), MEAN)


def test_sobol_points_need_fewer_draws_and_state_their_true_error():
    results = [SIMPLE.sample(seed, *REPORT, precision=0.005) for seed in range(30)]
    for result in results:
        assert_settled(result, 0.005)
    scores = np.ravel([standard_errors(nf.interval(result, "mu")) for result in results])
    low, high = stats.chi2(scores.size).interval(1 - FALSE_ALARM)
    assert low < scores @ scores < high
    # The error of a quantile from as many independent draws.
    count = draws(results[0], "mu").size
    independent = np.sqrt(0.025 * 0.975 / count) / MEAN.pdf(MEAN.ppf(0.025))
    assert nf.interval(results[0], "mu").mcse < independent / 1.5


@pytest.mark.parametrize("kept", [slice(None, None, 2), slice(37, None), slice(64)])
def test_part_of_a_sobol_result_is_a_fair_sample(kept):
    result = SIMPLE.sample(0, *REPORT, precision=0.005).isel(draw=kept, missing_dims="ignore")
    assert_law(draws(result, "mu"), MEAN, (0.05, 0.5, 0.95))
    scores = standard_errors(nf.interval(result, "mu"))
    assert abs(scores).max() < stats.t(15).isf(FALSE_ALARM)


def test_noise_without_quantiles_is_drawn_at_random():
    model = nf.FiducialModel.from_function(
        lambda params, u: params["mu"] + u, {"mu": 0.0}, jax.random.normal
    )
    result = model.sample(0, y=1.0, precision=0.005)
    assert_settled(result, 0.005)
    assert_law(draws(result, "mu"), stats.norm(1.0))
