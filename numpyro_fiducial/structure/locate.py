"""Find where the solutions of a square equation lie, from a guess in any units."""

import numpy as np

from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.search import Search, piece_size, roots_from
from numpyro_fiducial.numerics.arrays import on_host


@np.errstate(all="ignore")
def locate(equation: Equation, data: Data, guess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A typical solution in z, and each coordinate's spread. Without any, the guess and ones."""
    count = max(piece_size(equation), 32)
    pivots = on_host(
        draw_pivots(equation, data, np.zeros(2, np.uint32), count, equation.noise_names)
    )
    search = Search(equation, data, guess, np.ones_like(guess))
    z = roots_from(search, pivots, np.tile(guess, (count, 1)))
    if np.isfinite(z[:, 0]).mean() < 0.05:
        scattered = roots_from(search, pivots, _scatter(guess, data.y, count))
        z = np.where(np.isnan(z), scattered, z)
    if np.isnan(z).all():
        return search.centre, search.unit
    search = _centred(search, z)
    # A search from afar, in the wrong units, is coarse and reaches only some of the draws.
    z = roots_from(search, pivots, np.tile(search.centre, (count, 1)))
    return (search if np.isnan(z).all() else _centred(search, z))[2:]


def _scatter(guess: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """Starts of many sizes: about the guess, and at values and log sizes that the data suggest."""
    generator, shape = np.random.default_rng(0), (count, len(guess))
    sizes = np.abs(np.concatenate([y, np.diff(y), [1.0]]))
    sizes = sizes[sizes > 0]
    hints = generator.choice(np.concatenate([y, 1 / sizes, np.log(sizes), -np.log(sizes)]), shape)
    jumps = generator.normal(size=shape) * 10 ** generator.uniform(-1, 1.5, (count, 1))
    hinted = generator.random(shape) < generator.random((count, 1))
    return np.where(hinted, hints * (1 + 0.01 * generator.normal(size=shape)), guess + jumps)


def _centred(search: Search, z: np.ndarray) -> Search:
    z = z[np.isfinite(z[:, 0])]
    distance = np.abs(z - np.median(z, axis=0))
    unit = 1.4826 * np.median(distance, axis=0)
    unit = np.where(unit > 0, unit, search.unit)
    # The median itself may lie outside the equation's domain, or between two branches.
    return search._replace(centre=z[np.argmin((distance / unit).sum(axis=1))], unit=unit)
