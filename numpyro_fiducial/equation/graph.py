"""A traced computation that can be compared, questioned and evaluated in parts."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

Atom = Var | Literal
Sources = frozenset[Var]


class Graph:
    """The equations of a jaxpr. Its constants become inputs, so that it holds no user array."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        jaxpr = closed.jaxpr
        self.inputs: list[Var] = [*jaxpr.constvars, *jaxpr.invars]
        self.outputs: list[Atom] = list(jaxpr.outvars)
        self.equations: list[JaxprEqn] = list(jaxpr.eqns)
        self.producer = {var: eqn for eqn in self.equations for var in eqn.outvars}
        self._debug_info = jaxpr.debug_info.with_unknown_names()
        self._sources = _spread(self.equations, {var: frozenset([var]) for var in self.inputs})

    def sources(self, atoms: Iterable[Atom]) -> Sources:
        """The inputs on which any of `atoms` may depend."""
        return frozenset().union(*_look_up(self._sources, atoms))

    def evaluate(self, atoms: Sequence[Atom], known: Mapping[Var, Any]) -> list[Any]:
        """Run only the equations that `atoms` need."""
        needed = {atom for atom in atoms if isinstance(atom, Var)}
        kept = []
        for eqn in reversed(self.equations):
            if not needed.isdisjoint(eqn.outvars):
                kept.append(eqn)
                needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
        inputs = [var for var in self.inputs if var in needed]
        part = Jaxpr([], inputs, list(atoms), kept[::-1], debug_info=self._debug_info)
        # A loop takes all its inputs, even those on which the wanted outputs do not depend.
        sources = self.sources(atoms)
        values = (known[var] if var in sources else _placeholder(var.aval) for var in inputs)
        return jax.core.eval_jaxpr(part, [], *values)


def _placeholder(aval: Any) -> Any:
    return jax.numpy.ones(aval.shape, aval.dtype)


def _look_up(sources: Mapping[Var, Sources], atoms: Iterable[Atom]) -> list[Sources]:
    return [sources[atom] if isinstance(atom, Var) else frozenset() for atom in atoms]


def _spread(equations: Iterable[JaxprEqn], sources: dict[Var, Sources]) -> dict[Var, Sources]:
    """Pass dependence on from each equation's operands to its results."""
    for eqn in equations:
        operands = _look_up(sources, eqn.invars)
        if eqn.primitive.name == "scan":
            results = _through_scan(eqn, operands)
        elif eqn.primitive.name == "jit":
            results = _through(eqn.params["jaxpr"].jaxpr, operands)
        else:
            results = [frozenset().union(*operands)] * len(eqn.outvars)
        sources.update(zip(eqn.outvars, results, strict=True))
    return sources


def _through(jaxpr: Jaxpr, operands: list[Sources]) -> list[Sources]:
    known: dict[Var, Sources] = dict.fromkeys(jaxpr.constvars, frozenset())
    known.update(zip(jaxpr.invars, operands, strict=True))
    return _look_up(_spread(jaxpr.eqns, known), jaxpr.outvars)


def _through_scan(eqn: JaxprEqn, operands: list[Sources]) -> list[Sources]:
    """Repeat the body until the carry's dependence stops growing."""
    body = eqn.params["jaxpr"].jaxpr

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    stop = unstacked(eqn.invars, body.invars)
    start = stop - unstacked(eqn.outvars, body.outvars)
    while True:
        results = _through(body, operands)
        carry = [old | new for old, new in zip(operands[start:stop], results, strict=False)]
        if carry == operands[start:stop]:
            return carry + results[len(carry) :]
        operands[start:stop] = carry


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal for two jaxprs only if they compute the same function of constants and inputs."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    number = {var: index for index, var in enumerate(inputs)}

    def atoms(items: Iterable[Atom]) -> Hashable:
        return tuple(number[a] if isinstance(a, Var) else _hashable(a.val) for a in items)

    steps: list[Hashable] = [tuple(var.aval for var in inputs)]
    for eqn in jaxpr.eqns:
        settings = eqn.params
        if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            # Derivative rules are fresh closures on each trace; the function stands for them.
            settings = {"call_jaxpr": settings["call_jaxpr"]}
        elif hasattr(settings.get("_prim"), "solve_jaxpr"):
            # Likewise for `custom_root`, which newer JAX keeps as an object of closures.
            settings = {"solve_jaxpr": settings["_prim"].solve_jaxpr}
        steps.append((eqn.primitive, atoms(eqn.invars), _hashable(tuple(settings.values()))))
        for var in eqn.outvars:
            number[var] = len(number)
    return (*steps, atoms(jaxpr.outvars))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr), _hashable(value.consts)
    if isinstance(value, Jaxpr):
        return fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    if isinstance(value, float) or (hasattr(value, "__array__") and not isinstance(value, type)):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value if isinstance(value, Hashable) else object()


@dataclass(frozen=True)
class Output:
    """Stands for one output of a graph inside a template."""

    index: int


@dataclass(frozen=True)
class Composite:
    """A container, distribution, transform or constraint, taken apart."""

    kind: type
    parts: tuple[tuple[Hashable, Any], ...]


@dataclass(frozen=True)
class Constant:
    """A value that was concrete while the model was traced."""

    key: Hashable
    value: Any = field(compare=False)


Template = Output | Composite | Constant


def take_apart(value: Any, outputs: list[Any]) -> Template:
    """A hashable description of `value`; its traced arrays are appended to `outputs`.

    Attributes are read directly, as JAX's own flattening loses those that a user's class has
    not declared.
    """
    if isinstance(value, jax.Array):
        outputs.append(value)
        return Output(len(outputs) - 1)
    items: Iterable[tuple[Hashable, Any]]
    if type(value) in (tuple, list):
        items = enumerate(value)
    elif type(value) is dict:
        items = value.items()
    elif isinstance(value, Distribution | Transform | Constraint) and vars(value):
        items = ((key, None if _is_backlink(value, key) else v) for key, v in vars(value).items())
    elif isinstance(value, Distribution | Transform | Constraint):
        return Constant(_hashable(type(value)), value)
    elif isinstance(value, np.ndarray):
        return Constant(_hashable(value), value.copy())
    else:
        # A function's effect is recorded by tracing the law that holds it.
        return Constant(getattr(value, "__code__", None) or _hashable(value), value)
    return Composite(type(value), tuple((key, take_apart(v, outputs)) for key, v in items))


def _is_backlink(owner: Any, attribute: Hashable) -> bool:
    """A transform remembers its inverse by a weak reference, which it rebuilds on demand."""
    return attribute == "_inv" and not isinstance(vars(owner)["_inv"], Transform)


def put_together(template: Template, output: Callable[[int], Any]) -> Any:
    """The inverse of `take_apart`."""
    if isinstance(template, Output):
        return output(template.index)
    if isinstance(template, Constant):
        return template.value
    parts = {key: put_together(part, output) for key, part in template.parts}
    if template.kind is dict:
        return parts
    if template.kind in (tuple, list):
        return template.kind(parts.values())
    instance: Any = object.__new__(template.kind)
    vars(instance).update(parts)
    return instance


def output_indices(template: Template) -> list[int]:
    """The graph outputs that a template holds."""
    if isinstance(template, Composite):
        return [index for _, part in template.parts for index in output_indices(part)]
    return [template.index] if isinstance(template, Output) else []
