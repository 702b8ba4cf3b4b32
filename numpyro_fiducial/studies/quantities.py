"""The scalars whose limits a study follows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.decisions.variables import Draws, Var
from numpyro_fiducial.decisions.vectorize import Vectorized, selection
from numpyro_fiducial.derived.population import Population
from numpyro_fiducial.derived.variables import Feature, derive, feature_recipe, on_batches
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.many.batch import DATASET, Groups, stack
from numpyro_fiducial.studies.experiment import Trial

Arrays = Mapping[str, np.ndarray]


class _Part(NamedTuple):
    """A quantity of this `shape`, whose elements `kept` lie at `positions` in `var`."""

    var: Var
    shape: tuple[int, ...]
    kept: np.ndarray
    positions: np.ndarray


class Quantities:
    """Variables and functions of them, element by element, as found at one fitted trial.

    Attributes
    ----------
    labels, guarantees
        One for each element.
    """

    def __init__(self, asked: Any, trial: Trial, idata: results.InferenceData) -> None:
        model, call = trial.bound.case.model, trial.bound.case.call
        draws = Draws(idata)
        wanted = _by_name(asked, trial)
        wanted |= {name: draws.resolved(var) for name, var in wanted.items()}
        allowed = {*wanted, *trial.truth, *trial.bound.equation.program.inputs}
        if strangers := sorted(trial.bound.case.known.keys() - allowed):
            raise FiducialError(
                f"`truth` gives a value for `{strangers[0]}`, which is neither a variable of the "
                "model nor among `quantities`."
            )
        functions = {name: var for name, var in wanted.items() if not isinstance(var, str)}
        judged = idata
        if functions:
            judged = derive(model.fn, model._structure(call), call, idata, functions)
        self.labels: list[str] = []
        self.guarantees: list[str] = []
        self._parts: dict[str, _Part] = {}
        flat = draws.flat(results.read(idata, "posterior"))
        for name, var in wanted.items():
            variable = Draws(judged).variable(var if isinstance(var, str) else name)
            if asked is not None:
                variable.require_identified()
                variable.require_real()
            usable = (variable.guarantee != "unidentified") & (variable.draws.dtype.kind != "c")
            if not (kept := np.flatnonzero(usable)).size:
                continue
            if isinstance(var, Feature):
                population = Population(model.fn, call, idata, var.site, var.at)
                var = functools.partial(on_batches, feature_recipe(var, population))
            part = _Part(variable.name if isinstance(var, str) else var, variable.shape, kept, kept)
            # A function that only indexes a variable keeps that one's law.
            if callable(functions.get(name)) and (picked := selection(var, flat)):
                part = part._replace(var=picked[0], positions=np.ravel(picked[1])[kept])
            self._parts[name] = part
            variable.name = name
            self.labels += [variable.labels()[index] for index in kept]
            self.guarantees += [str(verdict) for verdict in np.ravel(variable.guarantee)[kept]]
        if not self.labels:
            raise FiducialError(
                "No variable is real, identified and of known true value. Name functions that are "
                "in `quantities=`, and let `truth` give the values of the model's variables."
            )
        self._shapes = {
            name: part.shape if callable(part.var) else flat[part.var].shape[1:]
            for name, part in self._parts.items()
        }
        self._functions = {
            name: Vectorized(var) for name, (var, *_) in self._parts.items() if callable(var)
        }

    def values(self, variables: Arrays, given: Arrays | None = None) -> np.ndarray:
        """The quantities along a last axis: as `given`, or else from a batch of the variables."""
        columns = []
        for name, (var, _, kept, positions) in self._parts.items():
            if given and name in given:
                columns.append(given[name].reshape(len(given[name]), -1)[:, kept])
                continue
            try:
                value = self._functions[name](variables) if callable(var) else variables[var]
            except KeyError as error:
                raise FiducialError(
                    f"The true value of `{name}` needs that of `{error.args[0]}`. Let `truth` "
                    "return it."
                ) from error
            self._check_shape(name, value.shape[1:])
            columns.append(value.reshape(len(value), -1)[:, positions])
        return np.concatenate(columns, axis=1, dtype=float)

    def truths(self, trials: Sequence[Trial]) -> np.ndarray:
        """The true values, by data set and quantity. `truth` may state one by its name."""

        def named(trial: Trial) -> dict[str, np.ndarray]:
            known = trial.bound.case.known
            names = self._parts.keys() & known.keys() - trial.bound.equation.program.inputs.keys()
            return {name: np.broadcast_to(known[name], self._parts[name].shape) for name in names}

        known = stack([{"variables": t.truth, "quantities": named(t)} for t in trials], ())
        values = self.values(known.get("variables", {}), known.get("quantities"))
        if np.isnan(values).any():
            label = self.labels[np.isnan(values).any(axis=0).argmax()]
            raise FiducialError(f"`{label}` is NaN at the truth. Define it there.")
        return values

    def elements(self, members: Sequence[Groups]) -> np.ndarray:
        """The `Element`s that `nf.interval` would read, by data set and quantity."""
        found = np.empty((len(members), len(self.labels)), object)
        # A function inherits boundaries by their p-values, which data sets must not share.
        alone = [i for i, groups in enumerate(members) if self._functions and "edges" in groups]
        together = sorted(set(range(len(members))) - set(alone))
        for indices in filter(None, [together, *([index] for index in alone)]):
            found[indices] = self._read([members[index] for index in indices])
        return found

    def _read(self, members: Sequence[Groups]) -> np.ndarray:
        groups = stack(members, ("posterior", "bounds"))
        draws = Draws(results.build(groups, dims={name: [DATASET] for name in groups["posterior"]}))
        columns = []
        for name, (var, _, _, positions) in self._parts.items():
            variable = draws.variable(var, name)
            self._check_shape(name, variable.shape[1:])
            found = np.fromiter(variable.elements(), object).reshape(len(members), -1)
            columns.append(found[:, positions])
        return np.concatenate(columns, axis=1)

    def spread(self, given: Mapping[str, Any]) -> np.ndarray:
        """A rival's pairs `(low, high)`, by name or label, as (quantity, 2); NaN where absent."""
        if not isinstance(given, Mapping) or given.keys().isdisjoint([*self._parts, *self.labels]):
            raise FiducialError(
                f"A rival must return a dict from any of {list(self._parts)} to `(low, high)`, "
                f"but gives {given!r:.80}."
            )
        ends, start = np.full((len(self.labels), 2), np.nan), 0
        for name, (_, shape, kept, _) in self._parts.items():
            if name in given:
                pair = [np.broadcast_to(end, shape).ravel()[kept] for end in given[name]]
                ends[start : start + len(kept)] = np.transpose(pair)
            start += len(kept)
        for position, label in enumerate(self.labels):
            if label in given:
                ends[position] = tuple(given[label])
        return ends

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != (first := self._shapes[name]):
            raise FiducialError(
                f"`{name}` has shape {first} in one data set and {shape} in another. Name "
                "quantities of one shape in `quantities=`."
            )


def _by_name(asked: Any, trial: Trial) -> dict[str, Any]:
    if asked is None:
        program = trial.bound.equation.program
        names = program.names("guess") + program.names("variable")
        return {name: name for name in names if name in trial.truth}
    if isinstance(asked, Mapping):
        return {str(name): var for name, var in asked.items()}
    listed = asked if isinstance(asked, list | tuple) else [asked]
    wanted = {var if isinstance(var, str) else _name_of(var): var for var in listed}
    if len(wanted) < len(listed):
        raise FiducialError("`quantities` need different names. Pass a dict from name to function.")
    return wanted


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "<lambda>").replace("<lambda>", "function")
