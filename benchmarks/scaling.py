"""How time and memory grow with the data and the draws."""

import re
from pathlib import Path

import numpy as np

import numpyro_fiducial as nf
from benchmarks.harness import data_set, equation, in_new_process, timed


def fit(rows, columns, draws):
    model, (X, y) = nf.FiducialModel(equation), data_set(0, rows, columns)
    model.sample(0, X, y, num_samples=8)
    seconds, result = timed(model.sample, 1, X, y, num_samples=draws // 4)
    beta = result["posterior"]["beta"].values
    assert (abs(beta.mean((0, 1)) - np.linspace(1, 2, columns)) < 5 * beta.std((0, 1))).all()
    # `getrusage` would report the peak of the parent process, if that is higher.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return seconds, int(peak) / 1024


def growth():
    """seconds for a repeat fit, and the peak memory of its process in MB (as Linux reports it)"""
    yield "n", "coefficients", "draws", "seconds", "MB"
    for job in [
        (10_000, 19, 4000),
        (100_000, 19, 4000),
        (1_000_000, 2, 4000),
        (50, 4, 40_000),
        (50, 4, 400_000),
    ]:
        seconds, memory = in_new_process("scaling", f"fit{job}")
        yield *job, seconds, round(memory)
