"""`FiducialModel.sample_many`: one result for many data sets."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.errors import FiducialError, FiducialWarning
from numpyro_fiducial.fitting import posterior
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.definition import Definition
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.fitting.progress import progress
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.many.batch import DATASET, Groups, corner, draw_all, stack, under_handler
from numpyro_fiducial.many.padding import masked, pad
from numpyro_fiducial.numerics.keys import keys_for, seed_of

CHUNK = 256
# So few shapes are cheaper to compile than to pad, and keep a model's short routes.
MAX_UNPADDED_SHAPES = 2
DRAWN = ("posterior", "sample_stats", "noise", "bounds", "alternatives")
FACTS = ("fiducial_kind", "num_observed", "num_censored", "boundary_share", "unsolved_share")


class _Job(NamedTuple):
    """A data set to fit. If it is padded, `shapes` holds the true shape of each site."""

    call: Call
    key: np.ndarray
    problem: Problem
    shapes: Mapping[str, tuple[int, ...]] | None = None


class _Member(NamedTuple):
    """One data set's result, taken apart."""

    groups: Groups
    dims: dict[str, list[str]]
    coords: Mapping[str, Any]
    reasons: dict[str, str]


def sample_many(
    model: Definition,
    key: np.ndarray,
    datasets: Any,
    shared: Mapping[str, Any],
    options: Mapping[str, Any],
    progress_bar: bool | None,
) -> results.InferenceData:
    """Fit each data set. `options` are those of `draw_all`."""
    labelled = _by_label(datasets)
    calls = [_attempt(model._call, (), {**shared, **given}) for given in labelled.values()]
    shapes = {_shapes(call) for call in calls if isinstance(call, Call)}
    # Padded rows need the full model, whose fiducial a ready model's pivots may not share.
    may_pad = type(model)._problem is Definition._problem
    padder = under_handler(model, masked) if may_pad and len(shapes) > MAX_UNPADDED_SHAPES else None
    members: list[Any] = []
    with progress(len(calls), progress_bar, unit=" data sets") as bar:
        for start in range(0, len(calls), CHUNK):
            jobs = []
            for position, call in enumerate(calls[start : start + CHUNK], start):
                own = keys_for(key, position)
                usable = isinstance(call, Call)
                jobs.append(_attempt(_job, model, padder, call, own, options) if usable else call)
                bar.update(0.5)
            _check_size(jobs, len(calls), options)
            members += _fit(model, jobs, options)
            bar.update(len(jobs) / 2)
    return _assemble(list(labelled), members, key)


def _by_label(datasets: Any) -> dict[Any, Mapping[str, Any]]:
    if isinstance(datasets, list | tuple):
        datasets = dict(enumerate(datasets))
    entries = datasets.values() if isinstance(datasets, Mapping) else ()
    if not entries or not all(isinstance(entry, Mapping) for entry in entries):
        raise FiducialError(
            "`datasets` must be a dict from each data set's label to its keyword arguments, such "
            f'as `{{"a": {{"y": [1.2, 0.7, 1.9]}}}}`, but is {datasets!r:.60}.'
        )
    return dict(datasets)


def _attempt(function: Any, *arguments: Any) -> Any:
    """The function's value, or the text of the `FiducialError` that it raises."""
    try:
        return function(*arguments)
    except FiducialError as error:
        return str(error)


def _shapes(call: Call) -> tuple[Any, ...]:
    return tuple(np.shape(x) for x in jax.tree.leaves((call.args, call.kwargs)) if np.ndim(x))


def _job(
    model: Definition, padder: Any, call: Call, key: np.ndarray, options: Mapping[str, Any]
) -> _Job:
    if padder is not None:
        declared = model._declare(*call.args, **call.kwargs)
        if padded := pad(model.fn, call):
            problem = _attempt(padder._problem, padded.call)
            if isinstance(problem, Problem):
                kind = declared.kind or problem.kind
                problem = replace(problem, fn=model.fn, call=call, kind=kind, declared=declared)
                return _Job(call, key, problem, padded.shapes)
    return _Job(call, key, model._problem(call, full=options["keep_noise"]))


def _check_size(jobs: Sequence[Any], count: int, options: Mapping[str, Any]) -> None:
    def width(problem: Problem) -> int:
        equation = problem.equation
        size = equation.program.num_variable_values
        return int(size + equation.num_columns + options["keep_noise"] * equation.num_noise)

    widest = max((width(job.problem) for job in jobs if isinstance(job, _Job)), default=0)
    total = count * options["num_chains"] * options["num_samples"] * widest
    check_limit("values in one result", total, MAX_RESULT_VALUES, "Ask for fewer draws or sets.")


def _fit(model: Definition, jobs: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """Each job's member, or the text of its failure."""
    ready = [job for job in jobs if isinstance(job, _Job)]
    drawn = iter(draw_all([job.problem for job in ready], [job.key for job in ready], **options))

    def finish(job: _Job, done: Any) -> _Member:
        if isinstance(done, FiducialError):
            # Without its padding a data set has the samplers and the errors of `.sample`.
            if job.shapes is None:
                raise done
            job = _job(model, None, job.call, job.key, options)
            done = job.problem.draw(job.key, **options)
        return _member(
            job, posterior.result(job.problem, done, job.key, model._dims, options["num_chains"])
        )

    return [_attempt(finish, job, next(drawn)) if isinstance(job, _Job) else job for job in jobs]


def _member(job: _Job, idata: results.InferenceData) -> _Member:
    groups = {group: results.read(idata, group) for group in results.group_names(idata)}
    dims = {name: own for group in groups for name, own in results.read_dims(idata, group).items()}
    for name in groups["observed_data"].keys() & groups.get("constant_data", {}).keys():
        del groups["constant_data"][name]
    for group in groups.keys() - {"constant_data", "sample_stats"}:
        lead = (None, None) if group in DRAWN else ()
        for name, shape in (job.shapes or {}).items():
            if name in groups[group]:
                groups[group][name] = groups[group][name][corner(lead + shape)]
    attrs = results.read_attrs(idata)
    groups["fits"] = {"failure": np.array("")} | {name: np.array(attrs[name]) for name in FACTS}
    reasons = {
        name: results.read_attrs(idata, "guarantees", name).get("reason", "")
        for name in groups["guarantees"]
    }
    return _Member(groups, dims, job.call.coords, reasons)


def _assemble(labels: list[Any], outcomes: Sequence[Any], key: np.ndarray) -> results.InferenceData:
    fitted = [outcome for outcome in outcomes if isinstance(outcome, _Member)]
    failures = {k: v for k, v in zip(labels, outcomes, strict=True) if isinstance(v, str)}
    if failures:
        label, cause = next(iter(failures.items()))
        if not fitted:
            raise FiducialError(f"No data set could be fitted. For {label!r}: {cause}")
        warnings.warn(
            f"{len(failures)} of {len(labels)} data sets failed, and their draws are NaN: "
            f"{list(failures)!r:.200}. The result's `fits.failure` gives each cause. "
            f"For {label!r}: {cause}",
            FiducialWarning,
            stacklevel=5,  # the caller of the model's method
        )
    _fill_alternatives(fitted)
    members = [
        outcome.groups if isinstance(outcome, _Member) else {"fits": {"failure": outcome}}
        for outcome in outcomes
    ]
    groups = stack(members, DRAWN)
    for name, verdicts in groups["guarantees"].items():
        groups["guarantees"][name] = np.where(verdicts == "", "unchecked", verdicts)
    own = {name: dims for member in fitted for name, dims in member.dims.items()}
    coords = {
        dim: values
        for dim, values in fitted[0].coords.items()
        if all(np.array_equal(values, member.coords.get(dim, ())) for member in fitted)
    }
    reasons = {
        name: {
            "reason": "; ".join(dict.fromkeys(m.reasons[name] for m in fitted if name in m.reasons))
        }
        for name in groups["guarantees"]
    }
    kinds = dict.fromkeys(str(member.groups["fits"]["fiducial_kind"]) for member in fitted)
    return results.build(
        groups,
        dims={name: [DATASET, *own.get(name, ())] for group in groups.values() for name in group},
        coords=coords | {DATASET: labels},
        attrs={
            "fiducial_kind": ", ".join(kinds),
            "seed": seed_of(key),
            "num_failed": len(failures),
        },
        variable_attrs={"guarantees": reasons},
    )


def _fill_alternatives(members: Sequence[_Member]) -> None:
    """A data set with one solution is its own alternative, where others have several."""
    others = [m.groups["alternatives"] for m in members if "alternatives" in m.groups]
    for member in members if others else ():
        count = next(iter(others[0].values())).shape[1]
        own = {name: draws[:1, :count] for name, draws in member.groups["posterior"].items()}
        member.groups.setdefault("alternatives", own)
