"""Run one compiled function over many data sets, on every device of every process.

Each device takes its data sets in turn, as their loops differ in length. One data set's result
depends on its own inputs alone, and so not on the number of devices or on its neighbours.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from numpyro_fiducial.structure.record import Structure

MAX_SLOTS = 32
# What one device holds at a time, in inputs and results.
MAX_SLOT_VALUES = 2**22
AXIS = "dataset"


class _Form(NamedTuple):
    """All that decides how a task compiles: everything but the values in its arrays."""

    kind: type
    funnel: Hashable
    tree: Any
    leaves: tuple[Hashable, ...]


def map_structures(
    function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], **static: Hashable
) -> list[Any]:
    """`function(structure, *inputs, **static)` for each task `(structure, *inputs)`, in NumPy.

    Tasks of one form share a compilation. Every process must make the same call, and gets all
    the results.
    """
    groups = defaultdict(list)
    for position, (structure, *inputs) in enumerate(tasks):
        form, arrays = _take_apart(structure, inputs)
        groups[form].append((position, arrays))
    outputs: list[Any] = [None] * len(tasks)
    for form, members in groups.items():
        kernels = tasks[members[0][0]][0].equation.program.kernels
        key = (function, form, tuple(jax.devices()), *static.items())
        if key not in kernels:
            kernels[key] = _Sharded(functools.partial(function, **static), form)
        for start in range(0, len(members), kernels[key].capacity):
            positions, rows = zip(*members[start : start + kernels[key].capacity], strict=True)
            for position, output in zip(positions, kernels[key](rows), strict=True):
                outputs[position] = output
    return outputs


def _take_apart(structure: Structure, inputs: Any) -> tuple[_Form, list[Any]]:
    fields = {field.name: getattr(structure, field.name) for field in dataclasses.fields(structure)}
    # The samplers read the funnel while they are traced.
    funnel = structure.geometry.funnel
    fields["geometry"] = structure.geometry._replace(funnel=None)
    leaves, tree = jax.tree.flatten((fields, inputs))
    kinds, arrays = [], []
    for leaf in leaves:
        if isinstance(leaf, np.ndarray | np.generic | jax.Array):
            arrays.append(leaf)
            leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        kinds.append(leaf)
    rows = None if funnel is None else tuple(map(tuple, np.round(funnel, 6).tolist()))
    return _Form(type(structure), rows, tree, tuple(kinds)), arrays


def _put_together(form: _Form, arrays: Sequence[Any]) -> tuple[Structure, Any]:
    supply = iter(arrays)
    leaves = [next(supply) if isinstance(x, jax.ShapeDtypeStruct) else x for x in form.leaves]
    fields, inputs = form.tree.unflatten(leaves)
    if form.funnel is not None:
        fields["geometry"] = fields["geometry"]._replace(funnel=np.array(form.funnel))
    return form.kind(**fields), inputs


class _Sharded:
    """The compiled function of one form, for up to `capacity` tasks at a time."""

    def __init__(self, function: Callable[..., Any], form: _Form) -> None:
        @jax.jit
        def one(arrays: list[Any]) -> Any:
            structure, inputs = _put_together(form, arrays)
            return function(structure, *inputs)

        def in_turn(count: Any, arrays: list[Any]) -> Any:
            def step(slot: Any, outputs: Any) -> Any:
                output = one([array[slot] for array in arrays])
                return jax.tree.map(lambda all_, new: all_.at[slot].set(new), outputs, output)

            blank = jax.tree.map(lambda x: jnp.zeros((self.slots, *x.shape), x.dtype), shapes)
            return jax.lax.fori_loop(0, count[0], step, blank)

        inputs = [leaf for leaf in form.leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
        shapes = jax.eval_shape(one, inputs)
        size = sum(leaf.size for leaf in jax.tree.leaves((inputs, shapes)))
        self.slots = int(np.clip(MAX_SLOT_VALUES // size, 1, MAX_SLOTS))
        self.capacity = self.slots * jax.device_count()
        mesh, split = Mesh(np.array(jax.devices()), AXIS), PartitionSpec(AXIS)
        self._sharding = NamedSharding(mesh, split)
        self._compiled = jax.jit(
            jax.shard_map(in_turn, mesh=mesh, in_specs=split, out_specs=split, check_vma=False),
            out_shardings=NamedSharding(mesh, PartitionSpec()),
        )

    def __call__(self, rows: Sequence[list[Any]]) -> list[Any]:
        # Dealing the tasks out like cards keeps every device busy in a partial batch.
        slot, device = np.divmod(np.arange(len(rows)), jax.device_count())
        places = device * self.slots + slot
        columns = []
        for values in zip(*rows, strict=True):
            columns.append(np.zeros((self.capacity, *values[0].shape), values[0].dtype))
            columns[-1][places] = values
        counts = np.bincount(device, minlength=jax.device_count())
        outputs = self._compiled(*jax.tree.map(self._spread, (counts, columns)))
        leaves, tree = jax.tree.flatten(jax.device_get(outputs))
        return [jax.tree.unflatten(tree, [leaf[place] for leaf in leaves]) for place in places]

    def _spread(self, array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, self._sharding, array.__getitem__)
