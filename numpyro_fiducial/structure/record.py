"""What the library has found out about an equation at one data set."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.density import Jacobian
from numpyro_fiducial.structure.fit import Fit, Objective, volume_share

Kind = Literal["simple", "conditional", "generalized", "selected", "set-valued"]
Route = Literal["solve", "chain", "nuts", "sets"]


class Geometry(NamedTuple):
    """The shape of the likelihood near the fit, in the coordinates z. Arrays only.

    Attributes
    ----------
    centre
        A rough fit, at which the equation can be solved for its noise.
    spread
        A (p, p) factor: `spread @ spread.T` is the covariance that the noise's scale suggests.
    unit
        For each coordinate, the step that moves the noise by about its own spread.
    funnel
        The width of coordinate j grows as `exp(funnel[j] @ (z - centre))`. Rows that are not
        zero belong to locations, columns that are not zero to log scales, and none to both.
    noise_centre, noise_spread
        The median and a robust standard deviation of each row's pivot.
    """

    centre: Any
    spread: Any
    unit: Any
    funnel: Any
    noise_centre: Any
    noise_spread: Any


@dataclass(frozen=True)
class Structure:
    """An equation, its data, and how to draw from their fiducial.

    Attributes
    ----------
    route
        The sampler: "solve" (as many equations as unknowns), "chain", "nuts" (carried noise or
        many unknowns) or "sets" (counts).
    geometry
        On the routes "solve" and "sets", only `centre` and `unit` are set.
    base
        p observed rows that determine the unknowns well.
    invariant, group
        Whether a maximal invariant exists, and whether a group acts, at least locally.
    explicit_group
        The group is known to be complete, with the law
        `z ∘ h = z + exp(funnel @ (z - centre)) * h`, whose identity step is h = 0.
    aliases
        For kind "selected": an orthonormal basis, as columns, of the directions in the full z
        along which the equation does not change. `equation.free` leaves them out.
    bounds
        Where `equation.relaxed` is set: the one unknown's constraint, to which draws are clipped.
    fit
        Where the likelihood was climbed: the top that `objective` reached at these data.
    heavy_tailed
        On the route "chain": the noise has tails that can leave ridges at small scales.
    sobol_length
        On the route "solve": if not 0, the noise is Sobol' points in blocks of this length.
    """

    kind: Kind
    route: Route
    equation: Equation
    data: Data
    geometry: Geometry
    base: np.ndarray
    jacobian: Jacobian = field(default_factory=Jacobian)
    invariant: bool = False
    group: bool = False
    explicit_group: bool = False
    aliases: np.ndarray | None = None
    bounds: tuple[float, float] | None = None
    fit: Fit | None = None
    heavy_tailed: bool = False
    sobol_length: int = 0

    @property
    def objective(self) -> Objective:
        """The likelihood, tilted so that its top lies in the bulk of the fiducial."""
        geometry, known = self.geometry, self.explicit_group or self.equation.relaxed
        widening = geometry.funnel.sum(axis=0)
        # A little less than the funnel's own tilt lets borderline infinite mass show itself.
        tilt = (widening - np.sign(widening) / 4) * known
        volume = np.float64(0.0) if known else volume_share(self.equation)
        return Objective(geometry.noise_centre, geometry.noise_spread, np.True_, tilt, volume, {})
