"""Bookkeeping that runs in NumPy on the host, where nothing compiles, and in JAX in a trace."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")

_HOST_TYPES = {np.ndarray, np.float64, np.int64, np.bool_, float, int}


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


def is_traced(*values: Any) -> bool:
    """Whether any array among the values is being traced."""
    return not _HOST_TYPES.issuperset(map(type, leaves := jax.tree.leaves(values))) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in leaves
    )


def on_host(values: Tree) -> Tree:
    """NumPy arrays outside a trace, so that arithmetic between kernels compiles nothing."""
    leaves, tree = jax.tree.flatten(values)
    return jax.tree.unflatten(
        tree, [x if isinstance(x, jax.core.Tracer) else np.asarray(x)[()] for x in leaves]
    )


def library_of(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, traced or not, and otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def transform_rows(matrix: Any, rows: Any) -> Any:
    """`rows @ matrix.T`, laid out by column: NumPy is slow on arrays of many short rows."""
    return (matrix @ rows.T).T


def put(array: Any, index: Any, values: Any) -> Any:
    """`array` with `values` at the rows `index`, unless beyond its end. In place on the host."""
    if is_traced(array, index, values):
        return jnp.asarray(array).at[index].set(values, mode="drop")
    inside = index < len(array)
    array[index[inside]] = values[inside]
    return array
