"""The arguments of one call to a user's function, and their record in a result."""

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.equation.core import Equation
from numpyro_fiducial.equation.program import EQUATION_ROLES, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_aligned, clean


@dataclass(frozen=True)
class Call:
    """Clean arguments, after `prepare`, with the labels that it found."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    coords: dict[str, Any] = field(default_factory=dict)

    def named(self, fn: Callable[..., Any]) -> dict[str, Any]:
        """Every argument by name; those that `*args` takes are `arg_0`, `arg_1` and so on."""
        return (
            dict(zip(_positional_names(fn, len(self.args)), self.args, strict=True)) | self.kwargs
        )

    def replace(self, fn: Callable[..., Any], /, **new: Any) -> "Call":
        """The call with some arguments replaced or added."""
        names = _positional_names(fn, len(self.args))
        args = [new.pop(name, value) for name, value in zip(names, self.args, strict=True)]
        return make_call(fn, tuple(args), self.kwargs | new, self.coords)


def make_call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    coords: Mapping[str, Any] | None = None,
) -> Call:
    """Check and copy the arguments of `fn`."""
    named = Call(args, dict(kwargs)).named(fn)
    check_aligned(named)
    if len(named) < len(args) + len(kwargs):
        raise FiducialError(f"An argument among {list(kwargs)} is also given by position.")

    def cleaned(finite: bool) -> Call:
        values = [clean(name, value, finite=finite) for name, value in named.items()]
        keywords = dict(zip(kwargs, values[len(args) :], strict=True))
        return Call(tuple(values[: len(args)]), keywords, dict(coords or {}))

    try:
        return cleaned(True)
    except FiducialError as error:
        with contextlib.suppress(FiducialError):
            if _gaps_may_be_flagged(fn, call := cleaned(False)):
                return call
        raise error from None


def _gaps_may_be_flagged(fn: Callable[..., Any], call: Call) -> bool:
    """Whether NaN and infinity stand only among observations that have masks or interval ends.

    Any that the flags do not cover are refused when the data are read.
    """
    with jax.enable_x64(True):
        program, leaves = trace_program(fn, call.args, call.kwargs)
    pairs = zip(program.leaf_inputs, leaves, strict=True)
    gaps = {var for var, leaf in pairs if not np.isfinite(leaf).all()}
    read = program.role_sources(*EQUATION_ROLES, "variable")
    return bool(Equation(program).flag_names & {"kept", "half_width"}) and gaps.isdisjoint(read)


def _positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    if not count:
        return []
    parameters = inspect.signature(fn).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"arg_{i}" for i in range(count - len(names))]


def record(
    call: Call, fn: Callable[..., Any], sites: Mapping[int, str]
) -> tuple[dict[str, np.ndarray], str]:
    """The arrays for `constant_data`, and JSON from which `restore` rebuilds the call.

    `sites` names, by `id`, the arguments that are observed sites and so are stored already.
    """
    constants = {}

    def describe(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray) and id(value) in sites:
            return {"observed_data": sites[id(value)], "dtype": value.dtype.name}
        if isinstance(value, np.ndarray):
            constants[name] = value
            return {"constant_data": name, "dtype": value.dtype.name}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: describe(f"{name}_{key}", item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return {"list": [describe(f"{name}_{i}", item) for i, item in enumerate(value)]}
        return value if isinstance(value, int | str | None) else {"unsaved": name}

    described = {name: describe(name, value) for name, value in call.named(fn).items()}
    return constants, json.dumps({"positional": len(call.args), "values": described})


def restore(idata: results.InferenceData) -> Call:
    """The call that gave a result, which may have been read from a file."""
    text = results.read_attrs(idata).get("arguments")
    if text is None:
        raise FiducialError("This result records no model arguments. Pass one from `.sample`.")
    groups = {group: results.read(idata, group) for group in ("observed_data", "constant_data")}

    def rebuild(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind, content = next(iter(item.items()))
        if kind == "dict":
            return {key: rebuild(part) for key, part in content.items()}
        if kind == "list":
            return [rebuild(part) for part in content]
        if kind == "unsaved" or content not in groups[kind]:
            raise FiducialError(
                f"Argument `{content}` is not in the result, which keeps only numbers, arrays and "
                "text. Bind other objects to the model function with `functools.partial`."
            )
        return np.array(groups[kind][content], item["dtype"])

    saved = json.loads(text)
    values = {name: rebuild(item) for name, item in saved["values"].items()}
    args = tuple(values.pop(name) for name in list(values)[: saved["positional"]])
    coords = results.read_coords(idata)
    return Call(args, values, {k: v for k, v in coords.items() if k not in ("chain", "draw")})
