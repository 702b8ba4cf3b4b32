"""The fiducial law of a binormal correlation (Taraldsen & Lindqvist, equations 1 and 18).

The formulas work in z = atanh(rho), where the density is smooth and nothing cancels.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike
from numpyro.distributions import constraints
from scipy import special

from numpyro_fiducial.distributions.formulas import (
    ExactDistribution,
    Family,
    beta_nodes,
    log_beta,
    lower_quantile,
)
from numpyro_fiducial.numerics.arrays import library_of

NODES = 160
TERMS = 20


@functools.cache
def _legendre() -> tuple[np.ndarray, np.ndarray]:
    """Callers copy these, as JAX ties an array to the precision in which it first meets it."""
    return special.roots_sh_legendre(NODES)


def _log_cosh(x: Any) -> Any:
    return library_of(x).logaddexp(x, -x) - np.log(2).item()


def _hypergeometric(rest: Any, n: Any) -> Any:
    """2F1(3/2, -1/2; n - 1/2; 1 - rest), where `rest` has one more axis than `n`.

    JAX's own fails at large n. Euler's integral gives it at a few points, and a Chebyshev series
    in the square root of `rest`, in which it is smooth, gives it everywhere else.
    """
    xp = library_of(rest)
    odds, weights = beta_nodes(xp.full_like(n, 1.5), n - 2, NODES)
    points = chebyshev.chebpts1(TERMS)
    share, other = (xp.exp(-xp.logaddexp(0, sign * odds))[..., None] for sign in (-1, 1))
    values = xp.exp(weights)[..., None, :] @ xp.sqrt(other + share * (points + 1) ** 2 / 4)
    series = values @ chebyshev.chebvander(points, TERMS - 1) * (2 / TERMS)
    x, total, previous = 2 * xp.sqrt(rest) - 1, 0.0, 0.0
    for degree in range(TERMS - 1, 0, -1):
        total, previous = series[..., degree] + 2 * x * total - previous, total
    return series[..., 0] / 2 + x * total - previous


def _log_density_of_z(z: Any, centre: Any, n: Any) -> Any:
    """`z` has one more axis than `centre`, which is atanh(r), and `n`."""
    xp, df = library_of(z), n[..., None] - 1
    apart, own, given = map(_log_cosh, (z - centre[..., None], z, centre[..., None]))
    hypergeometric = _hypergeometric(xp.exp(apart - own - given) / 2, n)
    return (
        (0.5 - df) * apart
        + (given - own) / 2
        + xp.log(hypergeometric / 2**0.5)
        - log_beta(df + 0.5, 0.5)
    )


def _cdf_of_z(z: Any, centre: Any, n: Any) -> Any:
    """Integrate the smaller tail, out to where the density has fallen by 16 decades."""
    xp = library_of(z)
    outward = xp.where(z > centre, 1.0, -1.0)
    distance = outward * (z - centre)
    log_end = _log_cosh(distance) + 37 / (n - 2)
    length = log_end + xp.log1p(xp.sqrt(-xp.expm1(-2 * log_end))) - distance
    nodes, weights = map(np.array, _legendre())
    points = z[..., None] + (outward * length)[..., None] * nodes
    tail = length * (xp.exp(_log_density_of_z(points, centre, n)) @ weights)
    return xp.where(z > centre, 1 - tail, tail)


def _log_density(rho: Any, r: Any, n: Any) -> Any:
    xp = library_of(rho)
    outside = xp.abs(rho) >= 1
    z = xp.arctanh(xp.where(outside, 0.0, rho))
    density = _log_density_of_z(z[..., None], xp.arctanh(r), n)[..., 0] + 2 * _log_cosh(z)
    return xp.where(outside, -xp.inf, density)


def _cdf(rho: Any, r: Any, n: Any) -> Any:
    xp = library_of(rho)
    outside = xp.abs(rho) >= 1
    below = _cdf_of_z(xp.arctanh(xp.where(outside, 0.0, rho)), xp.arctanh(r), n)
    return xp.where(outside, rho > 0, below)


def _ppf(q: Any, r: Any, n: Any) -> Any:
    xp = library_of(q)
    side = xp.where(q > 0.5, -1.0, 1.0)
    centre = side * xp.arctanh(r)
    z = lower_quantile(_cdf_of_z, xp.where(q > 0.5, 1 - q, q), centre, n**-0.5, centre, n)
    return side * xp.tanh(z)


def solve_elfving(r: Any, m1: Any, m2: Any, m3: Any) -> Any:
    """The correlation that turns the noise m into `r` (equation 18)."""
    numerator = m3 + jnp.sqrt(m2) * r / jnp.sqrt((1 - r) * (1 + r))
    return numerator / jnp.sqrt(m1 + numerator**2)


class Correlation(ExactDistribution):
    """The fiducial law of the correlation of a binormal population.

    Parameters
    ----------
    r
        The sample correlation, strictly between -1 and 1.
    n
        The number of points, at least 3.

    Examples
    --------
    >>> Correlation(0.98489289, 4).icdf([0.05, 0.5]).round(5)
    array([0.67378, 0.97475])
    """

    arg_constraints: ClassVar = {
        "r": constraints.open_interval(-1.0, 1.0),
        "n": constraints.greater_than_eq(3),
    }
    support = constraints.interval(-1.0, 1.0)
    family = Family(
        cdf=_cdf,
        sf=lambda rho, r, n: _cdf(-rho, -r, n),
        ppf=_ppf,
        isf=lambda q, r, n: -_ppf(q, -r, n),
    )
    log_density = _log_density

    def __init__(self, r: ArrayLike, n: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__(r, n, validate_args=validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw by solving Elfving's equation."""
        shape = sample_shape + self.batch_shape
        first, second, third = jax.random.split(key, 3)
        m1 = jax.random.chisquare(first, self.n - 1, shape)
        m2 = jax.random.chisquare(second, self.n - 2, shape)
        return solve_elfving(self.r, m1, m2, jax.random.normal(third, shape))
