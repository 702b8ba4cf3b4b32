import arviz as az
import numpy as np
import pandas as pd
import pytest

from numpyro_fiducial import results
from numpyro_fiducial.errors import FiducialError

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=(2, 50, *shape))


def awkward():
    groups = {
        "posterior": {"a/mu": normal(), "group": normal(3), "cov": normal(3, 3), "end": normal()},
        "observed_data": {"y": np.arange(4.0), "r": np.array(0.5), "z": np.array([1 + 2j, 3])},
        "constant_data": {"mask": np.array([True, False]), "n": np.array(3)},
        "sample_stats": {"on_boundary": normal() > 0},
        "guarantees": {"a/mu": np.array("exact"), "group": np.array(["exact"] * 3)},
        "laws": {"a/mu": np.array(["", "{}"]), "group": np.array([""] * 3)},
        "moments": {"end": np.array([-np.inf, np.nan])},
        "bounds": {"group": normal(3, 2)},
        "alternatives": {"a/mu": np.zeros((1, 5))},
        "noise": {},
    }
    result = results.build(
        groups,
        dims={"group": ["group"], "cov": ["s/k", "s/k"], "y": [None]},
        coords={"group": pd.Index(["x", "y", "z"]), "s/k": [(1, 2), None, "c"]},
        attrs={"seed": 2**63 + 1, "flag": True, "nothing": None, "table": {"a": np.ones(1)}},
        variable_attrs={"guarantees": {"a/mu": {"reason": "why"}}},
    )
    return groups, result


def test_awkward_names_and_values_survive_netcdf(tmp_path):
    groups, result = awkward()
    result.to_netcdf(tmp_path / "fit.nc")
    for copy in (result, az.from_netcdf(tmp_path / "fit.nc")):
        for group, arrays in groups.items():
            found = results.read(copy, group)
            assert list(found) == list(arrays)
            for name, array in arrays.items():
                np.testing.assert_array_equal(found[name], array, strict=array.dtype.kind != "U")
        assert results.read_attrs(copy, "guarantees", "a/mu") == {"reason": "why"}
        assert results.read_attrs(copy)["format_version"] == 1
        assert results.read_attrs(copy)["seed"] == 2**63 + 1
        assert list(results.read_coords(copy)["group_dim"]) == ["x", "y", "z"]
        assert results.read_dims(copy)["cov"] == ["s.k", "s.k_bis"]
        assert results.read_dims(copy, "laws")["a/mu"] == []
        assert "group[x]" in az.summary(copy).index


def test_extend_leaves_its_input_alone():
    _, result = awkward()
    more = results.extend(
        result,
        {"posterior": {"new": normal(3)}, "guarantees": {"new": np.array(["exact"] * 3)}},
        dims={"new": ["group_dim"]},
    )
    more["posterior"].attrs["seed"] = 0
    assert "new" not in results.read(result, "posterior")
    assert results.read_attrs(result)["seed"] == 2**63 + 1
    assert list(more["posterior"]["new"]["group_dim"].values) == ["x", "y", "z"]
    assert results.read_attrs(more, "guarantees", "a/mu") == {"reason": "why"}


def test_predictions_may_have_other_sizes_than_the_data():
    options = {"dims": {"y": ["row"], "fit": ["row"]}, "coords": {"row": list("abcd")}}
    result = results.build(
        {
            "posterior": {"fit": normal(4)},
            "observed_data": {"y": np.ones(4)},
            "guarantees": {"fit": np.array(["exact"] * 4)},
        },
        **options,
    )
    added = {"posterior_predictive": {"y": normal(2)}, "guarantees": {"y": np.array(["exact"] * 2)}}
    more = results.extend(result, added, **options)
    assert list(more["posterior_predictive"]["y"]["row"].values) == [0, 1]


def test_results_share_no_state():
    first, second = (results.build({"posterior": {"a": normal()}}) for _ in range(2))
    first["posterior"]["draw"].attrs["note"] = "mine"
    assert not second["posterior"]["draw"].attrs


@pytest.mark.parametrize(
    ("posterior", "options", "message"),
    [
        ({"draw": normal()}, {}, "reserves"),
        ({"a/b": normal(), "a.b": normal()}, {}, "Rename"),
        ({"a": normal()}, {"dims": {"a": ["k"]}}, "whose shape"),
        ({"a": normal(2), "b": normal(3)}, {"dims": {"a": ["k"], "b": ["k"]}}, "size 3 in `b`"),
        ({"a": normal(2)}, {"dims": {"a": ["k"]}, "coords": {"k": [1]}}, "1 labels for `k`"),
    ],
)
def test_labels_that_cannot_fit_are_refused(posterior, options, message):
    with pytest.raises(FiducialError, match=message):
        results.build({"posterior": posterior}, **options)


def test_only_results_of_a_known_format_are_read():
    with pytest.raises(FiducialError, match="must be a result"):
        results.read({"a": 1}, "posterior")
    future = results.build({"posterior": {"a": normal()}}, attrs={"format_version": 2})
    with pytest.raises(FiducialError, match="Upgrade"):
        results.read(future, "posterior")
