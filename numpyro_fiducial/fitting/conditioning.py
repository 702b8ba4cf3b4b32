"""The fiducial of a larger model, conditioned on a constraint C(θ) = 0 among its unknowns.

Its density is π(θ) / |∂C/∂θₑ|, where π is the larger model's and θₑ is the eliminated unknown.
So the answer depends on how C is written, and not only on where it is zero.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from numpyro_fiducial.distributions.standard import innermost
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import bind, with_observed
from numpyro_fiducial.equation.density import Jacobian, log_jacobian
from numpyro_fiducial.equation.inverse import carried_noise
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.bound import Bound, bind_function
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.roots import solve_increasing
from numpyro_fiducial.structure.classify import classify, classify_with_factor
from numpyro_fiducial.structure.record import Structure


class Conditioned:
    """A model function in which one unknown is solved from the others."""

    def __init__(self, fn: Callable[..., Any], condition: Callable[..., Any], name: str) -> None:
        if not callable(condition):
            raise FiducialError(f"`condition` must be a function, but is {condition!r:.60}.")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.condition, self.name = fn, condition, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def is_hidden(site: dict[str, Any]) -> bool:
            return site["type"] != "param" or site["name"] == self.name

        # A first run declares the other unknowns, some of which may come after this one.
        with (
            handlers.block(hide_fn=is_hidden),
            handlers.trace() as trace,
            handlers.seed(rng_seed=0),
        ):
            self.fn(*args, **kwargs)
        params = {name: site["value"] for name, site in trace.items() if site["type"] == "param"}
        if self.name not in params or len(params) == 1:
            raise FiducialError(
                f"`eliminate` must name one of several unknowns, but is {self.name!r} and the "
                f"model's unknowns are {list(params)}."
            )
        limit = trace[self.name]["kwargs"].get("constraint", constraints.real)
        params[self.name] = numpyro.deterministic(self.name, self._solve(params, limit))
        with handlers.block(hide_fn=lambda site: site["type"] == "param"):
            return handlers.substitute(self.fn, data=params)(*args, **kwargs)

    def mismatch(self, params: Values) -> Array:
        """C(θ), in the shape of the eliminated unknown."""
        value, shape = jnp.asarray(self.condition(dict(params))), jnp.shape(params[self.name])
        if value.size != np.prod(shape) or not jnp.issubdtype(value.dtype, jnp.floating):
            raise FiducialError(
                f"The condition must return one real number, to be set to zero, for each element "
                f"of {self.name!r} (shape {shape}); got {value.dtype} of shape {value.shape}."
            )
        return value.reshape(shape)

    def _solve(self, params: Values, limit: Any) -> Array:
        if innermost(limit).event_dim:
            raise FiducialError(
                f"Unknown {self.name!r} cannot be eliminated, as its constraint ties its elements "
                "together. Eliminate another."
            )
        transform = biject_to(limit)

        def mismatch(free: Array) -> Array:
            return self.mismatch(params | {self.name: transform(free)})

        # Not the user's guess: 0 is common, and is a pole of every ratio.
        start = jnp.full(jnp.shape(params[self.name]), 0.125)
        ones = jnp.ones_like(start)
        sign = jnp.where(jax.jvp(mismatch, (start,), (ones,))[1] < 0, -1.0, 1.0)
        free = solve_increasing(lambda free: sign * mismatch(free), start)
        return jnp.where(jnp.isfinite(free), transform(free), jnp.nan)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Factor:
    """What multiplies the likelihood: the larger model's Jacobian, over |∂C/∂θₑ|."""

    data: Data
    jacobian: Jacobian
    mismatch: Bound
    larger: Equation = field(metadata={"static": True})
    name: str = field(metadata={"static": True})

    def complete(self, equation: Equation, data: Data, z: Array) -> Values:
        """The larger model's unknowns."""
        params = equation.unknowns(data, z)
        return params | equation.program.read("variable", data.leaves, params, [self.name])

    def along(self, params: Values) -> Callable[[Array], Array]:
        """C as a function of the eliminated unknown."""
        return lambda value: self.mismatch(params | {self.name: value})

    def __call__(self, equation: Equation, data: Data, z: Array, noise: Values) -> Array:
        larger, jacobian, params = self.larger, self.jacobian, self.complete(equation, data, z)
        whole = with_observed(larger, self.data, equation.unflatten(data.y))
        jacobian = jacobian.rescaled(larger, whole)
        point, value = larger.coordinates(whole, params), params[self.name]
        _, slope = jax.jvp(self.along(params), (value,), (jnp.ones_like(value),))
        factor = log_jacobian(larger, whole, jacobian, point, noise) - jnp.log(jnp.abs(slope)).sum()
        return factor - larger.log_volume(whole, point) + equation.log_volume(data, z)


def classify_model(fn: Callable[..., Any], call: Call | None, *bound: Any) -> Structure:
    """`classify(*bound)`, for a function that may be conditioned."""
    if not isinstance(fn, Conditioned):
        return classify(*bound)
    assert call is not None
    structure = classify_model(fn.fn, call, *bind(fn.fn, call.args, call.kwargs))
    larger, name = structure.equation, fn.name
    if structure.kind in ("selected", "set-valued") or carried_noise(larger):
        raise FiducialError(
            "`.given` needs a model whose fiducial has a density in closed form: continuous data, "
            "every unknown identified, and one noise value for each observation."
        )
    if any(name in larger.program.reads("constraint", other) for other in larger.unknown_names):
        raise FiducialError(f"A constraint depends on {name!r}. Eliminate another unknown.")
    shapes = {
        n: jax.ShapeDtypeStruct(larger.shape(n), larger.dtype(n)) for n in larger.unknown_names
    }
    mismatch = bind_function("condition", fn.mismatch, Call((), {}), shapes)
    factor = _Factor(structure.data, structure.jacobian, mismatch, larger, name)

    equation, data, _ = bound
    # The larger fit is in the data's units, and the first guess may leave C without a root.
    guess = on_host(_project(equation, data, factor, structure.geometry.centre))
    steps = np.random.default_rng(0).normal(size=(16, larger.num_columns))
    points = structure.geometry.centre + 2 * structure.geometry.unit * steps
    crosses = _crosses(equation, data, factor, guess, structure.geometry.unit)
    if not (on_host(_has_one_root(larger, factor, points)) and on_host(crosses)):
        raise FiducialError(
            f"The condition must determine each element of {name!r} on its own, be monotone in it "
            "and have a slope where it is zero. Write it so, as in `a - b`; constrain the "
            "unknown; or eliminate another."
        )
    return classify_with_factor(equation, data, guess, factor)


@kernel
def _project(equation: Equation, data: Data, factor: _Factor, point: Array) -> Any:
    params = factor.larger.unknowns(factor.data, point)
    return equation.coordinates(data, {name: params[name] for name in equation.unknown_names})


@kernel
def _has_one_root(larger: Equation, factor: _Factor, points: Array) -> Array:
    """Whether C is elementwise, and runs one way on both sides of each point."""
    columns = larger.columns[factor.name]

    def check(point: Array) -> Array:
        own = point[columns]
        ladder = np.sinh(np.linspace(-3, 3, 24))[:, None]
        grid = jnp.sort(jnp.concatenate([own + ladder, own * ladder / 4]), axis=0)
        if larger.constrained[columns].all():
            grid = own + ladder

        def mismatch(own: Array) -> Array:
            return factor.mismatch(larger.unknowns(factor.data, point.at[columns].set(own))).ravel()

        slopes = jax.vmap(jax.jacfwd(mismatch))(grid)
        diagonal = jnp.diagonal(slopes, axis1=1, axis2=2)
        separate = ~jnp.any(jnp.abs(slopes) * (1 - np.eye(len(own))) > 0)
        steps = jnp.diff(jax.vmap(mismatch)(grid), axis=0)
        clear = jnp.abs(steps) > 1e-12 * jnp.abs(mismatch(own))
        rises, falls = (clear & (steps > 0)).any(axis=0), (clear & (steps < 0)).any(axis=0)
        return separate & jnp.all(~(rises & falls) & (jnp.abs(diagonal) > 0).any(axis=0))

    return jax.vmap(check)(points).all()


@kernel
def _crosses(equation: Equation, data: Data, factor: _Factor, z: Array, unit: Array) -> Array:
    """Whether C is linear near its root, where (a - b)³ is not. True if z has no root."""
    larger = factor.larger
    point = larger.coordinates(factor.data, factor.complete(equation, data, z))
    columns = larger.columns[factor.name]
    step = jnp.zeros_like(unit).at[columns].set(1e-3 * unit[columns])

    def mismatch(point: Array) -> Array:
        return factor.mismatch(larger.unknowns(factor.data, point))

    value, rise = jax.jvp(mismatch, (point,), (step,))
    return ~jnp.any(jnp.abs(mismatch(point + step) - value - rise) > jnp.abs(rise) / 2)
