"""The two factors of a fiducial density: the likelihood, and the Jacobian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..distributions.tails import log_cdf, log_sf
from .core import EXACT, INTERVAL, LEFT, MISSING, RIGHT, Data, Equation, Values
from .inverse import by_row, invert, solved_noise


class Jacobian(NamedTuple):
    """How to evaluate log sqrt(det DᵀD), up to a constant, in the coordinates z.

    Attributes
    ----------
    slope
        If not None, the logarithm is `slope @ z`, as in most group models.
    base
        Otherwise, if not None, these p rows of D suffice, as an invariant exists.
    row_scale
        Multiplies the rows, so that no site's units matter.
    """

    slope: Any = None
    base: Any = None
    row_scale: Any = None


def log_noise_density(equation: Equation, data: Data, values: Values, name: str) -> Array:
    """The log density of one noise site for each element; an event shares its own equally."""
    law, value = equation.law(data, values, name), values[name]
    density = jnp.where(law.support(value), law.log_prob(value), -jnp.inf)
    share = density / max(1, int(jnp.size(value) // max(1, jnp.size(density))))
    return jnp.broadcast_to(share.reshape(share.shape + (1,) * law.event_dim), value.shape)


def log_likelihood(
    equation: Equation, data: Data, params: Values, carried: Values
) -> tuple[Array, Values]:
    """Each row's term of the log likelihood (-inf if it is impossible), and the noise."""
    noise, log_slope = invert(equation, data, params, carried)
    values = params | noise
    densities = {n: log_noise_density(equation, data, values, n) for n in solved_noise(equation)}
    terms = by_row(equation, densities) + log_slope
    if data.status is not None:
        terms = jnp.where(data.status == EXACT, terms, _censored(equation, data, params, noise))
    return jnp.where(jnp.isnan(terms), -jnp.inf, terms), noise


def _censored(equation: Equation, data: Data, params: Values, noise: Values) -> Array:
    """The log probability of each row's range."""
    if equation.flag_names <= {"kept"}:
        return jnp.zeros_like(data.y)
    names = solved_noise(equation)
    carried = {name: value for name, value in noise.items() if name not in names}
    solved = {name: noise[name] for name in names}
    _, slope = jax.jvp(
        lambda u: equation.generate(data, params, carried | u),
        (solved,),
        (jax.tree.map(jnp.ones_like, solved),),
    )

    def tails(noise: Values) -> tuple[Array, Array]:
        laws = {name: equation.law(data, params | noise, name) for name in names}
        below, above = (
            by_row(equation, {name: tail(laws[name], noise[name]) for name in names})
            for tail in (log_cdf, log_sf)
        )
        return jnp.where(slope > 0, below, above), jnp.where(slope > 0, above, below)

    def pick(status: int, term: Array) -> Array:
        return jnp.where(data.status == status, term, 0.0)

    below, above = tails(noise)
    terms = pick(LEFT, below) + pick(RIGHT, above)
    if data.half_width is not None:
        (below_low, above_low), (below_high, above_high) = (
            tails(invert(equation, data._replace(y=end), params, carried).noise)
            for end in (data.y - data.half_width, data.y + data.half_width)
        )
        # The difference is taken in the nearer tail, where it does not cancel.
        outer = jnp.where(below < above, below_high, above_low)
        inner = jnp.where(below < above, below_low, above_high)
        gap = jnp.where(data.status == INTERVAL, inner - outer, -1.0)
        terms += pick(INTERVAL, outer + jnp.log(-jnp.expm1(gap)))
    return jnp.where(data.status == MISSING, 0.0, terms)


def log_jacobian(
    equation: Equation, data: Data, jacobian: Jacobian, z: Array, noise: Values
) -> Array:
    """log sqrt(det DᵀD) at the noise that reproduces the data."""
    if jacobian.slope is not None:
        return z @ jacobian.slope
    design = equation.design(data, z, noise)
    if jacobian.row_scale is not None:
        design *= jacobian.row_scale[:, None]
    if jacobian.base is not None:
        design = design[jacobian.base]
    return jnp.log(jnp.abs(jnp.diagonal(jnp.linalg.qr(design)[1]))).sum()


def log_density(equation: Equation, data: Data, jacobian: Jacobian, z: Array) -> Array:
    """The fiducial's log density in z, up to a constant, where no noise is carried."""
    terms, noise = log_likelihood(equation, data, equation.unknowns(data, z), {})
    return terms.sum() + log_jacobian(equation, data, jacobian, z, noise)
