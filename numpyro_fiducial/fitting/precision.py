"""Draw until the Monte Carlo error of every limit is small enough."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from numpyro_fiducial import results
from numpyro_fiducial.decisions.intervals import interval
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Problem
from numpyro_fiducial.samplers import sobol

FEWEST_DRAWS = 4000
NUM_SOBOL_BLOCKS = 32
# Errors fall as these powers of the number of draws.
RANDOM_RATE, SOBOL_RATE = 0.5, 0.75


def sample_to_precision(
    problem: Problem,
    sample: Callable[[Problem, int], results.InferenceData],
    precision: float,
    num_chains: int,
    num_samples: int,
) -> results.InferenceData:
    """The first `sample(problem, draws per chain)` whose 95% limits are within `precision`."""
    structure = problem.structure
    # Quantile functions cost more than a closed-form solution, and a chain needs random offers.
    even = structure.route == "solve" and problem.solve is None
    even = even and sobol.applies(structure.equation, structure.data)
    blocks = -(-NUM_SOBOL_BLOCKS // num_chains)
    num_samples = max(num_samples, -(-FEWEST_DRAWS // num_chains))
    while True:
        if even:
            length = 2 ** math.ceil(math.log2(num_samples / blocks))
            problem = replace(problem, structure=replace(structure, sobol_length=length))
            num_samples = blocks * length
        idata = sample(problem, num_samples)
        if (excess := _worst_error(idata) / precision) <= 1:
            return idata
        growth = excess ** (1 / SOBOL_RATE) if even else 1.25 * excess ** (1 / RANDOM_RATE)
        num_samples = math.ceil(num_samples * growth)


def _worst_error(idata: results.InferenceData) -> float:
    """The largest error of a 95% limit, as a share of its interval."""
    worst = 0.0
    for name, verdicts in results.read(idata, "guarantees").items():
        if (verdicts == "unidentified").any():
            continue
        limits = interval(idata, name)
        width = np.asarray(limits.high) - np.asarray(limits.low)
        if not np.isfinite(width).all():
            raise FiducialError(f"The 95% interval of {name!r} is infinite. Leave out `precision`.")
        worst = max(worst, float(np.max(limits.mcse / np.where(width > 0, width, np.inf))))
    return worst
