"""Evaluate a function at many inputs, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fiducial.numerics.arrays import namespace, on_host, take

MAX_BATCH_ELEMENTS = 2**21

# Is told, on the host, what share of the work is done.
Report = Callable[[float], Any]


def ignore(share: float) -> None:
    """The `Report` of work that nobody watches."""


def batched(function: Callable[[Any], Any], inputs: Any, elements: int) -> Any:
    """`vmap`, in pieces that bound memory when one evaluation holds `elements` numbers."""
    count = len(jax.tree.leaves(inputs)[0])
    pieces = -(-count * elements // MAX_BATCH_ELEMENTS)
    if pieces <= 1:
        return jax.vmap(function)(inputs)
    # Equal pieces compile once; the last is padded with repeats.
    size = -(-count // min(pieces, count))
    index = jax.numpy.arange(-(-count // size) * size).reshape(-1, size) % count
    results = jax.lax.map(jax.vmap(function), jax.tree.map(lambda x: x[index], inputs))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def in_pieces(
    function: Callable[..., Any], size: int, *inputs: Any, report: Report = ignore
) -> Any:
    """Apply a kernel to pieces of one size, so that it compiles once for any number of draws."""
    count = len(jax.tree.leaves(inputs)[0])
    if count == size:
        return on_host(function(*inputs))
    index = np.arange(-(-count // size) * size).reshape(-1, size) % count
    if namespace(inputs) is jnp:
        stacked = jax.lax.map(lambda piece: function(*piece), take(inputs, index))
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], stacked)
    # All pieces are set going before any is awaited.
    stacked = take(inputs, index)
    pieces = []
    for piece in range(len(index)):
        pieces.append(function(*take(stacked, piece)))
        report(piece / len(index))
    pieces = on_host(pieces)
    return jax.tree.map(lambda *parts: namespace(parts).concatenate(parts)[:count], *pieces)
