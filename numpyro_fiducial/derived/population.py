"""The law of one observation at given unknowns: its quantiles and its tail probabilities."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Normal
from scipy import special

from numpyro_fiducial import results
from numpyro_fiducial.derived.simulation import forward_equation
from numpyro_fiducial.derived.stored import stored_unknowns
from numpyro_fiducial.distributions.tails import from_logit, logit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.noise import has_standard_normal_noise, host_law
from numpyro_fiducial.equation.program import Leaves, trace_program
from numpyro_fiducial.equation.symbolic import find_steps, undo
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.limits import check_limit
from numpyro_fiducial.numerics.arrays import on_host, take
from numpyro_fiducial.numerics.batching import MAX_BATCH_ELEMENTS, in_pieces
from numpyro_fiducial.numerics.roots import solve_increasing

PIECE = 1024
# Log odds at which the equation is checked to be monotone in its noise.
_GRID = np.linspace(-12, 12, 25)


class _Form(NamedTuple):
    """How a site is read: row by row in its one noise site, or `summed` over normal noise."""

    site: str
    noise: tuple[str, ...]
    summed: bool = False
    alike: bool = False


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
        sites = trace_program(fn, call.args, call.kwargs)[0].names("observed")
        if site not in sites and (site is not None or len(sites) != 1):
            raise FiducialError(
                f"The model's observed sites are {sites}, and `site` is {site!r}. Name one of them "
                "as `site=` in `nf.quantile` or `nf.exceedance`."
            )
        self.site: str = site or sites[0]
        self.equation, self.leaves = _forward(fn, call, sites, at)
        self.params = stored_unknowns(self.equation, idata)
        aval = self.equation.program.aval("generated", self.site)
        self.shape, self._alike = aval.shape, False
        self._names = _noise_behind(self.equation, self.site)
        self.discrete = any(self.equation.dtype(name).kind != "f" for name in self._names)
        self._form, values = self._find_form(_typical(self.params))
        by_row = values.reshape(len(values), -1)
        finite = np.where(np.isfinite(by_row), by_row, 0.0)
        if np.allclose(
            by_row, by_row[:, :1], rtol=1e-14, atol=1e-13 * np.median(finite.std(axis=0))
        ):
            self.shape, self._alike = (), True

    def quantile(self, params: Mapping[str, Any], probability: float) -> np.ndarray:
        """The value with this probability at or below it."""
        if self.discrete:
            return self._count_quantile(params, special.logit(probability))
        count = len(next(iter(params.values())))
        return self._run(_quantile, params, np.full(count, special.logit(probability)))

    def log_odds(self, params: Mapping[str, Any], threshold: Any) -> np.ndarray:
        """The log odds of Y ≤ threshold, which broadcasts against the result."""
        count = len(next(iter(params.values())))
        return self._run(_log_odds, params, np.broadcast_to(threshold, (count, *self.shape)) * 1.0)

    def spread_out(self, shape: tuple[int, ...]) -> None:
        """Treat the rows apart although they are alike, if a threshold of this shape needs it."""
        own = self.equation.program.aval("generated", self.site).shape
        if shape == own:
            self.shape, self._alike = own, False

    def _run(
        self, function: Callable[..., Array], params: Mapping[str, Any], values: np.ndarray
    ) -> Any:
        form = self._form._replace(alike=self._alike)
        work = self.equation.num_noise * (math.prod(self.shape) if form.summed else 1)
        piece = functools.partial(function, self.equation, self.leaves, form=form)
        size = min(PIECE, max(1, MAX_BATCH_ELEMENTS // work))
        return in_pieces(piece, size, on_host(dict(params)), values)

    def _find_form(self, params: Values) -> tuple[_Form, np.ndarray]:
        """How the site depends on its noise, and numbers that tell rows' laws apart."""
        equation, names = self.equation, self._names
        aval = equation.program.aval("generated", self.site)
        sizes = [math.prod(equation.shape(name)) for name in names]
        forms = []
        if (
            sizes == [aval.size]
            and not host_law(equation, Data(self.leaves, None), names[0]).event_dim
        ):
            self._form = _Form(self.site, names)
            if self.discrete and aval.dtype.kind != "f":
                return self._form, np.concatenate([self.log_odds(params, k) for k in (0.0, 3.0)])
            forms += [] if self.discrete else [self._form]
        if has_standard_normal_noise(equation, Data(self.leaves, None), names):
            forms.append(_Form(self.site, names, summed=True))
        for form in forms if aval.dtype.kind != "c" else ():
            if form.summed:
                check_limit("entries in ∂G/∂u", aval.size * sum(sizes), MAX_BATCH_ELEMENTS * 4)
            values, holds = on_host(_survey(equation, self.leaves, params, form=form))
            with np.errstate(invalid="ignore"):
                steps = np.diff(values, axis=1)
            turns = (steps > 0).any(axis=1) & (steps < 0).any(axis=1)
            if holds.all() and not turns.any() and not np.isnan(values).any():
                return form, values.reshape(-1, *self.shape)
        raise FiducialError(
            f"The law of one observation at site {self.site!r} cannot be computed from the noise "
            f"{list(names)}. The site must be real, and monotone in one noise site element by "
            "element, or else linear in normal noise. Write the quantity as a function of the "
            "variables for `.derive`, or use `.predict`."
        )

    def _count_quantile(self, params: Mapping[str, Any], odds: float) -> np.ndarray:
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


def _typical(params: Mapping[str, Any]) -> Values:
    """Four draws off the boundaries, where a slope of 0 might hide how the rows differ."""
    columns = np.column_stack([value.real.reshape(len(value), -1) for value in params.values()])
    interior = np.sum((columns > columns.min(axis=0)) & (columns < columns.max(axis=0)), axis=1)
    best = np.flatnonzero(interior == interior.max())
    return take(params, best[np.linspace(0, len(best) - 1, 4).astype(int)])


def _noise_behind(equation: Equation, site: str) -> tuple[str, ...]:
    program = equation.program
    reads = program.reads("generated", site)
    reads |= set().union(*(program.reads("law", n) for n in program.names("law") if n in reads))
    return tuple(name for name in program.names("law") if name in reads)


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

    only_data = program.role_sources("observed", "flags") - program.role_sources("generated", "law")
    held = {id(leaf) for leaf, v in zip(leaves, program.leaf_inputs, strict=True) if v in only_data}
    data = {name: value for name, value in call.named(fn).items() if id(value) in held}
    yield dict.fromkeys(data)
    for rows in {len(value) for value in new.values() if np.ndim(value)}:
        yield {name: np.resize(value, (rows, *value.shape[1:])) for name, value in data.items()}
    yield {}


def _generator(equation: Equation, leaves: Leaves, params: Values, form: _Form) -> Any:
    def generate(noise: Values) -> Array:
        return equation.program.read("generated", leaves, params | noise, [form.site])[form.site]

    return generate


def _site_at(equation: Equation, leaves: Leaves, params: Values, form: _Form) -> Any:
    """The site as an elementwise function of one noise array, that array's law, and its shape."""
    generate = _generator(equation, leaves, params, form)
    if not form.summed:
        (name,), shape = form.noise, equation.shape(form.noise[0])
        law = equation.law(Data(leaves, None), params, name)
        return lambda u: generate({name: jnp.broadcast_to(u, shape)}), law, shape
    zero = {name: jnp.zeros(equation.shape(name)) for name in form.noise}
    mean = generate(zero)
    slopes = jax.jacrev(lambda noise: generate(noise).ravel()[: 1 if form.alike else None])(zero)
    variance = sum((slope.reshape(len(slope), -1) ** 2).sum(axis=1) for slope in slopes.values())
    spread = jnp.sqrt(variance).reshape(() if form.alike else mean.shape)
    return lambda u: mean + spread * u, Normal(0.0, 1.0), mean.shape


@kernel
def _survey(equation: Equation, leaves: Leaves, params: Values, *, form: _Form) -> Any:
    """The site along a grid of its noise, and whether it has the form at noise off that grid."""
    generator = np.random.default_rng(0)

    def one(params: Values) -> tuple[Array, Array]:
        generate, law, shape = _site_at(equation, leaves, params, form)
        grid = jax.vmap(lambda w: jnp.broadcast_to(from_logit(law, w), shape))(_GRID)
        values = jax.vmap(generate)(grid)
        if form.summed:
            whole = _generator(equation, leaves, params, form)
            noise = {name: 2 * generator.normal(size=equation.shape(name)) for name in form.noise}
            mixed = whole(noise)
            expected = sum(jax.jvp(whole, (jax.tree.map(jnp.zeros_like, noise),), (noise,)))
        else:
            mix = generator.integers(len(_GRID), size=(1, *shape))
            mixed = generate(jnp.take_along_axis(grid, mix, 0)[0])
            expected = jnp.take_along_axis(values, mix.reshape(1, *mixed.shape), 0)[0]
        spread = jnp.abs(values[len(_GRID) // 2 + 1] - values[len(_GRID) // 2])
        return values, jnp.isclose(mixed, expected, 1e-12, 1e-9 * spread).all()

    return jax.vmap(one)(params)


@kernel
def _quantile(
    equation: Equation, leaves: Leaves, params: Values, odds: Array, *, form: _Form
) -> Array:
    def one(params: Values, odds: Array) -> Array:
        generate, law, _ = _site_at(equation, leaves, params, form)
        # The site may rise or fall with its noise.
        both = jax.vmap(lambda w: generate(from_logit(law, w)))(jnp.stack([odds, -odds]))
        value = jnp.where(odds > 0, both.max(axis=0), both.min(axis=0))
        return value.ravel()[0] if form.alike else value

    return jax.vmap(one)(params, odds)


@kernel
def _log_odds(
    equation: Equation, leaves: Leaves, params: Values, thresholds: Array, *, form: _Form
) -> Array:
    program, noise = equation.program, form.noise[0]
    output, own = (
        program.atoms("generated", form.site)[0],
        program.aval("generated", form.site).shape,
    )
    steps = None if form.summed else find_steps(program.graph, output, program.inputs[noise])

    def pick(value: Array, shape: tuple[int, ...]) -> Array:
        return value.ravel()[0] if form.alike else jnp.reshape(value, shape)

    def one(params: Values, threshold: Array) -> Array:
        generate, law, shape = _site_at(equation, leaves, params, form)
        if not jnp.issubdtype(equation.dtype(noise), jnp.floating):
            return pick(jnp.broadcast_to(logit(law, threshold), shape), own)
        median = generate(from_logit(law, 0.0))
        if form.summed:
            return pick(logit(law, (threshold - median) / (generate(1.0) - median)), own)
        if steps is None:
            sign = pick(jnp.where(generate(from_logit(law, 1.0)) > median, 1.0, -1.0), shape)

            def excess(odds: Array) -> Array:
                return pick(generate(from_logit(law, sign * odds)), shape) - pick(threshold, shape)

            return pick(solve_increasing(excess, jnp.zeros_like(sign), atol=1e-12), own)
        known = program.environment(leaves, params)
        u = undo(program.graph, steps, jnp.broadcast_to(threshold, own), known)[0]
        odds = pick(jnp.broadcast_to(logit(law, pick(u, shape)), shape), own)
        # The inverse gives no sign of a threshold beyond the site's range, so the median decides.
        size = jnp.where(jnp.isnan(pick(u, own)), jnp.inf, jnp.abs(odds))
        return jnp.where(threshold > pick(median, own), size, -size)

    return jax.vmap(one)(params, thresholds)
