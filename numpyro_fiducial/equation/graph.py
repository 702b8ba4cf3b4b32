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


class Graph:
    """The equations of a jaxpr. Its constants become inputs, so that it holds no user array."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        jaxpr = closed.jaxpr
        self.inputs: list[Var] = [*jaxpr.constvars, *jaxpr.invars]
        self.outputs: list[Atom] = list(jaxpr.outvars)
        self.equations: list[JaxprEqn] = list(jaxpr.eqns)
        self.producer = {var: eqn for eqn in self.equations for var in eqn.outvars}
        self._debug_info = jaxpr.debug_info.with_unknown_names()
        self._sources: dict[Var, frozenset[Var]] = {v: frozenset([v]) for v in self.inputs}
        for eqn in self.equations:
            self._sources.update(dict.fromkeys(eqn.outvars, self.sources(eqn.invars)))

    def sources(self, atoms: Iterable[Atom]) -> frozenset[Var]:
        """The inputs on which any of `atoms` may depend."""
        return frozenset().union(*(self._sources[a] for a in atoms if isinstance(a, Var)))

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
        return jax.core.eval_jaxpr(part, [], *(known[var] for var in inputs))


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
        return Constant(type(value), value)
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
