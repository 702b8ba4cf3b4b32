"""The loop that every study shares: make data sets, and fit them a chunk at a time."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import posterior
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.fitting.progress import progress
from numpyro_fiducial.inputs import as_key, check_count
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.many.batch import Groups, draw_all
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.keys import keys_for
from numpyro_fiducial.samplers.run import Completed
from numpyro_fiducial.studies.analysis import Analyst, Bound, true_values
from numpyro_fiducial.studies.datasets import FIT, RIVAL, cases

MAX_CHUNK, MAX_CHUNK_VALUES = 256, 2**23
# So many failures before any success show a fault in the model, not bad luck.
MAX_FIRST_FAILURES = 200
OPTIONS = ("num_datasets", "num_samples", "num_chains", "chunk_size", "progress_bar")
# A user's method fails on one data set with these. Other errors are faults in its code.
DATA_ERRORS = (ArithmeticError, ValueError, RuntimeError)


class Trial(NamedTuple):
    """One data set with its true values and its fit, or else the `failure` of that."""

    bound: Bound
    truth: dict[str, np.ndarray]
    key: np.ndarray
    problem: Problem | None = None
    done: Completed | None = None
    failure: str = ""

    @property
    def data(self) -> dict[str, Any]:
        """A copy of the data, which a user's function may change."""
        return {name: np.copy(value) for name, value in self.bound.case.data.items()}

    @property
    def rival_key(self) -> np.ndarray:
        return keys_for(self.key, RIVAL)


@dataclass
class Experiment:
    """A model, its arguments, and the sizes of a study."""

    model: FiducialModel
    rng_key: Any
    truth: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    num_datasets: int
    num_samples: int
    num_chains: int
    chunk_size: int | None
    progress_bar: bool | None

    def __post_init__(self) -> None:
        if not isinstance(self.model, FiducialModel):
            raise FiducialError(f"`model` must be a `FiducialModel`, but is {self.model!r:.60}.")
        self.key, self.analyst = as_key(self.rng_key), Analyst()
        self.num_datasets = check_count("num_datasets", self.num_datasets)
        self.num_samples = check_count("num_samples", self.num_samples)
        self.num_chains = check_count("num_chains", self.num_chains)
        if self.chunk_size is not None:
            self.chunk_size = check_count("chunk_size", self.chunk_size)
        self.listed = isinstance(self.truth, list | tuple) and len(self.truth) > 0
        self.truths = list(self.truth) if self.listed else [self.truth]
        self.model._refuse_clash(OPTIONS)

    def run(self, study: Callable[[Iterator[list[Trial]]], Any]) -> Any:
        """The Dataset that `study` makes of the chunks; for a list of truths, along `truth`."""
        import xarray as xr

        with progress(
            self.num_datasets * len(self.truths), self.progress_bar, unit=" data sets"
        ) as bar:
            parts = [study(self._chunks(number, bar)) for number in range(len(self.truths))]
        report = parts[0]
        if self.listed:
            report = xr.concat(parts, "truth", data_vars="all", coords="minimal", join="outer")
            report = report.assign_coords(self._truth_coords(report))
        report.attrs = {name: getattr(self, name) for name in OPTIONS[:3]}
        return report

    def _truth_coords(self, report: Any) -> dict[str, Any]:
        coords: dict[str, Any] = {"truth": np.arange(len(self.truths))}
        if all(isinstance(truth, Mapping) for truth in self.truths):
            for name in self.truths[0]:
                values = [truth.get(name, ()) for truth in self.truths]
                label = results.stored_name(name)
                if all(np.ndim(value) == 0 for value in values) and label not in report.variables:
                    coords[label] = "truth", np.array(values)
        return coords

    def _chunks(self, number: int, bar: Any) -> Iterator[list[Trial]]:
        key = keys_for(self.key, number)
        made = cases(self.model, key, self.truths[number], self.args, self.kwargs)
        chunk: list[Trial] = []
        size, failures, patience = self.chunk_size, 0, min(self.num_datasets, MAX_FIRST_FAILURES)
        for index, case in enumerate(itertools.islice(made, self.num_datasets)):
            chunk.append(self._analysed(self.analyst.read(case), keys_for(key, FIT, index)))
            size = size or self._affordable(chunk[0].bound)
            if len(chunk) == size or index == self.num_datasets - 1:
                chunk = self._fitted(chunk)
                if failures == index + 1 - len(chunk):
                    failures += len(list(itertools.takewhile(lambda t: not t.done, chunk)))
                    if failures >= patience:
                        raise FiducialError(
                            f"None of the first {patience} data sets was fitted. {chunk[0].failure}"
                        )
                yield chunk
                bar.update(len(chunk))
                chunk = []

    def _affordable(self, bound: Bound) -> int:
        equation = bound.equation
        width = equation.program.num_variable_values
        size = self.num_chains * self.num_samples * (width + 3 * equation.num_columns)
        check_limit("values for one data set", size, MAX_RESULT_VALUES, "Lower `num_samples`.")
        size += sum(np.size(leaf) for leaf in bound.data.leaves) + equation.num_rows
        return int(np.clip(MAX_CHUNK_VALUES // size, 1, MAX_CHUNK))

    def _analysed(self, bound: Bound, key: np.ndarray) -> Trial:
        trial = Trial(bound, true_values(bound), key)
        try:
            return trial._replace(problem=self.analyst.problem(bound))
        except FiducialError as error:
            return trial._replace(failure=str(error))

    def _fitted(self, chunk: Sequence[Trial]) -> list[Trial]:
        ready = [(trial.problem, trial.key) for trial in chunk if trial.problem]
        problems, keys = [problem for problem, _ in ready], [key for _, key in ready]
        outcomes = iter(draw_all(problems, keys, self.num_chains, self.num_samples))
        trials = []
        for trial in chunk:
            if trial.problem:
                done = next(outcomes)
                failed = isinstance(done, FiducialError)
                trial = trial._replace(failure=str(done)) if failed else trial._replace(done=done)  # type: ignore[arg-type]
            trials.append(trial)
        return trials

    def result(self, trial: Trial) -> results.InferenceData:
        """The whole result of a fitted trial, with its guarantees."""
        assert trial.problem and trial.done
        model = trial.bound.case.model
        return posterior.result(trial.problem, trial.done, trial.key, model._dims, self.num_chains)

    def groups(self, trial: Trial) -> Groups:
        """The groups of that result from which limits and actions are found."""
        assert trial.problem and trial.done
        structure, declared, done = trial.problem.structure, trial.problem.declared, trial.done
        return posterior.groups_for_limits(structure, declared, done, self.num_chains)


def with_first_fit(chunks: Iterator[list[Trial]]) -> tuple[Trial, Iterator[list[Trial]]]:
    """The first trial that was fitted, and all the chunks again."""
    seen: list[list[Trial]] = []
    while not (fitted := [t for t in (seen[-1] if seen else ()) if t.done]):
        seen.append(next(chunks))
    return fitted[0], itertools.chain(seen, chunks)


def named_methods(option: str, given: Any) -> dict[str, Any]:
    """`rivals` or `rules` by name. A list's functions are known by their own names."""
    if given is None:
        return {}
    if isinstance(given, str) or callable(given):
        given = [given]
    if isinstance(given, Mapping):
        pairs = [(str(name), method) for name, method in given.items()]
    else:
        pairs = [(getattr(method, "__name__", str(method)), method) for method in given]
    names = ["fiducial", *(name for name, _ in pairs)]
    if len(set(names)) < len(names):
        raise FiducialError(
            f'The methods in `{option}` need different names, other than "fiducial", but have '
            f"{names[1:]}. Pass a dict from name to method."
        )
    return dict(pairs)
