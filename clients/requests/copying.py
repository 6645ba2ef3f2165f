"""Copying large inputs a piece at a time, so that a timeout or a cancellation is heard at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trilane.clients.memory.placement import PIECE_ELEMENTS
from trilane.clients.requests.values import check_range
from trilane.runtime.tensors import Array, TensorSpec


def copy_input(
    model: str, spec: TensorSpec, source: Array, target: Array, is_over: Callable[[], bool]
) -> bool:
    """Copy and cast an input, and return false if ``is_over`` said to stop before the end.

    It also checks that integers fit the model's type, which for a large array takes too long to
    do beforehand.
    """
    for index in _pieces(source.shape):
        if is_over():
            return False
        check_range(model, spec, source[index])
        target[index] = source[index]
    return True


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Give indices that cover an array, each of which selects at most ``PIECE_ELEMENTS``."""
    if math.prod(shape) <= PIECE_ELEMENTS:
        yield (...,)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= PIECE_ELEMENTS)
    step = PIECE_ELEMENTS // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
