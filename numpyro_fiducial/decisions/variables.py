"""What a result knows about `var`, a variable's name or a function of one draw."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.corners import range_over_corners
from numpyro_fiducial.decisions.vectorize import Vectorized, selection
from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.errors import FiducialError

Var: TypeAlias = str | Callable[[dict[str, Any]], Any]

_NO_VERDICT = "no verdict was reached; `model.derive` gives one for a function of the variables"


@dataclass(frozen=True)
class Element:
    """One scalar of a variable. Draws have shape (chain, draw)."""

    label: str
    draws: np.ndarray
    guarantee: str = "unchecked"
    bounds: np.ndarray | None = None  # (chain, draw, end)
    laws: tuple[Law, Law] | None = None  # of the low and the high end; alike unless set-valued
    moments: tuple[float, float] = (np.nan, np.nan)
    edges: np.ndarray | None = None  # (end, boundary and p-value)
    failed: bool = False  # belongs to a data set that `sample_many` could not fit

    @property
    def law(self) -> Law | None:
        """The exact law of the draws, if it is known."""
        return self.laws[0] if self.laws and self.laws[0] == self.laws[1] else None


@dataclass
class Variable:
    """A variable's draws, of shape (chain, draw, ...), and its entries in the other groups."""

    name: str
    draws: np.ndarray
    guarantee: np.ndarray
    reason: str = ""
    bounds: np.ndarray | None = None
    laws: np.ndarray | None = None
    moments: np.ndarray | None = None
    edges: np.ndarray | None = None
    dims: list[str | None] = field(default_factory=list)
    coords: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.draws.shape[2:]

    def labels(self) -> list[str]:
        """A name for each element, as ArviZ writes it."""
        dims = [*self.dims, *[None] * len(self.shape)]
        axes = [self.coords.get(dims[i] or "", range(size)) for i, size in enumerate(self.shape)]
        if not axes:
            return [self.name]
        return [f"{self.name}[{', '.join(map(str, key))}]" for key in itertools.product(*axes)]

    def elements(self) -> Iterator[Element]:
        """The scalars, in C order. NaN draws are refused."""
        for label, index in zip(self.labels(), np.ndindex(self.shape), strict=True):
            draws = np.ascontiguousarray(self.draws[:, :, *index])
            failed = self._failed(draws, label)
            texts = [""] if self.laws is None else np.ravel(self.laws[index]).tolist()
            laws = [Law.from_json(text) for text in texts if text]
            yield Element(
                label,
                draws,
                str(self.guarantee[index]),
                None if self.bounds is None else self.bounds[:, :, *index],
                (laws[0], laws[-1]) if all(texts) else None,
                (np.nan, np.nan) if self.moments is None else tuple(self.moments[index]),
                None if self.edges is None else self.edges[index],
                failed,
            )

    def _failed(self, draws: np.ndarray, label: str) -> bool:
        failed = bool(np.isnan(draws.min()))
        if failed and not (self.dims[:1] == ["dataset"] and np.isnan(draws).all()):
            raise FiducialError(
                f"`{label}` is NaN in {np.isnan(draws).sum()} of {draws.size} draws. Define it "
                "for every value that the unknowns can take."
            )
        return failed

    def require_numbers(self) -> None:
        """Refuse NaN draws."""
        self._failed(self.draws, self.name)

    def gather(self, values: Any) -> Any:
        """One value per element as an array of this shape, or as a Python scalar."""
        array = np.reshape(values, self.shape)
        return array if self.shape else array.item()

    def require_identified(self) -> None:
        """Refuse a variable that the data do not determine."""
        flags = np.ravel(self.guarantee == "unidentified")
        if flags.any():
            names = list(itertools.compress(self.labels(), flags))
            shown = ", ".join(f"`{name}`" for name in names[:8]) + ", ..." * (len(names) > 8)
            raise FiducialError(
                f"{shown}: unidentified, because {self.reason.rstrip('.')}. Ask for an estimable "
                "quantity, such as a fitted value, or drop a dependent column."
            )

    def require_real(self) -> None:
        """Refuse a complex variable, whose values have no order."""
        if self.draws.dtype.kind == "c":
            raise FiducialError(
                f"`{self.name}` is complex. Ask for a real function of it, such as "
                f'`lambda v: v["{self.name}"].real`.'
            )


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
        if isinstance(var, str):
            return self._named(var)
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
            raise self._unknown(error.args[0]) from error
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
        for name in self.names:
            if label.startswith(f"{name}["):
                labels = self._named(name).labels()
                if labels.count(label) == 1:
                    return self._picked(name, np.asarray(labels.index(label)), None)
                raise FiducialError(
                    f"`{label}` names no single element of `{name}`. Its labels start with "
                    f"{labels[:8]}."
                )
        raise self._unknown(label)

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
