"""Run the equation forwards: data at given unknowns, and predictions from a result."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.derived.stored import Seen, recall, shared_noise, stored_unknowns
from numpyro_fiducial.distributions.standard import bounds, innermost
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import is_leaky
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.program import Leaves, Program, trace_program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call, restore
from numpyro_fiducial.inputs import clean
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS
from numpyro_fiducial.structure.counts import parameter_names, read_limits, read_parameter
from numpyro_fiducial.structure.guarantees import predictive_guarantees
from numpyro_fiducial.structure.record import Structure

# One seed gives unrelated noise to a fit, a simulation and a prediction.
SIMULATION_STREAM, PREDICTION_STREAM = 0x51A1, 0x9ED1


def forward_equation(
    fn: Callable[..., Any], call: Call, observed: Collection[str] | None = None
) -> tuple[Equation, Leaves]:
    """The equation with its observed sites drawn. By default, `site_names` finds them."""
    if observed is None:
        observed = site_names(fn, trace_program(fn, call.args, call.kwargs)[0])
    program, leaves = trace_program(fn, call.args, call.kwargs, simulated=observed)
    equation = Equation(program)
    if not equation.site_names:
        raise FiducialError("The model has no observed site. State one with `nf.observe`.")
    for site in equation.site_names:
        size = program.aval("generated", site).size
        noise = program.reads("generated", site) & set(program.names("law"))
        if sum(math.prod(equation.shape(name)) for name in noise) < size:
            raise FiducialError(
                f"Site {site!r} has {size} values but fewer noise values. Each observation needs "
                "its own noise: draw it inside `numpyro.plate`, and check that no column (n, 1) "
                "meets a row (n,)."
            )
    return equation, leaves


def site_names(fn: Callable[..., Any], program: Program) -> list[str]:
    """The sites that hold data, with or without their `obs`.

    A plain site without `obs` counts if it is named like an argument, or if nothing reads it.
    """
    roles = ("law", "noise", "generated", "variable")
    read = set().union(*(program.reads(r, n) - {n} for r in roles for n in program.names(r)))
    arguments = inspect.signature(fn).parameters
    plain = [name for name in program.names("law") if name in arguments or name not in read]
    return list(dict.fromkeys([*program.names("generated"), *plain]))


def simulate(
    fn: Callable[..., Any], call: Call, key: Any, params: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """One data set from the model at `params`."""
    program, _ = trace_program(fn, call.args, call.kwargs)
    if program.names("observed") == program.names("generated") and is_leaky(Equation(program)):
        raise FiducialError(
            "The model reads its observed values outside `obs=`, so simulated data would depend "
            "on them. Write the equation from the noise alone, with `scan` for a recursion."
        )
    equation, leaves = forward_equation(fn, call, site_names(fn, program))
    params = check_params(equation, leaves, params)
    batch = {name: value[None] for name, value in params.items()}
    sites = _in_chunks(equation, leaves, _stream(key, SIMULATION_STREAM), batch, {}, 1)
    return {name: value[0] for name, value in sites.items()}


def check_params(equation: Equation, leaves: Leaves, params: Any) -> dict[str, np.ndarray]:
    """The unknowns as arrays of their own shapes, inside their constraints or on a boundary."""
    names = equation.unknown_names
    allowed = {*names, *equation.program.names("variable")}
    if not isinstance(params, Mapping) or not set(names) <= params.keys() <= allowed:
        given = list(params) if isinstance(params, Mapping) else f"a {type(params).__name__}"
        raise FiducialError(f"Give a dict with a value for each of {names}; this is {given}.")
    arrays: dict[str, Any] = {}
    for name in names:
        value = np.asarray(clean(f"params[{name!r}]", params[name]))
        if value.shape not in ((), equation.shape(name)) or value.dtype.kind not in "biufc":
            raise FiducialError(
                f"Unknown {name!r} takes numbers of shape {equation.shape(name)}, but is given "
                f"{params[name]!r:.60}."
            )
        arrays[name] = np.full(equation.shape(name), value, equation.dtype(name))
    for name, inside in _satisfied(equation, leaves, arrays).items():
        if not inside:
            raise FiducialError(
                f"The value {arrays[name]} of {name!r} breaks its constraint. Give one that the "
                "model allows."
            )
    return arrays


@kernel
def _satisfied(equation: Equation, leaves: Leaves, params: Values) -> Values:
    verdicts = {}
    for name, limit in equation.program.read("constraint", leaves, params).items():
        limit = innermost(limit)
        inside = limit(params[name])
        if limit.event_dim == 0:
            low, high = bounds(limit)
            inside |= (params[name] == low) | (params[name] == high)
        verdicts[name] = jnp.all(inside)
    return verdicts


def predict(
    fn: Callable[..., Any],
    call: Call,
    key: Any,
    idata: results.InferenceData,
    find_dims: Callable[[Program], results.Dims],
    find_structure: Callable[[Call], Structure],
) -> results.InferenceData:
    """`idata` with one new data set for each of its draws, at the arguments of `call`."""
    posterior = results.read(idata, "posterior")
    if not posterior:
        raise FiducialError("`idata` has no posterior. Pass the result of `.sample`.")
    equation, leaves = forward_equation(
        fn, call, list(results.read(idata, "observed_data")) or None
    )
    dims = find_dims(equation.program)
    layout = next(iter(posterior.values())).shape[:2]
    count, key = math.prod(layout), _stream(key, PREDICTION_STREAM)
    check_limit(
        "predicted values",
        count * equation.num_rows,
        MAX_RESULT_VALUES,
        "Predict fewer rows at a time, or thin the draws.",
    )

    def unknowns(group: str) -> Values:
        return stored_unknowns(equation, idata, group, dims, call.coords)

    if "alternatives" in results.group_names(idata):
        _check_identified(equation, leaves, key, unknowns("posterior"), unknowns("alternatives"))
    seen = shared_noise(equation, idata, dims, call.coords)
    set_valued = "bounds" in results.group_names(idata)

    def draw(params: Values) -> dict[str, np.ndarray]:
        if set_valued:
            sites = _count_quantiles(equation, leaves, key, params)
        else:
            sites = _in_chunks(equation, leaves, key, params, seen, count)
        return {name: value.reshape(*layout, *value.shape[1:]) for name, value in sites.items()}

    groups = {"posterior_predictive": draw(unknowns("posterior"))}
    if set_valued:
        ends = unknowns("bounds")
        low, high = (draw({name: ends[name][..., end] for name in ends}) for end in (0, 1))
        groups["bounds"] = {name: np.sort(np.stack([low[name], high[name]], -1)) for name in low}
    groups["guarantees"], reasons = _guarantees(equation, leaves, idata, find_structure)
    own_dims = {name: dims.get(name, ()) for name in equation.site_names}
    return results.extend(
        idata,
        groups,
        dims=own_dims,
        coords=call.coords,
        variable_attrs={"guarantees": {name: {"reason": text} for name, text in reasons.items()}},
        drop=["posterior_predictive"],
    )


def _guarantees(
    equation: Equation,
    leaves: Leaves,
    idata: results.InferenceData,
    find_structure: Callable[[Call], Structure],
) -> tuple[dict[str, Any], dict[str, str]]:
    try:
        fitted = restore(idata)
    except FiducialError:  # a Bayesian result, or arguments that a result cannot hold
        shapes = {s: equation.program.aval("generated", s).shape for s in equation.site_names}
        verdicts = {site: np.full(shape, "unchecked") for site, shape in shapes.items()}
        return verdicts, dict.fromkeys(shapes, "the result does not record the fit's arguments")
    return predictive_guarantees(find_structure(fitted), equation, leaves)


def _check_identified(
    equation: Equation, leaves: Leaves, key: Any, params: Values, others: Values
) -> None:
    """Refuse predictions that change with the choice among equally good solutions."""
    count = min(len(next(iter(draws.values()))) for draws in (params, others))
    first, second = (
        _in_chunks(equation, leaves, key, {n: v[:count] for n, v in draws.items()}, {}, count)
        for draws in (params, others)
    )
    for site, values in first.items():
        rounding = 1e-6 * values.std(axis=0) + 1e-11 * np.abs(values).max(axis=0)
        if (differs := np.abs(values - second[site]).max(axis=0) > rounding).any():
            raise FiducialError(
                f"The prediction of {site!r} is unidentified at positions "
                f"{np.flatnonzero(differs)[:10].tolist()}: it depends on unknowns that the data "
                "cannot separate. Predict at rows that combine the fitted ones, or remove the "
                "dependent columns that `.explain` names."
            )


def _count_quantiles(
    equation: Equation, leaves: Leaves, key: Any, params: Values
) -> dict[str, np.ndarray]:
    """Counts by their quantile functions, so that one key pairs the two ends of each set."""
    from scipy import special, stats

    parameter, trials = jax.device_get(_count_laws(equation, leaves, params))
    kinds, uniform = parameter_names(equation), np.random.default_rng(key).random(parameter.shape)
    parameter = np.where(kinds == "logits", special.expit(parameter), parameter)
    rates, counts = kinds == "rate", np.empty(parameter.shape)
    counts[:, rates] = stats.poisson.ppf(uniform[:, rates], parameter[:, rates])
    counts[:, ~rates] = stats.binom.ppf(uniform[:, ~rates], trials[~rates], parameter[:, ~rates])
    if not np.isfinite(counts).all():
        raise FiducialError(
            f"Site(s) {equation.site_names} have no law at these arguments. Give whole numbers "
            "of trials, and exposures that are not negative."
        )
    return {
        site: counts[:, rows].astype(int).reshape(-1, *equation.shape(site))
        for site, rows in equation.rows.items()
    }


@kernel
def _count_laws(equation: Equation, leaves: Leaves, params: Values) -> tuple[Any, Any]:
    data = Data(leaves, None)
    parameter = jax.vmap(lambda p: read_parameter(equation, data, equation.coordinates(data, p)))
    return parameter(params), read_limits(equation, data)[1][0]


def _stream(key: Any, purpose: int) -> np.ndarray:
    return np.random.SeedSequence([*np.asarray(key).tolist(), purpose]).generate_state(2)


def _in_chunks(
    equation: Equation,
    leaves: Leaves,
    key: Any,
    params: Mapping[str, Any],
    seen: Mapping[str, Seen],
    count: int,
) -> dict[str, np.ndarray]:
    """A data set for each of `count` values of the unknowns, in bounded working memory."""
    size = min(count, max(1, MAX_BATCH_ELEMENTS // max(equation.num_rows, equation.num_noise)))
    sites: dict[str, np.ndarray] = {}
    for start in range(0, count, size):
        index = np.arange(start, start + size) % count
        batch = {name: value[index] for name, value in params.items()}
        known = {name: part._replace(values=part.values[index]) for name, part in seen.items()}
        drawn = _draw_sites(equation, leaves, _stream(key, start), batch, known, size)
        for name, value in jax.device_get(drawn).items():
            if np.isnan(value).any():
                raise FiducialError(
                    f"Site {name!r} is NaN for some draws. Check that the equation is defined "
                    "at these arguments and unknowns."
                )
            if name not in sites:
                sites[name] = np.empty((count, *value.shape[1:]), value.dtype)
            sites[name][start : start + size] = value[: count - start]
    return {name: sites[name] for name in equation.site_names}


def _draw_sites(
    equation: Equation,
    leaves: Leaves,
    key: Any,
    params: Values,
    seen: Mapping[str, Seen],
    count: int,
) -> Values:
    """A law that depends on the unknowns is sampled directly, which needs no quantile function."""
    names = [n for n in equation.noise_names if n not in equation.shaped_noise]
    pivots = draw_pivots(equation, Data(leaves, None), key, count, names)
    return _generate(equation, leaves, key, params, pivots, seen, count=count)


@kernel
def _generate(
    equation: Equation,
    leaves: Leaves,
    key: Any,
    params: Values,
    pivots: Values,
    seen: Mapping[str, Seen],
    *,
    count: int,
) -> Values:
    data = Data(leaves, None)

    def one(key: Any, params: Values, pivots: Values, kept: Values) -> Values:
        values = dict(params)
        for index, name in enumerate(equation.noise_names):
            noise = pivots.get(name)
            if noise is None:
                noise = sample_noise(equation, data, values, name, jax.random.fold_in(key, index))
            if name in seen:
                old = recall(equation, leaves, values, name, kept[name])
                noise = jnp.where(seen[name].mask, old, noise)
            values[name] = noise
        return equation.program.read("generated", leaves, values)

    # The pivots use the key's first branches.
    root = jax.random.fold_in(jax.random.wrap_key_data(key), len(equation.program.names("law")))
    kept = {name: part.values for name, part in seen.items()}
    return jax.vmap(one)(jax.random.split(root, count), params, pivots, kept)


def noise_law(equation: Equation, data: Data, values: Values, name: str) -> Any:
    """A site's standard law at its full shape."""
    law, shape = equation.law(data, values, name), equation.shape(name)
    batch_shape = shape[: len(shape) - law.event_dim]
    return law if batch_shape == law.batch_shape else law.expand(batch_shape)


def sample_noise(equation: Equation, data: Data, values: Values, name: str, key: Any) -> Any:
    """One draw of a site's standard noise, given what its law depends on."""
    return jnp.asarray(noise_law(equation, data, values, name).sample(key), equation.dtype(name))
