"""Noise from scrambled Sobol' points, which settles a limit with fewer solutions.

It comes in independent blocks, whose spread gives the Monte Carlo error.
"""

import functools
from typing import Any

import jax
import numpy as np
from scipy import special

from numpyro_fiducial.distributions.tails import from_logit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.batching import in_pieces

# In more dimensions the points are hardly more even than random ones.
MAX_DIMENSIONS = 8
BITS = 52
PIECE = 4096


def applies(equation: Equation, data: Data) -> bool:
    """Whether the noise is a few values, each of a law with a quantile function."""
    if equation.num_noise > MAX_DIMENSIONS:
        return False
    try:
        _from_logits(equation, data, np.zeros((PIECE, equation.num_noise)))
    except FiducialError:
        return False
    return True


def draw_pivots(equation: Equation, data: Data, key: Any, count: int, length: int) -> Values:
    """`count` draws of the pivots, in blocks whose `length` is a power of two."""
    from scipy.stats import qmc

    generator = np.random.default_rng(key)
    # Shuffling leaves a block fair when it is thinned or cut.
    blocks = [
        generator.permutation(
            qmc.Sobol(equation.num_noise, bits=BITS, rng=generator).random(length)
        )
        for _ in range(-(-count // length))
    ]
    logits = special.logit(np.concatenate(blocks)[:count] + 0.5 ** (BITS + 1))
    return in_pieces(functools.partial(_from_logits, equation, data), PIECE, logits)


@kernel
def _from_logits(equation: Equation, data: Data, logits: Any) -> Values:
    def one(flat: Any) -> Values:
        parts = equation.unflatten_noise(flat).items()
        return {name: from_logit(equation.pivot_law(data, name), w) for name, w in parts}

    return jax.vmap(one)(logits)
