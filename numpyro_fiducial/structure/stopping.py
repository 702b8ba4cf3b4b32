"""Decide whether censoring leaves a group model's limits exact."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import EXACT, INTERVAL, LEFT, MISSING, RIGHT, Data, Equation
from numpyro_fiducial.equation.dataset import reads_observed
from numpyro_fiducial.equation.density import log_likelihood
from numpyro_fiducial.equation.inverse import by_row
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.record import Structure


def censoring_obstacle(structure: Structure) -> str | None:
    """Why the censoring forbids exact limits; None if it is absent, or type II within samples.

    A sample is a set of rows of one site with one law. Stopping it at a fixed number of
    failures commutes with the group, which stopping at a time, or at another sample's failure,
    does not.
    """
    equation, data = structure.equation, structure.data
    if data.status is None:
        return None
    declared = np.zeros(equation.num_rows, bool)
    for site, rows in equation.rows.items():
        declared[rows] = equation.program.type_ii.get(site, False)
        if (data.status[rows] == MISSING).any() and reads_observed(equation, "flags", site):
            return f"the mask of site {site!r} depends on the observed values"
    censored = (data.status != EXACT) & (data.status != MISSING)
    if not censored.any():
        return None
    if (data.status == INTERVAL).any() or (censored & ~declared).any():
        return "the data are censored, other than by a declared type II scheme"

    samples = _samples(structure)
    failed = declared & (data.status == EXACT)
    several = len(set(samples[declared & (data.status != MISSING)])) > 1
    for side, sign in ((RIGHT, 1.0), (LEFT, -1.0)):
        values, stopped = sign * data.y, data.status == side
        if not stopped.any():
            continue
        last = np.full(samples.max() + 1, -np.inf)
        np.maximum.at(last, samples[failed], values[failed])
        at_own = np.allclose(values[stopped], last[samples[stopped]], rtol=1e-12, atol=0)
        if several and (not at_own or values[stopped].min() >= last.max()):
            return (
                "rows with different laws were stopped together, and type II censoring is exact "
                "only within one sample, or within each separately"
            )
        if not at_own:
            return "the censoring is declared type II, but its bounds are not the last failure"
    return None


def _samples(structure: Structure) -> np.ndarray:
    """A label for each row, shared by the rows of a site that have the same law."""
    equation, data, geometry = structure.equation, structure.data, structure.geometry
    site, y = np.zeros(equation.num_rows), np.zeros(equation.num_rows)
    for index, rows in enumerate(equation.rows.values()):
        site[rows], y[rows] = index, np.median(data.y[rows])
    offset = np.random.default_rng(0).uniform(0.05, 0.1, len(geometry.centre))
    z = geometry.centre + offset * geometry.unit
    marks = np.nan_to_num(on_host(_marks(equation, Data(data.leaves, y), z)), neginf=-1e100)
    return np.unique(np.vstack([site, marks.round(9)]), axis=1, return_inverse=True)[1].ravel()


@kernel
def _marks(equation: Equation, data: Data, z: Array) -> Array:
    terms, noise = log_likelihood(equation, data, equation.unknowns(data, z), {})
    return jnp.stack([terms, by_row(equation, noise)])
