"""Simulation studies: how a model's limits and actions fare over repeated data sets."""

from numpyro_fiducial.studies.calibration import coverage
from numpyro_fiducial.studies.risk import frequentist_risk

__all__ = ["coverage", "frequentist_risk"]
