"""The generalised extreme value and generalised Pareto models."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial.models.extremes import rounding_step
from tests.support import CASES, assert_law, draws
from tests.support_quadrature import assert_fiducial, assert_weighted, integrate

GEV, GPD = nf.models.gev(), nf.models.gpd(10)
PORT_PIRIE = CASES["port-pirie-gev"]


def gev_law(loc, shape, scale):
    return stats.genextreme(-shape, loc, scale)


def test_port_pirie():
    y = PORT_PIRIE["data"]["x"]
    result = GEV.derive(GEV.sample(0, y), level=nf.quantile(0.99))
    assert result["constant_data"]["resolution"].item() == pytest.approx(0.01)
    assert_fiducial(result, gev_law, y, ["loc", "shape"], ["scale"], half_width=0.005)
    law = gev_law(*(draws(result, name) for name in ("loc", "shape", "scale")))
    assert draws(result, "level") == pytest.approx(law.ppf(0.99))
    # The profile likelihood is another method, so it is only a yardstick.
    low, high = PORT_PIRIE["expected"]["level100_profile_ci95"]
    limits = nf.interval(result, "level")
    assert tuple(limits) == pytest.approx((low, high), abs=0.2 * (high - low))
    assert limits.guarantee == "approximate"


def test_tied_extremes_are_read_as_intervals():
    y = np.clip(np.round(PORT_PIRIE["data"]["x"], 1), 3.6, 4.4)
    result = GEV.sample(0, y)
    assert_fiducial(result, gev_law, y, ["loc", "shape"], ["scale"], half_width=0.05)


def test_exact_maxima_with_a_heavy_tail():
    y = gev_law(10, 0.2, 2).rvs(25, np.random.default_rng(0))
    result = GEV.sample(0, y)
    assert_fiducial(result, gev_law, y, ["loc", "shape"], ["scale"])
    future = draws(GEV.predict(1, result, size=1), "y", "posterior_predictive")[..., 0]
    law = gev_law(*(draws(result, name) for name in ("loc", "shape", "scale")))
    assert_law(law.cdf(future), stats.uniform())
    point = {"loc": 10, "scale": 2, "shape": 0.2}
    simulated = GEV.simulate(0, point, size=4000)["y"]
    assert_law(simulated[None], gev_law(10, 0.2, 2))


@pytest.mark.parametrize("shape", [-0.9, 0.3])
def test_peaks_even_where_the_likelihood_is_unbounded(shape):
    y = stats.genpareto(shape, 10, 2).rvs(12, np.random.default_rng(0))
    result, reach = GPD.sample(0, y), y.max() - 10
    scale, shape = draws(result, "scale"), draws(result, "shape")

    # These coordinates keep the largest value inside the support.
    def shape_at(log_scale, log_gap):
        return np.exp(log_gap) - np.exp(log_scale) / reach

    def law(log_scale, log_gap):
        return stats.genpareto(shape_at(log_scale, log_gap), 10, np.exp(log_scale))

    points, weights = integrate([np.log(scale), np.log(shape + scale / reach)], law, y)
    assert_weighted(np.log(scale), points[0], weights)
    assert_weighted(shape, shape_at(*points), weights)


def test_ties_at_a_recording_limit_are_not_rounding():
    y = gev_law(10, 0.2, 2).rvs(25, np.random.default_rng(0))
    y, below = np.maximum(y, 9.5), y < 9.5
    result = GEV.sample(0, y, left_censored=below)
    assert "resolution" not in result["constant_data"]
    assert_fiducial(result, gev_law, y, ["loc", "shape"], ["scale"], left=below)


def test_a_trend_in_the_maxima():
    X = pd.DataFrame({"level": 1.0, "year": np.arange(1990, 2020)})
    y = gev_law(0.1 * X.year.to_numpy(), 0.1, 1).rvs(30, np.random.default_rng(0))
    result = GEV.sample(0, y, X=X)
    beta, shape, scale = (draws(result, name) for name in ("beta", "shape", "scale"))

    def law(level, slope, shape, log_scale):
        return gev_law(level + slope * X.year.to_numpy(), shape, np.exp(log_scale))

    points, weights = integrate([beta[..., 0], beta[..., 1], shape, np.log(scale)], law, y)
    assert_weighted(beta[..., 1], points[1], weights)
    result = GEV.derive(result, level=nf.quantile(0.99, at={"X": [[1, 2030]]}))
    assert draws(result, "level") == pytest.approx(
        gev_law(beta @ [1, 2030], shape, scale).ppf(0.99)
    )


@pytest.mark.parametrize(
    ("y", "step"),
    [
        ([1.0, 2.5, 3.7], None),
        ([10, 10, 16, 25], 3),
        (np.float32([4.03, 4.03, 3.83, 3.65, 3.88]), 0.01),
        (np.array([1, 1, 3, 8]) * 25.4e-9, 25.4e-9),
        ([1, np.e, np.e, np.pi, 2**2.5], None),
    ],
)
def test_rounding_step(y, step):
    assert rounding_step(np.array(y, float)) == (step and pytest.approx(step, rel=1e-5))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (GEV, {"y": [1, 1, np.e, np.pi, 2**2.5]}, "resolution="),
        (GEV, {"y": [1, 2, 4, 7], "resolution": 0}, "resolution"),
        (GEV, {"y": [1, 2]}, "3 unknowns"),
        (GEV, {"y": [2, 2, 2, 2]}, "constant"),
        (GPD, {"y": [11, 9, 14, 12.5]}, "position 1"),
    ],
)
def test_refusals(model, arguments, message):
    with pytest.raises(nf.FiducialError, match=message):
        model.sample(0, **arguments)
