"""Draws made by NumPy, which needs no compiling: JAX's gamma family takes over a second."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpy.random import Generator
from numpyro.util import not_jax_tracer
from scipy import special

from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto
from numpyro_fiducial.distributions.standard import Reflected

HostSampler = Callable[[Generator, tuple[int, ...]], np.ndarray]


def host_sampler(law: dist.Distribution) -> HostSampler | None:
    """Return a function of a NumPy generator and a full shape that draws from an unwrapped law.

    It runs no JAX operation. The result is None if the law's exact class is not among the
    common families, or if a parameter is traced.
    """
    if type(law) is Reflected:
        base = host_sampler(law.base_dist)
        if base is None or not not_jax_tracer(law.sign):
            return None
        sign = np.array(law.sign, float)
        return lambda rng, shape: np.asarray(sign * base(rng, shape))
    if type(law) not in _FAMILIES:
        return None
    names, draw = _FAMILIES[type(law)]
    given = [getattr(law, name) for name in names.split()]
    if not all(map(not_jax_tracer, given)):
        return None
    parameters = [np.array(value, float) for value in given]
    return lambda rng, shape: np.asarray(draw(rng, *parameters, shape))


def _located(draw: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rng, loc, scale, *rest: loc + scale * draw(rng, *rest)


def _gamma(rng: Generator, concentration: Any, rate: Any, size: tuple[int, ...]) -> Any:
    return rng.standard_gamma(concentration, size) / rate


def _bend(w: Any, shape: Any) -> Any:
    return w * special.exprel(shape * w)


# The attributes that hold the parameters, and a function of (generator, *parameters, size).
_FAMILIES: dict[type, tuple[str, Callable[..., Any]]] = {
    dist.Normal: ("loc scale", _located(Generator.standard_normal)),
    dist.Cauchy: ("loc scale", _located(Generator.standard_cauchy)),
    dist.StudentT: ("loc scale df", _located(Generator.standard_t)),
    dist.Laplace: ("loc scale", Generator.laplace),
    dist.Logistic: ("loc scale", Generator.logistic),
    dist.Gumbel: ("loc scale", Generator.gumbel),
    dist.LogNormal: ("loc scale", Generator.lognormal),
    dist.Uniform: ("low high", Generator.uniform),
    dist.Beta: ("concentration1 concentration0", Generator.beta),
    dist.BetaProportion: ("concentration1 concentration0", Generator.beta),
    dist.Gamma: ("concentration rate", _gamma),
    dist.Chi2: ("concentration rate", _gamma),
    dist.InverseGamma: ("concentration rate", lambda *arguments: 1 / _gamma(*arguments)),
    dist.Exponential: ("rate", lambda rng, rate, size: rng.standard_exponential(size) / rate),
    dist.HalfNormal: ("scale", lambda rng, scale, size: scale * abs(rng.standard_normal(size))),
    dist.HalfCauchy: ("scale", lambda rng, scale, size: scale * abs(rng.standard_cauchy(size))),
    dist.Weibull: ("scale concentration", lambda rng, scale, k, size: scale * rng.weibull(k, size)),
    dist.Pareto: ("scale alpha", lambda rng, scale, a, size: scale * (1 + rng.pareto(a, size))),
    GEV: (
        "loc scale tail_index",
        _located(lambda rng, shape, size: _bend(rng.gumbel(size=size), shape)),
    ),
    GeneralizedPareto: (
        "loc scale tail_index",
        _located(lambda rng, shape, size: _bend(rng.standard_exponential(size), shape)),
    ),
}
