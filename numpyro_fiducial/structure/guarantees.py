"""Say of each variable whether its fiducial limits are confidence limits."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import is_leaky, reads_observed
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.contrasts import conservative
from numpyro_fiducial.structure.estimable import unidentified
from numpyro_fiducial.structure.orbits import KEY, make_probes
from numpyro_fiducial.structure.order import NUM_NOISE, Evaluate, order_test
from numpyro_fiducial.structure.record import Structure
from numpyro_fiducial.structure.stopping import censoring_obstacle

Verdicts = tuple[dict[str, np.ndarray], dict[str, str]]

_EXACT = "the fiducial CDF at the true value is uniform, so its limits cover as often as they state"
_NO_ORDER = "it fails the order test, so the coverage of its limits depends on the unknowns"
_TIED = "it is constant or undefined over part of the unknowns' range"
_TRUNCATED = "some noise has no solution, as the unknowns' range is cut short of a whole group"
_NO_GROUP = "no group acts on the model, so coverage is nominal only in large samples"
_CONSERVATIVE = "the data are discrete, so its limits cover at least as often as they state"
_NO_CONTRAST = (
    "it is not a monotone function of one count's parameter, or of the difference, ratio or odds "
    "ratio of two"
)


class Target(NamedTuple):
    """What is known of a variable before it is evaluated.

    Attributes
    ----------
    obstacle
        Why it cannot be exact, if that is already plain.
    is_coordinate
        Each element is a monotone function of one coordinate of z.
    """

    shape: tuple[int, ...]
    obstacle: str | None = None
    is_coordinate: bool = False


def guarantees(structure: Structure, skip: Collection[str] = ()) -> Verdicts:
    """The guarantee of each element of the unknowns and deterministic sites, and the reasons."""
    equation = structure.equation
    targets = {name: t for name, t in model_targets(equation).items() if name not in skip}
    return judge(structure, targets, functools.partial(model_variables, equation, structure.data))


def judge(structure: Structure, targets: Mapping[str, Target], evaluate: Evaluate) -> Verdicts:
    """The guarantees of any functions of the unknowns, and a reason for each."""
    verdicts = {name: np.full(t.shape, "approximate", "U12") for name, t in targets.items()}
    lacks_group = structure.route in ("chain", "nuts") and not structure.group
    shared = model_obstacle(structure) or (_NO_GROUP if lacks_group else None)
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
    if structure.route in ("chain", "nuts") and not structure.invariant:
        return _NO_GROUP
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
            # Later probes hold all but the shifts fixed, and so rightly leave some variables still.
            tied = (tied | flat) & (index == 0 or structure.equation.num_unknowns == 1)
            reason = _NO_ORDER if cycle.any() else _TIED if tied.any() else reason
            found[name] = passed & ~cycle & ~tied, reason
    return found


def model_targets(equation: Equation) -> dict[str, Target]:
    """The unknowns and the deterministic sites."""
    program = equation.program
    if model_targets not in program.kernels:
        targets = {
            name: Target(equation.shape(name), is_coordinate=equation.has_fixed_range(name))
            for name in equation.unknown_names
        }
        for name in program.names("variable"):
            obstacle = None
            if reads_observed(equation, "variable", name):
                obstacle = "it reads the observed values, so the data choose what is estimated"
            elif noise := sorted(program.reads("variable", name) & set(equation.noise_names)):
                obstacle = f"it reads the noise {noise[0]!r} behind the data"
            shape = program.aval("variable", name).shape
            targets[name] = Target(shape, obstacle)
        program.kernels[model_targets] = targets
    return program.kernels[model_targets]


def model_variables(
    equation: Equation, data: Data, params: Values, draws: np.ndarray, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Variables at many values of the unknowns. `draws` picks a draw of any noise they read."""
    values: dict[str, Any] = on_host({name: params[name] for name in names if name in params})
    computed = [name for name in names if name not in params]
    return values | (_read("variable", equation, data, params, draws, computed) if computed else {})


def _read(
    role: str,
    equation: Equation,
    data: Data,
    params: Values,
    draws: np.ndarray,
    names: Sequence[str],
) -> dict[str, Any]:
    program = equation.program
    reads = set().union(*(program.reads(role, name) for name in names))
    for name in reversed(program.names("law")):
        if name in reads:
            reads |= program.reads("law", name)
    noise = [name for name in program.names("law") if name in reads]
    pivots = draw_pivots(equation, data, KEY, NUM_NOISE, noise)
    return on_host(
        _evaluate(equation, data.leaves, params, pivots, draws, role=role, names=tuple(names))
    )


@kernel
def _evaluate(
    equation: Equation,
    leaves: Any,
    params: Values,
    pivots: Values,
    draws: Any,
    *,
    role: str,
    names: tuple[str, ...],
) -> Values:
    def one(params: Values, draw: Array) -> Values:
        own = {name: value[draw] for name, value in pivots.items()}
        noise = equation.noise_from_pivots(Data(leaves, None), params, own)
        return equation.program.read(role, leaves, params | noise, names)

    return jax.vmap(one)(params, draws)


def predictive_guarantees(structure: Structure, forward: Equation, leaves: Any) -> Verdicts:
    """The guarantee of each new observation's prediction limits, by site.

    `forward` is the equation at the new arguments, with its observed sites drawn.
    """
    program = forward.program
    targets = {site: Target(program.aval("generated", site).shape) for site in forward.site_names}
    if structure.route == "sets":
        verdicts = {site: np.full(t.shape, "unchecked") for site, t in targets.items()}
        return verdicts, dict.fromkeys(targets, "no test is made of predicted counts")
    data = Data(leaves, None)
    return judge(structure, targets, functools.partial(_read, "generated", forward, data))
