"""Joint confidence sets from the pivot: Theorem 4 of Taraldsen and Lindqvist."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial import results
from numpyro_fiducial.decisions.display import Printable
from numpyro_fiducial.decisions.intervals import interval
from numpyro_fiducial.decisions.montecarlo import Sorted, mcse_of_mean
from numpyro_fiducial.derived.stored import stored_unknowns
from numpyro_fiducial.distributions.standard import has_density
from numpyro_fiducial.equation import implicit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.density import log_likelihood
from numpyro_fiducial.equation.inverse import (
    by_row,
    invert,
    is_invertible,
    solved_noise,
)
from numpyro_fiducial.equation.noise import draw_pivots, host_law
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_probability, clean
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS, in_pieces
from numpyro_fiducial.structure.guarantees import model_obstacle
from numpyro_fiducial.structure.orbits import KEY, make_probes
from numpyro_fiducial.structure.record import Structure

PIECE = 1024
NUM_PIVOTS = 2**16
# Where a density is flat, as for uniform noise, the distance from its middle decides.
TIE_BREAK = 1e-6

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class Region(Printable):
    """A joint confidence set for all the unknowns.

    Attributes
    ----------
    level
        The probability that such a set holds the true values.
    guarantee
        ``"exact"``, or else the guarantee that holds, with its `reason`.
    mcse
        The Monte Carlo error in `level`, from finding the set's boundary by draws.
    """

    level: float
    guarantee: str
    reason: str
    mcse: float
    _shapes: Mapping[str, tuple[int, ...]] = field(kw_only=True)
    _inside: Callable[[Arrays], np.ndarray] = field(kw_only=True)

    def contains(self, params: Mapping[str, Any]) -> Any:
        """Whether the set holds `params`, a dict with a value for each unknown.

        Extra leading axes, as from `numpy.meshgrid`, are broadcast and give an array of answers.
        """
        if not isinstance(params, Mapping) or not params.keys() >= self._shapes.keys():
            raise FiducialError(f"Give a dict with a value for each of {list(self._shapes)}.")
        arrays = {n: np.asarray(clean(f"params[{n!r}]", params[n])) for n in self._shapes}
        leading = {n: a.shape[: a.ndim - len(self._shapes[n])] for n, a in arrays.items()}
        for name, shape in self._shapes.items():
            if (*leading[name], *shape) != arrays[name].shape or arrays[name].dtype == object:
                raise FiducialError(
                    f"Unknown {name!r} takes numbers of shape {shape}, but is given "
                    f"{params[name]!r:.60}."
                )
        try:
            lead = np.broadcast_shapes(*leading.values())
        except ValueError:
            raise FiducialError(f"The leading axes {leading} of `params` do not match.") from None
        flat = {
            name: np.broadcast_to(arrays[name] * 1.0, (*lead, *shape)).reshape(-1, *shape)
            for name, shape in self._shapes.items()
        }
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
            inside = self._inside(flat).reshape(lead)
        return inside if lead else bool(inside)

    def _table(self) -> tuple[str, list[list[str]], list[str]]:
        row = [", ".join(self._shapes), f"{self.mcse:.2g}", self.guarantee]
        title = f"{100 * self.level:.12g}% joint confidence set"
        return title, [["", "mcse of level", "guarantee"], row], [self.reason]


def region(structure: Structure, idata: results.InferenceData, level: float) -> Region:
    """The unknowns whose noise u(θ, y) lies in a set of probability `level`, where it is densest.

    With a group the density is taken against the group's own volume, which gives the set of
    highest likelihood: in a linear model, an ellipsoid for each value of the scale.
    """
    level, equation = check_probability("level", level), structure.equation
    shapes = {name: equation.shape(name) for name in equation.unknown_names}
    make = functools.partial(Region, level, _shapes=shapes)
    invertible = is_invertible(equation)
    pivotal = invertible and equation.num_noise == equation.num_rows
    if structure.route in ("solve", "sets") and equation.num_columns == 1 and not structure.group:
        return _from_interval(make, idata, level, *shapes)
    if (
        structure.route == "sets"
        or not pivotal
        or not (structure.invariant or structure.route == "solve")
    ):
        raise FiducialError(
            f"This model of kind {structure.kind!r} has no pivot u(θ, y) of known law, so it has "
            "no exact joint set. Use `nf.interval` for each variable."
        )

    marks = functools.partial(_marks, structure)
    if structure.route == "solve" and not structure.group:
        # The pivot's law needs no solutions, and so stays right where some noise has none.
        pivots = draw_pivots(equation, structure.data, KEY, NUM_PIVOTS, equation.noise_names)
        density, base = _in_pieces(_pivot_marks, structure, pivots)
        layout, obstacle = (1, NUM_PIVOTS), model_obstacle(structure)
    else:
        density, base = marks(stored_unknowns(equation, idata))
        layout = next(iter(results.read(idata, "posterior").values())).shape[:2]
        obstacle = model_obstacle(structure)
        if obstacle is None and not structure.explicit_group and make_probes(structure) is None:
            obstacle = "the unknowns' range is cut short, so the draws do not give the pivot's law"
    middle = np.median(base, axis=0)
    spread = np.median(np.abs(base - middle), axis=0)

    def score(density: np.ndarray, base: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            value = density - TIE_BREAK * np.log1p(np.sum(((base - middle) / spread) ** 2, axis=1))
        return np.where(np.isnan(value), -np.inf, value)

    scores = score(density, base).reshape(layout)
    least, _ = Sorted(scores, "the pivot").estimate(1 - level)
    return make(
        "approximate" if obstacle else "exact",
        obstacle or "",
        mcse_of_mean(scores >= least),
        _inside=lambda params: score(*marks(params)) > least,
    )


def _from_interval(
    make: Callable[..., Region], idata: results.InferenceData, level: float, name: str
) -> Region:
    """With one unknown, the fiducial CDF is itself the pivot."""
    limits = interval(idata, name, level)

    def inside(params: Arrays) -> np.ndarray:
        return (limits.low <= params[name]) & (params[name] <= limits.high)

    draws = results.read(idata, "posterior")[name]
    error = mcse_of_mean(inside({name: draws}).reshape(draws.shape[:2])) if limits.mcse else 0.0
    guarantee = np.ravel(limits.guarantee)[0].item()
    return make(guarantee, limits.reason * (guarantee != "exact"), error, _inside=inside)


def _marks(structure: Structure, params: Arrays) -> tuple[np.ndarray, np.ndarray]:
    equation = structure.equation
    if any(np.iscomplexobj(v) and equation.dtype(n).kind != "c" for n, v in params.items()):
        raise FiducialError(f"The unknowns {list(params)} are real, but a complex value is given.")
    typed = {name: value.astype(equation.dtype(name)) for name, value in params.items()}
    return _in_pieces(_fitted_marks, structure, typed)


def _in_pieces(function: Callable[..., Any], structure: Structure, values: Any) -> Any:
    equation, data = structure.equation, structure.data
    laws = [host_law(equation, data, name) for name in equation.noise_names]
    dense = all(map(has_density, laws))
    form = "likelihood" if structure.group else "density" if dense else "flat"
    size = min(PIECE, max(1, MAX_BATCH_ELEMENTS // implicit.num_elements(equation)))
    piece = functools.partial(function, equation, data, structure.base, form=form)
    return in_pieces(piece, size, values)


@kernel
def _fitted_marks(equation: Equation, data: Data, base: Array, params: Values, *, form: str) -> Any:
    """The log density of the noise behind the data, and its pivots at the base rows."""

    def one(params: Values) -> tuple[Array, Array]:
        if form == "flat":
            terms, noise = jnp.zeros_like(data.y), invert(equation, data, params, {}).noise
        else:
            terms, noise = log_likelihood(equation, data, params, {})
        own, pivots = _describe(
            equation, data, equation.pivots_from_noise(data, params, noise), form
        )
        if form != "likelihood":
            terms = terms.at[base].set(own[base])
        allowed = [
            jnp.all(equation.constraint(data, params, name)(value))
            for name, value in params.items()
            if not jnp.iscomplexobj(value)
        ]
        return jnp.where(jnp.array([True, *allowed]).all(), terms.sum(), -jnp.inf), pivots[base]

    return jax.vmap(one)(params)


@kernel
def _pivot_marks(equation: Equation, data: Data, base: Array, pivots: Values, *, form: str) -> Any:
    density, rows = jax.vmap(lambda draw: _describe(equation, data, draw, form))(pivots)
    return density.sum(axis=1), rows[:, base]


def _describe(equation: Equation, data: Data, pivots: Values, form: str) -> tuple[Array, Array]:
    """Each row's share of the pivots' log density, and its pivot."""
    densities = {}
    for name in solved_noise(equation):
        law, value = equation.pivot_law(data, name), pivots[name]
        density = jnp.zeros(())
        if form == "density":
            density = jnp.where(law.support(value), law.log_prob(value), -jnp.inf)
            density = jnp.expand_dims(density, range(-law.event_dim, 0)) / math.prod(
                law.event_shape
            )
        densities[name] = density
    return by_row(equation, densities), by_row(equation, pivots)
