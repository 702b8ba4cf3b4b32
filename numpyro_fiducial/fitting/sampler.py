"""`FiducialModel.sampler`: a fit as one pure function."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.inputs import as_key, clean
from numpyro_fiducial.numerics.arrays import is_traced


class Info(NamedTuple):
    """How a compiled sampler fared. Unless `ok`, `status` gives the cause and draws are NaN."""

    ok: Any
    status: Any
    unsolved_share: Any


@dataclass(frozen=True, eq=False)
class Sampler:
    """A pure function `(key, observed) -> (draws, info)`; see `FiducialModel.sampler`."""

    problem: Problem = field(repr=False)
    num_samples: int

    def __call__(self, key: Any, observed: Mapping[str, Any]) -> tuple[dict[str, Any], Info]:
        if not isinstance(observed, Mapping):
            raise FiducialError(
                f"`observed` must be a dict with keys among {self.problem.equation.site_names}."
            )
        traced = is_traced(key, dict(observed))
        if traced and not jax.enable_x64.value:
            raise FiducialError(
                "The sampler is being traced in float32, which has already rounded its inputs. "
                "Call `jax.jit` or `jax.vmap` of it inside `with jax.enable_x64(True):`."
            )
        values = {name: clean(name, value, finite=False) for name, value in observed.items()}
        with jax.enable_x64(True):
            if not isinstance(key, jax.core.Tracer):
                key = as_key(key)
            elif jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
                key = jax.random.key_data(key)
            outcome = self._compiled(key, values)
        return outcome if traced else jax.tree.map(np.asarray, outcome)

    @functools.cached_property
    def _compiled(self) -> Any:
        # Inside `jit` every step is staged, so the draws do not depend on what was concrete.
        # Fits loop for different lengths, and batched LAPACK can hang (see `equation.linalg`).
        return jax.jit(sequential_vmap(self._traced))

    def _traced(self, key: Any, observed: dict[str, Any]) -> tuple[dict[str, Any], Info]:
        done = self.problem.draw(key, 1, self.num_samples, observed)
        finite = jnp.asarray([jnp.isfinite(value).all() for value in observed.values()]).all()
        status = jnp.where(finite, done.status, int(Status.NO_FIT))
        ok = status == Status.OK
        draws = {name: jnp.where(ok, value, jnp.nan) for name, value in done.variables.items()}
        return draws, Info(ok, status, jnp.asarray(done.draws.unsolved_share, float))
