"""The pointwise log likelihood, as ArviZ's model comparison reads it."""

import jax
import numpy as np
from jax import Array

from . import results
from .equation import density
from .equation.compiled import MAX_BATCH_ELEMENTS, kernel
from .equation.core import Data, Equation, Values
from .equation.inverse import carried_noise
from .limits import MAX_RESULT_VALUES, check_limit
from .stored import recall, stored_noise, stored_unknowns
from .structure.record import Structure


def log_likelihood(structure: Structure, idata: results.InferenceData) -> results.InferenceData:
    """`idata` with a `log_likelihood` group. Random effects are held at their draws."""
    equation, data = structure.equation, structure.data
    params = stored_unknowns(equation, idata)
    effects = {name: stored_noise(idata, name) for name in carried_noise(equation)}
    layout = results.read(idata, "posterior")[equation.unknown_names[0]].shape[:2]
    count = layout[0] * layout[1]
    check_limit("likelihood terms", count * equation.num_rows, MAX_RESULT_VALUES, "Thin the draws.")

    size = min(count, max(1, MAX_BATCH_ELEMENTS // equation.num_rows))
    terms = np.empty((count, equation.num_rows))
    for start in range(0, count, size):
        index = np.arange(start, start + size) % count
        batch = ({n: v[index] for n, v in draws.items()} for draws in (params, effects))
        terms[start : start + size] = np.asarray(_terms(equation, data, *batch))[: count - start]

    sites = pointwise(equation, terms.reshape(*layout, -1))
    known = results.read_dims(idata, "observed_data")
    dims = {name: known.get(name, [])[: value.ndim - 2] for name, value in sites.items()}
    return results.extend(idata, {"log_likelihood": sites}, dims=dims, drop=["log_likelihood"])


def pointwise(equation: Equation, terms: Array | np.ndarray) -> Values:
    """The terms of the rows, along the last axis, as one term for each observation."""
    sites = {}
    for name, rows in equation.rows.items():
        shape, lead = equation.program.aval("generated", name).shape, terms.shape[:-1]
        own = terms[..., rows].reshape(*lead, -1, *shape)
        # A complex value has two rows.
        sites[name] = own.squeeze(len(lead)) if own.shape[len(lead)] == 1 else own.sum(len(lead))
    return sites


@kernel
def _terms(equation: Equation, data: Data, params: Values, effects: Values) -> Array:
    def one(params: Values, effects: Values) -> Array:
        carried: Values = {}
        for name in carried_noise(equation):
            carried[name] = recall(equation, data.leaves, params | carried, name, effects[name])
        return density.log_likelihood(equation, data, params, carried)[0]

    return jax.vmap(one)(params, effects)
