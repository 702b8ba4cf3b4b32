"""The Behrens-Fisher law: a Student law for each variance ratio, mixed over that ratio."""

from typing import Any, ClassVar

import jax
from numpy.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_fiducial.distributions.formulas import (
    ExactDistribution,
    Family,
    beta_nodes,
    log_beta,
    lower_quantile,
    student_cdf,
)
from numpyro_fiducial.numerics.arrays import library_of

NODES = 1024


def _mixture(x: Any, se1: Any, se2: Any, df1: Any, df2: Any) -> tuple[Any, Any, Any]:
    """Degrees of freedom, log scales and log weights of the Student laws that matter at `x`."""
    xp = library_of(x)
    first, second = xp.log(df1) + 2 * xp.log(se1), xp.log(df2) + 2 * xp.log(se2)
    size = 2 * xp.log(xp.abs(x) + xp.minimum(se1, se2))
    further = xp.logaddexp(0, size - first), xp.logaddexp(0, size - second)
    odds, weights = beta_nodes(df1 / 2, df2 / 2, NODES, further)
    df = (df1 + df2)[..., None]
    spread = xp.logaddexp(first[..., None] - odds, second[..., None]) + xp.logaddexp(0, odds)
    return df, (spread - xp.log(df)) / 2, weights


def _log_density(x: Any, *shape: Any) -> Any:
    xp = library_of(x)
    df, log_scale, weights = _mixture(x, *shape)
    standard = x[..., None] * xp.exp(-log_scale)
    terms = weights - log_scale - (df + 1) / 2 * xp.log1p(standard**2 / df)
    terms -= log_beta(df / 2, 0.5) + xp.log(df) / 2
    top = terms.max(-1)
    return xp.where(xp.isinf(x), -xp.inf, top + xp.log(xp.exp(terms - top[..., None]).sum(-1)))


def _cdf(x: Any, *shape: Any) -> Any:
    xp = library_of(x)
    df, log_scale, weights = _mixture(x, *shape)
    negative = xp.where(x > 0, -x, x)[..., None]
    tail = (xp.exp(weights) * student_cdf(df, negative * xp.exp(-log_scale))).sum(-1)
    tail = xp.where(xp.isinf(x), 0.0, tail)
    return xp.where(x > 0, 1 - tail, tail)


def _ppf(q: Any, se1: Any, se2: Any, df1: Any, df2: Any) -> Any:
    xp = library_of(q)
    tail = xp.where(q > 0.5, 1 - q, q)
    lower = lower_quantile(_cdf, tail, xp.zeros_like(q), se1 + se2, se1, se2, df1, df2)
    return xp.where(q > 0.5, -lower, lower)


class BehrensFisher(ExactDistribution):
    """The law of ``se1 * T1 - se2 * T2`` for independent Student variables.

    It is the fiducial law of a difference of two normal means, less the observed difference.

    Parameters
    ----------
    se1, se2
        The standard errors of the two means.
    df1, df2
        Their degrees of freedom, at least 0.5: one less than each sample's size.

    Examples
    --------
    >>> BehrensFisher(1.0, 1.0, 6, 6).icdf([0.95, 0.975]).round(4)
    array([2.7912, 3.4449])
    """

    arg_constraints: ClassVar = {
        "se1": constraints.positive,
        "se2": constraints.positive,
        "df1": constraints.greater_than_eq(0.5),
        "df2": constraints.greater_than_eq(0.5),
    }
    support = constraints.real
    family = Family(
        cdf=_cdf,
        sf=lambda x, *shape: _cdf(-x, *shape),
        ppf=_ppf,
        isf=lambda q, *shape: -_ppf(q, *shape),
    )
    log_density = _log_density

    def __init__(
        self,
        se1: ArrayLike,
        se2: ArrayLike,
        df1: ArrayLike,
        df2: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(se1, se2, df1, df2, validate_args=validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw the two Student variables."""
        shape = sample_shape + self.batch_shape
        first, second = jax.random.split(key)
        t1, t2 = jax.random.t(first, self.df1, shape), jax.random.t(second, self.df2, shape)
        return self.se1 * t1 - self.se2 * t2
