"""What the ready models share: their base class, and the reading of their arguments."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import check_count
from numpyro_fiducial.model import FiducialModel

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model", bound="ReadyModel")

# E|X|^k is finite for k strictly between these, for each family as the ready models use it.
_MOMENTS: dict[str, Callable[[Law], tuple[float, float]]] = {
    "normal": lambda law: (-1, np.inf),
    "t": lambda law: (-1, law.shape[0]),
    "generalized_gamma": lambda law: (-np.inf, 2 * law.shape[0]),
    "inverse_gamma": lambda law: (-np.inf, law.shape[0]),
    "f": lambda law: (
        (-law.shape[0] / 2, law.shape[1] / 2) if law.map == "identity" else (-1, np.inf)
    ),
    "behrens_fisher": lambda law: (-1, min(law.shape[2:])),
    "correlation": lambda law: (-1, np.inf),
    "basu": lambda law: (-1, np.inf),
    "truncated_pareto": lambda law: (-np.inf, np.inf),
}


class ReadyModel(FiducialModel):
    """A model whose closed forms are verified by the tests, and so not at each call."""

    _trusted = True
    _recipe: Callable[[], "ReadyModel"]

    def __reduce__(self) -> tuple[Any, ...]:
        # Its functions are closures, so it is pickled as the call that made it.
        return self._recipe, (), {"dims": self.dims, "coords": self.coords}


def constructor(function: Callable[Arguments, Model]) -> Callable[Arguments, Model]:
    """Mark the public function that makes a ready model."""

    @functools.wraps(function)
    def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        model = function(*args, **kwargs)
        model._recipe = functools.partial(build, *args, **kwargs)
        return model

    return build


def declare(
    kind: Any, laws: Mapping[str, Any], guarantees: Mapping[str, str] | None = None
) -> Declared:
    """Declare each variable's `Law`, or list of them, as exact unless `guarantees` differs.

    None in a list stands for an element with no law, and leaves the verdicts to the engine.
    """
    verdicts, saved, moments = {}, {}, {}
    for name, given in laws.items():
        flat, shape = np.ravel(given), np.asarray(given).shape
        saved[name] = np.reshape([law.to_json() if law else "" for law in flat], shape)
        ends = [_MOMENTS[law.family](law) if law else (np.nan, np.nan) for law in flat]
        moments[name] = np.reshape(ends, (*shape, 2)).astype(float)
        if all(flat):
            verdicts[name] = "exact"
    verdicts |= guarantees or {}
    return Declared(kind=kind, guarantees=verdicts, laws=saved, moments=moments)


def kind_of(num_rows: int, num_unknowns: int) -> Any:
    """The kind of a model with a maximal invariant."""
    return "simple" if num_rows == num_unknowns else "conditional"


def scale_law(norm: Any, df: Any) -> Law:
    """The law of a normal scale, given the norm of residuals with `df` degrees of freedom."""
    return Law("generalized_gamma", (df / 2, -2), scale=norm / np.sqrt(2))


def positive(name: str) -> Any:
    """Declare a positive unknown."""
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def correlation_unknown() -> Any:
    """Declare the unknown `rho`."""
    return numpyro.param("rho", 0.0, constraint=constraints.interval(-1.0, 1.0))


def complement(rho: Any) -> Any:
    """The square root of 1 - rho², without cancellation near 1."""
    return ((1 - rho) * (1 + rho)) ** 0.5


@contextlib.contextmanager
def rows(data: Mapping[str, Any], size: Any = None, plate: str = "point") -> Iterator[None]:
    """A plate over the values in `data`, or over `size` of them when there are no data."""
    shapes = {name: jnp.shape(value) for name, value in data.items() if value is not None}
    if size is not None:
        shapes["size"] = (check_count("size", size),)
    if not shapes:
        raise FiducialError(f"Pass the data as {_listed(data)}, or `size=` to simulate or predict.")
    shape, *others = set(shapes.values())
    if others or len(shape) > 1:
        raise FiducialError(
            f"{_listed(shapes)} must describe one vector of observations, but the shapes are "
            f"{shapes}. Pass flat arrays of equal length."
        )
    with numpyro.plate(plate, *shape) if shape else contextlib.nullcontext():
        yield


def _listed(names: Any) -> str:
    return " and ".join(f"`{name}`" for name in names)


def is_censored(arguments: Mapping[str, Any]) -> bool:
    """Whether any observation is only a bound."""
    flags = arguments.get("left_censored"), arguments.get("right_censored")
    return any(flag is not None and np.any(flag) for flag in flags)


def noise_law(noise: Any) -> dist.Distribution:
    """The law of one scalar noise value; None stands for the standard normal."""
    if noise is None:
        return dist.Normal(0.0, 1.0)
    if not isinstance(noise, dist.Distribution) or noise.shape() or noise.is_discrete:
        raise FiducialError(
            "`noise` must be one continuous, scalar NumPyro distribution, such as "
            f"`dist.StudentT(4)`; got {noise!r:.80}."
        )
    return noise


def norm(values: Any) -> Any:
    """The Euclidean norm, whatever the units: squares neither overflow nor vanish."""
    largest = abs(values).max()
    unit = largest + (largest == 0)
    return unit * (abs(values / unit) ** 2).sum() ** 0.5


def centred(values: Any) -> tuple[Any, Any]:
    """The mean, and the deviations from it, which are exactly zero for constant data."""
    shifted = values - values[0]
    return values[0] + shifted.mean(), shifted - shifted.mean()


def check_size(name: str, values: Any, least: int) -> None:
    """Refuse data that are missing or too few."""
    if values is None or np.size(values) < least:
        count = 0 if values is None else np.size(values)
        raise FiducialError(
            f"There are too few observations: `{name}` has {count}, and this model needs at "
            f"least {least}. Pass more."
        )
    if np.ndim(values) > 1:
        raise FiducialError(f"`{name}` has shape {np.shape(values)}. Pass one vector of values.")
    if np.iscomplexobj(values):
        raise FiducialError(f"`{name}` is complex. Pass real values, or use `models.linear`.")


def check_points(x: Any, y: Any, least: int) -> None:
    """Refuse coordinates that do not make enough points in the plane."""
    check_size("x", x, least)
    check_size("y", y, least)
    if np.shape(x) != np.shape(y):
        raise FiducialError(
            f"`x` has shape {np.shape(x)} and `y` has shape {np.shape(y)}. Pass flat arrays of "
            "equal length."
        )
