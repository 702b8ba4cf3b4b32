"""Published results that the ready models must reproduce."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import numpyro_fiducial as nf

CASES = json.loads((Path(__file__).parents[3] / "shared/reference/cases.json").read_text())


def case(name):
    return (CASES[name][part] for part in ("data", "expected", "tolerance"))


def centres_and_errors(idata, name, df):
    low, high = map(np.asarray, nf.interval(idata, name))
    return (low + high) / 2, (high - low) / 2 / stats.t.ppf(0.975, df)


def test_filip():
    data, expected, tolerance = case("nist-filip")
    idata = nf.models.linear().sample(0, X=np.vander(data["x"], 11, increasing=True), y=data["y"])
    found = centres_and_errors(idata, "beta", len(data["y"]) - 11)
    np.testing.assert_allclose(found, [expected["coef"], expected["se"]], rtol=tolerance["rel"])


def test_numacc4():
    data, expected, tolerance = case("nist-numacc4")
    idata, df = nf.models.normal().sample(0, **data), len(data["y"]) - 1
    assert centres_and_errors(idata, "mu", df)[0] == pytest.approx(
        expected["mean"], abs=tolerance["mean_abs"], rel=0
    )
    limits = expected["sd"] * np.sqrt(df / stats.chi2.isf([0.025, 0.975], df))
    np.testing.assert_allclose(tuple(nf.interval(idata, "sigma")), limits, rtol=tolerance["sd_rel"])


def test_kim_cohen_table():
    data, expected, tolerance = case("kim-cohen-table")
    angle = np.radians(data["angle_degrees"])
    se = [np.sin(angle), np.cos(angle)]
    idata = nf.models.behrens_fisher().sample(0, mean=[0, 0], se=se, df=data["df"])
    limit = nf.interval(idata, "delta", side="upper").high
    assert limit == pytest.approx(expected["quantile"], abs=tolerance["abs"])


def test_pumps():
    data, expected, tolerance = case("pumps-garwood")
    idata = nf.models.poisson().sample(0, exposure=data["exposure"], y=data["failures"])
    limits = np.transpose(tuple(nf.interval(idata, "rate")))
    np.testing.assert_allclose(limits, expected["ci95"], rtol=tolerance["rel"])


def test_law_school():
    data, expected, tolerance = case("law-school")
    limits = tuple(nf.interval(nf.models.correlation().sample(0, **data), "rho"))
    np.testing.assert_allclose(limits, expected["ci"], atol=tolerance["against_peer_abs"])


def test_thermometer():
    data, expected, tolerance = case("gum-h3-thermometer")
    model, X = nf.models.linear(), np.vander(np.subtract(data["t"], 20), 2, increasing=True)
    idata = model.derive(
        model.sample(0, X=X, y=data["b"]), b30=nf.quantile(0.5, at={"X": [[1, 10]]})
    )
    centres, errors = centres_and_errors(idata, "beta", expected["df"])
    exact = [expected[name] for name in ("y1", "y2", "u_y2")]
    np.testing.assert_allclose([*centres, errors[1]], exact, rtol=tolerance["long_values_rel"])
    rounded = np.ravel(centres_and_errors(idata, "b30", expected["df"]))
    np.testing.assert_allclose(
        rounded, [expected["b30"], expected["u_b30"]], atol=tolerance["rounded_values_abs"]
    )
