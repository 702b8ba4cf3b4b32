"""The ready models for points in the plane."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import numpyro_fiducial as nf
from tests.support import assert_law, assert_mean, assert_quantiles, draws
from tests.support_models import assert_action, assert_limits, general, guarantee, oracle

POINTS = oracle("binormal/four_points")[0]


def test_the_four_points():
    values = oracle("correlation/four_points")[1]
    idata = nf.models.correlation().sample(0, **POINTS)
    assert_limits(idata, "rho", values["quantiles"])
    assert_action(idata, "rho", "absolute", values["quantiles"]["0.5"])
    assert_action(idata, "rho", "squared", values["mean"])
    assert guarantee(idata, "rho") == "exact"


@pytest.mark.parametrize("name", ["n3_r0", "n3_r0.9999", "n10_r-0.9999", "n1000_r0.5"])
def test_correlation_from_r_and_n(name):
    inputs, values = oracle(f"correlation/{name}")
    idata = nf.models.correlation().sample(0, r=inputs["r"], n=inputs["n"])
    assert_limits(idata, "rho", values["quantiles"])


def test_three_points_are_enough():
    idata = nf.models.correlation().sample(0, x=[1, 2, 4], y=[1.5, 1.9, 4.4])
    assert tuple(nf.interval(idata, "rho")) == pytest.approx((-0.516347, 0.998914), abs=1e-6)


def test_elfvings_equation_gives_the_sample_correlation():
    model, generator = nf.models.correlation(), np.random.default_rng(0)
    simulated = [model.simulate(seed, {"rho": 0.6}, n=4)["r"] for seed in range(300)]
    u, v = generator.normal(size=(2, 20_000, 4))
    direct = stats.pearsonr(u, 0.6 * u + 0.8 * v, axis=1).statistic
    assert stats.ks_2samp(simulated, direct).pvalue > 2e-5


@pytest.mark.parametrize("regress", ["y_on_x", "x_on_y"])
def test_gaussian_plane_matches_reference(regress):
    table = oracle("binormal/four_points")[1]["quantiles"]
    first, second = "xy" if regress == "y_on_x" else "yx"
    idata = nf.models.plane(regress=regress).sample(0, **{first: POINTS["x"], second: POINTS["y"]})
    for key in table["0.5"]:
        name = {"residual_sd": "sigma"}.get(key, key.replace("_x", f"_{first}"))
        assert_limits(idata, name, {level: row[key] for level, row in table.items()})
        assert guarantee(idata, name) == "exact"
    assert guarantee(idata, f"mu_{second}") == guarantee(idata, f"sigma_{second}") == "approximate"


@pytest.mark.parametrize(
    ("regress", "expected"), [("y_on_x", (5.6484, 5.5851)), ("x_on_y", (5.7026, 5.5309))]
)
def test_the_two_regressions_give_priors_20_and_19(regress, expected):
    idata = nf.models.plane(regress=regress).sample(0, num_samples=20_000, **POINTS)
    for name, value in zip(("sigma_x", "sigma_y"), expected, strict=True):
        assert_mean(np.log(draws(idata, name)), value)


def test_other_noise_separates_into_a_sample_and_a_regression():
    x, y = np.array([0.8, -1.3, 0.4, 1.7, -0.6, 2.9]), np.array([0.5, -0.7, 1.4, 1.1, -0.9, 1.6])
    idata = nf.models.plane((dist.Exponential(), dist.Normal())).sample(0, x=x, y=y)
    line = stats.linregress(x, y)
    assert_law((x - x.min()).sum() / draws(idata, "sigma_x"), stats.gamma(5))
    assert_law(draws(idata, "slope"), stats.t(4, line.slope, line.stderr))
    assert_law(draws(idata, "intercept"), stats.t(4, line.intercept, line.intercept_stderr))
    assert [guarantee(idata, name) for name in ("rho", "intercept")] == ["exact", "exact"]


def test_points_are_simulated_from_either_form():
    model = nf.models.plane(regress="x_on_y")
    moments = {"mu_x": 7.0, "mu_y": 1.0, "sigma_x": 5.0, "sigma_y": 2.0, "rho": 0.8}
    line = {"mu_y": 1.0, "sigma_y": 2.0, "slope": 2.0, "intercept": 5.0, "sigma": 3.0}
    first, second = (model.simulate(0, params, size=3) for params in (moments, line))
    np.testing.assert_allclose(first["x"], second["x"])


def test_one_point_with_known_scales_is_simple():
    model = nf.models.plane(known={"sigma_x": 2, "sigma_y": 3, "rho": 0.6})
    idata = model.sample(0, x=[1.0], y=[5.0])
    assert idata["posterior"].attrs["fiducial_kind"] == "simple"
    assert set(idata["posterior"].data_vars) == {"mu_x", "mu_y", "intercept"}
    assert_law(draws(idata, "mu_y"), stats.norm(5, 3))
    assert_mean((draws(idata, "mu_x") - 1) * (draws(idata, "mu_y") - 5), 3.6)


def test_a_known_intercept_gives_the_line_through_it():
    x, y = (np.array(POINTS[name], float) for name in "xy")
    idata = nf.models.plane(known={"intercept": 0}).sample(0, x=x, y=y)
    slope = x @ y / (x @ x)
    error = np.linalg.norm(y - slope * x) / np.sqrt(3 * x @ x)
    assert_law(draws(idata, "slope"), stats.t(3, slope, error))


@pytest.mark.parametrize("given", "xy")
def test_basu_matches_reference(given):
    inputs, values = oracle("basu/n5")
    assert_limits(nf.models.basu(given).sample(0, **inputs), "rho", values[f"given_{given}"])


def test_equal_variance_matches_reference():
    inputs, values = oracle("equal_variance/n5")
    model = nf.models.equal_variance()
    assert_limits(model.sample(0, **inputs), "rho", values["quantiles"])
    assert_quantiles(draws(general(model).sample(0, **inputs), "rho"), values["quantiles"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.models.correlation().sample(0, x=[1, 4], y=[2, 9]), "three points"),
        (lambda: nf.models.correlation().sample(0, x=[1, 2, 4], y=[0.3, 0.6, 1.2]), "line"),
        (lambda: nf.models.correlation().sample(0, x=[1, 2, 4], y=[0.1, 0.1, 0.1]), "constant"),
        (lambda: nf.models.correlation().sample(0, x=[1, 2, 4], y=[1, 2]), "shape"),
        (lambda: nf.models.correlation().sample(0, r=1.2, n=5), "between"),
        (lambda: nf.models.correlation().sample(0, r=0.2), "`n`"),
        (lambda: nf.models.plane().sample(0, x=[1, 2, 4], y=[0.3, 0.6, 1.2]), "line"),
        (lambda: nf.models.plane(known={"rho": 0.5, "slope": 1}), "`known`"),
        (lambda: nf.models.plane(known={"sigma_x": 0}), "`sigma_x`"),
        (lambda: nf.models.plane(noise=dist.Normal), "`noise`"),
        (lambda: nf.models.basu().sample(0, x=[0.5, -1.0], y=[0.9, -1.4]), "two roots or none"),
        (lambda: nf.models.equal_variance().sample(0, x=[1, 2], y=[1, 2]), "equal"),
    ],
)
def test_requests_without_an_answer_are_refused(call, message):
    with pytest.raises(nf.FiducialError, match=message):
        call()
