"""Streams of random numbers, from raw key data."""

from typing import Any

import numpy as np

from numpyro_fiducial.numerics.arrays import namespace


def next_key(key: Any, number: Any) -> Any:
    """Raw key data for another stream; number 0 gives the key itself."""
    xp = namespace(key, number)
    return xp.asarray(key) ^ (
        xp.asarray(number, np.uint32) * np.array([0x9E3779B9, 0x85EBCA6B], np.uint32)
    )


def keys_for(key: np.ndarray, *path: int) -> np.ndarray:
    """Raw key data of the stream at `path` below `key`."""
    return np.random.SeedSequence(key.tolist(), spawn_key=path).generate_state(2)


def seed_of(key: np.ndarray) -> int:
    """The int that stands for raw key data, as a result records it."""
    return int(key.astype(">u4").view(">i8")[0])
