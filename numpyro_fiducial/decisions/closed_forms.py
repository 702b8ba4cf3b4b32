"""The best action under each named loss, and when it does not exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_fiducial.decisions.montecarlo import Sorted, mcse_of_mean
from numpyro_fiducial.decisions.tails import expectation, has_moment, mean_is_estimable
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
        values = loss(element.draws, action)
    return Choice(action, error, values.mean(), mcse_of_mean(values))


def risk_is_finite(element: Element, loss: Loss) -> bool:
    """Whether the mean loss is finite; for a named loss, that is so of all actions or none."""
    draws, (low, high) = element.draws, element.moments
    if loss.name == "relative":
        return _one_signed(element) and has_moment(1 / draws, 2, -low)
    if loss.name == "log":
        return has_moment(np.log(draws), 2, _power_of_log(element))
    if loss.name == "linex" and not _has_exponential_moment(element, -loss.parameters[0]):
        return False
    return has_moment(draws, 2 if loss.name == "squared" else 1, high)


def _mean(element: Element, function: Callable[[Any], Any], declared: float) -> tuple[Any, Any]:
    """The mean of `function`, and the draws of it that were averaged, if any; NaN if there is none.

    `declared` is the power at which the function's moments stop being finite, if known.
    """
    if declared <= 1:
        return np.nan, None
    if element.law is not None and np.isfinite(exact := expectation(element.law, function)):
        return exact, None
    values = function(element.draws)
    # A mean that barely exists is still out of reach of an average of draws.
    if (declared > 2 and np.isfinite(values).all()) or mean_is_estimable(values):
        return values.mean(), values
    return np.nan, None


def _error(values: Any) -> float:
    return 0.0 if values is None else mcse_of_mean(values)


def _refusal(element: Element, loss: Loss, cause: str) -> FiducialError:
    return FiducialError(
        f"`{element.label}` has no best action under {loss} loss: {cause}. {_USE_MEDIAN}"
    )


def _too_heavy(what: str) -> str:
    return f"its tails are so heavy that {what} does not exist, or cannot be found from draws"


def _support(element: Element) -> tuple[float, float]:
    """The range of the law if it is known, and otherwise of the draws."""
    if element.law is not None:
        return element.law.ppf(0.0), element.law.isf(0.0)
    return element.draws.min(), element.draws.max()


def _one_signed(element: Element) -> bool:
    low, high = _support(element)
    return bool((low >= 0 or high <= 0) and element.draws.all())


def _power_of_log(element: Element) -> float:
    low, high = element.moments
    return np.inf if low < 0 < high else np.nan


def _has_exponential_moment(element: Element, rate: float) -> bool:
    low, high = element.moments
    if np.isfinite(high):
        # A power tail must point the harmless way, with the variable bounded on the other side.
        harmless = (rate * element.draws <= 0).all()
        if element.law is not None:
            return bool(np.isfinite(_support(element)[int(rate > 0)]))
        return bool(harmless and not low >= -1)
    exponent = rate * element.draws
    if high != np.inf and not has_moment(np.maximum(exponent, np.median(exponent)), 3):
        return False
    return element.law is not None or mean_is_estimable(np.exp(exponent - exponent.max()))


def _squared(element: Element, loss: Loss) -> tuple[Any, float]:
    center = 0.0 if element.law is None else element.law.ppf(0.5)
    mean, values = _mean(element, lambda x: x - center if center else x, element.moments[1])
    if np.isnan(mean):
        raise _refusal(element, loss, _too_heavy("its mean"))
    if values is not None and values.dtype.kind == "c":
        return mean, np.hypot(_error(values.real), _error(values.imag))
    return center + mean, _error(values)


def _quantile(element: Element, loss: Loss) -> tuple[float, float]:
    (q,) = loss.parameters or (0.5,)
    if element.law is not None:
        return element.law.ppf(q), 0.0
    return Sorted(element.draws, element.label).estimate(q)


def _relative(element: Element, loss: Loss) -> tuple[float, float]:
    if not _one_signed(element):
        raise _refusal(element, loss, "it can be zero or of either sign")
    unit = element.law.ppf(0.5) if element.law else np.median(element.draws[:, :100])
    power = -element.moments[0]
    first, inverses = _mean(element, lambda x: unit / x, power)
    second, squares = _mean(element, lambda x: (unit / x) ** 2, power / 2)
    if np.isnan(first + second):
        raise _refusal(element, loss, _too_heavy("the mean of its inverse square"))
    ratio = first / second
    influence = (0.0 if inverses is None else inverses) - (
        0 if squares is None else ratio * squares
    )
    return unit * ratio, abs(unit) / second * _error(influence if np.ndim(influence) else None)


def _log(element: Element, loss: Loss) -> tuple[float, float]:
    if not _one_signed(element) or element.draws.flat[0] < 0:
        raise _refusal(element, loss, "it can be zero or negative")
    mean, values = _mean(element, np.log, _power_of_log(element))
    if np.isnan(mean):
        raise _refusal(element, loss, _too_heavy("the mean of its logarithm"))
    return np.exp(mean), np.exp(mean) * _error(values)


def _linex(element: Element, loss: Loss) -> tuple[float, float]:
    (a,) = loss.parameters
    center = element.law.ppf(0.5) if element.law else np.median(element.draws)
    mean, values = np.nan, None
    if _has_exponential_moment(element, -a):
        mean, values = _mean(element, lambda x: np.expm1(-a * (x - center)), np.nan)
    if np.isnan(mean):
        raise _refusal(element, loss, _too_heavy(f"the mean of exp({-a:g} * value)"))
    return center - np.log1p(mean) / a, _error(values) / abs(a * (1 + mean))


_ACTIONS = {
    "squared": _squared,
    "absolute": _quantile,
    "pinball": _quantile,
    "relative": _relative,
    "log": _log,
    "linex": _linex,
}
