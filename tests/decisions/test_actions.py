import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from numpyro_fiducial import losses, results
from numpyro_fiducial.decisions import decide
from numpyro_fiducial.errors import FiducialError
from tests.decisions import closed
from tests.decisions.closed import Y
from tests.support import ORACLES, Z

GAMMA = ORACLES["gamma_scale/n5_alpha2"]["values"]


def assert_decision(found, action, risk=None):
    assert np.all(abs(found.action - action) <= Z * found.action_mcse + 1e-8 * np.abs(action))
    assert risk is None or np.all(abs(found.risk - risk) <= Z * found.mcse)


@pytest.mark.parametrize("laws", [False, True])
def test_gamma_scale_actions_match_their_closed_forms(laws):
    fit, law = closed.gamma_scale(10, 30, laws=laws), stats.invgamma(10, scale=30)
    assert_decision(decide(fit, "theta"), GAMMA["actions"]["loss7"], law.var())
    assert_decision(decide(fit, "theta", "relative"), GAMMA["actions"]["loss13"], 1 / 11)
    assert_decision(
        decide(fit, "theta", "log"), GAMMA["actions"]["loss14"], special.polygamma(1, 10)
    )
    assert_decision(decide(fit, "theta", "absolute"), law.median())
    assert_decision(decide(fit, "theta", losses.pinball(0.9)), law.ppf(0.9))
    action = -np.log(law.expect(lambda x: np.exp(-0.5 * x))) / 0.5
    assert_decision(decide(fit, "theta", losses.linex(0.5)), action, 0.5 * (law.mean() - action))
    assert (decide(fit, "theta").action_mcse == 0) == laws


@pytest.mark.parametrize("laws", [False, True])
def test_actions_that_do_not_exist_are_refused(laws):
    for fit, name, loss in [
        (closed.normal(Y[:2], laws=laws), "mu", "squared"),
        (closed.normal(Y[:2], laws=laws), "sigma", "squared"),
        (closed.normal(Y[:2], laws=laws), "mu", lambda value, action: (value - action) ** 2),
        (closed.normal(Y[:3], laws=laws), "mu", losses.linex(1)),
        (closed.normal(Y - 12, laws=laws), "mu", "log"),
        (closed.normal(Y - 12, laws=laws), "mu", "relative"),
        (closed.gamma_scale(1, 1, laws=laws), "theta", "squared"),
        (closed.gamma_scale(3, 1, laws=laws), "theta", losses.linex(-1)),
    ]:
        with pytest.raises(FiducialError, match=r"no best action.*absolute"):
            decide(fit, name, loss)


def test_a_known_law_shows_what_lies_beyond_the_draws():
    fit = closed.normal(laws=True)
    with pytest.raises(FiducialError, match="mean loss is infinite"):
        decide(fit, "mu", lambda v, a: np.exp(a - v) - (a - v) - 1)
    assert np.isfinite(decide(fit, "mu", lambda v, a: (a - v) ** 2 + 1e3 * (v > 20)).risk)
    assert decide(closed.normal(Y[:2], laws=True), "mu", lambda v, a: abs(v - a)).risk == np.inf


def test_declared_moments_overrule_draws_that_look_light():
    fit = results.extend(closed.gamma_scale(100, 1), {"moments": {"theta": [0, 0]}})
    with pytest.raises(FiducialError, match="mean does not exist"):
        decide(fit, "theta")


@pytest.mark.parametrize("laws", [False, True])
def test_where_only_the_risk_diverges_the_action_is_given(laws):
    found = decide(closed.normal(Y[:3], laws=laws, draws=10_000), "mu")
    assert_decision(found, Y[:3].mean())
    assert found.risk == np.inf
    heavy = closed.gamma_scale(0.5, 1, laws=laws)
    assert decide(heavy, "theta", "absolute").risk == np.inf
    expected = ORACLES["gamma_scale/n1_alpha0.5"]["values"]["actions"]
    assert_decision(decide(heavy, "theta", "relative"), expected["loss13"], 2 / 3)
    assert_decision(decide(heavy, "theta", "log"), expected["loss14"], np.pi**2 / 2)


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("loss", [losses.squared, losses.relative, losses.log, losses.pinball(0.8)])
def test_the_numerical_optimum_is_the_closed_form(loss, unit):
    fit = closed.gamma_scale(10, 30 * unit)
    exact, found = decide(fit, "theta", loss), decide(fit, "theta", lambda v, a: loss(v, a))
    assert abs(found.action - exact.action) < 0.1 * exact.action_mcse
    assert found.risk == pytest.approx(exact.risk, rel=1e-5, abs=0)
    assert 0.6 < found.action_mcse / exact.action_mcse < 1.6


def test_a_loss_may_read_other_variables():
    fit = closed.normal()
    draws = results.read(fit, "posterior")
    expected = np.average(draws["mu"], weights=draws["sigma"] ** -2)
    for var, loss in [
        ("mu", lambda mu, a, draw: (mu - a) ** 2 / draw["sigma"] ** 2),
        (["mu", "sigma"], lambda v, a: (v[0] - a) ** 2 / v[1] ** 2),
        (lambda v: jnp.stack([v["mu"], v["sigma"]]), lambda v, a: jnp.square((v[0] - a) / v[1])),
        (lambda v: v, lambda v, a: (v["mu"] - a) ** 2 / v["sigma"] ** 2),
    ]:
        found = decide(fit, var, loss)
        assert found.action == pytest.approx(expected, rel=1e-7)
        assert_decision(found, Y.mean(), 1 / len(Y))


def test_jumps_modes_and_actions_in_other_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 1000)) + np.where(rng.random((4, 1000)) < 0.4, 50, 0) - 50
    fit = closed.result(x=x)
    miss = decide(fit, "x", lambda v, a: abs(v - a) > 1)
    assert_decision(miss, -50, 1 - 0.6 * (2 * stats.norm.cdf(1) - 1))
    scaled = decide(fit, "x", lambda v, a: (a / 1e6 - 1000 - v) ** 2)
    assert scaled.action == pytest.approx(1e6 * (1000 + x.mean()))


def test_vector_actions():
    mixing = np.array([[1, 0, 0], [0.9, 0.1, 0], [0, 0, 1e3]])
    x = np.random.default_rng(0).normal(size=(4, 1000, 3)) @ mixing.T + [1, 2, 3]
    fit, inverse = closed.result(x=x), np.linalg.inv(mixing)
    mean = decide(fit, "x")
    np.testing.assert_allclose(mean.action, x.mean(axis=(0, 1)))
    np.testing.assert_allclose(decide(fit, ["x[2]", "x[0]"]).action, mean.action[[2, 0]])
    joint = decide(fit, "x", lambda v, a: jnp.sum((inverse @ (v - a)) ** 2))
    assert np.all(abs(joint.action - mean.action) < 0.05 * mean.action_mcse)
    np.testing.assert_allclose(joint.action_mcse, mean.action_mcse, rtol=0.01)
    assert_decision(joint, [1, 2, 3], 3)
    kinked = decide(fit, "x", lambda v, a: abs(v - a))
    assert_decision(kinked, [1, 2, 3], np.linalg.norm(mixing, axis=1) * np.sqrt(2 / np.pi))

    def winkler(v, a):
        return a[1] - a[0] + 20 * (np.maximum(a[0] - v, 0) + np.maximum(v - a[1], 0))

    ends = decide(fit, lambda v: v["x"][0], winkler, start=[0, 2])
    assert_decision(ends, stats.norm(1).ppf([0.05, 0.95]))
    assert "whole action" in repr(ends)


def test_listed_actions_keep_their_joint_losses():
    def cost(mu, action):
        return 20.0 * (mu < 12) if action == "accept" else 1.0

    found = decide(closed.normal(), "mu", cost, actions=["accept", "reject"])
    assert (found.action, found.risk, found.mcse) == ("reject", 1, 0)
    gap, error = found.margins["accept"]
    assert abs(found.risks["accept"] - 20 * closed.student().cdf(12)) < Z * error
    assert gap == pytest.approx((found.losses["accept"] - found.losses["reject"]).mean())
    assert "reject" in repr(found)


def test_infinite_risks_are_ranked_only_if_their_difference_has_a_mean():
    fit, actions = closed.normal(Y[:2], laws=True), {"far": 20.0, "near": 12.0}
    found = decide(fit, "mu", "absolute", actions)
    assert (found.action, found.risk) == ("near", np.inf)
    with pytest.raises(FiducialError, match="cannot be ranked"):
        decide(fit, "mu", "squared", actions)


def test_unidentified_quantities_are_refused():
    fit = closed.rank_deficient()
    with pytest.raises(FiducialError, match="columns 0 and 1"):
        decide(fit, "beta")
    with pytest.raises(FiducialError, match="columns 0 and 1"):
        decide(fit, "beta[2]", lambda v, a, draw: (v + draw["beta"][0] - a) ** 2)
    assert_decision(decide(fit, "beta[2]", lambda v, a: (v - a) ** 2), 0, 1)
    with pytest.raises(FiducialError, match="columns 0 and 1"):
        decide(fit, lambda v: v, lambda v, a: (v["beta"][0] - a) ** 2)
    assert_decision(decide(fit, lambda v: v, lambda v, a: (v["beta"][2] - a) ** 2), 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "quadratic"}, "`loss` must be"),
        ({"loss": losses.pinball}, "`loss` must be"),
        ({"loss": lambda v, a: np.sqrt(v - 12) * (v - a) ** 2}, "returned NaN"),
        ({"loss": lambda v, a: v * np.nan}, "returned NaN"),
        ({"loss": lambda v, a: np.log(v - a), "actions": [12.0]}, "returned NaN"),
        ({"loss": lambda v, a: v - a}, "without bound"),
        ({"loss": lambda v, a: v}, "same for every action"),
        ({"loss": lambda v, a: v - a[1]}, "`start=`"),
        ({"actions": {}}, "at least one"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(FiducialError, match=message):
        decide(closed.normal(), "mu", **options)


@pytest.mark.parametrize("limit", [-3.0, -2.5, -2.0, -1.5])
def test_a_rare_penalty_is_not_taken_for_a_heavy_tail(limit):
    fit = closed.result(x=np.random.default_rng(0).normal(size=(4, 1000)))
    actions = {
        "jump": lambda x: 1e4 * (x < limit) + abs(x),
        "hinge": lambda x: np.maximum(limit - x, 0) ** 2,
    }
    assert np.isfinite(list(decide(fit, "x", actions=actions).risks.values())).all()
