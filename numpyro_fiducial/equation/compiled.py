"""Compile functions of an equation once, and run loops on the host or inside a trace."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
State = TypeVar("State")

MAX_BATCH_ELEMENTS = 2**21
_HOST_TYPES = {np.ndarray, np.float64, np.int64, np.bool_, float, int}


def kernel(function: Function) -> Function:
    """Compile `function(equation, *arrays, **static)`.

    The executable is kept by the equation's program, and is freed with it.
    """

    @functools.wraps(function)
    def call(equation: Any, *arrays: Any, **static: Any) -> Any:
        kernels, key = equation.program.kernels, (function, equation, *static.items())
        if (compiled := kernels.get(key)) is None:
            compiled = kernels[key] = jax.jit(functools.partial(function, equation, **static))
        return compiled(*arrays)

    return call  # type: ignore[return-value]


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


def repeat(running: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    """`lax.while_loop` inside a trace, and a Python loop outside one.

    On the host only the kernels that a step reaches are compiled, those free of the model are
    shared between models, and Ctrl-C is heard between steps.
    """
    while not is_traced(state):
        if not running(state):
            return state
        state = step(state)
    return jax.lax.while_loop(running, step, state)


def branch(condition: Any, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    """`lax.cond` inside a trace, and a Python `if` outside one."""
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def on_host(values: State) -> State:
    """NumPy arrays outside a trace, so that arithmetic between kernels compiles nothing."""
    leaves, tree = jax.tree.flatten(values)
    return jax.tree.unflatten(
        tree, [x if isinstance(x, jax.core.Tracer) else np.asarray(x)[()] for x in leaves]
    )


def is_traced(*values: Any) -> bool:
    """Whether any array among the values is being traced."""
    return not _HOST_TYPES.issuperset(map(type, leaves := jax.tree.leaves(values))) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in leaves
    )
