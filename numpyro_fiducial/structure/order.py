"""The order test: whether the one-sided fiducial limits of a quantity γ are exact.

Data G(θ, Uᵢ) solved with the noise Uⱼ give a draw θᵢⱼ. If "γ(θᵢⱼ) < γ(θ)" orders the Uᵢ, the
fiducial CDF at the truth is the rank of the true noise, and so is uniform. One cycle disproves it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS
from numpyro_fiducial.structure.record import Structure

NUM_NOISE = 32
MAX_FULLY_TESTED = 64
EPS = float(np.finfo(float).eps)

# (unknowns along a leading axis, which draw of any other noise goes with each, names) -> values
Evaluate = Callable[[Values, np.ndarray, Sequence[str]], Mapping[str, np.ndarray]]


class Probes(NamedTuple):
    """The draws θᵢⱼ for several true values θ, of which the first is the fit.

    Attributes
    ----------
    points
        In coordinates, with shape (θ, i, j, p). NaN where there is none.
    nudges
        For each θ, a step in the coordinates as small as the error of its points.
    """

    points: np.ndarray
    nudges: np.ndarray


class Findings(NamedTuple):
    """Flags for each element of a variable.

    Attributes
    ----------
    cycle
        The relation is no order.
    tied
        Near the fit the element stands still or is undefined.
    flat
        Somewhere it is constant, and not just through rounding, as a probability near 1 is.
    """

    cycle: np.ndarray
    tied: np.ndarray
    flat: np.ndarray


def order_test(
    structure: Structure, probes: Probes, evaluate: Evaluate, sizes: Mapping[str, int]
) -> dict[str, Findings]:
    """Test the variables in `sizes`, which holds their numbers of elements."""
    short = [name for name, size in sizes.items() if size <= MAX_FULLY_TESTED]
    findings = _test(structure, probes, evaluate, short, MAX_FULLY_TESTED) if short else {}
    if long := [name for name in sizes if name not in short]:
        total = sum(sizes[name] for name in long)
        count = 12 if total <= 2000 else 8
        thinned = probes._replace(points=probes.points[:, :count, :count])
        for name, found in _test(structure, thinned, evaluate, long, total).items():
            # Among many elements some would pass the smaller test by luck.
            findings[name] = found._replace(cycle=np.full_like(found.cycle, found.cycle.any()))
    return findings


def _test(
    structure: Structure, probes: Probes, evaluate: Evaluate, names: list[str], size: int
) -> dict[str, Findings]:
    anchors, count, _, width = probes.points.shape
    # A last column repeats the truth, nudged, to show how far rounding alone moves a variable.
    truth = probes.points[:, np.arange(count), np.arange(count)]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (count, width))
    nudged = truth + signs * probes.nudges[:, None]
    points = np.concatenate([probes.points, nudged[:, :, None]], axis=2)
    draws = np.column_stack([np.tile(np.arange(count), (count, 1)), np.arange(count)])

    step = anchors if anchors * draws.size * size <= MAX_BATCH_ELEMENTS else 1
    parts: dict[str, list[Findings]] = {name: [] for name in names}
    for piece in np.split(points, anchors // step):
        params, valid = unknowns_at(structure, full_coordinates(structure, piece))
        values = evaluate(params, np.tile(draws.ravel(), step), names)
        for name in names:
            parts[name].append(_judge(values[name], valid.reshape(piece.shape[:3])))
    return {
        name: Findings(
            np.any([part.cycle for part in found], axis=0),
            found[0].tied,
            np.any([part.flat for part in found], axis=0),
        )
        for name, found in parts.items()
    }


@np.errstate(all="ignore")
def _judge(values: np.ndarray, valid: np.ndarray) -> Findings:
    if values.dtype.kind == "c":
        both = zip(_judge(values.real, valid), _judge(values.imag, valid), strict=True)
        return Findings(*(real | imaginary for real, imaginary in both))
    shape, count = values.shape[1:], valid.shape[1]
    by_element = np.ascontiguousarray(values.reshape(len(values), -1).T, float)
    by_element = by_element.reshape(-1, *valid.shape)
    truth = np.einsum("...ii->...i", by_element[..., :count])
    rounding = np.abs(by_element[..., count] - truth) + 4 * EPS * np.abs(truth)
    tolerance = 100 * rounding.max(axis=-1)[..., None, None]
    drawn = by_element[..., :count]
    change = drawn - truth[..., None]

    pairs = valid[..., :count] & valid[..., count:] & ~np.eye(count, dtype=bool)
    moved = np.abs(change) > tolerance
    still = (pairs & ~moved).sum(axis=(2, 3)) / np.maximum(pairs.sum(axis=(1, 2)), 1)
    tied = (still[:, 0] > 0.1) | (pairs[0].mean() < 0.1)
    equal = pairs & (change == 0)
    flat = np.zeros(len(drawn), bool)
    for element, anchor in np.argwhere(equal.sum(axis=(2, 3)) > count**2 / 8):
        level = drawn[element, anchor][equal[element, anchor]][0]
        flat[element] = flat[element] or not _is_approached(level, drawn[element], pairs)

    # Overflow and underflow may hide which of two values is the greater.
    decided = pairs & moved & np.isfinite(change) & (drawn != 0) & (truth != 0)[..., None]
    below = decided & (change < 0)
    before = below | (decided & ~below).swapaxes(2, 3)
    arrows = before.astype(np.float32)
    cycle = (before.swapaxes(2, 3) & (before | (arrows @ arrows > 0))).any(axis=(1, 2, 3))
    return Findings(cycle.reshape(shape), tied.reshape(shape), flat.reshape(shape))


def _is_approached(level: float, values: np.ndarray, pairs: np.ndarray) -> bool:
    """Whether values creep up to a level until they round to it, rather than meet it at a kink."""
    gaps = np.abs(values - level)
    for own, counted in zip(gaps, pairs & (gaps > 0), strict=True):
        if (own := own[counted]).size and own.min() < max(
            1e-9 * abs(level), 1e-11 * np.median(own)
        ):
            return True
    return False


def full_coordinates(structure: Structure, z: np.ndarray) -> np.ndarray:
    """Points as rows, with zeros for the coordinates that `equation.free` leaves out."""
    equation, z = structure.equation, z.reshape(-1, z.shape[-1])
    if equation.free is None:
        return z
    full = np.zeros((len(z), equation.num_columns))
    full[:, equation.free] = z
    return full


def unknowns_at(structure: Structure, z: np.ndarray) -> tuple[Values, np.ndarray]:
    """The unknowns at each row of full coordinates, and whether floats represent them well."""
    params, valid = _unknowns(replace(structure.equation, free=None), structure.data, z)
    return params, on_host(valid)


@kernel
def _unknowns(equation: Equation, data: Data, points: Any) -> tuple[Values, Any]:
    def one(z: Array) -> tuple[Values, Array]:
        params = equation.unknowns(data, z)
        error = jnp.abs(equation.coordinates(data, params) - z)
        valid = (error <= 1e-9 * (1 + jnp.abs(z))) & (jnp.abs(z) < 1e100)
        return params, (valid & ~(equation.constrained & (jnp.abs(z) > 200))).all()

    return jax.vmap(one)(points)
