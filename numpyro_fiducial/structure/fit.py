"""Find where the likelihood is high, from any first guess and in any units.

Steps are Gauss-Newton steps for the standardised noise w and its log slope l = log |∂w/∂y|. A
first stage maximises the Gaussian stand-in `sum(l - w²/2)`, which no bounded or kinked noise
law obstructs; a second maximises the likelihood itself, in the same metric.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import MISSING, Data, Equation, Values, located
from numpyro_fiducial.equation.density import IMPOSSIBLE, guarded, log_likelihood, violation
from numpyro_fiducial.equation.inverse import by_row, invert, solved_noise
from numpyro_fiducial.equation.noise import draw_pivots, host_law
from numpyro_fiducial.numerics.arrays import namespace, on_host
from numpyro_fiducial.numerics.batching import batched
from numpyro_fiducial.numerics.control import repeat

MAX_STEPS = 300
STEP_LENGTHS = np.array([1, 0.5, 0.25, 0.08, 0.02, 2e-3, 1e-4, 2, 4, 16])
DAMPINGS = np.array([1e-8, 1e-4, 1e-1])
RANK_TOLERANCE = 3e-13
PROBE_KEY = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


class Objective(NamedTuple):
    """What a climb maximises.

    Attributes
    ----------
    noise_centre, noise_spread
        Standardise each row's pivot.
    exact
        The likelihood if true, else its Gaussian stand-in.
    tilt, volume
        Add `tilt @ z + volume * log |det ∂θ/∂z|`, which keeps the fit off the constraints.
    carried
        Noise that is held fixed.
    anchor
        Where the climb began. The volume counts only up to a few e-folds beyond its value
        there, or it would draw the climb along a plateau for ever.
    movable
        The coordinates that the climb may change.
    """

    noise_centre: Any
    noise_spread: Any
    exact: Any
    tilt: Any
    volume: Any
    carried: Values
    anchor: Any = None
    movable: Any = np.True_


class Fit(NamedTuple):
    """A point of a climb.

    `value` leaves out the volume. `spread` is a factor of the inverse metric, and `whiten` its
    inverse.
    """

    z: Any
    value: Any
    spread: Any
    whiten: Any
    log_det: Any
    unit: Any
    noise: Any
    noise_slopes: Any
    deficient: Any
    unbounded: Any
    climbing: Any
    steps: Any

    @property
    def found(self) -> Any:
        return (self.value > -np.inf) & ~self.unbounded


def stand_in(equation: Equation, data: Data, carried: Values | None = None) -> Objective:
    """The first stage's objective, with the noise's centre and spread taken from draws."""
    scales = {name: _noise_scale(equation, data, name) for name in solved_noise(equation)}
    centres = {name: scale.centre for name, scale in scales.items()}
    spreads = {name: scale.spread for name, scale in scales.items()}
    centre, spread = by_row(equation, centres, np), by_row(equation, spreads, np)
    tilt = np.zeros(equation.num_unknowns)
    return Objective(centre, spread, np.False_, tilt, volume_share(equation), carried or {})


def volume_share(equation: Equation) -> np.float64:
    """Half; or all if a bound moves with other unknowns, since the likelihood may spike there."""
    moving = any(equation.program.reads("constraint", name) for name in equation.unknown_names)
    return np.float64(1.0 if moving else 0.5)


def has_heavy_tails(equation: Equation, data: Data) -> bool:
    """Whether the noise has outliers like those of a Student t law with under 3 degrees."""
    return any(_noise_scale(equation, data, name).heavy for name in solved_noise(equation))


class _NoiseScale(NamedTuple):
    centre: Any
    spread: Any
    heavy: bool


def _noise_scale(equation: Equation, data: Data, name: str) -> _NoiseScale:
    """A pivot's median and robust standard deviation; remembered if no data enter its law."""
    remembered, key = equation.program.kernels, (_noise_scale, name)
    if key in remembered:
        return remembered[key]
    size = int(np.prod(equation.shape(name)))
    alike = np.prod(host_law(equation, data, name).shape()) == 1
    count = -(-4096 // size) if alike else int(np.clip(2**23 // size, 16, 256))
    draws = np.asarray(draw_pivots(equation, data, PROBE_KEY, count, [name])[name], float)
    draws = draws.ravel()[:4096] if alike else draws
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
    spread = (high - low) / 2
    scale = _NoiseScale(centre, spread, bool((np.abs(draws - centre) > 8 * spread).mean() > 0.004))
    if name in equation.shaped_noise or not equation.program.sources("law", name):
        remembered[key] = scale
    return scale


def standardized(
    equation: Equation, data: Data, objective: Objective, z: Array
) -> tuple[Array, Array]:
    """w and l for each row; zero in the missing ones."""
    params = equation.unknowns(data, z)
    noise, log_slope = invert(equation, data, params, objective.carried)
    pivots, slopes = dict(noise), dict.fromkeys(noise, jnp.ones(()))
    for name in set(equation.shaped_noise) & set(solved_noise(equation)):
        pivots[name], slopes[name] = jax.jvp(
            lambda u, name=name: equation.pivots_from_noise(data, params, noise | {name: u})[name],
            (noise[name],),
            (jnp.ones_like(noise[name]),),
        )
    w = (by_row(equation, pivots) - objective.noise_centre) / objective.noise_spread
    log_slope += jnp.log(by_row(equation, slopes) / objective.noise_spread)
    if data.status is None:
        return w, log_slope
    return jnp.where(data.status == MISSING, 0.0, w), jnp.where(located(data), log_slope, 0.0)


def climb(
    equation: Equation,
    data: Data,
    objective: Objective,
    start: Any,
    most: int = MAX_STEPS,
    *,
    rough: bool = False,
) -> Fit:
    """Step uphill until the gain is small next to the fiducial's own spread. Traceable.

    A `rough` climb ends with its first full step from within the bulk. That is enough for
    locations and scales, which have no curved valleys.
    """

    movable = objective.movable & np.ones(np.shape(start), bool)
    objective = objective._replace(anchor=start, movable=movable)

    def step(fit: Fit) -> Fit:
        return _step(equation, data, objective, fit.z, fit.steps, rough)

    first = _step(equation, data, objective, start, np.int64(MAX_STEPS - most), rough)
    return repeat(lambda fit: fit.climbing, step, first)


def refit(
    equation: Equation, data: Data, objective: Objective, start: Any, *, rough: bool = False
) -> Fit:
    """Climb the Gaussian stand-in, and then the objective itself. Traceable."""
    first = climb(equation, data, objective._replace(exact=np.False_), start, rough=rough)
    return climb(equation, data, objective, first.z, rough=rough)


def _volume(equation: Equation, data: Data, objective: Objective, z: Array) -> Array:
    ceiling = equation.log_volume(data, objective.anchor) + 4
    return objective.volume * jnp.minimum(equation.log_volume(data, z), ceiling)


def _evaluate(
    equation: Equation, data: Data, objective: Objective, z: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """The objective; and w, l and the function whose gradient leads uphill."""
    w, log_slope = standardized(equation, data, objective, z)
    terms, noise = log_likelihood(equation, data, equation.unknowns(data, z), objective.carried)
    extra = objective.tilt @ z + _volume(equation, data, objective, z)
    gaussian, likelihood = (log_slope - w**2 / 2).sum() + extra, terms.sum() + extra
    value = jnp.where(objective.exact, guarded(equation, data, likelihood, terms, noise), gaussian)
    guide = jnp.where(
        jnp.isfinite(likelihood), likelihood, -violation(equation, data, terms, noise)
    )
    value = jnp.where(jnp.isfinite(gaussian), value, -jnp.inf)
    return value, (w, log_slope, jnp.where(objective.exact, guide, gaussian))


@kernel
def _linearize(equation: Equation, data: Data, objective: Objective, z: Array) -> Any:
    def pieces(z: Array) -> Any:
        value, parts = _evaluate(equation, data, objective, z)
        return parts, (value, parts[0], parts[1])

    # NumPy is slow on arrays of many short rows, so the slopes leave by column.
    slopes, values = jax.jacfwd(pieces, has_aux=True)(z)
    return tuple(slope.T for slope in slopes), values


@kernel
def _values(equation: Equation, data: Data, objective: Objective, points: Array) -> Any:
    def evaluate(z: Array) -> tuple[Array, Array]:
        return _evaluate(equation, data, objective, z)[0], _volume(equation, data, objective, z)

    return batched(evaluate, points, data.y.size)


@np.errstate(all="ignore")
def _step(
    equation: Equation, data: Data, objective: Objective, z: Any, steps: Any, rough: bool
) -> Fit:
    """One step, with a search over its length. The algebra is NumPy's on the host."""
    (dw, dl, gradient), (value, w, log_slope) = on_host(_linearize(equation, data, objective, z))
    xp = namespace(value)
    weight = xp.where(objective.exact, 1 / xp.sqrt(1 + w**2 / 6), 1.0)
    weight *= xp.where(located(data), 1.0, 0.3)
    prior = objective.volume * np.diag(equation.constrained)
    rows = xp.concatenate([dw * weight, dl, prior], axis=1).T
    rows = xp.where(xp.isfinite(rows) & objective.movable, rows, 0.0)
    largest = xp.abs(rows).max(axis=0)
    scale = xp.where(largest > 0, largest, 1.0)
    _, singular, axes = xp.linalg.svd(xp.linalg.qr(rows / scale, mode="r"))
    usable = singular > RANK_TOLERANCE * singular[0]
    singular = xp.where(usable, singular, xp.maximum(singular[0], 1.0))
    spread, whiten = axes.T / singular / scale[:, None], singular[:, None] * axes * scale

    pull = xp.where(usable, xp.where(xp.isfinite(gradient), gradient, 0.0) @ spread, 0.0)
    impossible = value < IMPOSSIBLE / 2
    pull = xp.where(impossible, pull / xp.linalg.norm(pull), pull)
    newton = spread @ pull
    damped = (pull / (1 + DAMPINGS[:, None] * (singular[0] / singular) ** 2)) @ spread.T
    # On a plateau one coordinate's step is huge, and would hold back all the others.
    limited = xp.clip(newton, -1 - xp.abs(z), 1 + xp.abs(z))
    moves = [
        np.zeros((1, len(z))),
        STEP_LENGTHS[:, None] * newton,
        damped,
        STEP_LENGTHS[:3, None] * limited,
    ]
    trials = z + xp.concatenate(moves)
    values, volumes = on_host(_values(equation, data, objective, trials))
    best = xp.argmax(values)
    gain, moved = values[best] - values[0], trials[best]

    # The noise has shrunk to the rounding error of the data.
    floor = xp.where(data.y == 0, 1e-120, 30 * np.finfo(float).eps * xp.abs(data.y))
    unbounded = (located(data) & (xp.log1p(xp.abs(w)) - log_slope < xp.log(floor))).any()
    unfinished = (gain > 0) & (impossible | (gain > 0.02) | (pull @ pull > 0.25))
    unfinished &= ~(unbounded & (value > 0))
    rms = xp.sqrt(((rows / scale) ** 2).sum(axis=0) / located(data).sum())
    unit = 1 / xp.where(rms > 0, rms * scale, 1.0)
    if rough:
        full = (best == 1 + np.flatnonzero(np.isin(STEP_LENGTHS, (0.5, 1, 2)))).any()
        # A scale that is far too large gains little in a step, however far it has to go.
        short = (xp.abs(newton) < 0.4 * xp.where(equation.constrained, 1.0, unit)).all()
        small = gain <= xp.where(objective.exact, 1, 2 + len(z))
        unfinished &= impossible | ~(full & short & small)
    return Fit(
        z=moved,
        value=xp.where(values[best] > -np.inf, values[best] - volumes[best], -np.inf),
        spread=spread,
        whiten=whiten,
        log_det=-xp.log(singular).sum() - xp.log(scale).sum(),
        unit=unit,
        noise=w + (moved - z) @ dw,
        noise_slopes=dw.T,
        deficient=~usable.all(),
        unbounded=unbounded,
        climbing=unfinished & (steps < MAX_STEPS),
        steps=steps + 1,
    )
