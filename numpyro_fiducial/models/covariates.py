"""What the life and extreme-value models share: one sample `y`, with optional covariates `X`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro

from numpyro_fiducial import results
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_aligned, clean
from numpyro_fiducial.models import ready
from numpyro_fiducial.models.regression import COEFFICIENT, aligned, design_matrix
from numpyro_fiducial.structure.aliases import null_space

CENSORING = ("left_censored", "right_censored", "type_ii")
Prepared = tuple[dict[str, Any], dict[str, Any]]


def prepare(y: Any = None, *, X: Any = None, size: Any = None, **censoring: Any) -> Prepared:
    """The arguments that were given, with `y` flat and the columns of `X` as labels."""
    if unknown := censoring.keys() - CENSORING:
        raise FiducialError(
            f"This model has no argument `{min(unknown)}`. It takes `y`, `X`, `size` and "
            f"{', '.join(CENSORING)}."
        )
    check_aligned({"y": y, "X": X, **censoring})
    coords: dict[str, Any] = {}
    if X is not None:
        X, coords = design_matrix(X)
    if y is not None:
        y = 1.0 * clean("y", y)
        if np.shape(y)[1:] == (1,):  # as a formula's left-hand side is
            y = y[:, 0]
        if np.ndim(y) > 1 or (X is not None and np.shape(y) != (len(X),)):
            raise FiducialError(
                f"`y` has shape {np.shape(y)}. Pass a flat array, of equal length with any `X`."
            )
    given = {"y": y, "X": X, "size": size, **censoring}
    return {name: value for name, value in given.items() if value is not None}, coords


def rows(y: Any, X: Any, size: Any) -> Any:
    """A plate over the observations."""
    return ready.rows({"y": y} | ({} if X is None else {"X": X[:, 0]}), size)


def predictor(X: Any) -> Any:
    """Declare the coefficients `beta`, and give `X @ beta`."""
    return X @ numpyro.param("beta", jnp.zeros(X.shape[1]))


def uncensored(y: Any, options: dict[str, Any]) -> np.ndarray:
    """The values that are more than a bound."""
    flags = [clean(name, options.get(name, False)) for name in CENSORING[:2]]
    if any(np.shape(flag) not in ((), (1,), np.shape(y)) for flag in flags):
        raise FiducialError("Give one censoring flag for each value of `y`.")
    values, left, right = np.broadcast_arrays(np.ravel(y), *flags)
    return values[(left == 0) & (right == 0)]


def spare_values(y: Any, X: Any, options: dict[str, Any], others: int = 1) -> int:
    """The uncensored values beyond the coefficients. The `others` unknowns need one each."""
    ready.check_size("y", y, 1)
    count = len(uncensored(y, options))
    rank = 1 if X is None else len(null_space(X)[0])
    if count < rank + others:
        raise FiducialError(
            f"`y` has {count} uncensored value(s), and this model has {rank + others} unknowns. "
            "With fewer values than unknowns the likelihood is unbounded or has infinite mass, and "
            "no fiducial exists. Add observations, or write a model with a known shape."
        )
    if X is None and np.ptp(y) == 0:
        raise FiducialError(
            "`y` is constant, so it says nothing about its own spread. Add observations, or "
            "record them to more digits."
        )
    return count - rank


def check_above(y: Any, bound: float, remedy: str) -> None:
    """Refuse values that the law cannot produce."""
    if (low := np.flatnonzero(np.ravel(y) <= bound)).size:
        raise FiducialError(
            f"`y` at position {low[0]} is {np.ravel(y)[low[0]]}, and this model needs values above "
            f"{bound:g} ({low.size} are not). {remedy}"
        )


class CovariateModel(ready.ReadyModel):
    """A ready model that takes `y`, and perhaps `X`."""

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        options.setdefault("prepare", prepare)
        super().__init__(fn, dims={"beta": [COEFFICIENT]}, **options)

    def predict(self, rng_key: Any, idata: Any, /, *args: Any, X: Any = None, **kwargs: Any) -> Any:
        """New observations: `size` of them, or one at each row of `X`, matched by column name."""
        if (X is None) == ("beta" in results.read(idata, "posterior")):
            raise FiducialError("Pass `X=` to predict from a fit with covariates, else `size=`.")
        X = None if X is None else aligned(X, idata)
        return super().predict(rng_key, idata, *args, X=X, **kwargs)
