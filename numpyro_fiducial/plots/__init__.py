"""Matplotlib figures. Each function takes `ax=`, or makes new axes, and returns the axes."""

from numpyro_fiducial.plots.choices import plot_coverage, plot_losses, plot_risk
from numpyro_fiducial.plots.fits import plot_fit
from numpyro_fiducial.plots.laws import (
    plot_compare,
    plot_confidence_curve,
    plot_density,
    plot_region,
)
from numpyro_fiducial.plots.noise import plot_noise
from numpyro_fiducial.plots.paper import plot_probability

__all__ = [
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
]
