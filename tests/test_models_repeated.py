"""What the papers say of repeated sampling: coverage, and the risks of optimal actions."""

import numpy as np
import pytest

import numpyro_fiducial as nf
from tests.support import ORACLES, assert_mean, assert_share
from tests.support_models import oracle


def assert_coverage(study, quantity, expected):
    """P(true value <= fiducial p-quantile) fits `expected`, by p."""
    levels = study["cdf"].sel({"method": "fiducial", "quantity": quantity}).values
    for level, share in expected.items():
        assert_share(np.mean(levels <= float(level)), min(share, 1.0), len(levels))


def test_integrating_the_joint_fiducial_is_exact_for_some_functions_only():
    quantities = {
        "m_plus_sigma": lambda v: v["mu"] + v["sigma"],
        "m_plus_sigma2": lambda v: v["mu"] + v["sigma"] ** 2,
    }
    truth = {"mu": 0.0, "sigma": 0.5}
    study = nf.coverage(nf.models.normal(), 0, truth, size=3, quantities=quantities)
    for name in quantities:
        assert_coverage(study, name, oracle(f"normal/coverage_{name}")[1]["coverage"])


def test_limits_for_a_squared_mean_miss_near_zero():
    cases = [oracle(name) for name in ORACLES if name.startswith("normal/coverage_m_squared")]
    study = nf.coverage(
        nf.models.linear(sigma=1),
        0,
        [{"beta": inputs["sqrt_n_times_m_over_sigma"]} for inputs, _ in cases],
        X=[[1.0]],
        quantities={"square": lambda v: v["beta"][0] ** 2},
        num_datasets=300,
        num_samples=2000,
    )
    for index, (_, values) in enumerate(cases):
        assert_coverage(study.isel(truth=index), "square", values["coverage"])


@pytest.mark.parametrize(("loss", "key"), [("relative", "loss13"), ("log", "loss14")])
def test_the_scaled_uniform_actions_have_their_reference_risks(loss, key):
    inputs, values = oracle("scaled_uniform/risks")
    rules = {
        "loss7": "squared",
        "loss13": "relative",
        "loss14": "log",
        "mle": lambda data: data["y"].max() / (1 + inputs["k"]),
        "midrange": lambda data: (data["y"].max() + data["y"].min()) / 2,
    }
    study = nf.frequentist_risk(
        nf.models.scaled_uniform(inputs["k"]),
        0,
        {"theta": 3.0},
        size=inputs["n"],
        var="theta",
        loss=loss,
        rules=rules,
        num_datasets=1000,
    )
    for rule, risks in values["risk_of_action"].items():
        assert_mean(study["loss"].sel({"method": rule}).values[None], risks[key])
