"""Hand-written model functions that several test files share."""

import functools

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf

NOISE = {
    "normal": lambda: dist.Normal(),
    "cauchy": lambda: dist.Cauchy(),
    "laplace": lambda: dist.Laplace(),
    "exponential": lambda: dist.Exponential(),
    "uniform(-1,1)": lambda: dist.Uniform(-1, 1),
    "pareto": lambda: dist.Pareto(1.0, 3.0),
    "gumbel": lambda: dist.Gumbel(),
    "t3": lambda: dist.StudentT(3),
    "t4": lambda: dist.StudentT(4),
}


def positive(name, guess=1.0):
    return numpyro.param(name, guess, constraint=constraints.positive)


def noise(count, law="normal", name="u"):
    return numpyro.sample(name, NOISE[law]().expand([count]))


def one_sample(y, law="normal", right_censored=None):
    mu, sigma = numpyro.param("mu", 0.0), positive("sigma")
    nf.observe("y", mu + sigma * noise(len(y), law), obs=y, right_censored=right_censored)


def regression(X, y, law="normal"):
    beta, sigma = numpyro.param("beta", np.zeros(X.shape[1])), positive("sigma")
    nf.observe("y", X @ beta + sigma * noise(len(X), law), obs=y)


def weibull(y, right_censored=None):
    shape, scale = positive("shape"), positive("scale")
    life = scale * noise(len(y), "exponential") ** (1 / shape)
    numpyro.deterministic("b10", scale * (-jnp.log(0.9)) ** (1 / shape))
    nf.observe("y", life, obs=y, right_censored=right_censored)


def saturation(x, y, start=(1.0, 1.0)):
    top, rate = numpyro.param("top", start[0]), numpyro.param("rate", start[1])
    nf.observe("y", top * (1 - jnp.exp(-rate * x)) + positive("sigma") * noise(len(x)), obs=y)


def location_scale(law):
    return nf.FiducialModel(functools.partial(one_sample, law=law))


def normal_laws(y):
    """The exact fiducials of a normal sample's mean and precision, from SciPy."""

    n, variance = len(y), np.var(y, ddof=1)
    mean = stats.t(n - 1, np.mean(y), np.sqrt(variance / n))
    return mean, stats.chi2(n - 1, scale=1 / ((n - 1) * variance))


def coefficient_laws(X, y):
    """The Student laws of least-squares coefficients, from a QR factorisation."""

    scale = np.abs(X).max(axis=0)
    q, r = np.linalg.qr(X / scale)
    df = len(y) - X.shape[1]
    s = np.linalg.norm(y - q @ (q.T @ y)) / np.sqrt(df)
    centres, errors = np.linalg.solve(r, q.T @ y), s * np.linalg.norm(np.linalg.inv(r), axis=1)
    return [stats.t(df, c, e) for c, e in zip(centres / scale, errors / scale, strict=True)]


def least_ess(result):
    """The least bulk and tail effective sample sizes, as shares of the draws."""

    posterior = result["posterior"]
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    sizes = az.ess(result), az.ess(result, method="tail", prob=(0.05, 0.95))
    return tuple(min(v.values.min() for v in size.data_vars.values()) / count for size in sizes)


def grid_quantiles(axis, mass, probabilities=(0.025, 0.25, 0.5, 0.75, 0.975)):
    """Quantiles of a law given by its mass at the centres of equal cells."""
    cdf = (np.cumsum(mass) - mass / 2) / mass.sum()
    return {p: np.interp(p, cdf, axis) for p in probabilities}
