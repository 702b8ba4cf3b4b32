"""The fiducial density in the two coordinate systems in which a chain can run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.density import (
    IMPOSSIBLE,
    Jacobian,
    guarded,
    log_jacobian,
    log_likelihood,
)
from numpyro_fiducial.equation.implicit import num_elements
from numpyro_fiducial.equation.solve import newton
from numpyro_fiducial.numerics import linalg
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.batching import batched
from numpyro_fiducial.samplers.mixture import Component, bent
from numpyro_fiducial.structure.fit import Fit, Objective, standardized
from numpyro_fiducial.structure.record import Structure


class Chart(NamedTuple):
    """Batched maps from states to their log densities, and to their coordinates z."""

    log_density: Callable[[Any], Any]
    to_z: Callable[[Any], Any]


def direct(structure: Structure, data: Data) -> Chart:
    """States are the coordinates z themselves."""
    equation, jacobian = structure.equation, structure.jacobian.rescaled(structure.equation, data)
    return Chart(functools.partial(_log_density, equation, data, jacobian), lambda z: z)


def suits_base_noise(structure: Structure) -> bool:
    """A small sample's funnel is severe, and only an explicit group's is removed in z."""
    size = structure.equation.num_unknowns
    # A scale that may change sign has solutions on a second sheet, which Newton steps miss.
    one_sheet = structure.jacobian.slope is not None
    small = structure.equation.num_rows < 8 * size
    return structure.group and not structure.explicit_group and size > 2 and small and one_sheet


def base_noise(structure: Structure, data: Data, fit: Fit) -> tuple[Chart, Component]:
    """States are the standardised noise at the base observations, which has no funnel.

    Returns a first proposal as well.
    """
    equation, arguments = structure.equation, (data, structure.objective, structure.base)
    in_z = direct(structure, data).log_density

    def log_density(states: Any) -> Any:
        z, log_volume = on_host(_solve_base(equation, *arguments, fit.z, states))
        return on_host(in_z(z)) + log_volume

    def to_z(states: Any) -> Any:
        return _solve_base(equation, *arguments, fit.z, states)[0]

    return Chart(log_density, to_z), on_host(_base_component(equation, *arguments, fit))


@kernel
def _log_density(equation: Equation, data: Data, jacobian: Jacobian, points: Array) -> Array:
    def evaluate(z: Array) -> Array:
        terms, noise = log_likelihood(equation, data, equation.unknowns(data, z), {})
        density = terms.sum() + log_jacobian(equation, data, jacobian, z, noise)
        return guarded(equation, data, density, terms, noise)

    width = 1 if jacobian.slope is not None else equation.num_unknowns
    return batched(evaluate, points, max(width * data.y.size, num_elements(equation)))


@kernel
def _solve_base(
    equation: Equation, data: Data, objective: Objective, base: Any, start: Array, states: Array
) -> tuple[Array, Array]:
    """Each state's solution, and log |det ∂z/∂state|, which is impossibly low if there is none."""

    def noise(z: Array) -> Array:
        return standardized(equation, data, objective, z)[0][base]

    def solve(state: Array) -> tuple[Array, Array]:
        z, solved = newton(lambda z: (noise(z) - state, 1e4 * (1 + jnp.abs(state))), start)
        log_volume = -linalg.slogdet(jax.jacfwd(noise)(z))[1]
        solved &= jnp.isfinite(log_volume)
        return jnp.where(solved, z, start), jnp.where(solved, log_volume, 2 * IMPOSSIBLE)

    return batched(solve, states, len(start) * num_elements(equation))


@kernel
def _base_component(
    equation: Equation, data: Data, objective: Objective, base: Any, fit: Fit
) -> Component:
    def noise(z: Array) -> tuple[Array, Array]:
        return (standardized(equation, data, objective, z)[0][base],) * 2

    slopes, centre = jax.jacfwd(noise, has_aux=True)(fit.z)
    spread = slopes @ fit.spread
    log_det = jnp.linalg.slogdet(spread)[1]
    return bent(centre, spread, jnp.linalg.inv(spread), log_det, np.zeros(spread.shape))
