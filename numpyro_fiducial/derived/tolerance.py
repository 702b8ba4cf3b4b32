"""Tolerance limits: limits that hold a share of the population, with a stated confidence."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from numpyro_fiducial import results
from numpyro_fiducial.decisions.intervals import Interval, interval, tail_probability
from numpyro_fiducial.decisions.montecarlo import Sorted
from numpyro_fiducial.decisions.variables import Draws, Variable
from numpyro_fiducial.derived.gaussian import tolerance_limits
from numpyro_fiducial.derived.population import Population
from numpyro_fiducial.derived.variables import derive, quantile
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.inputs import check_probability
from numpyro_fiducial.structure.record import Structure

_LOWER, _UPPER = "lower tolerance end", "upper tolerance end"


def tolerance_interval(
    fn: Callable[..., Any],
    structure: Structure,
    call: Call,
    idata: results.InferenceData,
    content: float,
    level: float,
    side: str,
    at: Mapping[str, Any] | None,
    site: str | None = None,
) -> Interval:
    """Limits that hold at least `content` of one observation's law, with confidence `level`."""
    content = check_probability("content", content)
    tail_probability(level, side)
    sites = structure.equation.site_names
    if site is None and len(sites) > 1:
        raise FiducialError(
            f"The model has several observed sites, {sites}. Name one as `site=`, or derive "
            "`nf.quantile(q, site=...)` and take its one-sided limit."
        )
    outside = (1 - content) / (2 if side == "both" else 1)
    ends = {_LOWER: quantile(outside, site, at), _UPPER: quantile(1 - outside, site, at)}
    ends.pop({"lower": _UPPER, "upper": _LOWER}.get(side, ""), None)
    idata = derive(fn, structure, call, idata, ends)
    if side == "both":
        limits = _two_sided(Population(fn, call, idata, site, at), structure, idata, content, level)
    else:
        limits = interval(idata, next(iter(ends)), level, side)
    what = "tolerance interval" if side == "both" else f"{side} tolerance limit"
    name = site or sites[0]
    return replace(
        limits,
        level=float(level),
        side=side,
        labels=[label.replace(_LOWER, name).replace(_UPPER, name) for label in limits.labels],
        title=f"{100 * level:.12g}% {what} for {100 * content:.12g}% of the population",
    )


def _two_sided(
    population: Population,
    structure: Structure,
    idata: results.InferenceData,
    content: float,
    level: float,
) -> Interval:
    # Limits for both quantiles at once hold the content, with confidence to spare.
    below = interval(idata, _LOWER, (1 + level) / 2, "lower")
    above = interval(idata, _UPPER, (1 + level) / 2, "upper")
    lower, upper = (Draws(idata).variable(name) for name in (_LOWER, _UPPER))
    laws = [element.law for element in upper.elements()]
    agreed = np.where(lower.guarantee == upper.guarantee, upper.guarantee, "approximate")
    reason = upper.reason if (agreed == upper.guarantee).all() else lower.reason
    if population.discrete:
        found = np.array([below.low, above.high, below.mcse, above.mcse])
    elif all(laws):
        known = {law: tolerance_limits(law, content, level) for law in set(laws) if law}
        found = np.transpose([(*known[law], 0.0, 0.0) for law in laws if law])
    else:
        found = _narrowest(population, lower, upper, content, level)
        if not structure.group and (agreed == "exact").any():
            agreed = np.full(upper.shape, "approximate")
            reason = "no group acts on the model, and only the one-sided limits are exact"
    low, high, low_error, high_error = (upper.gather(row) for row in found)
    return replace(
        below,
        low=low,
        high=high,
        mcse=upper.gather(np.maximum(low_error, high_error)),
        mcse_low=low_error,
        mcse_high=high_error,
        guarantee=upper.gather(agreed),
        reason=reason,
    )


def _narrowest(
    population: Population, lower: Variable, upper: Variable, content: float, level: float
) -> np.ndarray:
    """The narrowest of nested intervals that holds the content in the share `level` of draws.

    Interval k runs from the k-th least draw of the lower quantile to the k-th greatest of the
    upper. These move with the data under any increasing map, as a centre plus and minus a
    half-width would not for lifetimes; for symmetric noise the two agree.

    Returns the low and the high limits, and their errors, for each element.
    """
    layout = lower.draws.shape[:2]
    count = layout[0] * layout[1]
    lows = np.sort(lower.draws.reshape(count, *lower.shape), axis=0)
    highs = np.sort(upper.draws.reshape(count, *upper.shape), axis=0)[::-1]

    # For each draw, the last interval that holds the content; -1 if none does.
    holds, fails = np.full(lows.shape, -1), np.full(lows.shape, count)
    while (fails - holds > 1).any():
        middle = (holds + fails) // 2
        start, stop = (np.take_along_axis(x, np.maximum(middle, 0), 0) for x in (lows, highs))
        missed = special.expit(population.log_odds(population.params, start))
        missed += special.expit(-population.log_odds(population.params, stop))
        enough = (missed <= 1 - content) | (middle < 0)
        holds, fails = np.where(enough, middle, holds), np.where(enough, fails, middle)

    found = []
    ranks = holds.reshape(*layout, -1) + 0.5
    for index, (low, high) in enumerate(zip(lower.elements(), upper.elements(), strict=True)):
        rank, rank_error = Sorted(ranks[..., index], low.label).estimate(1 - level)
        share, step = rank / (count - 1), rank_error / (count - 1)
        limits, errors = [], []
        for element, p in ((low, share), (high, 1 - share)):
            ordered = Sorted(element.draws, element.label)
            limit, own_error = ordered.estimate(p)
            # The ends' own errors shift the centre, while the rank's error sets the width.
            width_error = (ordered.quantile(p + step) - ordered.quantile(p - step)) / 2
            limits.append(limit)
            errors.append(np.hypot(width_error, own_error / np.sqrt(2)))
        found.append(limits + errors)
    return np.transpose(found)
