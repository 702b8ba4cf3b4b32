"""Bookkeeping that runs in NumPy on the host, where nothing compiles, and in JAX in a trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fiducial.equation.compiled import is_traced, on_host


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any of the values is traced, and otherwise NumPy."""
    return jnp if is_traced(values) else np


def take(values: Any, index: Any) -> Any:
    """Index the leading axis of every array."""
    xp = namespace(values, index)
    return jax.tree.map(lambda array: xp.asarray(array)[index], values)


def running_maximum(values: Any) -> Any:
    """Along the leading axis."""
    return jax.lax.cummax(values) if is_traced(values) else np.maximum.accumulate(values)


def next_key(key: Any, number: Any) -> Any:
    """Raw key data for another stream; number 0 gives the key itself."""
    xp = namespace(key, number)
    return xp.asarray(key) ^ (
        xp.asarray(number, np.uint32) * np.array([0x9E3779B9, 0x85EBCA6B], np.uint32)
    )


def in_pieces(function: Callable[..., Any], size: int, *inputs: Any) -> Any:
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
    pieces = on_host([function(*take(stacked, piece)) for piece in range(len(index))])
    return jax.tree.map(lambda *parts: namespace(parts).concatenate(parts)[:count], *pieces)
