"""Two models with one unknown scale (Taraldsen & Lindqvist, equations 10 and 21)."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fiducial.distributions import Law, TruncatedPareto
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import check_between
from numpyro_fiducial.models import ready
from numpyro_fiducial.numerics.arrays import library_of
from numpyro_fiducial.primitives import observe

ROUNDING = 1e-15


def _scaled(noise: dist.Distribution) -> Any:
    def scaled(
        y: Any = None,
        *,
        size: int | None = None,
        left_censored: Any = None,
        right_censored: Any = None,
        type_ii: bool = False,
    ) -> None:
        theta = ready.positive("theta")
        flags = {"left_censored": left_censored, "right_censored": right_censored}
        with ready.rows({"y": y}, size):
            observe("y", theta * numpyro.sample("u", noise), obs=y, type_ii=type_ii, **flags)

    return scaled


def _positive_values(y: Any) -> np.ndarray:
    ready.check_size("y", y, 1)
    y = np.atleast_1d(y).astype(float)
    if y.min() <= 0:
        raise FiducialError(
            f"`y` at position {y.argmin()} is {y.min()}, but this model produces only positive "
            "values. Correct or drop it."
        )
    return y


class _GammaScale(ready.ReadyModel):
    def __init__(self, shape: float) -> None:
        def statistics(observed: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
            y = observed["y"]
            return {"total": library_of(y).where(y.min() > 0, y.sum(), np.nan)}

        def reduced(y: Any = None, **_: Any) -> None:
            u = numpyro.sample("u_total", dist.Gamma(jnp.size(y) * shape))
            observe("total", ready.positive("theta") * u)

        def solve(noise: Any, observed: Any, *_: Any, **__: Any) -> dict[str, Any]:
            return {"theta": observed["total"] / noise["u_total"]}

        super().__init__(_scaled(dist.Gamma(shape)), reduced=(statistics, reduced), solve=solve)
        self.shape = shape

    def _declare(self, y: Any = None, **options: Any) -> Declared:
        if ready.is_censored(options):
            return Declared()
        y = _positive_values(y)
        law = Law("inverse_gamma", (y.size * self.shape,), scale=y.sum())
        return ready.declare(ready.kind_of(y.size, 1), {"theta": law})


class _ScaledUniform(ready.ReadyModel):
    def __init__(self, k: float) -> None:
        def statistics(observed: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
            y = observed["y"]
            return {"largest": library_of(y).where(self._ends(y)[1] > 0, y.max(), np.nan)}

        def inverse_noise(y: Any, quantile: Any) -> Any:
            """1 / U1, given the maximal invariant min(y) / max(y)."""
            y = jnp.asarray(y, float)
            law = TruncatedPareto(y.size, *self._ends(y / y.max()), validate_args=False)
            return law.icdf(quantile)

        def reduced(y: Any = None, **_: Any) -> None:
            quantile = numpyro.sample("quantile", dist.Uniform(0.0, 1.0))
            observe("largest", ready.positive("theta") / inverse_noise(y, quantile))

        def solve(noise: Any, observed: Any, y: Any = None, **_: Any) -> dict[str, Any]:
            return {"theta": observed["largest"] * inverse_noise(y, noise["quantile"])}

        noise = dist.Uniform(1 - k, 1 + k)
        super().__init__(_scaled(noise), reduced=(statistics, reduced), solve=solve)
        self.k = k

    def _ends(self, y: Any) -> tuple[Any, Any]:
        """The least and greatest theta that can produce y; NaN if there is none."""
        xp = library_of(y)
        low, high = y.max() / (1 + self.k), y.min() / (1 - self.k)
        # Data that span the whole range fix theta, however the two ends were rounded.
        possible = (y.min() > 0) & (high >= low * (1 - ROUNDING))
        return low, xp.where(possible, xp.maximum(high, low * (1 + ROUNDING)), np.nan)

    def _declare(self, y: Any = None, **options: Any) -> Declared:
        if ready.is_censored(options):
            return Declared()
        y = _positive_values(y)
        low, high = self._ends(y)
        if np.isnan(high):
            raise FiducialError(
                f"No `theta` can produce these data: max(y) / min(y) is {y.max() / y.min():.9g}, "
                f"and k = {self.k} allows at most {(1 + self.k) / (1 - self.k):.9g}. Check `y`, "
                "or raise `k`."
            )
        law = Law("truncated_pareto", (y.size, low, high))
        return ready.declare(ready.kind_of(y.size, 1), {"theta": law})


@ready.constructor
def gamma_scale(shape: float) -> ready.ReadyModel:
    """A gamma sample of known `shape`: ``y = theta * u``.

    The data are `y`, with `observe`'s censoring arguments. The variable `theta` is the scale,
    and follows an inverse gamma law.
    """
    return _GammaScale(check_between("shape", shape, 0))


@ready.constructor
def scaled_uniform(k: float) -> ready.ReadyModel:
    """A sample ``y = theta * u``, with u uniform from ``1 - k`` to ``1 + k`` and 0 < k < 1.

    The data are `y`, with `observe`'s censoring arguments. Given the maximal invariant, the
    variable `theta` follows `distributions.TruncatedPareto`.
    """
    return _ScaledUniform(check_between("k", k, 0, 1))
