"""A fiducial from distribution functions alone (equation 16; Bartlett, sections 2 and 4)."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, constraints

from numpyro_fiducial.distributions.tails import from_logit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.dataset import bind
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.models import ready
from numpyro_fiducial.primitives import observe

PROBES = 4096
# Beyond this logit a user's CDF is mostly rounding, and holds too little mass to matter.
RESOLVED = 16.0


class _Statistic(Distribution):
    """The law of a statistic whose CDF is `function(value, **arguments)`."""

    pytree_data_fields = ("arguments",)
    pytree_aux_fields = ("function", "_support")

    def __init__(
        self, function: Callable[..., Any], arguments: dict[str, Any], support: Any
    ) -> None:
        self.function, self.arguments, self._support = function, arguments, support
        super().__init__(validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def cdf(self, value: Any) -> Any:
        return self.function(value, **self.arguments)

    def log_prob(self, value: Any) -> Any:
        value = jnp.asarray(value, float)
        return jnp.log(jax.jvp(self.cdf, (value,), (jnp.ones_like(value),))[1])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return from_logit(self, jax.random.logistic(key, sample_shape))


def _noise_name(statistic: str) -> str:
    return f"{statistic}_noise"


@kernel
def _pivots(equation: Equation, data: Data, points: Any) -> tuple[Any, Any, Any]:
    """At each point z: the logits of the CDFs, their Jacobian determinant, and their densities."""

    def logits(z: Any, y: Any) -> Any:
        noise = {_noise_name(name): value for name, value in equation.unflatten(y).items()}
        pivots = equation.pivots_from_noise(data, equation.unknowns(data, z), noise)
        return jnp.stack([pivots[_noise_name(name)] for name in equation.site_names])

    def probe(z: Any) -> tuple[Any, Any, Any]:
        by_unknowns, by_statistics = jax.jacfwd(logits, (0, 1))(z, data.y)
        return logits(z, data.y), jnp.linalg.det(by_unknowns), jnp.diag(by_statistics)

    return jax.vmap(probe)(points)


class _FromCdf(ready.ReadyModel):
    def _declare(self, *args: Any, **kwargs: Any) -> Declared:
        equation, data, centre = bind(self.fn, args, kwargs)
        names = f"{equation.site_names}", f"{equation.unknown_names}"
        if equation.num_rows != equation.num_unknowns:
            raise FiducialError(
                f"The statistics {names[0]} hold {equation.num_rows} values for the "
                f"{equation.num_unknowns} unknowns {names[1]}. Give one CDF of one scalar "
                "statistic for each unknown."
            )
        generator, signs = np.random.default_rng(0), set()
        # Look at every scale around the guess, then around ever better fits, and around zero.
        for step in range(5):
            steps = generator.normal(size=(PROBES, len(centre)))
            points = (step < 4) * centre + steps * 10 ** generator.uniform(-6, 9, steps.shape)
            logits, slopes, densities = jax.device_get(_pivots(equation, data, points))
            distance = np.nan_to_num(np.abs(logits).max(1), nan=np.inf)
            resolved = distance < RESOLVED
            if (densities[resolved] < 0).any():
                raise FiducialError(
                    f"A function given for {names[0]} decreases in its statistic, so it is no CDF. "
                    "Give P(T <= t), not its complement."
                )
            signs |= set(np.sign(slopes[resolved & (np.abs(slopes) > 0)]))
            centre = points[distance.argmin()] if np.isfinite(distance.min()) else centre
        if len(signs) > 1:
            raise FiducialError(
                f"At these data the CDFs of {names[0]} are not monotone in {names[1]}: the map "
                "between them is not one-to-one, so no fiducial is defined. Constrain the unknowns "
                "to a range where it is, or choose other statistics."
            )
        return Declared()


@ready.constructor
def from_cdf(
    *cdfs: Callable[..., Any], params: Mapping[str, Any], supports: Mapping[str, Any] | None = None
) -> ready.ReadyModel:
    """The fiducial of as many unknowns as statistics, from the statistics' CDFs.

    With one statistic this is Fisher's ``1 - F(t | theta)``, an exact confidence distribution.
    With several it is Segal's construction, in which each CDF is conditional on the statistics
    before it. The order then matters, and a marginal need not be exact. A fit is refused where
    the CDFs are found not to be monotone in the unknowns.

    Parameters
    ----------
    *cdfs
        Differentiable JAX functions. The first parameter of each names its statistic. The others
        name unknowns, earlier statistics, or constants that are passed along with the data.
    params
        For each unknown, a first guess or ``(guess, constraint)``.
    supports
        The constraint of each statistic that does not range over the whole real line.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> from jax.scipy.special import gammainc
    >>> from numpyro.distributions.constraints import positive
    >>> model = nf.models.from_cdf(
    ...     lambda total, n, theta: gammainc(n, total / theta),
    ...     params={"theta": (1.0, positive)},
    ...     supports={"total": positive},
    ... )
    >>> nf.interval(model.sample(0, total=30.0, n=10), "theta").guarantee
    'exact'
    """
    supports = dict(supports or {})
    signatures = [inspect.signature(cdf).parameters for cdf in cdfs]
    statistics = [next(iter(signature)) for signature in signatures]
    constants = {
        name: parameter.default
        for signature in signatures
        for name, parameter in signature.items()
        if name not in (*statistics, *params)
    }
    _check_names(signatures, statistics, params, supports)
    keyword, either = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name, either, default=None) for name in statistics]
        + [inspect.Parameter(name, keyword, default=value) for name, value in constants.items()]
    )

    def segal(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = dict(bound.arguments)
        for name, spec in params.items():
            guess, constraint = spec if isinstance(spec, tuple) else (spec, constraints.real)
            values[name] = numpyro.param(name, guess, constraint=constraint)
        for cdf, (name, *others) in zip(cdfs, signatures, strict=True):
            given = {other: values[other] for other in others}
            law = _Statistic(cdf, given, supports.get(name, constraints.real))
            values[name] = observe(name, numpyro.sample(_noise_name(name), law), obs=values[name])

    segal.__signature__ = signature  # type: ignore[attr-defined]
    return _FromCdf(segal)


def _check_names(signatures: list[Any], statistics: list[str], params: Any, supports: Any) -> None:
    if not statistics or len({*statistics, *params}) < len(statistics) + len(params):
        raise FiducialError(
            "The first parameter of each CDF must name a statistic of its own, and not an "
            f"unknown; got the statistics {statistics} and the unknowns {list(params)}."
        )
    if strays := supports.keys() - set(statistics):
        raise FiducialError(f"`supports` names {sorted(strays)}; the statistics are {statistics}.")
    for position, signature in enumerate(signatures):
        if later := signature.keys() & set(statistics[position + 1 :]):
            raise FiducialError(
                f"The CDF of `{statistics[position]}` depends on {sorted(later)}, which come after "
                "it. Each may be conditional only on earlier statistics: reorder them."
            )
