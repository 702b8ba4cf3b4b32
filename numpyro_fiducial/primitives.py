"""`observe`, the one primitive that a data generating function adds to NumPyro's."""

from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
import numpyro
from jax import Array
from numpyro.distributions import Delta

# True while the library reads a model: later sites must then see G's value, not the data.
generating: ContextVar[bool] = ContextVar("generating", default=False)


class Generated(Delta):
    """The value of a data generating equation, with the censoring of its observations."""

    pytree_data_fields = ("left_censored", "right_censored")
    pytree_aux_fields = ("type_ii",)

    def __init__(self, v: Any, left_censored: Any, right_censored: Any, type_ii: bool) -> None:
        self.left_censored, self.right_censored = left_censored, right_censored
        self.type_ii = type_ii
        super().__init__(v, validate_args=False)


def observe(
    name: str,
    value: Any,
    obs: Any = None,
    *,
    left_censored: Any = None,
    right_censored: Any = None,
    type_ii: bool = False,
) -> Array:
    """State the data generating equation `obs = value`.

    Parameters
    ----------
    name
        The site's name.
    value
        The data as a function of the unknowns (`numpyro.param`) and the noise (`numpyro.sample`).
    obs
        The observed data, of the same shape.
    left_censored, right_censored
        Boolean masks. True means that the true value lies below (left) or above (right) `obs`.
    type_ii
        Declares that the test stopped at a number of failures that was fixed in advance.

    Returns
    -------
    Array
        The site's value, for use in later equations.
    """
    obs, left, right = (
        None if array is None else jnp.asarray(array)
        for array in (obs, left_censored, right_censored)
    )
    value = jnp.asarray(value)
    site = numpyro.sample(name, Generated(value, left, right, type_ii), obs=obs)
    return value if generating.get() else site
