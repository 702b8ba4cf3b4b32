"""Read a result's draws back as the inputs of an equation, perhaps at other arguments."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from numpyro_fiducial import results
from numpyro_fiducial.equation.core import Equation, Values
from numpyro_fiducial.equation.inverse import carried_noise
from numpyro_fiducial.equation.program import Leaves
from numpyro_fiducial.equation.symbolic import find_steps, undo
from numpyro_fiducial.errors import FiducialError


class Seen(NamedTuple):
    """Draws of a noise site from a fit, and which of its elements they stand for."""

    values: Any
    mask: Any


def stored_unknowns(
    equation: Equation,
    idata: results.InferenceData,
    group: str = "posterior",
    dims: results.Dims | None = None,
    coords: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The draws of each unknown along one axis, matched to `coords` by label."""
    stored, params = results.read(idata, group), {}
    for name in equation.unknown_names:
        if name not in stored:
            raise FiducialError(
                f"The result has no draws of {name!r}; it holds {list(stored)}. Pass a result "
                "of this model."
            )
        values, shape = _by_draw(stored[name]), equation.shape(name)
        own = values.shape[1 : values.ndim - (group == "bounds")]
        places = _places(idata, group, name, shape, dims or {}, coords or {})
        sizes = zip(places, own, shape, strict=False)
        if len(own) != len(shape) or any(
            old != new if place is None else (place < 0).any() for place, old, new in sizes
        ):
            raise FiducialError(
                f"Unknown {name!r} has shape {own} in the result and {shape} at these arguments, "
                "or labels that the fit did not have. Use the columns and groups of the fit."
            )
        for axis, place in enumerate(places):
            values = values if place is None else values.take(place, axis + 1)
        params[name] = values.astype(equation.dtype(name), copy=False)
    return params


def stored_noise(idata: results.InferenceData, name: str) -> np.ndarray:
    """The draws of a noise site that the data do not determine, along one axis."""
    stored = results.read(idata, "noise") or results.read(idata, "posterior")
    if name not in stored:
        raise FiducialError(
            f"This needs the draws of the random effects {name!r}, which the result lacks. "
            "Fit with `keep_noise=True`."
        )
    return _by_draw(stored[name])


def shared_noise(
    equation: Equation,
    idata: results.InferenceData,
    dims: results.Dims,
    coords: Mapping[str, Any] | None,
) -> dict[str, Seen]:
    """The random effects that new observations share with fitted ones.

    Effects are matched by label, or else by position; those beyond the fit's are new. Noise
    with a value for each observation belongs to that observation alone.
    """
    if results.read_attrs(idata).get("fiducial_kind", "generalized") != "generalized":
        return {}
    observed, seen = results.read(idata, "observed_data"), {}
    group = "noise" if "noise" in results.group_names(idata) else "posterior"
    for name in carried_noise(equation):
        values, shape = stored_noise(idata, name), equation.shape(name)
        readers = [site for site in observed if name in equation.program.reads("generated", site)]
        if values[0].size >= sum(observed[site].size for site in readers) > 0:
            continue
        if values.ndim != len(shape) + 1:
            raise FiducialError(
                f"The random effects {name!r} have shape {values.shape[1:]} in the result and "
                f"{shape} at these arguments. Keep their dimensions as in the fit."
            )
        mask = np.ones(shape, bool)
        for axis, place in enumerate(_places(idata, group, name, shape, dims, coords or {})):
            place = np.arange(shape[axis]) if place is None else place
            known = (place >= 0) & (place < values.shape[axis + 1])
            values = values.take(np.where(known, place, 0), axis + 1)
            mask &= known.reshape(-1, *[1] * (len(shape) - axis - 1))
        seen[name] = Seen(values, mask)
    return seen


def recall(equation: Equation, leaves: Leaves, values: Values, name: str, stored: Array) -> Array:
    """The standard noise behind a site's stored value, given what precedes it. Traceable."""
    program = equation.program
    steps = find_steps(program.graph, program.atoms("noise", name)[0], program.inputs[name])
    if steps is None:
        raise FiducialError(
            f"The random effects {name!r} cannot be read back from a result. Draw standard "
            "noise at this site, and scale or correlate it in the equation."
        )
    return undo(program.graph, steps, stored, program.environment(leaves, values))[0]


def _by_draw(values: np.ndarray) -> np.ndarray:
    return values.reshape(math.prod(values.shape[:2]), *values.shape[2:])


def _places(
    idata: results.InferenceData,
    group: str,
    name: str,
    shape: tuple[int, ...],
    dims: results.Dims,
    coords: Mapping[str, Any],
) -> list[np.ndarray | None]:
    """For each labelled axis, where its labels lie in the result, or -1; None for the others."""
    places: list[np.ndarray | None] = [None] * len(shape)
    if not (coords and dims.get(name)):
        return places
    labels, old_dims = results.read_coords(idata, group), results.read_dims(idata, group)[name]
    for axis, (new, old) in enumerate(zip(dims[name], old_dims[: len(shape)], strict=False)):
        if new is not None and len(coords.get(new, ())) == shape[axis]:
            position = {str(label): index for index, label in enumerate(labels[old])}
            places[axis] = np.array([position.get(str(label), -1) for label in coords[new]])
    return places


def recall_carried(equation: Equation, leaves: Leaves, params: Values, stored: Values) -> Values:
    """The standard noise behind one draw of all the random effects. Traceable."""
    carried: Values = {}
    for name in carried_noise(equation):
        carried[name] = recall(equation, leaves, params | carried, name, stored[name])
    return carried
