"""Simulation studies: how a model's limits and actions fare over repeated data sets."""

from .calibration import coverage
from .risk import frequentist_risk

__all__ = ["coverage", "frequentist_risk"]
