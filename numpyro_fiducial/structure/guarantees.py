"""Say of each variable whether its fiducial limits are confidence limits."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from ..equation.compiled import kernel, on_host
from ..equation.core import Data, Equation, Values
from ..equation.dataset import is_leaky, reads_observed
from ..equation.graph import put_together
from ..equation.noise import draw_pivots
from ..equation.program import Program
from .contrasts import conservative
from .estimable import unidentified
from .orbits import KEY, make_probes
from .order import NUM_NOISE, Evaluate, order_test
from .record import Structure
from .stopping import censoring_obstacle

Verdicts = tuple[dict[str, np.ndarray], dict[str, str]]

_EXACT = "the fiducial CDF at the true value is uniform, so its limits cover as often as they state"
_NO_ORDER = "it fails the order test, so the coverage of its limits depends on the unknowns"
_TIED = "it is constant or undefined over part of the unknowns' range"
_TRUNCATED = "some noise has no solution, as the unknowns' range is cut short of a whole group"
_CONSERVATIVE = "the data are discrete, so its limits cover at least as often as they state"
_NO_CONTRAST = (
    "it is not a monotone function of one count's parameter, or of the difference, ratio or odds "
    "ratio of two"
)
_KINKS = {"max", "min", "clamp", "floor", "ceil", "round", "sign", "lt", "le", "gt", "ge"}


class Target(NamedTuple):
    """What is known of a variable before it is evaluated.

    Attributes
    ----------
    obstacle
        Why it cannot be exact, if that is already plain.
    kinked
        It may be truly constant somewhere. A smooth function only seems so, through rounding.
    is_coordinate
        Each element is a monotone function of one coordinate of z.
    """

    shape: tuple[int, ...]
    obstacle: str | None = None
    kinked: bool = False
    is_coordinate: bool = False


def guarantees(structure: Structure, skip: Collection[str] = ()) -> Verdicts:
    """The guarantee of each element of the unknowns and deterministic sites, and the reasons."""
    equation = structure.equation
    targets = {name: t for name, t in model_targets(equation).items() if name not in skip}
    return judge(structure, targets, functools.partial(model_variables, equation, structure.data))


def judge(structure: Structure, targets: Mapping[str, Target], evaluate: Evaluate) -> Verdicts:
    """The guarantees of any functions of the unknowns, and a reason for each."""
    verdicts = {name: np.full(t.shape, "approximate", "U12") for name, t in targets.items()}
    shared = model_obstacle(structure)
    reasons = {name: shared or target.obstacle or "" for name, target in targets.items()}
    lost: dict[str, np.ndarray] = {}
    if structure.aliases is not None and targets:
        lost, dependence = unidentified(structure, evaluate, list(targets))
    hopeful = {
        name: target
        for name, target in targets.items()
        if not reasons[name] and not np.all(lost.get(name, False))
    }
    if structure.route == "sets" and hopeful:
        for name, passed in conservative(structure, evaluate, list(hopeful)).items():
            verdicts[name][passed] = "conservative"
            reasons[name] = _CONSERVATIVE if passed.all() else _NO_CONTRAST
    else:
        for name, (passed, reason) in _exact(structure, hopeful, evaluate).items():
            verdicts[name][passed], reasons[name] = "exact", reason
    for name, flags in lost.items():
        if flags.any():
            verdicts[name][flags], reasons[name] = "unidentified", dependence
    return verdicts, reasons


def model_obstacle(structure: Structure) -> str | None:
    """Why no statement about this model can be exact, where that takes no probing."""
    if is_leaky(structure.equation):
        return "the equation reads the observed values other than through `obs=`"
    if structure.bounds is not None:
        return _TRUNCATED
    if structure.route in ("chain", "nuts") and not structure.group:
        return "no group acts on the model, so coverage is nominal only in large samples"
    return censoring_obstacle(structure)


def _exact(
    structure: Structure, targets: Mapping[str, Target], evaluate: Evaluate
) -> dict[str, tuple[np.ndarray, str]]:
    found = {name: (np.ones(target.shape, bool), _EXACT) for name, target in targets.items()}
    sizes = {
        name: math.prod(target.shape)
        for name, target in targets.items()
        if math.prod(target.shape) and not (target.is_coordinate and structure.explicit_group)
    }
    if not sizes:
        return found
    if (all_probes := make_probes(structure)) is None:
        return {name: (~passed, _TRUNCATED) for name, (passed, _) in found.items()}
    for index, probes in enumerate(all_probes):
        for name, (cycle, tied, flat) in order_test(structure, probes, evaluate, sizes).items():
            passed, reason = found[name]
            if index == 0:  # later probes hold some unknowns fixed
                tied = tied | (flat & targets[name].kinked)
            elif structure.equation.num_unknowns == 1:
                tied = flat & targets[name].kinked
            else:
                tied = np.zeros_like(tied)
            reason = _NO_ORDER if cycle.any() else _TIED if tied.any() else reason
            found[name] = passed & ~cycle & ~tied, reason
    return found


def model_targets(equation: Equation) -> dict[str, Target]:
    """The unknowns and the deterministic sites."""
    program = equation.program
    if model_targets not in program.kernels:
        targets = {
            name: Target(equation.shape(name), is_coordinate=_is_elementwise(program, name))
            for name in equation.unknown_names
        }
        for name in program.names("variable"):
            obstacle = None
            if reads_observed(equation, "variable", name):
                obstacle = "it reads the observed values, so the data choose what is estimated"
            elif noise := sorted(program.reads("variable", name) & set(equation.noise_names)):
                obstacle = f"it reads the noise {noise[0]!r} behind the data"
            shape = program.aval("variable", name).shape
            targets[name] = Target(shape, obstacle, _is_kinked(program, name))
        program.kernels[model_targets] = targets
    return program.kernels[model_targets]


def _is_elementwise(program: Program, name: str) -> bool:
    limit = put_together(program.parts["constraint"][name], lambda _: None)
    while hasattr(limit, "base_constraint"):
        limit = limit.base_constraint
    return limit.event_dim == 0 and not program.reads("constraint", name)


def _is_kinked(program: Program, name: str) -> bool:
    graph, varying = program.graph, set(program.inputs.values())
    needed, steps = {a for a in program.atoms("variable", name) if isinstance(a, Var)}, []
    for eqn in reversed(graph.equations):
        if not needed.isdisjoint(eqn.outvars) and not varying.isdisjoint(graph.sources(eqn.invars)):
            steps.append(eqn)
            needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
    return has_kink(steps)


def has_kink(steps: Iterable[JaxprEqn]) -> bool:
    """Whether a computation clips, rounds or branches, outside JAX's own special functions."""
    for eqn in steps:
        if eqn.primitive.name in _KINKS:
            return True
        inner = [v for v in eqn.params.values() if isinstance(v, ClosedJaxpr | Jaxpr)]
        if eqn.params.get("name") in ("clip", "relu", "round", "heaviside") and inner:
            return True
    return False


def model_variables(
    equation: Equation, data: Data, params: Values, draws: np.ndarray, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Variables at many values of the unknowns. `draws` picks a draw of any noise they read."""
    program = equation.program
    computed = tuple(name for name in names if name not in params)
    values = {name: params[name] for name in names if name in params}
    if computed:
        reads = set().union(*(program.reads("variable", name) for name in computed))
        pivots = pivots_for(equation, data, reads)
        plain = replace(equation, free=None)
        values |= _variables(plain, data.leaves, params, pivots, draws, names=computed)
    return on_host(values)


def pivots_for(equation: Equation, data: Data, reads: set[str]) -> Values:
    """Fixed draws of the noise sites among `reads`, and of those on which their laws depend."""
    program, reads = equation.program, set(reads)
    for name in reversed(program.names("law")):
        if name in reads:
            reads |= program.reads("law", name)
    names = [name for name in program.names("law") if name in reads]
    return draw_pivots(equation, data, KEY, NUM_NOISE, names) if names else {}


@kernel
def _variables(
    equation: Equation,
    leaves: Any,
    params: Values,
    pivots: Values,
    draws: Array,
    *,
    names: tuple[str, ...],
) -> Values:
    def one(params: Values, draw: Array) -> Values:
        own = {name: value[draw] for name, value in pivots.items()}
        noise = equation.noise_from_pivots(Data(leaves, None), params, own)
        return equation.program.read("variable", leaves, params | noise, names)

    return jax.vmap(one)(params, draws)
