"""Ready models. Each function here returns a `FiducialModel`."""

from numpyro_fiducial.models.binormal import basu, correlation, equal_variance
from numpyro_fiducial.models.counts import binomial, poisson
from numpyro_fiducial.models.location import behrens_fisher, location_scale, normal
from numpyro_fiducial.models.points import plane
from numpyro_fiducial.models.regression import linear
from numpyro_fiducial.models.scale import gamma_scale, scaled_uniform
from numpyro_fiducial.models.segal import from_cdf

__all__ = [
    "basu",
    "behrens_fisher",
    "binomial",
    "correlation",
    "equal_variance",
    "from_cdf",
    "gamma_scale",
    "linear",
    "location_scale",
    "normal",
    "plane",
    "poisson",
    "scaled_uniform",
]
