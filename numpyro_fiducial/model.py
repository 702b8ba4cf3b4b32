"""`FiducialModel`: the front through which a user's function reaches the engine."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_fiducial import haar
from numpyro_fiducial.derived import likelihood, simulation
from numpyro_fiducial.derived.region import region
from numpyro_fiducial.derived.tolerance import tolerance_interval
from numpyro_fiducial.derived.variables import derive
from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.dataset import bind, observed_leaves
from numpyro_fiducial.equation.program import Program
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import adapters, calls, options, posterior
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.conditioning import Conditioned, classify_model
from numpyro_fiducial.fitting.explanation import Explanation, explain
from numpyro_fiducial.fitting.precision import sample_to_precision
from numpyro_fiducial.fitting.problem import Declared, Problem, with_statistics
from numpyro_fiducial.fitting.sampler import Sampler
from numpyro_fiducial.inputs import as_key, check_aligned, check_count, check_probability, clean
from numpyro_fiducial.many.sampling import sample_many
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.results import InferenceData
from numpyro_fiducial.structure.classify import classify
from numpyro_fiducial.structure.counts import is_discrete
from numpyro_fiducial.structure.record import Structure

SAMPLING_OPTIONS = ("num_samples", "num_chains", "precision", "keep_noise", "progress_bar")


class FiducialModel:
    """A data generating equation y = G(θ, u), written as a NumPyro function.

    Parameters
    ----------
    fn
        Declares unknowns with `numpyro.param`, noise with `numpyro.sample`, the equation with
        `observe` or an observed `numpyro.sample`, and other variables with
        `numpyro.deterministic`.
    solve
        `solve(noise, observed, *args, **kwargs) -> params`, in place of the root finder.
    invariant
        `invariant(observed, *args, **kwargs) -> array`, a maximal invariant. It is checked, and
        its observed value is recorded in `constant_data`.
    reduced
        `(statistics, fn)`: a second model with the same unknowns, whose sites observe
        `statistics(observed, *args, **kwargs)`. Statistics of None leave the full model in use.
    prepare
        `prepare(*args, **kwargs) -> (kwargs, coords)`. Runs first, on the raw arguments, and
        gives the keyword arguments of `fn` and labels for its dimensions.
    dims, coords
        Dimension names by variable, and labels by dimension, as in ArviZ.

    Examples
    --------
    >>> def sample_of(y):
    ...     mu = numpyro.param("mu", 0.0)
    ...     sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    ...     u = numpyro.sample("u", dist.StudentT(4).expand([len(y)]))
    ...     nf.observe("y", mu + sigma * u, obs=y)
    >>> idata = nf.FiducialModel(sample_of).sample(0, [12.1, 11.4, 13.0, 12.6, 11.9])
    >>> low, high = nf.interval(idata, "mu")
    """

    # A ready model's short routes are verified by its tests, not on each call.
    _trusted = False

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        solve: Callable[..., Any] | None = None,
        invariant: Callable[..., Any] | None = None,
        reduced: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
        prepare: Callable[..., Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise FiducialError(f"`fn` must be a NumPyro function, but is {fn!r:.60}.")
        for name, option in {"solve": solve, "invariant": invariant, "prepare": prepare}.items():
            if option is not None and not callable(option):
                raise FiducialError(f"`{name}` must be a function, but is {option!r:.60}.")
        pair = isinstance(reduced, tuple | list) and len(reduced) == 2
        if reduced is not None and not (pair and all(map(callable, reduced))):
            raise FiducialError("`reduced` must be a pair of functions, `(statistics, fn)`.")
        self.fn, self.solve, self.invariant = fn, solve, invariant
        self.reduced, self.prepare = reduced, prepare
        self.dims = {k: [v] if isinstance(v, str) else list(v) for k, v in (dims or {}).items()}
        self.coords = dict(coords or {})

    @classmethod
    def from_function(
        cls, generate: Callable[..., Any], params: Mapping[str, Any], noise: Any, **options: Any
    ) -> "FiducialModel":
        """The model of a plain JAX function `generate(params, u, *args)`; pass its data as `y=`.

        `params` maps each unknown to a first guess, or to `(guess, constraint)`. `noise` is a
        NumPyro distribution, or a function of a key.
        """
        return cls(adapters.from_function(generate, params, noise), **options)

    @classmethod
    def from_bayesian(
        cls, fn: Callable[..., Any], keep: Collection[str] = (), **options: Any
    ) -> "FiducialModel":
        """The model of a Bayesian function, each of whose priors becomes an unknown.

        The priors named in `keep`, and those that depend on unknowns, become noise.
        """
        return cls(adapters.from_bayesian(fn, keep), **options)

    @in_float64
    def sample(
        self,
        rng_key: Any,
        /,
        *args: Any,
        num_samples: int = 1000,
        num_chains: int = 4,
        precision: float | None = None,
        keep_noise: bool = False,
        progress_bar: bool | None = None,
        **kwargs: Any,
    ) -> InferenceData:
        """Draw from the fiducial distribution.

        Parameters
        ----------
        rng_key
            A JAX key or an int.
        *args, **kwargs
            Go to the model's function.
        num_samples, num_chains
            The draws in each chain, and the number of chains.
        precision
            Draw more, until the Monte Carlo error of every 95% limit is below this share of its
            interval's width.
        keep_noise
            Also return the noise, U or U^a, as the group `noise`.
        progress_bar
            By default, long work shows one on a terminal or in a notebook.

        Raises
        ------
        FiducialError
            If no fiducial exists, or the draws fail the sampler's checks.
        """
        key, num_chains = as_key(rng_key), check_count("num_chains", num_chains)
        num_samples = check_count("num_samples", num_samples)
        self._refuse_clash(SAMPLING_OPTIONS)
        if precision is not None:
            precision = check_probability("precision", precision)
        problem = self._problem(self._call(args, kwargs), full=keep_noise)

        def sample(problem: Problem, num_samples: int) -> InferenceData:
            done = posterior.draw(problem, key, num_chains, num_samples, keep_noise, progress_bar)
            return posterior.result(problem, done, key, self._dims, num_chains)

        if precision is None:
            return sample(problem, num_samples)
        return sample_to_precision(problem, sample, precision, num_chains, num_samples)

    @in_float64
    def sample_many(
        self,
        rng_key: Any,
        datasets: Mapping[Any, Mapping[str, Any]],
        *,
        num_samples: int = 1000,
        num_chains: int = 4,
        keep_noise: bool = False,
        progress_bar: bool | None = None,
        **kwargs: Any,
    ) -> InferenceData:
        """Fit many data sets, whose sizes may differ, into one result with a `dataset` dimension.

        `datasets` maps each label to its keyword arguments, and `**kwargs` go to all of them. A
        data set that fails has NaN draws; a warning names it, and the group `fits` gives the cause.
        """
        self._refuse_clash(SAMPLING_OPTIONS)
        settings = {
            "num_chains": check_count("num_chains", num_chains),
            "num_samples": check_count("num_samples", num_samples),
            "keep_noise": bool(keep_noise),
        }
        # Padded rows need the full model, whose fiducial a ready model's pivots may not share.
        may_pad = type(self)._problem is FiducialModel._problem
        return sample_many(self, as_key(rng_key), datasets, kwargs, settings, progress_bar, may_pad)

    @in_float64
    def sampler(self, *args: Any, num_samples: int = 1000, **kwargs: Any) -> Sampler:
        """A pure function `(key, observed) -> (draws, info)`, for `jax.jit` and `jax.vmap`.

        Its structure is fixed from these arguments. `observed` is a dict by site that replaces
        each `obs`. The draws are one chain; they are NaN unless `info.ok`. Trace it inside
        `jax.enable_x64(True)`.
        """
        self._refuse_clash(["num_samples"])
        problem = self._problem(self._call(args, kwargs))
        return Sampler(problem, check_count("num_samples", num_samples))

    @in_float64
    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """What kind of model this is at these arguments, and which statements are exact."""
        problem = self._problem(self._call(args, kwargs))
        structure = replace(problem.structure, kind=problem.kind)
        if problem.statistics is not None and problem.kind != problem.structure.kind:
            structure = self._structure(problem.call)
        return explain(structure, *posterior.problem_guarantees(problem))

    @in_float64
    def simulate(
        self, rng_key: Any, params: Mapping[str, Any], /, *args: Any, **kwargs: Any
    ) -> dict[str, np.ndarray]:
        """One data set at the unknowns `params`, by site. Observed values give only a shape."""
        return simulation.simulate(self.fn, self._call(args, kwargs), as_key(rng_key), params)

    @in_float64
    def predict(
        self, rng_key: Any, idata: InferenceData, /, *args: Any, **kwargs: Any
    ) -> InferenceData:
        """`idata` with a `posterior_predictive` group: new data at these arguments."""
        call = self._call(args, kwargs)
        return simulation.predict(
            self.fn, call, as_key(rng_key), idata, self._dims, self._structure
        )

    @in_float64
    def derive(self, idata: InferenceData, /, **functions: Any) -> InferenceData:
        """`idata` with more variables, each with its own guarantee, and no refit.

        Each is a function of the dict of one draw's variables, a `quantile` or an `exceedance`.
        """
        call = self._population_call(idata)
        return derive(self.fn, self._structure(call), call, idata, functions)

    @in_float64
    def tolerance_interval(
        self,
        idata: InferenceData,
        content: float = 0.9,
        level: float = 0.95,
        side: str = "both",
        at: Mapping[str, Any] | None = None,
        site: str | None = None,
    ) -> Any:
        """Limits that hold the share `content` of the population, with confidence `level`.

        `at` is a dict of new model arguments, such as covariates. `site` picks among several.
        """
        call = self._population_call(idata)
        structure = self._structure(call)
        return tolerance_interval(self.fn, structure, call, idata, content, level, side, at, site)

    @in_float64
    def region(self, idata: InferenceData, level: float = 0.95) -> Any:
        """An exact joint confidence set from the pivot, with `.contains(params)`."""
        return region(self._structure(calls.restore(idata)), idata, level)

    @in_float64
    def log_likelihood(self, idata: InferenceData) -> InferenceData:
        """`idata` with the pointwise `log_likelihood` group that `az.loo` reads."""
        return likelihood.log_likelihood(self._structure(calls.restore(idata)), idata)

    def haar_model(self, *args: Any, **kwargs: Any) -> Any:
        """The equivalent Bayesian model, with the right Haar prior and an `.init_strategy`.

        It has the function's signature. Its structure is found from these arguments, if any, or
        else at its first concrete call. Without a group, use `density_model`.
        """
        call = self._call(args, kwargs) if args or kwargs else None
        return haar.bayesian_model(self.fn, self._call, self._structure, call, True)

    def density_model(self, *args: Any, **kwargs: Any) -> Any:
        """The fiducial density as a NumPyro model, whether or not a group acts."""
        call = self._call(args, kwargs) if args or kwargs else None
        return haar.bayesian_model(self.fn, self._call, self._structure, call, False)

    def given(self, condition: Callable[..., Any], eliminate: str) -> "FiducialModel":
        """The model conditioned on `condition(params) == 0`.

        The unknown `eliminate` is solved from the others. The density is this model's divided by
        the condition's slope in that unknown, so `a - b` and `a / b - 1` give different answers.
        """
        fn = Conditioned(self.fn, condition, eliminate)
        return FiducialModel(fn, prepare=self.prepare, dims=self.dims, coords=self.coords)

    def __repr__(self) -> str:
        return f"FiducialModel({getattr(self.fn, '__name__', type(self.fn).__name__)})"

    def _declare(self, *args: Any, **kwargs: Any) -> Declared:
        """What a ready model knows at these prepared arguments. It runs before every fit."""
        return Declared()

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        coords: Mapping[str, Any] = {}
        if self.prepare is not None:
            check_aligned(Call(args, dict(kwargs)).named(self.prepare))
            args, prepared = (), self.prepare(*args, **kwargs)
            if not (
                isinstance(prepared, tuple)
                and [isinstance(p, Mapping) for p in prepared] == [True] * 2
            ):
                raise FiducialError("`prepare` must return two dicts: `(kwargs, coords)`.")
            kwargs, coords = prepared
        return calls.make_call(self.fn, args, kwargs, self.coords | dict(coords))

    def _population_call(self, idata: InferenceData) -> Call:
        """The arguments at which the model's sites are the observations behind a result."""
        return calls.restore(idata)

    def _structure(self, call: Call) -> Structure:
        """The structure of the full model."""
        return self._classify(*bind(self.fn, call.args, call.kwargs), call)

    def _classify(
        self, equation: Equation, data: Data, guess: np.ndarray, call: Call | None = None
    ) -> Structure:
        structure = classify_model(self.fn, call, equation, data, guess)
        if structure.kind == "selected" and isinstance(self.fn, adapters.WithoutPriors):
            raise self.fn.unidentified("the equation has many solutions")
        return structure

    def _problem(self, call: Call, *, full: bool = False) -> Problem:
        """Analyse the model at a call, by its reduced form where that applies and not `full`."""
        declared = self._declare(*call.args, **call.kwargs)
        equation, data, guess = bind(self.fn, call.args, call.kwargs)
        if (floats := _with_float_observations(call, equation, data)) is not call:
            call = floats
            equation, data, guess = bind(self.fn, call.args, call.kwargs)
        statistics = values = None
        if self.reduced is not None and data.status is None and not full:
            values = self.reduced[0](equation.unflatten(data.y), *call.args, **call.kwargs)
        if values is None or not self._trusted:
            structure = whole = self._classify(equation, data, guess, call)
            kind = whole.kind
        if self.reduced is not None and values is not None:
            statistics, reduced_fn = self.reduced
            structure = _reduced_structure(values, reduced_fn, call)
            if self._trusted:
                conditions = equation.num_rows > equation.num_unknowns
                kind = (
                    "conditional" if conditions and structure.kind == "simple" else structure.kind
                )
            else:
                options.check_reduced(whole, structure, statistics, call)
        solve = invariant = None
        if self.solve is not None and (self.reduced is None or statistics is not None):
            solve = options.bind_solve(self.solve, structure.equation, call)
        if self.invariant is not None:
            checked = self._classify(equation, data, guess, call) if statistics else structure
            invariant = options.check_invariant(self.invariant, checked, call)
        return Problem(
            self.fn,
            call,
            equation,
            data,
            structure,
            declared.kind or kind,
            statistics,
            solve,
            declared,
            invariant,
            self._trusted,
        )

    def _dims(self, program: Program) -> dict[str, Any]:
        """Dimension names by site: the model's own, or else those of its plates."""
        return {name: list(dims) for name, dims in program.dims.items()} | self.dims

    def _refuse_clash(self, option_names: Collection[str]) -> None:
        parameters = inspect.signature(self.prepare or self.fn).parameters
        if clash := [name for name in option_names if name in parameters]:
            raise FiducialError(
                f"The model's argument `{clash[0]}` has the name of a sampling option. Rename it."
            )


def _reduced_structure(values: Any, fn: Callable[..., Any], call: Call) -> Structure:
    if not isinstance(values, Mapping):
        raise FiducialError("The statistics of `reduced=` must be a dict by site name, or None.")
    observed = {name: np.asarray(clean(name, value)) for name, value in values.items()}
    return classify(*bind(with_statistics, (observed, fn, call.args, call.kwargs), {}))


def _with_float_observations(call: Call, equation: Equation, data: Data) -> Call:
    """Whole numbers at a continuous site as floats, which other observed values can replace."""
    if is_discrete(equation):
        return call
    whole = {
        id(leaf): leaf.astype(float)
        for leaf in observed_leaves(equation, data).values()
        if not np.issubdtype(leaf.dtype, np.inexact)
    }
    arguments = call.args, call.kwargs
    if not any(id(leaf) in whole for leaf in jax.tree.leaves(arguments)):
        return call
    args, kwargs = jax.tree.map(lambda leaf: whole.get(id(leaf), leaf), arguments)
    return replace(call, args=args, kwargs={name: kwargs[name] for name in call.kwargs})
