"""Every other public call, beside its plain equivalent where one exists."""

# ruff: noqa: B023

import subprocess
import sys
import warnings

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS
from scipy import stats

import numpyro_fiducial as nf
from benchmarks.harness import data_set, equation, haar_by_hand, median_time, timed

MILLION = {"num_samples": 250_000}


def gumbel():
    """draws per second for a Gumbel sample of 20, ours counted as effective (goal: ratio 2)"""
    if sys.version_info < (3, 12):
        yield ("fitdistcp needs Python 3.12",)
        return
    from fitdistcp.gumbel import tsf

    warnings.filterwarnings("ignore", module="fitdistcp")

    yield "draws", "ours", "fitdistcp", "ratio"
    model, sets = nf.FiducialModel(equation), [data_set(s, 20, 1, "gumbel") for s in range(6)]
    for count in (4000, 100_000):

        def ours(seed, count=count):
            return model.sample(seed, *sets[seed], "gumbel", num_samples=count // 4)

        def theirs(seed, count=count):
            return tsf(count, sets[seed][1])["theta_samples"]

        sigma = ours(1)["posterior"]["sigma"].values
        reference = np.asarray(theirs(1)).reshape(-1, 2) if len(theirs(1)) != 2 else theirs(1).T
        assert abs(np.median(sigma) / np.median(reference[:, 1]) - 1) < 0.03
        rates = float(az.ess(sigma)) / median_time(ours), count / median_time(theirs)
        yield count, *map(round, rates), rates[0] / rates[1]


def closed_forms():
    """seconds for a million draws of a ready model, beside plain NumPy (goal: ratio 1.5)"""
    yield "model", "n", "ours", "NumPy", "ratio"

    def normal(rng, y):
        sigma = np.sqrt(len(y) * y.var() / rng.chisquare(len(y) - 1, 10**6))
        return y.mean() + sigma * rng.standard_normal(10**6) / np.sqrt(len(y)), sigma

    def gamma_scale(rng, y):
        return (y.sum() / rng.standard_gamma(2 * len(y), 10**6),)

    jobs = [(nf.models.normal(), normal, "sigma"), (nf.models.gamma_scale(2), gamma_scale, "theta")]
    for model, formula, name in jobs:
        for size in (10, 100_000):
            y = np.random.default_rng(0).gamma(2, size=size)
            draws = model.sample(0, y, **MILLION)["posterior"][name].values.ravel()
            assert stats.ks_2samp(draws, formula(np.random.default_rng(1), y)[-1]).pvalue > 1e-6
            ours = median_time(lambda seed, m=model, y=y: m.sample(seed, y, **MILLION))
            theirs = median_time(lambda seed, f=formula, y=y: f(np.random.default_rng(seed), y))
            yield formula.__name__, size, ours, theirs, ours / theirs


def reading_results():
    """seconds on a million draws, beside plain NumPy and ArviZ (goal: ratio 1)"""
    yield "call", "ours", "plain", "ratio"
    result = nf.FiducialModel(equation).sample(0, *data_set(0, 20, 1), **MILLION)
    sigma = result["posterior"]["sigma"].values

    def limits(_):
        errors = [az.mcse(sigma, method="quantile", prob=p) for p in (0.025, 0.975)]
        return np.quantile(sigma, [0.025, 0.975]), errors

    def action(_):
        logs = np.log(sigma)
        return np.exp(logs.mean()), logs.var(), az.mcse(logs)

    np.testing.assert_allclose(tuple(nf.interval(result, "sigma")), limits(0)[0], rtol=1e-3)
    np.testing.assert_allclose(nf.decide(result, "sigma", loss="log").action, action(0)[0])
    for name, ours, theirs in [
        ("interval", lambda _: nf.interval(result, "sigma"), limits),
        ("decide", lambda _: nf.decide(result, "sigma", loss="log"), action),
        ("summary", lambda _: nf.summary(result), lambda _: az.summary(result)),
    ]:
        times = median_time(ours, 2), median_time(theirs, 2)
        yield name, *times, times[0] / times[1]


def normal_statistics(mean, sd, n):
    mu = numpyro.param("mu", 0.0)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    z, chi2 = numpyro.sample("z", dist.Normal()), numpyro.sample("chi2", dist.Chi2(n - 1.0))
    nf.observe("mean", mu + sigma * z / n**0.5, obs=mean)
    nf.observe("sd", sigma * (chi2 / (n - 1)) ** 0.5, obs=sd)


def digits():
    """seconds to `precision=0.001`, beside the plain draws that give the same error"""
    yield "model", "draws", "seconds", "plain draws", "seconds"
    for fn, data in [(normal_statistics, (12.2, 0.6, 5)), (equation, data_set(0, 30, 3))]:
        model = nf.FiducialModel(fn)
        result = model.sample(0, *data, precision=0.001)
        plain = model.sample(0, *data, num_samples=100_000)
        limits, other = nf.interval(result, "sigma"), nf.interval(plain, "sigma")
        assert abs(limits.high - other.high) < 5 * np.hypot(limits.mcse, other.mcse)
        per_chain = round(100_000 * (other.mcse / (0.001 * (other.high - other.low))) ** 2)
        yield (
            fn.__name__,
            result["posterior"]["sigma"].size,
            median_time(lambda seed: model.sample(seed, *data, precision=0.001), 3),
            4 * per_chain,
            median_time(lambda seed: model.sample(seed, *data, num_samples=per_chain), 1),
        )


def importing():
    """seconds for a new process to import the library, beside NumPyro and ArviZ alone"""
    yield "ours", "NumPyro and ArviZ", "ratio"
    commands = [
        [sys.executable, "-c", f"import {names}"]
        for names in ("numpyro_fiducial", "numpyro, arviz")
    ]
    times = [
        median_time(lambda _: subprocess.run(command, capture_output=True, check=True), 3)
        for command in commands
    ]
    yield *times, times[0] / times[1]


def gamma_site(y):
    shape = numpyro.param("shape", 1.0, constraint=constraints.positive)
    rate = numpyro.param("rate", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Gamma(shape, rate), obs=y)


def _nuts(fn, X, y):
    mcmc = MCMC(NUTS(fn), num_warmup=500, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), X, y)
    return mcmc.get_samples()


def other_calls():
    """seconds for the first call and for a repeat"""
    import formulaic
    import pandas as pd

    yield "call", "n", "first", "repeat"
    model, rng = nf.FiducialModel(equation), np.random.default_rng(0)
    for size in (30, 3000):
        X, y = data_set(0, size, 3)
        life, group, fit = rng.weibull(2, size), np.arange(size) % 6, model.sample(0, X, y)
        matrices = formulaic.model_matrix(
            "y ~ x + C(g)", pd.DataFrame({"y": y, "x": X[:, 1], "g": group})
        )
        sets = {k: {"y": rng.gumbel(size=6 + k % 25)} for k in range(40)}
        jobs = {
            "explain": lambda: model.explain(X, y),
            "predict": lambda: model.predict(0, fit, X, None),
            "derive": lambda: model.derive(fit, ratio=lambda v: v["beta"][1] / v["sigma"]),
            "NUTS on haar_model": lambda: _nuts(model.haar_model(X, y), X, y),
            "NUTS on a hand-written prior": lambda: _nuts(haar_by_hand, X, y),
            "gamma likelihood site": lambda: nf.FiducialModel(gamma_site).sample(0, life),
            "censored Weibull": lambda: nf.models.weibull().sample(
                0, np.minimum(life, 1), right_censored=life > 1
            ),
            "random effects": lambda: nf.models.random_effects().sample(0, group, y),
            "formula": lambda: nf.models.linear().sample(0, matrices.rhs, matrices.lhs),
        }
        if size == 30:
            jobs["sample_many, 40 sets"] = lambda: nf.models.location_scale(
                dist.Gumbel()
            ).sample_many(0, sets)
        for name, job in jobs.items():
            yield name, size, timed(job)[0], timed(job)[0]
