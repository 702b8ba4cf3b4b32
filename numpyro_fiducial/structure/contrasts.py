"""Find the functions of counts' parameters whose outer limits are conservative."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.order import Evaluate, unknowns_at
from numpyro_fiducial.structure.record import Structure

NUM_POINTS = 1024


@np.errstate(all="ignore")
def conservative(
    structure: Structure, evaluate: Evaluate, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Which elements are monotone in one parameter, or in a difference or ratio of two."""
    equation, generator = structure.equation, np.random.default_rng(0)
    size = equation.num_columns
    centre = np.clip(np.nan_to_num(structure.geometry.centre), -60, 60)
    around = np.where(np.arange(NUM_POINTS)[:, None] % 4 == 0, 0.0, centre)
    spread = 10 ** generator.uniform(-0.7, 0.9, (NUM_POINTS, 1))
    z = around + spread * generator.normal(size=(NUM_POINTS, size))
    # Each coordinate is redrawn alone at a few points, to see which elements it moves.
    count = 16 if size <= 64 else 4
    single = np.where(np.eye(size, dtype=bool)[:, None], z[count : 2 * count], z[:count])
    points = np.concatenate([z, single.reshape(-1, size)])
    params, valid = unknowns_at(structure, points)
    values = evaluate(params, np.zeros(len(points), int), names)
    valid = valid[:NUM_POINTS]

    pairs = _Pairs(structure, z[valid])
    flags = {}
    for name in names:
        value = values[name].real.reshape(len(points), -1) * 1.0
        change = np.abs(value[NUM_POINTS:].reshape(size, count, -1) - value[:count])
        moves = (change > 1e-12 * np.abs(value[:count])).any(axis=1)
        found = [
            any(_is_monotone(element, scalar) for scalar in pairs.candidates(np.flatnonzero(read)))
            for element, read in zip(value[:NUM_POINTS][valid].T, moves.T, strict=True)
        ]
        flags[name] = np.reshape(found, values[name].shape[1:])
    return flags


class _Pairs:
    """The scalars known to have conservative limits, at the points z."""

    def __init__(self, structure: Structure, z: np.ndarray) -> None:
        self.structure, self.z = structure, z

    def candidates(self, read: np.ndarray) -> Iterator[np.ndarray]:
        """Those that depend on just the coordinates `read`."""
        if len(read) < 2:  # a step function may have seemed to read none
            yield from self.z.T[read] if len(read) else self.z.T
        elif len(read) == 2:
            (first, is_share), (second, also_share) = map(self._parameter, read)
            if is_share == also_share:
                yield first - second
                yield first / second
            if is_share and also_share:
                yield first * (1 - second) / (second * (1 - first))

    def _parameter(self, column: int) -> tuple[np.ndarray, bool]:
        """The probability or rate that a coordinate sets, and whether it is a probability."""
        points = np.zeros((NUM_POINTS + 1, self.z.shape[1]))
        points[1 : len(self.z) + 1, column] = self.z[:, column]
        means, is_share = on_host(_means(self.structure.equation, self.structure.data, points))
        row = np.argmax(np.nan_to_num(np.ptp(means, axis=0)) > 0)
        # Dividing by the mean at z = 0 takes out a Poisson count's exposure.
        own = means[1 : len(self.z) + 1, row]
        return (own if is_share[row] else own / means[0, row]), bool(is_share[row])


@kernel
def _means(equation: Equation, data: Data, points: Any) -> tuple[Any, Any]:
    """Each count's probability or Poisson mean at each point, and which are probabilities."""

    def one(z: Array) -> tuple[Array, Array]:
        params, means, is_share = equation.unknowns(data, z), [], []
        for name in equation.noise_names:
            law = equation.law(data, params, name)
            mean = law.probs if hasattr(law, "probs") else law.mean
            means.append(jnp.broadcast_to(mean, equation.shape(name)).ravel())
            is_share.append(jnp.full(means[-1].shape, hasattr(law, "probs")))
        return jnp.concatenate(means), jnp.concatenate(is_share)

    return jax.vmap(one, out_axes=(0, None))(points)


def _is_monotone(values: np.ndarray, scalar: np.ndarray) -> bool:
    known = np.isfinite(scalar) & np.isfinite(values)
    if known.mean() < 0.5:
        return False
    order = np.argsort(scalar[known])
    values, scalar = values[known][order], scalar[known][order]
    steps = np.diff(values)
    # Odds lose digits near a probability of 1.
    clear = (np.abs(steps) > 1e-6 * np.abs(values[1:] - np.median(values))) & (
        np.abs(steps) > 1e-13 * np.abs(values[1:])
    )
    clear &= np.diff(scalar) > 1e-6 * np.abs(scalar[1:])
    return not ((steps[clear] > 0).any() and (steps[clear] < 0).any())
