"""Trace a user's function into a `Program`, which stands for it in everything compiled."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from numpyro.distributions import Distribution

from numpyro_fiducial.equation.graph import (
    Atom,
    Graph,
    Template,
    fingerprint,
    output_indices,
    put_together,
    take_apart,
)
from numpyro_fiducial.equation.sites import Sites, read_sites
from numpyro_fiducial.errors import FiducialError

MAX_PROGRAMS = 32
ROLES = ("constraint", "guess", "law", "noise", "generated", "observed", "flags", "variable")
# The roles that make up the equation, as against its data and its variables.
EQUATION_ROLES = ("generated", "law", "constraint")

Leaves = tuple[Any, ...]


@dataclass(eq=False)
class Program:
    """One traced model, free of data. Equal traces share one instance, and so its kernels.

    `parts[role][name]` describes a field of `Sites`; `read` evaluates it.
    """

    graph: Graph
    inputs: dict[str, Var]
    parts: dict[str, dict[str, Template]]
    dims: dict[str, tuple[str | None, ...]]
    type_ii: dict[str, bool]
    kernels: dict[Hashable, Any] = field(default_factory=dict)

    @functools.cached_property
    def leaf_inputs(self) -> list[Var]:
        """The inputs that take the closed-over constants and then the traced arguments."""
        return self.graph.inputs[: len(self.graph.inputs) - len(self.inputs)]

    def names(self, role: str) -> list[str]:
        return list(self.parts[role])

    def atoms(self, role: str, name: str) -> list[Atom]:
        return [self.graph.outputs[i] for i in output_indices(self.parts[role][name])]

    def aval(self, role: str, name: str) -> Any:
        """The shape and type of a part that is one array."""
        return self.atoms(role, name)[0].aval

    def sources(self, role: str, name: str) -> frozenset[Var]:
        return self.graph.sources(self.atoms(role, name))

    def role_sources(self, *roles: str) -> frozenset[Var]:
        """The inputs on which any part with one of these roles depends."""
        return frozenset().union(*(self.sources(r, n) for r in roles for n in self.parts[r]))

    @property
    def num_variable_values(self) -> int:
        """How many numbers the deterministic sites hold."""
        return sum(self.aval("variable", name).size for name in self.parts["variable"])

    def reads(self, role: str, name: str) -> set[str]:
        """The unknowns and noise sites on which a part depends."""
        sources = self.sources(role, name)
        return {site for site, var in self.inputs.items() if var in sources}

    def environment(self, leaves: Leaves, values: Mapping[str, Any]) -> dict[Var, Any]:
        known = dict(zip(self.leaf_inputs, leaves, strict=True))
        return known | {self.inputs[name]: value for name, value in values.items()}

    def read(
        self,
        role: str,
        leaves: Leaves,
        values: Mapping[str, Any],
        names: Collection[str] | None = None,
    ) -> dict[str, Any]:
        """Evaluate parts, given the unknowns and the standard noise that they depend on."""
        parts = {name: self.parts[role][name] for name in self.parts[role]}
        if names is not None:
            parts = {name: parts[name] for name in names}
        indices = [index for part in parts.values() for index in output_indices(part)]
        atoms = [self.graph.outputs[index] for index in indices]
        results = self.graph.evaluate(atoms, self.environment(leaves, values))
        lookup = dict(zip(indices, results, strict=True))
        return {name: put_together(part, lookup.__getitem__) for name, part in parts.items()}


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _program_slot(key: Hashable) -> list[Program]:
    """Holds the program with this key, once there is one, for as long as it stays in use."""
    return []


@functools.lru_cache(maxsize=8 * MAX_PROGRAMS)
def _layout_slot(key: Hashable) -> list[Any]:
    return []


def trace_program(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    simulated: Collection[str] | None = None,
) -> tuple[Program, Leaves]:
    """Trace `fn` at clean arguments, in the ambient precision.

    Every call traces anew, so a changed closure is seen. Returns the program and the arrays
    that it takes: copies of the closed-over constants, then the traced arguments.
    """
    flat, tree = jax.tree.flatten((args, kwargs))
    traced = {i: leaf for i, leaf in enumerate(flat) if isinstance(leaf, np.ndarray | jax.Array)}

    def trace(inputs: dict[str, Any]) -> tuple[Any, Sites, dict[str, dict[str, Template]]]:
        found: list[Any] = []

        def run(arrays: list[Any], values: list[Any]) -> list[Any]:
            supplied = dict(zip(traced, arrays, strict=True))
            a, k = jax.tree.unflatten(tree, [supplied.get(i, x) for i, x in enumerate(flat)])
            by_name = dict(zip(inputs, values, strict=True))
            sites = read_sites(lambda: fn(*a, **k), by_name, simulated)
            outputs: list[Any] = []
            parts = {
                role: {name: take_apart(v, outputs) for name, v in getattr(sites, role).items()}
                for role in ROLES
            }
            found.extend([sites, parts])
            return outputs + _exercise_foreign_laws(sites)

        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in traced.values()]
        closed = jax.make_jaxpr(run)(shapes, list(inputs.values()))
        return closed, found[0], found[1]

    # The sites' shapes take a trace of their own, so they are remembered and then confirmed.
    signature = tuple(_signature(leaf) for leaf in flat)
    layouts = _layout_slot((id(fn), tree, signature, simulated is None, jax.enable_x64.value))
    closed = None
    for layout in layouts[:1]:
        with contextlib.suppress(Exception):
            attempt, sites, parts = trace(layout[0])
            closed = attempt if (sites.inputs, sites.declared_shapes) == layout else None
            del attempt
    if closed is None:
        closed, sites, parts = _explaining_errors(lambda: trace(trace({})[1].inputs))
        layout = sites.inputs, sites.declared_shapes
        layouts[:] = [layout]

    programs = _program_slot(_key(closed, sites, parts))
    if not programs and _holds_stale_precision(closed):
        del closed, sites
        jax.clear_caches()
        closed, sites, parts = trace(layout[0])
        programs = _program_slot(_key(closed, sites, parts))
    if not programs:
        graph = Graph(closed)
        inputs = graph.inputs[len(graph.inputs) - len(sites.inputs) :]
        named = dict(zip(layout[0], inputs, strict=True))
        programs.append(Program(graph, named, parts, sites.dims, sites.type_ii))
    program = programs[0]
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return program, (*constants, *traced.values())


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, int | str) else type(leaf)


def _key(closed: Any, sites: Sites, parts: dict[str, dict[str, Template]]) -> Hashable:
    templates = tuple(tuple(part.items()) for part in parts.values())
    labels = tuple(sites.dims.items()), tuple(sites.type_ii.items())
    baked: Hashable = None
    if any(map(_is_foreign, sites.law.values())):
        # Kernels call a foreign law's own methods, and so bake in what these close over.
        concrete = (c for c in closed.consts if not isinstance(c, jax.core.Tracer))
        baked = tuple(np.asarray(c).tobytes() for c in concrete)
    return fingerprint(closed.jaxpr), templates, labels, baked


def _is_foreign(law: Distribution) -> bool:
    trusted = ("numpyro.", "numpyro_fiducial.distributions.")
    return not type(law).__module__.startswith(trusted)


def _exercise_foreign_laws(sites: Sites) -> list[Any]:
    """Put what users' own distributions compute into the trace, which then shows any change."""
    outputs = []
    for name, law in sites.law.items():
        if _is_foreign(law):
            draw = functools.partial(law.sample, jax.random.key(0))
            for method in (draw, functools.partial(law.log_prob, sites.noise[name])):
                try:
                    outputs.append(method())
                except NotImplementedError:
                    continue
    return outputs


def _holds_stale_precision(closed: Any) -> bool:
    """JAX remembers the precision in which it first met a NumPy array, while a trace holds it."""
    other = np.float32 if jax.enable_x64.value else np.float64
    return any(not isinstance(c, jax.Array) and c.dtype == other for c in closed.consts)


def _explaining_errors(trace: Callable[[], Any]) -> Any:
    try:
        return trace()
    except FiducialError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise FiducialError(
            "The model uses a traced value (data, an unknown or noise) in NumPy, in a Python "
            "`if`, as a size or as a boolean index. Use `jax.numpy` and `jnp.where`, and pass "
            f"sizes as Python ints. JAX says: {str(error).splitlines()[0]}"
        ) from error
    except (TypeError, ValueError, AssertionError, IndexError, AttributeError) as error:
        raise FiducialError(
            f"The model function fails at these arguments ({type(error).__name__}: {error}). "
            "Check that every argument is given, that their lengths match, and that each site "
            "has its own name."
        ) from error
