"""The curve of each standard law that `standard.decompose` can end at."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid, sigmoid, softplus
from jax.scipy.special import erf, erfc, erfinv, ndtri

from numpyro_fiducial.distributions.curves import (
    Curve,
    mapped,
    solved,
    symmetric,
    truncated,
    within,
)
from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto, bend, unbend
from numpyro_fiducial.distributions.logspace import (
    LOG_2,
    LOG_2PI,
    NEGLIGIBLE,
    Tails,
    as_real,
    expm1_ratio,
    from_smaller,
    log_complement,
    log_expm1,
    log_softplus,
    log_weighted_sum,
    swap_where,
)
from numpyro_fiducial.distributions.special import beta_tails, gamma_tails, student_tails
from numpyro_fiducial.distributions.standard import EXP, NEGATE, SIGMOID, Step, divided

# Roughly the standard deviations of a normal law per unit of logit, for first guesses.
_DEVIATIONS_PER_LOGIT = 0.6
_SQRT_2 = math.sqrt(2)


def _far_normal(z: Array) -> tuple[Array, Array]:
    """Return the log survival function and the hazard from 10 up, by Laplace's fraction."""
    hazard = z
    for k in range(12, 0, -1):
        hazard = z + k / hazard
    return -(z * z + LOG_2PI) / 2 - jnp.log(hazard), hazard


def _normal_upper(z: Array) -> Array:
    # The derivatives of JAX's log_ndtr cancel to nothing in the far tail.
    far = z > 10
    near = jnp.log(erfc(jnp.where(far, 0.0, z) / _SQRT_2) / 2)
    return jnp.where(far, _far_normal(jnp.where(far, z, 10.0))[0], near)


def _normal_upper_quantile(log_p: Array) -> Array:
    far = log_p < NEGLIGIBLE
    target = jnp.where(far & jnp.isfinite(log_p), log_p, NEGLIGIBLE)
    z = jnp.sqrt(-2 * target - jnp.log(-2 * target) - LOG_2PI)
    for _ in range(2):
        value, hazard = _far_normal(z)
        z += (value - target) / hazard
    near = -ndtri(jnp.exp(jnp.where(far, -1.0, log_p)))
    return jnp.where(jnp.isneginf(log_p), jnp.inf, jnp.where(far, z, near))


def _half_normal_tails(x: Array) -> Tails:
    return from_smaller(jnp.log(erf(x / _SQRT_2)), LOG_2 + _normal_upper(x))


def _half_normal_quantile(w: Array) -> Array:
    lower = _SQRT_2 * erfinv(sigmoid(jnp.where(w < 0, w, 0.0)))
    return jnp.where(w < 0, lower, _normal_upper_quantile(log_sigmoid(-w) - LOG_2))


def _near_identity(function: Callable[[Array], Array], log_x: Array) -> Array:
    """Take log(function(x)) for a function that is close to x near 0, even if x underflows."""
    far = log_x < NEGLIGIBLE / 2
    near = jnp.log(function(jnp.exp(jnp.where(far, 0.0, log_x))))
    return jnp.where(far, log_x, near)


def _gumbel_tails(x: Array) -> Tails:
    far = x > -NEGLIGIBLE
    log_cdf = -jnp.exp(-jnp.maximum(x, 1 - math.log(jnp.finfo(x.dtype).max)))
    return log_cdf, jnp.where(far, -x, log_complement(jnp.where(far, -1.0, log_cdf)))


NORMAL = symmetric(_normal_upper, _normal_upper_quantile)
HALF_NORMAL = Curve(within(_half_normal_tails, 0.0), _half_normal_quantile)
LAPLACE = symmetric(lambda x: -x - LOG_2, lambda log_p: -log_p - LOG_2)
CAUCHY = symmetric(
    lambda x: jnp.log(jnp.arctan2(1.0, x) / math.pi),
    lambda log_p: 1 / jnp.tan(math.pi * jnp.exp(log_p)),
)
SOFT_LAPLACE = symmetric(
    lambda x: _near_identity(jnp.arctan, -x) - math.log(math.pi / 2),
    lambda log_p: -_near_identity(jnp.tan, log_p + math.log(math.pi / 2)),
)
LOGISTIC = Curve(within(lambda x: (log_sigmoid(x), log_sigmoid(-x))), lambda w: w)
GUMBEL = Curve(within(_gumbel_tails), lambda w: -log_softplus(-w))
EXPONENTIAL = Curve(within(lambda x: (log_complement(-x), -x), 0.0), softplus)
UNIFORM = Curve(within(lambda x: (jnp.log(x), jnp.log1p(-x)), 0.0, 1.0), sigmoid)
_INVERSE_SQUARE = Step(lambda w: w**-2, jax.lax.rsqrt, low=0.0, sign=-1.0)
_SOFTPLUS = Step(softplus, log_expm1, low=0.0)


def _log_gamma(law: Any) -> Curve:
    a = as_real(law.concentration)

    def start(w: Array) -> Array:
        spread = _DEVIATIONS_PER_LOGIT * w / jnp.sqrt(a)
        return jnp.log(a) + jnp.minimum(spread, jnp.log1p(jnp.abs(spread)))

    return solved(within(lambda log_x: gamma_tails(a, log_x)), start)


def _beta(law: Any) -> Curve:
    a, b = as_real(law.concentration1), as_real(law.concentration0)
    log_odds = solved(
        within(lambda s: beta_tails(a, b, s)),
        lambda w: jnp.log(a / b) + _DEVIATIONS_PER_LOGIT * w * jnp.sqrt(1 / a + 1 / b),
    )
    return mapped(log_odds, SIGMOID._replace(forward=sigmoid))


def _student(law: Any) -> Curve:
    return solved(
        within(lambda t: student_tails(as_real(law.df), t)),
        lambda w: jnp.arcsinh(_DEVIATIONS_PER_LOGIT * w),
        jnp.sinh,
    )


def _two_exponentials(mass_below: Array, rate_below: Array, rate_above: Array) -> Curve:
    """Join two exponential tails at 0."""
    log_below, log_above = jnp.log(mass_below), jnp.log1p(-mass_below)

    def tails(x: Array) -> Tails:
        outer = jnp.where(x > 0, log_above - rate_above * x, log_below + rate_below * x)
        return swap_where(x > 0, outer, log_complement(outer))

    def quantile(w: Array) -> Array:
        above = (log_above - log_sigmoid(-w)) / rate_above
        return jnp.where(above > 0, above, (log_sigmoid(w) - log_below) / rate_below)

    return Curve(within(tails), quantile)


def _asymmetric_laplace(law: Any) -> Curve:
    k = as_real(law.asymmetry)
    return _two_exponentials(k**2 / (1 + k**2), 1 / k, k)


def _quantile_laplace(law: Any) -> Curve:
    q = as_real(law.quantile)
    return _two_exponentials(q, 1 - q, q)


def _bent(curve: Curve, law: Any) -> Curve:
    return mapped(
        curve, Step(lambda w: bend(w, law.tail_index), lambda z: unbend(z, law.tail_index))
    )


def _power_of_sf(curve: Curve, power: Any) -> Curve:
    """Raise a survival function to a power, by shifting the log of its cumulative hazard."""
    log_power = jnp.log(as_real(power))

    def tails(x: Array) -> Tails:
        log_cdf, log_sf = curve.tails(x)
        return _gumbel_tails(-log_softplus(log_cdf - log_sf) - log_power)[::-1]

    def quantile(w: Array) -> Array:
        log_sf, log_cdf = _gumbel_tails(log_power - log_softplus(w))
        return jnp.where(jnp.isinf(w), curve.quantile(w), curve.quantile(log_cdf - log_sf))

    return Curve(tails, quantile)


def _kumaraswamy(law: Any) -> Curve:
    # -log(x) is exponential with rate concentration1 when concentration0 is 1.
    log_x = mapped(EXPONENTIAL, divided(law.concentration1), NEGATE)
    raised = _power_of_sf(log_x, law.concentration0)
    return mapped(Curve(within(raised.tails, high=0.0), raised.quantile), EXP._replace(high=1.0))


def _dagum(law: Any) -> Curve:
    raised = _power_of_sf(LOGISTIC, law.concentration)
    return mapped(raised, NEGATE, EXP)


def _gompertz(law: Any) -> Curve:
    shift = jnp.log(as_real(law.concentration))
    return mapped(GUMBEL, NEGATE, Step(lambda w: w - shift, lambda x: x + shift), _SOFTPLUS)


def _power_law(law: Any) -> Curve:
    power, low, high = as_real(law.alpha) + 1, as_real(law.low), as_real(law.high)

    def log_span(start: Array, end: Array) -> Array:
        """Integrate (x / end) ** power over log(x); a start of 0 acts as a very small one."""
        safe = jnp.where(start > 0, start, end / 2)
        width = jnp.where(start > 0, jnp.log1p((end - safe) / safe), 1e8)
        size = jnp.where(power > 0, power, -power) * width
        return jnp.log(width * expm1_ratio(-size)) + jnp.where(power > 0, 0.0, size)

    def tails(x: Array) -> Tails:
        total = log_span(low, high)
        log_cdf = log_span(low, x) + power * jnp.log(x / high) - total
        return from_smaller(log_cdf, log_span(x, high) - total)

    return solved(within(tails, low, high), to_support=lambda s: low + (high - low) * sigmoid(s))


def _polya_gamma(law: Any) -> Curve:
    """Integrate NumPyro's alternating series of Levy densities term by term."""
    terms = np.arange(law.num_log_prob_terms)

    def tails(x: Array) -> Tails:
        log_terms = _normal_upper(jax.lax.rsqrt(x)[..., None] * (terms + 0.5))
        log_cdf = log_weighted_sum(log_terms, 4 * (-1.0) ** terms)
        return log_cdf, log_complement(log_cdf)

    end = law.truncation_point
    series = solved(within(tails, 0.0, 2 * end), to_support=jnp.exp)
    return truncated(series, law.log_prob, 0.0, end)


def _von_mises(law: Any) -> Curve:
    """Integrate from -pi, by Gauss-Legendre over each half turn, where the density is monotone."""
    kappa = as_real(law.concentration)[..., None]
    loc = (as_real(law.loc) + math.pi) % (2 * math.pi) - math.pi
    nodes, weights = np.polynomial.legendre.leggauss(32)
    modes, sides = np.array([-2.0, 0, 0, 2]) * math.pi, np.array([1.0, -1, 1, -1])

    def log_mass(start: Any, end: Any) -> Array:
        def angle_from_mode(x: Any) -> Array:
            # A point on a joint belongs to one half turn only, so that it is counted once.
            angle, left = (x - loc)[..., None], modes + math.pi * (sides - 1) / 2
            right = left + math.pi
            inside = jnp.where(angle < left, left, jnp.where(angle >= right, right, angle))
            return sides * (inside - modes)

        near, far = swap_where(sides < 0, angle_from_mode(start), angle_from_mode(end))
        # Stop where the density has become negligible, so that the nodes resolve a sharp peak.
        level = jnp.sin(near / 2) ** 2 - NEGLIGIBLE / (2 * kappa)
        reach = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(jax.lax.stop_gradient(level), 1.0)))
        width = jnp.where((level < 1) & (far > reach), reach, far) - near
        angles = near[..., None] + width[..., None] * (nodes + 1) / 2
        log_terms = -2 * kappa[..., None] * jnp.sin(angles / 2) ** 2
        # An empty half turn is kept only where it touches the interval.
        touching = (angle_from_mode(start - 1e-6) != angle_from_mode(end + 1e-6))[..., None]
        log_terms = jnp.where(touching, log_terms, -jnp.inf)
        flat = (*log_terms.shape[:-2], -1)
        return log_weighted_sum(log_terms.reshape(flat), (width[..., None] * weights).reshape(flat))

    def tails(x: Array) -> Tails:
        log_odds = log_mass(-math.pi, x) - log_mass(x, math.pi)
        return log_sigmoid(log_odds), log_sigmoid(-log_odds)

    return solved(within(tails, -math.pi, math.pi), to_support=lambda s: math.pi * jnp.tanh(s))


CURVES: dict[type, Callable[[Any], Curve]] = {
    dist.Normal: lambda law: NORMAL,
    dist.Cauchy: lambda law: CAUCHY,
    dist.Laplace: lambda law: LAPLACE,
    dist.SoftLaplace: lambda law: SOFT_LAPLACE,
    dist.Logistic: lambda law: LOGISTIC,
    dist.Gumbel: lambda law: GUMBEL,
    dist.Exponential: lambda law: EXPONENTIAL,
    dist.Uniform: lambda law: UNIFORM,
    dist.HalfNormal: lambda law: HALF_NORMAL,
    dist.HalfCauchy: lambda law: mapped(SOFT_LAPLACE, EXP),
    dist.Levy: lambda law: mapped(HALF_NORMAL, _INVERSE_SQUARE),
    dist.Gamma: lambda law: mapped(_log_gamma(law), EXP),
    dist.InverseGamma: lambda law: mapped(_log_gamma(law), NEGATE, EXP),
    dist.Beta: _beta,
    dist.StudentT: _student,
    dist.AsymmetricLaplace: _asymmetric_laplace,
    dist.AsymmetricLaplaceQuantile: _quantile_laplace,
    dist.Gompertz: _gompertz,
    dist.Kumaraswamy: _kumaraswamy,
    dist.Dagum: _dagum,
    dist.DoublyTruncatedPowerLaw: _power_law,
    dist.TruncatedPolyaGamma: _polya_gamma,
    dist.VonMises: _von_mises,
    GEV: lambda law: _bent(GUMBEL, law),
    GeneralizedPareto: lambda law: _bent(EXPONENTIAL, law),
}
