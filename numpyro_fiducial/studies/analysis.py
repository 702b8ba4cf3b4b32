"""Analyse a model once, and carry the analysis over to the data sets that share it."""

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import EXACT, Data, Equation, Values, located
from numpyro_fiducial.equation.dataset import INVALID, bind, equation_of, read_data
from numpyro_fiducial.equation.program import EQUATION_ROLES, Leaves, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.studies.datasets import Case


class Bound(NamedTuple):
    """A data set read by its model's full equation. `form` tells which others read alike."""

    case: Case
    form: Hashable
    equation: Equation
    data: Data


class Analyst:
    """Tracing and classifying take milliseconds, which is more than many fits do."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, tuple[Equation, Leaves]] = {}
        self._analysed: dict[Hashable, Problem] = {}

    def read(self, case: Case) -> Bound:
        """The equation and data of a case. Mistakes in the model or its arguments are raised."""
        call = case.call
        flat, tree = jax.tree.flatten((call.args, call.kwargs))
        kinds = tuple((x.shape, x.dtype) if _is_array(x) else _static(x) for x in flat)
        form = getattr(case.model.fn, "__wrapped__", None), tree, kinds
        if form not in self._traced:
            program, leaves = trace_program(case.model.fn, call.args, call.kwargs)
            self._traced[form] = equation_of(program), leaves
        equation, leaves = self._traced[form]
        return Bound(case, form, equation, _data(equation, _refilled(leaves, call)))

    def problem(self, bound: Bound) -> Problem:
        """What `.sample` would draw from, though its sampler has yet to climb the likelihood."""
        model, call, data = bound.case.model, bound.case.call, bound.data
        if not np.isfinite(data.y).all() or (data.status is not None and INVALID in data.status):
            bind(model.fn, call.args, call.kwargs)  # which names the faulty value
        declared = model._declare(*call.args, **call.kwargs)
        values = None
        if model.reduced is not None and data.status is None:
            values = model.reduced[0](bound.equation.unflatten(data.y), *call.args, **call.kwargs)
        form = bound.form, data.status is None, values and str(jax.tree.map(np.shape, values))
        like = self._analysed.get(form)
        if like is None or not _carries_over(like, bound):
            problem = model._problem(call)
            if problem.call is call and _is_typical(problem):
                self._analysed.setdefault(form, problem)
            return replace(problem, structure=replace(problem.structure, fit=None))
        sampled = data
        if values is not None:
            statistics = {name: np.asarray(value) for name, value in values.items()}
            leaves = _refilled(like.structure.data.leaves, call, statistics)
            sampled = _data(Equation(like.structure.equation.program), leaves)
        solve = like.solve and dataclasses.replace(
            like.solve, leaves=_refilled(like.solve.leaves, call)
        )
        structure = replace(like.structure, data=sampled, fit=None)
        return replace(
            like, call=call, data=data, structure=structure, solve=solve, declared=declared
        )


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def _static(value: Any) -> Hashable:
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def _refilled(leaves: Leaves, call: Call, first: Mapping[str, Any] | None = None) -> Leaves:
    """The leaves of a trace, which end with its arguments' arrays, at other arguments."""
    arrays = [x for x in jax.tree.leaves((first, call.args, call.kwargs)) if _is_array(x)]
    return (*leaves[: len(leaves) - len(arrays)], *arrays)


def _data(equation: Equation, leaves: Leaves) -> Data:
    data = on_host(read_data(equation, leaves)[0])
    if data.status is not None and (data.status == EXACT).all():
        return Data(leaves, data.y)
    return data._replace(leaves=leaves)


def _is_typical(problem: Problem) -> bool:
    """With few uncensored values any model seems to have an invariant, or to be unidentified."""
    data = problem.data
    if data.status is None:
        return True
    enough = located(data).sum() > problem.equation.num_columns
    return enough and problem.structure.aliases is None


def _carries_over(like: Problem, bound: Bound) -> bool:
    """Whether two data sets differ only in what the structure does not depend on."""
    equation, data, structure = bound.equation, bound.data, like.structure
    program = equation.program
    design = program.role_sources(*EQUATION_ROLES)
    for variable, old, new in zip(program.leaf_inputs, like.data.leaves, data.leaves, strict=True):
        if variable in design and old is not new and not np.array_equal(old, new):
            return False
    if data.status is None or np.array_equal(data.status, like.data.status):
        return True
    # Rows that were chosen to stand for the Jacobian may be censored here.
    return structure.jacobian.base is None and located(data).sum() > equation.num_columns


def true_values(bound: Bound) -> dict[str, np.ndarray]:
    """Every variable whose true value is given, or follows from those that are."""
    equation, known = bound.equation, bound.case.known
    program = equation.program
    variables = equation.unknown_names + program.names("variable")
    values: dict[str, Any] = {}
    for name, value in known.items():
        if name in variables:
            shape = program.aval("guess" if name in program.inputs else "variable", name).shape
            if np.shape(value) not in ((), shape):
                raise FiducialError(
                    f"`truth` gives `{name}` the shape {np.shape(value)}, but the model declares "
                    f"{shape}."
                )
            values[name] = np.broadcast_to(value, shape)
    inputs: Any = {
        name: np.asarray(values.get(name, value), equation.dtype(name))
        for name, value in known.items()
        if name in program.inputs
    }
    names = tuple(
        name
        for name in program.names("variable")
        if name not in values and program.reads("variable", name) <= inputs.keys()
    )
    if names:
        values |= on_host(_variables(equation, bound.data.leaves, inputs, names=names))
    return values


@kernel
def _variables(
    equation: Equation, leaves: Leaves, values: Values, *, names: tuple[str, ...]
) -> Values:
    return equation.program.read("variable", leaves, values, names)
