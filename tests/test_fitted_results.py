"""Fitted results of every kind in ArviZ, in netCDF, and from any container of data.

`python -m tests.test_fitted_results` writes the saved results of a new format version. Keep the
files of earlier versions: they must still open.
"""

import functools
from pathlib import Path

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial import results
from tests.support import assert_share

SAVED = Path(__file__).parent / "saved"
X, Y = np.arange(1.0, 7.0), np.array([2.0, 1.0, 4.0, 3.0, 7.0, 6.0])


def shift(y=None):
    with numpyro.handlers.scope(prefix="lab"):
        nf.observe("y", numpyro.param("mu", 0.0) + numpyro.sample("u", dist.Normal()), obs=y)


def growth(x, y=None):
    rate = numpyro.param("rate", 0.1)
    with numpyro.plate("x", len(x)):
        nf.observe("y", jnp.exp(rate * x) + numpyro.sample("u", dist.Normal()), obs=y)


KINDS = {
    "simple": (nf.FiducialModel(shift), {"y": 3.0}, "lab/mu"),
    "conditional": (nf.models.normal(), {"y": Y}, "mu"),
    "generalized": (nf.FiducialModel(growth), {"x": X, "y": Y}, "rate"),
    "selected": (nf.models.linear(), {"X": np.c_[X, 2 * X, np.ones(6)], "y": Y}, "sigma"),
    "set-valued": (nf.models.binomial(), {"trials": 10, "y": 3}, "p"),
}


@functools.cache
def fit(kind):
    model, data, _ = KINDS[kind]
    return model.sample(0, num_samples=200, num_chains=2, **data)


def tail_beyond(kind, low):
    """The true probability below `low`, by a route that does not use the library."""
    if kind == "generalized":
        rate = np.linspace(0, 0.6, 6001)[:, None]
        mean = np.exp(rate * X)
        density = stats.norm.pdf(Y - mean).prod(axis=1) * np.linalg.norm(X * mean, axis=1)
        return density[rate[:, 0] < low].sum() / density.sum()
    if kind == "selected":
        return stats.chi2(4).sf(np.polyfit(X, Y, 1, full=True)[1][0] / low**2)
    laws = {
        "simple": stats.norm(3),
        "conditional": stats.t(5, Y.mean(), stats.sem(Y)),
        "set-valued": stats.beta(3, 8),
    }
    return laws[kind].cdf(low)


# ArviZ 0.23's own plotting code makes a call that Matplotlib 3.11 deprecates.
@pytest.mark.filterwarnings("ignore:Passing a dict or None as alias_mapping")
@pytest.mark.parametrize("kind", KINDS)
def test_results_work_in_arviz_and_survive_netcdf(kind, tmp_path):
    idata, name = fit(kind), results.stored_name(KINDS[kind][2])
    assert idata["posterior"].attrs["fiducial_kind"] == kind
    assert name in az.summary(idata).index
    assert az.ess(idata)[name] > 100
    assert az.rhat(idata)[name] < 1.05
    az.plot_trace(idata, var_names=[name])
    plt.close("all")
    idata.to_netcdf(tmp_path / "fit.nc")
    copy = az.from_netcdf(tmp_path / "fit.nc")
    assert results.read_attrs(copy) == results.read_attrs(idata)
    pd.testing.assert_frame_equal(nf.summary(copy), nf.summary(idata))


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.nc")), ids=lambda path: path.stem)
def test_saved_results_open(path):
    kind, version = path.stem.rsplit("_v", 1)
    idata = az.from_netcdf(path)
    attrs = results.read_attrs(idata)
    assert (attrs["fiducial_kind"], attrs["format_version"]) == (kind, int(version))
    limit = nf.interval(idata, KINDS[kind][2], 0.8, "lower")
    guarantee = {"generalized": "approximate", "set-valued": "conservative"}.get(kind, "exact")
    assert limit.guarantee == guarantee
    if limit.mcse:
        assert_share(
            tail_beyond(kind, limit.low), 0.2, min(400, nf.summary(idata)["ess_bulk"].min())
        )
    else:
        assert tail_beyond(kind, limit.low) == pytest.approx(0.2)
    if kind == "selected":
        with pytest.raises(nf.FiducialError, match="unidentified"):
            nf.interval(idata, lambda v: v["beta"][0] + v["beta"][1])
        assert np.isfinite(nf.interval(idata, lambda v: v["beta"][0] + 2 * v["beta"][1]).low)


def test_every_kind_is_saved_in_the_present_format():
    assert all((SAVED / f"{kind}_v{results.FORMAT_VERSION}.nc").exists() for kind in KINDS)


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.int32,
        np.float32,
        jnp.array,
        pl.Series,
        xr.DataArray,
        lambda values: [int(value) for value in values],
        lambda values: pd.Series(values, index=[9, 3, 5, 1, 1, 0]),
    ],
)
@pytest.mark.parametrize("kind", ["conditional", "generalized"])
def test_any_container_gives_the_same_fit(kind, container):
    model, data, name = KINDS[kind]
    given = {key: container(values) for key, values in data.items()}
    idata = model.sample(0, num_samples=200, num_chains=2, **given)
    np.testing.assert_allclose(idata["posterior"][name], fit(kind)["posterior"][name], rtol=1e-9)


if __name__ == "__main__":
    for kind in KINDS:
        fit(kind).to_netcdf(SAVED / f"{kind}_v{results.FORMAT_VERSION}.nc")
