"""Binomial and Poisson counts, whose fiducial is set-valued (Bartlett, section 3)."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.models import ready


def _shape(name: str, amount: Any, y: Any) -> tuple[int, ...]:
    """One unknown for each count. A single `amount` serves them all."""
    if y is None:
        return jnp.shape(amount)
    if jnp.shape(amount) not in ((), jnp.shape(y)):
        raise FiducialError(
            f"`{name}` has shape {jnp.shape(amount)} but `y` has shape {jnp.shape(y)}. Give one "
            "number, or one for each count."
        )
    return jnp.shape(y)


def _binomial(trials: Any, y: Any = None) -> None:
    guess = jnp.full(_shape("trials", trials, y), 0.5)
    p = numpyro.param("p", guess, constraint=constraints.unit_interval)
    numpyro.sample("y", dist.Binomial(trials, p), obs=y)


def _poisson(exposure: Any = 1.0, y: Any = None) -> None:
    guess = jnp.ones(_shape("exposure", exposure, y))
    rate = numpyro.param("rate", guess, constraint=constraints.positive)
    numpyro.sample("y", dist.Poisson(rate * exposure), obs=y)


@ready.constructor
def binomial() -> ready.ReadyModel:
    """`y` successes in `trials`, for one count or several independent ones.

    The variable `p` has one element for each count; to pool counts, pass their sums. `interval`
    gives the Clopper-Pearson limits, and `.derive` conservative limits for the difference, ratio
    or odds ratio of two elements.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> idata = nf.models.binomial().sample(0, trials=14, y=0)
    >>> [round(limit, 4) for limit in nf.interval(idata, "p")]
    [0.0, 0.2316]
    """
    return ready.ReadyModel(_binomial)


@ready.constructor
def poisson() -> ready.ReadyModel:
    """`y` events over an `exposure`, for one count or several independent ones.

    The variable `rate` has one element for each count; to pool counts, pass their sums.
    `interval` gives Garwood's limits.
    """
    return ready.ReadyModel(_poisson)
