"""A mixture from which a chain proposes many independent states at once.

Each component is an ellipsoid with Gaussian, Student t(4) and Cauchy shares, bent by the
funnel: its locations widen as its scales grow. Updates act in a component's own white
coordinates, so no covariance is formed in z, where it may be singular to working precision.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fiducial.numerics.arrays import namespace, transform_rows

NUM_COMPONENTS = 8
FIRST_TAILS = np.array([0.80, 0.18, 0.02])
MAX_LOG_WIDTH = 200.0
LINEAR = 1e-8


class Component(NamedTuple):
    """`z = centre + exp(funnel @ d) * d`, with `d = -log(1 - power * x) / power`, `x = spread @ e`.

    e is spherical. With a log scale's power equal to its funnel, x is linear in the noise of a
    location-scale model, where small samples have light tails.
    """

    centre: Any
    spread: Any
    whiten: Any
    log_det: Any
    funnel: Any
    power: Any


class Mixture(NamedTuple):
    """Stacked components, of which the first `active` have weight, and the shares of the tails."""

    components: Component
    weights: Any
    active: Any
    tails: Any


def bent(centre: Any, spread: Any, whiten: Any, log_det: Any, funnel: np.ndarray) -> Component:
    """A component with half the full power, which suits light and heavy tails alike."""
    return Component(centre, spread, whiten, log_det, funnel, full_power(funnel) / 2)


def full_power(funnel: Any) -> Any:
    """For each log scale, the strongest funnel that it causes."""
    return funnel[abs(funnel).argmax(axis=0), np.arange(len(funnel))]


def single(component: Component) -> Mixture:
    def stack(x: Any) -> Any:
        return namespace(x).broadcast_to(x, (NUM_COMPONENTS, *np.shape(x)))

    weights = np.eye(NUM_COMPONENTS)[0]
    return Mixture(jax.tree.map(stack, component), weights, np.int64(1), FIRST_TAILS)


def pick(mixture: Mixture, index: Any) -> Component:
    xp = namespace(mixture, index)
    return Component(*(xp.asarray(field)[index] for field in mixture.components))


def choose(slots: Any, new: Component, old: Component) -> Component:
    """Stacked components: `new` in the slots that are flagged, and `old` in the others."""
    xp = namespace(slots, new, old)
    pairs = zip(new, old, strict=True)
    return Component(*(xp.where(slots.reshape(-1, *[1] * (b.ndim - 1)), a, b) for a, b in pairs))


def variates(key: Any, counter: Any, count: int, size: int) -> tuple[Any, Any]:
    """Normal and exponential variates for one block; by NumPy on the host, which is quicker."""
    if namespace(key, counter) is jnp:
        key = jax.random.fold_in(jax.random.wrap_key_data(key), counter)
        uniform = jax.random.uniform(key, (count, size + 6), minval=2.0**-53)
        normal = math.sqrt(2) * jax.lax.erf_inv(2 * uniform[:, 5:] - 1)
        return normal, -jnp.log(uniform[:, :5])
    generator = np.random.default_rng([*np.asarray(key).tolist(), 2**31 + int(counter)])
    return generator.standard_normal((size + 1, count)).T, generator.standard_exponential(
        (5, count)
    ).T


def propose(mixture: Mixture, normal: Any, exponential: Any) -> tuple[Any, Any]:
    """States and their log densities. The last exponential is left for the acceptance test.

    A point beyond the range of a component's power stands at the centre, with infinite
    density, so that it is never accepted.
    """
    xp = namespace(mixture, normal)
    uniform = xp.exp(-exponential[:, :2])
    student = xp.sqrt(2 / (exponential[:, 2] + exponential[:, 3]))
    gaussian, light = mixture.tails[0], mixture.tails[0] + mixture.tails[1]
    stretch = xp.where(uniform[:, 0] < light, student, 1 / xp.abs(normal[:, -1]))
    white = normal[:, :-1] * xp.where(uniform[:, 0] < gaussian, 1.0, stretch)[:, None]
    starts = xp.cumsum(mixture.weights) - mixture.weights

    def place(index: Any, z: Any) -> Any:
        chosen = uniform[:, 1] >= starts[index]
        return xp.where(chosen[:, None], bend(pick(mixture, index), white), z)

    z = _over_active(mixture, place, bend(pick(mixture, 0), white))
    inside = xp.isfinite(z.sum(axis=1))
    z = xp.where(inside[:, None], z, mixture.components.centre[0])

    def log_density(index: Any) -> Any:
        component = pick(mixture, index)
        white, log_stretch = straighten(component, z)
        gaussian, light, heavy = log_shares(white, mixture.tails)
        # The heavy share is never negligible beside the others, so nothing overflows.
        term = heavy + xp.log(1 + xp.exp(gaussian - heavy) + xp.exp(light - heavy))
        term = xp.where(heavy > -xp.inf, term - log_stretch, -xp.inf)
        return term + xp.log(xp.asarray(mixture.weights)[index])

    density = _over_active(
        mixture, lambda k, total: xp.logaddexp(total, log_density(k)), log_density(0)
    )
    return z, xp.where(inside, density, xp.inf)


def _over_active(mixture: Mixture, update: Callable[[Any, Any], Any], first: Any) -> Any:
    """Fold over the active components after the first."""
    if namespace(mixture, first) is jnp:
        return jax.lax.fori_loop(1, mixture.active, update, first)
    return functools.reduce(lambda value, k: update(k, value), range(1, mixture.active), first)


def bend(component: Component, white: Any) -> Any:
    """Rows of white coordinates as rows of z."""
    xp = namespace(component, white)
    offset = _unpower(component, transform_rows(component.spread, white))
    return component.centre + offset * xp.exp(_log_widths(component, offset))


def straighten(component: Component, z: Any) -> tuple[Any, Any]:
    """The inverse of `bend`, and log |det ∂z/∂e|."""
    xp, power = namespace(component, z), component.power
    offset = z - component.centre
    log_widths = _log_widths(component, offset)
    # Locations have no power, and scales no funnel, so one exponential serves both.
    log_stretch = log_widths + xp.clip(power * offset, -MAX_LOG_WIDTH, MAX_LOG_WIDTH)
    shrink, curved = xp.exp(-log_stretch), xp.abs(power) > LINEAR
    linear = xp.where(curved, (1 - shrink) / xp.where(curved, power, 1.0), offset * shrink)
    return transform_rows(component.whiten, linear), component.log_det + log_stretch.sum(axis=-1)


def log_shares(white: Any, tails: Any) -> list[Any]:
    """The log densities of the three spherical shares, times their weights."""
    xp, size = namespace(white, tails), white.shape[-1]
    radius = (white**2).sum(axis=-1)
    shares = [xp.log(tails[0]) - radius / 2 - size * math.log(2 * math.pi) / 2]
    for df, weight in ((4, tails[1]), (1, tails[2])):
        level = math.lgamma((df + size) / 2) - math.lgamma(df / 2)
        level -= size * math.log(df * math.pi) / 2
        shares.append(xp.log(weight) + level - (df + size) / 2 * xp.log(1 + radius / df))
    return shares


def moved(component: Component, mean: Any, axes: Any, variances: Any) -> Component:
    """The component whose mean and covariance are these, in its present white coordinates."""
    xp, power = namespace(component, mean, axes, variances), component.power
    # The mean stays short of the end of the power's range.
    mean = mean / xp.maximum(1.0, (power * (component.spread @ mean)).max() / 0.8)
    offset = _unpower(component, component.spread @ mean)
    log_stretch = _log_widths(component, offset) + power * offset
    stretch, lengths = xp.exp(log_stretch), xp.sqrt(variances)
    # The derivative of the bend at the mean is diag(stretch) (I + shear), and shear² is zero.
    shear = offset[:, None] * component.funnel * stretch
    spread, whiten = component.spread @ axes * lengths, axes.T @ component.whiten / lengths[:, None]
    return component._replace(
        centre=bend(component, mean),
        spread=stretch[:, None] * (spread + shear @ spread),
        whiten=(whiten - whiten @ shear) / stretch,
        log_det=component.log_det + xp.log(lengths).sum() + log_stretch.sum(),
    )


def _unpower(component: Component, linear: Any) -> Any:
    xp, power = namespace(component, linear), component.power
    curved = xp.abs(power) > LINEAR
    return xp.where(curved, -xp.log(1 - power * linear) / xp.where(curved, power, 1.0), linear)


def _log_widths(component: Component, offset: Any) -> Any:
    return transform_rows(component.funnel, offset).clip(-MAX_LOG_WIDTH, MAX_LOG_WIDTH)
