"""Solve an equation for its noise in closed form, by undoing one operation at a time."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from numpyro_fiducial.equation.graph import Atom, Graph

# Each rule maps an operation's result, and its other operand, to the operand that holds the
# noise and the log of the inverse's absolute slope. NaN means that no operand gives the result.
Rule = Callable[[Array, Any], tuple[Array, Any]]


class Step(NamedTuple):
    rule: Rule
    other: Atom | None
    shape: tuple[int, ...]


def _root(y: Array, power: Any) -> tuple[Array, Any]:
    log_y = jnp.log(y)
    return jnp.exp(log_y / power), (1 / power - 1) * log_y - jnp.log(jnp.abs(power))


def _logarithm(y: Array, base: Any) -> tuple[Array, Any]:
    return jnp.log(y) / jnp.log(base), -jnp.log(y) - jnp.log(jnp.abs(jnp.log(base)))


def _unchanged(y: Array, _: Any) -> tuple[Array, Any]:
    return y, 0.0


# By operation, then by the position of the operand that holds the noise.
RULES: dict[str, tuple[Rule, ...]] = {
    "add": (lambda y, c: (y - c, 0.0),) * 2,
    "sub": (lambda y, c: (y + c, 0.0), lambda y, c: (c - y, 0.0)),
    "mul": (lambda y, c: (y / c, -jnp.log(jnp.abs(c))),) * 2,
    "div": (
        lambda y, c: (y * c, jnp.log(jnp.abs(c))),
        lambda y, c: (c / y, jnp.log(jnp.abs(c / y**2))),
    ),
    "pow": (_root, _logarithm),
    "neg": (lambda y, _: (-y, 0.0),),
    "exp": (lambda y, _: (jnp.log(y), -jnp.log(y)),),
    "expm1": (lambda y, _: (jnp.log1p(y), -jnp.log1p(y)),),
    "log": (lambda y, _: (jnp.exp(y), y),),
    "log1p": (lambda y, _: (jnp.expm1(y), y),),
    "sqrt": (lambda y, _: _root(y, 0.5),),
    "sinh": (lambda y, _: (jnp.arcsinh(y), -jnp.log1p(y**2) / 2),),
    "tanh": (lambda y, _: (jnp.arctanh(y), -jnp.log1p(-(y**2))),),
    "logistic": (lambda y, _: (jnp.log(y) - jnp.log1p(-y), -jnp.log(y) - jnp.log1p(-y)),),
    **dict.fromkeys(
        ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"), (_unchanged,)
    ),
}


def find_steps(graph: Graph, output: Atom, noise: Var) -> list[Step] | None:
    """The operations from `output` back to `noise`, or None unless each can be undone."""
    steps = []
    while output is not noise:
        eqn = graph.producer.get(output) if isinstance(output, Var) else None
        if eqn is None or eqn.primitive.name not in RULES:
            return None
        holders = [i for i, atom in enumerate(eqn.invars) if noise in graph.sources([atom])]
        if len(holders) != 1 or not _is_one_to_one(eqn, holders[0]):
            return None
        output = eqn.invars[holders[0]]
        other = eqn.invars[1 - holders[0]] if len(eqn.invars) == 2 else None
        shape = output.aval.shape  # type: ignore[attr-defined]
        steps.append(Step(RULES[eqn.primitive.name][holders[0]], other, shape))
    return steps


def _is_one_to_one(eqn: JaxprEqn, position: int) -> bool:
    before: Any = eqn.invars[position].aval
    after: Any = eqn.outvars[0].aval
    real = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (before, after))
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if eqn.primitive.name == "pow" and position == 0:
        # A fixed whole power also takes negative bases.
        exponent = getattr(eqn.invars[1], "val", 0.5)
        real &= float(exponent) % 1 != 0
    return real and before.size == after.size and not transposes


def undo(
    graph: Graph, steps: list[Step], observed: Array, known: Mapping[Var, Any]
) -> tuple[Array, Array]:
    """The noise that gives `observed`, and log |∂u/∂y| for each element, flattened."""
    operands = iter(graph.evaluate([s.other for s in steps if s.other is not None], known))
    value, log_slope = observed, jnp.zeros(observed.size)
    for step in steps:
        value, term = step.rule(value, None if step.other is None else next(operands))
        log_slope += jnp.broadcast_to(term, value.shape).ravel()
        value = value.reshape(step.shape)
    return value, log_slope
