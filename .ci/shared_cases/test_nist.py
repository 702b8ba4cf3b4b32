"""NIST's hard data sets, through hand-written models. Their data are not in the repository."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import numpyro_fiducial as nf
from tests import equations as eq
from tests.support import assert_law, assert_quantiles, draws

CASES = json.loads((Path(__file__).parents[3] / "shared/reference/cases.json").read_text())


def test_filip():
    case = CASES["nist-filip"]
    X = np.array(case["data"]["x"])[:, None] ** np.arange(11)
    result = nf.FiducialModel(eq.regression).sample(0, X, case["data"]["y"])
    pairs = zip(case["expected"]["coef"], case["expected"]["se"], strict=True)
    for column, pair in enumerate(pairs):
        assert_law(draws(result, "beta")[..., column], stats.t(71, *pair))
    assert set(draws(result, "beta", "guarantees")) == {"exact"}


def test_numacc4():
    case = CASES["nist-numacc4"]
    result = nf.FiducialModel(eq.one_sample).sample(0, case["data"]["y"])
    for name, key in [("mu", "mean_ci95"), ("sigma", "sd_ci95")]:
        limits = dict(zip((0.025, 0.975), case["computed"][key], strict=True))
        assert_quantiles(draws(result, name), limits)


@pytest.mark.parametrize("start", ["start1", "start2", "default"])
def test_misra1a(start):
    case = CASES["nist-misra1a"]
    data, tolerance = case["data"], case["tolerance"]
    fn = functools.partial(eq.saturation, start=tuple(data.get(start, (1.0, 1.0))))
    result = nf.FiducialModel(fn).sample(0, data["x"], data["y"], num_samples=25_000)
    for index, name in enumerate(["top", "rate"]):
        error, values = case["expected"]["se"][index], draws(result, name)
        centre, ends = case["expected"]["coef"][index], case["computed"]["linearised_ci95"][index]
        assert abs(np.median(values) - centre) < tolerance["fiducial_median_in_se"] * error
        gaps = np.abs(np.quantile(values, [0.025, 0.975]) - ends)
        assert gaps.max() < tolerance["fiducial_interval_ends_in_se"] * error
