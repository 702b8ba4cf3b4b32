"""Turn a problem's draws into a result."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.equation.core import EXACT, MISSING
from numpyro_fiducial.equation.dataset import observed_leaves
from numpyro_fiducial.equation.inverse import carried_noise
from numpyro_fiducial.equation.program import Program
from numpyro_fiducial.equation.status import Status, failure
from numpyro_fiducial.fitting import calls
from numpyro_fiducial.fitting.edges import edges
from numpyro_fiducial.fitting.problem import Declared, Problem
from numpyro_fiducial.fitting.progress import progress
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.keys import seed_of
from numpyro_fiducial.samplers import sets
from numpyro_fiducial.samplers.run import Completed, along_aliases, complete
from numpyro_fiducial.structure.guarantees import guarantees
from numpyro_fiducial.structure.record import Structure

NUM_ALTERNATIVES = 16


def draw(
    problem: Problem,
    key: np.ndarray,
    num_chains: int,
    num_samples: int,
    keep_noise: bool,
    progress_bar: bool | None,
) -> Completed:
    """Draw under a progress bar, unless the result would be too large."""
    keep_noise = keep_noise or bool(
        problem.structure.route == "nuts" and carried_noise(problem.equation)
    )
    _check_size(problem, num_chains * num_samples, keep_noise)
    with progress(1.0, progress_bar, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        return problem.draw(
            key,
            num_chains,
            num_samples,
            keep_noise=keep_noise,
            report=lambda share: bar.update(share - bar.n),
        )


def result(
    problem: Problem,
    done: Completed,
    key: np.ndarray,
    find_dims: Callable[[Program], dict[str, Any]],
    num_chains: int,
) -> results.InferenceData:
    """The result of these draws, or an error unless they have passed every check."""
    if done.status != Status.OK:
        raise failure(problem.equation, int(done.status), _by_chain(done.variables, num_chains))
    structure, declared = problem.structure, problem.declared
    verdicts, reasons = problem_guarantees(problem)
    observed, sites = _observed(problem)
    constants, arguments = calls.record(problem.call, problem.fn, sites)
    if problem.invariant is not None:
        constants["invariant"] = np.asarray(problem.invariant)
    count = len(next(iter(done.variables.values())))
    interior = np.zeros(count, bool)
    groups = groups_for_limits(structure, declared, done, num_chains) | {
        "sample_stats": _by_chain({"on_boundary": interior} | done.draws.stats, num_chains),
        "observed_data": observed,
        "constant_data": constants,
        "guarantees": verdicts,
        "noise": _by_chain(done.noise, num_chains),
    }
    if structure.aliases is not None:
        groups["alternatives"] = _alternatives(problem, key, done, count // num_chains)
    return results.build(
        groups,
        dims=find_dims(structure.equation.program) | find_dims(problem.equation.program),
        coords=problem.call.coords,
        attrs=_attrs(problem, key, done) | {"arguments": arguments},
        variable_attrs={"guarantees": {name: {"reason": text} for name, text in reasons.items()}},
    )


def groups_for_limits(
    structure: Structure, declared: Declared, done: Completed, num_chains: int
) -> dict[str, Any]:
    """The groups of a result from which its limits are read."""
    groups = {
        "posterior": _by_chain(done.variables, num_chains),
        "laws": dict(declared.laws),
        "moments": dict(declared.moments),
    }
    if structure.route == "sets":
        groups["laws"] = sets.laws(structure) | groups["laws"]
        groups["bounds"] = _by_chain(sets.variable_ends(structure, done.draws), num_chains)
    return groups | edges(structure, done.draws, done.variables)


def _by_chain(arrays: Mapping[str, Any], num_chains: int) -> dict[str, np.ndarray]:
    """Copies that the user may change, with chain and draw as their first axes."""
    return {n: np.array(x).reshape(num_chains, -1, *x.shape[1:]) for n, x in arrays.items()}


def problem_guarantees(problem: Problem) -> tuple[dict[str, Any], dict[str, str]]:
    """Each variable's guarantee, and the reason for it."""
    declared, program = problem.declared.guarantees, problem.structure.equation.program
    verdicts, reasons = guarantees(problem.structure, skip=tuple(declared))
    for name, verdict in declared.items():
        role = "guess" if name in program.parts["guess"] else "variable"
        verdicts[name] = np.broadcast_to(np.asarray(verdict), program.aval(role, name).shape)
        reasons[name] = "known for this ready model"
    names = program.names("guess") + program.names("variable")
    return {name: verdicts[name] for name in names}, reasons


def _check_size(problem: Problem, count: int, keep_noise: bool) -> None:
    equation = problem.structure.equation
    size = equation.num_columns + equation.program.num_variable_values
    size += equation.num_noise * (keep_noise or problem.structure.route == "solve")
    remedy = "Ask for fewer draws or a coarser `precision`, or keep fewer variables or no noise."
    check_limit("values in one result", count * size, MAX_RESULT_VALUES, remedy)


def _observed(problem: Problem) -> tuple[dict[str, np.ndarray], dict[int, str]]:
    """The observed sites; and the arguments, by `id`, that are such a site unchanged."""
    equation, data = problem.equation, problem.data
    direct = observed_leaves(equation, data)
    observed = {name: np.asarray(v) for name, v in (equation.unflatten(data.y) | direct).items()}
    return jax.tree.map(np.copy, observed), {id(leaf): name for name, leaf in direct.items()}


def _attrs(problem: Problem, key: np.ndarray, done: Completed) -> dict[str, Any]:
    status = problem.data.status
    exact = problem.data.y.size if status is None else int((status == EXACT).sum())
    return {
        "fiducial_kind": problem.kind,
        "seed": seed_of(key),
        "num_observed": exact,
        "num_censored": 0 if status is None else int((status != MISSING).sum()) - exact,
        "boundary_share": float(np.mean(done.draws.stats.get("on_boundary", 0.0))),
        "unsolved_share": float(done.draws.unsolved_share),
        "sobol_length": problem.structure.sobol_length or None,
    }


def _alternatives(
    problem: Problem, key: np.ndarray, done: Completed, num_samples: int
) -> dict[str, np.ndarray]:
    """The variables at other solutions for the first draws, which shows what is identified."""
    structure = problem.structure
    assert structure.aliases is not None
    count = min(NUM_ALTERNATIVES, num_samples)
    params, noise = jax.tree.map(
        lambda x: np.asarray(x)[:count], (done.draws.params, done.draws.noise)
    )
    first = done.draws._replace(params=params, noise=noise, unclipped=None)
    size = max(float(np.abs(structure.geometry.centre).max()), float(structure.geometry.unit.max()))
    size = min(size, 1.0) if structure.equation.constrained.all() else size
    steps = size * np.random.default_rng(key).normal(size=(count, structure.aliases.shape[1]))
    moved = on_host(
        along_aliases(structure.equation, structure.data, params, structure.aliases, steps)
    )
    plain = replace(structure, aliases=None)
    variables = complete(plain, structure.data, key, first._replace(params=moved)).variables
    return {name: np.array(value)[None] for name, value in variables.items()}
