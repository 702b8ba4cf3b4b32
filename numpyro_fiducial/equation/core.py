"""The equation y = G(θ, u) of a program, in flat coordinates, as traceable functions."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Logistic, biject_to, constraints

from numpyro_fiducial.distributions.standard import innermost
from numpyro_fiducial.distributions.tails import from_logit, logit
from numpyro_fiducial.equation.graph import put_together
from numpyro_fiducial.equation.program import Leaves, Program
from numpyro_fiducial.errors import FiducialError

Values = dict[str, Array]

LOGISTIC = Logistic(0.0, 1.0, validate_args=False)

# What is known of each row's true value.
EXACT, LEFT, RIGHT, INTERVAL, MISSING = range(5)


class Data(NamedTuple):
    """The arrays of one data set. `status` and `half_width` are None if every row is exact."""

    leaves: Leaves
    y: Any
    status: Any = None
    half_width: Any = None


@dataclass(frozen=True)
class Equation:
    """A program's unknowns as a vector z in R^p, and its observed sites as a vector y in R^n.

    Noise is a dict by site of *standard* values, from which a site's location and scale are
    split off. A standard law may still depend on the unknowns, through a shape; the *pivot* of
    such a site is the logit of its CDF, and every other site is its own pivot.

    Attributes
    ----------
    blocks
        The sparsity of ∂G/∂u, where the noise must be found numerically.
    free
        The coordinates that vary, if others are aliased with them and held at zero.
    relaxed
        Ignore the constraints, so that z holds the unknowns themselves.
    """

    program: Program
    blocks: Hashable | None = None
    free: tuple[int, ...] | None = None
    relaxed: bool = False

    @property
    def unknown_names(self) -> list[str]:
        return self.program.names("guess")

    @property
    def site_names(self) -> list[str]:
        return self.program.names("generated")

    @functools.cached_property
    def noise_names(self) -> list[str]:
        """The noise sites that reach the data. Any others only enter variables."""
        reached = set().union(*(self.program.reads("generated", s) for s in self.site_names))
        for name in reversed(self.program.names("law")):
            if name in reached:
                reached |= self.program.reads("law", name)
        return [name for name in self.program.names("law") if name in reached]

    @functools.cached_property
    def shaped_noise(self) -> list[str]:
        """The noise sites whose standard law depends on unknowns or on other noise."""
        return [name for name in self.program.names("law") if self.program.reads("law", name)]

    @functools.cached_property
    def flag_names(self) -> set[Hashable]:
        """Which of "kept", "left", "right" and "half_width" any observed site declares."""
        templates: Any = self.program.parts["flags"].values()
        return {key for template in templates for key, _ in template.parts}

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of an unknown or a noise site."""
        return self.program.inputs[name].aval.shape  # type: ignore[attr-defined]

    @functools.cached_property
    def rows(self) -> dict[str, slice]:
        """Where each observed site lies in y. A complex value takes two rows."""
        avals = {name: self.program.aval("generated", name) for name in self.site_names}
        return _slices({name: aval.size * _width(aval) for name, aval in avals.items()})

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        """Where each unknown lies in z, before `free` is applied."""
        shapes = _free_shapes(self.program, self.relaxed)
        avals = {name: self.program.inputs[name].aval for name in shapes}
        return _slices({name: math.prod(s) * _width(avals[name]) for name, s in shapes.items()})

    @property
    def num_rows(self) -> int:
        return max((part.stop for part in self.rows.values()), default=0)

    @property
    def num_columns(self) -> int:
        return max((part.stop for part in self.columns.values()), default=0)

    @property
    def num_unknowns(self) -> int:
        return self.num_columns if self.free is None else len(self.free)

    @property
    def num_noise(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.noise_names)

    def unknowns(self, data: Data, z: Array) -> Values:
        """The unknowns at z. A constraint may depend on the data and on earlier unknowns."""
        params: Values = {}
        for name, free in self._unconstrained(z).items():
            params[name] = self.transform(data, params, name)(free)
        return params

    def log_volume(self, data: Data, z: Array) -> Array:
        """log |det ∂θ/∂z|."""
        params = self.unknowns(data, z)
        terms = [
            self.transform(data, params, name).log_abs_det_jacobian(free, params[name]).real.sum()
            for name, free in self._unconstrained(z).items()
        ]
        return jnp.asarray(terms).sum()

    @functools.cached_property
    def constrained(self) -> np.ndarray:
        """Which coordinates of z pass through a constraint's transform."""
        flags = np.zeros(self.num_columns, bool)
        for name, columns in self.columns.items():
            limit = self.constraint_form(name)
            flags[columns] = not self.relaxed and type(limit) is not type(constraints.real)
        return flags if self.free is None else flags[np.array(self.free)]

    def _unconstrained(self, z: Array) -> Values:
        if self.free is not None:
            z = jnp.zeros(self.num_columns, z.dtype).at[np.array(self.free)].set(z)
        return {
            name: _from_real(z[self.columns[name]], shape, self.program.inputs[name].aval)
            for name, shape in _free_shapes(self.program, self.relaxed).items()
        }

    def coordinates(self, data: Data, params: Mapping[str, Any]) -> Array:
        """The inverse of `unknowns`."""
        parts = [self.transform(data, params, n).inv(params[n]) for n in self.unknown_names]
        z = jnp.concatenate([_to_real(part) for part in parts])
        return z if self.free is None else z[np.array(self.free)]

    def constraint(self, data: Data, params: Mapping[str, Any], name: str) -> Any:
        return self.program.read("constraint", data.leaves, params, [name])[name]

    def constraint_form(self, name: str) -> Any:
        """An unknown's innermost constraint, without the bounds that must be computed."""
        return innermost(put_together(self.program.parts["constraint"][name], lambda _: None))

    def has_fixed_range(self, name: str) -> bool:
        """Whether each element of an unknown has ends that depend on no unknown."""
        elementwise = self.constraint_form(name).event_dim == 0
        return elementwise and not self.program.reads("constraint", name)

    def transform(self, data: Data, params: Mapping[str, Any], name: str) -> Any:
        return biject_to(constraints.real if self.relaxed else self.constraint(data, params, name))

    def law(self, data: Data, values: Mapping[str, Any], name: str) -> Any:
        """A site's standard law, unbroadcast. `values` holds what it depends on."""
        return self.program.read("law", data.leaves, values, [name])[name]

    def pivot_law(self, data: Data, name: str) -> Any:
        return LOGISTIC if name in self.shaped_noise else self.law(data, {}, name)

    def noise_from_pivots(self, data: Data, params: Values, pivots: Values) -> Values:
        noise = dict(pivots)
        for name in self.shaped_noise:
            if name in pivots:
                law = self.law(data, params | noise, name)
                noise[name] = from_logit(law, pivots[name]).astype(self.dtype(name))
        return noise

    def pivots_from_noise(self, data: Data, params: Values, noise: Values) -> Values:
        shaped = [name for name in self.shaped_noise if name in noise]
        return noise | {n: logit(self.law(data, params | noise, n), noise[n]) for n in shaped}

    def generate(self, data: Data, params: Values, noise: Values) -> Array:
        """G, as a vector."""
        return self.flatten(self.program.read("generated", data.leaves, params | noise))

    def generate_from_pivots(self, data: Data, params: Values, pivots: Values) -> Array:
        return self.generate(data, params, self.noise_from_pivots(data, params, pivots))

    def flatten(self, sites: Mapping[str, Any]) -> Array:
        """Observed sites as the vector y."""
        parts = []
        for name in self.site_names:
            is_complex = _width(self.program.aval("generated", name)) == 2
            parts.append(_to_real(jnp.asarray(sites[name], complex if is_complex else float)))
        return jnp.concatenate(parts)

    def unflatten(self, y: Any) -> Values:
        avals = {name: self.program.aval("generated", name) for name in self.site_names}
        return {name: _from_real(y[self.rows[name]], a.shape, a) for name, a in avals.items()}

    def unflatten_noise(self, flat: Any) -> Values:
        """A vector cut into the noise sites that reach the data."""
        places = _slices({name: math.prod(self.shape(name)) for name in self.noise_names})
        return {name: flat[place].reshape(self.shape(name)) for name, place in places.items()}

    def variables(self, data: Data, params: Values, noise: Values) -> Values:
        """The unknowns and the deterministic sites."""
        return params | self.program.read("variable", data.leaves, params | noise)

    def noise_sites(self, data: Data, params: Values, noise: Values) -> Values:
        """The noise as the user's function sees it."""
        return self.program.read("noise", data.leaves, params | noise, list(noise))

    def flow(self, data: Data, z: Array, noise: Values) -> Callable[[Array], Array]:
        """G as a function of z, right to first order about z, with the pivots held fixed."""
        params = self.unknowns(data, z)
        anchors = {}
        for name in self.shaped_noise:
            if name in noise:
                to_pivot = functools.partial(logit, self.law(data, params | noise, name))
                anchors[name] = jax.jvp(to_pivot, (noise[name],), (jnp.ones_like(noise[name]),))

        def generate(moved: Array) -> Array:
            params, shifted = self.unknowns(data, moved), dict(noise)
            for name, (pivot, slope) in anchors.items():
                law = self.law(data, params | shifted, name)
                shifted[name] = noise[name] - (logit(law, noise[name]) - pivot) / slope
            return self.generate(data, params, shifted)

        return generate

    def design(self, data: Data, z: Array, noise: Values) -> Array:
        """D = ∂G/∂z, with zeros in the rows that are only bounded on one side, or missing."""
        design = jax.jacfwd(self.flow(data, z, noise))(z)
        return design if data.status is None else jnp.where(located(data)[:, None], design, 0.0)

    def dtype(self, name: str) -> Any:
        return self.program.inputs[name].aval.dtype  # type: ignore[attr-defined]


def located(data: Data) -> Any:
    """Which rows are observed, exactly or to an interval."""
    if data.status is None:
        return np.ones(data.y.shape, bool)
    return (data.status == EXACT) | (data.status == INTERVAL)


def _free_shapes(program: Program, relaxed: bool) -> dict[str, tuple[int, ...]]:
    """The shape of each unknown's unconstrained form."""
    if (key := (_free_shapes, relaxed)) not in program.kernels:
        shapes = {name: program.aval("guess", name).shape for name in program.names("guess")}
        if not relaxed:

            def constrain(leaves: Leaves, params: Values) -> None:
                for name, limit in program.read("constraint", leaves, params).items():
                    try:
                        shapes[name] = tuple(biject_to(limit).inverse_shape(shapes[name]))
                    except (NotImplementedError, ValueError) as error:
                        raise FiducialError(
                            f"Unknown {name!r} of shape {shapes[name]} cannot take the constraint "
                            f"{limit}. Use a continuous constraint and a guess that satisfies it."
                        ) from error

            def struct(var: Any) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)

            params = {name: struct(program.inputs[name]) for name in shapes}
            jax.eval_shape(constrain, tuple(map(struct, program.leaf_inputs)), params)
        program.kernels[key] = shapes
    return program.kernels[key]


def _width(aval: Any) -> int:
    return 2 if np.issubdtype(aval.dtype, np.complexfloating) else 1


def _to_real(value: Array) -> Array:
    flat = jnp.ravel(value)
    return jnp.concatenate([flat.real, flat.imag]) if jnp.iscomplexobj(flat) else flat


def _from_real(flat: Any, shape: tuple[int, ...], aval: Any) -> Any:
    if _width(aval) == 2:
        flat = flat[: len(flat) // 2] + 1j * flat[len(flat) // 2 :]
    return flat.reshape(shape)


def _slices(sizes: dict[str, int]) -> dict[str, slice]:
    ends = np.cumsum(list(sizes.values()), dtype=int).tolist()
    return {
        name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)
    }
