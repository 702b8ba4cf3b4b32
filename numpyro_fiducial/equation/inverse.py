"""Solve the equation for its noise: u(θ, y)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_fiducial.equation import implicit
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.symbolic import Step, find_steps, undo


class Plan(NamedTuple):
    """For each observed site, the noise site solved from it; and the noise that is left over."""

    solved: dict[str, tuple[str, list[Step]]]
    carried: list[str]


class Inverse(NamedTuple):
    """The noise behind the data (NaN if there is none), and log |det ∂u/∂y| shared over rows."""

    noise: Values
    log_slope: Array


def closed_form(equation: Equation) -> Plan | None:
    """A plan that solves each site in turn for one noise site, if the equation allows it."""
    kernels = equation.program.kernels
    if closed_form not in kernels:
        kernels[closed_form] = _plan(equation)
    return kernels[closed_form]


def _plan(equation: Equation) -> Plan | None:
    program, plan = equation.program, Plan({}, [])
    pending = list(equation.noise_names)
    for site in equation.site_names:
        reads, output = program.reads("generated", site), program.atoms("generated", site)[0]
        candidates = [name for name in pending if name in reads]
        for name in reversed(candidates):
            if (steps := find_steps(program.graph, output, program.inputs[name])) is not None:
                plan.solved[site] = name, steps
                break
        else:
            return None
        pending = [name for name in pending if name not in candidates]
    used = {name for name, _ in plan.solved.values()}
    plan.carried.extend(name for name in equation.noise_names if name not in used)
    return plan


def carried_noise(equation: Equation) -> list[str]:
    """The noise sites that the data do not determine, such as random effects."""
    plan = closed_form(equation)
    return [] if plan is None else plan.carried


def invert(equation: Equation, data: Data, params: Values, carried: Values) -> Inverse:
    """The standard noise that gives `data.y` at these unknowns and this carried noise."""
    plan = closed_form(equation)
    if plan is None:
        return Inverse(*implicit.invert(equation, data, params))
    program, observed = equation.program, equation.unflatten(data.y)
    noise, log_slopes = dict(carried), []
    for site, (name, steps) in plan.solved.items():
        known = program.environment(data.leaves, params | noise)
        noise[name], log_slope = undo(program.graph, steps, observed[site], known)
        log_slopes.append(log_slope)
    return Inverse(noise, jnp.concatenate(log_slopes))


def solved_noise(equation: Equation) -> list[str]:
    """The noise sites that the data determine, in the order that `by_row` joins them."""
    plan = closed_form(equation)
    return equation.noise_names if plan is None else [name for name, _ in plan.solved.values()]


def by_row(equation: Equation, per_noise: dict[str, Any], xp: Any = jnp) -> Array:
    """Line up a value for each solved noise element with the row of y that it belongs to."""
    parts = [
        xp.broadcast_to(per_noise[name], equation.shape(name)).ravel()
        for name in solved_noise(equation)
    ]
    flat = xp.concatenate(parts)
    return flat if closed_form(equation) is not None else flat[implicit.matching(equation)]


def is_invertible(equation: Equation) -> bool:
    """Whether a way to solve for the noise is known, in closed form or numerically."""
    return closed_form(equation) is not None or equation.blocks is not None
