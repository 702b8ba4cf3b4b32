"""A user's function of the sites, traced so that kernels can take it as an argument."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from numpyro_fiducial.equation.graph import Graph, fingerprint
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call


@dataclass(frozen=True)
class _Code:
    key: Hashable
    outputs: Any
    graph: Graph = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bound:
    """A user's function with its arguments bound, as a pytree whose leaves are all its arrays.

    A kernel that takes one compiles again only if the computation itself has changed.
    """

    leaves: tuple[Any, ...]
    code: _Code = field(metadata={"static": True})

    def __call__(self, *inputs: Any) -> Any:
        graph = self.code.graph
        known = dict(zip(graph.inputs, [*self.leaves, *jax.tree.leaves(inputs)], strict=True))
        return self.code.outputs.unflatten(graph.evaluate(graph.outputs, known))


def bind_function(option: str, function: Callable[..., Any], call: Call, *inputs: Any) -> Bound:
    """Trace `function(*inputs, *args, **kwargs)` anew, so that a changed closure is seen."""
    flat, tree = jax.tree.flatten((call.args, call.kwargs))
    arrays = {i: leaf for i, leaf in enumerate(flat) if isinstance(leaf, np.ndarray | jax.Array)}

    def run(arrays: dict[int, Any], inputs: tuple[Any, ...]) -> Any:
        args, kwargs = jax.tree.unflatten(
            tree, [arrays.get(i, leaf) for i, leaf in enumerate(flat)]
        )
        return function(*inputs, *args, **kwargs)

    structs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
    try:
        closed, shapes = jax.make_jaxpr(run, return_shape=True)(structs, inputs)
    except FiducialError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise FiducialError(
            f"`{option}=` fails on traced arrays ({type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}). Write it in `jax.numpy`. It gets dicts by site "
            f"name, with keys {' and '.join(str(list(part)) for part in inputs)}, and then all "
            "the model's arguments."
        ) from error
    code = _Code(fingerprint(closed.jaxpr), jax.tree.structure(shapes), Graph(closed))
    return Bound((*map(np.array, closed.consts), *arrays.values()), code)
