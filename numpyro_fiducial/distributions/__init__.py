"""Exact laws, as NumPyro distributions with `cdf` and `icdf`."""

from numpyro_fiducial.distributions.behrens_fisher import BehrensFisher
from numpyro_fiducial.distributions.correlation import Correlation
from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto
from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.distributions.truncated_pareto import TruncatedPareto

__all__ = ["GEV", "BehrensFisher", "Correlation", "GeneralizedPareto", "Law", "TruncatedPareto"]
