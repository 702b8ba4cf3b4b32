"""`solve=`, `invariant=` and `reduced=` are used if they are right, and refused if not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from tests.support import assert_law, draws

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])


def shifted(error, y):
    theta = numpyro.param("theta", 1.0, constraint=constraints.positive)
    nf.observe("y", theta + numpyro.sample("u", dist.Normal(0, error)), obs=y)


def subtract(noise, observed, error, y):
    return {"theta": observed["y"] - noise["u"]}


def unknowns():
    return numpyro.param("mu", 0.0), numpyro.param("sigma", 1.0, constraint=constraints.positive)


def normal(y):
    mu, sigma = unknowns()
    nf.observe("y", mu + sigma * numpyro.sample("u", dist.Normal().expand(y.shape)), obs=y)


def moments(observed, y):
    return {"mean": observed["y"].mean(), "sd": observed["y"].std(ddof=1)}


def of_moments(lost=1, squares=False):
    def model(y):
        (mu, sigma), n = unknowns(), len(y)
        nf.observe("mean", mu + sigma * numpyro.sample("z", dist.Normal()) / np.sqrt(n))
        if squares:
            w = jnp.sum(numpyro.sample("w", dist.Normal().expand([n - lost])) ** 2)
        else:
            w = numpyro.sample("w", dist.Chi2(n - lost))
        nf.observe("sd", sigma * jnp.sqrt(w / (n - 1)))

    return model


def solve_moments(noise, observed, y):
    sigma = observed["sd"] / jnp.sqrt(noise["w"] / (len(y) - 1))
    return {"mu": observed["mean"] - sigma * noise["z"] / np.sqrt(len(y)), "sigma": sigma}


def test_solve_gives_the_draws_of_the_search_boundary_included():
    searched = nf.FiducialModel(shifted).sample(0, 2.0, 1.0)
    solved = nf.FiducialModel(shifted, solve=subtract).sample(0, 2.0, 1.0)
    np.testing.assert_allclose(draws(solved, "theta"), draws(searched, "theta"), atol=1e-11)
    assert solved.posterior.attrs["boundary_share"] == (draws(solved, "theta") == 0).mean() > 0


@pytest.mark.parametrize(
    "change",
    [
        lambda theta, u: theta + 1e-3 * u,
        lambda theta, u: jnp.where(u < -6, theta + 1, theta),
        lambda theta, u: jnp.where(u < -6, jnp.nan, theta),
    ],
    ids=["slightly", "in the far tail", "by giving up"],
)
def test_a_wrong_solve_is_refused(change):
    def solve(noise, observed, error, y):
        return {"theta": change(observed["y"] - noise["u"], noise["u"])}

    with pytest.raises(nf.FiducialError, match="`solve=` must solve it"):
        nf.FiducialModel(shifted, solve=solve).sample(0, 2.0, 1e9)


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda noise, observed, *_: {"mu": noise["u"]}, "with the keys"),
        (lambda noise, observed, *_: {"theta": noise["u"] * np.ones(2)}, "one draw"),
        (lambda noise, observed, *_: {"theta": np.log(noise["u"])}, "jax.numpy"),
        (lambda noise, observed: noise, "the model's arguments"),
    ],
)
def test_a_malformed_solve_is_explained(solve, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(shifted, solve=solve).sample(0, 2.0, 1.0)


def test_solve_sees_a_changed_closure_and_new_data_compile_nothing(caplog):
    bias = np.zeros(1)

    def solve(noise, observed, error, y):
        return {"theta": observed["y"] - noise["u"] + bias}

    model = nf.FiducialModel(shifted, solve=solve)
    model.sample(0, 2.0, 1.0)
    with jax.log_compiles():
        assert_law(draws(model.sample(0, 0.1, 5.0), "theta"), stats.norm(5, 0.1))
    assert "Compiling" not in caplog.text
    bias += 1
    with pytest.raises(nf.FiducialError, match="`solve=` must solve it"):
        model.sample(0, 2.0, 1.0)


def configuration(observed, y):
    return (observed["y"] - observed["y"].mean()) / observed["y"].std()


@pytest.mark.parametrize("y", [Y, 1e-12 * Y, 1e9 + Y])
def test_a_maximal_invariant_is_recorded(y):
    idata = nf.FiducialModel(normal, invariant=configuration).sample(0, y)
    np.testing.assert_allclose(draws(idata, "invariant", "constant_data"), stats.zscore(Y), 1e-5)


@pytest.mark.parametrize(
    ("invariant", "message"),
    [
        (lambda observed, y: observed["y"] - observed["y"].mean(), "not invariant"),
        (lambda observed, y: configuration(observed, y)[:3], "holds 3 independent"),
        (lambda observed, y: jnp.zeros(6), "not maximal"),
    ],
)
def test_a_wrong_invariant_is_refused(invariant, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(normal, invariant=invariant).sample(0, Y)


@pytest.mark.parametrize("y", [Y, 1e-12 * Y, 1e9 + Y])
@pytest.mark.parametrize(("squares", "solve"), [(False, solve_moments), (True, None)])
def test_a_reduced_model_gives_students_law(y, squares, solve):
    model = nf.FiducialModel(normal, reduced=(moments, of_moments(squares=squares)), solve=solve)
    idata = model.sample(0, y)
    assert_law(draws(idata, "mu"), stats.t(5, y.mean(), stats.sem(y)))
    assert idata.posterior.attrs["fiducial_kind"] == "conditional"


def with_median(observed, y):
    return moments(observed, y) | {"mean": jnp.median(observed["y"])}


def with_variance(y):
    numpyro.deterministic("variance", unknowns()[1] ** 2)
    of_moments()(y)


@pytest.mark.parametrize(
    ("reduced", "message"),
    [
        ((moments, of_moments(lost=0)), "not proportional"),
        ((with_median, of_moments()), "not proportional"),
        ((moments, of_moments(lost=0, squares=True)), "statistic sd does not have the law"),
        ((moments, with_variance), "the same unknowns and deterministic sites"),
    ],
)
def test_a_wrong_reduced_model_is_refused(reduced, message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(normal, reduced=reduced).sample(0, Y)
