from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import as_key, check_aligned, check_count, check_probability, clean

VALUES = [1.0, 2.5, -4.0]


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        np.array,
        np.float32,
        np.ma.array,
        jnp.array,
        pl.Series,
        xr.DataArray,
        lambda v: jnp.array(v, jnp.bfloat16),
        lambda v: np.array(v, object),
        lambda v: [Decimal(x) for x in v],
        lambda v: [jnp.array(x) for x in v],
        lambda v: pd.Series(v, index=[7, 3, 3], dtype="Float64"),
    ],
)
def test_every_container_gives_the_same_fresh_array(make):
    given = make(VALUES)
    cleaned = clean("y", given)
    assert type(cleaned) is np.ndarray
    np.testing.assert_array_equal(cleaned, np.array(VALUES), strict=True)
    cleaned[0] = 9
    assert float(np.asarray(given)[0]) == 1


def test_types_are_kept():
    assert clean("k", np.int8([1, 2])).dtype == np.int64
    assert clean("k", [[True], [False]]).dtype == bool
    assert clean("k", np.complex64([1j])).dtype == np.complex128
    assert type(clean("k", np.int32(3))) is int
    assert clean("k", 0.1).shape == ()
    frame = pd.DataFrame({"a": [True, False], "b": [0.5, 2]})
    np.testing.assert_array_equal(clean("X", frame), [[1, 0.5], [0, 2]], strict=True)
    for static in (3, True, "text", None, len, dist.Normal()):
        assert clean("k", static) is static
    ragged = clean("k", {"a": [[1.0], [2.0, 3.0]]})
    assert [part.shape for part in ragged["a"]] == [(1,), (2,)]
    assert np.isinf(clean("k", [np.inf], finite=False))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0, np.nan], "`y` at position 1 is NaN"),
        (np.array([[1, 2], [np.inf, 3]]), r"position \(1, 0\) is infinite"),
        ([1.0, None], "position 1 is missing"),
        ([1.0, "2"], "position 1 is text"),
        (pd.Series([1, pd.NA], dtype="Int64"), "position 1 is .*missing"),
        (pd.Series([True, pd.NA], dtype="boolean"), "position 1 is .*missing"),
        (pl.Series([1, None]), "position 1 is .*missing"),
        (pd.Series(["a"]), "position 0 is text"),
        (np.ma.array([1, 2], mask=[0, 1]), "position 1 is masked"),
        ([np.ma.array([1, 2], mask=[0, 1])], "position 1 is masked"),
        (np.array(["2020-01-01"], "datetime64[D]"), "not numbers"),
        ([], "is empty"),
        (float("nan"), "`y` is NaN"),
        ({1.0, 2.0}, "is a set"),
    ],
)
def test_faulty_data_are_named_with_their_position(value, message):
    with pytest.raises(FiducialError, match=message):
        clean("y", value)


def test_shuffled_labels_are_ambiguous():
    x = pd.Series(VALUES)
    check_aligned({"x": x, "y": x + 1, "z": pd.Series(VALUES, index=[4, 5, 6]), "k": 3})
    for shuffled in (x.sort_values(), x.sort_values().to_xarray()):
        with pytest.raises(FiducialError, match="`x` and `y`"):
            check_aligned({"x": x, "y": shuffled})


@pytest.mark.parametrize("seed", [0, 7, -3, 2**31 - 1])
def test_seeds_and_keys_agree(seed):
    expected = np.asarray(jax.random.PRNGKey(seed))
    for key in (seed, np.int64(seed), jax.random.key(seed), jax.random.PRNGKey(seed)):
        np.testing.assert_array_equal(as_key(key), expected, strict=True)


def test_options_are_checked():
    assert check_count("n", 1e3) == 1000
    assert check_probability("level", np.float32(0.5)) == 0.5
    for bad in (0, 95, np.nan, "0.9", True):
        with pytest.raises(FiducialError, match="`level`"):
            check_probability("level", bad)
    for bad in (0, 2.5, True, None):
        with pytest.raises(FiducialError, match="`n`"):
            check_count("n", bad)
    for bad in (0.5, None, np.ones(2), [1, 2]):
        with pytest.raises(FiducialError, match="`rng_key`"):
            as_key(bad)
