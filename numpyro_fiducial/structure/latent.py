"""Models with more noise than data, whose extra noise is carried in the sampler's state."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to
from scipy.special import logit, ndtr

from numpyro_fiducial.distributions.tails import from_logit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.density import Jacobian, log_noise_density, site_scales
from numpyro_fiducial.equation.inverse import carried_noise
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.status import Status, failure
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics import linalg
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.fit import PROBE_KEY, Objective, stand_in, standardized
from numpyro_fiducial.structure.record import Geometry, Structure
from numpyro_fiducial.structure.starts import best_of_many

# With few effects the locations have heavy tails, and are worth standardising with them.
FEW_EFFECTS = 16
MAX_DENSE_BLOCK = 150
MAX_DENSE_ENTRIES = 4_000_000
NONLINEAR_STEPS = 3
SIGMA_LEVELS = ndtr(np.array([-1.0, 0.0, 1.0]))


class Effects(NamedTuple):
    """The carried noise as one vector s, whose law is roughly standard normal. Arrays only.

    Attributes
    ----------
    centre, spread
        Of each site's standard noise, once that is unconstrained.
    objective
        The Gaussian stand-in for the likelihood, at one draw of the carried noise.
    """

    centre: Values
    spread: Values
    objective: Objective

    @property
    def size(self) -> int:
        return sum(part.size for part in self.centre.values())


class Block(NamedTuple):
    """How `given_data` approximates the law of s given the unknowns and the data.

    Attributes
    ----------
    dense
        Whether the precision is a full matrix, or only its diagonal.
    steps
        Gauss-Newton steps; one is exact for an equation that is linear in s.
    locations
        Coordinates of z that enter linearly, and are treated together with s.
    """

    dense: bool = False
    steps: int = 1
    locations: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LatentStructure(Structure):
    """A structure with carried noise."""

    effects: Effects
    block: Block


class Conditional(NamedTuple):
    """A point (z, s); log |det| of the map to it; and the log likelihood with s integrated out."""

    z: Array
    s: Array
    log_volume: Array
    marginal: Array


def classify_latent(equation: Equation, data: Data, guess: np.ndarray) -> Structure:
    """The structure of an equation with random effects, from any first guess."""
    pivots = draw_pivots(equation, data, PROBE_KEY, 256, carried_noise(equation))
    noise, centres, spreads = on_host(_survey(equation, data, guess, pivots))
    objective = stand_in(equation, data, noise)
    fit = best_of_many(equation, data, objective, guess)
    if not fit.found:
        raise failure(equation, Status.IMPROPER if fit.unbounded else Status.NO_FIT)
    effects, size = Effects(centres, spreads, objective), len(guess)
    funnel = np.zeros((size, size))
    return LatentStructure(
        kind="generalized",
        route="nuts",
        equation=equation,
        data=data,
        geometry=Geometry(fit.z, fit.spread, fit.unit, funnel, *objective[:2]),
        base=np.arange(size),
        jacobian=Jacobian(row_scale=site_scales(equation, data)),
        fit=fit,
        effects=effects,
        block=_find_block(equation, data, effects, fit.z, fit.unit),
    )


@kernel
def _survey(equation: Equation, data: Data, z: Any, pivots: Values) -> tuple[Values, ...]:
    """One draw of the standard noise; and its centre and spread, once it is unconstrained."""
    params = equation.unknowns(data, z)
    draws = jax.vmap(lambda pivots: equation.noise_from_pivots(data, params, pivots))(pivots)
    noise, centres, spreads = {name: value[0] for name, value in draws.items()}, {}, {}
    for name, value in noise.items():
        law = equation.law(data, params | noise, name)
        free = biject_to(law.support).inv
        try:
            logits = np.multiply.outer(logit(SIGMA_LEVELS), np.ones(value.shape))
            low, centres[name], high = free(from_logit(law, jnp.asarray(logits)))
        except FiducialError:  # a law without quantiles
            low, centres[name], high = jnp.quantile(free(draws[name]), SIGMA_LEVELS, axis=0)
        spreads[name] = (high - low) / 2
    return noise, centres, spreads


def carried_at(
    equation: Equation, data: Data, effects: Effects, z: Array, s: Array
) -> tuple[Values, Array]:
    """The carried noise that s stands for, and the log density of s."""
    params, parts = equation.unknowns(data, z), ravel_pytree(effects.centre)[1](s)
    noise: Values = {}
    density = jnp.zeros(())
    for name in carried_noise(equation):
        transform = biject_to(equation.law(data, params | noise, name).support)
        free = effects.centre[name] + effects.spread[name] * parts[name]
        noise[name] = transform(free)
        density += log_noise_density(equation, data, params | noise, name).sum()
        density += transform.log_abs_det_jacobian(free, noise[name]).sum()
    return noise, density


def residuals(
    equation: Equation, data: Data, effects: Effects, z: Array, s: Array
) -> tuple[Array, Array]:
    """The standardised solved noise and its log slope, for each row."""
    carried = carried_at(equation, data, effects, z, s)[0] if effects.size else {}
    return standardized(equation, data, effects.objective._replace(carried=carried), z)


def given_data(
    equation: Equation, data: Data, effects: Effects, block: Block, z: Array, unit: Array, v: Array
) -> Conditional:
    """Map standard normal v to the block's locations and s, by Laplace's approximation.

    Any such map is a valid change of coordinates. This one leaves no funnel, whether the data
    say much or little about each effect, so a model may be written centred or not.
    """
    locations = np.array(block.locations, int)
    prior = np.concatenate([np.zeros(len(locations)), np.ones(effects.size)])

    def point(t: Array) -> tuple[Array, Array]:
        return z.at[locations].add(unit[locations] * t[: len(locations)]), t[len(locations) :]

    def pieces(t: Array) -> tuple[Array, Array]:
        w, log_slope = residuals(equation, data, effects, *point(t))
        return w, log_slope.sum()

    def step(t: Array, offset: Array) -> tuple[Array, tuple[Array, Array]]:
        (w, log_slope), pull_back = jax.vjp(pieces, t)
        gradient = pull_back((-w, 1.0))[0] - prior * t
        if block.dense:
            design = jax.jacfwd(pieces)(t)[0]
            precision = (design.T @ design + np.diag(prior)) * (1 + 1e-13 * np.eye(len(prior)))
            factor = linalg.cholesky(precision)
            whiten, diagonal = linalg.inverse(factor), jnp.diagonal(factor)
            pull = whiten @ gradient
            move = (pull + offset) @ whiten
        else:
            # A row sum of the precision is its diagonal when each row reads one effect.
            response = jax.jvp(pieces, (t,), (jnp.ones_like(t),))[1][0]
            diagonal = jnp.sqrt(1 + jnp.abs(pull_back((response, 0.0))[0]))
            pull = gradient / diagonal
            move = (pull + offset) / diagonal
        log_volume = -jnp.log(diagonal).sum()
        top = log_slope - (w @ w + prior @ t**2 - pull @ pull) / 2
        return t + move, (log_volume, top + log_volume)

    if block.steps == 1:
        t, (log_volume, marginal) = step(jnp.zeros_like(v), v)
        return Conditional(*point(t), log_volume, marginal)
    offsets = jnp.zeros((block.steps, len(v))).at[-1].set(v)
    scanned: Any = jax.lax.scan(step, jnp.zeros_like(v), offsets)
    return Conditional(*point(scanned[0]), *(by_step[-1] for by_step in scanned[1]))


@kernel
def _responses(equation: Equation, data: Data, effects: Effects, z: Any, s: Any, r: Any) -> Any:
    """∂w/∂z; J r, where J = ∂w/∂s; and JᵀJ r beside what it would be if JᵀJ were diagonal."""
    by_unknown = jax.jacfwd(lambda z: residuals(equation, data, effects, z, s)[0])(z)
    push = jax.linearize(lambda s: residuals(equation, data, effects, z, s)[0], s)[1]
    pull = jax.linear_transpose(push, s)
    return by_unknown, push(r), pull(push(r))[0], pull(push(jnp.ones_like(r)))[0] * r


def _find_block(
    equation: Equation, data: Data, effects: Effects, z: np.ndarray, unit: np.ndarray
) -> Block:
    r = np.random.default_rng(PROBE_KEY).normal(size=effects.size)

    def probe(z: np.ndarray, s: np.ndarray) -> Any:
        return on_host(_responses(equation, data, effects, z, s, r))

    def same(first: np.ndarray, second: np.ndarray) -> bool:
        return bool((np.abs(first - second) <= 1e-5 * np.abs(first).max(axis=0)).all())

    columns, response, product, diagonal_product = probe(z, 0 * r)
    steps = 1 if same(response, probe(z, r / 2)[1]) else NONLINEAR_STEPS
    size = effects.size + len(z)
    affordable = size <= MAX_DENSE_BLOCK and size * equation.num_rows <= MAX_DENSE_ENTRIES
    if not affordable or (effects.size > FEW_EFFECTS and same(product, diagonal_product)):
        return Block(False, steps)
    locations: list[int] = []
    for column in np.flatnonzero(~equation.constrained).tolist():
        moved, moved_response = probe(z + unit * (np.arange(len(z)) == column), 0 * r)[:2]
        together = [*locations, column]
        if same(columns[:, together], moved[:, together]) and same(response, moved_response):
            locations = together
    return Block(True, steps, tuple(locations))
