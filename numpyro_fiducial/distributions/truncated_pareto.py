"""The fiducial law of the scaled uniform model (Taraldsen & Lindqvist, equation 24).

The formulas use ratios to the ends, so a large index or a narrow support costs no accuracy.
"""

from typing import Any, ClassVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fiducial.distributions.formulas import ExactDistribution, Family
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import library_of


def _log_ratio(larger: Any, smaller: Any) -> Any:
    return library_of(larger).log1p((larger - smaller) / smaller)


def _mass(index: Any, low: Any, high: Any) -> Any:
    """The mass below `high` of the untruncated law that starts at `low`."""
    return -library_of(index).expm1(-index * _log_ratio(high, low))


def _log_density(x: Any, index: Any, low: Any, high: Any) -> Any:
    xp = library_of(x)
    outside = (x < low) | (x > high)
    constant = xp.log(index / low) - xp.log(_mass(index, low, high))
    density = constant - (index + 1) * _log_ratio(xp.where(outside, low, x), low)
    return xp.where(outside, -xp.inf, density)


def _cdf(x: Any, index: Any, low: Any, high: Any) -> Any:
    return _mass(index, low, library_of(x).clip(x, low, high)) / _mass(index, low, high)


def _sf(x: Any, index: Any, low: Any, high: Any) -> Any:
    xp = library_of(x)
    x = xp.clip(x, low, high)
    return xp.exp(-index * _log_ratio(x, low)) * _mass(index, x, high) / _mass(index, low, high)


def _quantile(below: Any, above: Any, index: Any, low: Any, high: Any) -> Any:
    xp = library_of(below)
    mass, beyond = _mass(index, low, high), xp.exp(-index * _log_ratio(high, low))
    log_rest = xp.where(below * mass < 0.5, xp.log1p(-below * mass), xp.log(beyond + above * mass))
    point = xp.minimum(low * xp.exp(-log_rest / index), high)
    return xp.where((below < 0) | (above < 0), xp.nan, point)


def _mean_power(power: Any, index: Any, low: Any, high: Any) -> Any:
    xp = library_of(power)
    rate = xp.where(index == power, 1.0, index - power)
    integral = xp.where(index == power, _log_ratio(high, low), _mass(rate, low, high) / rate)
    return low**power * index * integral / _mass(index, low, high)


class TruncatedPareto(ExactDistribution):
    """The law with density proportional to ``x ** (-index - 1)`` between `low` and `high`.

    For a sample of size n from ``theta * Uniform(1 - k, 1 + k)``, the fiducial law of theta
    has ``index = n``, ``low = max(y) / (1 + k)`` and ``high = min(y) / (1 - k)``.

    Examples
    --------
    >>> TruncatedPareto(5, 2.6 / 1.5, 1.4 / 0.5).icdf([0.025, 0.975]).round(4)
    array([1.7413, 2.6778])
    """

    arg_constraints: ClassVar = dict.fromkeys(("index", "low", "high"), constraints.positive)
    family = Family(
        cdf=_cdf,
        sf=_sf,
        ppf=lambda q, *shape: _quantile(q, 1 - q, *shape),
        isf=lambda q, *shape: _quantile(1 - q, q, *shape),
    )
    log_density = _log_density

    def __init__(
        self,
        index: ArrayLike,
        low: ArrayLike,
        high: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(index, low, high, validate_args=validate_args)
        width = self.high - self.low
        if validate_args is not False and library_of(width) is np and np.any(width <= 0):
            raise FiducialError(f"`TruncatedPareto` needs `low` < `high`; got {low!s}, {high!s}.")

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The interval from `low` to `high`."""
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Any:
        """The best action under squared loss."""
        return self.moment(1)

    def moment(self, power: ArrayLike) -> Any:
        """The mean of ``X ** power``, for any real power."""
        return self._evaluate(_mean_power, power)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw by inverting the distribution function."""
        uniform = jax.random.uniform(key, sample_shape + self.batch_shape)
        return jax.numpy.asarray(self.icdf(uniform))
