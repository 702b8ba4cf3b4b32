"""Closed forms for a linear model with normal noise and one unknown scale, however written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import special

from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.equation.core import EXACT, MISSING, Data, Values
from numpyro_fiducial.equation.inverse import by_row
from numpyro_fiducial.equation.noise import has_standard_normal_noise
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.orbits import pivots_at
from numpyro_fiducial.structure.order import EPS, full_coordinates, unknowns_at
from numpyro_fiducial.structure.record import Structure

NUM_CHECKS = 4


class LeastSquares(NamedTuple):
    """Points about the least squares fit, where the fiducial is β = β̂ + σ Z in white coordinates.

    Attributes
    ----------
    params
        The unknowns at each point.
    basis
        For each point: 1, σ over its estimate, and β - β̂ in standard errors.
    """

    params: Values
    basis: np.ndarray
    df: int


def least_squares(structure: Structure) -> LeastSquares | None:
    """None unless the noise is standard normal, and linear in the locations over one scale."""
    equation, data, geometry = structure.equation, structure.data, structure.geometry
    if not (
        structure.explicit_group and has_standard_normal_noise(equation, data, equation.noise_names)
    ):
        return None
    status = np.full(equation.num_rows, EXACT) if data.status is None else data.status
    is_scale, size = geometry.funnel.any(axis=0), len(geometry.centre)
    if is_scale.sum() != 1 or ((status != EXACT) & (status != MISSING)).any():
        return None
    exponent = geometry.funnel[~is_scale][0, is_scale]

    def place(shifts: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        z = np.tile(geometry.centre, (len(ratios), 1))
        z[:, ~is_scale] += shifts * geometry.unit[~is_scale]
        z[:, is_scale] += np.log(ratios)[:, None] / exponent
        return z

    generator = np.random.default_rng(0)
    shifts = np.vstack([np.eye(size, size - 1, -1), generator.normal(size=(NUM_CHECKS, size - 1))])
    ratios = np.r_[np.ones(size), generator.uniform(0.4, 2.5, NUM_CHECKS)]
    noise = on_host(pivots_at(equation, Data(data.leaves, data.y), place(shifts, ratios)))
    rows = [by_row(equation, {n: u[i] for n, u in noise.items()}, np) for i in range(len(ratios))]
    residuals = np.array(rows)[:, status == EXACT] * ratios[:, None]
    design = (residuals[0] - residuals[1:size]).T
    rounding = 1e-9 + 1e3 * EPS * np.max(np.abs(geometry.centre) / geometry.unit)
    if not np.abs(residuals[0] - shifts @ design.T - residuals).max() < rounding * residuals.std():
        return None

    orthogonal, triangle = np.linalg.qr(design)
    explained, df = orthogonal.T @ residuals[0], len(design) - (size - 1)
    estimate = np.linalg.norm(residuals[0] - orthogonal @ explained) / np.sqrt(df)
    # Steps of about one residual's size keep more digits than those of a standard error.
    white = np.vstack([np.zeros(size - 1), shifts]) * np.sqrt(len(design))
    ratios = np.r_[2.0, ratios]
    shifts = scipy.linalg.solve_triangular(triangle, (explained + estimate * white).T).T
    params, _ = unknowns_at(
        structure, full_coordinates(structure, place(shifts, estimate * ratios))
    )
    return LeastSquares(on_host(params), np.column_stack([np.ones(len(white)), ratios, white]), df)


@np.errstate(all="ignore")
def linear_laws(fit: LeastSquares, function: Callable[[Any], np.ndarray]) -> np.ndarray:
    """For each element that is linear in β and σ, or whose log is, its noncentral t `Law`.

    Such a value is a + b'(β - β̂) + kσ = a + |b| (Z + k / |b|) σ. Other elements get None.
    """
    values = function(fit.params)
    laws = np.full(values[0].size, None)
    size = fit.basis.shape[1]
    for name, to_linear in (("exp", np.log), ("identity", np.asarray)):
        linear = to_linear(values.reshape(len(values), -1))
        level, change = linear[1], linear - linear[1]
        terms = np.linalg.inv(fit.basis[:size]) @ change[:size]
        error = np.abs(fit.basis @ terms - change).max(axis=0)
        scale = np.linalg.norm(terms[2:], axis=0)
        rounding = 1e-8 * scale + 1e3 * EPS * np.abs(level)
        for i in np.flatnonzero((error < rounding) & (scale > 100 * rounding)):
            shape = fit.df, terms[1, i] / scale[i]
            laws[i] = Law("noncentral_t", shape, level[i] + terms[0, i], scale[i], name)
    return laws.reshape(values.shape[1:])


def tolerance_limits(upper: Law, content: float, level: float) -> tuple[float, float]:
    """The limits of ISO 16269-6, from the law of the quantile at (1 + content) / 2."""
    from scipy.optimize import brentq
    from scipy.optimize.elementwise import find_root

    df, noncentrality = upper.shape
    half = -special.ndtri((1 - content) / 2)
    error = half / noncentrality  # of the centre, in units of one observation's spread

    # The centre is off by `error * z`, which takes this half-width to hold the content.
    z = (np.arange(512) + 0.5) * 9 / 512
    needed = find_root(
        lambda r, off: special.ndtr(off - r) + special.ndtr(-off - r) - (1 - content),
        (0.0, error * z + half + 1),
        args=(error * z,),
    ).x
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()

    def excess(log_factor: float) -> float:
        return weights @ special.chdtr(df, df * (needed / np.exp(log_factor)) ** 2) - (1 - level)

    reach = np.exp(brentq(excess, -50, 50, xtol=1e-13)) * upper.scale / error
    ends = np.array([upper.loc - reach, upper.loc + reach])
    low, high = np.exp(ends) if upper.map == "exp" else ends
    return low, high
