"""What a result knows about `var`, a variable's name or a function of one draw."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.decisions.elements import Element, Variable
from numpyro_fiducial.decisions.vectorize import Vectorized, selection
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.corners import range_over_corners

__all__ = ["Draws", "Element", "Var", "Variable", "disagree"]

Var: TypeAlias = str | Callable[[dict[str, Any]], Any]

_NO_VERDICT = "no verdict was reached; `model.derive` gives one for a function of the variables"


class Draws:
    """The variables of one group of a result, and functions of them."""

    def __init__(self, idata: results.InferenceData, group: str = "posterior") -> None:
        self.idata, self.group = idata, group
        self.values = results.read(idata, group)
        self.dims = results.read_dims(idata, group)
        if not self.values or "draw" not in results.dataset(idata, group).dims:
            raise FiducialError(
                f"The result has no draws in a group `{group}`. Its groups are "
                f"{results.group_names(idata)}."
            )
        self.names = list(self.values)
        self.size = self.values[self.names[0]].shape[:2]
        if 0 in self.size:
            raise FiducialError(f"The group `{group}` holds no draws.")
        if group == "posterior_predictive":
            fitted = results.read(idata, "posterior")
            self.values = {
                k: x for k, x in fitted.items() if x.shape[:2] == self.size
            } | self.values
            self.dims = results.read_dims(idata, "posterior") | self.dims
        # A function sees one data set at a time.
        batched = all(self.dims[name][:1] == ["dataset"] for name in self.values)
        self.lead = self.values[self.names[0]].shape[: 2 + batched]
        self._read: dict[str, dict[str, np.ndarray]] = {}

    def variable(self, var: Var, name: str | None = None) -> Variable:
        """The variable called `var`, or the function `var` evaluated at every draw.

        A function is `unchecked`, or `unidentified` where it differs between the solutions that
        the data cannot tell apart. One that only indexes a variable keeps that one's guarantee.
        """
        variable = self._named(var) if isinstance(var, str) else self._computed(var, name)
        variable.block_length = results.read_attrs(self.idata).get("sobol_length", 0)
        return variable

    def _computed(self, var: Any, name: str | None) -> Variable:
        if not callable(var):
            raise FiducialError(
                f"`var` must be a variable's name or a function of the dict of one draw's "
                f"variables, but is {var!r:.60}."
            )
        picked = selection(var, self.flat(self.values)) if len(self.lead) == 2 else None
        if picked:
            return self._picked(*picked, name)
        name = name or getattr(var, "__name__", "function").replace("<lambda>", "function")
        function = Vectorized(var)
        draws = self.apply(function, self.values)
        if not isinstance(draws, np.ndarray):
            raise FiducialError(f"`{name}` must return one number or one array for each draw.")
        bounds = self._corners(function, name)
        if bounds is not None:
            draws = np.where(np.isnan(draws), bounds[..., 0], draws)  # as for 0 / 0 at a corner
        differs = np.zeros(draws.shape[2:], bool)
        if self.alternatives:
            differs = disagree(draws, self.apply(function, self.alternatives))
        return Variable(
            name,
            draws,
            np.where(differs, "unidentified", "unchecked"),
            self.why_unidentified() if differs.any() else _NO_VERDICT,
            bounds,
            edges=self.carried_edges(draws, self.values, lambda x: self.apply(function, x)),
            dims=["dataset"] if len(self.lead) == 3 else [],
            coords=self._coords,
        )

    def flat(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The arrays with one leading axis of draws, floats widened to float64."""
        return {
            name: _widened(x).reshape(-1, *x.shape[len(self.lead) :]) for name, x in values.items()
        }

    def apply(self, function: Vectorized, values: dict[str, np.ndarray]) -> Any:
        """`function` at every draw in `values`, with their leading axes."""
        lead = next(iter(values.values())).shape[: len(self.lead)]
        try:
            output = function(self.flat(values))
        except KeyError as error:
            if self._place(error.args[0]) is None:
                raise self._unknown(error.args[0]) from error
            raise self._badly_indexed(error) from error
        except IndexError as error:
            raise self._badly_indexed(error) from error
        return jax.tree.map(lambda x: _widened(x).reshape(*lead, *x.shape[1:]), output)

    @cached_property
    def alternatives(self) -> dict[str, np.ndarray]:
        """The first draws of chain 0 at another solution; empty if the solution is unique."""
        stored = self._group("alternatives")
        flags = {name: self._guarantee(name) == "unidentified" for name in self.values}
        if not any(flag.any() for flag in flags.values()):
            return {}
        stored = {name: x for name, x in stored.items() if x.size and x.shape[1] <= self.size[1]}
        count = min([self.size[1], *(x.shape[1] for x in stored.values())])
        rng = np.random.default_rng(0)
        moved = {}
        for name, x in self.values.items():
            if name in stored:
                moved[name] = stored[name][:1, :count]
            elif flags[name].any():  # nothing ties it to the others, so it moves by itself
                step = (np.abs(x).max(axis=(0, 1)) + 1e-300) * rng.normal(size=x.shape[2:])
                moved[name] = x[:1, :count] + flags[name] * step
            else:
                moved[name] = x[:1, :count]
        return moved

    def carried_edges(
        self,
        draws: np.ndarray,
        names: Iterable[str],
        evaluate: Callable[[dict[str, np.ndarray]], np.ndarray],
    ) -> np.ndarray | None:
        """The edges of a function of the variables `names`, given its `draws`.

        A boundary that the data do not exclude carries over where it pins the function at an end
        of its range. Elements that share a p-value come from one test, and so move together.
        """
        values = {name: self.values[name][:1, :: 1 + self.size[1] // 8] for name in names}
        known = {name: self._edges(name, x.shape[2:]) for name, x in values.items()}
        own = {name: edges for name, edges in known.items() if edges is not None}
        if not own or draws.dtype.kind != "f":
            return None
        least, greatest = draws.min(axis=(0, 1)), draws.max(axis=(0, 1))
        found = np.full((*draws.shape[2:], 2, 2), np.nan)
        pvalues = np.unique(np.concatenate([edges[..., 1].ravel() for edges in own.values()]))
        for pvalue in pvalues[pvalues > 0]:  # rising, so that the largest is kept
            for chosen in _together(own, pvalue):
                moved = dict(values)
                for name, flags in chosen.items():
                    boundary = np.where(flags, own[name][..., 0], 0.0).sum(axis=-1)
                    moved[name] = np.where(flags.any(axis=-1), boundary, values[name])
                at = evaluate(moved)[0]
                pinned = np.isclose(at, at[0], rtol=1e-12, atol=0).all(axis=0) & (least < greatest)
                ends = np.stack([pinned & (at[0] <= least), pinned & (at[0] >= greatest)], -1)
                edge = np.stack(np.broadcast_arrays(at[0][..., None], pvalue), -1)
                found = np.where(ends[..., None], edge, found)
        return None if np.isnan(found).all() else found

    def why_unidentified(self) -> str:
        """The reasons recorded for the unidentified variables."""
        names = [name for name in self.values if (self._guarantee(name) == "unidentified").any()]
        return "; ".join(dict.fromkeys(self._reason(name) for name in names))

    @cached_property
    def _coords(self) -> dict[str, np.ndarray]:
        return results.read_coords(self.idata) | results.read_coords(self.idata, self.group)

    def _group(self, group: str) -> dict[str, np.ndarray]:
        if group not in self._read:
            described = self.group in ("posterior", "posterior_predictive")
            self._read[group] = results.read(self.idata, group) if described else {}
        return self._read[group]

    def _entry(self, group: str, name: str, *shapes: tuple[int, ...]) -> np.ndarray | None:
        entry = self._group(group).get(name)
        if entry is not None and entry.shape not in shapes:
            raise FiducialError(
                f"`{name}` has shape {entry.shape} in the group `{group}`, which does not fit its "
                "draws. When selecting from a result, select from all of its groups alike."
            )
        return entry

    def _guarantee(self, name: str) -> np.ndarray:
        shape = self.values[name].shape[2:]
        entry = self._entry("guarantees", name, shape, ())
        return np.broadcast_to("unchecked" if entry is None else entry, shape)

    def _reason(self, name: str) -> str:
        return str(results.read_attrs(self.idata, "guarantees", name).get("reason", ""))

    def _unknown(self, name: Any) -> FiducialError:
        return FiducialError(
            f"There is no variable `{name}` in the group `{self.group}`, which holds {self.names}."
        )

    @staticmethod
    def _badly_indexed(error: LookupError) -> FiducialError:
        return FiducialError(
            f"The function indexes a variable wrongly ({error}). It gets plain arrays: use "
            'positions, as in `v["beta"][1]`. A label, such as `"beta[dose]"`, can stand only in '
            "place of the function."
        )

    def _named(self, asked: str) -> Variable:
        stored = {results.stored_name(name): name for name in self.names}
        name = stored.get(results.stored_name(asked))
        if name is None:
            return self._element(asked)
        draws = _widened(self.values[name])
        shape = draws.shape[2:]
        return Variable(
            name,
            draws,
            self._guarantee(name),
            self._reason(name),
            self._entry("bounds", name, (*draws.shape, 2)),
            self._entry("laws", name, shape, (*shape, 2)),
            self._entry("moments", name, (*shape, 2)),
            self._edges(name, shape),
            list(self.dims[name]),
            self._coords,
        )

    def _element(self, label: str) -> Variable:
        """One element of a variable, by the label that tables print for it."""
        if (place := self._place(label)) is None:
            raise self._unknown(label)
        return self._picked(place[0], np.asarray(place[1]), None)

    def _place(self, label: Any) -> tuple[str, int] | None:
        """The variable and the flat position that an element's label names, if it is one."""
        for name in self.names:
            if isinstance(label, str) and label.startswith(f"{name}[") and label not in self.names:
                labels = self._named(name).labels()
                if labels.count(label) == 1:
                    return name, labels.index(label)
                raise FiducialError(
                    f"`{label}` names no single element of `{name}`. Its labels start with "
                    f"{labels[:8]}."
                )
        return None

    def resolved(self, var: Any) -> Var:
        """`var` as a whole variable's name, or as a function where it is a label or a list."""
        if isinstance(var, list | tuple):
            parts = [self.resolved(self.variable(name).name) for name in var]
            picks = [operator.itemgetter(p) if isinstance(p, str) else p for p in parts]
            return picks[0] if len(picks) == 1 else lambda v: tuple(pick(v) for pick in picks)
        if (place := self._place(var)) is None:
            return var
        name, index = place[0], np.unravel_index(place[1], self.values[place[0]].shape[2:])
        return lambda variables: variables[name][index]

    def _edges(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        boundary = self._entry("edges", name, (*shape, 2))
        pvalue = self._entry("edge_pvalues", name, (*shape, 2))
        return None if boundary is None or pvalue is None else np.stack([boundary, pvalue], -1)

    def _picked(self, source: str, positions: np.ndarray, name: str | None) -> Variable:
        whole = self._named(source) if source in self.names else Draws(self.idata)._named(source)

        def pick(array: np.ndarray | None, axis: int = 0) -> Any:
            if array is None:
                return None
            rest = array.shape[axis + len(whole.shape) :]
            flat = array.reshape(*array.shape[:axis], math.prod(whole.shape), *rest)
            return np.asarray(np.take(flat, positions, axis))

        return Variable(
            name or (whole.name if np.ndim(positions) else whole.labels()[int(positions)]),
            pick(whole.draws, 2),
            pick(whole.guarantee),
            whole.reason,
            pick(whole.bounds, 2),
            pick(whole.laws),
            pick(whole.moments),
            pick(whole.edges),
            [f"{source}_selection"] if np.ndim(positions) == 1 else [],
            {f"{source}_selection": self._picked_labels(whole, positions)},
        )

    @staticmethod
    def _picked_labels(whole: Variable, positions: np.ndarray) -> np.ndarray:
        keys = [label[len(whole.name) + 1 : -1] for label in whole.labels()]
        return np.array(keys)[np.ravel(positions)]

    def _corners(self, function: Vectorized, name: str) -> np.ndarray | None:
        bounds = {
            key: entry
            for key, x in self.values.items()
            if (entry := self._entry("bounds", key, (*x.shape, 2))) is not None
        }
        if not bounds:
            return None
        shapes = {key: x.shape[len(self.lead) : -1] for key, x in bounds.items()}
        splits = np.cumsum([math.prod(shape) for shape in shapes.values()])

        def at(corner: np.ndarray) -> np.ndarray:
            ends = {
                key: np.where(high.reshape(shapes[key]), bounds[key][..., 1], bounds[key][..., 0])
                for key, high in zip(bounds, np.split(corner, splits[:-1]), strict=True)
            }
            return self.apply(function, self.values | ends)

        return range_over_corners(at, splits[-1], len(self.lead), name)


def _together(edges: dict[str, np.ndarray], pvalue: float) -> list[dict[str, np.ndarray]]:
    """Flags for the ends with this p-value; two sets if both ends of an element have it."""
    flags = {name: (x[..., 1] == pvalue) & ~np.isnan(x[..., 0]) for name, x in edges.items()}
    if not any(both.all(axis=-1).any() for both in flags.values()):
        return [flags]
    return [{name: x & end for name, x in flags.items()} for end in np.eye(2, dtype=bool)]


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype({"f": float, "c": complex}.get(array.dtype.kind, array.dtype), copy=False)


def disagree(draws: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Which elements differ by more than rounding between the first draws and `moved`."""
    first = draws[0, : moved.shape[1]] * 1.0
    with np.errstate(invalid="ignore"):
        middle = np.median(first.real, axis=0) + 1j * np.median(first.imag, axis=0)
        spread = np.nan_to_num(np.median(np.abs(first - middle), axis=0))
        close = np.abs(first - moved[0]) <= 1e-6 * spread + 1e-13 * np.abs(first)
    return ~(close | (first == moved[0]) | np.isnan(first)).all(axis=0)
