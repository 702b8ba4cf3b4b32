"""Saturating curves, whose likelihoods have plateaus, fitted from the default guesses."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import curve_fit

import numpyro_fiducial as nf
from tests.equations import positive
from tests.support import assert_quantiles, draws

DOSE = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
RATES = {
    "saturated": np.array([76.0, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200]),
    "bending": np.array([9.0, -3, 4, 17, 22, 12, 27, 38, 79, 68, 121, 130]),
    "straight": np.array([8.0, -4, 1, 13, 18, 7, 20, 31, 66, 55, 121, 130]),
}


def michaelis_menten(dose, rate):
    mean = positive("top") * dose / (positive("half") + dose)
    numpyro.sample("rate", dist.Normal(mean, positive("sigma")), obs=rate)


def half_quantiles(rate, levels):
    """By quadrature over log half; the slope top / half and sigma integrate in closed form."""
    log_half = np.linspace(-6, 25, 20_001)
    half = np.exp(log_half)[:, None]
    curve = DOSE * half / (half + DOSE)
    bend = curve * DOSE / (half + DOSE)
    # The Jacobian is slope * |curve, bend, rate| / sigma, which leaves a t law for the slope.
    columns = np.stack([curve, bend, np.broadcast_to(rate, curve.shape)], axis=-1)
    volume = np.abs(np.diagonal(np.linalg.qr(columns, mode="r"), axis1=1, axis2=2)).prod(axis=1)
    size = (curve**2).sum(axis=1)
    slope = curve @ rate / size
    residual = rate @ rate - slope**2 * size
    density = volume * slope / np.sqrt(size) * residual ** (-(len(rate) - 1) / 2)
    cdf = cumulative_trapezoid(density, log_half, initial=0)
    return dict(zip(levels, np.exp(np.interp(levels, cdf / cdf[-1], log_half)), strict=True))


@pytest.mark.parametrize("shape", RATES)
def test_michaelis_menten_from_default_guesses(shape):
    result = nf.FiducialModel(michaelis_menten).sample(0, DOSE, RATES[shape], num_samples=2500)
    assert_quantiles(draws(result, "half"), half_quantiles(RATES[shape], [0.025, 0.5, 0.975]))


def test_dose_response_in_molar_units():
    def curve(dose, floor, span, ec50, hill):
        return floor + span / (1 + (ec50 / dose) ** hill)

    def assay(dose, y):
        mean = curve(dose, numpyro.param("floor", 0.0), *map(positive, ["span", "ec50", "hill"]))
        numpyro.sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    dose, truth = np.repeat(np.logspace(-9, -4.5, 10), 2), (5, 90, 2e-7, 1.2)
    y = np.random.default_rng(2).normal(curve(dose, *truth), 4)
    estimate, covariance = curve_fit(curve, dose, y, truth)
    ec50 = draws(nf.FiducialModel(assay).sample(0, dose, y), "ec50")
    # Least squares agrees to first order only.
    assert abs(np.median(ec50) - estimate[2]) < np.sqrt(covariance[2, 2]) / 2
