"""Check `solve=`, `invariant=` and `reduced=` against the equation that they stand in for."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation import implicit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import describe_row, unknowns_of
from numpyro_fiducial.equation.density import log_likelihood
from numpyro_fiducial.equation.inverse import carried_noise, is_invertible
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.bound import Bound, bind_function
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.limits import MAX_DENSE_NOISE, check_limit
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.numerics.batching import batched
from numpyro_fiducial.structure.record import Structure

NUM_PROBES = 64
MAX_SIMULATIONS = 8192
# A correct reduced model fails one comparison of simulated data with this probability.
FALSE_ALARM = 1e-9


def _observed_shapes(equation: Equation) -> dict[str, jax.ShapeDtypeStruct]:
    sites = equation.unflatten(np.empty(equation.num_rows))
    return {name: jax.ShapeDtypeStruct(site.shape, site.dtype) for name, site in sites.items()}


def bind_solve(solve: Callable[..., Any], equation: Equation, call: Call) -> Bound:
    """`solve` as a function of one draw's noise sites and the observed sites."""

    def checked(*args: Any, **kwargs: Any) -> Values:
        params, names = solve(*args, **kwargs), equation.unknown_names
        if not isinstance(params, Mapping) or set(params) != set(names):
            raise FiducialError(f"`solve=` must return a dict with the keys {names}.")
        values = {name: jnp.asarray(params[name], equation.dtype(name)) for name in names}
        for name, value in values.items():
            if value.size != np.prod(equation.shape(name)):
                raise FiducialError(
                    f"`solve=` gives {name!r} the shape {value.shape}, but the model declares "
                    f"{equation.shape(name)}. It must solve for one draw of the noise."
                )
        return {name: value.reshape(equation.shape(name)) for name, value in values.items()}

    if equation.num_rows != equation.num_columns:
        raise FiducialError(
            f"`solve=` needs as many equations as unknowns, but the model has {equation.num_rows} "
            f"for {equation.num_columns}. Leave it out, or let it solve a `reduced=` model."
        )
    noise = {
        name: jax.ShapeDtypeStruct(equation.shape(name), equation.dtype(name))
        for name in equation.noise_names
    }
    return bind_function("solve", checked, call, noise, _observed_shapes(equation))


def _nearby(structure: Structure, sizes: np.ndarray) -> np.ndarray:
    """For each size, a point in z about that many fiducial standard deviations from the fit."""
    geometry = structure.geometry
    steps = sizes[:, None] * np.random.default_rng(0).normal(size=(len(sizes), len(geometry.unit)))
    spread = np.diag(geometry.unit) if geometry.spread is None else geometry.spread
    return geometry.centre + steps @ spread.T


def _pivots(structure: Structure, count: int, stream: int) -> Values:
    equation = structure.equation
    return draw_pivots(
        equation, structure.data, np.full(2, stream, np.uint32), count, equation.noise_names
    )


@kernel
def _simulate(
    equation: Equation, data: Data, params: Values, pivots: Values, summary: Bound | None
) -> tuple[Array, Any]:
    """For each draw, the generated data or their summary; and the summary of `data.y`."""

    def summarise(y: Array) -> Any:
        return y if summary is None else summary(equation.unflatten(y))

    def one(draw: tuple[Values, Values]) -> Array:
        return summarise(equation.generate_from_pivots(data, *draw))

    return batched(one, (params, pivots), equation.num_noise), summarise(data.y)


@np.errstate(all="ignore")
def check_invariant(invariant: Callable[..., Any], structure: Structure, call: Call) -> np.ndarray:
    """The observed value of `invariant`, once it is found to be invariant and locally maximal."""
    equation, data, geometry = structure.equation, structure.data, structure.geometry
    remedy = "Leave out `invariant=`, which the draws do not need."
    check_limit("observations in a check of `invariant=`", len(data.y), MAX_DENSE_NOISE, remedy)
    if structure.route == "sets":
        raise FiducialError(f"Counts have no invariant to condition on. {remedy}")

    def as_array(*args: Any, **kwargs: Any) -> Array:
        return jnp.asarray(invariant(*args, **kwargs), float)

    bound, pivots = (
        bind_function("invariant", as_array, call, _observed_shapes(equation)),
        _pivots(structure, NUM_PROBES, 0),
    )
    steps = np.random.default_rng(0).normal(size=(NUM_PROBES, len(geometry.unit)))
    fitted, moved = (
        unknowns_of(equation, data, geometry.centre + geometry.unit * steps * k) for k in (0, 1)
    )
    (before, observed), (after, _) = (
        on_host(_simulate(equation, data, params, pivots, bound)) for params in (fitted, moved)
    )
    before, after = before.reshape(NUM_PROBES, -1), after.reshape(NUM_PROBES, -1)
    if not np.isfinite(observed).all():
        raise FiducialError("`invariant=` is not finite at the data. Check it for ties and zeros.")
    needed = len(data.y) - equation.num_unknowns
    if not observed.size:
        rank = 0
    else:
        # An element that is constant has only rounding error to be measured against.
        spread = _spread(before)
        spread += 1e-3 * np.median(spread) + 1e-8 * np.abs(observed).ravel() + 1e-300
        change = np.quantile(
            np.nan_to_num(np.abs(after - before), nan=np.inf), 0.75, 0, method="lower"
        )
        if not (steady := change <= 1e-3 * spread).all():
            raise FiducialError(
                f"`invariant=` is not invariant: its element {int(steady.argmin())} changes with "
                f"the unknowns when the noise is held fixed. Correct it. Or: {remedy}"
            )
        y = on_host(_simulate(equation, data, fitted, pivots, None))[0]
        slopes = on_host(_slopes(equation, bound, y[:3])).reshape(3, -1, len(data.y))
        slopes = np.nan_to_num(slopes * _spread(y) / spread[:, None])
        rank = int(np.linalg.matrix_rank(slopes, rtol=1e-7).max())
    if rank < needed:
        raise FiducialError(
            f"`invariant=` is not maximal: it holds {rank} independent values, but {len(data.y)} "
            f"observations and {equation.num_unknowns} unknowns leave {needed}. Return them all, "
            "as smooth functions of the data, or leave out `invariant=`."
        )
    return observed


def _spread(values: Any) -> np.ndarray:
    return np.median(np.nan_to_num(np.abs(values - np.roll(values, 1, axis=0))), axis=0)


@kernel
def _slopes(equation: Equation, summary: Bound, y: Array) -> Any:
    return jax.vmap(jax.jacfwd(lambda point: summary(equation.unflatten(point))))(y)


@np.errstate(all="ignore")
def check_reduced(
    full: Structure, reduced: Structure, statistics: Callable[..., Any], call: Call
) -> None:
    """Refuse a reduced model that does not say about the unknowns what the full one does."""
    _check_declarations(full, reduced)
    params = unknowns_of(full.equation, full.data, _nearby(full, np.geomspace(1e-3, 3, NUM_PROBES)))
    if not (_has_likelihood(full) and _has_likelihood(reduced) and _agree(full, reduced, params)):
        _compare_simulations(full, reduced, statistics, call)


def _check_declarations(full: Structure, reduced: Structure) -> None:
    def declared(structure: Structure) -> dict[str, Any]:
        program = structure.equation.program
        roles = ("guess", "variable")
        return {n: program.aval(role, n).shape for role in roles for n in program.names(role)}

    if declared(full) != declared(reduced):
        raise FiducialError(
            f"The model of `reduced=` declares {declared(reduced)}, but the full model declares "
            f"{declared(full)}. Give both the same unknowns and deterministic sites."
        )
    one, other = (on_host(_samples(Equation(s.equation.program), s.data)) for s in (full, reduced))
    for name, values in one.items():
        if name in other and not np.allclose(values, other[name], 1e-9, 0, equal_nan=True):
            raise FiducialError(
                f"Variable {name!r} has another constraint or definition in the model of "
                "`reduced=`. Declare it alike in both."
            )


@kernel
def _samples(equation: Equation, data: Data) -> Values:
    """The unknowns at two fixed points, and the variables that depend on nothing else."""
    program, names = equation.program, set(equation.unknown_names)
    plain = [name for name in program.names("variable") if program.reads("variable", name) <= names]
    z = np.zeros((2, equation.num_columns))
    for number, name in enumerate(sorted(names)):
        part = z[:, equation.columns[name]]
        part[:] = np.random.default_rng(number).normal(size=part.shape)
    params = unknowns_of(equation, data, z)
    return params | jax.vmap(lambda p: program.read("variable", data.leaves, p, plain))(params)


def _has_likelihood(structure: Structure) -> bool:
    equation = structure.equation
    solvable = is_invertible(equation)
    return solvable and not carried_noise(equation) and structure.route != "sets"


def _agree(full: Structure, reduced: Structure, params: Values) -> bool:
    """True if the likelihood ratio is constant, and False if it cannot be evaluated."""
    try:
        one, other = (on_host(_likelihoods(s.equation, s.data, params)) for s in (full, reduced))
    except NotImplementedError:
        return False
    both = np.isfinite(one) & np.isfinite(other)
    if both.sum() < NUM_PROBES // 8:
        return False
    ratio = (one - other)[both]
    slack = 1e-4 + 1e-5 * (one[both].max() - one[both]) + 1e-12 * np.abs(one[both])
    same_support = (np.isfinite(one) == np.isfinite(other)).all()
    if not same_support or (np.abs(ratio - np.median(ratio)) > slack).any():
        raise FiducialError(
            "The likelihood of the model of `reduced=` is not proportional to that of the full "
            "model, so its statistics are not sufficient or do not have the law that it states. "
            "Check both, with their degrees of freedom, or leave out `reduced=`."
        )
    return True


@kernel
def _likelihoods(equation: Equation, data: Data, params: Values) -> Array:
    def total(draw: Values) -> Array:
        return log_likelihood(equation, data, draw, {})[0].sum()

    return batched(total, params, implicit.num_elements(equation))


def _compare_simulations(
    full: Structure, reduced: Structure, statistics: Callable[..., Any], call: Call
) -> None:
    """Compare the statistics of simulated data with the reduced model's own sites."""
    from scipy import stats

    def as_rows(*args: Any, **kwargs: Any) -> Array:
        return reduced.equation.flatten(statistics(*args, **kwargs))

    if "sets" in (full.route, reduced.route):
        raise FiducialError("`reduced=` does not apply to counts. Fit the totals themselves.")
    summary = bind_function("reduced", as_rows, call, _observed_shapes(full.equation))
    count = int(np.clip(2**23 // full.equation.num_noise, 32, MAX_SIMULATIONS))
    pivots = _pivots(full, count, 0), _pivots(reduced, count, 1)
    for z in _nearby(full, np.array([0.0, 1.0])):
        params = unknowns_of(full.equation, full.data, np.tile(z, (count, 1)))
        one = on_host(_simulate(full.equation, full.data, params, pivots[0], summary))[0]
        other = on_host(_simulate(reduced.equation, reduced.data, params, pivots[1], None))[0]
        # Products of neighbouring rows' ranks show a wrong dependence between them.
        ranks = stats.rankdata(np.concatenate([one, other]), axis=0) - count - 0.5
        features = np.hstack([ranks, ranks[:, 1:] * ranks[:, :-1]])
        test = stats.ks_2samp(features[:count], features[count:], method="asymp")
        if not (alike := test.pvalue > FALSE_ALARM).all():
            row = describe_row(reduced.equation, int(alike.argmin()) % one.shape[1])
            raise FiducialError(
                f"In simulated data, statistic {row} does not have the law that the model of "
                "`reduced=` states. Check both, with their degrees of freedom, or leave it out."
            )
