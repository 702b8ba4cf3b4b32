"""Frequentist risk, and Theorem 5 of Taraldsen and Lindqvist."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import numpyro_fiducial as nf
from tests.support import ORACLES, Z, assert_share

GAMMA = nf.models.gamma_scale(2)


def assert_risks(study, expected):
    for method, risk in expected.items():
        found = study.sel({"method": method})
        assert (abs(found.risk - risk) <= Z * found.mcse).all(), (method, found.risk, risk)
        excess = risk - expected["fiducial"]
        assert (abs(found.excess - excess) <= Z * found.excess_mcse).all(), (method, found.excess)


def test_the_gamma_scale_has_constant_risk_that_no_multiple_beats():
    table = ORACLES["gamma_scale/n5_alpha2"]["values"]["risk_of_action"]
    rules = {"loss7": lambda data: data["y"].sum() / 9, "loss14": "log", "mle": "mle"}
    study = nf.frequentist_risk(
        GAMMA,
        0,
        [{"theta": 0.01}, {"theta": 300.0}],
        size=5,
        var="theta",
        loss="relative",
        rules=rules,
        num_datasets=500,
    )
    risks = {name: row["loss13"] for name, row in table.items()}
    assert_risks(study, {"fiducial": risks.pop("loss13")} | risks)
    worst = study.sel({"method": "loss7"})
    assert (worst.excess > Z * worst.excess_mcse).all()
    # Each rule is a multiple of the sum, so one rule's loss fixes the others' up to a sign.
    mle, mean = np.sqrt(study.loss.sel({"method": ["mle", "loss7"]}).values.transpose(1, 0, 2))
    misses = [abs(abs((1 + sign * mle) * 10 / 9 - 1) - mean) for sign in (1, -1)]
    assert np.minimum(*misses).max() < 1e-4


def test_the_scaled_uniform_action_beats_the_likelihood():
    table = ORACLES["scaled_uniform/risks"]["values"]["risk_of_action"]
    rules = {
        "mle": lambda data: data["y"].max() / 1.5,
        "midrange": lambda data: (data["y"].max() + data["y"].min()) / 2,
    }
    model, truth = nf.models.scaled_uniform(0.5), {"theta": 2.0}
    study = nf.frequentist_risk(
        model, 1, truth, size=5, var="theta", loss="log", rules=rules, num_datasets=800
    )
    expected = {name: table[name]["loss14"] for name in rules}
    assert_risks(study, {"fiducial": table["loss14"]["loss14"]} | expected)
    assert study.excess.sel({"method": "mle"}) > Z * study.excess_mcse.sel({"method": "mle"})


def test_pitmans_estimator_beats_the_mean_under_laplace_noise():
    def location(y):
        numpyro.sample("y", dist.Laplace(numpyro.param("theta", 0.0), 1.0), obs=y)

    rules = {"mean": lambda data: data["y"].mean()}
    study = nf.frequentist_risk(
        nf.FiducialModel(location), 2, {"theta": 7.0}, np.zeros(5), var="theta", rules=rules
    )
    assert_risks(study, {"fiducial": 0.315, "mean": 0.4})
    assert study.excess.sel({"method": "mean"}) > Z * study.excess_mcse.sel({"method": "mean"})


def run(**options):
    options = {"var": "theta", "num_datasets": 20} | options
    return nf.frequentist_risk(GAMMA, 3, {"theta": 1.0}, size=5, **options)


def test_a_choice_among_actions():
    def loss(theta, action):
        return (theta > 1.2) != (action == "reject")

    study = run(
        loss=loss, actions=["accept", "reject"], rules=lambda data: "reject", num_datasets=200
    )
    # The fiducial rule rejects when the median, the sum over a gamma median, is above 1.2.
    assert_share(study.risk[0].item(), stats.gamma.sf(1.2 * stats.gamma.median(10), 10), 200)
    assert study.risk[1] == 1


def test_a_loss_function_agrees_with_the_named_loss_whatever_the_chunks():
    named = run(loss="absolute")
    xr.testing.assert_identical(named, run(loss="absolute", chunk_size=3))
    own = run(loss=lambda value, action, variables: abs(action - value) + 0 * variables["theta"])
    difference = (own.loss - named.loss).values
    assert abs(difference.mean()) < Z * stats.sem(difference, axis=None)
    assert abs(difference).max() < 0.1


def test_a_rule_that_sometimes_fails_has_no_risk():
    def fussy(data):
        if data["y"].mean() > 2:
            raise ValueError("too large")
        return 1.0

    study = run(rules=[fussy]).sel({"method": "fussy"})
    assert 0 < study.failed == np.isnan(study.loss).sum() < 20
    assert np.isnan(study.risk)
    assert set(study.failure.values) == {"", "ValueError: too large"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"var": "rate"}, "no variable `rate`"),
        ({"loss": "quartic"}, "`loss` must be"),
        ({"loss": lambda value, action: np.nan * value}, "NaN"),
        ({"loss": "log", "rules": lambda data: -1.0}, "loss is NaN"),
        ({"rules": ["median"]}, "A rule must be"),
        ({"rules": lambda data: data["y"]}, "action of shape"),
    ],
)
def test_mistakes_are_refused(change, message):
    with pytest.raises(nf.FiducialError, match=message):
        run(**change)
