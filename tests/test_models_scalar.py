"""The ready models for a scale, for counts, and from distribution functions."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammainc, ndtr
from numpyro.distributions.constraints import positive
from scipy import stats

import numpyro_fiducial as nf
from tests.support import ORACLES, assert_law, assert_mean, assert_quantiles, draws
from tests.support_models import assert_action, assert_limits, guarantee, oracle

LOSSES = {"loss7": "squared", "loss13": "relative", "loss14": "log"}


def assert_actions(idata, actions):
    for key, expected in actions.items():
        if expected is None:
            with pytest.raises(nf.FiducialError):
                nf.decide(idata, "theta", loss=LOSSES[key])
        else:
            assert_action(idata, "theta", LOSSES[key], expected)


@pytest.mark.parametrize("name", [name for name in ORACLES if name.startswith("gamma_scale/")])
def test_gamma_scale_matches_reference(name):
    inputs, values = oracle(name)
    y = np.full(inputs["n"], inputs["sample_mean"])
    idata = nf.models.gamma_scale(inputs["alpha"]).sample(0, y=y)
    assert_limits(idata, "theta", values["quantiles"])
    assert_actions(idata, values["actions"])
    # Theorem 5: the fiducial risk of an equivariant action is its frequentist risk.
    actions, theta = values["actions"] | {"mle": y[0] / inputs["alpha"]}, draws(idata, "theta")
    for rule, risks in values["risk_of_action"].items():
        assert_mean((actions[rule] / theta - 1) ** 2, risks["loss13"])
        assert_mean(np.log(actions[rule] / theta) ** 2, risks["loss14"])


@pytest.mark.parametrize("name", ["n5", "n1000", "nearly_degenerate"])
def test_scaled_uniform_matches_reference(name):
    inputs, values = oracle(f"scaled_uniform/{name}")
    y = np.linspace(inputs["y_min"], inputs["y_max"], inputs["n"])
    idata = nf.models.scaled_uniform(inputs["k"]).sample(0, y=y)
    assert_limits(idata, "theta", values["quantiles"])
    assert_actions(idata, values["actions"])


def test_data_that_span_the_whole_range_fix_the_scale():
    idata = nf.models.scaled_uniform(0.5).sample(0, y=[0.1, 0.2, 0.3])
    assert tuple(nf.interval(idata, "theta")) == pytest.approx((0.2, 0.2), rel=1e-13)


@pytest.mark.parametrize("name", [name for name in ORACLES if name.startswith("binomial/r")])
def test_binomial_limits_are_clopper_pearsons(name):
    inputs, values = oracle(name)
    limits = nf.interval(nf.models.binomial().sample(0, trials=inputs["n"], y=inputs["r"]), "p")
    assert tuple(limits) == pytest.approx(values["bounds"], rel=1e-9)
    assert limits.guarantee == "conservative"


def test_counts_at_the_edge_and_far_tails():
    idata = nf.models.binomial().sample(0, trials=[14, 14, 2500], y=[0, 14, 0])
    low, high = map(np.asarray, nf.interval(idata, "p"))
    np.testing.assert_allclose([low[:2], high[:2]], [[0, 0.76836424], [0.23163576, 1]], atol=1e-8)
    assert nf.interval(idata, "p", 1 - 1e-8).high[2] == pytest.approx(0.00761637844)


def test_poisson_limits_are_garwoods():
    y, exposure = np.array([0, 3, 41]), np.array([2.5, 1.0, 30.0])
    low, high = nf.interval(nf.models.poisson().sample(0, exposure=exposure, y=y), "rate")
    np.testing.assert_allclose(low, np.nan_to_num(stats.chi2.ppf(0.025, 2 * y)) / 2 / exposure)
    np.testing.assert_allclose(high, stats.chi2.ppf(0.975, 2 * y + 2) / 2 / exposure)


def test_two_proportions_are_compared_at_the_outer_corners():
    model = nf.models.binomial()
    idata = model.derive(
        model.sample(0, trials=[10, 12], y=[7, 2]), difference=lambda v: v["p"][0] - v["p"][1]
    )
    generator = np.random.default_rng(0)
    lowest = generator.beta(7, 4, 10**6) - generator.beta(3, 10, 10**6)
    ends = draws(idata, "difference", "bounds")
    assert_quantiles(ends[..., 0], {p: np.quantile(lowest, p) for p in (0.025, 0.5)})
    assert guarantee(idata, "difference") == "conservative"


def test_one_cdf_gives_fishers_fiducial():
    model = nf.models.from_cdf(
        lambda total, n, theta: gammainc(n, total / theta),
        params={"theta": (1.0, positive)},
        supports={"total": positive},
    )
    idata = model.sample(0, total=30.0, n=10)
    assert_law(draws(idata, "theta"), stats.invgamma(10, scale=30))
    assert guarantee(idata, "theta") == "exact"
    assert model.simulate(0, {"theta": 1e-3}, n=10**4)["total"] == pytest.approx(10, rel=0.05)


def test_segals_sequence_is_conditional_on_the_earlier_statistics():
    model = nf.models.from_cdf(
        lambda first, start, scale: ndtr((first - start) / scale),
        lambda gap, first, scale: -jnp.expm1(-gap / (scale * jnp.hypot(1, first))),
        params={"start": 0.0, "scale": (1.0, positive)},
        supports={"gap": positive},
    )
    idata = model.sample(0, first=0.75, gap=2.5)
    scale = draws(idata, "scale")
    assert_law(2 / scale, stats.expon())
    assert_law((0.75 - draws(idata, "start")) / scale, stats.norm())


@pytest.mark.parametrize(
    ("cdf", "message"),
    [
        (lambda t, theta: ndtr(t - theta**2), "not monotone"),
        (lambda t, theta: ndtr(t - theta - 3 * jnp.sin(theta)), "not monotone"),
        (lambda t, theta: ndtr(theta - t), "no CDF"),
    ],
)
def test_a_cdf_that_gives_no_fiducial_is_refused(cdf, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.models.from_cdf(cdf, params={"theta": 0.5}).sample(0, t=3.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.models.gamma_scale(2).sample(0, y=[1.0, -2.0, 5.0]), "position 1"),
        (lambda: nf.models.gamma_scale(0), "`shape`"),
        (lambda: nf.models.scaled_uniform(0.5).sample(0, y=[1.0, 3.1]), "allows at most 3"),
        (lambda: nf.models.scaled_uniform(1.5), "`k`"),
        (lambda: nf.models.binomial().sample(0, trials=10, y=11), "y"),
        (lambda: nf.models.binomial().sample(0, trials=10, y=0.3), "y"),
        (lambda: nf.models.binomial().sample(0, trials=[10, 12], y=3), "shape"),
        (lambda: nf.models.poisson().sample(0, exposure=-1.0, y=3), "exposure"),
        (lambda: nf.models.from_cdf(lambda a, b: a, lambda b, c: b, params={"c": 0}), "earlier"),
    ],
)
def test_requests_without_an_answer_are_refused(call, message):
    with pytest.raises(nf.FiducialError, match=message):
        call()
