"""A user's function of one draw, applied to many draws at once."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from numpyro_fiducial.errors import FiducialError

_REDUCTIONS = {np.sum, np.prod, np.mean, np.max, np.min, np.any, np.all}


class Batch(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for one draw's value while holding all of them: `vmap` for simple NumPy code.

    Anything that might mix draws raises TypeError. `source` is the name and the flat positions of
    the variable that this is a plain selection from, if it is one.
    """

    def __init__(self, draws: np.ndarray, source: tuple[str, Any] | None = None) -> None:
        self.draws, self.source = draws, source
        self.shape = draws.shape[1:]

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a batch is not one array")

    def __bool__(self) -> bool:
        raise TypeError("a batch is not one truth value")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Batch"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Batch":
        chosen = np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape)[index]
        source = self.source and (self.source[0], np.ravel(self.source[1])[chosen])
        return Batch(self.draws.reshape(len(self.draws), -1)[:, chosen], source)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs or ufunc.signature or ufunc.nout > 1:
            return NotImplemented
        return _elementwise(ufunc, inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.where, np.clip) and len(args) == 3 and not kwargs:
            return _elementwise(function, args)
        if function in _REDUCTIONS and len(args) == 1 and not kwargs:
            return Batch(function(self.draws.reshape(len(self.draws), -1), axis=1))
        return NotImplemented


def _elementwise(function: Callable[..., Any], inputs: Any) -> Batch:
    ndim = max(len(x.shape) if isinstance(x, Batch) else np.ndim(x) for x in inputs)
    aligned = [
        x.draws.reshape(-1, *(1,) * (ndim - len(x.shape)), *x.shape) if isinstance(x, Batch) else x
        for x in inputs
    ]
    return Batch(np.asarray(function(*aligned)))


class Vectorized:
    """``fn(value, *shared)`` over the leading axis of the arrays in `value`, in float64.

    Plain arithmetic and NumPy ufuncs run on whole arrays with nothing to compile, JAX code runs
    under `jax.vmap`, and anything else in a loop. The result is NumPy arrays, in the structure
    that `fn` returns; a tuple or list of like shapes is stacked.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._routes = [self._with_numpy, self._with_jax]
        self._compiled: dict[Any, Any] = {}

    def __call__(self, values: Any, *shared: Any) -> Any:
        with jax.enable_x64(True), np.errstate(all="ignore"):
            while self._routes:
                try:
                    return _stacked(self._routes[0](values, *shared))
                except Exception:  # a real fault in `fn` is raised again by the loop
                    self._routes.pop(0)
            return _stacked(self._with_loop(values, *shared))

    def _with_numpy(self, values: Any, *shared: Any) -> Any:
        size = len(jax.tree.leaves(values)[0])
        return jax.tree.map(
            lambda x: x.draws if isinstance(x, Batch) else np.broadcast_to(x, (size, *np.shape(x))),
            self.fn(jax.tree.map(Batch, values), *shared),
        )

    def _with_jax(self, values: Any, *shared: Any) -> Any:
        key = tuple((np.shape(x), np.result_type(x)) for x in jax.tree.leaves((values, shared)))
        if key not in self._compiled:
            # Keeping only the executable leaves closed-over arrays usable by float32 code.
            mapped = jax.vmap(lambda value, rest: self.fn(value, *rest), in_axes=(0, None))
            self._compiled[key] = jax.jit(mapped).lower(values, shared).compile()
        return jax.tree.map(np.array, self._compiled[key](values, shared))

    def _with_loop(self, values: Any, *shared: Any) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(np.array, values))
        rows = zip(*leaves, strict=True)
        outputs = [self.fn(jax.tree.unflatten(structure, row), *shared) for row in rows]
        return jax.tree.map(lambda *column: np.array(column), *outputs)


def _stacked(output: Any) -> Any:
    leaves = jax.tree.leaves(output)
    if not leaves or any(leaf.dtype.kind not in "biufc" for leaf in leaves):
        raise FiducialError("A function of the draws must return numbers.")
    if type(output) in (tuple, list):
        parts = [_stacked(part) for part in output]
        if len({getattr(part, "shape", id(part)) for part in parts}) == 1:
            return np.stack(parts, axis=1)
    return output


def selection(fn: Callable[..., Any], values: dict[str, np.ndarray]) -> tuple[str, Any] | None:
    """The variable and flat positions that `fn` picks out, if it does nothing but index."""
    probes = {
        name: Batch(x[:1], (name, np.arange(x[0].size).reshape(x.shape[1:])))
        for name, x in values.items()
    }
    try:
        with np.errstate(all="ignore"):
            output = fn(probes)
    except Exception:
        return None
    return output.source if isinstance(output, Batch) else None
