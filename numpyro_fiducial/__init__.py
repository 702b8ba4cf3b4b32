"""Fiducial inference on JAX, NumPyro and ArviZ."""

from . import bartlett, distributions, losses, models
from .decisions import compare, decide, interval, pvalue, summary
from .derived import exceedance, quantile
from .errors import FiducialError, FiducialWarning
from .explanation import Explanation
from .model import FiducialModel
from .plots import (
    plot_compare,
    plot_confidence_curve,
    plot_coverage,
    plot_density,
    plot_fit,
    plot_losses,
    plot_noise,
    plot_probability,
    plot_region,
    plot_risk,
)
from .primitives import observe
from .region import Region
from .studies import coverage, frequentist_risk
from .version import __version__

__all__ = [
    "Explanation",
    "FiducialError",
    "FiducialModel",
    "FiducialWarning",
    "Region",
    "__version__",
    "bartlett",
    "compare",
    "coverage",
    "decide",
    "distributions",
    "exceedance",
    "frequentist_risk",
    "interval",
    "losses",
    "models",
    "observe",
    "plot_compare",
    "plot_confidence_curve",
    "plot_coverage",
    "plot_density",
    "plot_fit",
    "plot_losses",
    "plot_noise",
    "plot_probability",
    "plot_region",
    "plot_risk",
    "pvalue",
    "quantile",
    "summary",
]
