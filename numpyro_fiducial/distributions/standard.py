"""A law as standard noise, which holds only shape parameters, and a map from it."""

import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.util import not_jax_tracer

from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto
from numpyro_fiducial.errors import FiducialError

Map = Callable[[Array], Array]


class Step(NamedTuple):
    """A monotone map onto (low, high).

    Attributes
    ----------
    inverse
        None when the map mixes elements.
    sign
        1 where it increases and -1 where it decreases.
    plain
        Whether `forward` is made of arithmetic, exp and log alone, and uses its argument once.
    """

    forward: Map
    inverse: Map | None
    low: Any = -math.inf
    high: Any = math.inf
    sign: Any = 1.0
    plain: bool = True


class Reflected(Distribution):
    """The law of `sign * W`, for a univariate W and a sign of 1 or -1."""

    pytree_data_fields = ("base_dist", "sign")

    def __init__(self, base_dist: Distribution, sign: ArrayLike = -1.0) -> None:
        self.base_dist, self.sign = base_dist, sign
        super().__init__(jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(sign)))

    @property
    def support(self) -> constraints.Constraint:
        """The mirror image of the support, or the real line if the sign is not known to be -1."""
        low, high = bounds(self.base_dist.support)
        if not is_constant(self.sign, -1) or is_constant(low, -math.inf):
            return constraints.real
        if is_constant(high, math.inf):
            return constraints.less_than(-low)
        return constraints.interval(-high, -low)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw values of shape `sample_shape + batch_shape`."""
        return self.sign * self.base_dist.expand(self.batch_shape).sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        """Return the log density."""
        return self.base_dist.log_prob(self.sign * value)


def unwrap(law: Distribution) -> tuple[Distribution, Any]:
    """Strip the wrappers of `expand`, `to_event` and `mask`.

    Returns
    -------
    law
        The law inside, with its parameters at the shapes they were given.
    mask
        True where a value counts, in a shape that broadcasts against the values; or None.
    """
    mask = None
    while isinstance(law, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        if isinstance(law, dist.MaskedDistribution) and law._mask is not True:
            own = np.asarray(False) if law._mask is False else law._mask
            own = own.reshape(own.shape + (1,) * law.event_dim)
            mask = own if mask is None else mask & own
        law = law.base_dist
    return law, mask


def split(law: Distribution) -> tuple[Distribution, Map]:
    """Write an unwrapped law as an increasing map of noise that holds only shape parameters.

    The map uses its argument once, in arithmetic, exp and log. Where the natural map decreases,
    the noise is `Reflected` instead: a Weibull law has `Reflected(Gumbel(0, 1))`. A law with no
    such form is its own noise.
    """
    standard, steps = decompose(law)
    if not all(step.plain for step in steps):
        standard, steps = law, []
    sign = math.prod(step.sign for step in steps)
    if not is_constant(sign, 1):
        sign = -1.0 if is_constant(sign, -1) else sign
        steps = [scaled(sign), *steps]
        standard = standard if type(standard) in _SYMMETRIC else Reflected(standard, sign)

    def forward(w: Array) -> Array:
        for step in steps:
            w = step.forward(w)
        return w

    return standard, forward


def decompose(law: Distribution) -> tuple[Distribution, list[Step]]:
    """Return standard noise, and the steps that take it to an unwrapped law."""
    family = family_of(law, _FAMILIES)
    return _FAMILIES[family](law) if family else (law, [])


def family_of(law: Distribution, known: Container[type]) -> type | None:
    """Find the known class from which a law inherits its behaviour unchanged."""
    for family in type(law).__mro__:
        if family in known:
            return family
        if {"log_prob", "sample", "cdf"} & vars(family).keys():
            break
    return None


def bounds(support: constraints.Constraint) -> tuple[Any, Any]:
    """Return the ends of a univariate support."""
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def scaled(factor: Any, sign: Any = 1.0) -> Step:
    """Multiply by a factor that has the given sign."""
    return Step(lambda w: w * factor, lambda x: x / factor, sign=sign)


def divided(divisor: Any) -> Step:
    """Divide by a positive number."""
    return Step(lambda w: w / divisor, lambda x: x * divisor)


EXP = Step(jnp.exp, jnp.log, low=0.0)
LOG = Step(jnp.log, jnp.exp)
NEGATE = Step(jnp.negative, jnp.negative, sign=-1.0)
SIGMOID = Step(lambda w: 1 / (1 + jnp.exp(-w)), jax.scipy.special.logit, low=0.0, high=1.0)


def _affine(loc: Any, scale: Any, sign: Any = 1.0) -> Step:
    return Step(lambda w: loc + scale * w, lambda x: (x - loc) / scale, sign=sign)


def _correlated(loc: Any, scale_tril: Any) -> Step:
    return Step(lambda w: loc + jnp.einsum("...ij,...j->...i", scale_tril, w), None)


def is_constant(value: Any, constant: float) -> bool:
    """Tell whether a value is known, before any trace runs, to equal a constant throughout."""
    return not_jax_tracer(value) and bool(np.all(np.asarray(value) == constant))


def _sign(value: Any) -> Any:
    return np.sign(np.asarray(value, float)) if not_jax_tracer(value) else jnp.sign(value)


def _located(standard: Distribution, law: Distribution) -> tuple[Distribution, list[Step]]:
    return standard, [_affine(law.loc, law.scale)]


def _multivariate_normal(law: Distribution) -> tuple[Distribution, list[Step]]:
    return dist.Normal(0.0, 1.0), [_correlated(law.loc, law.scale_tril)]


def _transformed(law: Distribution) -> tuple[Distribution, list[Step]]:
    base, mask = unwrap(law.base_dist)
    chain = law.transforms
    if mask is not None:
        raise FiducialError(
            f"The base of a {type(law).__name__} is masked, which leaves it no density. "
            "Mask the transformed distribution instead."
        )
    if any(isinstance(transform, transforms.AbsTransform) for transform in chain[1:]):
        raise FiducialError(
            "NumPyro gives a wrong density when a transformed distribution is folded. "
            "Fold a plain family, or write a distribution with its own `cdf`."
        )
    curved = [type(part) for part in chain if type(part) is not transforms.AffineTransform]
    if curved[:1] == [transforms.AbsTransform]:
        standard, steps = _folded(base)
        chain = chain[1:]
    elif base.support is constraints.real and curved[:1] == [transforms.PowerTransform]:
        raise FiducialError(
            f"PowerTransform needs positive values, and {type(base).__name__} gives negative "
            "ones too. Fold or truncate it first."
        )
    else:
        standard, steps = decompose(base)
    return standard, steps + [step for transform in chain for step in _steps(transform)]


def _folded(base: Distribution) -> tuple[Distribution, list[Step]]:
    standard, _ = decompose(base)
    if type(base) in _SYMMETRIC and is_constant(base.loc, 0):
        return dist.FoldedDistribution(standard), [scaled(base.scale)]
    return dist.FoldedDistribution(base), []


def _steps(transform: Any) -> list[Step]:
    match type(transform):
        case transforms.ComposeTransform:
            return [step for part in transform.parts for step in _steps(part)]
        case transforms.IndependentTransform:
            return _steps(transform.base_transform)
        case transforms.IdentityTransform:
            return []
        case transforms.AffineTransform:
            return [_affine(transform.loc, transform.scale, _sign(transform.scale))]
        case transforms.ExpTransform:
            return [EXP]
        case transforms.SigmoidTransform:
            return [SIGMOID]
        case transforms.PowerTransform:
            return [LOG, scaled(transform.exponent, _sign(transform.exponent)), EXP]
        case transforms.LowerCholeskyAffine:
            return [_correlated(transform.loc, transform.scale_tril)]
    if type(transform.inv) is transforms.ExpTransform:
        return [LOG]
    if transform.domain.event_dim or transform.codomain.event_dim:
        return [Step(transform, None, plain=False)]
    # Few transforms state their direction, so compare two points of the domain.
    first, second = (transform(transforms.biject_to(transform.domain)(w)) for w in (0.0, 1.0))
    low, high = bounds(transform.codomain)
    return [Step(transform, transform.inv, low, high, jnp.sign(second - first), plain=False)]


_SYMMETRIC = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.SoftLaplace,
)

_FAMILIES: dict[type, Callable[[Any], tuple[Distribution, list[Step]]]] = {
    dist.Normal: lambda law: _located(dist.Normal(0.0, 1.0), law),
    dist.Cauchy: lambda law: _located(dist.Cauchy(0.0, 1.0), law),
    dist.Laplace: lambda law: _located(dist.Laplace(0.0, 1.0), law),
    dist.Logistic: lambda law: _located(dist.Logistic(0.0, 1.0), law),
    dist.SoftLaplace: lambda law: _located(dist.SoftLaplace(0.0, 1.0), law),
    dist.Gumbel: lambda law: _located(dist.Gumbel(0.0, 1.0), law),
    dist.Levy: lambda law: _located(dist.Levy(0.0, 1.0), law),
    dist.StudentT: lambda law: _located(dist.StudentT(law.df, 0.0, 1.0), law),
    dist.AsymmetricLaplace: lambda law: _located(
        dist.AsymmetricLaplace(0.0, 1.0, law.asymmetry), law
    ),
    dist.AsymmetricLaplaceQuantile: lambda law: _located(
        dist.AsymmetricLaplaceQuantile(0.0, 1.0, law.quantile), law
    ),
    GEV: lambda law: _located(GEV(0.0, 1.0, law.tail_index), law),
    GeneralizedPareto: lambda law: _located(GeneralizedPareto(0.0, 1.0, law.tail_index), law),
    dist.Uniform: lambda law: (dist.Uniform(0.0, 1.0), [_affine(law.low, law.high - law.low)]),
    dist.HalfNormal: lambda law: (dist.HalfNormal(1.0), [scaled(law.scale)]),
    dist.HalfCauchy: lambda law: (dist.HalfCauchy(1.0), [scaled(law.scale)]),
    dist.Exponential: lambda law: (dist.Exponential(1.0), [divided(law.rate)]),
    dist.Gamma: lambda law: (dist.Gamma(law.concentration, 1.0), [divided(law.rate)]),
    dist.Gompertz: lambda law: (dist.Gompertz(law.concentration, 1.0), [divided(law.rate)]),
    dist.InverseGamma: lambda law: (dist.InverseGamma(law.concentration, 1.0), [scaled(law.rate)]),
    dist.Weibull: lambda law: (
        dist.Gumbel(0.0, 1.0),
        [NEGATE, divided(law.concentration), EXP, scaled(law.scale)],
    ),
    dist.Pareto: lambda law: (dist.Exponential(1.0), [divided(law.alpha), EXP, scaled(law.scale)]),
    dist.LowerTruncatedPowerLaw: lambda law: (
        dist.Exponential(1.0),
        [divided(-1 - law.alpha), EXP, scaled(law.low)],
    ),
    dist.Dagum: lambda law: (
        dist.Dagum(law.concentration, 1.0, 1.0),
        [LOG, divided(law.sharpness), EXP, scaled(law.scale)],
    ),
    dist.MultivariateNormal: _multivariate_normal,
    dist.LowRankMultivariateNormal: _multivariate_normal,
    dist.TransformedDistribution: _transformed,
    dist.FoldedDistribution: _transformed,
}


def innermost(constraint: Any) -> Any:
    """The constraint that `constraints.independent` wraps, to any depth."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def has_density(law: Distribution) -> bool:
    """Whether a law defines `log_prob`."""
    return type(law).log_prob is not Distribution.log_prob


def is_standard_normal(law: Distribution) -> bool:
    """Whether every element of a law with concrete parameters is standard normal."""
    return type(law) is dist.Normal and bool(np.all(law.loc == 0) and np.all(law.scale == 1))
