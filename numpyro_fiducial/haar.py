"""Bayesian counterparts: NumPyro models whose posterior is the fiducial."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import Delta, Distribution, ImproperUniform, constraints
from numpyro.infer import init_to_uniform

from numpyro_fiducial.derived.likelihood import event_dim, pointwise
from numpyro_fiducial.derived.simulation import (
    forward_equation,
    noise_law,
    sample_noise,
    site_names,
)
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import equation_of, read_data
from numpyro_fiducial.equation.density import Jacobian, log_jacobian, log_likelihood, site_scales
from numpyro_fiducial.equation.inverse import carried_noise, closed_form, invert, is_invertible
from numpyro_fiducial.equation.program import Leaves, Program, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import is_traced, on_host
from numpyro_fiducial.samplers.run import run
from numpyro_fiducial.structure.fit import PROBE_KEY
from numpyro_fiducial.structure.record import Structure


def bayesian_model(
    fn: Callable[..., Any],
    make_call: Callable[[tuple[Any, ...], dict[str, Any]], Any],
    find_structure: Callable[[Any], Structure],
    call: Any,
    haar: bool,
) -> "BayesianModel":
    """The model with the right Haar prior or, unless `haar`, with the Jacobian in its place."""
    model = BayesianModel(fn, make_call, find_structure, haar)
    if call is not None:
        with _apart():
            model.known = model.analyse(call)
    return model


@dataclass
class Known:
    """What a structure says of the density, and the trace in the caller's precision it fits."""

    blocks: Any
    slope: np.ndarray | None
    base: np.ndarray | None
    scaled: bool
    start: dict[str, np.ndarray]
    program: Program | None = None
    leaves: Leaves = ()


class BayesianModel:
    """A NumPyro model with the signature of the data generating function.

    Attributes
    ----------
    init_strategy
        Starts NUTS or an autoguide near the fit, whatever the units of the data.
    """

    def __init__(self, fn: Any, make_call: Any, find_structure: Any, haar: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.make_call, self.find_structure, self.haar = (
            fn,
            make_call,
            find_structure,
            haar,
        )
        self.known: Known | None = None
        self.init_strategy = functools.partial(init_to_fit)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        call = self.make_call(args, kwargs)
        own_args, own_kwargs = jax.tree.map(_in_callers_precision, (call.args, call.kwargs))
        call = replace(call, args=own_args, kwargs=own_kwargs)
        program, leaves = trace_program(self.fn, call.args, call.kwargs)
        sites = site_names(self.fn, program)
        if not set(sites) <= set(program.names("observed")):
            _declare_forward(*forward_equation(self.fn, call, sites))
            return
        # Only densities need the structure, so predictions may be made at any arguments.
        find = functools.cache(functools.partial(self._recall, program, leaves, args, kwargs))
        if self.known is None:
            find()
        _declare_density(equation_of(program), leaves, find)

    def __getstate__(self) -> dict[str, Any]:
        known = self.known and replace(self.known, program=None, leaves=())
        return vars(self) | {"known": known}

    def analyse(self, call: Any) -> Known:
        """Find the structure at concrete arguments, in float64."""
        structure = self.find_structure(call)
        _require_density(structure)
        if structure.jacobian.factor is not None:
            raise FiducialError("A model from `.given` has no NumPyro form. Use its `.sample`.")
        if self.haar and not structure.group:
            raise FiducialError(
                f"No group acts on this model (its kind is {structure.kind!r}), so it has no Haar "
                "prior. `.density_model()` gives its fiducial density as a NumPyro model."
            )
        equation, jacobian = structure.equation, structure.jacobian
        slope = None if equation.relaxed else jacobian.slope
        scaled = jacobian.row_scale is not None
        return Known(equation.blocks, slope, jacobian.base, scaled, _starting_values(structure))

    def _recall(self, program: Program, leaves: Leaves, args: Any, kwargs: Any) -> Known:
        known = self.known
        if is_traced(leaves):
            if known is None or not _fits(known, program):
                raise FiducialError(
                    "The model's structure cannot be found from traced arguments. Pass concrete "
                    "ones of the same shapes to `.haar_model(...)` or `.density_model(...)`."
                )
            # Other covariates may make the base rows singular.
            return replace(known, base=None)
        if known is None or known.program is not program or not _equal(known.leaves, leaves):
            with _apart():
                known = self.analyse(self.make_call(args, kwargs))
            copies = tuple(np.array(leaf) for leaf in leaves)
            known = self.known = replace(known, program=program, leaves=copies)
        return known


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Compute at once and in float64, whatever traces and handlers the caller has open."""
    with jax.core.eval_context(), jax.enable_x64(True), handlers.block():
        yield


def _in_callers_precision(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)


def _equal(first: Leaves, second: Leaves) -> bool:
    return all(map(np.array_equal, first, second))


def _fits(known: Known, program: Program) -> bool:
    shapes = {name: program.aval("guess", name).shape for name in program.names("guess")}
    return shapes == {name: value.shape for name, value in known.start.items()}


def _require_density(structure: Structure) -> None:
    equation = structure.equation
    if structure.kind == "set-valued":
        cause = "The fiducial of discrete data is a random set"
    elif structure.kind == "selected":
        cause = "The data do not determine every unknown"
    elif not is_invertible(equation):
        cause = f"Site(s) {equation.site_names} cannot be solved for noise that has a density"
    else:
        return
    raise FiducialError(
        f"{cause}, so there is no fiducial density: neither `.haar_model` nor `.density_model` "
        "applies. Use `.sample`."
    )


def _starting_values(structure: Structure) -> dict[str, Any]:
    """The fit or, where bounded noise rules that out, a draw from the fiducial."""
    equation, data, centre = structure.equation, structure.data, structure.geometry.centre
    params, possible = on_host(_at_centre(equation, data, centre))
    if possible and not equation.relaxed:
        return params
    draws = on_host(run(structure, data, PROBE_KEY, 1, 200))
    inside = np.argmin(draws.stats.get("on_boundary", [False]))
    return {name: value[inside] for name, value in draws.params.items()}


@kernel
def _at_centre(equation: Equation, data: Data, z: Array) -> tuple[Values, Any]:
    params = equation.unknowns(data, z)
    if carried_noise(equation):
        return params, True
    return params, jnp.isfinite(log_likelihood(equation, data, params, {})[0].sum())


def init_to_fit(site: dict[str, Any] | None = None) -> Any:
    """A NumPyro initialisation strategy that puts each unknown at its fit."""
    if site is None:
        return functools.partial(init_to_fit)
    if site["type"] == "sample" and site["value"] is None:
        start = getattr(site["fn"], "start", None)
        return init_to_uniform(site, radius=0.5) if start is None else jnp.asarray(start())
    return None


class Weighted(Distribution):
    """A law times a weight. The prior lives in the sites, as ArviZ reads a factor as data."""

    def __init__(self, base: Distribution, log_weight: Any = None, start: Any = None) -> None:
        self.base, self.log_weight, self.start = base, log_weight, start
        super().__init__(event_shape=base.shape(), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.base.to_event().support

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.base.sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        density = self.base.to_event().log_prob(value)
        return density if self.log_weight is None else density + self.log_weight(value)


class Likelihood(Distribution):
    """An observed site, with one term of log density for each observation."""

    support = constraints.real

    def __init__(self, shape: tuple[int, ...], event_dim: int, terms: Any) -> None:
        self.terms, cut = terms, len(shape) - event_dim
        super().__init__(shape[:cut], shape[cut:], validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return self.terms(value)


class Densities(NamedTuple):
    """The two factors of the density at one call, with the structure found only when needed."""

    equation: Equation
    data: Data
    find: Callable[[], Known]

    def invertible(self) -> Equation:
        if closed_form(self.equation) is not None:
            return self.equation
        # JAX ties a NumPy array to the precision in which it first meets it, hence the copies.
        return replace(self.equation, blocks=copy.deepcopy(self.find().blocks))

    def start(self, name: str) -> np.ndarray:
        return self.find().start[name].copy()

    def log_prior(self, values: Values, name: str, value: Array) -> Array:
        known = self.find()
        slope = None if known.slope is None else tuple(known.slope.tolist())
        base = None if known.base is None else tuple(known.base.tolist())
        values = values | {name: value}
        return _log_prior(
            self.invertible(), self.data, values, slope=slope, base=base, scaled=known.scaled
        )

    def log_likelihood(self, values: Values, site: str, value: Array) -> Array:
        return _site_terms(self.invertible(), self.data, values, value, site=site)


def _declare_density(equation: Equation, leaves: Leaves, find: Callable[[], Known]) -> None:
    program = equation.program
    data = read_data(equation, leaves)[0]._replace(leaves=leaves)
    densities = Densities(equation, data, find)
    carried = carried_noise(equation)
    last = [*equation.unknown_names, *carried][-1]
    values: Values = {}

    def weight(name: str) -> Any:
        return functools.partial(densities.log_prior, dict(values), name) if name == last else None

    for name in equation.unknown_names:
        start = functools.partial(densities.start, name)
        prior = Weighted(_flat(equation, data, values, name), weight(name), start)
        values[name] = numpyro.sample(name, prior)
    for name in carried + [n for n in program.names("law") if n not in equation.noise_names]:
        values[name] = _declare_noise(equation, data, values, name, weight(name))

    solved = set(equation.noise_names) - set(carried)
    noise: Values = {}
    if any(program.reads("variable", name) & solved for name in program.names("variable")):
        noise = _solved_noise(densities.invertible(), data, values)
    _declare_variables(equation, data, values | noise)
    for site, observed in equation.unflatten(data.y).items():
        terms = functools.partial(densities.log_likelihood, values, site)
        law = Likelihood(observed.shape, event_dim(densities.invertible(), site), terms)
        numpyro.sample(site, law, obs=observed)


def _declare_forward(equation: Equation, leaves: Leaves) -> None:
    """Without data the model generates them, as `Predictive` expects."""
    data, carried = Data(leaves, None), carried_noise(equation)
    values: Values = {}
    for name in equation.unknown_names:
        values[name] = numpyro.sample(name, Weighted(_flat(equation, data, values, name)))
    for name in equation.program.names("law"):
        if name in carried or name not in equation.noise_names:
            values[name] = _declare_noise(equation, data, values, name, None)
        elif (key := numpyro.prng_key()) is not None:
            values[name] = sample_noise(equation, data, values, name, key)
    _declare_variables(equation, data, values)
    for site, value in equation.program.read("generated", leaves, values).items():
        numpyro.sample(site, Delta(value))


def _flat(equation: Equation, data: Data, values: Values, name: str) -> Distribution:
    support = equation.constraint(data, values, name)
    return ImproperUniform(support, (), equation.shape(name), validate_args=False)


def _declare_noise(
    equation: Equation, data: Data, values: Values, name: str, log_weight: Any
) -> Array:
    """Sample a site's standard noise, and show it as the user's function sees it."""
    program, law = equation.program, Weighted(noise_law(equation, data, values, name), log_weight)
    if program.atoms("noise", name)[0] is program.inputs[name]:
        return numpyro.sample(name, law)
    noise = numpyro.sample(f"{name}_standard", law)
    numpyro.deterministic(name, equation.noise_sites(data, values, {name: noise})[name])
    return noise


def _declare_variables(equation: Equation, data: Data, values: Values) -> None:
    for name, value in equation.program.read("variable", data.leaves, values).items():
        numpyro.deterministic(name, value)


def _split(equation: Equation, values: Values) -> tuple[Values, Values]:
    """The unknowns and the carried noise."""
    params = {
        name: jnp.asarray(values[name], equation.dtype(name)) for name in equation.unknown_names
    }
    return params, {name: values[name] for name in carried_noise(equation)}


@kernel
def _solved_noise(equation: Equation, data: Data, values: Values) -> Values:
    return invert(equation, data, *_split(equation, values)).noise


@kernel
def _log_prior(
    equation: Equation, data: Data, values: Values, *, slope: Any, base: Any, scaled: bool
) -> Array:
    """The Jacobian as a density for the unknowns themselves."""
    params, carried = _split(equation, values)
    z = equation.coordinates(data, params)
    jacobian = Jacobian(
        None if slope is None else jnp.array(slope),
        None if base is None else np.array(base),
        site_scales(equation, data) if scaled else None,
    )
    noise = {} if slope is not None else invert(equation, data, params, carried).noise
    return log_jacobian(equation, data, jacobian, z, noise) - equation.log_volume(data, z)


@kernel
def _site_terms(
    equation: Equation, data: Data, values: Values, value: Array, *, site: str
) -> Array:
    data = data._replace(y=equation.flatten(equation.unflatten(data.y) | {site: value}))
    return pointwise(equation, log_likelihood(equation, data, *_split(equation, values))[0])[site]
