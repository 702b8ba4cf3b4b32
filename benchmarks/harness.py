"""The shared job, and how its answers are timed and checked."""

import subprocess
import sys
import time

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import numpyro_fiducial as nf

# Each law in NumPyro, at a location and a scale, and in NumPy.
LAWS = {
    "t4": (lambda *at: dist.StudentT(4, *at), lambda rng, n: rng.standard_t(4, n)),
    "logistic": (dist.Logistic, lambda rng, n: rng.logistic(size=n)),
    "gumbel": (dist.Gumbel, lambda rng, n: rng.gumbel(size=n)),
}


def equation(X, y, law="t4"):
    beta = numpyro.param("beta", np.zeros(X.shape[1]))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    u = numpyro.sample("u", LAWS[law][0](0.0, 1.0).expand([len(X)]))
    nf.observe("y", X @ beta + sigma * u, obs=y)


def haar_by_hand(X, y, law="t4"):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (X.shape[1],)))
    log_sigma = numpyro.sample("log_sigma", dist.ImproperUniform(constraints.real, (), ()))
    sigma = numpyro.deterministic("sigma", jax.numpy.exp(log_sigma))
    numpyro.sample("y", LAWS[law][0](X @ beta, sigma), obs=y)


def data_set(seed, rows, columns, law="t4"):
    """One design for each size, with fresh observations for each seed."""
    X = np.random.default_rng(rows).normal(size=(rows, columns))
    X[:, 0] = 1
    return X, X @ np.linspace(1, 2, columns) + LAWS[law][1](np.random.default_rng(seed), rows)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return time.perf_counter() - start, result


def median_time(function, repeats=5):
    """Seconds for `function(seed)`, after one call that compiles."""
    function(0)
    return float(np.median([timed(function, seed)[0] for seed in range(1, repeats + 1)]))


def columns(draws):
    """The coefficients and the scale, as an array (p, chain, draw)."""
    beta, sigma = np.asarray(draws["beta"]), np.asarray(draws["sigma"])
    return np.concatenate(
        [np.moveaxis(beta.reshape(4, -1, beta.shape[-1]), 2, 0), sigma.reshape(1, 4, -1)]
    )


def least_ess(draws):
    return min(float(az.ess(column)) for column in columns(draws))


def check_agreement(ours, theirs):
    """Two fits of one data set put the same mass below the other's quartiles."""
    size = 1 / (1 / least_ess(ours) + 1 / least_ess(theirs))
    for first, second in zip(columns(ours), columns(theirs), strict=True):
        for p in (0.25, 0.75):
            share = (first < np.quantile(second, p)).mean()
            assert abs(share - p) < 6 * np.sqrt(p * (1 - p) / size), "the timed fits disagree"


def in_new_process(module, call):
    """The numbers that `print(*call)` gives in a fresh interpreter."""
    script = f"from benchmarks.{module} import *; print(*{call})"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return [float(word) for word in output.stdout.split()]
