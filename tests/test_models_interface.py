"""What every ready model can do, and that its short route agrees with the general one."""

import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

import numpyro_fiducial as nf
from tests.support import assert_mean, assert_share, draws
from tests.support_models import general

X = np.array([0.8, -1.3, 0.4, 1.7, -0.6])
Y = np.array([0.5, -0.7, 1.4, 1.1, -0.9])
POINTS, POSITIVE = {"x": X, "y": Y}, {"y": np.array([1.4, 2.6, 1.9, 2.2, 1.6])}
DESIGN = np.vander(X, 2)

# The model, its data, arguments that give a size without data, and values of its unknowns.
MODELS = {
    "normal": (nf.models.normal(), {"y": Y}, {"size": 5}, {"mu": 3.0, "sigma": 2.0}),
    "linear": (
        nf.models.linear(),
        {"X": DESIGN, "y": Y},
        {"X": DESIGN},
        {"beta": [1.0, 2.0], "sigma": 0.3},
    ),
    "behrens_fisher": (
        nf.models.behrens_fisher(),
        POINTS,
        {"size": 5},
        {"mu_x": 1.0, "sigma_x": 2.0, "mu_y": 0.0, "sigma_y": 0.5},
    ),
    "plane": (
        nf.models.plane(),
        POINTS,
        {"size": 5},
        {"mu_x": 1.0, "mu_y": 0.0, "sigma_x": 2.0, "sigma_y": 0.5, "rho": -0.4},
    ),
    "equal_variance": (nf.models.equal_variance(), POINTS, {"size": 5}, {"sigma": 3, "rho": -0.4}),
    "gamma_scale": (nf.models.gamma_scale(2), POSITIVE, {"size": 5}, {"theta": 7.0}),
    "scaled_uniform": (nf.models.scaled_uniform(0.5), POSITIVE, {"size": 5}, {"theta": 7.0}),
    "basu": (nf.models.basu(), {"x": 4 * X, "y": Y}, {"x": 4 * X}, {"rho": -0.3}),
    "correlation": (nf.models.correlation(), {"r": 0.7, "n": 5}, {"n": 5}, {"rho": -0.4}),
    "binomial": (nf.models.binomial(), {"trials": 20, "y": 3}, {"trials": 20}, {"p": 0.7}),
    "poisson": (nf.models.poisson(), {"exposure": 2.0, "y": 3}, {"exposure": 2.0}, {"rate": 9.0}),
}
# The right Haar prior of each group model.
PRIORS = {
    "normal": lambda v: 1 / v["sigma"],
    "linear": lambda v: 1 / v["sigma"],
    "behrens_fisher": lambda v: 1 / (v["sigma_x"] * v["sigma_y"]),
    "plane": lambda v: 1 / (v["sigma_x"] ** 2 * (1 - v["rho"] ** 2)),
    "equal_variance": lambda v: 1 / (v["sigma"] * (1 - v["rho"] ** 2)),
    "gamma_scale": lambda v: 1 / v["theta"],
    "scaled_uniform": lambda v: 1 / v["theta"],
}


def assert_same_law(first, second):
    """Each element of two independent samples (chain, draw, ...) has the same quantiles."""
    for index in np.ndindex(first.shape[2:]):
        a, b = first[..., *index], second[..., *index]
        for point in np.quantile([a, b], [0.05, 0.5, 0.95]):
            assert_mean(1.0 * (a <= point) - (b <= point), 0)


@pytest.mark.parametrize("name", MODELS)
def test_simulated_data_can_be_fitted_predicted_and_derived_from(name):
    model, data, sized, truth = MODELS[name]
    simulated = model.simulate(0, truth, **sized)
    idata = model.sample(1, **data | simulated)
    predicted = model.predict(2, idata, **sized)
    for site, value in simulated.items():
        assert draws(predicted, site, "posterior_predictive").shape == (4, 1000, *value.shape)
    first = next(iter(truth))
    derived = model.derive(idata, twice=lambda v: 2 * v[first])
    np.testing.assert_array_equal(derived["guarantees"]["twice"], idata["guarantees"][first])


@pytest.mark.parametrize("name", ["correlation", "equal_variance", "poisson"])
def test_limits_cover_as_their_guarantee_says(name):
    model, _, sized, truth = MODELS[name]
    study = nf.coverage(model, 0, truth, num_datasets=400, levels=(0.8,), **sized)
    fiducial = study.sel({"method": "fiducial", "level": 0.8})
    for quantity, verdict in study["guarantee"].to_series().items():
        for share in fiducial["coverage"].sel(quantity=quantity).values:
            if verdict == "exact" or (verdict == "conservative" and share < 0.8):
                assert_share(share, 0.8, 400)


@pytest.mark.parametrize("name", ["linear", "scaled_uniform", "basu"])
def test_a_sampler_answers_for_new_data_where_the_short_route_reads_arguments(name):
    model, data, sized, truth = MODELS[name]
    simulated = model.simulate(0, truth, **sized)
    idata = model.sample(1, **data | simulated)
    values, info = model.sampler(**data, num_samples=4000)(3, simulated)
    assert info.ok
    for unknown in truth:
        expected = draws(idata, unknown)
        assert_same_law(values[unknown].reshape(expected.shape), expected)


@pytest.mark.parametrize("name", PRIORS)
def test_the_short_route_agrees_with_the_general_one(name):
    model, data, _, _ = MODELS[name]
    short, long = model.sample(0, **data), general(model).sample(1, **data)
    assert short["posterior"].attrs["fiducial_kind"] == long["posterior"].attrs["fiducial_kind"]
    for variable in long["posterior"].data_vars:
        assert_same_law(draws(short, variable), draws(long, variable))
        # The order test is cautious, and need not find these two exact pivots.
        if (name, variable) not in [("plane", "intercept"), ("equal_variance", "rho")]:
            np.testing.assert_array_equal(*(r["guarantees"][variable] for r in (short, long)))


@pytest.mark.parametrize("name", PRIORS)
def test_the_bayesian_counterpart_has_the_right_haar_prior(name):
    model, data, _, truth = MODELS[name]
    idata, bayesian = model.sample(0, **data), model.haar_model(**data)
    offsets = []
    with jax.enable_x64(True):
        for draw in range(3):
            values = {unknown: draws(idata, unknown)[0, draw] for unknown in truth}
            _, sites = log_density(bayesian, (), data, values)
            prior = sum(sites[unknown]["fn"].log_prob(values[unknown]) for unknown in truth)
            offsets.append(float(prior) - np.log(PRIORS[name](values)))
    assert np.ptp(offsets) < 1e-7


@pytest.mark.parametrize(
    ("name", "observed"),
    [
        ("normal", {"y": np.ones(5)}),
        ("gamma_scale", {"y": Y + 0.5}),
        ("scaled_uniform", {"y": np.arange(1.0, 6)}),
        ("basu", {"y": 4.4 * X}),
        ("correlation", {"r": 1.0}),
    ],
)
def test_a_sampler_flags_data_that_a_fit_refuses(name, observed):
    model, data, _, _ = MODELS[name]
    assert not model.sampler(**data)(0, observed)[1].ok


def test_keeping_the_noise_does_not_change_basus_fiducial():
    model, data, _, _ = MODELS["basu"]
    kept = model.sample(0, **data, keep_noise=True)
    np.testing.assert_allclose(draws(kept, "rho"), draws(model.sample(0, **data), "rho"))
