"""Checks that the tests of the ready models share."""

import numpy as np
import pytest

import numpyro_fiducial as nf
from tests.support import ORACLES, Z, assert_quantiles, draws


def oracle(name):
    return ORACLES[name]["inputs"], ORACLES[name]["values"]


def general(model):
    """The same equation with none of the ready model's closed forms."""
    return nf.FiducialModel(model.fn)


def guarantee(idata, name):
    return idata["guarantees"][name].item()


def assert_limits(idata, name, quantiles):
    """Both the draws and the limits, which have no Monte Carlo error, fit {level: quantile}."""
    assert_quantiles(draws(idata, name), quantiles)
    for level, expected in quantiles.items():
        limit = nf.interval(idata, name, float(level), side="upper").high
        assert limit == pytest.approx(expected, rel=1e-8, abs=1e-9)


def assert_action(idata, name, loss, expected):
    decision = nf.decide(idata, name, loss=loss)
    assert np.abs(decision.action - expected) <= Z * decision.action_mcse + 1e-9 * np.abs(expected)
