"""The generalised extreme value and generalised Pareto distributions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from numpyro_fiducial.distributions.logspace import as_real, expm1_ratio, log1p_ratio


def bend(w: Array, shape: ArrayLike) -> Array:
    """Map the law of shape 0 to the one of a given shape: (exp(shape * w) - 1) / shape."""
    shape, infinite = as_real(shape), jnp.isinf(w)
    bounded = infinite & (shape * jnp.sign(w) < 0)
    end = jnp.where(bounded, -1 / jnp.where(bounded, shape, 1.0), w)
    w = jnp.where(infinite, 0.0, w)
    return jnp.where(infinite, end, w * expm1_ratio(shape * w))


def unbend(z: Array, shape: ArrayLike) -> Array:
    """Invert `bend`; beyond its range the result is infinite."""
    shape = as_real(shape)
    outside = jnp.isinf(z) | (shape * z <= -1)
    inner = jnp.where(outside, 0.0, z)
    end = jnp.where(z > 0, jnp.inf, -jnp.inf)
    return jnp.where(outside, end, inner * log1p_ratio(shape * inner))


class _BentLaw(Distribution):
    """The law of loc + scale * bend(w, shape), for a w that has no parameters."""

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "tail_index": constraints.real,
    }
    reparametrized_params: ClassVar[list[str]] = ["loc", "scale", "tail_index"]
    # The true ends move with the parameters and may be infinite, which `biject_to` cannot take.
    support = constraints.real

    def __init__(
        self,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        shape: ArrayLike = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.loc, self.scale, self.tail_index = promote_shapes(loc, scale, shape)
        batch_shape = jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(scale), jnp.shape(shape))
        super().__init__(batch_shape, validate_args=validate_args)

    def log_prob(self, value: ArrayLike) -> Array:
        """Return the log density, which is -inf outside the support."""
        w = self._to_noise(value)
        outside = jnp.isinf(w)
        w = jnp.where(outside, 0.0, w)
        density = self._noise_log_prob(w) - self.tail_index * w - jnp.log(self.scale)
        return jnp.where(outside, -jnp.inf, density)

    def _noise_log_prob(self, w: Array) -> Array:
        raise NotImplementedError

    def _to_noise(self, value: ArrayLike) -> Array:
        return unbend((as_real(value) - self.loc) / self.scale, self.tail_index)

    def _from_noise(self, w: Array) -> Array:
        return self.loc + self.scale * bend(w, self.tail_index)


class GEV(_BentLaw):
    """The generalised extreme value law, with CDF exp(-(1 + shape * z) ** (-1 / shape)).

    Parameters
    ----------
    loc, scale
        They standardise a value x to z = (x - loc) / scale.
    shape
        Positive for a heavy upper tail, 0 for the Gumbel law, negative for a bounded one. It is
        minus the `c` of `scipy.stats.genextreme`, and is kept as the attribute `tail_index`.
    """

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw values of shape `sample_shape + batch_shape`."""
        return self._from_noise(jax.random.gumbel(key, sample_shape + self.batch_shape))

    def cdf(self, value: ArrayLike) -> Array:
        """Return the probability of `value` or less."""
        w = self._to_noise(value)
        below = jnp.isneginf(w)
        return jnp.where(below, 0.0, jnp.exp(-jnp.exp(-jnp.where(below, 0.0, w))))

    def icdf(self, q: ArrayLike) -> Array:
        """Return the quantile at probability `q`."""
        return self._from_noise(-jnp.log(-jnp.log(as_real(q))))

    def _noise_log_prob(self, w: Array) -> Array:
        return -w - jnp.exp(-w)


class GeneralizedPareto(_BentLaw):
    """The generalised Pareto law, with survival function (1 + shape * z) ** (-1 / shape).

    Parameters
    ----------
    loc, scale
        They standardise a value x, no less than the threshold `loc`, to z = (x - loc) / scale.
    shape
        Positive for a heavy upper tail, 0 for the exponential law, negative for a bounded one.
        It is the `c` of `scipy.stats.genpareto`, and is kept as the attribute `tail_index`.
    """

    @property
    def support(self) -> constraints.Constraint:
        """The values from the threshold up; a negative shape leaves out the largest."""
        return constraints.greater_than_eq(self.loc)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw values of shape `sample_shape + batch_shape`."""
        return self._from_noise(jax.random.exponential(key, sample_shape + self.batch_shape))

    def cdf(self, value: ArrayLike) -> Array:
        """Return the probability of `value` or less."""
        w = self._to_noise(value)
        return -jnp.expm1(-jnp.where(w < 0, 0.0, w))

    def icdf(self, q: ArrayLike) -> Array:
        """Return the quantile at probability `q`."""
        return self._from_noise(-jnp.log1p(-as_real(q)))

    def _noise_log_prob(self, w: Array) -> Array:
        return jnp.where(w < 0, -jnp.inf, -w)
