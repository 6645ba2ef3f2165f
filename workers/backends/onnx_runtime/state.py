"""Has the engine write a session's state straight to its places, which needs the shapes first.

A model file seldom says how its cache grows, so that is predicted from the steps before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add, sub
from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.backends.base import Places


class _Seen(NamedTuple):
    """What one step did."""

    sizes: list[int]
    """The dimensions of the inputs that are not state."""
    growth: dict[int, tuple[int, ...]]
    """By how much each output that is state exceeded its input, on each axis."""


class Forecast:
    """Expects the state to grow as it did in both of the last two steps.

    It expects nothing if another input has changed on an axis on which those steps agreed, as when
    a new prompt follows single tokens.
    """

    def __init__(self) -> None:
        self._earlier = self._later = _Seen([], {})

    def targets(self, inputs: Sequence[Array], places: Places) -> dict[int, Array]:
        """Return an array in its place for each output whose shape is expected, if that fits."""
        (before, growth), (last, latest) = self._earlier, self._later
        sizes = zip(before, last, _other_sizes(inputs, places), strict=False)
        if growth != latest or any(a == b != now for a, b, now in sizes):
            return {}
        targets = {}
        for out in growth.keys() & places.keys():
            state, place = inputs[places[out][0]], places[out][1]
            shape = tuple(map(add, state.shape, growth[out]))
            if min(shape, default=1) > 0 and math.prod(shape) * state.itemsize <= len(place):
                targets[out] = np.ndarray(shape, state.dtype, place)
        return targets

    def note(self, inputs: Sequence[Array], places: Places, outputs: Sequence[Array]) -> None:
        growth = {
            out: tuple(map(sub, outputs[out].shape, inputs[index].shape))
            for out, (index, _) in places.items()
            if outputs[out].ndim == inputs[index].ndim
        }
        self._earlier, self._later = self._later, _Seen(_other_sizes(inputs, places), growth)


def _other_sizes(inputs: Sequence[Array], places: Places) -> list[int]:
    state = {index for index, _ in places.values()}
    return [size for index, x in enumerate(inputs) if index not in state for size in x.shape]
