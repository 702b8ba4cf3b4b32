"""A regression with non-normal noise, beside NumPyro's NUTS on its hand-written Haar model."""

import functools

import arviz as az
import jax
import numpy as np
import numpyro  # noqa: F401  (ArviZ 1.x loads it lazily, and breaks if a submodule comes first)
from numpyro.infer import MCMC, NUTS
from numpyro.infer.hmc import hmc
from numpyro.infer.util import potential_energy

import numpyro_fiducial as nf
from benchmarks.harness import (
    check_agreement,
    data_set,
    equation,
    haar_by_hand,
    in_new_process,
    least_ess,
    timed,
)

JOBS = [(20, 1, "t4"), (50, 4, "t4"), (1000, 10, "t4"), (10_000, 20, "t4")]
JOBS += [(13, 2, "gumbel"), (300, 7, "logistic")]
CHAIN_METHODS = ("sequential", "vectorized")
REPEATS = 21


def mcmc_run(law, method):
    """`MCMC.run` and `az.from_numpyro`, with one MCMC object kept across data sets."""
    kernel = NUTS(functools.partial(haar_by_hand, law=law))
    settings = dict(num_warmup=500, num_samples=1000, num_chains=4, chain_method=method)
    mcmc = MCMC(kernel, progress_bar=False, jit_model_args=True, **settings)

    def fit(seed, X, y):
        with jax.enable_x64(True):
            mcmc.run(jax.random.key(seed), X.copy(), y.copy())
            return az.from_numpyro(mcmc, log_likelihood=False)["posterior"]

    return fit


def our_fit(law):
    model = nf.FiducialModel(equation)
    return lambda seed, X, y: model.sample(seed, X, y, law)["posterior"]


def compiled_nuts(X, law):
    """Four chains of NumPyro's NUTS kernel, warm-up included, as one pure function."""

    def chain(key, y):
        energy = functools.partial(potential_energy, haar_by_hand, (X, y, law), {})
        initialise, step = hmc(energy, algo="NUTS")
        start = {"beta": np.zeros(X.shape[1]), "log_sigma": np.float64(0)}
        state = initialise(start, 500, rng_key=key)
        path = jax.lax.scan(lambda state, _: (new := step(state), new.z), state, length=1500)[1]
        return {"beta": path["beta"][500:], "sigma": jax.numpy.exp(path["log_sigma"][500:])}

    return lambda key, y: jax.lax.map(lambda k: chain(k, y), jax.random.split(key, 4))


def first_time(who, rows, columns, law):
    fit = our_fit(law) if who == "ours" else mcmc_run(law, who)
    return [timed(fit, 0, *data_set(0, rows, columns, law))[0]]


def first_answer():
    """seconds to a first result in a new process, after imports (goal: ratio 0.25)"""
    yield "n", "coefficients", "noise", "ours", "MCMC.run", "ratio"
    for job in JOBS[:3]:
        ours, *theirs = (
            in_new_process("regression", f"first_time{(who, *job)}")[0]
            for who in ("ours", *CHAIN_METHODS)
        )
        yield *job, ours, min(theirs), ours / min(theirs)


def rate(fit, job, repeats):
    """Effective draws per second on fresh data, after one fit that compiles; and a fit."""
    fit(0, *data_set(0, *job))
    runs = [timed(fit, seed, *data_set(seed, *job)) for seed in range(1, repeats + 1)]
    return float(np.median([least_ess(draws) / seconds for seconds, draws in runs])), runs[0][1]


def compared(job, ours, rivals):
    our_rate, our_draws = rate(ours, job, REPEATS if job[0] < 5000 else 3)
    results = [rate(rival, job, 2 if job[0] < 5000 else 1) for rival in rivals]
    check_agreement(our_draws, results[0][1])
    their_rate = max(result[0] for result in results)
    return *job, round(our_rate), round(their_rate), our_rate / their_rate


def repeat_fits():
    """effective draws per second of a repeat `.sample` (goal: ratio 200)"""
    yield "n", "coefficients", "noise", "ours", "MCMC.run", "ratio"
    for job in JOBS:
        methods = CHAIN_METHODS if job[0] < 5000 else CHAIN_METHODS[:1]
        yield compared(job, our_fit(job[2]), [mcmc_run(job[2], method) for method in methods])


def compiled_sampler():
    """effective draws per second of `jax.jit(model.sampler(...))` (goal: ratio 5 to 10)"""
    yield "n", "coefficients", "noise", "ours", "compiled NUTS", "ratio"
    for job in JOBS:
        X, y = data_set(0, *job)
        sampler = nf.FiducialModel(equation).sampler(X, y, job[2], num_samples=4000)
        with jax.enable_x64(True):
            keys = [jax.random.key(seed) for seed in range(REPEATS + 1)]
            ours, theirs = (
                lambda seed, _, y, run=jax.jit(run), keys=keys: run(keys[seed], y)  # noqa: B008
                for run in (lambda key, y, f=sampler: f(key, {"y": y})[0], compiled_nuts(X, job[2]))
            )
            row = compared(job, ours, [theirs])
        yield row


def coverage_study():
    """seconds for 2,000 data sets, beside compiled NUTS at equal ESS (goal: ratio 10)"""
    yield "n", "coefficients", "noise", "ours", "compiled NUTS", "ratio"
    for job in JOBS[:2]:
        X, y = data_set(0, *job)
        model, truth = nf.FiducialModel(equation), {"beta": np.ones(job[1]), "sigma": 1.0}
        study = functools.partial(nf.coverage, model, num_samples=1000)
        study(0, truth, X, y)
        seconds, result = timed(study, 1, truth, X, y)
        assert (abs(result["coverage"] - result["level"]) < 0.03).all()
        with jax.enable_x64(True):
            run, key = jax.jit(compiled_nuts(X, job[2])), jax.random.key(0)
            their_rate, _ = rate(lambda _, X, y, run=run, key=key: run(key, y), job, 5)
        theirs = 2000 * least_ess(model.sampler(X, y)(0, {"y": y})[0]) / their_rate
        yield *job, seconds, theirs, theirs / seconds
