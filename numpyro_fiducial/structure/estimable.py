"""Find the variables that depend on the choice among a model's many solutions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numpyro_fiducial.equation.core import Equation
from numpyro_fiducial.equation.dataset import describe_column
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.aliases import designs_at
from numpyro_fiducial.structure.orbits import KEY
from numpyro_fiducial.structure.order import EPS, Evaluate, full_coordinates, unknowns_at
from numpyro_fiducial.structure.record import Structure

# Steps in units of the noise. The long ones reach a function that is flat near the fit.
_LENGTHS = np.array([1.0, 1.0, 1e3, -1e3, 1e6, -1e6])


@np.errstate(all="ignore")
def unidentified(
    structure: Structure, evaluate: Evaluate, names: Sequence[str]
) -> tuple[dict[str, np.ndarray], str]:
    """Which elements change along the aliases, and a reason that names the dependent columns."""
    equation, generator = replace(structure.equation, free=None), np.random.default_rng(0)
    geometry = structure.geometry
    jitter = generator.uniform(-0.3, 0.3, (len(_LENGTHS), len(geometry.unit))) * geometry.unit
    starts = full_coordinates(structure, geometry.centre + jitter)
    null = _null_directions(structure, equation, starts[0])
    steps = _LENGTHS[:, None] * (generator.normal(size=(len(_LENGTHS), null.shape[1])) @ null.T)
    # Steps of the same sizes that are no aliases show what counts as a change, in any units.
    others = steps * generator.normal(size=(3, *steps.shape))
    nudges = 4 * EPS * np.abs(starts) * generator.choice([-1, 1], starts.shape)
    points = starts + np.stack([0 * steps, steps, nudges, *others])
    params, _ = unknowns_at(structure, points.reshape(-1, equation.num_columns))
    values = evaluate(params, np.zeros(points[..., 0].size, int), names)

    flags = {}
    for name in names:
        value = values[name].reshape(*points.shape[:2], -1) * 1.0
        moved, rounding, *elsewhere = np.abs(value[1:] - value[0])
        tolerance = 1e-7 * np.abs(_LENGTHS[:, None]) * np.fmax.reduce(elsewhere)
        tolerance += 100 * (rounding.max(axis=0) + EPS * np.abs(value[0]))
        flags[name] = (moved > tolerance).any(axis=0).reshape(values[name].shape[1:])
    columns = [describe_column(equation, int(j)) for j in np.flatnonzero(null.any(axis=1))]
    listed = ", ".join(columns[:20]) + f" and {len(columns) - 20} more" * (len(columns) > 20)
    if len(columns) == 1:
        return flags, f"the column of {listed} is zero"
    return flags, f"the columns of {listed} are linearly dependent"


def _null_directions(structure: Structure, equation: Equation, z: np.ndarray) -> np.ndarray:
    """The aliases as columns of one noise unit each.

    An orthonormal basis would lose the coordinates whose units are small.
    """
    drawn = draw_pivots(equation, structure.data, KEY, 1, equation.noise_names)
    design = on_host(designs_at(equation, structure.data, z[None], drawn))[0]
    free = list(structure.equation.free or ())
    fixed = np.setdiff1d(np.arange(len(z)), free)
    scale = np.abs(design).max(axis=0)
    scale = np.where(scale > 0, scale, 1.0)
    even = design / scale
    even /= np.maximum(np.abs(even).max(axis=1, keepdims=True), 1e-300)
    null = np.zeros((len(z), len(fixed)))
    null[fixed] = np.eye(len(fixed))
    null[free] = -np.linalg.lstsq(even[:, free], even[:, fixed], rcond=1e-15)[0]
    assert structure.aliases is not None
    null[~structure.aliases.any(axis=1)] = 0.0
    null[np.abs(null) < 1e-10] = 0.0
    involved = null[free].any(axis=1) if null[free].any() else slice(None)
    return null / scale[:, None] * np.median((structure.geometry.unit * scale[free])[involved])
