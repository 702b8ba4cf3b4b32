"""Lengthen a data set with masked rows, so that data sets of many sizes share a compilation.

That is sound only if no row's equation depends on the other rows or on their number. Comparing
the two traces shows this without compiling either.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from numpyro.primitives import Messenger

from numpyro_fiducial.equation.core import Equation
from numpyro_fiducial.equation.graph import Composite, Template, put_together
from numpyro_fiducial.equation.program import Program, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.many.batch import SITE_ARGUMENT

SMALLEST, GROWTH = 32, 4
# Operations that keep rows apart, provided that their result keeps the axis of the rows.
_ARRANGING = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "iota", "reshape", "slice"),
    *("squeeze", "stack", "transpose", "dot_general", "reduce_sum", "reduce_prod", "reduce_max"),
    *("reduce_min", "reduce_and", "reduce_or"),
}
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call"}
_ELEMENTWISE_SETTINGS = {"accuracy", "new_dtype", "out_dtype", "sharding", "weak_type", "y"}
_SIZES = {"shape", "new_sizes", "limit_indices", "slice_sizes"}


class Padded(NamedTuple):
    """A call for `under_handler(model, masked)`, and the true shape of each site."""

    call: Call
    shapes: dict[str, tuple[int, ...]]


class masked(Messenger):
    """Masks the rows of the named sites, and of no others."""

    def __init__(self, fn: Callable[..., Any], kept: Mapping[str, Any]) -> None:
        super().__init__(fn)
        self.kept = kept

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.kept:
            others = jnp.ndim(msg["value"]) - msg["fn"].event_dim - 1
            msg["fn"] = msg["fn"].mask(self.kept[msg["name"]].reshape(-1, *[1] * others))


def pad(fn: Callable[..., Any], call: Call) -> Padded | None:
    """The call with its rows repeated up to a standard length; None if that changes the model."""
    program, leaves = trace_program(fn, call.args, call.kwargs)
    equation = Equation(program)
    shapes = [program.aval("generated", site).shape for site in equation.site_names]
    if () in shapes or equation.num_rows <= equation.num_columns:
        return None
    lengths = {shape[0]: _standard_length(shape[0]) for shape in shapes}

    def lengthened(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.ndim and len(value) in lengths:
            return value[np.arange(lengths[len(value)]) % len(value)]
        return value

    args, kwargs = jax.tree.map(lengthened, (call.args, call.kwargs))
    try:
        longer, more = trace_program(fn, args, kwargs)
    except FiducialError:
        return None
    arguments = sum(isinstance(x, np.ndarray | jax.Array) for x in jax.tree.leaves((args, kwargs)))
    constants = leaves[: len(leaves) - arguments], more[: len(more) - arguments]
    if not (_agree(program, longer, lengths) and all(map(np.array_equal, *constants))):
        return None
    if _draws_rows_jointly(program, longer):
        return None
    kept = {
        site: np.arange(lengths[shape[0]]) < shape[0]
        for site, shape in zip(equation.site_names, shapes, strict=True)
    }
    true_shapes = {
        name: program.aval(role, name).shape
        for role in ("noise", "generated", "variable")
        for name in program.names(role)
    }
    return Padded(Call(args, kwargs | {SITE_ARGUMENT: kept}, call.coords), true_shapes)


def _standard_length(length: int) -> int:
    size = SMALLEST
    while size < length:
        size *= GROWTH
    return size


def _layout(program: Program) -> Any:
    """The sites, their laws' types and settings, and where they lie in the trace."""

    def unsized(template: Template) -> Any:
        if not isinstance(template, Composite):
            return template
        return template.kind, [(k, unsized(v)) for k, v in template.parts if k != "_batch_shape"]

    parts = [[(name, unsized(t)) for name, t in part.items()] for part in program.parts.values()]
    return program.type_ii, parts


def _agree(short: Program, long: Program, lengths: Mapping[int, int]) -> bool:
    """Whether the long program's first rows are the short one's, and all else is the same."""
    if _layout(short) != _layout(long):
        return False
    for name in short.names("guess"):
        if short.aval("guess", name).shape != long.aval("guess", name).shape:
            return False
    for site in short.names("generated"):
        if lengths[short.aval("generated", site).shape[0]] != long.aval("generated", site).shape[0]:
            return False
    graphs = [(p.graph.inputs, p.graph.equations, p.graph.outputs) for p in (short, long)]
    return _same_steps(*graphs)


def _draws_rows_jointly(short: Program, long: Program) -> bool:
    """Whether the rows lie in the event of a noise law, which may tie them together."""
    for name, law in short.parts["law"].items():
        event_dim = put_together(law, lambda _: None).event_dim
        last_free = len(short.aval("noise", name).shape) - event_dim
        if any(axis >= last_free for axis, *_ in _row_axes(short.inputs[name], long.inputs[name])):
            return True
    return False


def _same_steps(short: tuple[Any, Any, Any], long: tuple[Any, Any, Any]) -> bool:
    """Compare two lists of inputs, equations and outputs."""
    if list(map(len, short)) != list(map(len, long)):
        return False
    partner = dict(zip(short[0], long[0], strict=True))

    def same_atoms(ours: Any, theirs: Any) -> bool:
        return len(ours) == len(theirs) and all(
            partner[a] is b
            if isinstance(a, Var)
            else not isinstance(b, Var) and np.array_equal(a.val, b.val, equal_nan=True)
            for a, b in zip(ours, theirs, strict=True)
        )

    for one, other in zip(short[1], long[1], strict=True):
        if one.primitive is not other.primitive or not same_atoms(one.invars, other.invars):
            return False
        if not (_same_settings(one, other) and _keeps_rows_apart(one, other)):
            return False
        partner.update(zip(one.outvars, other.outvars, strict=True))
    return same_atoms(short[2], long[2])


def _same_settings(one: JaxprEqn, other: JaxprEqn) -> bool:
    def same(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, Jaxpr | ClosedJaxpr):
            constants = (getattr(part, "consts", ()) for part in (ours, theirs))
            inner = (getattr(part, "jaxpr", part) for part in (ours, theirs))
            steps = (([*j.constvars, *j.invars], j.eqns, j.outvars) for j in inner)
            return _same_steps(*steps) and all(map(np.array_equal, *constants))
        if type(ours) is tuple:
            return len(ours) == len(theirs) and all(map(same, ours, theirs))
        return bool(ours == theirs)

    names = one.params.keys() - _SIZES
    if one.primitive.name in _CALLS:  # derivative rules are fresh closures on each trace
        names &= {"jaxpr", "call_jaxpr"}
    return all(same(one.params[name], other.params[name]) for name in names)


def _row_axes(ours: Any, theirs: Any) -> list[tuple[int, int, int]]:
    """The axes that padding has lengthened, each with its two lengths."""
    pairs = zip(ours.aval.shape, theirs.aval.shape, strict=False)
    return [(axis, a, b) for axis, (a, b) in enumerate(pairs) if a != b]


def _keeps_rows_apart(one: JaxprEqn, other: JaxprEqn) -> bool:
    name = one.primitive.name
    operands = list(map(_row_axes, one.invars, other.invars))
    products = list(map(_row_axes, one.outvars, other.outvars))
    if name in _CALLS or not any(operands + products):
        return True
    lengths = {axis[1:] for axes in operands + products for axis in axes}
    if len(lengths) > 1 or not all(products) or max(map(len, operands + products)) > 1:
        return False
    if name == "reshape":
        sides: Any = (one.invars[0], operands[0]), (one.outvars[0], products[0])
        leading = [np.prod(side.aval.shape[: axes[0][0]]) for side, axes in sides]
        return bool(leading[0] == leading[1]) and one.params["dimensions"] is None
    if name == "gather":
        return not all(operands)
    if name in _ARRANGING:
        return True
    aligned = all(axes in ([], products[0]) for axes in operands)
    return aligned and one.params.keys() <= _ELEMENTWISE_SETTINGS
