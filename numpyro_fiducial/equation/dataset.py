"""Bind a model to one data set, and refuse the mistakes that can be seen without fitting."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import (
    EXACT,
    INTERVAL,
    LEFT,
    MISSING,
    RIGHT,
    Data,
    Equation,
    Values,
)
from numpyro_fiducial.equation.program import EQUATION_ROLES, Leaves, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.limits import MAX_OBSERVATIONS, MAX_UNKNOWNS, check_limit

INVALID = -1


def bind(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Equation, Data, np.ndarray]:
    """The equation of `fn` at clean arguments, its data, and the first guess as coordinates."""
    program, leaves = trace_program(fn, args, kwargs)
    equation = equation_of(program)
    data, guess = jax.device_get(read_data(equation, leaves))
    data = data._replace(leaves=leaves)
    _check_values(equation, data)
    if data.status is not None and (data.status == EXACT).all():
        data = Data(leaves, data.y)
    # A guess on or beyond a constraint has no coordinates, and the answer does not need it.
    return equation, data, np.where(np.isfinite(guess), guess, 0.0)


def equation_of(program: Any) -> Equation:
    """The checked equation of a program that is to be fitted."""
    if Equation not in program.kernels:
        equation = Equation(program)
        _check_sites(equation)
        program.kernels[Equation] = equation
    return program.kernels[Equation]


@kernel
def read_data(equation: Equation, leaves: Leaves) -> tuple[Data, Any]:
    """The observations and their status, without the leaves; and the first guess."""
    program = equation.program
    data = Data((), equation.flatten(program.read("observed", leaves, {})))
    params: dict[str, Any] = {}
    for name in equation.unknown_names:
        params |= program.read("guess", leaves, params, [name])
    guess = equation.coordinates(Data(leaves, None), params)
    if not equation.flag_names:
        return data, guess
    flags = program.read("flags", leaves, {})

    def gather(key: str, default: float) -> Any:
        parts = []
        for site, rows in equation.rows.items():
            flag = jnp.ravel(jnp.asarray(flags[site].get(key, default), float))
            parts.append(jnp.tile(flag, (rows.stop - rows.start) // flag.size))
        return jnp.concatenate(parts)

    kept, left, right = gather("kept", 1), gather("left", 0), gather("right", 0)
    half_width = gather("half_width", 0)
    invalid = (left * right != 0) | (left * (1 - left) != 0) | (right * (1 - right) != 0)
    status = jnp.select(
        [kept == 0, invalid | (half_width < 0), left == 1, right == 1, half_width > 0],
        [MISSING, INVALID, LEFT, RIGHT, INTERVAL],
        EXACT,
    )
    # A masked value may be anything; a kept neighbour stands in, so that no NaN spreads.
    y = data.y
    for rows in equation.rows.values():
        stand_in = y[rows][jnp.argmax(kept[rows])]
        y = y.at[rows].set(jnp.where(kept[rows] == 0, stand_in, y[rows]))
    return Data((), y, status, half_width if "half_width" in equation.flag_names else None), guess


def reads_observed(equation: Equation, role: str, name: str) -> bool:
    """Whether a part of the model depends on the observed values other than through `obs=`."""
    program = equation.program
    return not program.role_sources("observed").isdisjoint(program.sources(role, name))


def is_leaky(equation: Equation) -> bool:
    """Whether G, a noise law or a constraint reads the observed values, as lagged data do."""
    program = equation.program
    return not program.role_sources("observed").isdisjoint(program.role_sources(*EQUATION_ROLES))


def observed_leaves(equation: Equation, data: Data) -> dict[str, Any]:
    """By site, the argument or constant that is passed to `obs=` unchanged, where one is."""
    program = equation.program
    leaves = dict(zip(program.leaf_inputs, data.leaves, strict=True))
    atoms = {name: program.atoms("observed", name)[0] for name in equation.site_names}
    return {n: leaves[a] for n, a in atoms.items() if isinstance(a, Var) and a in leaves}


def with_observed(equation: Equation, data: Data, observed: Mapping[str, Any]) -> Data:
    """The same data set with other observed values. Traceable."""
    program, sites, leaves = equation.program, equation.unflatten(data.y), list(data.leaves)
    for name, value in observed.items():
        if name not in sites or jnp.shape(value) != sites[name].shape:
            shapes = {site: array.shape for site, array in sites.items()}
            raise FiducialError(
                f"`observed` holds {name!r} with shape {jnp.shape(value)}, but the model's "
                f"observed sites are {shapes}. Give values of these names and shapes."
            )
        atom = program.atoms("observed", name)[0]
        if isinstance(atom, Var) and atom in program.leaf_inputs:
            index = program.leaf_inputs.index(atom)
            if np.issubdtype(leaves[index].dtype, np.inexact):
                leaves[index] = jnp.asarray(value, leaves[index].dtype)
                continue
        if is_leaky(equation) or any(
            reads_observed(equation, "variable", v) for v in program.names("variable")
        ):
            raise FiducialError(
                f"The model reads the data of site {name!r} outside `obs=`, so they cannot be "
                "replaced. Pass a float argument to `obs=` unchanged."
            )
    return data._replace(leaves=tuple(leaves), y=equation.flatten(sites | dict(observed)))


def describe_row(equation: Equation, row: int) -> str:
    """A row of y as the user knows it, such as `y[3]`."""
    site = next(name for name, rows in equation.rows.items() if row < rows.stop)
    return _element(
        site, equation.program.aval("generated", site).shape, row - equation.rows[site].start
    )


def describe_column(equation: Equation, column: int) -> str:
    """A coordinate of z as the user knows it, such as `beta[2]`."""
    column = column if equation.free is None else equation.free[column]
    name = next(name for name, columns in equation.columns.items() if column < columns.stop)
    return _element(name, equation.shape(name), column - equation.columns[name].start)


def _element(name: str, shape: tuple[int, ...], offset: int) -> str:
    index: Any = np.unravel_index(offset % int(np.prod(shape)), shape) if shape else ()
    return f"{name}[{', '.join(map(str, index))}]" if shape else name


def _check_values(equation: Equation, data: Data) -> None:
    if not (finite := np.isfinite(data.y)).all():
        row = int(np.argmin(finite))
        raise FiducialError(
            f"Observation {describe_row(equation, row)} is {data.y[row]}. Remove it, or check "
            "the transformation that is applied to the data before `obs=`."
        )
    if data.status is not None and (data.status == INVALID).any():
        entry = describe_row(equation, int(np.argmin(data.status)))
        raise FiducialError(
            f"The censoring of {entry} is contradictory. Flags must be True or False, at most one "
            "may be True, and an interval must have its lower end first."
        )


def _check_sites(equation: Equation) -> None:
    program = equation.program
    if not equation.unknown_names:
        raise FiducialError(
            "The model has no unknown. Declare each with `numpyro.param`, or drop a Bayesian "
            "model's priors with `FiducialModel.from_bayesian`."
        )
    if not equation.site_names:
        raise FiducialError(
            "The model has no observed site. State its equation with `nf.observe(name, value, "
            "obs=data)`, or pass the data to the `obs=` of a `numpyro.sample` site."
        )
    for site in equation.site_names:
        if site not in program.parts["observed"]:
            raise FiducialError(f"Site {site!r} has `obs=None`. Pass its data to the model.")
        if not program.reads("generated", site) & set(program.names("law")):
            raise FiducialError(
                f"The equation of site {site!r} has no noise. Draw some with `numpyro.sample` "
                "and let it enter the equation."
            )
        if culprits := program.reads("observed", site) | program.reads("flags", site):
            raise FiducialError(
                f"The data or masks of site {site!r} depend on {sorted(culprits)}. Move every "
                "unknown and all noise into the equation's value."
            )
    used = set().union(
        *(program.reads("generated", site) for site in equation.site_names),
        *(program.reads("law", name) for name in equation.noise_names),
    )
    for name in reversed(equation.unknown_names):
        if name not in used:
            raise FiducialError(
                f"Unknown {name!r} enters no equation, so the data say nothing about it. Remove "
                "it, or use it in an observed site."
            )
        used |= program.reads("constraint", name)
    used = used.union(*(program.reads("variable", name) for name in program.names("variable")))
    for name in program.names("law"):
        if name not in used:
            raise FiducialError(
                f"Noise site {name!r} is never used. Remove it or, if it is meant to be "
                "observed, pass its data to `obs=`."
            )
        if name in program.reads("law", name):
            raise FiducialError(
                f"The law of site {name!r} depends on its own earlier values. Draw standard "
                "noise inside `scan`, and write the recursion as an equation."
            )
    check_limit("observations", equation.num_rows, MAX_OBSERVATIONS)
    check_limit("unknowns", equation.num_unknowns, MAX_UNKNOWNS)


@kernel
def unknowns_of(equation: Equation, data: Data, points: Any) -> Values:
    """The unknowns at each row of finite coordinates."""
    return jax.vmap(lambda z: equation.unknowns(data, z))(points)
