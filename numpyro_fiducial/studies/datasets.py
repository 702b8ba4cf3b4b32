"""The data sets of a study: simulated from the model, or made by the user's function."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import handlers

from numpyro_fiducial.derived.simulation import (
    check_params,
    forward_equation,
    sample_noise,
    site_names,
)
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import is_leaky, reads_observed
from numpyro_fiducial.equation.program import Leaves, Program, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.inputs import clean
from numpyro_fiducial.many.batch import SITE_ARGUMENT, under_handler
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS
from numpyro_fiducial.numerics.keys import keys_for

SIMULATION, TRUTH, FIT, RIVAL = range(4)
MAX_BLOCK = 256


class Case(NamedTuple):
    """One data set.

    Attributes
    ----------
    model, call
        What fits it.
    known
        True values of the unknowns, and perhaps of noise sites and other variables.
    data
        What a rival or rule receives: the observed sites, and all else that `truth` returned.
    """

    model: FiducialModel
    call: Call
    known: dict[str, Any]
    data: dict[str, Any]


class _Insertion:
    """Puts new values of the observed sites into a call."""

    def __init__(self, model: FiducialModel, call: Call, sites: Mapping[str, Any]) -> None:
        self.model, self.original = model, model
        self.program, leaves = trace_program(model.fn, call.args, call.kwargs)
        named, parameters = call.named(model.fn), inspect.signature(model.fn).parameters
        absent = {
            site: np.asarray(value)
            for site, value in sites.items()
            if site not in self.program.parts["observed"]
            and site in parameters
            and named.get(site) is None
        }
        counts = {site: sites[site] for site in sites if type(named.get(site)) in (int, bool)}
        if absent or counts:
            call = call.replace(model.fn, **absent, **counts)
            self.program, leaves = trace_program(model.fn, call.args, call.kwargs)
        self.call = call
        self._flat, self._tree = jax.tree.flatten((call.args, call.kwargs))
        self._places = {site: self._place(site, leaves) for site in sites}
        places = list(self._places.values())
        if None in places or len(set(places)) < len(places):
            _refuse_stale_data(self.program, self.program.names("variable"))
            self.model = under_handler(model, handlers.condition)

    def _place(self, site: str, leaves: Leaves) -> int | None:
        """Which argument is the site's `obs`, if it is one unchanged."""
        if site not in self.program.parts["observed"]:
            return None
        atom = self.program.atoms("observed", site)[0]
        for variable, leaf in zip(self.program.leaf_inputs, leaves, strict=True):
            if variable is atom:
                return next((i for i, given in enumerate(self._flat) if given is leaf), None)
        return None

    def __call__(self, sites: Mapping[str, np.ndarray]) -> Call:
        if self.model is not self.original:
            extra = {SITE_ARGUMENT: dict(sites)}
            return Call(self.call.args, self.call.kwargs | extra, self.call.coords)
        new = {self._places[site]: value for site, value in sites.items()}
        flat = [new.get(index, old) for index, old in enumerate(self._flat)]
        args, kwargs = jax.tree.unflatten(self._tree, flat)
        return Call(args, kwargs, self.call.coords)


def _refuse_stale_data(program: Program, variables: list[str]) -> None:
    equation = Equation(program)
    if program.names("observed") != equation.site_names:
        return
    if is_leaky(equation) or any(reads_observed(equation, "variable", v) for v in variables):
        raise FiducialError(
            "The model reads its observed values outside `obs=`, so a study cannot replace "
            "them by itself. Give `truth` as a function that returns the model's data arguments."
        )


def cases(
    model: FiducialModel, key: np.ndarray, truth: Any, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[Case]:
    """Endless data sets at one truth. Each depends on the key and on its own number alone."""
    if isinstance(truth, Mapping):
        return _simulated(model, key, truth, model._call(args, kwargs))
    if callable(truth):
        return _made(model, key, truth, args, kwargs)
    raise FiducialError(
        "`truth` must be a dict of the unknowns' values, a function `key -> (params, data)`, or a "
        f"list of these, but is {truth!r:.60}."
    )


def _simulated(
    model: FiducialModel, key: np.ndarray, truth: Mapping[str, Any], call: Call
) -> Iterator[Case]:
    program, _ = trace_program(model.fn, call.args, call.kwargs)
    _refuse_stale_data(program, [])
    equation, leaves = forward_equation(model.fn, call, site_names(model.fn, program))
    params: Any = check_params(equation, leaves, truth)
    size = int(np.clip(MAX_BATCH_ELEMENTS // equation.num_noise, 1, MAX_BLOCK))
    insert = None
    for block in itertools.count():
        stream = keys_for(key, SIMULATION, block)
        sites, noise = on_host(_simulate(equation, leaves, stream, params, count=size))
        for index in range(size):
            observed = {name: np.array(value[index]) for name, value in sites.items()}
            if insert is None:
                insert = _Insertion(model, call, observed)
                _refuse_fixed_masks(insert.model, insert(observed))
            known = params | {name: value[index] for name, value in noise.items()}
            yield Case(insert.model, insert(observed), known, observed)


@kernel
def _simulate(
    equation: Equation, leaves: Leaves, key: Any, params: Values, *, count: int
) -> tuple[Values, Values]:
    """Data sets, and the noise that the variables read."""
    program = equation.program
    read = set().union(*(program.reads("variable", name) for name in program.names("variable")))

    def one(key: Any) -> tuple[Values, Values]:
        values = dict(params)
        for index, name in enumerate(program.names("law")):
            branch = jax.random.fold_in(key, index)
            values[name] = sample_noise(equation, Data(leaves, None), values, name, branch)
        return program.read("generated", leaves, values), {n: values[n] for n in read - {*params}}

    return jax.vmap(one)(jax.random.split(jax.random.wrap_key_data(key), count))


@kernel
def _flags(equation: Equation, leaves: Leaves) -> Any:
    return equation.program.read("flags", leaves, {})


def _censored_sites(model: FiducialModel, call: Call) -> list[str]:
    program, leaves = trace_program(model.fn, call.args, call.kwargs)
    if not any(flags.parts for flags in program.parts["flags"].values()):  # type: ignore[union-attr]
        return []
    return [
        site
        for site, flags in on_host(_flags(Equation(program), leaves)).items()
        if any(np.any(flags.get(side, False)) for side in ("left", "right"))
    ]


def _refuse_fixed_masks(model: FiducialModel, call: Call) -> None:
    if sites := _censored_sites(model, call):
        raise FiducialError(
            f"Site {sites[0]!r} has a fixed censoring mask, but which values are censored depends "
            "on the data. Give `truth` as a function `key -> (params, data)` that simulates the "
            "censoring scheme, and returns the masks in `data` beside the observed values."
        )


def _made(
    model: FiducialModel,
    key: np.ndarray,
    truth: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any],
) -> Iterator[Case]:
    receiver = model.prepare or model.fn
    parameters = inspect.signature(receiver).parameters
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    given = Call(tuple(args), dict(kwargs))
    positional = list(given.named(receiver))[: len(args)]
    insert = None
    for number in itertools.count():
        params, data = _checked(truth(keys_for(key, TRUTH, number)))
        new = {name: value for name, value in data.items() if name in parameters or open_ended}
        named = given.named(receiver) | new
        if number == 0:
            _refuse_unreplaced_masks(named, data)
        call = model._call(tuple(named.pop(name) for name in positional), named)
        if sites := {name: value for name, value in data.items() if name not in new}:
            if insert is None or new:
                insert = _site_insertion(model, call, sites)
            yield Case(insert.model, insert(sites), params, data)
        else:
            yield Case(model, call, params, data)


def _site_insertion(model: FiducialModel, call: Call, sites: Mapping[str, Any]) -> _Insertion:
    known = site_names(model.fn, trace_program(model.fn, call.args, call.kwargs)[0])
    if strangers := [name for name in sites if name not in known]:
        raise FiducialError(
            f"`truth` returns {strangers[0]!r}, which is neither an argument of the model nor "
            f"one of its observed sites, {known}."
        )
    return _Insertion(model, call, sites)


def _refuse_unreplaced_masks(named: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    for name in ("left_censored", "right_censored"):
        if name not in data and named.get(name) is not None and np.any(named[name]):
            raise FiducialError(
                f"`{name}` is a fixed mask, but which values are censored depends on the data. "
                "Let `truth` return it beside the observed values."
            )


def _checked(output: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    pair = isinstance(output, tuple | list) and len(output) == 2
    if not (pair and all(isinstance(part, Mapping) and part for part in output)):
        raise FiducialError(
            "`truth` must return two dicts, `(params, data)`: true values by variable, and the "
            f"observed values and masks by name. It returned {output!r:.80}."
        )
    params = {name: np.asarray(clean(name, value)) for name, value in output[0].items()}
    # A Python int would be static, and compile anew for each of its values.
    data = {
        name: clean(name, np.asarray(value) if type(value) is int else value)
        for name, value in output[1].items()
    }
    return params, data
