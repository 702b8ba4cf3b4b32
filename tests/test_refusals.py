"""Where no right answer exists, the error names the cause."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_fiducial as nf
from tests import equations as eq

Y = np.array([1.2, 0.4, 3.0, 2.6, 1.9])
X = np.column_stack([np.ones(5), np.arange(5.0)])


def mu():
    return numpyro.param("mu", 0.0)


def observing(value, obs=lambda y: y):
    return lambda y: nf.observe("y", value(y), obs=obs(y))


MISTAKES = {
    "no unknown": observing(lambda y: eq.noise(5)),
    "'y' has no noise": observing(lambda y: mu() + jnp.zeros(5)),
    "no observed site": lambda y: mu() + eq.noise(5),
    "obs=None": observing(lambda y: mu() + eq.noise(5), lambda y: None),
    "'idle' enters no equation": observing(lambda y: (eq.positive("idle"), mu() + eq.noise(5))[1]),
    "'idle' is never used": observing(lambda y: (eq.noise(2, name="idle"), mu() + eq.noise(5))[1]),
    "own noise": observing(lambda y: mu() + numpyro.sample("u", dist.Normal())),
    "only 1 value": observing(lambda y: mu() * X[:, 1] + numpyro.sample("u", dist.Normal())),
    r"\(5, 5\).*column": observing(lambda y: mu() * X[:, 1:] + eq.noise(5)),
    "traced value.*NumPy": observing(lambda y: np.exp(mu()) + eq.noise(5)),
    "Python `if`": observing(lambda y: (mu() if y[0] > 0 else 0.0) + eq.noise(5)),
    "monotone": observing(lambda y: mu() + eq.noise(5) ** 2),
    "lengths match": observing(lambda y: mu() * jnp.ones(4) + eq.noise(5)),
    "only in combination": observing(lambda y: mu() * numpyro.param("b", 1.0) + eq.noise(5)),
    "factor": observing(lambda y: (numpyro.factor("f", 0.0), mu() + eq.noise(5))[1]),
    r"y\[1\] is nan": observing(lambda y: mu() + eq.noise(5), lambda y: jnp.log(y - 1)),
    "separate peaks": observing(lambda y: 2 + jnp.sin(X[:, 1] + mu()) + 0.3 * eq.noise(5)),
    "`num_chains`.*option": lambda y, num_chains=2: eq.one_sample(y),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_in_the_model(message):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(MISTAKES[message]).sample(0, Y)


def scaled_uniform(y):
    u = numpyro.sample("u", dist.Uniform(0.5, 1.5).expand([len(y)]))
    nf.observe("y", eq.positive("theta") * u, obs=y)


NO_FIDUCIAL = [
    ("constant", eq.one_sample, [np.full(5, 2.5)]),
    ("constant", eq.one_sample, [np.zeros(5)]),
    ("constant", eq.one_sample, [[2.5, 2.5]]),
    ("fit perfectly", eq.regression, [X, 0.3 + 0.1 * X[:, 1]]),
    ("too few observations", eq.one_sample, [[2.5]]),
    ("too few observations", eq.regression, [X[:2], Y[:2]]),
    ("ties", eq.one_sample, [[1.0, 1, 1, 2, 5], "cauchy"]),
    ("every value.*censored", eq.weibull, [Y, np.ones(5, bool)]),
    ("1 uncensored observation", eq.weibull, [[410, 520, 655, 700], [True, True, True, False]]),
    ("produce these data", eq.weibull, [Y - 1]),
    ("cannot produce", scaled_uniform, [Y]),
    ("contradictory", eq.weibull, [Y, [0, 0, 2, 0, 0]]),
    ("one flag for each", eq.weibull, [Y, [True, False]]),
]


@pytest.mark.parametrize(("message", "fn", "args"), NO_FIDUCIAL)
def test_data_without_a_fiducial(message, fn, args):
    with pytest.raises(nf.FiducialError, match=message):
        nf.FiducialModel(fn).sample(0, *args)


def test_a_run_that_fails_its_checks_carries_its_draws():
    # The likelihood levels off as the rate grows, and the Jacobian grows with it.
    def runaway(y):
        rate = numpyro.param("rate", 1.0)
        mean = jnp.tanh(rate) * X[:, 1]
        nf.observe("y", mean + (1 + 1e-3 * jnp.sin(rate**2 + X[:, 1])) * eq.noise(5), obs=y)

    with pytest.raises(nf.FiducialError) as caught:
        nf.FiducialModel(runaway).sample(0, X[:, 1] + 0.1)
    assert caught.value.draws["rate"].shape == (4, 1000)


def test_limits_are_checked_before_allocating():
    def crowded(y):
        nf.observe("y", numpyro.param("beta", np.zeros(5000)).sum() + eq.noise(5), obs=y)

    with pytest.raises(nf.FiducialError, match="5,000 unknowns; the limit"):
        nf.FiducialModel(crowded).sample(0, Y)
    with pytest.raises(nf.FiducialError, match="values in one result"):
        nf.FiducialModel(eq.one_sample).sample(0, Y, num_samples=10**9)
