"""Add variables to a result without a refit, each with its own guarantee."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from numpyro_fiducial import results
from numpyro_fiducial.decisions.variables import Draws, Variable
from numpyro_fiducial.decisions.vectorize import Batch, Vectorized, selection
from numpyro_fiducial.derived.gaussian import least_squares, linear_laws
from numpyro_fiducial.derived.population import Population
from numpyro_fiducial.equation.core import Values
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.inputs import check_probability, clean
from numpyro_fiducial.structure.guarantees import Target, judge, model_targets, model_variables
from numpyro_fiducial.structure.record import Structure

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Feature:
    """A quantile or an exceedance probability of one observation, for `.derive`."""

    probability: float | None
    threshold: np.ndarray | None
    site: str | None
    at: Mapping[str, Any] | None


def quantile(q: float, site: str | None = None, at: Mapping[str, Any] | None = None) -> Feature:
    """The `q` quantile of one observation, for `FiducialModel.derive`.

    The variable has one element for each row of the site, or is a scalar if the rows are alike.

    Parameters
    ----------
    q
        The probability below it: 0.1 for a B10 life, 0.99 for the 100-year level.
    site
        The observed site, if the model has several.
    at
        Model arguments that replace the fit's, such as new covariates.

    Examples
    --------
    >>> idata = model.derive(idata, b10=nf.quantile(0.1))
    >>> nf.interval(idata, "b10", side="lower")
    """
    return Feature(check_probability("q", q), None, site, at)


def exceedance(
    threshold: Any, site: str | None = None, at: Mapping[str, Any] | None = None
) -> Feature:
    """P(Y > threshold) for one observation, for `FiducialModel.derive`.

    `threshold` is a number, or one for each row. `site` and `at` are as for `quantile`.
    """
    values = np.asarray(clean("threshold", threshold))
    if values.dtype.kind not in "iuf":
        raise FiducialError(f"`threshold` must be a real number, but is {threshold!r:.60}.")
    return Feature(None, values.astype(float), site, at)


class _Recipe(NamedTuple):
    """How to compute a variable from those that it `reads`, along a leading axis.

    `ordered` gives values in the same or the reverse order, which may keep more digits.
    """

    reads: list[str]
    compute: Callable[[Arrays], np.ndarray]
    ordered: Callable[[Arrays], np.ndarray]


def derive(
    fn: Callable[..., Any],
    structure: Structure,
    call: Call,
    idata: results.InferenceData,
    functions: Mapping[str, Any],
) -> results.InferenceData:
    """`idata` with a variable for each function. A function may read those before it."""
    recipes: dict[str, _Recipe] = {}
    for name, function in functions.items():
        draws = Draws(idata)
        if results.stored_name(name) in map(results.stored_name, draws.names):
            raise FiducialError(f"The result already has a variable `{name}`. Choose another name.")
        if isinstance(function, Feature):
            population = Population(fn, call, idata, function.site, function.at)
            recipe = recipes[name] = feature_recipe(function, population)
            variable = draws.variable(functools.partial(on_batches, recipe), name)
            variable = _with_verdict(variable, structure, draws, recipes)
            if function.probability is not None:
                variable = _with_normal_law(variable, structure, recipe)
            if variable.shape and function.at is None:
                variable.dims = [
                    *results.read_dims(idata, "observed_data").get(population.site, ())
                ]
        elif callable(function):
            variable = draws.variable(function, name)
            recipe = recipes[name] = _function_recipe(function, draws)
            if selection(function, draws.flat(draws.values)) is None:
                variable = _with_verdict(variable, structure, draws, recipes)
        else:
            raise FiducialError(
                f"`{name}` must be a function of the dict of one draw's variables, `nf.quantile` "
                f"or `nf.exceedance`, but is {function!r:.60}."
            )
        idata = _stored(idata, draws, variable, recipe)
    return idata


def feature_recipe(feature: Feature, population: Population) -> _Recipe:
    names = population.equation.unknown_names
    if feature.threshold is None:
        assert feature.probability is not None
        compute = functools.partial(population.quantile, probability=feature.probability)
        return _Recipe(names, compute, compute)
    if feature.threshold.shape not in ((), population.shape):
        population.spread_out(feature.threshold.shape)
    if feature.threshold.shape not in ((), population.shape):
        raise FiducialError(
            f"`threshold` has shape {feature.threshold.shape}. Give one number, or one for each "
            f"row of site {population.site!r}."
        )
    log_odds = functools.partial(population.log_odds, threshold=feature.threshold)
    return _Recipe(names, lambda params: special.expit(-log_odds(params)), log_odds)


def on_batches(recipe: _Recipe, values: Mapping[str, Batch]) -> Batch:
    return Batch(recipe.compute({name: values[name].draws for name in recipe.reads}))


def _function_recipe(function: Callable[..., Any], draws: Draws) -> _Recipe:
    """Find what a function reads, by giving it each variable only once it has asked."""
    few = {name: value[:2] for name, value in draws.flat(draws.values).items()}
    reads: list[str] = []
    while True:
        try:
            function({name: few[name][0] for name in reads})
        except KeyError as error:
            if error.args[0] in few and error.args[0] not in reads:
                reads.append(error.args[0])
                continue
        except Exception:  # it has run on all the variables, so it needs them in some other way
            reads = []
        break
    compute = Vectorized(function)
    if not reads or not np.array_equal(compute({n: few[n] for n in reads}), compute(few), True):
        reads = list(few)
    return _Recipe(reads, compute, compute)


def _with_verdict(
    variable: Variable, structure: Structure, draws: Draws, recipes: Mapping[str, _Recipe]
) -> Variable:
    """Test the last of the recipes, which made `variable`."""
    name, known = variable.name, model_targets(structure.equation)
    needed = {name}
    for own, recipe in reversed(list(recipes.items())):
        needed |= set(recipe.reads) if own in needed else set()
    steps = {own: recipe for own, recipe in recipes.items() if own in needed}
    sources = sorted(needed - steps.keys())

    def evaluate(params: Values, picks: np.ndarray, _: Any = (), ordered: bool = True) -> Arrays:
        values = model_variables(structure.equation, structure.data, params, picks, sources)
        for own, recipe in steps.items():
            compute = recipe.ordered if ordered and own == name else recipe.compute
            values[own] = np.asarray(compute({read: values[read] for read in recipe.reads}))
        return values

    if lost := [source for source in sources if source not in known]:
        verdict = np.full(variable.shape, "unchecked")
        reason = f"it reads `{lost[0]}`, whose function is not kept; derive both in one call"
    else:
        obstacle = next((known[s].obstacle for s in sources if known[s].obstacle), None)
        verdicts, reasons = judge(structure, {name: Target(variable.shape, obstacle)}, evaluate)
        verdict, reason = verdicts[name], reasons[name]
        variable = _with_edges(
            variable, structure, draws, functools.partial(evaluate, ordered=False)
        )
    if np.isin(verdict, ("unchecked", "approximate")).all() and (
        parent := _monotone_parent(recipes[name], draws, variable)
    ):
        verdict, reason = parent.guarantee, f"it is monotone in `{parent.name}`"
    if (lost_here := variable.guarantee == "unidentified").any():
        reason = reason if (verdict == "unidentified").any() else variable.reason
        verdict = np.where(lost_here, "unidentified", verdict)
    return replace(variable, guarantee=verdict, reason=reason)


@np.errstate(all="ignore")
def _monotone_parent(recipe: _Recipe, draws: Draws, variable: Variable) -> Variable | None:
    """The one exact or conservative scalar of which a variable is a monotone function, if any."""
    if len(recipe.reads) != 1 or not isinstance(recipe.compute, Vectorized):
        return None
    if variable.shape or variable.draws.dtype.kind != "f":
        return None
    parent = draws.variable(recipe.reads[0])
    if parent.shape or parent.guarantee not in ("exact", "conservative"):
        return None
    if parent.draws.dtype.kind != "f":
        return None
    sizes = np.geomspace(1e-30, 1e30, 2000)
    grid = np.unique(np.r_[parent.draws.ravel(), -sizes, sizes])
    steps = np.diff(recipe.compute({parent.name: grid}))
    # Level stretches that rounding explains: near zero, and beyond the reach of an exponential.
    resolved = np.diff(grid) > 1e-9 * np.abs(parent.draws).mean()
    level = (steps == 0) & resolved & (np.abs(grid[1:]) < 30)
    level |= (
        (steps == 0) & resolved & (grid[1:] > parent.draws.min()) & (grid[1:] < parent.draws.max())
    )
    turns = (steps > 0).any() and (steps < 0).any()
    return None if turns or level.any() else parent


def _with_edges(
    variable: Variable, structure: Structure, draws: Draws, evaluate: Callable[..., Arrays]
) -> Variable:
    """Carry over each boundary that the data do not exclude, where it fixes an end of the range."""

    def at(params: Arrays) -> np.ndarray:
        count = next(iter(params.values())).shape[1]
        return evaluate(draws.flat(params), np.arange(count))[variable.name][None]

    edges = draws.carried_edges(variable.draws, structure.equation.unknown_names, at)
    return variable if edges is None else replace(variable, edges=edges)


def _with_normal_law(variable: Variable, structure: Structure, recipe: _Recipe) -> Variable:
    """Record a quantile's noncentral t law, where the model is a normal linear one."""
    exact = variable.guarantee == "exact"
    if not exact.any() or (fit := least_squares(structure)) is None:
        return variable
    laws = linear_laws(fit, recipe.compute)
    laws[~exact] = None
    texts = [law.to_json() if law else "" for law in laws.flat]
    # The exponential of a t has no moments.
    ranges = {"identity": (-1.0, fit.df), "exp": (0.0, 0.0), None: (np.nan, np.nan)}
    moments = [ranges[law and law.map] for law in laws.flat]
    return replace(
        variable,
        laws=np.reshape(texts, laws.shape),
        moments=np.reshape(moments, (*laws.shape, 2)),
    )


def _stored(
    idata: results.InferenceData, draws: Draws, variable: Variable, recipe: _Recipe
) -> results.InferenceData:
    entries = {
        "posterior": np.array(variable.draws),
        "guarantees": variable.guarantee,
        "bounds": variable.bounds,
        "laws": variable.laws,
        "moments": variable.moments,
    }
    if variable.edges is not None:
        entries |= {"edges": variable.edges[..., 0], "edge_pvalues": variable.edges[..., 1]}
    if others := results.read(idata, "alternatives"):
        flat = draws.flat({name: others[name] for name in recipe.reads})
        entries["alternatives"] = np.array(recipe.compute(flat))[None]
    name = variable.name
    # A selection's own dimension is named for its source, and may come again with other labels.
    dims = [f"{name}_dim_0" if str(dim).endswith("_selection") else dim for dim in variable.dims]
    labels = variable.coords | results.read_coords(idata, "observed_data")
    return results.extend(
        idata,
        {group: {name: entry} for group, entry in entries.items() if entry is not None},
        dims={name: dims},
        coords={
            new: labels[old]
            for new, old in zip(dims, variable.dims, strict=True)
            if new and old in labels
        },
        variable_attrs={"guarantees": {name: {"reason": variable.reason}}},
    )
