"""Block maxima and peaks over a threshold."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto
from numpyro_fiducial.equation.dataset import bind
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import check_between
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.models import covariates, ready
from numpyro_fiducial.models.pivotal import unprobed
from numpyro_fiducial.primitives import observe
from numpyro_fiducial.structure.aliases import null_space
from numpyro_fiducial.structure.record import Structure

# The least gap between rounded values is taken to be at most this many steps.
MAX_STEPS_IN_GAP = 100


def rounding_step(y: np.ndarray) -> float | None:
    """The largest step on which tied values lie. None if there are no ties, or none that matter."""
    values, counts = np.unique(y, return_counts=True)
    if not 1 < len(values) < y.size:
        return None
    gaps = np.diff(values)
    for parts in range(1, MAX_STEPS_IN_GAP + 1):
        steps = gaps / gaps.min() * parts
        step = gaps.sum() / np.round(steps).sum()
        # The data may have passed through float32.
        tolerance = min(0.02 * step, 4 * float(np.finfo(np.float32).eps) * np.abs(values).max())
        if np.abs(gaps - step * np.round(steps)).max() <= tolerance:
            return float(step)
    if counts[0] > 1 or counts[-1] > 1:
        raise FiducialError(
            "The least or the greatest value of `y` is tied, which makes the fiducial improper, "
            "and the values lie on no common step. Give their rounding step as `resolution=`."
        )
    return None


def _prepare(y: Any = None, *, resolution: Any = None, **options: Any) -> covariates.Prepared:
    arguments, coords = covariates.prepare(y, **options)
    if resolution is not None:
        arguments["resolution"] = check_between("resolution", resolution, 0)
    elif isinstance(arguments.get("y"), np.ndarray):
        step = rounding_step(covariates.uncensored(arguments["y"], arguments))
        arguments |= {"resolution": step} if step else {}
    return arguments, coords


def _observe(
    family: Any, unknowns: tuple[Any, Any, Any], y: Any, resolution: Any, censoring: dict[str, Any]
) -> None:
    """Observe exact values, or else the intervals that round to them."""
    loc, scale, shape = unknowns
    if y is None or resolution is None:
        observe("y", loc + scale * numpyro.sample("u", family(0.0, 1.0, shape)), obs=y, **censoring)
        return
    left, right = (
        jnp.broadcast_to(False if censoring.get(name) is None else censoring[name], y.shape)
        for name in covariates.CENSORING[:2]
    )
    half = jnp.where((left != 0) | (right != 0), 0.0, resolution / 2)
    law = dist.IntervalCensoredDistribution(family(loc, scale, shape), left, right)
    numpyro.sample("y", law, obs=jnp.stack([y - half, y + half], axis=-1))


def _is_full_rank(X: Any) -> bool:
    return X is None or len(null_space(X)[0]) == X.shape[1]


class _Extremes(covariates.CovariateModel):
    """`unknowns(X, y)` declares the law's parameters, so that its support holds `y` if given.

    Below a shape of -1 the likelihood is infinite where the support ends at a data value, although
    its mass is finite. Exact data are therefore sampled with that end as a constraint, which
    stretches the spike into a tail. The fiducial is the same.
    """

    def __init__(self, name: str, family: Any, unknowns: Any, threshold: Any = None) -> None:
        def model(
            y: Any = None, *, X: Any = None, size: Any = None, resolution: Any = None, **flags: Any
        ) -> None:
            parameters = unknowns(X, None)
            with covariates.rows(y, X, size):
                _observe(family, parameters, y, resolution, flags)

        def statistics(observed: Any, X: Any = None, **_: Any) -> Any:
            return dict(observed) if _is_full_rank(X) else None

        def constrained(y: Any, X: Any = None, **_: Any) -> None:
            parameters = unknowns(X, y)
            with covariates.rows(y, X, None):
                _observe(family, parameters, None, None, {})

        self.threshold, model.__name__ = threshold, name
        super().__init__(model, prepare=_prepare, reduced=(statistics, constrained))

    def _structure(self, call: Call) -> Structure:
        if not _is_full_rank(call.kwargs.get("X")):
            return super()._structure(call)
        return unprobed("generalized", "chain", *bind(self.fn, call.args, call.kwargs))

    def density_model(self, *args: Any, **kwargs: Any) -> Any:
        """The fiducial density as a NumPyro model."""
        return FiducialModel(self.fn, prepare=self.prepare).density_model(*args, **kwargs)

    def _declare(self, y: Any = None, X: Any = None, **options: Any) -> Declared:
        ready.check_size("y", y, 1)
        if self.threshold is not None:
            covariates.check_above(y, self.threshold, "Pass only the values above the threshold.")
        covariates.spare_values(y, X, options, others=2 if self.threshold is None else 1)
        return Declared()


@ready.constructor
def gev() -> ready.ReadyModel:
    """The generalised extreme value law, for block maxima.

    The data are `y`, with `observe`'s censoring arguments. The variables are `loc`, `scale` and
    `shape`, which is positive for a heavy tail. With covariates `X=`, the location is
    ``X @ beta``, no intercept is added, and `beta` takes the place of `loc`.

    Data with ties are read as rounding intervals, since a tied extreme would make the fiducial
    improper. Their width is `resolution=`, by default the largest step on which the data lie.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> model = nf.models.gev()
    >>> idata = model.sample(0, y=[4.03, 3.83, 3.65, 3.88, 4.01, 4.08, 4.18, 3.80, 4.36, 3.96])
    >>> idata = model.derive(idata, level_20=nf.quantile(1 - 1 / 20))
    """

    def unknowns(X: Any, y: Any) -> tuple[Any, Any, Any]:
        loc = numpyro.param("loc", 0.0) if X is None else covariates.predictor(X)
        shape = numpyro.param("shape", 0.0)
        least = 0.0 if y is None else jnp.maximum(shape * (loc - y), 0.0).max()
        return loc, numpyro.param("scale", 1.0, constraint=constraints.greater_than(least)), shape

    return _Extremes("gev", GEV, unknowns)


@ready.constructor
def gpd(threshold: float) -> ready.ReadyModel:
    """The generalised Pareto law, for values above `threshold`.

    The data are `y`, those values themselves, with `observe`'s censoring arguments and with
    `resolution=` as for `gev`. The variables are `scale` and `shape`, which is positive for a
    heavy tail. With covariates `X=`, the log of the scale is ``X @ beta``, no intercept is added,
    and `beta` takes the place of `scale`.

    Quantiles and exceedance probabilities are those of a value known to exceed the threshold.
    """
    threshold = check_between("threshold", threshold)

    def unknowns(X: Any, y: Any) -> tuple[Any, Any, Any]:
        scale = ready.positive("scale") if X is None else jnp.exp(covariates.predictor(X))
        limit = constraints.real
        if y is not None:
            limit = constraints.greater_than(-(scale / (y - threshold)).min())
        return threshold, scale, numpyro.param("shape", 0.0, constraint=limit)

    return _Extremes("gpd", GeneralizedPareto, unknowns, threshold)
