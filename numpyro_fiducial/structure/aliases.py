"""Find the directions in which the unknowns can move without changing the equation."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values, located
from numpyro_fiducial.equation.dataset import describe_column
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.structure.fit import PROBE_KEY, RANK_TOLERANCE

NUM_PROBES = 3


class Aliases(NamedTuple):
    """Coordinates that determine the equation, and a basis of the directions that do not."""

    free: tuple[int, ...]
    basis: np.ndarray


@kernel
def designs_at(equation: Equation, data: Data, points: Any, pivots: Values) -> Array:
    """D at each point, with its own draw of the pivots."""

    def design(z: Array, pivots: Values) -> Array:
        noise = equation.noise_from_pivots(data, equation.unknowns(data, z), pivots)
        return equation.design(data, z, noise)

    return jax.vmap(design)(points, pivots)


def find_aliases(
    equation: Equation, data: Data, centre: np.ndarray, unit: np.ndarray
) -> Aliases | None:
    """None if the data determine every unknown; an error unless the aliasing is linear."""
    generator = np.random.default_rng(PROBE_KEY)
    points = centre + 0.3 * unit * generator.normal(size=(NUM_PROBES, len(centre)))
    pivots = draw_pivots(equation, data, PROBE_KEY, NUM_PROBES, equation.noise_names)
    designs = np.asarray(designs_at(equation, data, points, pivots))
    designs = designs[np.isfinite(designs).all(axis=(1, 2))]
    singles = [null_space(design) for design in designs]
    if not singles or any(len(free) == len(centre) for free, _ in singles):
        return None
    free, null = null_space(designs.reshape(-1, len(centre)))
    most, loose = max(singles, key=lambda single: len(single[0]))
    if len(most) < len(free) or not free:
        _refuse(equation, data, loose)
    _confirm_far_away(equation, data, pivots, centre, len(free))
    # With the largest rows first and pivoting, components in tiny units keep their digits.
    involved = np.argsort(-np.abs(null).max(axis=1))[: null.any(axis=1).sum()]
    basis = np.zeros_like(null)
    basis[involved] = scipy.linalg.qr(null[involved], mode="economic", pivoting=True)[0]
    return Aliases(free, basis)


def _confirm_far_away(
    equation: Equation, data: Data, pivots: Values, centre: np.ndarray, rank: int
) -> None:
    """A plateau looks like aliasing from nearby, but elsewhere its unknowns have an effect."""
    generator = np.random.default_rng(PROBE_KEY)
    for size in 10.0 ** np.arange(-12, 7, 3):
        points = size * generator.normal(size=(NUM_PROBES, len(centre)))
        points = np.where(equation.constrained, np.arcsinh(points), points)
        designs = np.asarray(designs_at(equation, data, points, pivots))
        finite = designs[np.isfinite(designs).all(axis=(1, 2))]
        if len(finite) and len(null_space(finite.reshape(-1, len(centre)))[0]) > rank:
            raise FiducialError(
                f"The best fit of site(s) {equation.site_names} that was found lies on a plateau, "
                f"where some of {equation.unknown_names} have no effect. Give nearer first "
                "guesses, constrain the unknowns, or add observations that determine them."
            )


def null_space(design: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
    """Independent columns, and a basis of the null space. No row's or column's units matter."""

    def sizes(matrix: np.ndarray, axis: int) -> np.ndarray:
        largest = np.abs(matrix).max(axis=axis, keepdims=True)
        return np.where(largest > 0, largest, 1.0)

    scale = sizes(design, 0)
    even = design / scale
    factor, order = scipy.linalg.qr(even / sizes(even, 1), mode="r", pivoting=True)
    diagonal = np.abs(np.diag(factor))
    rank = int((diagonal > RANK_TOLERANCE * diagonal[0]).sum())
    null = np.zeros((len(order), len(order) - rank), design.dtype)
    null[order[rank:]] = np.eye(len(order) - rank)
    null[order[:rank]] = -np.linalg.solve(factor[:rank, :rank], factor[:rank, rank:])
    null[np.abs(null) < 1e-11] = 0.0
    return tuple(sorted(order[:rank].tolist())), null / scale.T


def _refuse(equation: Equation, data: Data, null: np.ndarray) -> None:
    columns = [describe_column(equation, int(j)) for j in np.flatnonzero(null.any(axis=1))]
    names = ", ".join(columns[:8]) + (", ..." if len(columns) > 8 else "")
    count = int(located(data).sum())
    cause = "The equation depends on them only in combination. Remove or fix one of them"
    if count < equation.num_unknowns:
        observations = "observation" if count == 1 else "observations"
        state = "" if data.status is None else "uncensored "
        cause = (
            f"There are too few observations: {count} {state}{observations} for "
            f"{equation.num_unknowns} unknowns. Add observations, or fix some unknowns"
        )
    raise FiducialError(
        f"No fiducial exists, as site(s) {equation.site_names} do not determine {names}. {cause}. "
        "If they are random effects, draw them as noise (`keep=` in `from_bayesian`)."
    )
