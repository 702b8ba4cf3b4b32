"""Find which noise each row of an equation reads, and the order in which to solve for it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_fiducial.limits import MAX_DENSE_NOISE, check_limit

# Columns that are equal modulo one of these primes are probed together.
NUM_COLOURS = (1, 2, 3, 5, 7, 13, 31, 67)
REMEDY = "Write the equation so that each observation reads only a few noise values."


@dataclass(frozen=True)
class Blocks:
    """The sparsity of a square ∂G/∂u. Equal patterns compare equal, and so share kernels.

    Attributes
    ----------
    affine
        G is affine in the noise.
    matching
        For each row, the index in the concatenated noise that it is solved for.
    stage
        For each row, which JVP gives its column; rows of one stage do not read each other's noise.
    groups
        Empty if the stages can be solved in turn. Otherwise, for each size of block, an array
        (blocks, size) of rows; a row's stage is then its place in its block.
    """

    digest: bytes
    affine: bool
    num_stages: int
    matching: np.ndarray = field(compare=False)
    stage: np.ndarray = field(compare=False)
    groups: tuple[np.ndarray, ...] = field(compare=False)

    @property
    def size(self) -> int:
        """The largest block that is held as a matrix. A triangular system needs none."""
        return self.num_stages if self.groups else 1


def find_entries(product: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """The rows and columns, stacked, of the nonzero entries of a square matrix J.

    `product` applies J to each of three vectors. If a row meets one column of a colour, then
    weighting the columns by their index reveals which; random weights confirm it.
    """
    index = np.arange(size)
    weights = np.stack([np.ones(size), index, np.random.default_rng(0).uniform(1, 2, size)])

    def decode(num_colours: int) -> np.ndarray | None:
        entries = []
        for colour in range(num_colours):
            results = product(weights * (index % num_colours == colour))
            seen = np.isfinite(results).all(axis=0) & (np.abs(results) > 1e-250).any(axis=0)
            rows = np.flatnonzero(seen)
            columns = np.full(len(rows), colour)
            if num_colours < size:
                plain, by_index, by_chance = results[:, rows]
                columns = np.nan_to_num(by_index / plain).clip(0, size - 1).round().astype(int)
                if not np.allclose(by_chance / plain, weights[2, columns], rtol=1e-9, atol=0):
                    return None
            entries.append(np.stack([rows, columns]))
        return np.concatenate(entries, axis=1)

    for num_colours in NUM_COLOURS:
        if num_colours < size and (entries := decode(num_colours)) is not None:
            return entries
    check_limit("noise values that are solved for together", size, MAX_DENSE_NOISE, REMEDY)
    return decode(size)  # type: ignore[return-value]


def match_rows(entries: np.ndarray, size: int) -> np.ndarray:
    """A column of its own for each row, the diagonal if possible; -1 where none is left."""
    from scipy.sparse import csgraph

    pattern = _pattern(entries, size)
    if pattern.diagonal().all():
        return np.arange(size)
    return csgraph.maximum_bipartite_matching(pattern, perm_type="column")


def arrange(entries: np.ndarray, matching: np.ndarray, affine: bool) -> Blocks:
    """Order a fully matched pattern into stages if it is triangular, or else into blocks."""
    from scipy.sparse import csgraph

    size = len(matching)
    links = np.stack([entries[0], np.argsort(matching)[entries[1]]])
    reads = _pattern(links[:, links[0] != links[1]], size)
    stage, groups = np.zeros(size, int), []
    if csgraph.connected_components(reads, connection="strong")[0] == size:
        waiting = np.ones(size, bool)
        for count in range(1, MAX_DENSE_NOISE + 2):
            if not (waiting := reads @ waiting).any():
                break
            stage[waiting] = count
    else:
        block = csgraph.connected_components(reads, directed=False)[1]
        order, sizes = np.argsort(block, kind="stable"), np.bincount(block)
        for width in np.unique(sizes):
            groups.append(order[sizes[block[order]] == width].reshape(-1, width))
            stage[groups[-1]] = np.arange(width)
    num_stages = int(stage.max()) + 1
    check_limit("noise values that are solved for together", num_stages, MAX_DENSE_NOISE, REMEDY)
    digest = hashlib.blake2b(np.concatenate([matching, stage, *map(np.ravel, groups)]).tobytes())
    return Blocks(digest.digest(), affine, num_stages, matching, stage, tuple(groups))


def _pattern(entries: np.ndarray, size: int) -> Any:
    from scipy import sparse

    rows, columns = entries.astype(np.int32)
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
