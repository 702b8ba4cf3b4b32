"""Laws whose formulas are written once, and run in NumPy or, when traced, in JAX."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution
from scipy import special

from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import is_traced, library_of
from numpyro_fiducial.numerics.roots import solve_increasing

# Points per NumPy call: each spreads over thousands of quadrature nodes.
CHUNK = 64

Formula = Callable[..., Any]


class Family(NamedTuple):
    """Tails and quantiles. Each takes the point or probability, then the shape parameters."""

    cdf: Formula
    sf: Formula
    ppf: Formula
    isf: Formula


def in_numpy(formula: Formula) -> Formula:
    """Run an elementwise formula on broadcast NumPy float64 arrays, in bounded memory."""

    def call(*arguments: ArrayLike) -> Any:
        arrays = np.broadcast_arrays(*(np.asarray(argument, float) for argument in arguments))
        columns = np.reshape(arrays, (len(arrays), arrays[0].size))
        result = np.empty(arrays[0].size)
        with np.errstate(all="ignore"):
            for start in range(0, result.size, CHUNK):
                result[start : start + CHUNK] = formula(*columns[:, start : start + CHUNK])
        return result.reshape(arrays[0].shape)[()]

    return call


def log_beta(a: Any, b: Any) -> Any:
    """The logarithm of the beta function."""
    if library_of(a) is np:
        return special.betaln(a, b)
    return jax.lax.lgamma(a) + jax.scipy.special.gammaln(b) - jax.lax.lgamma(a + b)


def student_cdf(df: Any, x: Any) -> Any:
    """Student's distribution function, with a finite derivative at zero."""
    if library_of(x) is np:
        return special.stdtr(df, x)
    near = jnp.abs(x) < 1e-4
    square = jnp.where(near, 1.0, x) ** 2
    inner = square < 1
    # The smaller of the two complementary arguments has not been rounded towards 1.
    part = jax.scipy.special.betainc(
        jnp.where(inner, 0.5, df / 2),
        jnp.where(inner, df / 2, 0.5),
        jnp.where(inner, square, df) / (df + square),
    )
    tail = jnp.where(inner, 1 - part, part) / 2
    linear = 0.5 + x * jnp.exp(-log_beta(df / 2, 0.5)) / jnp.sqrt(df)
    return jnp.where(near, linear, jnp.where(x < 0, tail, 1 - tail))


def beta_nodes(a: Any, b: Any, count: int, further: tuple[Any, Any] = (0, 0)) -> tuple[Any, Any]:
    """Log odds and log weights, along a new last axis, for averaging over Beta(a, b).

    The trapezoid rule converges geometrically in the log odds. `further` extends the grid to the
    left and right, for an integrand whose mass lies out in the beta law's tails.
    """
    xp = library_of(a)

    def reach(rate: Any, extra: Any) -> Any:
        def at_depth(depth: float) -> Any:
            return depth / rate + xp.sqrt(2 * depth * (1 / a + 1 / b))

        return xp.minimum(at_depth(40.0) + extra, at_depth(750.0))[..., None]

    left, right = reach(a, further[0]), reach(b, further[1])
    odds = xp.log(a / b)[..., None] - left + (left + right) * xp.linspace(0.0, 1.0, count)
    weights = -a[..., None] * xp.logaddexp(0, -odds) - b[..., None] * xp.logaddexp(0, odds)
    weights -= weights.max(-1, keepdims=True)
    return odds, weights - xp.log(xp.exp(weights).sum(-1, keepdims=True))


def lower_quantile(cdf: Formula, q: Any, start: Any, step: Any, *shape: Any) -> Any:
    """Invert `cdf` over the real line for 0 <= q <= 1/2, searching in `step`s from `start`."""
    xp = library_of(q)
    target = xp.log(xp.where(q > 0, q, 0.5))

    # On these scales even a Cauchy tail is nearly a straight line.
    def gap(point: Any, target: Any, start: Any, step: Any, *shape: Any) -> Any:
        tail = cdf(start + step * xp.sinh(point), *shape)
        return xp.log(xp.maximum(tail, xp.finfo(tail.dtype).tiny)) - target

    arguments = (target, start, step, *shape)
    if xp is jnp:
        tolerance = 64 * jnp.finfo(q.dtype).eps
        root = solve_increasing(lambda x: gap(x, *arguments), jnp.zeros_like(q), atol=tolerance)
    else:
        from scipy.optimize import elementwise

        bracket = elementwise.bracket_root(gap, -2.0, 1.0, args=arguments).bracket
        root = elementwise.find_root(gap, bracket, args=arguments, tolerances={"xatol": 1e-14}).x
    return xp.where(q > 0, start + step * xp.sinh(root), xp.where(q == 0, -xp.inf, xp.nan))


class ExactDistribution(Distribution):
    """A NumPyro distribution that answers concrete inputs in NumPy float64.

    Under `jit`, `vmap` or `grad` the same formulas run in JAX at the caller's precision.
    """

    family: ClassVar[Family]
    log_density: ClassVar[Formula]

    def __init__(self, *parameters: Any, validate_args: bool | None) -> None:
        for (name, constraint), value in zip(self.arg_constraints.items(), parameters, strict=True):
            if not is_traced(value):
                value = np.array(value, float)[()]
                if validate_args is not False and not np.all(constraint(value) & (value < np.inf)):
                    raise FiducialError(
                        f"`{name}` of `{type(self).__name__}` must be finite and in {constraint};"
                        f" got {value}."
                    )
            setattr(self, name, value)
        batch_shape = np.broadcast_shapes(*map(np.shape, self._parameters))
        super().__init__(batch_shape, validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Any:
        """The log density, which is -inf outside the support."""
        return self._evaluate(type(self).log_density, value)

    def cdf(self, value: ArrayLike) -> Any:
        """The probability below `value`."""
        return self._evaluate(self.family.cdf, value)

    def sf(self, value: ArrayLike) -> Any:
        """The probability above `value`, accurate where ``1 - cdf`` would round to zero."""
        return self._evaluate(self.family.sf, value)

    def icdf(self, q: ArrayLike) -> Any:
        """The quantile function."""
        return self._evaluate(self.family.ppf, q)

    @property
    def _parameters(self) -> list[Any]:
        return [getattr(self, name) for name in self.arg_constraints]

    def _evaluate(self, formula: Formula, value: Any) -> Any:
        arguments = [value, *self._parameters]
        if not is_traced(arguments):
            return in_numpy(formula)(*arguments)
        return formula(*jnp.broadcast_arrays(*(jnp.array(each, float) for each in arguments)))
