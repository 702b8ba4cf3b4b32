"""The pointwise log likelihood, as ArviZ's model comparison reads it."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_fiducial import results
from numpyro_fiducial.derived.stored import recall_carried, stored_noise, stored_unknowns
from numpyro_fiducial.equation import density
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.implicit import num_elements
from numpyro_fiducial.equation.inverse import carried_noise
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS, in_pieces
from numpyro_fiducial.structure.record import Structure


def log_likelihood(structure: Structure, idata: results.InferenceData) -> results.InferenceData:
    """`idata` with a `log_likelihood` group. Random effects are held at their draws."""
    equation, data = structure.equation, structure.data
    for site in equation.site_names:
        if 0 < event_dim(equation, site) == equation.program.aval("generated", site).ndim:
            raise FiducialError(
                f"The values of site {site!r} share their noise, so its likelihood has no term "
                "for each observation. Put independent observations along a leading axis."
            )
    params = stored_unknowns(equation, idata)
    effects = {name: stored_noise(idata, name) for name in carried_noise(equation)}
    layout = results.read(idata, "posterior")[equation.unknown_names[0]].shape[:2]
    count = layout[0] * layout[1]
    check_limit("likelihood terms", count * equation.num_rows, MAX_RESULT_VALUES, "Thin the draws.")

    size = min(count, max(1, MAX_BATCH_ELEMENTS // num_elements(equation)))
    terms = in_pieces(functools.partial(_terms, equation, data), size, params, effects)
    sites = pointwise(equation, terms.reshape(*layout, -1))
    known = results.read_dims(idata, "observed_data")
    dims = {name: known.get(name, [])[: value.ndim - 2] for name, value in sites.items()}
    return results.extend(idata, {"log_likelihood": sites}, dims=dims, drop=["log_likelihood"])


def pointwise(equation: Equation, terms: Any) -> Values:
    """The terms of the rows, along the last axis, as one term for each observation."""
    sites, lead = {}, terms.shape[:-1]
    for name, rows in equation.rows.items():
        shape = equation.program.aval("generated", name).shape
        batch = shape[: len(shape) - event_dim(equation, name)]
        # A complex site's rows are its real parts and then its imaginary parts.
        parts = (rows.stop - rows.start) // math.prod(shape)
        own = terms[..., rows].reshape(*lead, parts, *batch, -1)
        sites[name] = own.sum(axis=(len(lead), -1))
    return sites


def event_dim(equation: Equation, site: str) -> int:
    """How many trailing axes of a site make one observation, as those of a point in space do.

    In a recursion each value is one observation, given those before it.
    """
    blocks: Any = equation.blocks
    shape = equation.program.aval("generated", site).shape
    if blocks is None or blocks.num_stages == 1:
        return 0
    stage = blocks.stage[equation.rows[site]][: math.prod(shape)].reshape(shape)
    varying = [axis for axis in range(len(shape)) if np.diff(stage, axis=axis).any()]
    if not varying or (varying[0] == 0 and not blocks.groups):
        return 0
    return len(shape) - varying[0]


@kernel
def _terms(equation: Equation, data: Data, params: Values, effects: Values) -> Array:
    def one(params: Values, effects: Values) -> Array:
        carried = recall_carried(equation, data.leaves, params, effects)
        return density.log_likelihood(equation, data, params, carried)[0]

    return jax.vmap(one)(params, effects)
