"""Tables of a result's variables, and of several results side by side."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_fiducial.decisions.display import data_note, digits
from numpyro_fiducial.decisions.intervals import (
    Estimate,
    Quantiles,
    describe_level,
    tail_probability,
)
from numpyro_fiducial.decisions.montecarlo import diagnostics, mcse_of_mean
from numpyro_fiducial.decisions.tails import expectation, has_moment
from numpyro_fiducial.decisions.variables import Draws, Element
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_probability
from numpyro_fiducial.results import InferenceData

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = (np.nan, np.nan)


def summary(
    idata: InferenceData,
    var_names: str | Sequence[str] | None = None,
    level: float = 0.95,
    side: str = "both",
    group: str = "posterior",
) -> "pd.DataFrame":
    """A table with a row for each element of each variable.

    It holds full precision, and prints the digits that the draws support.

    Parameters
    ----------
    idata, level, side, group
        As for `interval`.
    var_names
        The variables to show; all by default.

    Returns
    -------
    pandas.DataFrame
        Columns ``median``, ``sd``, ``low``, ``high``, ``guarantee``, ``mcse`` (of the limits),
        ``ess_bulk``, ``ess_tail`` and ``r_hat``. ``sd`` is infinite where the variance is. An
        unidentified element has no numbers.
    """
    from numpyro_fiducial.decisions.frames import Table

    tail = tail_probability(level, side)
    labels, rows, shown = [], [], []
    for element in _elements(Draws(idata, group), var_names):
        estimates, checks = [_UNKNOWN] * 4, (np.nan,) * 3
        if _has_numbers(element):
            quantiles = Quantiles(element)
            estimates = [quantiles.median(), _deviation(element), *quantiles.limits(tail, side)]
            checks = diagnostics(element.draws)
        values = [value for value, _ in estimates]
        mcse = max(estimates[2][1], estimates[3][1])
        width = min(values[3] - values[2], 4 * values[1])
        labels.append(element.label)
        rows.append([*values, element.guarantee, mcse, *checks])
        cells = [digits(*estimate, width) for estimate in estimates]
        errors = map(format, (mcse, *checks), (".2g", ".0f", ".0f", ".3f"))
        shown.append([*cells, element.guarantee, *errors])
    columns = ["median", "sd", "low", "high", "guarantee", "mcse", "ess_bulk", "ess_tail", "r_hat"]
    caption = "; ".join(filter(None, [describe_level(level, side) + "s", data_note(idata)]))
    return Table.of(rows, shown, labels, columns, caption)


def compare(
    results: Mapping[str, InferenceData],
    var_names: str | Sequence[str] | None = None,
    quantiles: Sequence[float] = (0.025, 0.25, 0.5, 0.75, 0.975),
) -> "pd.DataFrame":
    """Quantiles of several results side by side.

    Parameters
    ----------
    results
        Two or more fiducial or Bayesian results, by label. The first is the reference.
    var_names
        The variables to show; by default those that all results have.
    quantiles
        The probabilities to compare at.

    Returns
    -------
    pandas.DataFrame
        A row for each variable and quantile, a column for each label, and for each label after
        the first a column ``z_<label>``: its difference from the first, in units of that
        difference's Monte Carlo error. Results that agree rarely pass 3.
    """
    import pandas as pd

    from numpyro_fiducial.decisions.frames import Table

    if not isinstance(results, Mapping) or len(results) < 2 or hasattr(results, "to_netcdf"):
        raise FiducialError("`compare` takes a dict of two or more results, by label.")
    probabilities = [check_probability("quantiles", p) for p in np.ravel(quantiles)]
    fits = [Draws(idata) for idata in results.values()]
    if var_names is None:
        var_names = [name for name in fits[0].names if all(name in fit.names for fit in fits)]
        if not var_names:
            raise FiducialError(f"The results share no variable: {[fit.names for fit in fits]}.")
    index, rows, shown = [], [], []
    for name in [var_names] if isinstance(var_names, str) else var_names:
        for elements in _matched([list(_elements(fit, name)) for fit in fits], name):
            found = np.array([_quantiles(element, probabilities) for element in elements])
            with np.errstate(invalid="ignore", divide="ignore"):
                width = np.ptp(found[0, :, 0])
                gaps = (found[1:, :, 0] - found[0, :, 0]) / np.hypot(
                    found[1:, :, 1], found[0, :, 1]
                )
                gaps[np.isclose(found[1:, :, 0], found[0, :, 0], rtol=1e-14, atol=0)] = 0
            for p, estimates, z in zip(probabilities, found.swapaxes(0, 1), gaps.T, strict=True):
                index.append((elements[0].label, p))
                rows.append([*estimates[:, 0], *z])
                cells = [digits(value, mcse, width) for value, mcse in estimates]
                shown.append(cells + [f"{x:.1f}" for x in z])
    columns = [*results, *(f"z_{label}" for label in list(results)[1:])]
    labels = pd.MultiIndex.from_tuples(index, names=["variable", "quantile"])
    caption = f"z: difference from {columns[0]}, in Monte Carlo errors"
    return Table.of(rows, shown, labels, columns, caption)


def _matched(elements: list[list[Element]], name: str) -> Iterator[Sequence[Element]]:
    """Elements paired by label where the labels are the same, and otherwise by position."""
    if len({len(row) for row in elements}) > 1:
        raise FiducialError(
            f"`{name}` has {[len(row) for row in elements]} elements in the results. Leave it out "
            "with `var_names`."
        )
    labels = [element.label for element in elements[0]]
    ordered = []
    for row in elements:
        by_label = {element.label: element for element in row}
        same = by_label.keys() == set(labels) and len(by_label) == len(row)
        ordered.append([by_label[label] for label in labels] if same else row)
    return zip(*ordered, strict=True)


def _quantiles(element: Element, probabilities: list[float]) -> list[Estimate]:
    if not _has_numbers(element):
        return [_UNKNOWN] * len(probabilities)
    # The rule for boundaries moves limits, not the distribution that is being compared.
    found = Quantiles(dataclasses.replace(element, edges=None))
    return [
        found.median() if p == 0.5 else found.limit(min(p, 1 - p), int(p > 0.5))
        for p in probabilities
    ]


def _has_numbers(element: Element) -> bool:
    return not element.failed and element.guarantee != "unidentified"


def _elements(draws: Draws, var_names: Any) -> Iterator[Element]:
    names = draws.names if var_names is None else var_names
    for name in [names] if isinstance(names, str) or callable(names) else names:
        for element in draws.variable(name).elements():
            if element.draws.dtype.kind == "c":
                for part in ("real", "imag"):
                    values = getattr(element.draws, part)
                    yield replace(element, label=f"{element.label}.{part}", draws=values, laws=None)
            else:
                yield element


def _deviation(element: Element) -> Estimate:
    draws = element.draws * 1.0
    if element.laws is not None:
        center = element.laws[0].ppf(0.5)
        mean, square = (
            np.mean([expectation(law, lambda x, k=k: (x - center) ** k) for law in {*element.laws}])  # type: ignore[misc]
            for k in (1, 2)
        )
        if np.isfinite(square - mean**2):
            return float(np.sqrt(max(square - mean**2, 0.0))), 0.0
    if not has_moment(draws, 2, element.moments[1]):
        return np.inf, 0.0
    squares = (draws - draws.mean()) ** 2
    deviation = np.sqrt(squares.sum() / (draws.size - 1))
    return deviation, mcse_of_mean(squares) / (2 * deviation or 1.0)
