"""Coverage studies, against closed forms, SciPy and published figures."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from tests.support import FALSE_ALARM, ORACLES, Z, assert_share

NORMAL = nf.models.normal()
STANDARD = {"mu": 0.0, "sigma": 1.0}


def assert_nominal(study, **where):
    shares = study.coverage.sel({"method": "fiducial"}).sel(**where)
    levels = shares.level.broadcast_like(shares)
    for share, level in zip(shares.values.flat, levels.values.flat, strict=True):
        assert_share(share, level, study.sizes["dataset"])


def student(data, level):
    y = data["y"]
    return {"mu": stats.t.interval(level, len(y) - 1, y.mean(), stats.sem(y))}


def test_exact_limits_cover_and_are_students():
    study = nf.coverage(
        NORMAL, 0, STANDARD, size=3, num_datasets=500, levels=[0.3, 0.95], rivals=[student]
    )
    assert_nominal(study)
    assert (study.uniformity.sel({"method": "fiducial"}) > FALSE_ALARM).all()
    assert list(study.guarantee) == ["exact", "exact"]
    assert not study.failed.any()
    mu = study.sel(quantity="mu")
    for name in ("low", "high", "width"):
        np.testing.assert_allclose(*mu[name], rtol=1e-9)
    assert study.coverage.sel({"method": "student"}).sel(quantity="sigma").isnull().all()
    np.testing.assert_allclose(mu.mcse, np.sqrt(mu.coverage * (1 - mu.coverage) / 500))


def test_an_inexact_quantity_covers_as_quadrature_says():
    quantities = {"spread": lambda v: v["mu"] + v["sigma"] ** 2, "tenth": nf.quantile(0.1)}
    truth = {"mu": 1.0, "sigma": 0.5}
    study = nf.coverage(
        NORMAL, 1, truth, size=3, num_datasets=4000, levels=[0.05, 0.5, 0.95], quantities=quantities
    )
    for level, share in ORACLES["normal/coverage_m_plus_sigma2"]["values"]["coverage"].items():
        found = study.coverage.sel(quantity="spread", level=float(level), side="upper")
        assert_share(found.item(), share, 4000)
    assert_nominal(study, quantity="tenth")
    assert list(study.guarantee) == ["approximate", "exact"]
    assert study.uniformity.sel(quantity="spread") < FALSE_ALARM
    np.testing.assert_allclose(study.true_value[:, 0], [1.25, stats.norm.ppf(0.1, 1, 0.5)])


def test_an_element_keeps_its_law():
    X = np.column_stack([np.ones(5), np.arange(5.0)])

    def least_squares(data, level):
        fit = stats.linregress(X[:, 1], data["y"])
        return {"slope": stats.t.interval(level, 3, fit.slope, fit.stderr)}

    truth, quantities = {"beta": [1, 2], "sigma": 1}, {"slope": lambda v: v["beta"][1]}
    study = nf.coverage(
        nf.models.linear(), 1, truth, X, num_datasets=9, quantities=quantities, rivals=least_squares
    )
    np.testing.assert_allclose(*study.low, rtol=1e-8)
    assert (study.true_value == 2).all()


def test_an_element_may_be_named_by_its_label():
    model, X = nf.models.linear(), pd.DataFrame({"one": 1.0, "dose": np.arange(5.0)})
    truth, options = {"beta": [1.0, 2.0], "sigma": 1.0}, {"X": X, "num_datasets": 20}
    whole = nf.coverage(model, 0, truth, **options)
    one = nf.coverage(model, 0, truth, quantities=["beta[dose]"], **options)
    assert one.equals(whole.sel(quantity=["beta[dose]"]))
    risks = [
        nf.frequentist_risk(model, 0, truth, var=var, loss="squared", **options)
        for var in ("beta[dose]", lambda v: v["beta"][1])
    ]
    assert risks[0].equals(risks[1])
    with pytest.raises(nf.FiducialError, match="use positions"):
        nf.coverage(model, 0, truth, quantities=[lambda v: v["beta[dose]"]], **options)


def test_the_chunk_size_changes_nothing_and_a_longer_study_begins_alike():
    def run(**options):
        quantities = {"ratio": lambda v: v["mu"] / v["sigma"]}
        return nf.coverage(NORMAL, 2, STANDARD, size=3, quantities=quantities, **options)

    whole = run(num_datasets=40)
    xr.testing.assert_identical(whole, run(num_datasets=40, chunk_size=7))
    np.testing.assert_array_equal(whole.low, run(num_datasets=300).low[..., :40])


def test_a_list_of_truths_gives_power(tmp_path, capsys):
    truths = [STANDARD, {"mu": 2.0, "sigma": 1.0}]
    study = nf.coverage(NORMAL, 3, truths, np.zeros(3), num_datasets=600, progress_bar=True)
    assert "data sets" in capsys.readouterr().err
    assert list(study.mu) == [0.0, 2.0]
    rejects = study.low.sel({"method": "fiducial"}).sel(quantity="mu", level=0.95, side="lower") > 0
    for share, mu in zip(rejects.mean("dataset").values, (0, 2), strict=True):
        assert_share(share, stats.nct.sf(stats.t.ppf(0.95, 2), 2, mu * 3**0.5), 600)
    study.to_netcdf(tmp_path / "study.nc")
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "study.nc").low, study.low)


def test_failed_fits_are_counted_and_do_not_cover():
    def sometimes_constant(key):
        generator = np.random.default_rng(key)
        return {"mu": 0.0}, {"y": generator.normal(size=3) * (generator.random() > 0.25)}

    study = nf.coverage(NORMAL, 4, sometimes_constant, num_datasets=400, chunk_size=3)
    study = study.sel({"method": "fiducial"}).sel(level=0.9, side="both", quantity="mu")
    failed = study.failure.values != ""
    assert study.failed == failed.sum()
    assert_share(failed.mean(), 0.25, 400)
    assert_share(study.coverage.item(), 0.75 * 0.9, 400)
    assert np.isnan(study.low[failed]).all()
    assert "constant" in study.failure.values[failed][0]


def test_a_wrong_model_is_judged_against_the_value_that_truth_states():
    def skewed(key):
        return {"median": np.log(2)}, {"y": np.random.default_rng(key).exponential(size=3)}

    quantities = {"median": nf.quantile(0.5)}
    study = nf.coverage(NORMAL, 4, skewed, num_datasets=500, levels=[0.5], quantities=quantities)
    # The upper 50% limit is the sample mean, which has a gamma law.
    share = study.coverage.sel(side="upper").item()
    assert_share(share, stats.gamma.sf(3 * np.log(2), 3), 500)


def test_set_valued_limits_are_clopper_pearsons():
    def exact(data, level):
        return {"p": stats.binomtest(int(data["y"]), 10).proportion_ci(level)}

    quantities = {"p": "p", "odds": lambda v: v["p"] / (1 - v["p"])}
    study = nf.coverage(
        nf.models.binomial(),
        5,
        {"p": 0.2},
        trials=10,
        num_datasets=150,
        levels=[0.9],
        quantities=quantities,
        rivals=[exact],
    )
    for end in (study.low, study.high):
        np.testing.assert_allclose(*end.sel(quantity="p"), atol=1e-9)
    # Only a count of zero has a lower limit of zero, for any monotone function.
    zero = study.low.sel({"method": "fiducial"}).sel(side="lower", level=0.9) == 0
    np.testing.assert_array_equal(*zero)
    assert_share(zero[0].mean().item(), 0.8**10, 150)


def test_limits_at_a_boundary_with_transformed_data():
    def shifted(y):
        theta = numpyro.param("theta", 1.0, constraint=constraints.positive)
        numpyro.sample("log_y", dist.Normal(theta, 1.0), obs=jnp.log(y))

    study = nf.coverage(nf.FiducialModel(shifted), 6, {"theta": 0.05}, 1.0, num_datasets=500)
    assert_nominal(study, side="lower")
    at_zero = study.low.sel(level=0.95, side="lower") == 0
    assert_share(at_zero.mean().item(), stats.norm.cdf(stats.norm.ppf(0.95) - 0.05), 500)


def life(y):
    mu = numpyro.param("mu", 0.0)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    numpyro.deterministic("b10", jnp.exp(mu + sigma * np.log(-np.log(0.9))))
    u = numpyro.sample("u", dist.Gumbel(0.0, 1.0).expand([len(y)]))
    nf.observe("y", jnp.exp(mu - sigma * u), obs=y)


def test_the_weibull_yardstick():
    def scipy_estimate(data, level):
        shape, _, scale = stats.weibull_min.fit(data["y"], floc=0)
        return {"b10": (stats.weibull_min.ppf(0.1, shape, scale=scale),) * 2}

    def run(count, rivals):
        truth, model = {"mu": 1.0, "sigma": 0.5}, nf.FiducialModel(life)
        options = {"num_datasets": count, "levels": [0.95], "quantities": ["b10"], "rivals": rivals}
        return nf.coverage(model, 7, truth, np.zeros(8), **options).squeeze(["quantity", "level"])

    study = run(700, ["wald", "bootstrap", "flat"])
    expected = {"fiducial": 0.95, "wald": 0.82, "bootstrap": 0.78, "flat": 0.97}
    for method, share in expected.items():
        found = study.coverage.sel({"method": method}).sel(side="lower").item()
        # The published figures are rounded to whole percents.
        assert abs(found - share) <= Z * np.sqrt(share * (1 - share) / 700) + 0.005
    assert not study.failed.any()

    few = run(10, ["wald", scipy_estimate]).sel(side="both")
    _, wald, estimate = np.sqrt(few.low * few.high)
    np.testing.assert_allclose(wald, estimate, rtol=1e-3)


def test_type_ii_censoring_with_masks_that_change():
    def stopped_at_third_failure(key):
        y = np.random.default_rng(key).exponential(2.0, 6)
        end = np.sort(y)[2]
        return {"theta": 2.0}, {"y": np.minimum(y, end), "right_censored": y > end}

    totals = []

    def chi_squared(data, level):
        totals.append(data["y"].sum())
        return {"theta": stats.invgamma.interval(level, 3, scale=totals[-1])}

    study = nf.coverage(
        nf.models.gamma_scale(1),
        8,
        stopped_at_third_failure,
        type_ii=True,
        num_datasets=300,
        levels=[0.9],
        rivals=[chi_squared],
    )
    assert_nominal(study)
    assert study.guarantee == "exact"
    limits = study.low.sel({"method": "fiducial"}).sel(side="lower").squeeze()
    tails = stats.invgamma.cdf(limits, 3, scale=totals[::2])
    # Interpolating among 1000 draws moves a limit inwards by under a thousandth.
    assert abs(tails.mean() - 0.1) < Z * stats.sem(tails) + 0.001
    assert tails.std() < 0.03


def test_random_effects_are_simulated_with_the_data():
    def groups(group, y=None):
        mu = numpyro.param("mu", 0.0)
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        effects = numpyro.sample("effects", dist.Normal(0.0, 10.0).expand([3]))
        means = numpyro.deterministic("means", mu + effects)
        with numpyro.plate("point", len(group)):
            numpyro.sample("y", dist.Normal(means[group], sigma), obs=y)

    truth, group = {"mu": 0.0, "sigma": 0.1}, np.repeat(np.arange(3), 4)
    study = nf.coverage(
        nf.FiducialModel(groups), 9, truth, group, num_datasets=12, quantities="means", levels=0.9
    )
    assert not study.failed.any()
    assert study.width.max() < 1 < study.true_value.std("dataset").min()
    assert_share(study.coverage.sel(side="both").mean().item(), 0.9, 36)


def leaky(y):
    mu = numpyro.param("mu", 0.0)
    numpyro.sample("y", dist.Normal(mu, y.std()), obs=y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"levels": [95]}, "strictly between 0 and 1"),
        ({"levels": []}, "empty"),
        ({"levels": [0.9999], "quantities": {"m": lambda v: 2 * v["mu"]}}, "num_samples"),
        ({"quantities": ["nu"]}, "no variable `nu`"),
        ({"rivals": ["jackknife"]}, "must be one of"),
        ({"rivals": [lambda data, level: (0, 1)]}, "must return a dict"),
        ({"rivals": {"fiducial": student}}, "different names"),
        ({"num_datasets": 0}, "num_datasets"),
        ({"truth": {"mu": 0.0}}, "a value for each"),
        ({"truth": {"mu": 0.0, "sigma": -1.0}}, "breaks its constraint"),
        ({"truth": 3}, "`truth` must be"),
        ({"truth": lambda key: {"y": [1, 2, 3]}}, "two dicts"),
        ({"truth": lambda key: (STANDARD, {"z": [1.0, 2, 4]})}, "neither an argument"),
        ({"truth": lambda key: (STANDARD, {"y": [1.0, 1, 1]})}, "None of the first 5 data sets"),
        ({"truth": lambda key: ({"nu": 0}, {"y": [1.0, 2, 4]})}, "value for `nu`"),
        ({"right_censored": [False, False, True]}, "fixed censoring mask"),
        ({"model": nf.FiducialModel(leaky), "truth": {"mu": 0.0}}, "outside `obs=`"),
    ],
)
def test_mistakes_are_refused(change, message):
    call = {"model": NORMAL, "rng_key": 0, "truth": STANDARD, "y": np.zeros(3), "num_datasets": 5}
    with pytest.raises(nf.FiducialError, match=message):
        nf.coverage(**call | change)
