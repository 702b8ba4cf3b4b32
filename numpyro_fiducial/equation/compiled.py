"""Compile functions of an equation once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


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
