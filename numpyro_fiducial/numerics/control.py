"""Control flow that is Python on the host and `lax` in a trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from numpyro_fiducial.numerics.arrays import is_traced

State = TypeVar("State")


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
