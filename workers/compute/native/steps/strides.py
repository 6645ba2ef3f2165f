"""Arithmetic on the shapes and strides of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from trilane.runtime.system.shm import ALIGNMENT, aligned
from trilane.runtime.tensors import Array


def offset(starts: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(int.__mul__, starts, strides))


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def coalesced(shape: Sequence[int], *strides: Sequence[int]) -> list[list[int]]:
    """Drop the axes of size 1, and merge neighbours that every tensor steps through evenly.

    Each axis that is left is its size, and then each tensor's stride.
    """
    axes: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size != 1 and axes and axes[-1][1:] == [step * size for step in steps]:
            axes[-1] = [axes[-1][0] * size, *steps]
        elif size != 1:
            axes.append([size, *steps])
    return axes


def spread(x: Array, shape: Sequence[int]) -> Array:
    """Broadcast an array to a shape, unless it has that shape already."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def staggered(size: int) -> int:
    """Choose a stride for rows of ``size`` bytes that spreads them over the cache's sets."""
    return aligned(size) + ALIGNMENT * (aligned(size) % 1024 == 0)


@lru_cache(maxsize=256)
def grid_offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """The offset of each point of a grid, in C order."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return offsets.reshape(-1)
