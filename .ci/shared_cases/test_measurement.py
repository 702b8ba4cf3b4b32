"""The GUM's examples H.1 and H.2, and Fieller's limits for a ratio of means."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import numpyro_fiducial as nf

CASES = json.loads((Path(__file__).parents[3] / "shared/reference/cases.json").read_text())
Z = stats.norm.isf(1e-5)


def assert_limits(limits, expected):
    assert tuple(limits) == pytest.approx(expected, abs=Z * limits.mcse)


def test_end_gauge():
    def length(ls, d0, d1, d2, alpha_s, d_alpha, d_theta, theta_bar, Delta):
        Delta = 2 * Delta - 1
        return ls + d0 + d1 + d2 - ls * (d_alpha * (theta_bar + half * Delta) + alpha_s * d_theta)

    case, stated, measured = CASES["gum-h1-end-gauge"], {}, {}
    for name, value, u, df, law in zip(*case["data"].values(), strict=True):
        if law == "t":
            measured[name] = {"mean": value, "se": u, "df": df}
        elif law == "uniform":
            stated[name] = dist.Uniform(value - 3**0.5 * u, value + 3**0.5 * u)
        elif law == "normal":
            stated[name] = dist.Normal(value, u)
        else:
            stated[name], half = dist.Beta(0.5, 0.5), 2**0.5 * u
    model = nf.models.measurement(length, **stated)
    result = model.sample(0, **measured, num_samples=25_000)
    row = model.report(result).loc["value"]
    assert row.value == pytest.approx(case["expected"]["l"], abs=case["tolerance"]["abs"])
    assert row.u == pytest.approx(case["computed"]["u_first_order"], rel=1e-6)
    # A Student input has the variance u² df / (df - 2), where the GUM counts u².
    extra = sum(2 * given["se"] ** 2 / (given["df"] - 2) for given in measured.values())
    squares = (result["posterior"]["value"].values - row.value) ** 2
    error = Z * squares.std() / squares.size**0.5
    assert squares.mean() == pytest.approx(
        case["computed"]["u_second_order"] ** 2 + extra, abs=error
    )


def test_impedance():
    def impedance(V, I, phi):  # noqa: E741
        return {"R": V * jnp.cos(phi) / I, "X": V * jnp.sin(phi) / I, "Z": V / I}

    case = CASES["gum-h2-impedance"]
    model = nf.models.measurement(impedance, joint=list(case["data"]))
    result = model.sample(0, **case["data"], num_samples=5000)
    report = model.report(result)
    assert list(report.value) == pytest.approx(case["computed"]["RXZ"], rel=1e-7)
    assert list(report.u) == pytest.approx(case["computed"]["u"], rel=1e-7)
    assert list(report.df) == pytest.approx([4] * 3)
    assert_limits(nf.interval(result, "R"), case["computed"]["R_ci95_t4"])
    # In an elliptical law, a correlation fixes how often two deviations have the same sign.
    signs = [np.sign(result["posterior"][name].values - report.value[name]) for name in "RXZ"]
    for (i, j), rho in zip([(0, 1), (0, 2), (1, 2)], case["computed"]["corr"], strict=True):
        expected = 2 / np.pi * np.arcsin(rho)
        assert (signs[i] * signs[j]).mean() == pytest.approx(expected, abs=Z / 20_000**0.5)


@pytest.mark.parametrize(("name", "level"), [("asat-fieller", 0.95), ("rat-weight-fieller", 0.9)])
def test_ratio_of_means(name, level):
    arms = CASES[name]["data"]["treated"], CASES[name]["data"]["control"]
    X = np.repeat(np.eye(2), [len(arm) for arm in arms], axis=0)
    result = nf.models.linear().sample(0, X, np.concatenate(arms), num_samples=5000)
    limits = nf.interval(result, lambda p: p["beta"][0] / p["beta"][1], level)
    assert_limits(limits, CASES[name]["expected"]["ci"])
