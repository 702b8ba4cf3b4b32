"""Lifetimes and strengths: the Weibull and lognormal laws."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln

from numpyro_fiducial.distributions.standard import Reflected
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.models import covariates, ready
from numpyro_fiducial.models.location import normal
from numpyro_fiducial.models.regression import linear
from numpyro_fiducial.numerics.arrays import library_of
from numpyro_fiducial.primitives import observe


def spare_lifetimes(y: Any, X: Any, options: dict[str, Any]) -> int:
    """Check positive data, and count the uncensored values beyond the coefficients."""
    ready.check_size("y", y, 1)
    covariates.check_above(y, 0, "Enter a value below a detection limit as `left_censored`.")
    return covariates.spare_values(y, X, options)


def _weibull(y: Any = None, *, X: Any = None, size: Any = None, **censoring: Any) -> None:
    shape = ready.positive("shape")
    if X is None:
        scale = ready.positive("scale")
        numpyro.deterministic("expectation", scale * jnp.exp(gammaln(1 + 1 / shape)))
    log_scale = jnp.log(scale) if X is None else covariates.predictor(X)
    with covariates.rows(y, X, size):
        u = numpyro.sample("u", Reflected(dist.Gumbel(0.0, 1.0)))
        observe("y", jnp.exp(log_scale + u / shape), obs=y, **censoring)


_weibull.__name__ = "weibull"


class _Weibull(covariates.CovariateModel):
    def _declare(self, y: Any = None, X: Any = None, **options: Any) -> Declared:
        df = spare_lifetimes(y, X, options)
        moments = {"shape": np.array([-df, np.inf])}
        if X is not None:
            return Declared(moments=moments | _coefficient_moments(X, df))
        # The log of the scale has tails like Student's t, so the scale itself has no moments.
        moments |= {"scale": np.zeros(2), "expectation": np.array([np.nan, 0.0])}
        return Declared(guarantees={"expectation": "approximate"}, moments=moments)


def _coefficient_moments(X: Any, df: int) -> dict[str, np.ndarray]:
    return {"beta": np.tile([-1.0, df], (X.shape[1], 1))}


@ready.constructor
def weibull() -> ready.ReadyModel:
    """The Weibull law, with survival function ``exp(-(y / scale) ** shape)``.

    The data are `y`, with `observe`'s censoring arguments. The variables are `shape`, `scale` and
    `expectation`. With covariates `X=`, the log of the scale is ``X @ beta``, no intercept is
    added, and the variables are `shape` and `beta`.

    For complete and type II censored samples the limits are Lawless's conditional ones.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> model = nf.models.weibull()
    >>> idata = model.sample(0, y=[410, 520, 655, 700, 700], right_censored=[0, 0, 0, 0, 1])
    >>> b10 = model.tolerance_interval(idata, content=0.9, side="lower")
    """
    return _Weibull(_weibull)


def _lognormal(y: Any = None, *, X: Any = None, size: Any = None, **censoring: Any) -> None:
    mu = numpyro.param("mu", 0.0) if X is None else covariates.predictor(X)
    sigma = ready.positive("sigma")
    if X is None:
        _expectation(mu, sigma)
    with covariates.rows(y, X, size):
        u = numpyro.sample("u", dist.Normal(0.0, 1.0))
        observe("y", jnp.exp(mu + sigma * u), obs=y, **censoring)


_lognormal.__name__ = "lognormal"


def _expectation(mu: Any, sigma: Any) -> None:
    numpyro.deterministic("expectation", jnp.exp(mu + sigma**2 / 2))


class _Lognormal(covariates.CovariateModel):
    """The closed forms are those of the normal models, for the logs of the data."""

    def __init__(self) -> None:
        self._normal, self._linear = normal(), linear()

        def statistics(observed: Mapping[str, Any], y: Any, X: Any = None, **_: Any) -> Any:
            model, arguments = self._of_logs(y, X)
            logs = library_of(observed["y"]).log(observed["y"])
            return model.reduced[0]({"y": logs}, **arguments)

        def reduced(y: Any, X: Any = None, **_: Any) -> None:
            model, arguments = self._of_logs(y, X)
            with numpyro.handlers.trace() as sites:
                model.reduced[1](**arguments)
            if X is None:
                _expectation(sites["mu"]["value"], sites["sigma"]["value"])

        def solve(noise: Any, observed: Any, y: Any, X: Any = None, **_: Any) -> Any:
            model, arguments = self._of_logs(y, X)
            return model.solve(noise, observed, **arguments)

        super().__init__(_lognormal, reduced=(statistics, reduced), solve=solve)

    def _of_logs(self, y: Any, X: Any) -> tuple[Any, dict[str, Any]]:
        return (self._normal, {"y": y}) if X is None else (self._linear, {"X": X, "y": y})

    def _declare(self, y: Any = None, X: Any = None, **options: Any) -> Declared:
        df = spare_lifetimes(y, X, options)
        if ready.is_censored(options):
            location = {"mu": np.array([-1.0, df])} if X is None else _coefficient_moments(X, df)
            declared = Declared(moments=location | {"sigma": np.array([-np.inf, df])})
        else:
            model, arguments = self._of_logs(np.log(y), X)
            declared = model._declare(**arguments)
        if X is not None:
            return declared
        return declared._replace(
            guarantees={**declared.guarantees, "expectation": "approximate"},
            moments={**declared.moments, "expectation": np.array([np.nan, 0.0])},
        )


@ready.constructor
def lognormal() -> ready.ReadyModel:
    """The lognormal law: ``y = exp(mu + sigma * u)``, with standard normal u.

    The data are `y`, with `observe`'s censoring arguments. The variables are `mu`, `sigma` and
    `expectation`, the mean of y, whose limits are those of the generalized pivot. With covariates
    `X=`, `mu` is ``X @ beta``, no intercept is added, and the variables are `beta` and `sigma`.
    """
    return _Lognormal()
