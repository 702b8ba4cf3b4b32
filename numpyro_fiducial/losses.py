"""Losses whose best action has a closed form. Each is a function ``loss(value, action)``."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_probability
from numpyro_fiducial.numerics.arrays import library_of

__all__ = ["Loss", "absolute", "linex", "log", "pinball", "relative", "resolve", "squared"]


@dataclass(frozen=True)
class Loss:
    """A named loss. Calling it works element by element, on NumPy and on JAX arrays."""

    name: str
    formula: Callable[..., Any] = field(compare=False)
    parameters: tuple[float, ...] = ()

    def __call__(self, value: Any, action: Any) -> Any:
        return self.formula(library_of(value, action), value, action, *self.parameters)

    def __repr__(self) -> str:
        return self.name + "".join(f"({parameter:g})" for parameter in self.parameters)


def _squared(xp: Any, value: Any, action: Any) -> Any:
    return abs(action - value) ** 2


def _absolute(xp: Any, value: Any, action: Any) -> Any:
    return abs(action - value)


def _relative(xp: Any, value: Any, action: Any) -> Any:
    return (action / value - 1) ** 2


def _log(xp: Any, value: Any, action: Any) -> Any:
    return (xp.log(action) - xp.log(value)) ** 2


def _pinball(xp: Any, value: Any, action: Any, q: float) -> Any:
    return xp.maximum(q * (value - action), (1 - q) * (action - value))


def _linex(xp: Any, value: Any, action: Any, a: float) -> Any:
    error = a * (action - value)
    return xp.expm1(error) - error


squared = Loss("squared", _squared)
"""``|action - value|^2``. The best action is the mean."""

absolute = Loss("absolute", _absolute)
"""``|action - value|``. The best action is the median."""

relative = Loss("relative", _relative)
"""``(action / value - 1)^2``. The best action is ``E[1 / value] / E[1 / value^2]``."""

log = Loss("log", _log)
"""``(ln action - ln value)^2``. The best action is the geometric mean."""


def pinball(q: float) -> Loss:
    """Each unit too low costs `q`, and each unit too high ``1 - q``.

    The best action is the `q` quantile.
    """
    return Loss("pinball", _pinball, (check_probability("q", q),))


def linex(a: float) -> Loss:
    """``exp(a e) - a e - 1`` for the error ``e = action - value``.

    With positive `a`, too high an action costs exponentially and too low a one linearly. The best
    action is ``-ln E[exp(-a value)] / a``.
    """
    if not isinstance(a, numbers.Real) or a == 0 or not math.isfinite(a):
        raise FiducialError(f"LINEX loss needs a finite, nonzero number `a`, but got {a!r}.")
    return Loss("linex", _linex, (float(a),))


def resolve(loss: Any) -> Callable[..., Any]:
    """The function that a `loss=` argument stands for."""
    named = {known.name: known for known in (squared, absolute, relative, log)}
    if isinstance(loss, str) and loss in named:
        return named[loss]
    if not callable(loss) or loss in (pinball, linex):
        raise FiducialError(
            f"`loss` must be one of {list(named)}, `nf.losses.pinball(q)`, `nf.losses.linex(a)` "
            f"or a function `loss(value, action)`, but is {loss!r:.60}."
        )
    return loss  # type: ignore[no-any-return]
