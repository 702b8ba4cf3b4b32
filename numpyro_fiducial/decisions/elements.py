"""A variable of a result, with all that the other groups say of it, and its scalars."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.errors import FiducialError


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
    block_length: int = 0  # of Sobol' points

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
    block_length: int = 0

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
                self.block_length,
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
