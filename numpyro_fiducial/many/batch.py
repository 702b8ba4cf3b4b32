"""Fit many data sets in compiled batches, and stack their results."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_fiducial.equation.status import Status, failure
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Declared, Problem
from numpyro_fiducial.samplers.devices import map_structures
from numpyro_fiducial.samplers.run import Completed, complete, run
from numpyro_fiducial.structure.record import Structure

DATASET = "dataset"
SITE_ARGUMENT = "site_values"

Groups = dict[str, dict[str, np.ndarray]]


def under_handler(model: Any, handler: Callable[..., Any]) -> Any:
    """A copy of a model that runs under `handler(fn, values)`, with one more keyword for these.

    It has no short routes, which know nothing of the handler.
    """

    def fn(*args: Any, **kwargs: Any) -> None:
        handler(model.fn, kwargs.pop(SITE_ARGUMENT))(*args, **kwargs)

    def solve(*args: Any, **kwargs: Any) -> Any:
        del kwargs[SITE_ARGUMENT]
        return model.solve(*args, **kwargs)

    fn.__wrapped__ = model.fn  # type: ignore[attr-defined]
    other = copy.copy(model)
    other.fn, other.reduced, other.invariant = fn, None, None
    other.solve = solve if model.solve and not model.reduced else None
    other._declare = lambda *_, **__: Declared()
    return other


def draw_all(
    problems: Sequence[Problem],
    keys: Sequence[np.ndarray],
    num_chains: int,
    num_samples: int,
    keep_noise: bool = False,
) -> list[Completed | FiducialError]:
    """Each problem's draws, or the reason that it has none."""
    tasks = [(p.structure, p.solve, p.trusted, key) for p, key in zip(problems, keys, strict=True)]
    options: Any = {"num_chains": num_chains, "num_samples": num_samples, "keep_noise": keep_noise}
    outcomes = []
    for problem, key, done in zip(
        problems, keys, map_structures(draw_one, tasks, **options), strict=True
    ):
        if done.status != Status.OK:  # on the host the samplers have more to fall back on
            done = problem.draw(key, **options)
        outcomes.append(
            done if done.status == Status.OK else failure(problem.equation, done.status)
        )
    return outcomes


def draw_one(
    structure: Structure,
    solve: Any,
    trusted: bool,
    key: Any,
    num_chains: int,
    num_samples: int,
    keep_noise: bool,
) -> Completed:
    """One data set's draws, in a trace."""
    # Unless it is given the structure's own data, a sampler climbs the likelihood afresh.
    data = structure.data if structure.fit is not None else structure.data._replace()
    draws = run(structure, data, key, num_chains, num_samples, solve, verify=not trusted)
    return complete(structure, data, key, draws, keep_noise=keep_noise)


def corner(shape: Sequence[int | None]) -> Any:
    """The index of an array's first entries, up to `shape`; None takes a whole axis."""
    return (*map(slice, shape), ...)


def stack(members: Sequence[Mapping[str, Mapping[str, Any]]], drawn: Sequence[str]) -> Groups:
    """The groups of several results, with an axis of data sets after any chain and draw.

    Where a data set lacks a value, it is NaN, or empty text, or a flag that is not set.
    """
    stacked: Groups = {}
    names = dict.fromkeys((group, name) for m in members for group in m for name in m[group])
    for group, name in names:
        parts = {
            position: np.asarray(member[group][name])
            for position, member in enumerate(members)
            if name in member.get(group, ())
        }
        shapes = {part.shape for part in parts.values()}
        if len(set(map(len, shapes))) > 1:
            raise FiducialError(
                f"`{name}` has the shapes {sorted(shapes)} in different data sets, which one "
                "result cannot hold. Give it the same number of axes in all of them."
            )
        dtype = np.result_type(*{part.dtype for part in parts.values()})
        gaps = len(shapes) > 1 or len(parts) < len(members)
        if gaps and dtype.kind in "biu" and group != "sample_stats":
            dtype = np.dtype(float)
        blank = {"f": np.nan, "c": np.nan, "U": "", "O": ""}.get(dtype.kind, 0)
        array = np.full((len(members), *map(max, zip(*shapes, strict=True))), blank, dtype)
        for position, part in parts.items():
            array[position, ...][corner(part.shape)] = part
        stacked.setdefault(group, {})[name] = np.moveaxis(array, 0, 2 * (group in drawn))
    return stacked
