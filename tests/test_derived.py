"""Derived variables, quantiles, exceedances and tolerance limits."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import integrate, optimize, stats

import numpyro_fiducial as nf
from tests.support import CASES, Z, assert_law, assert_quantiles, assert_share, draws

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])
X = np.array([1.0, 2.0, 3.5, 4.0, 6.0, 7.5])


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def sample_of(y):
    mu, sigma = numpyro.param("mu", 0.0), positive("sigma")
    numpyro.deterministic("gap", mu - y.max())
    nf.observe("y", mu - sigma * numpyro.sample("u", dist.Normal().expand([len(y)])), obs=y)


def line(x, y=None):
    mean = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
    with numpyro.plate("point", len(x)):
        numpyro.sample("y", dist.LogNormal(mean, positive("sigma")), obs=y)


def lives(y=None, size=None):
    law = dist.Weibull(positive("scale"), positive("shape"))
    numpyro.sample("y", law.expand([size or len(y)]), obs=y)


NORMAL, LINE, WEIBULL = map(nf.FiducialModel, (sample_of, line, lives))
BEARINGS = CASES["ball-bearings"]


@pytest.fixture(scope="module")
def normal():
    return NORMAL.sample(0, Y)


@pytest.fixture(scope="module")
def regression():
    return LINE.sample(0, X, y=Y)


@pytest.fixture(scope="module")
def bearings():
    return WEIBULL.sample(0, BEARINGS["data"]["time"], num_samples=10_000)


def guarantee(idata, name):
    return idata["guarantees"][name].values.tolist()


def test_functions_get_their_own_guarantees(normal):
    derived = NORMAL.derive(
        normal,
        upper=lambda v: v["mu"] + v["sigma"],
        variation=lambda v: v["sigma"] / v["mu"],
        with_jax=lambda v: jnp.exp(v["mu"] / v["sigma"]),
        with_scipy=lambda v: stats.norm.sf(13, v["mu"], v["sigma"]),
        clipped=lambda v: np.maximum(v["mu"], 0),
        chained=lambda v: v["upper"] - v["mu"],
        reads_data=lambda v: v["gap"] / v["sigma"],
        pair=lambda v: (v["mu"], v["mu"] ** 2),
        total=lambda v: sum(value for name, value in v.items() if name in ("mu", "sigma")) ** 2,
    )
    exact = ["upper", "with_jax", "with_scipy", "chained"]
    assert {guarantee(derived, name) for name in exact} == {"exact"}
    inexact = ["variation", "clipped", "reads_data", "total"]
    assert {guarantee(derived, name) for name in inexact} == {"approximate"}
    assert guarantee(derived, "pair") == ["exact", "approximate"]
    law = stats.nct(5, np.sqrt(6), Y.mean(), stats.sem(Y))
    assert_law(draws(derived, "upper"), law)
    assert "upper" not in normal["posterior"]


def test_deriving_after_a_file(normal, tmp_path):
    NORMAL.derive(normal, b=nf.quantile(0.1)).to_netcdf(tmp_path / "fit.nc")
    again = NORMAL.derive(
        az.from_netcdf(tmp_path / "fit.nc"),
        signal=lambda v: v["mu"] / v["sigma"],
        scaled=lambda v: v["b"] / 1000,
        folded=lambda v: abs(v["b"]),
        mixed=lambda v: v["b"] * v["sigma"],
    )
    found = [guarantee(again, name) for name in ("b", "signal", "scaled", "folded", "mixed")]
    assert found == ["exact", "exact", "exact", "unchecked", "unchecked"]
    assert nf.interval(again, "b").mcse == 0


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_normal_basis_values_have_no_monte_carlo_error(unit):
    idata = NORMAL.derive(
        NORMAL.sample(1, Y * unit), b=nf.quantile(0.1), p=nf.exceedance(13 * unit)
    )
    law = stats.nct(5, stats.norm.ppf(0.1) * np.sqrt(6), Y.mean() * unit, stats.sem(Y) * unit)
    limit = nf.interval(idata, "b", side="lower")
    assert (limit.low, limit.mcse) == (pytest.approx(law.ppf(0.05), rel=1e-9, abs=0), 0)
    assert_law(draws(idata, "b"), law)
    expected = stats.norm.sf(13 * unit, draws(idata, "mu"), draws(idata, "sigma"))
    np.testing.assert_allclose(draws(idata, "p"), expected, rtol=1e-9)
    assert guarantee(idata, "b") == guarantee(idata, "p") == "exact"


def test_rows_and_new_covariates(regression):
    idata = LINE.derive(
        regression,
        rows=nf.quantile(0.9),
        new=nf.quantile(0.9, at={"x": [10, 20]}),
        one=nf.quantile(0.9, site="y", at={"x": 10}),
        own=nf.exceedance(Y),
        sure=nf.exceedance(-1.0),
    )
    assert idata["posterior"]["rows"].dims == ("chain", "draw", "point")
    assert draws(idata, "one").shape == (4, 1000)
    a, b, sigma = (draws(idata, name)[..., None] for name in ("a", "b", "sigma"))
    law = stats.lognorm(sigma, scale=np.exp(a + b * X))
    np.testing.assert_allclose(draws(idata, "rows"), law.ppf(0.9))
    np.testing.assert_allclose(draws(idata, "own"), law.sf(Y))
    assert (draws(idata, "sure") == 1).all()

    design, new = np.vander(X, 2), np.vander([10.0, 20.0], 2)
    beta, (squares,), *_ = np.linalg.lstsq(design, np.log(Y))
    error = np.sqrt(np.diag(new @ np.linalg.inv(design.T @ design) @ new.T))
    factor = error * stats.nct.ppf(0.95, 4, stats.norm.ppf(0.9) / error)
    limit = LINE.tolerance_interval(regression, side="upper", at={"x": [10, 20]})
    np.testing.assert_allclose(limit.high, np.exp(new @ beta + factor * np.sqrt(squares / 4)))
    np.testing.assert_allclose(nf.interval(idata, "new", side="upper").high, limit.high)
    assert list(limit.guarantee) == ["exact"] * 2 and np.isneginf(limit.low).all()


def two_sided_factor(size, content, level):
    def half_width(offset):
        return np.sqrt(stats.ncx2.ppf(content, 1, offset**2))

    def confidence(factor):
        def given(z):
            needed = (half_width(z / np.sqrt(size)) / factor) ** 2
            return 2 * stats.norm.pdf(z) * stats.chi2.sf((size - 1) * needed, size - 1)

        return integrate.fixed_quad(given, 0, 8, n=100)[0]

    return optimize.brentq(lambda factor: confidence(factor) - level, 1, 100)


def test_two_sided_normal_limits(normal):
    reach = two_sided_factor(6, 0.9, 0.95) * Y.std(ddof=1)
    limits = NORMAL.tolerance_interval(normal)
    assert tuple(limits) == pytest.approx((Y.mean() - reach, Y.mean() + reach), rel=1e-8)
    assert (limits.mcse, limits.guarantee) == (0, "exact")
    assert "90% of the population" in str(limits)


def test_the_general_route_to_two_sided_limits_agrees():
    def nearly_normal(y):
        mu, sigma = numpyro.param("mu", 0.0), positive("sigma")
        u = numpyro.sample("u", dist.StudentT(1e6).expand([len(y)]))
        nf.observe("y", mu + sigma * u, obs=y)

    model = nf.FiducialModel(nearly_normal)
    limits = model.tolerance_interval(model.sample(0, Y, num_samples=5000))
    reach = two_sided_factor(6, 0.9, 0.95) * Y.std(ddof=1)
    assert 0 < limits.mcse < 0.03 * reach and limits.guarantee == "exact"
    assert tuple(limits) == pytest.approx((Y.mean() - reach, Y.mean() + reach), abs=Z * limits.mcse)


def test_lawless_limits_for_the_ball_bearings(bearings):
    lifetimes = {f"q{q}": nf.quantile(q) for q in (0.01, 0.1, 0.5)}
    limit = BEARINGS["computed"]["q0.1_lower95"]
    idata = WEIBULL.derive(bearings, **lifetimes, reliability=nf.exceedance(limit))
    for name in lifetimes:
        assert_quantiles(draws(idata, name), {0.05: BEARINGS["computed"][f"{name}_lower95"]})
        assert guarantee(idata, name) == "exact"
    assert_quantiles(draws(idata, "reliability"), {0.05: 0.9})
    assert guarantee(idata, "reliability") == "exact"
    basis = WEIBULL.tolerance_interval(bearings, side="lower")
    assert basis.low == pytest.approx(limit, abs=Z * basis.mcse) and basis.high == np.inf


def test_two_sided_weibull_limits_are_equivariant(bearings):
    limits = WEIBULL.tolerance_interval(bearings)
    law = stats.weibull_min(draws(bearings, "shape"), scale=draws(bearings, "scale"))
    assert np.mean(law.cdf(limits.high) - law.cdf(limits.low) >= 0.9) == pytest.approx(
        0.95, abs=1e-3
    )
    assert limits.guarantee == "exact" and limits.low > 0

    cubes = WEIBULL.sample(1, np.array(BEARINGS["data"]["time"]) ** 3, num_samples=10_000)
    for own, cube, error in zip(
        limits, WEIBULL.tolerance_interval(cubes), (limits.mcse_low, limits.mcse_high), strict=True
    ):
        assert np.cbrt(cube) == pytest.approx(own, abs=Z * np.sqrt(2) * error)


def test_prediction_limits_for_all_of_the_next_five(bearings):
    predicted = WEIBULL.predict(1, bearings, size=5)
    limit = nf.interval(
        predicted, lambda v: v["y"].min(), side="lower", group="posterior_predictive"
    )
    law = stats.weibull_min(draws(bearings, "shape"), scale=draws(bearings, "scale"))
    assert_share(np.mean(law.sf(limit.low) ** 5), 0.95, 40_000)


def test_noise_with_no_closed_inverse():
    def model(y):
        u = numpyro.sample("u", dist.Normal().expand([len(y)]))
        nf.observe("y", numpyro.param("mu", 0.0) - u - u**3, obs=y)

    fitted = nf.FiducialModel(model)
    idata = fitted.derive(fitted.sample(0, Y), q=nf.quantile(0.9), p=nf.exceedance(14))
    z = stats.norm.isf(draws(idata, "p"))
    np.testing.assert_allclose(draws(idata, "mu") + z + z**3, 14)
    z = stats.norm.ppf(0.9)
    np.testing.assert_allclose(draws(idata, "q"), draws(idata, "mu") + z + z**3)


def test_a_law_with_an_unknown_shape():
    def model(y):
        numpyro.sample("y", dist.Gamma(positive("shape"), positive("rate")).expand([len(y)]), obs=y)

    fitted = nf.FiducialModel(model)
    idata = fitted.sample(0, X, num_samples=250)
    idata = fitted.derive(idata, q=nf.quantile(0.9), p=nf.exceedance(5))
    law = stats.gamma(draws(idata, "shape"), scale=1 / draws(idata, "rate"))
    np.testing.assert_allclose(draws(idata, "q"), law.ppf(0.9))
    np.testing.assert_allclose(draws(idata, "p"), law.sf(5))
    assert guarantee(idata, "q") == "approximate"


def test_counts_keep_their_bounds():
    def model(trials, y):
        p = numpyro.param("p", np.full(2, 0.5), constraint=constraints.unit_interval)
        numpyro.sample("y", dist.Binomial(trials, p), obs=y)

    fitted = nf.FiducialModel(model)
    idata = fitted.derive(
        fitted.sample(0, [14, 20], [0, 9]),
        difference=lambda v: v["p"][1] - v["p"][0],
        larger=lambda v: v["p"].max(),
        first=lambda v: v["p"][0],
        tail=nf.exceedance(3),
        most=nf.quantile(0.9),
    )
    ends, trials = idata["bounds"]["p"].values, np.array([[14], [20]])
    np.testing.assert_allclose(idata["bounds"]["difference"], ends[:, :, 1] - ends[:, :, 0, ::-1])
    np.testing.assert_allclose(idata["bounds"]["tail"], stats.binom.sf(3, trials, ends), atol=1e-12)
    np.testing.assert_array_equal(idata["bounds"]["most"], stats.binom.ppf(0.9, trials, ends))
    assert guarantee(idata, "difference") == guarantee(idata, "first") == "conservative"
    assert guarantee(idata, "tail") == guarantee(idata, "most") == ["conservative"] * 2
    assert guarantee(idata, "larger") == "approximate"
    assert nf.interval(idata, "first").high == pytest.approx(stats.beta.ppf(0.975, 1, 14))


def test_estimable_functions_of_an_aliased_design():
    def model(design, y=None):
        mean = design @ numpyro.param("beta", np.zeros(3))
        numpyro.sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    fitted = nf.FiducialModel(model)
    idata = fitted.derive(
        fitted.sample(0, np.column_stack([np.ones(6), X, 1.8 * X + 32]), Y),
        slope=lambda v: v["beta"][1] + 1.8 * v["beta"][2],
        lost=lambda v: v["beta"][1] + v["beta"][2],
        q=nf.quantile(0.1, at={"design": [[1, 10, 50], [1, 10, 0]]}),
    )
    fit = stats.linregress(X, Y)
    assert_law(draws(idata, "slope"), stats.t(4, fit.slope, fit.stderr))
    assert guarantee(idata, "slope") == "exact"
    assert guarantee(idata, "q") == ["exact", "unidentified"]
    with pytest.raises(nf.FiducialError, match=r"beta\[0\], beta\[1\], beta\[2\]"):
        nf.interval(idata, lambda v: 2 * v["lost"])


def test_random_effects_and_their_boundary():
    def model(group, y):
        effects = numpyro.sample("effect", dist.Normal(0, positive("tau")).expand([4]))
        mean = numpyro.param("mu", 0.0) + effects[group]
        numpyro.sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    y = [49, 51, 50.3, 48.5, 50.4, 51.5, 50.9, 49.2, 49.8, 51.2, 48.9, 50.1]
    fitted = nf.FiducialModel(model)
    idata = fitted.derive(
        fitted.sample(0, np.repeat(np.arange(4), 3), y),
        q=nf.quantile(0.1),
        p=nf.exceedance(51),
        within=lambda v: v["sigma"] ** 2 / (v["sigma"] ** 2 + v["tau"] ** 2),
    )
    law = stats.norm(draws(idata, "mu"), np.hypot(draws(idata, "tau"), draws(idata, "sigma")))
    np.testing.assert_allclose(draws(idata, "q"), law.ppf(0.1))
    np.testing.assert_allclose(draws(idata, "p"), law.sf(51))
    assert guarantee(idata, "q") == "approximate"
    assert nf.interval(idata, "tau").low == 0 and nf.interval(idata, "within").high == 1


def test_a_site_without_a_law_of_its_own_is_refused():
    def walk(y):
        steps = numpyro.sample("u", dist.Logistic().expand([len(y)]))
        nf.observe("y", positive("sigma") * jnp.cumsum(steps), obs=y)

    model = nf.FiducialModel(walk)
    with pytest.raises(nf.FiducialError, match=r"site 'y'.*element by element"):
        model.derive(model.sample(0, Y), q=nf.quantile(0.1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda idata: nf.quantile(90), "between 0 and 1"),
        (lambda idata: nf.exceedance("high"), "real number"),
        (lambda idata: LINE.derive(idata, a=nf.quantile(0.1)), "already has"),
        (lambda idata: LINE.derive(idata, c=3.0), "must be a function"),
        (lambda idata: LINE.derive(idata, c=lambda v: v["d"]), "no variable `d`"),
        (lambda idata: LINE.derive(idata, c=nf.quantile(0.1, site="z")), "observed sites"),
        (lambda idata: LINE.derive(idata, c=nf.quantile(0.1, at={"t": 1.0})), "fit's arguments"),
        (lambda idata: LINE.derive(idata, c=nf.exceedance([1.0, 2.0])), "one for each"),
        (lambda idata: LINE.tolerance_interval(idata, content=1.0), "`content`"),
        (lambda idata: LINE.tolerance_interval(idata, side="left"), "`side`"),
    ],
)
def test_bad_requests(regression, call, message):
    with pytest.raises(nf.FiducialError, match=message):
        call(regression)
