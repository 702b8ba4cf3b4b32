"""The law of one observation at given unknowns: its quantiles and its tail probabilities."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from . import results
from .calls import Call
from .distributions.tails import from_logit, logit
from .equation.arrays import in_pieces, take
from .equation.compiled import MAX_BATCH_ELEMENTS, kernel, on_host
from .equation.core import Data, Equation, Values
from .equation.program import Leaves, trace_program
from .equation.symbolic import find_steps, undo
from .errors import FiducialError
from .roots import solve_increasing
from .simulation import forward_equation
from .stored import stored_unknowns

PIECE = 1024
# Log odds at which the equation is checked to be monotone in its noise.
_GRID = np.linspace(-12, 12, 25)


class Population:
    """One observed site at the fit's arguments, or at those that `at` replaces.

    Methods take the unknowns along a leading axis, and return values of shape (draws, *shape).

    Attributes
    ----------
    shape
        The site's shape, or () if all its rows have one law.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        call: Call,
        idata: results.InferenceData,
        site: str | None,
        at: Mapping[str, Any] | None,
    ) -> None:
        sites = list(results.read(idata, "observed_data"))
        if site not in sites and (site is not None or len(sites) != 1):
            raise FiducialError(
                f"The model's observed sites are {sites}, and `site` is {site!r}. Name one of them "
                "as `site=` in `nf.quantile` or `nf.exceedance`."
            )
        self.site: str = site or sites[0]
        self.equation, self.leaves = _forward(fn, call, sites, at)
        self.params = stored_unknowns(self.equation, idata)
        self.noise = _own_noise(self.equation, self.site)
        self.discrete = not np.issubdtype(self.equation.dtype(self.noise), np.floating)
        self.shape = self.equation.program.aval("generated", self.site).shape
        self._alike = False

        count = len(next(iter(self.params.values())))
        few = take(self.params, np.linspace(0, count - 1, 4).astype(int))
        values = self._at_a_few(few)
        first = values.reshape(len(values), -1)[:, :1].reshape(-1, *[1] * len(self.shape))
        spread = np.abs(values - values[::-1]).max(initial=0, where=np.isfinite(values))
        if np.allclose(values, first, rtol=1e-14, atol=1e-13 * spread, equal_nan=True):
            self.shape, self._alike = (), True

    def quantile(self, params: Values, probability: float) -> np.ndarray:
        """The value with this probability at or below it."""
        if self.discrete:
            return self._count_quantile(params, special.logit(probability))
        count = len(next(iter(params.values())))
        return self._run(_quantile, params, np.full(count, special.logit(probability)))

    def log_odds(self, params: Values, threshold: Any) -> np.ndarray:
        """The log odds of Y ≤ threshold, which broadcasts against the result."""
        count = len(next(iter(params.values())))
        return self._run(_log_odds, params, np.broadcast_to(threshold, (count, *self.shape)) * 1.0)

    def spread_out(self, shape: tuple[int, ...]) -> None:
        """Treat the rows apart although they are alike, if a threshold of this shape needs it."""
        own = self.equation.program.aval("generated", self.site).shape
        if shape == own:
            self.shape, self._alike = own, False

    def _run(self, function: Callable[..., Array], params: Values, values: np.ndarray) -> Any:
        def piece(params: Values, values: np.ndarray) -> Array:
            options = {"site": self.site, "noise": self.noise, "alike": self._alike}
            return function(self.equation, self.leaves, params, values, **options)

        rows = math.prod(self.equation.shape(self.noise))
        size = min(PIECE, max(1, MAX_BATCH_ELEMENTS // rows))
        return in_pieces(piece, size, on_host(dict(params)), values)

    def _at_a_few(self, params: Values) -> np.ndarray:
        """Numbers that tell rows with different laws apart; an error if the site has no CDF."""
        if self.discrete:
            return np.concatenate([self.log_odds(params, count) for count in (0.0, 3.0)])
        values, separate = on_host(
            _survey(self.equation, self.leaves, params, site=self.site, noise=self.noise)
        )
        with np.errstate(invalid="ignore"):
            steps = np.diff(values, axis=1)
        turns = (steps > 0).any(axis=1) & (steps < 0).any(axis=1)
        if turns.any() or np.isnan(values).any() or not separate.all():
            raise _no_cdf(self.site, f"it is not monotone in {self.noise!r}, element by element")
        return values.reshape(-1, *self.shape)

    def _count_quantile(self, params: Values, odds: float) -> np.ndarray:
        """The least count whose CDF reaches the probability, by doubling and then halving."""
        high = np.zeros_like(self.log_odds(params, 0.0))
        low = high - 1
        while (short := (self.log_odds(params, high) < odds) & (high < 2**52)).any():
            low, high = np.where(short, high, low), np.where(short, 2 * high + 1, high)
        while (high - low > 1).any():
            middle = np.ceil((low + high) / 2)
            short = (self.log_odds(params, middle) < odds) & (middle < high)
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return high


def _no_cdf(site: str, cause: str) -> FiducialError:
    return FiducialError(
        f"The law of one observation at site {site!r} cannot be computed, as {cause}. Write the "
        "quantity as a function of the variables for `.derive`, or use `.predict`."
    )


def _own_noise(equation: Equation, site: str) -> str:
    program = equation.program
    names = program.reads("generated", site) & set(program.names("law"))
    names |= set().union(*(program.reads("law", name) for name in names)) & set(
        program.names("law")
    )
    aval = program.aval("generated", site)
    if len(names) != 1:
        raise _no_cdf(site, f"it combines the noise sites {sorted(names)}")
    (name,) = names
    if math.prod(equation.shape(name)) != aval.size or aval.dtype.kind == "c":
        raise _no_cdf(site, f"it has not one real value of {name!r} for each observation")
    return name


def _forward(
    fn: Callable[..., Any], call: Call, sites: list[str], at: Mapping[str, Any] | None
) -> tuple[Equation, Leaves]:
    if at is None:
        return forward_equation(fn, call, sites)
    named = call.named(fn)
    if not isinstance(at, Mapping) or not at.keys() <= named.keys():
        raise FiducialError(
            f"`at` must be a dict that replaces some of the fit's arguments, {list(named)}, but is "
            f"{list(at) if isinstance(at, Mapping) else at!r:.60}."
        )
    new = call.replace(fn, **{name: _in_fitted_order(at[name], call) for name in at}).named(fn)
    # One row may be given without its own axis.
    new = {
        name: np.array(new[name], np.result_type(new[name], old), ndmin=old.ndim)
        if isinstance(old := named[name], np.ndarray) and new[name] is not None
        else new[name]
        for name in at
    }
    errors = []
    for stand_ins in _without_data(fn, call, new):
        try:
            return forward_equation(fn, call.replace(fn, **(stand_ins | new)), sites)
        except FiducialError as error:
            errors.append(error)
    raise errors[0]


def _in_fitted_order(value: Any, call: Call) -> Any:
    """A DataFrame's columns in the order of the labels that they gave to the fit."""
    if not hasattr(value, "columns"):
        return value
    columns = [str(column) for column in value.columns]
    named = [labels.tolist() for labels in map(np.asarray, call.coords.values())]
    named = [labels for labels in named if all(isinstance(label, str) for label in labels)]
    for labels in named:
        if set(columns) <= set(labels):
            return value.iloc[:, np.argsort([labels.index(column) for column in columns])]
    if named:
        raise FiducialError(f"The columns {columns} in `at` are not those of the fit, {named}.")
    return value


def _without_data(
    fn: Callable[..., Any], call: Call, new: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Ways to keep the fit's observations and masks from fixing the number of new rows."""
    program, leaves = trace_program(fn, call.args, call.kwargs)

    def sources(*roles: str) -> set[Any]:
        return {v for r in roles for name in program.names(r) for v in program.sources(r, name)}

    only_data = sources("observed", "flags") - sources("generated", "law")
    held = {id(leaf) for leaf, v in zip(leaves, program.leaf_inputs, strict=True) if v in only_data}
    data = {name: value for name, value in call.named(fn).items() if id(value) in held}
    yield dict.fromkeys(data)
    for rows in {len(value) for value in new.values() if np.ndim(value)}:
        yield {name: np.resize(value, (rows, *value.shape[1:])) for name, value in data.items()}
    yield {}


def _site_at(equation: Equation, leaves: Leaves, params: Values, site: str, noise: str) -> Any:
    """The site as a function of its standard noise, and that noise's law."""

    def generate(u: Array) -> Array:
        values = params | {noise: jnp.broadcast_to(u, equation.shape(noise))}
        return equation.program.read("generated", leaves, values, [site])[site]

    return generate, equation.law(Data(leaves, None), params, noise)


@kernel
def _survey(equation: Equation, leaves: Leaves, params: Values, *, site: str, noise: str) -> Any:
    """The site along a grid of its noise, and whether each row reads its own noise alone."""
    shape = equation.shape(noise)
    mix = np.random.default_rng(0).integers(len(_GRID), size=(1, *shape))

    def one(params: Values) -> tuple[Array, Array]:
        generate, law = _site_at(equation, leaves, params, site, noise)
        grid = jax.vmap(lambda w: jnp.broadcast_to(from_logit(law, w), shape))(_GRID)
        values = jax.vmap(generate)(grid)
        mixed = generate(jnp.take_along_axis(grid, mix, 0)[0])
        expected = jnp.take_along_axis(values, mix.reshape(1, *mixed.shape), 0)[0]
        spread = jnp.abs(values[len(_GRID) // 2 + 1] - values[len(_GRID) // 2])
        return values, jnp.isclose(mixed, expected, 1e-12, 1e-9 * spread).all()

    return jax.vmap(one)(params)


@kernel
def _quantile(
    equation: Equation,
    leaves: Leaves,
    params: Values,
    odds: Array,
    *,
    site: str,
    noise: str,
    alike: bool,
) -> Array:
    def one(params: Values, odds: Array) -> Array:
        generate, law = _site_at(equation, leaves, params, site, noise)
        # The site may rise or fall with its noise.
        both = jax.vmap(lambda w: generate(from_logit(law, w)))(jnp.stack([odds, -odds]))
        value = jnp.where(odds > 0, both.max(axis=0), both.min(axis=0))
        return value.ravel()[0] if alike else value

    return jax.vmap(one)(params, odds)


@kernel
def _log_odds(
    equation: Equation,
    leaves: Leaves,
    params: Values,
    thresholds: Array,
    *,
    site: str,
    noise: str,
    alike: bool,
) -> Array:
    program, shape = equation.program, equation.shape(noise)
    output = program.atoms("generated", site)[0]
    steps = find_steps(program.graph, output, program.inputs[noise])
    own = program.aval("generated", site).shape

    def pick(value: Array, shape: tuple[int, ...]) -> Array:
        return value.ravel()[0] if alike else jnp.reshape(value, shape)

    def one(params: Values, threshold: Array) -> Array:
        generate, law = _site_at(equation, leaves, params, site, noise)
        if not jnp.issubdtype(equation.dtype(noise), jnp.floating):
            return pick(jnp.broadcast_to(logit(law, threshold), shape), own)
        if steps is None:
            rising = generate(from_logit(law, 1.0)) > generate(from_logit(law, -1.0))
            sign = pick(jnp.where(rising, 1.0, -1.0), shape)

            def excess(odds: Array) -> Array:
                return pick(generate(from_logit(law, sign * odds)), shape) - target

            target = threshold if alike else threshold.reshape(shape)
            return pick(solve_increasing(excess, jnp.zeros_like(sign), atol=1e-12), own)
        known = program.environment(leaves, params)
        u = undo(program.graph, steps, jnp.broadcast_to(threshold, own), known)[0]
        odds = pick(jnp.broadcast_to(logit(law, pick(u, shape)), shape), own)
        # The inverse gives no sign of a threshold beyond the site's range, so the median decides.
        above = threshold > pick(generate(from_logit(law, 0.0)), own)
        size = jnp.where(jnp.isnan(pick(u, own)), jnp.inf, jnp.abs(odds))
        return jnp.where(above, size, -size)

    return jax.vmap(one)(params, thresholds)
