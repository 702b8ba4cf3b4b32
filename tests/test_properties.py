"""Symmetries that every fit must have, on generated data and generated group models."""

import jax.numpy as jnp
import numpy as np
import numpyro
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import numpyro_fiducial as nf
from tests import equations as eq
from tests.support import FALSE_ALARM, draws

quick = settings(max_examples=10, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)
LAWS = {"t4": stats.t(4), "gumbel": stats.gumbel_r(), "laplace": stats.laplace()}
laws = st.sampled_from(sorted(LAWS))
MODEL = nf.FiducialModel(eq.regression)
SIZE = 8


def data_set(seed, law):
    generator = np.random.default_rng(seed)
    X = np.column_stack([np.ones(SIZE), generator.normal(size=SIZE)])
    return X, X @ [1.0, -2.0] + 0.5 * LAWS[law].rvs(SIZE, random_state=generator)


def assert_same_law(first, second):
    # Every fourth state of a chain is as good as independent.
    assert stats.ks_2samp(first[:, ::4].ravel(), second[:, ::4].ravel()).pvalue > FALSE_ALARM


@quick
@given(seeds, laws, st.floats(-12, 12), st.floats(-1e6, 1e6))
def test_equivariance(seed, law, decades, shift):
    (X, y), unit = data_set(seed, law), 10.0**decades
    plain = MODEL.sample(seed, X, y, law)
    moved = MODEL.sample(seed + 1, X, unit * (y + shift), law)
    assert_same_law(draws(plain, "beta")[..., 0], draws(moved, "beta")[..., 0] / unit - shift)
    assert_same_law(draws(plain, "sigma"), draws(moved, "sigma") / unit)


@quick
@given(seeds, laws, st.permutations(range(SIZE)))
def test_the_order_of_the_rows_does_not_matter(seed, law, order):
    X, y = data_set(seed, law)
    plain, shuffled = MODEL.sample(seed, X, y, law), MODEL.sample(seed + 1, X[order], y[order], law)
    assert_same_law(draws(plain, "beta")[..., 1], draws(shuffled, "beta")[..., 1])


def reparameterised(X, y, mix):
    a, b, precision = numpyro.param("a", 0.0), numpyro.param("b", 0.0), eq.positive("precision")
    sigma = numpyro.deterministic("sigma", precision**-0.5)
    slope = numpyro.deterministic("slope", jnp.sinh(b) + mix * a)
    nf.observe("y", a + slope * X[:, 1] + sigma * eq.noise(SIZE, "t4"), obs=y)


@quick
@given(seeds, st.floats(-3, 3))
def test_reparameterising_changes_nothing(seed, mix):
    X, y = data_set(seed, "t4")
    plain = MODEL.sample(seed, X, y, "t4")
    other = nf.FiducialModel(reparameterised).sample(seed + 1, X, y, mix)
    assert_same_law(draws(plain, "beta")[..., 1], draws(other, "slope"))
    assert_same_law(draws(plain, "sigma"), draws(other, "sigma"))


@quick
@given(seeds, laws)
def test_draws_satisfy_the_equation(seed, law):
    X, y = data_set(seed, law)
    result = MODEL.sample(seed, X, y, law, keep_noise=True)
    fitted = draws(result, "beta") @ X.T + draws(result, "sigma")[..., None] * draws(
        result, "u", "noise"
    )
    np.testing.assert_allclose(fitted - y, 0, atol=1e-10)


@settings(quick, max_examples=4)
@given(seeds, laws)
def test_the_fiducial_cdf_at_the_truth_is_uniform(seed, law):
    ranks = []
    for index in range(100):
        result = MODEL.sample(index, *data_set([seed, index], law), law, num_samples=100)
        ranks.append(
            [(draws(result, "beta")[..., 1] < -2).mean(), (draws(result, "sigma") < 0.5).mean()]
        )
    for column in np.transpose(ranks):
        assert stats.kstest(column, "uniform").pvalue > FALSE_ALARM
