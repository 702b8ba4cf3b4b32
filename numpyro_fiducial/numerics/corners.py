"""The range of a function over the box that a set-valued draw stands for."""

import itertools
from collections.abc import Callable

import numpy as np

from numpyro_fiducial.errors import FiducialError

_MAX_ENUMERATED = 8


def range_over_corners(
    at: Callable[[np.ndarray], np.ndarray], size: int, lead: int, name: str
) -> np.ndarray:
    """The least and greatest value of each draw, on a new last axis.

    `at(corner)` evaluates every draw, with `lead` leading axes, where the flags in `corner` put
    each of the `size` set-valued elements at its high end. NaN at a corner, as from 0 / 0, is
    passed over.
    """
    flips = np.eye(size, dtype=bool)
    bottom, top = at(np.zeros(size, bool)) * 1.0, at(np.ones(size, bool)) * 1.0
    axes = tuple(range(lead))
    rises, falls, matters = [], [], []
    for flip in flips:
        raised, lowered = at(flip), at(~flip)
        rises.append(((raised > bottom) | (lowered < top)).any(axes).ravel())
        falls.append(((raised < bottom) | (lowered > top)).any(axes).ravel())
        matters.append(rises[-1].any() or falls[-1].any())
    if sum(matters) <= _MAX_ENUMERATED:
        choices = [(False, True) if flag else (True,) for flag in matters]
        corners = np.array(list(itertools.product(*choices)))
    elif (np.array(rises) & np.array(falls)).any():
        raise FiducialError(
            f"`{name}` depends on {sum(matters)} set-valued elements and is not monotone in each, "
            f"so its range cannot be found. Use at most {_MAX_ENUMERATED}, or a monotone function."
        )
    else:
        lowest = np.unique(np.transpose(falls), axis=0)
        corners = np.concatenate([lowest, ~lowest])
    low, high = np.fmin(bottom, top), np.fmax(bottom, top)
    for corner in corners:
        value = at(corner)
        low, high = np.fmin(low, value), np.fmax(high, value)
    return np.stack([low, high], axis=-1)
