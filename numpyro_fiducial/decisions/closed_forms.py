"""The best action under each named loss, and when it does not exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_fiducial.decisions.montecarlo import Sorted, mean_and_mcse
from numpyro_fiducial.decisions.tails import expectation, has_moment, mean_is_estimable, thinned
from numpyro_fiducial.decisions.variables import Element
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.losses import Loss

_USE_MEDIAN = 'Use `loss="absolute"`, whose action is the median and always exists.'


class Choice(NamedTuple):
    """An action and its risk, each with its Monte Carlo error."""

    action: Any
    action_mcse: Any
    risk: Any
    mcse: Any


def best_in_closed_form(element: Element, loss: Loss) -> Choice:
    """The action of least risk for one scalar."""
    if element.failed:
        return Choice(np.nan, np.nan, np.nan, np.nan)
    with np.errstate(all="ignore"):
        action, error = _ACTIONS[loss.name](element, loss)
        if not risk_is_finite(element, loss):
            return Choice(action, error, np.inf, np.nan)
        return Choice(action, error, *mean_and_mcse(element.draws, lambda x: loss(x, action)))


def risk_is_finite(element: Element, loss: Loss) -> bool:
    """Whether the mean loss is finite; for a named loss, that is so of all actions or none."""
    draws, (low, high) = thinned(element.draws), element.moments
    if loss.name == "relative":
        return _one_signed(element) and has_moment(1 / draws, 2, -low)
    if loss.name == "log":
        return has_moment(np.log(draws), 2, _power_of_log(element))
    if loss.name == "linex" and not _has_exponential_moment(element, -loss.parameters[0]):
        return False
    return has_moment(draws, 2 if loss.name == "squared" else 1, high)


def _mean(element: Element, function: Callable[[Any], Any], declared: float) -> tuple[Any, float]:
    """The mean of `function` and its Monte Carlo error; NaN if there is no mean.

    `declared` is the power at which the function's moments stop being finite, if known.
    """
    if declared <= 1:
        return np.nan, np.nan
    if element.law is not None and np.isfinite(exact := expectation(element.law, function)):
        return exact, 0.0
    # A mean that barely exists is still out of reach of an average of draws.
    if declared > 2 or mean_is_estimable(function(thinned(element.draws))):
        return mean_and_mcse(element.draws, function)
    return np.nan, np.nan


def _refusal(element: Element, loss: Loss, cause: str) -> FiducialError:
    return FiducialError(
        f"`{element.label}` has no best action under {loss} loss: {cause}. {_USE_MEDIAN}"
    )


def _too_heavy(what: str) -> str:
    return f"its tails are so heavy that {what} does not exist, or cannot be found from draws"


def _one_signed(element: Element) -> bool:
    if element.law is None:
        return bool(element.draws.min() > 0 or element.draws.max() < 0)
    return bool((element.law.ppf(0.0) >= 0 or element.law.isf(0.0) <= 0) and element.draws.all())


def _power_of_log(element: Element) -> float:
    low, high = element.moments
    return np.inf if low < 0 < high else np.nan


def _has_exponential_moment(element: Element, rate: float) -> bool:
    low, high = element.moments
    if np.isfinite(high):
        # A power tail must point the harmless way, with the variable bounded on the other side.
        harmless = (rate * element.draws <= 0).all()
        if element.law is not None:
            return bool(np.isfinite(element.law.isf(0.0) if rate > 0 else element.law.ppf(0.0)))
        return bool(harmless and not low >= -1)
    exponent = rate * element.draws
    if high != np.inf and not has_moment(np.maximum(exponent, np.median(exponent)), 3):
        return False
    return element.law is not None or mean_is_estimable(np.exp(exponent - exponent.max()))


def _squared(element: Element, loss: Loss) -> tuple[Any, float]:
    center = 0.0 if element.law is None else element.law.ppf(0.5)
    mean, error = _mean(element, lambda x: x - center if center else x, element.moments[1])
    if not np.isfinite(mean):
        raise _refusal(element, loss, _too_heavy("its mean"))
    return center + mean, error


def _quantile(element: Element, loss: Loss) -> tuple[float, float]:
    (q,) = loss.parameters or (0.5,)
    if element.law is not None:
        return element.law.ppf(q), 0.0
    return Sorted(element.draws, element.label).estimate(q)


def _relative(element: Element, loss: Loss) -> tuple[float, float]:
    if not _one_signed(element):
        raise _refusal(element, loss, "it can be zero or of either sign")
    unit = element.law.ppf(0.5) if element.law else np.median(thinned(element.draws))
    power = -element.moments[0]
    first, error = _mean(element, lambda x: unit / x, power)
    second, square_error = _mean(element, lambda x: (unit / x) ** 2, power / 2)
    if not np.isfinite(first + second):
        raise _refusal(element, loss, _too_heavy("the mean of its inverse square"))
    ratio = first / second
    if error or square_error:
        _, error = mean_and_mcse(element.draws, lambda x: unit / x - ratio * (unit / x) ** 2)
    return unit * ratio, abs(unit) / second * error


def _log(element: Element, loss: Loss) -> tuple[float, float]:
    if not _one_signed(element) or element.draws.flat[0] < 0:
        raise _refusal(element, loss, "it can be zero or negative")
    mean, error = _mean(element, np.log, _power_of_log(element))
    if not np.isfinite(mean):
        raise _refusal(element, loss, _too_heavy("the mean of its logarithm"))
    return np.exp(mean), np.exp(mean) * error


def _linex(element: Element, loss: Loss) -> tuple[float, float]:
    (a,) = loss.parameters
    center = element.law.ppf(0.5) if element.law else np.median(thinned(element.draws))
    mean, error = np.nan, np.nan
    if _has_exponential_moment(element, -a):
        mean, error = _mean(element, lambda x: np.expm1(-a * (x - center)), np.nan)
    if not np.isfinite(mean):
        raise _refusal(element, loss, _too_heavy(f"the mean of exp({-a:g} * value)"))
    return center - np.log1p(mean) / a, error / abs(a * (1 + mean))


_ACTIONS = {
    "squared": _squared,
    "absolute": _quantile,
    "pinball": _quantile,
    "relative": _relative,
    "log": _log,
    "linex": _linex,
}
