"""Which variables are exact: the accepted and the rejected cases, in any units."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import ndtr
from numpyro.distributions import constraints

import numpyro_fiducial as nf
from tests.support import assert_share

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])
OTHER = np.array([10.2, 14.9, 12.3, 9.1, 13.4, 11.0])
X = np.array([1.0, 2.0, 3.5, 4.0, 6.0, 7.5])


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def noise(name, size, law=None):
    return numpyro.sample(name, (law or dist.Normal()).expand([size]))


def record(functions, *values):
    for name, function in functions.items():
        numpyro.deterministic(name, function(*values))


def sorted_out(model, *args, **kwargs):
    """The names of the variables, by guarantee."""
    found = {}
    for name, verdict in nf.FiducialModel(model).explain(*args, **kwargs).guarantees.items():
        found.setdefault("/".join(np.unique(verdict)), set()).add(name)
    return found


# `unit` keeps the constants in step with the data's units.
ACCEPTED = {
    "sum": lambda mu, sigma, unit: mu + sigma,
    "signal": lambda mu, sigma, unit: mu / sigma,
    "lognormal_quantile": lambda mu, sigma, unit: jnp.exp((mu + 1.645 * sigma) / unit),
    "exceedance": lambda mu, sigma, unit: ndtr((mu - 13 * unit) / sigma),
    "complement": lambda mu, sigma, unit: 1 - ndtr((13 * unit - mu) / sigma),
    "variance": lambda mu, sigma, unit: sigma**2,
    "cube": lambda mu, sigma, unit: mu**3,
}
REJECTED = {
    "square": lambda mu, sigma, unit: mu**2,
    "reciprocal": lambda mu, sigma, unit: 1 / mu,
    "variation": lambda mu, sigma, unit: sigma / mu,
    "cpk": lambda mu, sigma, unit: jnp.minimum(40 * unit - mu, mu - 9 * unit) / (3 * sigma),
    "distance": lambda mu, sigma, unit: jnp.abs(mu - 50 * unit),
    "phase": lambda mu, sigma, unit: jnp.arctan2(sigma, mu) + jnp.sin(mu / unit),
    "indicator": lambda mu, sigma, unit: mu > 12 * unit,
    "far_indicator": lambda mu, sigma, unit: mu > 1e4 * unit,
    "clipped": lambda mu, sigma, unit: jnp.maximum(mu, 0),
    "rounded": lambda mu, sigma, unit: jnp.round(1e3 * mu / unit),
    "lognormal_mean": lambda mu, sigma, unit: jnp.exp(mu / unit + (sigma / unit) ** 2 / 2),
    "bartlett": lambda mu, sigma, unit: mu + sigma**2,
}


def one_sample(y, unit):
    mu, sigma = numpyro.param("mu", 0.0), positive("sigma")
    record(ACCEPTED | REJECTED, mu, sigma, unit)
    nf.observe("y", mu + sigma * noise("u", len(y)), obs=y)


@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1.0, 1e6, 1e12])
@pytest.mark.parametrize("size", [2, 6])
def test_functions_of_a_location_and_a_scale(unit, size):
    assert sorted_out(one_sample, Y[:size] * unit, unit) == {
        "exact": {"mu", "sigma", *ACCEPTED},
        "approximate": set(REJECTED),
    }


def test_a_fold_far_from_the_data_is_found():
    found = sorted_out(one_sample, 12 + 1e-7 * Y, 1.0)
    assert found["approximate"] >= set(REJECTED)
    assert found["exact"] >= {"mu", "sigma", "sum", "signal", "variance"}


def line(x, y):
    a, b, sigma = numpyro.param("a", 0.0), numpyro.param("b", 0.0), positive("sigma")
    u = noise("u", len(y), dist.StudentT(4))
    numpyro.deterministic("at_ten", a + 10 * b)
    numpyro.deterministic("crossing", -a / b)
    numpyro.deterministic("angle", jnp.arctan2(a, b))
    numpyro.deterministic("curve", a + b * jnp.linspace(0, x[-1], 200))
    numpyro.deterministic("means", jnp.exp(a + b * jnp.linspace(0, x[-1], 200) + sigma**2 / 2))
    numpyro.deterministic("mixed", jnp.stack([a, a * b]))
    numpyro.deterministic("next", a + sigma * numpyro.sample("v", dist.StudentT(4)))
    numpyro.deterministic("offset", a + numpyro.sample("w", dist.Normal()))
    numpyro.deterministic("first_error", u[0])
    numpyro.deterministic("at_best", a + b * x[jnp.argmax(y)])
    nf.observe("y", a + b * x + sigma * u, obs=y)


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e12, 1e-12), (1e-12, 1.0)])
def test_regression(units):
    inexact = {"crossing", "angle", "means", "offset", "first_error", "at_best"}
    assert sorted_out(line, X * units[0], Y * units[1]) == {
        "exact": {"a", "b", "sigma", "at_ten", "curve", "next"},
        "approximate": inexact,
        "approximate/exact": {"mixed"},
    }


def two_samples(x, y):
    mu_x, mu_y = numpyro.param("mu_x", 0.0), numpyro.param("mu_y", 0.0)
    sigma_x, sigma_y = positive("sigma_x"), positive("sigma_y")
    numpyro.deterministic("ratio", sigma_x / sigma_y)
    numpyro.deterministic("delta", mu_x - mu_y)
    numpyro.deterministic("total", sigma_x**2 + sigma_y**2)
    nf.observe("x", mu_x + sigma_x * noise("u", len(x)), obs=x)
    nf.observe("y", mu_y + sigma_y * noise("v", len(y)), obs=y)


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e-12, 1e-12), (1e12, 1e-6)])
def test_behrens_fisher(units):
    found = sorted_out(two_samples, Y * units[0], OTHER * units[1])
    assert found["approximate"] == {"delta", "total"}


def plane(x, y):
    mu_x, mu_y = numpyro.param("mu_x", 0.0), numpyro.param("mu_y", 0.0)
    sigma_x, sigma_y = positive("sigma_x"), positive("sigma_y")
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    u, v = noise("u", len(x)), noise("v", len(x))
    numpyro.deterministic("slope", rho * sigma_y / sigma_x)
    nf.observe("x", mu_x + sigma_x * u, obs=x)
    nf.observe("y", mu_y + sigma_y * (rho * u + jnp.sqrt(1 - rho**2) * v), obs=y)


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e-12, 1e12), (1e12, 1e12)])
@pytest.mark.parametrize("y", [Y, 2 * X + 0.1 * Y])
def test_points_in_the_plane(units, y):
    assert sorted_out(plane, X * units[0], y * units[1]) == {
        "exact": {"mu_x", "sigma_x", "rho", "slope"},
        "approximate": {"mu_y", "sigma_y"},
    }


def elfving(r):
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    m1, m2 = numpyro.sample("m1", dist.Chi2(3)), numpyro.sample("m2", dist.Chi2(2))
    h = (jnp.sqrt(m1) * rho / jnp.sqrt(1 - rho**2) - numpyro.sample("m3", dist.Normal())) / m2**0.5
    record({"z": jnp.arctanh, "explained": jnp.square}, rho)
    nf.observe("r", h / jnp.sqrt(1 + h**2), obs=r)


@pytest.mark.parametrize("r", [0.0, 0.98489289, -0.9999])
def test_a_simple_model_without_a_group(r):
    assert sorted_out(elfving, r) == {"exact": {"rho", "z"}, "approximate": {"explained"}}
    explanation = nf.FiducialModel(elfving).explain(r)
    assert explanation.solvable and explanation.simple and not explanation.pivotal


def unconstrained_scale(y):
    mu, sigma = numpyro.param("mu", 0.0), numpyro.param("sigma", 1.0)
    nf.observe("y", mu + sigma * noise("u", len(y)), obs=y)


def bounded_mean(y):
    mu = numpyro.param("mu", 1.0, constraint=constraints.interval(0, 100))
    nf.observe("y", mu + positive("sigma") * noise("u", len(y)), obs=y)


def bounded_location(y):
    nf.observe("y", positive("mu") + noise("u", len(y)), obs=y)


def scale_with_a_floor(y):
    mu, tau = numpyro.param("mu", 0.0), positive("tau")
    nf.observe("y", mu + jnp.sqrt(1 + tau**2) * noise("u", len(y)), obs=y)


def exponential_mean(y):
    nf.observe(
        "y", jnp.exp(numpyro.param("a", 0.0)) + positive("sigma") * noise("u", len(y)), obs=y
    )


def lagged(y):
    before = jnp.concatenate([jnp.zeros(1), y[:-1]])
    nf.observe("y", numpyro.param("phi", 0.0) * before + positive("s") * noise("u", len(y)), obs=y)


def estimated_scale(y):
    nf.observe("y", numpyro.param("mu", 0.0) + y.std() * noise("u", len(y)), obs=y)


def nonlinear(y):
    mean = numpyro.param("a", 10.0) * jnp.exp(numpyro.param("b", 0.0) * X)
    nf.observe("y", mean + positive("sigma") * noise("u", len(y)), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "reason"),
    [
        (bounded_mean, Y, "no solution"),
        (bounded_location, Y, "no solution"),
        (bounded_location, Y[:1], "no solution"),
        (scale_with_a_floor, OTHER, "no solution"),
        (scale_with_a_floor, 100 * OTHER, "no solution"),
        (exponential_mean, Y, "no solution"),
        (lagged, Y, "observed values"),
        (estimated_scale, Y, "observed values"),
        (nonlinear, Y, "no group"),
    ],
)
def test_models_that_are_never_exact(model, y, reason):
    explanation = nf.FiducialModel(model).explain(y)
    assert set(explanation.guarantees.values()) == {"approximate"}
    assert all(reason in text for text in explanation.reasons.values())


def test_an_unconstrained_scale_is_not_exact():
    assert "sigma" in sorted_out(unconstrained_scale, Y)["approximate"]


def life_test(design, y, stopped, type_ii=True):
    beta = numpyro.param("beta", np.zeros(design.shape[1]))
    value = design @ beta + positive("sigma") * noise("u", len(y), dist.Logistic())
    nf.observe("y", value, obs=y, right_censored=stopped, type_ii=type_ii)


GROUPS = np.repeat(np.eye(2), 4, axis=0)
LAST = np.array([0, 0, 0, 1, 0, 0, 0, 1], bool)


@pytest.mark.parametrize(
    ("design", "y", "stopped", "type_ii", "verdict"),
    [
        (np.ones((8, 1)), [1, 2, 4, 7, 3, 5, 7, 7], LAST, True, "exact"),
        (np.ones((8, 1)), [1, 2, 4, 7, 3, 5, 7, 7], LAST, False, "approximate"),
        (np.ones((8, 1)), [1, 2, 4, 9, 3, 5, 7, 9], LAST, True, "approximate"),
        (GROUPS, [1, 2, 4, 4, 3, 5, 7, 7], LAST, True, "exact"),
        (GROUPS, [1, 2, 4, 7, 3, 5, 7, 7], LAST, True, "approximate"),
        (GROUPS, [1, 2, 4, 4.5, 3, 5, 7, 7], np.arange(8) == 7, True, "approximate"),
        (np.vander(np.arange(8.0), 2), [1, 2, 4, 7, 3, 5, 7, 7], LAST, True, "approximate"),
    ],
)
def test_censoring(design, y, stopped, type_ii, verdict):
    assert set(sorted_out(life_test, design, np.array(y, float), stopped, type_ii)) == {verdict}


def test_masked_rows_are_no_censoring():
    def model(y, kept):
        law = dist.Normal(numpyro.param("mu", 0.0), positive("sigma"))
        numpyro.sample("y", law.expand([len(y)]).mask(kept), obs=y)

    assert set(sorted_out(model, Y, np.arange(6) != 2)) == {"exact"}


def aliased(design, y):
    beta = numpyro.param("beta", np.zeros(4))
    numpyro.deterministic("fitted", design @ beta)
    numpyro.deterministic("fitted_square", (design[0] @ beta) ** 2)
    nf.observe("y", design @ beta + positive("sigma") * noise("u", len(y)), obs=y)


@pytest.mark.parametrize("units", [[1, 1, 1, 1], [1e-12, 1, 1e12, 1e6], [1e12, 1e-12, 1, 1e-12]])
def test_dependent_columns_are_named(units):
    design = np.column_stack([np.ones(6), X, 1.8 * X + 32, X**2]) * units
    explanation = nf.FiducialModel(aliased).explain(design, Y)
    assert explanation.kind == "selected"
    assert explanation.guarantees["beta"].tolist() == ["unidentified"] * 3 + ["exact"]
    assert set(explanation.guarantees["fitted"]) == {"exact"}
    assert explanation.guarantees["fitted_square"] == "approximate"
    assert "beta[0], beta[1], beta[2] are" in explanation.reasons["beta"]


def test_functions_of_counts():
    valid = {
        "odds": lambda p: p / (1 - p),
        "difference": lambda p: p[0] - p[1],
        "log_ratio": lambda p: jnp.log(p[2] / p[1]),
        "odds_ratio": lambda p: p[0] * (1 - p[1]) / (p[1] * (1 - p[0])),
    }
    invalid = {
        "larger": lambda p: jnp.maximum(p[0], p[1]),
        "sum": lambda p: p[0] + p[1],
        "variance": lambda p: p[0] * (1 - p[0]),
        "second_difference": lambda p: p[0] - 2 * p[1] + p[2],
    }

    def model(trials, y):
        p = numpyro.param("p", np.full(3, 0.5), constraint=constraints.unit_interval)
        record(valid | invalid, p)
        numpyro.sample("y", dist.Binomial(trials, p), obs=y)

    for y in ([3, 9, 1], [0, 20, 0]):
        found = sorted_out(model, [10, 20, 500], y)
        assert found == {"conservative": {"p", *valid}, "approximate": set(invalid)}


def test_functions_of_rates():
    def model(exposure, y):
        rate = numpyro.param("rate", np.ones(2), constraint=constraints.positive)
        record({"difference": jnp.subtract, "ratio": jnp.divide, "sum": jnp.add}, *rate)
        numpyro.sample("y", dist.Poisson(rate * exposure), obs=y)

    for unit in (1e-12, 1.0, 1e12):
        found = sorted_out(model, np.array([2.0, 30.0]) * unit, [4, 0])
        assert found == {"conservative": {"rate", "difference", "ratio"}, "approximate": {"sum"}}


def test_verdicts_agree_with_simulated_coverage():
    """Draws from the textbook fiducial of a normal sample of 3, put through the same functions."""
    rng, mu, sigma, count = np.random.default_rng(0), 0.1, 0.5, 4000
    y = mu + sigma * rng.normal(size=(count, 3))
    sigmas = y.std(axis=1, ddof=1)[:, None] * np.sqrt(2 / rng.chisquare(2, (count, 199)))
    mus = y.mean(axis=1)[:, None] + sigmas * rng.normal(size=sigmas.shape) / np.sqrt(3)
    verdicts = nf.FiducialModel(one_sample).explain(Y, 1.0).guarantees
    for name in ("sum", "signal", "variance", "cube", "square", "variation", "bartlett"):
        function = (ACCEPTED | REJECTED)[name]
        rank = (function(mus, sigmas, 1.0) < function(mu, sigma, 1.0)).sum(axis=1)
        try:
            for tail in (0.05, 0.5, 0.95):
                assert_share(np.mean(rank < 200 * tail), tail, count)
        except AssertionError:
            assert verdicts[name] == "approximate"
        else:
            assert verdicts[name] == "exact"


def test_definition_1():
    def flags(model, *args):
        found = nf.FiducialModel(model).explain(*args)
        return found.kind, found.conventional, found.solvable, found.simple, found.pivotal

    def two_roots(y):
        nf.observe(
            "y", numpyro.param("theta", 1.0) ** 2 + numpyro.sample("u", dist.Normal()), obs=y
        )

    def shaped(y):
        nf.observe("y", numpyro.sample("u", dist.Gamma(positive("shape"))), obs=y)

    assert flags(one_sample, Y[:2], 1.0) == ("simple", True, True, True, True)
    assert flags(one_sample, Y, 1.0) == ("conditional", True, False, False, True)
    assert flags(shaped, 2.5) == ("simple", False, True, True, False)
    assert flags(two_roots, 30.0) == ("simple", True, True, False, True)
    assert "not unique" in str(nf.FiducialModel(two_roots).explain(30.0))
    assert sorted_out(shaped, 2.5) == {"exact": {"shape"}}


def test_an_explanation_prints_and_escapes():
    def model(y):
        mu = numpyro.param("<mu>", 0.0)
        numpyro.deterministic("square", mu**2)
        nf.observe("y", mu + noise("u", len(y)), obs=y)

    explanation = nf.FiducialModel(model).explain(Y + 1e6)
    assert explanation.guarantees == {"<mu>": "exact", "square": "approximate"}
    assert type(explanation.guarantees["square"]) is str
    assert "conditional" in str(explanation) and "order test" in repr(explanation)
    assert "&lt;mu&gt;" in explanation._repr_html_() and "<mu>" not in explanation._repr_html_()
