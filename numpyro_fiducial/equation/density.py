"""The two factors of a fiducial density: the likelihood, and the Jacobian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_fiducial.distributions.tails import log_cdf, log_sf
from numpyro_fiducial.equation.core import (
    EXACT,
    INTERVAL,
    LEFT,
    MISSING,
    RIGHT,
    Data,
    Equation,
    Values,
    located,
)
from numpyro_fiducial.equation.inverse import by_row, invert, solved_noise
from numpyro_fiducial.numerics import linalg

# Log densities below this mark data that the unknowns cannot produce.
IMPOSSIBLE = -1e100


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
    factor
        If not None, a pytree that is called as `(equation, data, z, noise)` in place of all this.
    """

    slope: Any = None
    base: Any = None
    row_scale: Any = None
    factor: Any = None

    def rescaled(self, equation: Equation, data: Data) -> "Jacobian":
        """The same Jacobian for other observed values."""
        if self.row_scale is None:
            return self
        return self._replace(row_scale=site_scales(equation, data))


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


def site_scales(equation: Equation, data: Data) -> Any:
    """For each row, one over the spread of its site's data. NumPy or traced, as `data.y` is."""
    xp = data.y.__array_namespace__()
    kept, scales = located(data), []
    for rows in equation.rows.values():
        y, weight = data.y[rows], kept[rows] / xp.maximum(kept[rows].sum(), 1)
        spread = xp.sqrt(weight @ (y - weight @ y) ** 2)
        spread = xp.where(spread > 0, spread, xp.abs(y).max())
        scales.append(xp.ones_like(y) / xp.where(spread > 0, spread, 1.0))
    return xp.concatenate(scales)


def log_jacobian(
    equation: Equation, data: Data, jacobian: Jacobian, z: Array, noise: Values
) -> Array:
    """log sqrt(det DᵀD) at the noise that reproduces the data."""
    if jacobian.factor is not None:
        return jacobian.factor(equation, data, z, noise)
    if jacobian.slope is not None:
        return z @ jacobian.slope
    design = equation.design(data, z, noise)
    if jacobian.row_scale is not None:
        design *= jacobian.row_scale[:, None]
    if jacobian.base is not None:
        design = design[jacobian.base]
    return linalg.log_volume(design)


def log_density(equation: Equation, data: Data, jacobian: Jacobian, z: Array) -> Array:
    """The fiducial's log density in z, up to a constant, where no noise is carried."""
    terms, noise = log_likelihood(equation, data, equation.unknowns(data, z), {})
    return terms.sum() + log_jacobian(equation, data, jacobian, z, noise)


def guarded(equation: Equation, data: Data, density: Array, terms: Array, noise: Values) -> Array:
    """A log density that also ranks impossible points: the nearer the support, the higher."""
    floor = IMPOSSIBLE * (1 + violation(equation, data, terms, noise))
    return jnp.where(jnp.isfinite(density), jnp.maximum(density, IMPOSSIBLE / 2), floor)


def violation(equation: Equation, data: Data, terms: Array, noise: Values) -> Array:
    """How far the noise of the impossible rows lies outside its support."""
    distances = dict.fromkeys(solved_noise(equation), jnp.zeros(()))
    bounded = False
    for name in (name for name in solved_noise(equation) if name not in equation.shaped_noise):
        support = equation.law(data, {}, name).support
        low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
        if low is not None or high is not None:
            distances[name], bounded = jnp.abs(noise[name] - jnp.clip(noise[name], low, high)), True
    if not bounded:
        return jnp.zeros(())  # spares a second pass over the rows
    distance = by_row(equation, distances)
    return jnp.where(jnp.isfinite(terms), 0.0, jnp.where(distance < 1e50, distance, 1e3)).sum()
