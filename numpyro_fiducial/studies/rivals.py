"""Other ways to set limits, run on the same data sets as the fiducial."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.density import Jacobian
from numpyro_fiducial.equation.inverse import carried_noise
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.many.batch import draw_all
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.samplers.devices import map_structures
from numpyro_fiducial.studies import likelihood
from numpyro_fiducial.studies.analysis import Analyst
from numpyro_fiducial.studies.experiment import DATA_ERRORS, Experiment, Trial
from numpyro_fiducial.studies.quantities import Quantities

NUM_STARTS = 64
# The delta method's derivatives are differences over this many standard errors.
STEP = 1e-3
LEAST_REFITTED_SHARE = 0.9
NO_MAXIMUM = "The likelihood has no smooth maximum inside the constraints."


class Limits(NamedTuple):
    """One method at one data set: `ends` by quantity, tail and end; its CDF at the truth."""

    ends: np.ndarray
    cdf: np.ndarray
    failure: str = ""

    @classmethod
    def failed(cls, count: int, tails: np.ndarray, failure: str) -> "Limits":
        return cls(np.full((count, len(tails), 2), np.nan), np.full(count, np.nan), failure)


class FullModel:
    """The model without its short routes, whose likelihood the built-in rivals need."""

    def __init__(self, name: str, first: Trial) -> None:
        self._analyst = Analyst()
        structure = self._problem(first).structure
        equation = structure.equation
        if structure.route == "sets" or carried_noise(equation) or equation.relaxed:
            raise FiducialError(
                f'The built-in method "{name}" needs continuous data, one noise value for each '
                "observation, and a maximum off the boundary. Pass your own function instead."
            )

    def _problem(self, trial: Trial) -> Problem:
        case = trial.bound.case
        plain = case._replace(model=FiducialModel(case.model.fn))
        return self._analyst.problem(trial.bound._replace(case=plain))

    def problems(self, chunk: Sequence[Trial]) -> list[Problem | str]:
        """Each trial's problem, or why it has none."""
        found: list[Problem | str] = []
        for trial in chunk:
            try:
                found.append(self._problem(trial))
            except FiducialError as error:
                found.append(str(error))
        return found

    def maximized(self, function: Any, chunk: Sequence[Trial], **static: Any) -> list[Any]:
        """A function of `likelihood` at each trial, or why the trial has no likelihood."""
        problems, tasks = self.problems(chunk), []
        for trial, problem in zip(chunk, problems, strict=True):
            if not isinstance(problem, str):
                tasks.append((problem.structure, _starts(trial), trial.rival_key))
        outputs = iter(map_structures(function, tasks, **static))
        return [problem if isinstance(problem, str) else next(outputs) for problem in problems]


def _starts(trial: Trial) -> dict[str, np.ndarray]:
    """Fiducial draws, from the best of which the likelihood is climbed; NaN if there are none."""
    equation, starts = trial.bound.equation, {}
    for name in equation.unknown_names:
        shape = (NUM_STARTS, *equation.shape(name))
        draws = trial.done.draws.params[name] if trial.done else np.nan
        starts[name] = np.resize(draws, shape).astype(equation.dtype(name))
    return starts


class Rival:
    """A method that is set up at a study's first fitted trial, and then given each chunk."""

    name = ""

    def __init__(
        self, experiment: Experiment, wanted: Quantities, first: Trial, tails: np.ndarray
    ) -> None:
        self.experiment, self.wanted, self.first, self.tails = experiment, wanted, first, tails

    @functools.cached_property
    def full(self) -> FullModel:
        return FullModel(self.name, self.first)

    def __call__(self, chunk: Sequence[Trial], truths: np.ndarray) -> list[Limits]:
        found: list[Any] = []
        for outcome, truth in zip(self.outcomes(chunk), truths, strict=True):
            limits = outcome if isinstance(outcome, str) else self.limits(outcome, truth)
            failed = isinstance(limits, str)
            found.append(Limits.failed(len(truth), self.tails, limits) if failed else limits)
        return found

    def outcomes(self, chunk: Sequence[Trial]) -> list[Any]:
        """What `limits` needs of each trial, or the text of a failure."""
        raise NotImplementedError

    def limits(self, outcome: Any, truth: np.ndarray) -> Any:
        """`Limits`, or the text of a failure."""
        raise NotImplementedError

    def percentiles(self, variables: Mapping[str, np.ndarray], truth: np.ndarray) -> Limits:
        values = self.wanted.values(variables)
        ends = np.quantile(values, np.stack([self.tails, 1 - self.tails], axis=-1), axis=0)
        cdf = ((values <= truth).sum(axis=0) + 0.5) / (len(values) + 1)
        return Limits(np.moveaxis(ends, -1, 0), np.where(np.isnan(values[0]), np.nan, cdf))


class Wald(Rival):
    """Maximum likelihood, observed information and the delta method.

    A quantity that is always positive is treated on the log scale, and a probability on the logit.
    """

    name = "wald"

    def outcomes(self, chunk: Sequence[Trial]) -> list[Any]:
        return self.full.maximized(likelihood.around_maximum, chunk, step=STEP)

    @functools.cached_property
    def _scales(self) -> tuple[Any, Any]:
        (outcome,) = self.full.maximized(likelihood.far_and_wide, [self.first])
        values = self.wanted.values(outcome)
        positive = ~(values < 0).any(axis=0)
        return positive, positive & ~(values > 1).any(axis=0)

    @np.errstate(all="ignore")
    def limits(self, outcome: Any, truth: np.ndarray) -> Any:
        (variables, found), (positive, probability) = outcome, self._scales
        if not found:
            return NO_MAXIMUM

        def forward(x: np.ndarray) -> np.ndarray:
            return np.where(probability, special.logit(x), np.where(positive, np.log(x), x))

        values = forward(self.wanted.values(variables))
        up, down = np.split(values[1:], 2)
        error = np.linalg.norm(up - down, axis=0) / (2 * STEP)
        ends = values[0] + error * (special.ndtri(self.tails)[:, None] * [1, -1])[..., None]
        ends = np.where(probability, special.expit(ends), np.where(positive, np.exp(ends), ends))
        return Limits(np.moveaxis(ends, -1, 0), special.ndtr((forward(truth) - values[0]) / error))


class Bootstrap(Rival):
    """Percentiles of the maximum likelihood estimate, over observations drawn with replacement."""

    name = "bootstrap"

    def outcomes(self, chunk: Sequence[Trial]) -> list[Any]:
        return self.full.maximized(likelihood.resampled, chunk)

    def limits(self, outcome: Any, truth: np.ndarray) -> Any:
        variables, found = outcome
        if found.mean() < LEAST_REFITTED_SHARE:
            return f"{NO_MAXIMUM[:-1]}, in over {1 - LEAST_REFITTED_SHARE:.0%} of the resamples."
        return self.percentiles({name: value[found] for name, value in variables.items()}, truth)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _FlatPrior:
    """Stands in for the Jacobian."""

    def __call__(self, equation: Equation, data: Data, z: Any, *_: Any) -> Any:
        return equation.log_volume(data, z)


class Flat(Rival):
    """The posterior under a flat prior on the unknowns, as the model declares them."""

    name = "flat"

    def outcomes(self, chunk: Sequence[Trial]) -> list[Any]:
        analysed, problems, keys = self.full.problems(chunk), [], []
        for trial, problem in zip(chunk, analysed, strict=True):
            if isinstance(problem, str):
                continue
            if problem.structure.route == "solve":
                raise FiducialError(
                    'The rival "flat" needs more observations than unknowns. Pass your own '
                    "function instead."
                )
            structure = replace(problem.structure, jacobian=Jacobian(factor=_FlatPrior()))
            problems.append(replace(problem, structure=structure))
            keys.append(trial.rival_key)
        sizes = self.experiment.num_chains, self.experiment.num_samples
        drawn = iter(draw_all(problems, keys, *sizes))
        return [problem if isinstance(problem, str) else next(drawn) for problem in analysed]

    def limits(self, outcome: Any, truth: np.ndarray) -> Any:
        if isinstance(outcome, FiducialError):
            return f"The posterior may be improper. {outcome}"
        return self.percentiles(outcome.variables, truth)


class Own(Rival):
    """A user's function `(data, level) -> {quantity: (low, high)}`."""

    def __init__(self, function: Callable[..., Any], *setting: Any) -> None:
        super().__init__(*setting)
        self.function = function

    def outcomes(self, chunk: Sequence[Trial]) -> list[Any]:
        return list(chunk)

    def limits(self, outcome: Any, truth: np.ndarray) -> Any:
        # A one-sided limit is an end of the interval that leaves out its tail on both sides.
        levels = np.abs(1 - 2 * self.tails).round(14).tolist()
        try:
            given = {level: self.function(outcome.data, level) for level in dict.fromkeys(levels)}
        except DATA_ERRORS as error:
            return f"{type(error).__name__}: {error}"
        ends = np.stack([self.wanted.spread(given[level]) for level in levels], axis=1)
        if np.isnan(ends).all():
            return "The rival's limits are NaN."
        ends = np.where(self.tails[:, None] > 0.5, ends[..., ::-1], ends)
        return Limits(ends, np.full(len(truth), np.nan))


BUILT_IN = {rival.name: rival for rival in (Wald, Bootstrap, Flat)}


def resolve(rival: Any) -> Callable[..., Rival]:
    """What sets up the rival that a name or function stands for."""
    if callable(rival):
        return functools.partial(Own, rival)
    if not isinstance(rival, str) or rival not in BUILT_IN:
        raise FiducialError(
            f"A rival must be one of {list(BUILT_IN)}, or a function `(data, level) -> "
            f"{{quantity: (low, high)}}`, but is {rival!r:.60}."
        )
    return BUILT_IN[rival]
