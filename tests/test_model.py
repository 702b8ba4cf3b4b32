"""The front of the engine: labels, compiling, precision settings and the pure sampler."""

import contextlib
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial.equation import program
from tests import equations as eq
from tests.support import assert_law, draws

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])


@contextlib.contextmanager
def counted_compilations():
    events = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_plates_dims_and_coords_label_the_result():
    def line(X, y):
        beta, sigma = numpyro.param("beta", np.zeros(2)), eq.positive("sigma")
        with numpyro.plate("point", len(y)):
            mean = numpyro.deterministic("mean", X @ beta)
            nf.observe("y", mean + sigma * numpyro.sample("u", dist.Normal()), obs=y)

    model = nf.FiducialModel(line, dims={"beta": ["term"]}, coords={"term": ["one", "x"]})
    X = np.column_stack([np.ones(6), np.arange(6)])
    result = model.sample(7, X, y=Y, num_chains=2, num_samples=500, keep_noise=True)
    assert result["posterior"]["beta"].sel(term="x").shape == (2, 500)
    assert (
        result["posterior"]["mean"].dims == result["noise"]["u"].dims == ("chain", "draw", "point")
    )
    assert result["observed_data"]["y"].dims == ("point",)
    np.testing.assert_array_equal(result["constant_data"]["X"], X)
    assert result["posterior"].attrs["seed"] == 7


@pytest.mark.parametrize("law", ["normal", "cauchy", "exponential"])
def test_more_data_sets_of_one_shape_compile_nothing(law):
    def model(y):
        eq.one_sample(y, law)

    generator = np.random.default_rng(0)
    with counted_compilations() as first:
        nf.FiducialModel(model).sample(0, generator.normal(size=11))
    with counted_compilations() as later:
        for seed in range(1, 6):
            y = generator.standard_cauchy(11) * 10.0**seed
            nf.FiducialModel(model).sample(seed, y if seed % 2 else y.tolist())
    assert first
    assert not later


def test_a_changed_closure_or_array_is_never_stale():
    known = {"scale": 1.0, "shift": np.zeros(6), "law": "normal"}

    def located(y):
        mu = numpyro.param("mu", 0.0)
        nf.observe("y", mu + known["shift"] + known["scale"] * eq.noise(6, known["law"]), obs=y)

    model, y = nf.FiducialModel(located), Y.copy()

    def check(law):
        assert_law(draws(model.sample(0, y), "mu"), law)

    check(stats.norm(Y.mean(), 6**-0.5))
    known["scale"] = 3.0
    check(stats.norm(Y.mean(), 3 * 6**-0.5))
    known["shift"] += 10
    y += 100
    check(stats.norm(Y.mean() + 90, 3 * 6**-0.5))
    known["law"] = "exponential"
    check(stats.weibull_max(1, loc=Y.min() + 90, scale=0.5))


def test_float32_nuts_shares_arrays_before_and_after():
    x = np.array([0.1, 0.7, 1.3, 2.9, 3.3, 4.7]) + 1e4

    def bayesian(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x, 1e3), obs=y)

    def line(y):
        a, b = numpyro.param("a", 0.0), numpyro.param("b", 0.0)
        numpyro.deterministic("design", b * 0 + x)
        nf.observe("y", a + b * x + eq.positive("sigma") * eq.noise(6), obs=y)

    def nuts():
        mcmc = MCMC(NUTS(bayesian), num_warmup=20, num_samples=20, progress_bar=False)
        mcmc.run(jax.random.key(0), Y)
        return mcmc.get_samples()["b"]

    before = nuts()
    result = nf.FiducialModel(line).sample(0, Y)
    np.testing.assert_array_equal(draws(result, "design")[0, 0], x)
    assert_law(draws(result, "b"), eq.coefficient_laws(np.column_stack([np.ones(6), x]), Y)[1])
    assert not jax.config.jax_enable_x64
    assert before.dtype == np.float32
    np.testing.assert_array_equal(nuts(), before)


def test_the_sampler_runs_under_jit_and_vmap_and_flags_failure():
    sampler = eq.location_scale("normal").sampler(Y, num_samples=4000)
    sets = np.stack([Y, 1e3 * Y[::-1] - 5e5, np.ones(6), np.full(6, np.nan)])
    with pytest.raises(nf.FiducialError, match="enable_x64"):
        jax.jit(sampler)(jax.random.key(0), {"y": Y})
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), len(sets))
        values, info = jax.device_get(jax.jit(jax.vmap(sampler))(keys, {"y": sets}))
    assert info.ok.tolist() == [True, True, False, False]
    assert np.isnan(values["mu"][2:]).all()
    for y, mu in zip(sets[:2], values["mu"], strict=False):
        assert_law(mu.reshape(4, -1), eq.normal_laws(y)[0])


def test_threads_and_pickles_give_the_same_draws():
    model = nf.FiducialModel(eq.one_sample)
    expected = [draws(model.sample(seed, Y + seed), "mu") for seed in range(8)]
    copy = pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda seed: draws(copy.sample(seed, Y + seed), "mu"), range(8)))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("chains", "samples"), [(1, 1), (1, 50), (3, 7)])
def test_very_short_runs(chains, samples):
    result = eq.location_scale("normal").sample(0, Y, num_chains=chains, num_samples=samples)
    assert draws(result, "mu").shape == (chains, samples)
    assert len(np.unique(draws(result, "mu"))) > chains * samples / 2


def test_programs_of_many_shapes_are_let_go():
    for size in range(3, 8 + program.MAX_PROGRAMS + 3):
        program.trace_program(eq.one_sample, (np.ones(size, np.float32),), {})
    gc.collect()
    alive = [item for item in gc.get_objects() if type(item) is program.Program]
    sized = [p for p in alive if p.names("guess") == ["mu", "sigma"] and not p.kernels]
    assert len(sized) <= program.MAX_PROGRAMS
