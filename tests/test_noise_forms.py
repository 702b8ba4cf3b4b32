"""Noise that enters nonlinearly, in blocks, through a recursion or densely."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial.equation import implicit
from numpyro_fiducial.equation.dataset import bind
from tests.support import assert_law, draws

SIZE = 12
ROWS = np.arange(SIZE)
Y = np.random.default_rng(2).normal(size=SIZE)
MIXING = np.eye(SIZE) + 0.2 * np.random.default_rng(0).normal(size=(SIZE, SIZE))


def model_of(shape_noise, law=None):
    def model(y):
        mu = numpyro.param("mu", 0.0)
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        u = numpyro.sample("u", (law or dist.Normal()).expand(y.shape))
        nf.observe("y", mu + sigma * shape_noise(u, mu), obs=y)

    return model


def recursion(step):
    return lambda u, mu: jax.lax.scan(lambda x, e: (step(x, e, mu),) * 2, 0.0, u)[1]


def in_pairs(mix):
    return lambda u, mu: jnp.stack(mix(u[::2], u[1::2], mu), axis=1).ravel()


# Each form with its noise, its number of stages, and whether it is affine.
FORMS = {
    "elementwise": (lambda u, mu: u + mu**2 * u**3, None, 1, False),
    "decreasing": (lambda u, _: -(u**3), None, 1, False),
    "bounded": (lambda u, _: u**2 + u, dist.Uniform(), 1, False),
    "slices": (lambda u, mu: jnp.concatenate([u[5:], jnp.exp(mu) * u[:5]]), None, 1, True),
    "triangular pairs": (in_pairs(lambda a, b, mu: [a, mu * a + b]), None, 2, True),
    "rotated pairs": (in_pairs(lambda a, b, mu: [a - mu * b, mu * a + b]), None, 2, True),
    "curved pairs": (in_pairs(lambda a, b, _: [jnp.sinh(a) - b, a + b**3]), None, 2, False),
    "autoregression": (recursion(lambda x, e, mu: mu * x + e), None, SIZE, True),
    "volatility": (recursion(lambda x, e, mu: jnp.hypot(1, mu * x) * e), None, SIZE, False),
    "dense": (lambda u, _: MIXING @ u, None, SIZE, True),
    "dense and curved": (lambda u, _: jnp.sinh(MIXING @ u), None, SIZE, False),
}


def blocked(model, size=SIZE):
    equation, data, guess = bind(model, (np.zeros(size),), {})
    blocks = implicit.find_blocks(equation, data, guess)
    return dataclasses.replace(equation, blocks=blocks), data


@pytest.mark.parametrize("name", FORMS)
def test_noise_and_determinant_are_recovered(name):
    form, law, num_stages, affine = FORMS[name]
    z, noise = (
        np.array([0.6, 0.4]),
        np.random.default_rng(1).permutation(np.linspace(-1.6, 2.4, SIZE)),
    )
    noise = noise if law is None else (1 + np.tanh(noise)) / 2
    with jax.enable_x64(True):
        equation, data = blocked(model_of(form, law))
        assert (equation.blocks.num_stages, equation.blocks.affine) == (num_stages, affine)
        implicit.check_monotone(equation, data, z)

        def generate(u):
            return z[0] + np.exp(z[1]) * form(u, z[0])

        y, jacobian = jax.jit(lambda u: (generate(u), jax.jacfwd(generate)(u)))(noise)

        def invert(z):
            found, log_slope = implicit.invert(
                equation, data._replace(y=y), equation.unknowns(data, z)
            )
            return log_slope.sum() - found["u"] @ found["u"] / 2, (found["u"], log_slope)

        evaluate = jax.jit(jax.value_and_grad(invert, has_aux=True))
        (_, (found, log_slope)), gradient = jax.device_get(evaluate(z))
        steps = 1e-6 * np.eye(2)
        differences = [(evaluate(z + h)[0][0] - evaluate(z - h)[0][0]) / 2e-6 for h in steps]
    np.testing.assert_allclose(found, noise, rtol=1e-9)
    np.testing.assert_allclose(log_slope.sum(), -np.linalg.slogdet(jacobian)[1], rtol=1e-9)
    np.testing.assert_allclose(gradient, differences, rtol=1e-5)


def test_data_beyond_the_range_have_no_noise():
    with jax.enable_x64(True):
        equation, data = blocked(model_of(*FORMS["bounded"][:2]), 3)
        params = {"mu": 0.0, "sigma": 1.0}
        invert = jax.jit(lambda y: implicit.invert(equation, data._replace(y=y), params))
        found = invert(np.array([-0.1, 0.75, 2.1]))[0]["u"]
    np.testing.assert_allclose(found, [np.nan, 0.5, np.nan])


def test_small_blocks_are_found_in_a_large_sample():
    with jax.enable_x64(True):
        equation, _ = blocked(model_of(FORMS["rotated pairs"][0]), 100_000)
    assert [rows.shape for rows in equation.blocks.groups] == [(50_000, 2)]


def test_a_large_dense_equation_is_refused():
    with jax.enable_x64(True), pytest.raises(nf.FiducialError, match="the limit is 2,000"):
        blocked(model_of(lambda u, _: u + u.mean()), 3000)


@pytest.mark.parametrize("form", [jnp.square, jnp.abs, jnp.sin])
def test_an_equation_that_turns_is_refused(form):
    with pytest.raises(nf.FiducialError, match=r"y\[0\] is not monotone"):
        nf.FiducialModel(model_of(lambda u, _: form(u))).sample(0, Y)


@pytest.mark.parametrize("name", ["curved pairs", "volatility"])
def test_the_inverse_has_forward_derivatives_in_float32(name):
    model = model_of(FORMS[name][0])
    with jax.enable_x64(True):
        blocks = blocked(model)[0].blocks

    def slopes(dtype):
        with jax.enable_x64(dtype == np.float64):
            equation, data, _ = bind(model, (Y.astype(dtype),), {})
            equation = dataclasses.replace(equation, blocks=blocks)

            def noise(mu):
                return implicit.invert(equation, data, {"mu": mu, "sigma": 1 + mu})[0]["u"]

            return np.asarray(jax.jit(jax.jacfwd(noise))(dtype(0.5)))

    single = slopes(np.float32)
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, slopes(np.float64), rtol=1e-3)


def least_squares(y, ones):
    """The law of mu in y = mu * ones + sigma * u, with white normal noise."""
    estimate = ones @ y / (ones @ ones)
    error = np.linalg.norm(y - estimate * ones) / np.sqrt((len(y) - 1) * (ones @ ones))
    return stats.t(len(y) - 1, estimate, error)


@pytest.mark.parametrize(
    ("form", "matrix"),
    [
        (FORMS["dense"][0], MIXING),
        (recursion(lambda x, e, _: 0.7 * x + e), np.tril(0.7 ** np.subtract.outer(ROWS, ROWS))),
    ],
    ids=["dense", "recursion"],
)
def test_correlated_noise_gives_generalised_least_squares(form, matrix):
    idata = nf.FiducialModel(model_of(form)).sample(0, 1e9 + Y)
    white = np.linalg.solve(matrix, np.stack([Y, np.ones(SIZE)], axis=1))
    assert idata.posterior.attrs["fiducial_kind"] == "conditional"
    assert_law(draws(idata, "mu") - 1e9, least_squares(*white.T))


def test_transformed_uniform_noise_gives_students_law():
    model = model_of(lambda u, _: jax.scipy.special.ndtri(u), dist.Uniform())
    idata = nf.FiducialModel(model).sample(0, 1e-12 * Y)
    assert_law(1e12 * draws(idata, "mu"), least_squares(Y, np.ones(SIZE)))
