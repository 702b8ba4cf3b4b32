"""Many data sets in one call."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial.fitting.calls import make_call
from numpyro_fiducial.many.padding import pad
from tests.support import assert_law, draws
from tests.test_model import counted_compilations


def line(x, y):
    a, b = numpyro.param("a", 0.0), numpyro.param("b", 0.0)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    with numpyro.plate("point", len(x)):
        fitted = numpyro.deterministic("fitted", a + b * x)
        numpyro.sample("y", dist.Normal(fitted, sigma), obs=y)


def lines(sizes):
    generator = np.random.default_rng(sizes)
    designs = {f"well {i}": generator.normal(i, 1, size) for i, size in enumerate(sizes)}
    return {k: {"x": x, "y": 2 * x + generator.normal(size=len(x))} for k, x in designs.items()}


def test_many_sizes_share_one_compilation_and_match_least_squares():
    model, datasets = nf.FiducialModel(line), lines([6, 9, 14, 30])
    idata = model.sample_many(0, datasets)
    assert idata["posterior"]["fitted"].dims == ("chain", "draw", "dataset", "point")
    for label, data in datasets.items():
        fit, size = stats.linregress(data["x"], data["y"]), len(data["x"])
        own = idata["posterior"].sel(dataset=label)
        assert_law(own["b"].values, stats.t(size - 2, fit.slope, fit.stderr))
        assert_law(own["a"].values, stats.t(size - 2, fit.intercept, fit.intercept_stderr))
        assert np.isfinite(own["fitted"][..., :size]).all()
        assert np.isnan(own["fitted"][..., size:]).all()
        observed = idata["observed_data"]["y"].sel(dataset=label).dropna("point")
        np.testing.assert_array_equal(observed, data["y"])
    assert list(nf.interval(idata, "b").guarantee) == ["exact"] * 4
    assert list(idata["fits"]["num_observed"]) == [6, 9, 14, 30]

    with counted_compilations() as count:
        more = model.sample_many(1, lines([6 + i % 25 for i in range(40)]))
    assert not count
    assert nf.interval(more, "b").low.shape == (40,)


def test_a_failed_set_is_reported_and_the_others_keep_their_laws(tmp_path):
    samples = {"a": [1.0, 2.5, 2.0], "flat": [4, 4, 4], "gap": [1, None, 2], "b": [9, 7, 12]}
    with pytest.warns(nf.FiducialWarning, match=r"2 of 4 data sets failed.*'flat', 'gap'"):
        idata = nf.models.normal().sample_many(0, {k: {"y": y} for k, y in samples.items()})
    limits = nf.interval(idata, "mu")
    for position, y in ((0, samples["a"]), (3, samples["b"])):
        law = stats.t(2, np.mean(y), stats.sem(y))
        assert (limits.low[position], limits.high[position]) == pytest.approx(law.interval(0.95))
        assert_law(draws(idata, "mu")[..., position], law)
    assert np.isnan(limits.low[1:3]).all()
    assert np.isnan(draws(idata, "mu")[..., 1:3]).all()
    first, flat, gap, last = idata["fits"]["failure"].values
    assert first == last == ""
    assert "constant" in flat
    assert "position 1" in gap
    idata.to_netcdf(tmp_path / "many.nc")
    saved = nf.results.arviz().from_netcdf(tmp_path / "many.nc")
    np.testing.assert_array_equal(nf.interval(saved, "mu").low, limits.low)


def test_counts_with_a_shared_argument():
    counts = [0, 3, 12]
    idata = nf.models.binomial().sample_many(0, [{"y": y} for y in counts], trials=12)
    expected = [tuple(stats.binomtest(y, 12).proportion_ci()) for y in counts]
    np.testing.assert_allclose(np.transpose(list(nf.interval(idata, "p"))), expected, atol=1e-9)
    assert idata["bounds"]["p"].dims == ("chain", "draw", "dataset", "end")


@pytest.mark.parametrize(
    ("datasets", "message"),
    [({}, "must be a dict"), ({"a": [1, 2]}, "must be a dict"), ({"a": {"y": [1]}}, "No data set")],
)
def test_mistakes_are_refused(datasets, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.models.normal().sample_many(0, datasets)


def pads(mean):
    def model(x, y):
        b = numpyro.param("b", jnp.zeros(2))
        numpyro.sample("y", dist.StudentT(4.0, mean(x, b), 1.0), obs=y)

    with jax.enable_x64(True):
        return pad(model, make_call(model, (np.arange(7.0), np.ones(7)), {})) is not None


@pytest.mark.parametrize(
    "mean",
    [
        lambda x, b: b[0] * jnp.exp(-b[1] * x**2),
        lambda x, b: jnp.column_stack([jnp.ones_like(x), x]) @ b,
        lambda x, b: b[(x > 3).astype(int)],
        lambda x, b: b[0] + jnp.where(x > 2, jax.nn.softplus(b[1]), 0.0) * jnp.arange(len(x)),
    ],
)
def test_rows_that_stand_alone_are_padded(mean):
    assert pads(mean)


@pytest.mark.parametrize(
    "covariate",
    [
        lambda x: x - x.mean(),
        lambda x: x / len(x),
        lambda x: x / jnp.ones_like(x).sum(),
        lambda x: x - x[-1],
        lambda x: x[::-1],
        lambda x: jnp.sort(x),
        lambda x: jnp.roll(x, 1),
        lambda x: jnp.cumsum(x, axis=0)[::-1],
        lambda x: jnp.linspace(0, 1, len(x)),
        lambda x: np.linspace(0, 1, len(x)),
        lambda x: x * np.arange(7),
        lambda x: x[x.astype(int) - 1],
        lambda x: x * np.array([len(x), 1.0])[:1],
        lambda x: x if len(x) > 10 else -x,
        lambda x: x ** len(x),
        lambda x: jnp.stack([x, -x], axis=1).reshape(2, -1)[1],
    ],
)
def test_rows_that_depend_on_the_others_are_not(covariate):
    assert not pads(lambda x, b: b[0] + b[1] * covariate(x))
