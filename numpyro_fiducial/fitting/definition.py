"""A model's function with its options, and their analysis at one call."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.dataset import bind, observed_leaves
from numpyro_fiducial.equation.program import Program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import adapters, calls, options
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.conditioning import classify_model
from numpyro_fiducial.fitting.problem import Declared, Problem, with_statistics
from numpyro_fiducial.inputs import check_aligned, clean
from numpyro_fiducial.results import InferenceData
from numpyro_fiducial.structure.classify import classify
from numpyro_fiducial.structure.counts import is_discrete
from numpyro_fiducial.structure.record import Structure


class Definition:
    """The part of `FiducialModel` that comes before drawing. Ready models override its steps."""

    # A ready model's short routes are verified by its tests, not on each call.
    _trusted = False

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        solve: Callable[..., Any] | None = None,
        invariant: Callable[..., Any] | None = None,
        reduced: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
        prepare: Callable[..., Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise FiducialError(f"`fn` must be a NumPyro function, but is {fn!r:.60}.")
        for name, option in {"solve": solve, "invariant": invariant, "prepare": prepare}.items():
            if option is not None and not callable(option):
                raise FiducialError(f"`{name}` must be a function, but is {option!r:.60}.")
        pair = isinstance(reduced, tuple | list) and len(reduced) == 2
        if reduced is not None and not (pair and all(map(callable, reduced))):
            raise FiducialError("`reduced` must be a pair of functions, `(statistics, fn)`.")
        self.fn, self.solve, self.invariant = fn, solve, invariant
        self.reduced, self.prepare = reduced, prepare
        self.dims = {k: [v] if isinstance(v, str) else list(v) for k, v in (dims or {}).items()}
        self.coords = dict(coords or {})

    def _declare(self, *args: Any, **kwargs: Any) -> Declared:
        """What a ready model knows at these prepared arguments. It runs before every fit."""
        return Declared()

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        coords: Mapping[str, Any] = {}
        if self.prepare is not None:
            check_aligned(Call(args, dict(kwargs)).named(self.prepare))
            args, prepared = (), self.prepare(*args, **kwargs)
            if not (
                isinstance(prepared, tuple)
                and [isinstance(p, Mapping) for p in prepared] == [True] * 2
            ):
                raise FiducialError("`prepare` must return two dicts: `(kwargs, coords)`.")
            kwargs, coords = prepared
        return calls.make_call(self.fn, args, kwargs, self.coords | dict(coords))

    def _population_call(self, idata: InferenceData) -> Call:
        """The arguments at which the model's sites are the observations behind a result."""
        return calls.restore(idata)

    def _structure(self, call: Call) -> Structure:
        """The structure of the full model."""
        return self._classify(*bind(self.fn, call.args, call.kwargs), call)

    def _classify(
        self, equation: Equation, data: Data, guess: np.ndarray, call: Call | None = None
    ) -> Structure:
        structure = classify_model(self.fn, call, equation, data, guess)
        if structure.kind == "selected" and isinstance(self.fn, adapters.WithoutPriors):
            raise self.fn.unidentified("the equation has many solutions")
        return structure

    def _problem(self, call: Call, *, full: bool = False) -> Problem:
        """Analyse the model at a call, by its reduced form where that applies and not `full`."""
        declared = self._declare(*call.args, **call.kwargs)
        equation, data, guess = bind(self.fn, call.args, call.kwargs)
        if (floats := _with_float_observations(call, equation, data)) is not call:
            call = floats
            equation, data, guess = bind(self.fn, call.args, call.kwargs)
        statistics = values = None
        if self.reduced is not None and data.status is None and not full:
            values = self.reduced[0](equation.unflatten(data.y), *call.args, **call.kwargs)
        if values is None or not self._trusted:
            structure = whole = self._classify(equation, data, guess, call)
            kind = whole.kind
        if self.reduced is not None and values is not None:
            statistics, reduced_fn = self.reduced
            structure = _reduced_structure(values, reduced_fn, call)
            if self._trusted:
                conditions = equation.num_rows > equation.num_unknowns
                kind = (
                    "conditional" if conditions and structure.kind == "simple" else structure.kind
                )
            else:
                options.check_reduced(whole, structure, statistics, call)
        solve = invariant = None
        if self.solve is not None and (self.reduced is None or statistics is not None):
            solve = options.bind_solve(self.solve, structure.equation, call)
        if self.invariant is not None:
            checked = self._classify(equation, data, guess, call) if statistics else structure
            invariant = options.check_invariant(self.invariant, checked, call)
        return Problem(
            self.fn,
            call,
            equation,
            data,
            structure,
            declared.kind or kind,
            statistics,
            solve,
            declared,
            invariant,
            self._trusted,
        )

    def _dims(self, program: Program) -> dict[str, Any]:
        """Dimension names by site: the model's own, or else those of its plates."""
        return {name: list(dims) for name, dims in program.dims.items()} | self.dims

    def _refuse_clash(self, option_names: Collection[str]) -> None:
        parameters = inspect.signature(self.prepare or self.fn).parameters
        if clash := [name for name in option_names if name in parameters]:
            raise FiducialError(
                f"The model's argument `{clash[0]}` has the name of a sampling option. Rename it."
            )


def _reduced_structure(values: Any, fn: Callable[..., Any], call: Call) -> Structure:
    if not isinstance(values, Mapping):
        raise FiducialError("The statistics of `reduced=` must be a dict by site name, or None.")
    observed = {name: np.asarray(clean(name, value)) for name, value in values.items()}
    return classify(*bind(with_statistics, (observed, fn, call.args, call.kwargs), {}))


def _with_float_observations(call: Call, equation: Equation, data: Data) -> Call:
    """Whole numbers at a continuous site as floats, which other observed values can replace."""
    if is_discrete(equation):
        return call
    whole = {
        id(leaf): leaf.astype(float)
        for leaf in observed_leaves(equation, data).values()
        if not np.issubdtype(leaf.dtype, np.inexact)
    }
    arguments = call.args, call.kwargs
    if not any(id(leaf) in whole for leaf in jax.tree.leaves(arguments)):
        return call
    args, kwargs = jax.tree.map(lambda leaf: whole.get(id(leaf), leaf), arguments)
    return replace(call, args=args, kwargs={name: kwargs[name] for name in call.kwargs})
