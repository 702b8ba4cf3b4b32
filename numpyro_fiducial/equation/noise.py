"""Draw the pivots: with NumPy on the host, which needs no compiling, or with JAX in a trace."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fiducial.distributions.host import HostSampler, host_sampler
from numpyro_fiducial.distributions.standard import is_standard_normal
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import LOGISTIC, Data, Equation, Values
from numpyro_fiducial.equation.graph import output_indices, put_together
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import is_traced

CHUNK_VALUES = 2**16


def draw_pivots(
    equation: Equation, data: Data, key: Any, count: int, names: Sequence[str] | None = None
) -> Values:
    """`count` independent draws of the pivots, from raw key data. Traceable."""
    names = equation.program.names("law") if names is None else names
    traced = is_traced(key, data.leaves)
    pivots = {}
    for name in names:
        index = equation.program.names("law").index(name)
        draw = None if traced else host_sampler(host_law(equation, data, name))
        if draw is None:
            pivots[name] = _draw(equation, data, key, name=name, count=count)
        else:
            seed = [*np.asarray(key).tolist(), index]
            pivots[name] = _draw_on_host(draw, seed, count, equation.shape(name))
    return pivots


def _draw_on_host(
    draw: HostSampler, seed: list[int], count: int, shape: tuple[int, ...]
) -> np.ndarray:
    """Long runs come in chunks with streams of their own, which threads fill side by side."""
    values, length = np.empty((count, *shape)), -(-CHUNK_VALUES // max(1, math.prod(shape)))

    def fill(number: int) -> None:
        chunk = values[number * length : (number + 1) * length]
        chunk[...] = draw(np.random.default_rng([*seed, number]), chunk.shape)

    if count <= length:
        fill(0)
    else:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill, range(-(-count // length))))
    return values


def host_law(equation: Equation, data: Data, name: str) -> Any:
    """A pivot's law, with NumPy parameters."""
    if name in equation.shaped_noise:
        return LOGISTIC
    template = equation.program.parts["law"][name]
    indices = output_indices(template)
    values = jax.device_get(_law_parameters(equation, data.leaves, name=name)) if indices else []
    return put_together(template, dict(zip(indices, values, strict=True)).__getitem__)


@kernel
def _law_parameters(equation: Equation, leaves: Any, *, name: str) -> list[Any]:
    program = equation.program
    return program.graph.evaluate(program.atoms("law", name), program.environment(leaves, {}))


@kernel
def _draw(equation: Equation, data: Data, key: Any, *, name: str, count: int) -> Any:
    law, shape = equation.pivot_law(data, name), equation.shape(name)
    key = jax.random.fold_in(
        jax.random.wrap_key_data(key), equation.program.names("law").index(name)
    )
    batch_shape = shape[: len(shape) - law.event_dim]
    if batch_shape != law.batch_shape:
        law = law.expand(batch_shape)
    try:
        # One draw at a time, as a user's own law may ignore `sample_shape`.
        values = jax.vmap(law.sample)(jax.random.split(key, count))
    except NotImplementedError:
        raise FiducialError(
            f"Noise site {name!r} cannot be sampled. Noise needs a proper law; declare an "
            "unknown with `numpyro.param`."
        ) from None
    return values if name in equation.shaped_noise else jnp.asarray(values, equation.dtype(name))


def has_standard_normal_noise(equation: Equation, data: Data, names: Sequence[str]) -> bool:
    """Whether each of these noise sites has the standard normal law."""
    return all(is_standard_normal(host_law(equation, data, name)) for name in names)
