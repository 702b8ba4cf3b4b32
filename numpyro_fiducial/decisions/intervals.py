"""Limits and p-values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_fiducial.decisions.display import Printable, data_note, digits
from numpyro_fiducial.decisions.montecarlo import Sorted
from numpyro_fiducial.decisions.variables import Draws, Element, Var, Variable
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_choice, check_probability, clean
from numpyro_fiducial.results import InferenceData

Estimate = tuple[float, float]  # a value and its Monte Carlo error


@dataclass(frozen=True, repr=False, eq=False)
class Interval(Printable):
    """Limits for a variable. It unpacks as ``(low, high)``.

    Attributes
    ----------
    low, high
        Floats, or arrays of the variable's shape. The open end of a one-sided limit is infinite.
    mcse
        The larger of the two limits' Monte Carlo errors; 0 where the law is known exactly.
    guarantee
        ``"exact"``, ``"conservative"``, ``"approximate"`` or ``"unchecked"``, for each element.
    mcse_low, mcse_high
        Each limit's own Monte Carlo error.
    """

    low: Any
    high: Any
    mcse: Any
    guarantee: Any
    level: float = 0.95
    side: str = "both"
    mcse_low: Any = None
    mcse_high: Any = None
    labels: Sequence[str] = field(default=(), kw_only=True)
    reason: str = field(default="", kw_only=True)
    note: str = field(default="", kw_only=True)
    title: str = field(default="", kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.low, self.high))

    def _table(self) -> tuple[str, list[list[str]], Sequence[str]]:
        errors = [self.mcse if own is None else own for own in (self.mcse_low, self.mcse_high)]
        columns = np.broadcast_arrays(self.low, self.high, *errors, self.mcse, self.guarantee)
        labels = self.labels or [str(list(i)) if i else "" for i in np.ndindex(columns[0].shape)]
        rows = [["", "low", "high", "mcse", "guarantee"]]
        for label, low, high, at_low, at_high, mcse, guarantee in zip(
            labels, *(column.ravel().tolist() for column in columns), strict=True
        ):
            ends = [digits(low, at_low, high - low), digits(high, at_high, high - low)]
            rows.append([label, *ends, f"{mcse:.2g}", guarantee])
        title = self.title or describe_level(self.level, self.side)
        return title + (f" ({self.note})" if self.note else ""), rows, [self.reason]


def describe_level(level: float, side: str) -> str:
    """Such as "95% lower limit"."""
    return f"{100 * level:.12g}% " + ("interval" if side == "both" else f"{side} limit")


def tail_probability(level: Any, side: str) -> float:
    """The probability beyond each finite limit, after checking both arguments."""
    check_choice("side", side, ("both", "lower", "upper"))
    return (1 - check_probability("level", level)) / (2 if side == "both" else 1)


class Quantiles:
    """One element's limits: from its law if that is known, and otherwise from its draws."""

    def __init__(self, element: Element) -> None:
        self.element = element
        self._sorted: dict[int, Sorted] = {}

    def _draws(self, end: int) -> Sorted:
        element = self.element
        end = 0 if element.bounds is None else end
        if end not in self._sorted:
            draws = element.draws if element.bounds is None else element.bounds[..., end]
            self._sorted[end] = Sorted(draws, element.label, element.block_length)
        return self._sorted[end]

    def _quantile(self, tail: float, end: int) -> Estimate:
        laws = self.element.laws
        if self.element.failed:
            return np.nan, np.nan
        if laws is None:
            return self._draws(end).estimate(1 - tail if end else tail)
        return float(laws[1].isf(tail) if end else laws[0].ppf(tail)), 0.0

    def limit(self, tail: float, end: int) -> Estimate:
        """The lower (end 0) or upper (end 1) limit with probability `tail` beyond it."""
        if self.element.edges is not None:
            boundary, pvalue = self.element.edges[end]
            if tail < pvalue and not np.isnan(boundary):
                return float(boundary), 0.0
        return self._quantile(tail, end)

    def limits(self, tail: float, side: str) -> tuple[Estimate, Estimate]:
        """Both ends of an interval or of a one-sided limit."""
        return (
            (-np.inf, 0.0) if side == "upper" else self.limit(tail, 0),
            (np.inf, 0.0) if side == "lower" else self.limit(tail, 1),
        )

    def median(self) -> Estimate:
        """The median; if set-valued, halfway between the medians of the two ends."""
        low = self._quantile(0.5, 0)
        if self.element.bounds is None:
            return low
        high = self._quantile(0.5, 1)
        return (low[0] + high[0]) / 2, (low[1] + high[1]) / 2


def interval(
    idata: InferenceData,
    var: Var,
    level: float = 0.95,
    side: str = "both",
    group: str = "posterior",
) -> Interval:
    """An equal-tailed interval, or a one-sided limit, with the guarantee that holds for it.

    Parameters
    ----------
    idata
        A fiducial or Bayesian result.
    var
        A variable's name, or a function of the dict of one draw's variables.
    level
        The probability that the limits enclose.
    side
        ``"both"``; ``"lower"``, for a lower limit with ``high = inf``; or ``"upper"``.
    group
        ``"posterior_predictive"`` gives prediction limits.

    Raises
    ------
    FiducialError
        If the variable is unidentified, or fewer than five draws lie beyond a limit.
    """
    tail = tail_probability(level, side)
    variable = _ordered_variable(idata, var, group)
    found = np.array([Quantiles(element).limits(tail, side) for element in variable.elements()])
    return Interval(
        low=variable.gather(found[:, 0, 0]),
        high=variable.gather(found[:, 1, 0]),
        mcse=variable.gather(found[:, :, 1].max(axis=1)),
        guarantee=variable.gather(np.array(variable.guarantee)),
        level=float(level),
        side=side,
        mcse_low=variable.gather(found[:, 0, 1]),
        mcse_high=variable.gather(found[:, 1, 1]),
        labels=variable.labels(),
        reason=variable.reason,
        note=data_note(idata),
    )


def pvalue(
    idata: InferenceData,
    var: Var,
    null: Any,
    alternative: str = "two-sided",
    group: str = "posterior",
) -> Any:
    """The p-value of the test that `var` equals `null`, dual to `interval`.

    From N draws, a one-sided p-value is (count + 1) / (N + 1), so it is never 0: its least value
    means only "this small or smaller".

    Parameters
    ----------
    idata, var, group
        As for `interval`.
    null
        The value under test; for a vector, one value or one per element.
    alternative
        ``"two-sided"``, or ``"less"`` or ``"greater"``: that the variable is so against `null`.

    Returns
    -------
    float, or an array of the variable's shape
    """
    check_choice("alternative", alternative, ("two-sided", "less", "greater"))
    variable = _ordered_variable(idata, var, group)
    nulls = np.asarray(clean("null", null))
    if nulls.dtype.kind not in "biuf" or nulls.shape not in ((), variable.shape):
        raise FiducialError(
            f"`null` must be a real number, or an array of the shape {variable.shape} of "
            f"`{variable.name}`, but is {null!r:.60}."
        )
    pvalues = []
    for element, value in zip(
        variable.elements(), np.broadcast_to(nulls, variable.shape).flat, strict=True
    ):
        greater, less = one_sided_pvalues(element, value)
        both = np.minimum(1.0, 2 * np.minimum(greater, less))
        pvalues.append({"greater": greater, "less": less}.get(alternative, both))
    return variable.gather(pvalues)


def one_sided_pvalues(element: Element, null: Any) -> tuple[Any, Any]:
    """The p-values against "greater" and against "less", at one null or an array of them."""
    if element.failed:
        return np.nan, np.nan
    if element.laws is not None:
        greater, less = element.laws[0].cdf(null), element.laws[1].sf(null)
    else:
        bounds = element.bounds
        low, high = (element.draws,) * 2 if bounds is None else (bounds[..., 0], bounds[..., 1])
        counts = [(np.count_nonzero(low <= x), np.count_nonzero(high >= x)) for x in np.ravel(null)]
        greater, less = (np.transpose(counts).reshape(2, *np.shape(null)) + 1) / (low.size + 1)
    if element.edges is not None:
        # A value cannot be rejected where the boundary beyond it is not.
        (bottom, at_bottom), (top, at_top) = element.edges
        greater = np.where(null >= bottom, np.fmax(greater, at_bottom), greater)
        less = np.where(null <= top, np.fmax(less, at_top), less)
    return greater, less


def _ordered_variable(idata: InferenceData, var: Var, group: str) -> Variable:
    variable = Draws(idata, group).variable(var)
    variable.require_identified()
    variable.require_real()
    return variable
