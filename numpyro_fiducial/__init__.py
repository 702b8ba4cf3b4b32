"""Fiducial inference on JAX, NumPyro and ArviZ."""

from numpyro_fiducial import bartlett, distributions, losses, models
from numpyro_fiducial.decisions import compare, decide, interval, pvalue, summary
from numpyro_fiducial.derived.region import Region
from numpyro_fiducial.derived.variables import exceedance, quantile
from numpyro_fiducial.errors import FiducialError, FiducialWarning
from numpyro_fiducial.fitting.explanation import Explanation
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.plots import (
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
from numpyro_fiducial.primitives import observe
from numpyro_fiducial.studies import coverage, frequentist_risk
from numpyro_fiducial.version import __version__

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
