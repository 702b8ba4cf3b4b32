"""Tolerance limits against ISO 16269-6 and CMH-17."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import numpyro_fiducial as nf

CASES = json.loads((Path(__file__).parents[3] / "shared/reference/cases.json").read_text())
Z = stats.norm.isf(1e-5)


def test_two_sided_factors():
    case, model = CASES["iso16269-6-factors"], nf.models.normal()
    for size, content, level, factor in zip(
        *case["data"].values(), case["expected"]["k"], strict=True
    ):
        y = stats.zscore(np.arange(size), ddof=1)
        limits = model.tolerance_interval(model.sample(0, y=y), content, level)
        assert tuple(limits) == pytest.approx((-factor, factor), abs=case["tolerance"]["abs"])
        assert (limits.mcse, limits.guarantee) == (0, "exact")


@pytest.mark.parametrize("family", ["normal", "lognormal"])
def test_normal_basis_values(family):
    case, model = CASES["cmh17-normal-basis"], getattr(nf.models, family)()
    idata = model.sample(0, y=case["data"]["strength"])
    for basis, content in (("B", 0.9), ("A", 0.99)):
        limit = model.tolerance_interval(idata, content, side="lower")
        name = f"{family}_{basis}"
        assert limit.low == pytest.approx(case["expected"][name], rel=case["tolerance"]["rel"])
        assert limit.low == pytest.approx(case["computed"][name], rel=1e-7)
        assert (limit.mcse, limit.guarantee) == (0, "exact")


def test_weibull_basis_values():
    case, model = CASES["cmh17-weibull-basis"], nf.models.weibull()
    idata = model.sample(0, y=case["data"]["strength"], num_samples=25_000)
    for name, content in (("q0.1_lower95", 0.9), ("q0.01_lower95", 0.99)):
        limit = model.tolerance_interval(idata, content, side="lower")
        assert limit.low == pytest.approx(case["expected"][name], abs=Z * limit.mcse)
        assert limit.mcse < 2e-3 * limit.low and limit.guarantee == "exact"
