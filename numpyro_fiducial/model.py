"""`FiducialModel`: the front through which a user's function reaches the engine."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_fiducial import haar
from numpyro_fiducial.derived import likelihood, simulation
from numpyro_fiducial.derived.region import region
from numpyro_fiducial.derived.tolerance import tolerance_interval
from numpyro_fiducial.derived.variables import derive
from numpyro_fiducial.fitting import adapters, calls, posterior
from numpyro_fiducial.fitting.conditioning import Conditioned
from numpyro_fiducial.fitting.definition import Definition
from numpyro_fiducial.fitting.explanation import Explanation, explain
from numpyro_fiducial.fitting.precision import sample_to_precision
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.fitting.sampler import Sampler
from numpyro_fiducial.inputs import as_key, check_count, check_probability
from numpyro_fiducial.many.sampling import sample_many
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.results import InferenceData

SAMPLING_OPTIONS = ("num_samples", "num_chains", "precision", "keep_noise", "progress_bar")


class FiducialModel(Definition):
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
        return sample_many(self, as_key(rng_key), datasets, kwargs, settings, progress_bar)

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
