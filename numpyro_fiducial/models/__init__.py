"""Ready models. Each function here returns a `FiducialModel`."""

from numpyro_fiducial.models.binormal import basu, correlation, equal_variance
from numpyro_fiducial.models.counts import binomial, poisson
from numpyro_fiducial.models.extremes import gev, gpd
from numpyro_fiducial.models.gammas import gamma
from numpyro_fiducial.models.laboratories import common_mean
from numpyro_fiducial.models.life import lognormal, weibull
from numpyro_fiducial.models.location import behrens_fisher, location_scale, normal
from numpyro_fiducial.models.points import plane
from numpyro_fiducial.models.regression import linear
from numpyro_fiducial.models.scale import gamma_scale, scaled_uniform
from numpyro_fiducial.models.segal import from_cdf
from numpyro_fiducial.models.uncertainty import measurement
from numpyro_fiducial.models.variance import random_effects

__all__ = [
    "basu",
    "behrens_fisher",
    "binomial",
    "common_mean",
    "correlation",
    "equal_variance",
    "from_cdf",
    "gamma",
    "gamma_scale",
    "gev",
    "gpd",
    "linear",
    "location_scale",
    "lognormal",
    "measurement",
    "normal",
    "plane",
    "poisson",
    "random_effects",
    "scaled_uniform",
    "weibull",
]
