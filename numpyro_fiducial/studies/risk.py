"""The mean loss of decision rules over repeated data sets."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from numpyro_fiducial import losses, results
from numpyro_fiducial.decisions.actions import decide
from numpyro_fiducial.decisions.objective import required_arguments
from numpyro_fiducial.decisions.variables import Draws
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import clean
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.studies import likelihood
from numpyro_fiducial.studies.experiment import (
    DATA_ERRORS,
    Experiment,
    Trial,
    named_methods,
    with_first_fit,
)
from numpyro_fiducial.studies.rivals import NO_MAXIMUM, STEP, FullModel

Rule = Callable[[Sequence[Trial]], list[Any]]


class _Failure(str):
    """Stands in for the action of a rule that has none."""


@in_float64
def frequentist_risk(
    model: FiducialModel,
    rng_key: Any,
    truth: Any,
    *args: Any,
    var: Any,
    loss: str | Callable[..., Any] = "squared",
    rules: Any = None,
    actions: Mapping[Any, Any] | Sequence[Any] | None = None,
    num_datasets: int = 2000,
    num_samples: int = 500,
    num_chains: int = 2,
    chunk_size: int | None = None,
    progress_bar: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Simulate data sets at a truth, and average the loss of each rule's action on them.

    Parameters
    ----------
    model, rng_key, truth, *args, **kwargs
        As for `coverage`.
    var, loss, actions
        As for `decide`, whose action is the rule ``"fiducial"``. The losses of a vector's
        elements are added.
    rules
        Other rules, as a list or a dict by name. Each is a function ``data -> action`` of the
        dict of observed values; ``"mle"``; or a named loss, which stands for the fiducial action
        under that loss.
    num_datasets, num_samples, num_chains, chunk_size, progress_bar
        As for `coverage`.

    Returns
    -------
    xarray.Dataset
        By `method`: the `risk` and its `mcse`; the `excess` over the fiducial rule's risk, with
        its paired error `excess_mcse`; and the number of data sets on which the rule `failed`.
        Each data set's `loss` and `failure`; the losses are the rules' joint law. A rule that
        fails on any data set has no risk, and NaN is reported.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> study = nf.frequentist_risk(
    ...     nf.models.gamma_scale(2), 0, {"theta": 3.0}, size=5,
    ...     var="theta", loss="relative", rules=["mle"], num_datasets=100,
    ... )
    >>> study.loss.dims
    ('method', 'dataset')
    """
    function, methods = losses.resolve(loss), named_methods("rules", rules)
    sizes = num_datasets, num_samples, num_chains, chunk_size
    experiment = Experiment(model, rng_key, truth, args, kwargs, *sizes, progress_bar)
    listed = actions if isinstance(actions, Mapping) else {}

    def study(chunks: Iterator[list[Trial]]) -> Any:
        first, chunks = with_first_fit(chunks)
        judge = _Judge(experiment, first, var, function, listed)
        made = {"fiducial": _fiducial(experiment, judge.var, function, actions)}
        made |= {name: _rule(rule, experiment, first, judge) for name, rule in methods.items()}
        found: dict[str, list[Any]] = {name: [] for name in made}
        for chunk in chunks:
            for name, rule in made.items():
                found[name] += [judge(name, *pair) for pair in zip(chunk, rule(chunk), strict=True)]
        if all(isinstance(value, _Failure) for value in found["fiducial"]):
            raise FiducialError(f"The fiducial rule has no action. {found['fiducial'][-1]}")
        return _report(found)

    return experiment.run(study)


class _Judge:
    """The loss of an action at a trial's truth."""

    def __init__(
        self,
        experiment: Experiment,
        first: Trial,
        var: Any,
        loss: Callable[..., Any],
        listed: Mapping[Any, Any],
    ) -> None:
        idata = experiment.result(first)
        self.var, self.loss, self.listed = Draws(idata).resolved(var), loss, listed
        self.wants_variables = required_arguments(loss) == 3
        self.value(first.truth)
        if first.problem and first.problem.structure.aliases is not None:
            decide(idata, var, "absolute")  # which refuses the unidentified

    def value(self, variables: Mapping[str, np.ndarray]) -> Any:
        var = self.var
        if isinstance(var, str):
            var = operator.itemgetter(var)
        elif not callable(var):
            raise FiducialError(f"`var` must be a name, names or a function, but is {var!r:.60}.")
        try:
            return var(dict(variables))
        except KeyError as error:
            raise FiducialError(
                f"There is no variable `{error.args[0]}` with a true value; those that have one "
                f"are {list(variables)}."
            ) from error

    def __call__(self, method: str, trial: Trial, action: Any) -> Any:
        if isinstance(action, _Failure):
            return action
        if np.isscalar(action) and action in self.listed:
            action = self.listed[action]
        if isinstance(action, list | jax.Array) or hasattr(action, "to_numpy"):
            action = clean("action", action, finite=False)
        if any(x != x for leaf in jax.tree.leaves(action) for x in np.ravel(leaf)):
            return _Failure("The rule's action is NaN.")
        value = self.value(trial.truth)
        if isinstance(self.loss, losses.Loss):
            value = np.asarray(value)
            if action is None or np.shape(action) not in ((), value.shape):
                raise FiducialError(
                    f"The rule {method!r} must return an action of shape {value.shape}, but gives "
                    f"{action!r:.60}."
                )
        with np.errstate(all="ignore"):
            total = float(np.sum(self.loss(value, action, *[trial.truth][: self.wants_variables])))
        if np.isnan(total):
            raise FiducialError(
                f"The loss is NaN for the action {action!r:.60} of the rule {method!r} at the "
                f"value {value!r:.60}. Define the loss there, or keep the action in its range."
            )
        return total


def _fiducial(experiment: Experiment, var: Any, loss: Any, actions: Any = None) -> Rule:
    def act(trial: Trial) -> Any:
        if not trial.done:
            return _Failure(trial.failure)
        try:
            return decide(results.build(experiment.groups(trial)), var, loss, actions).action
        except FiducialError as error:
            return _Failure(error)

    return lambda chunk: [act(trial) for trial in chunk]


def _rule(rule: Any, experiment: Experiment, first: Trial, judge: _Judge) -> Rule:
    if isinstance(rule, str) and rule == "mle":
        return _maximum_likelihood(FullModel(rule, first), judge)
    if isinstance(rule, losses.Loss) or not callable(rule):
        try:
            return _fiducial(experiment, judge.var, losses.resolve(rule))
        except FiducialError:
            raise FiducialError(
                'A rule must be a function `data -> action`, "mle" or a named loss such as '
                f'"absolute", but is {rule!r:.60}.'
            ) from None

    def act(trial: Trial) -> Any:
        try:
            return rule(trial.data)
        except DATA_ERRORS as error:
            return _Failure(f"{type(error).__name__}: {error}")

    return lambda chunk: [act(trial) for trial in chunk]


def _maximum_likelihood(full: FullModel, judge: _Judge) -> Rule:
    def act(outcome: Any) -> Any:
        if isinstance(outcome, str) or not outcome[1]:
            return _Failure(outcome if isinstance(outcome, str) else NO_MAXIMUM)
        return judge.value({name: value[0] for name, value in outcome[0].items()})

    return lambda chunk: list(map(act, full.maximized(likelihood.around_maximum, chunk, step=STEP)))


@np.errstate(all="ignore")
def _report(found: Mapping[str, Sequence[Any]]) -> Any:
    import xarray as xr

    entries = np.array(list(found.values()), object)
    failed = np.vectorize(lambda entry: isinstance(entry, _Failure))(entries)
    loss = np.where(failed, np.nan, entries).astype(float)
    count = loss.shape[1]

    def mean_and_error(values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        mean = values.mean(axis=1)
        variance = ((values - mean[:, None]) ** 2).sum(axis=1) / np.float64(count - 1)
        return [("method", mean), ("method", np.sqrt(variance / count))]

    names = "risk", "mcse", "excess", "excess_mcse"
    variables = dict(zip(names, mean_and_error(loss) + mean_and_error(loss - loss[0]), strict=True))
    return xr.Dataset(
        variables
        | {
            "failed": ("method", failed.sum(axis=1)),
            "loss": (("method", "dataset"), loss),
            "failure": (("method", "dataset"), np.where(failed, entries, "").astype(str)),
        },
        {"method": list(found), "dataset": np.arange(count)},
    )
