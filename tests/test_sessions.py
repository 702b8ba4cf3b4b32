"""Long runs and long sessions: progress, Ctrl-C, memory, and pickles of the ready models."""

import gc
import pickle
import signal

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_fiducial as nf
from numpyro_fiducial.fitting import posterior
from tests import equations as eq
from tests.support import draws

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])


def cubic(y):
    theta = numpyro.param("theta", 0.0)
    nf.observe("y", theta + theta**3 + numpyro.sample("u", dist.Normal()), obs=y)


def many_means(y):
    mu = numpyro.param("mu", np.zeros(y.shape[1]))
    nf.observe("y", mu + numpyro.sample("u", dist.Normal().expand(y.shape)), obs=y)


ROUTES = {
    "chain": (eq.one_sample, Y, 20_000),
    "solve": (cubic, 1.0, 2000),
    "nuts": (many_means, np.random.default_rng(0).normal(size=(50, 31)), 1000),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_run_reports_its_progress_and_hears_ctrl_c(route, monkeypatch):
    fn, y, num_samples = ROUTES[route]
    shares, progress = [], posterior.progress

    def interrupted(*args, **kwargs):
        bar = progress(*args, **kwargs)

        def update(step):
            shares.append(step)
            if step > 0:
                signal.raise_signal(signal.SIGINT)

        bar.update = update
        return bar

    monkeypatch.setattr(posterior, "progress", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            nf.FiducialModel(fn).sample(0, y, num_samples=num_samples)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 0 < shares[-1] < 1
    assert not jax.enable_x64.value


def test_a_log_gets_no_progress_bar_unless_it_asks(capsys):
    model = nf.FiducialModel(eq.one_sample)
    model.sample(0, Y)
    assert capsys.readouterr().err == ""
    model.sample(0, Y, progress_bar=True)
    assert "0%" in capsys.readouterr().err


def test_repeated_fits_keep_no_objects():
    model = nf.FiducialModel(eq.one_sample)

    def objects_after(seeds):
        for seed in seeds:
            model.sample(seed, Y + seed, num_samples=100)
        gc.collect()
        return len(gc.get_objects()) + len(jax.live_arrays())

    before = objects_after(range(50))
    assert objects_after(range(50, 150)) - before < 100


def power(V, R):
    return V**2 / R


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (nf.models.normal(), {"y": Y}),
        (nf.models.linear(sigma=2.0), {"X": np.vander(np.arange(6.0), 2), "y": Y}),
        (nf.models.gamma_scale(2), {"y": Y}),
        (nf.models.measurement(power, R=dist.Uniform(49.9, 50.1)), {"V": Y}),
    ],
)
def test_a_pickled_ready_model_gives_the_same_draws(model, data):
    first, second = (m.sample(0, **data) for m in (model, pickle.loads(pickle.dumps(model))))
    for name in first["posterior"].data_vars:
        np.testing.assert_array_equal(draws(first, name), draws(second, name))


def cdf(t, theta):
    return jax.nn.sigmoid(t - theta)


def test_every_ready_model_pickles():
    needs = {"gamma_scale": [2], "gpd": [0], "scaled_uniform": [0.5], "measurement": [power]}
    needs |= {"location_scale": [dist.Gumbel()], "from_cdf": [cdf]}
    for name in nf.models.__all__:
        options = {"params": {"theta": 0.0}} if name == "from_cdf" else {}
        model = getattr(nf.models, name)(*needs.get(name, ()), **options)
        assert type(pickle.loads(pickle.dumps(model))) is type(model)
