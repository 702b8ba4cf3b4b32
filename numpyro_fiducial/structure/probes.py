"""Read an equation's symmetries off D = ∂G/∂z at a few points."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values, located
from numpyro_fiducial.equation.implicit import num_elements
from numpyro_fiducial.equation.inverse import invert
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.numerics.arrays import on_host, transform_rows
from numpyro_fiducial.structure.fit import PROBE_KEY

# Symmetric models leave residuals near 1e-15, and the others above 1e-4.
TOLERANCE = 1e-7
NEAR, FAR = (0.6, 1.3, 2.5), (30.0, 1000.0)
MAX_LOG_STEP = 6.0
# A small design costs less than the call that evaluates it.
BATCH, MAX_BATCHED_ENTRIES = 8, 4096


class Symmetry(NamedTuple):
    """What the probes showed; `Structure` and `Geometry` describe the fields."""

    invariant: bool
    group: bool
    explicit_group: bool
    funnel: np.ndarray
    slope: np.ndarray | None
    base: np.ndarray


@kernel
def _designs(equation: Equation, data: Data, pivots: Values, points: Any, origins: Any) -> Any:
    """At each point, Dᵀ and the log slopes: for the data, and for data generated at its origin."""

    def one(z: Array, origin: Array) -> tuple[Array, Array]:
        def design(y: Array) -> tuple[Array, Array]:
            noise, log_slope = invert(equation, data._replace(y=y), equation.unknowns(data, z), {})
            return equation.design(data, z, noise).T, log_slope

        other = equation.generate_from_pivots(data, equation.unknowns(data, origin), pivots)
        return jax.vmap(design, out_axes=(1, 0))(jnp.stack([data.y, other]))

    return jax.vmap(one)(points, origins)


def _evaluate(
    equation: Equation, data: Data, pivots: Values, points: np.ndarray, origins: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each point's two designs, laid out by column, and their log slopes."""
    size = BATCH if num_elements(equation) * points.shape[1] <= MAX_BATCHED_ENTRIES else 1
    origins = np.broadcast_to(origins, points.shape)
    for start in range(0, len(points), size):
        index = np.arange(start, start + size) % len(points)
        designs, slopes = on_host(_designs(equation, data, pivots, points[index], origins[index]))
        yield from zip(np.moveaxis(designs, 1, 3)[: len(points) - start], slopes, strict=False)


def _probe_steps(
    equation: Equation, unit: np.ndarray, spread: np.ndarray | None
) -> list[np.ndarray]:
    """Steps from the fit: first those of `NEAR`, and then far ones."""
    generator, size = np.random.default_rng(PROBE_KEY), len(unit)

    def direction() -> np.ndarray:
        return generator.choice([-1.0, 1.0], size) * generator.uniform(0.5, 1.0, size) * unit

    sign = direction()
    steps = [NEAR[0] * direction(), NEAR[1] * sign, -NEAR[2] * sign, FAR[0] * sign, -FAR[1] * sign]
    if spread is not None:
        # In an ill-conditioned design the fiducial reaches many units along some directions.
        steps.append(spread @ np.sign(direction()))
    if (equation.constrained & (unit < 0.01)).any():
        # A bound may lie very many units away, and still cut the group short.
        steps.append(np.sign(sign) * equation.constrained)
    return steps


@np.errstate(all="ignore")
def find_symmetry(
    equation: Equation,
    data: Data,
    centre: np.ndarray,
    unit: np.ndarray,
    spread: np.ndarray | None = None,
) -> Symmetry:
    """Test for an invariant and for a group, near the fit and far from it."""
    size, rows = len(centre), equation.num_rows
    drawn = draw_pivots(equation, data, PROBE_KEY, 1, equation.noise_names)
    pivots = {name: np.asarray(value)[0] for name, value in drawn.items()}
    limit = np.where(equation.constrained, MAX_LOG_STEP, np.inf)

    def designs_after(steps: Any) -> Iterator[tuple[np.ndarray, Any]]:
        points = centre + np.clip(steps, -limit, limit)
        return zip(points - centre, _evaluate(equation, data, pivots, points, centre), strict=True)

    evaluated = designs_after([np.zeros(size), *_probe_steps(equation, unit, spread)])
    _, (first, log_slope) = next(evaluated)
    # Rows are measured in units of their noise, and then evened out, as columns are.
    weight = np.exp(log_slope)[..., None]
    weight = weight / _norms(_unit_columns(first * weight), axis=-1)[..., None]
    weight = np.where(located(data)[:, None], weight, 0.0)

    def probe(found: tuple[np.ndarray, Any], retries: int) -> tuple[np.ndarray, np.ndarray] | None:
        """A step and its weighted design; a shorter step, if that design is not usable."""
        step, design = found[0], (found[1][0] * weight).reshape(2 * rows, size)
        largest = np.abs(design).max(axis=0)
        if largest.min() > 1e-150 and largest.max() < np.inf:
            return step, design
        return probe(next(designs_after([step / 4])), retries - 1) if retries else None

    reference = np.nan_to_num(first * weight, posinf=0, neginf=0).reshape(2 * rows, size)
    base = _pivoted_rows(reference[:rows] / _norms(reference[:rows]))
    tried = [probe(found, 5 * (index < len(NEAR))) for index, found in enumerate(evaluated)]
    probes = [found for found in tried if found is not None]
    finite = np.isfinite(first).all() and None not in tried[: len(NEAR)]

    if finite and (funnel := _explicit_funnel(reference, probes, centre, unit)) is not None:
        return Symmetry(True, True, True, funnel, np.zeros(size), base)
    designs = [design for _, design in probes]
    tolerance = _tolerance(centre, unit)
    group = finite and _spans(reference, designs, tolerance)
    invariant = group or (
        finite
        and all(
            _spans(reference[part], [design[part] for design in designs], tolerance)
            for part in (slice(rows), slice(rows, None))
        )
    )
    steps = np.diag(np.minimum(unit / 2, limit / 6))
    slope = None
    if group and None not in (axes := [probe(found, 2) for found in designs_after(steps)]):
        slope = _haar_slope(reference, [a for a in axes if a is not None], probes, tolerance)
    funnel = _rough_funnel(equation, data, centre, steps, pivots)
    return Symmetry(bool(invariant), bool(group), False, funnel, slope, base)


def _tolerance(centre: np.ndarray, unit: np.ndarray) -> float:
    """A large offset leaves fewer digits to the noise."""
    return min(1e-4, TOLERANCE + 30 * np.finfo(float).eps * float(np.max(np.abs(centre) / unit)))


def _norms(matrix: np.ndarray, axis: int = -2) -> np.ndarray:
    largest = np.abs(matrix).max(axis=axis)
    return np.where(largest > 0, largest, 1.0)


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix / _norms(matrix)[..., None, :]


def _pivoted_rows(matrix: np.ndarray) -> np.ndarray:
    order = scipy.linalg.qr(matrix.T, mode="r", pivoting=True, check_finite=False)[1]
    return np.sort(order[: matrix.shape[1]]).astype(np.int64)


def _spans(reference: np.ndarray, designs: list[np.ndarray], tolerance: float) -> bool:
    """Whether the columns of every design lie in the column space of `reference`."""
    basis = np.linalg.qr(_unit_columns(reference))[0]
    columns = map(_unit_columns, designs)
    return all(np.abs(c - basis @ (basis.T @ c)).max() < tolerance for c in columns)


def _explicit_funnel(
    reference: np.ndarray,
    probes: list[tuple[np.ndarray, np.ndarray]],
    centre: np.ndarray,
    unit: np.ndarray,
) -> np.ndarray | None:
    """The funnel Γ, if D(z + step) = D(z) (I - diag(step) Γ) at every probe.

    That is the mark of locations and log scales whose group law is explicit.
    """
    scale = _norms(reference)
    inverse = np.linalg.pinv(reference / scale, rcond=1e-15)
    changes = sum(step[:, None] * (inverse @ (reference - design)) for step, design in probes)
    found = changes / (scale * sum(step**2 for step, _ in probes))[:, None]
    found = np.where(np.abs(found * unit) > 1e-3, found, 0.0)
    tolerance = _tolerance(centre, unit)
    # Whole exponents are the rule, and ill-conditioned designs need them exact.
    for funnel in (np.round(2 * found) / 2, found):
        if (funnel.any(axis=0) & funnel.any(axis=1)).any():
            continue
        if all(
            (
                np.abs(reference - transform_rows(funnel.T * s, reference) - d)
                < tolerance * _norms(d)
            ).all()
            for s, d in probes
        ):
            return funnel
    return None


def _haar_slope(
    reference: np.ndarray,
    axes: list[tuple[np.ndarray, np.ndarray]],
    probes: list[tuple[np.ndarray, np.ndarray]],
    tolerance: float,
) -> np.ndarray | None:
    """The gradient of the log Jacobian, if that is linear in z."""

    def log_volume(design: np.ndarray) -> float:
        return float(np.log(np.abs(np.diag(np.linalg.qr(design, mode="r")))).sum())

    level = log_volume(reference)
    slope = np.array([(log_volume(design) - level) / step.sum() for step, design in axes])
    # The fiducial may reach far beyond the probes, so only an exact slope will do.
    lengths = np.array([abs(step.sum()) for step, _ in axes])
    slope = np.where(np.abs(slope) * lengths < 100 * tolerance, 0.0, np.round(2 * slope) / 2)
    errors = [abs(log_volume(design) - level - slope @ step) for step, design in axes + probes]
    return slope if np.max(errors) < 100 * tolerance else None


def _rough_funnel(
    equation: Equation, data: Data, centre: np.ndarray, steps: np.ndarray, pivots: Values
) -> np.ndarray:
    """How each coordinate's width depends on the others, at fixed noise. It only aids sampling."""
    points = np.vstack([centre, centre + steps])
    log_widths = -np.log(
        [
            np.linalg.norm(designs[1] * np.exp(log_slopes[1])[:, None], axis=0)
            for designs, log_slopes in _evaluate(equation, data, pivots, points, points)
        ]
    )
    change = np.nan_to_num((log_widths[1:] - log_widths[0]).T, posinf=0, neginf=0)
    np.fill_diagonal(change, 0.0)
    causes, suffers = np.abs(change).max(axis=0), np.abs(change).max(axis=1)
    is_scale = (causes > 0.1) & (causes > 2 * suffers)
    return np.where(~is_scale[:, None] & is_scale, change / np.diag(steps), 0.0)
