"""Measurement equations, and inverse calibration against Fieller."""

import math

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from tests.support import CASES, assert_law, assert_quantiles, draws

VOLTS = np.array([10.02, 9.98, 10.01, 10.03, 9.95])


def test_two_measured_inputs_give_behrens_fisher():
    model = nf.models.measurement(lambda a, b, k: k * (a - b))
    result = model.sample(0, a=VOLTS, b={"mean": 9.0, "se": 0.02, "df": 3}, k=2)
    errors = np.array([stats.sem(VOLTS), 0.02])
    t = np.random.default_rng(0).standard_t([4, 3], (10**6, 2))
    other = 2 * (VOLTS.mean() - 9 + t @ errors)
    assert_quantiles(draws(result, "value"), {p: np.quantile(other, p) for p in (0.025, 0.5, 0.9)})

    row = model.report(result).loc["value"]
    df = (errors**2).sum() ** 2 / (errors**4 / [4, 3]).sum()
    expected = 2 * (VOLTS.mean() - 9), 2 * np.hypot(*errors), df
    assert (row.value, row.u, row.df) == pytest.approx(expected)
    assert (row.low, row.high) == tuple(nf.interval(result, "value"))
    assert row.guarantee == "approximate"
    assert model.budget(result)["value"].to_dict() == pytest.approx({"a": 2 * errors[0], "b": 0.04})


def test_stated_laws():
    box = dist.Uniform(5e7, 5e7 + 1)
    model = nf.models.measurement(lambda a, b: {"total": a + b}, a=box, b=box)
    result = model.sample(0)
    assert_law(draws(result, "total"), stats.triang(0.5, 1e8, 2))
    row = model.report(result).loc["total"]
    assert (row.value - 1e8, row.u, row.df) == pytest.approx((1, 6**-0.5, np.inf))


def test_joint_readings_give_the_paired_t():
    after = VOLTS + np.array([0.011, 0.009, 0.012, 0.010, 0.007])
    model = nf.models.measurement(lambda a, b: b - a, joint=["a", "b"])
    result, change = model.sample(0, a=VOLTS, b=after), after - VOLTS
    assert_law(draws(result, "value"), stats.t(4, change.mean(), stats.sem(change)))
    row = model.report(result).loc["value"]
    assert (row.u, row.df) == pytest.approx((stats.sem(change), 4))
    assert row.guarantee == "exact"


@pytest.mark.parametrize(
    ("equation", "data", "message"),
    [
        (lambda a, b: a + b, {"a": VOLTS}, "'b'"),
        (lambda a: a, {"a": VOLTS, "c": 1}, "'c'"),
        (lambda a: a, {"a": [1.0]}, "at least 2"),
        (lambda a: a, {"a": [2, 2, 2]}, "constant"),
        (lambda a: a, {"a": {"mean": 1, "se": 1}}, "`df`"),
        (lambda a: a, {"a": dist.Normal()}, "State the law"),
        (lambda a: math.cos(a), {"a": VOLTS}, "jax.numpy"),
        (lambda a: (a, a), {"a": VOLTS}, "one number"),
    ],
)
def test_refusals(equation, data, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.models.measurement(equation).sample(0, **data)


def test_inverse_calibration_is_fieller():
    def calibration(x, y, reading):
        a, b = numpyro.param("a", 0.0), numpyro.param("b", 1.0)
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        with numpyro.plate("standard", len(x)):
            nf.observe("y", a + b * x + sigma * numpyro.sample("u", dist.Normal()), obs=y)
        error = sigma * numpyro.sample("u_reading", dist.Normal())
        numpyro.deterministic("amount", (reading - error - a) / b)

    x, y = (np.array(CASES["nist-norris"]["data"][name][:6]) for name in "xy")
    result = nf.FiducialModel(calibration).sample(0, x, y, 1000.0)
    fit, squares = stats.linregress(x, y), len(x) * x.var()
    expected = {}
    for tail in (0.005, 0.025, 0.2):
        # Fieller: (reading - a - b x)² = t² s² (1 + 1/n + (x - mean)² / squares).
        bound, offset = (stats.t(4).isf(tail) * fit.stderr) ** 2, 1000.0 - y.mean()
        constant = offset**2 - bound * squares * (1 + 1 / len(x))
        roots = np.roots([fit.slope**2 - bound, -2 * fit.slope * offset, constant])
        expected[tail], expected[1 - tail] = x.mean() + np.sort(roots)
    assert_quantiles(draws(result, "amount"), expected)
