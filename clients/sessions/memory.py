"""A session's state in shared memory, where each tensor has two places that swap."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from trilane.clients.memory.segments import Segment
from trilane.clients.memory.spill import read_spill
from trilane.clients.sessions.tensors import StateTensor
from trilane.clients.transport.connection import Connection
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.protocol.records import UNCHANGED, Input, Output, OutputSlot
from trilane.runtime.strings import WIRE_NAMES
from trilane.runtime.system.shm import ALIGNMENT, Fd, aligned
from trilane.runtime.tensors import Array

_SMALL_BYTES = 2**20
"""State of up to this size has both its copies in one segment."""
_SMALL_GROWTH_BYTES = 2**16
"""A tensor that grew by more than this, and by over a quarter, is not expected to do so again."""


class _Place(Struct, gc=False):
    """Bytes in a segment, which lives as long as any place in it."""

    segment: Segment
    slot: OutputSlot

    def emptied(self) -> _Place:
        return _Place(self.segment, replace(self.slot, size=0))


class _Tensor(Struct, gc=False):
    """Where a tensor is, and where its next value goes. ``ahead`` is its expected growth."""

    dtype: np.dtype[Any]
    input: Input
    nbytes: int
    ahead: int
    present: _Place
    spare: _Place

    def view(self) -> Array:
        mapping = self.present.segment.mapping
        return np.ndarray(self.input.shape, self.dtype, mapping, self.input.offset)

    def moved(self, place: _Place) -> _Tensor:
        """Return it with another present place."""
        moved = replace(self.input, segment=place.slot.segment, offset=place.slot.offset)
        return replace(self, input=moved, present=place)

    def stepped(self, output: Output) -> _Tensor:
        """Return it with its places swapped, unless its output is unchanged."""
        if output.spill_offset == UNCHANGED:
            return replace(self, ahead=0)
        dtype, shape, slot = self.dtype, output.shape, self.spare.slot
        nbytes = math.prod(shape) * dtype.itemsize
        if not 0 <= (ahead := nbytes - self.nbytes) <= _SMALL_GROWTH_BYTES:
            ahead = min(max(ahead, 0), max(nbytes // 4, _SMALL_GROWTH_BYTES))
        stepped = Input(slot.segment, slot.offset, output.dtype, shape)
        return _Tensor(dtype, stepped, nbytes, ahead, self.spare, self.present)


class Arrangement:
    """Where all of the state lies for one step, as its message says it. It never changes."""

    def __init__(self, tensors: Sequence[_Tensor]) -> None:
        self.tensors = tensors
        self.inputs = tuple([tensor.input for tensor in tensors])
        self.slots = tuple([tensor.spare.slot for tensor in tensors])
        self.cramped = [i for i, x in enumerate(tensors) if x.spare.slot.size < x.nbytes + x.ahead]
        """The tensors whose next values may not fit their spares."""


_NOWHERE = Arrangement(())


class StateMemory:
    """Keeps the state, and works out where it will be after a step. Its owner does the locking.

    Assigning to ``now`` is all that a step's success takes. At first, and whenever the state has to
    move to fresh memory, it waits in private arrays until ``arrange`` is called.
    """

    now: Arrangement
    _private: Sequence[Array | None] | None
    _connection: Connection | None
    """The one whose workers alone may write to the spares."""
    _swing: tuple[tuple[Output, ...], Arrangement, Arrangement] | None
    """The last step's outputs, if they only swapped places, and the arrangements around it."""

    def __init__(self, endpoint: Endpoint, tensors: Sequence[StateTensor]) -> None:
        self._endpoint, self._tensors = endpoint, tensors
        self.reset()

    def reset(self) -> None:
        """Go back to the initial values, and give up the shared memory."""
        self._leave([tensor.initial for tensor in self._tensors])

    def distrust(self) -> None:
        """Step into fresh memory from now on, since a worker may still write to the spares."""
        self._connection = None

    def copier(self) -> Callable[[], dict[str, Array]]:
        """Return a function that copies the state. It is right until the next step succeeds."""
        return partial(_copies, self._tensors, self._private, self.now)

    def arrange(self, connection: Connection) -> Arrangement:
        """Make the state ready for a step on this connection. An error leaves its values alone."""
        if connection is not self._connection:
            if self._private is None:
                try:
                    self._leave([tensor.view().copy() for tensor in self.now.tensors])
                except MemoryError:
                    raise ResourceExhaustedError("there is no memory to move the state.") from None
            self.now = self._enter(self._private or ())
            self._private, self._connection = None, connection
        if self.now.cramped:
            with contextlib.suppress(ResourceExhaustedError):  # The step may shrink the state.
                self._widen_spares()
        return self.now

    def after(self, outputs: tuple[Output, ...], spill: Fd | None) -> Arrangement:
        """Return what ``now`` becomes by the step that gave these outputs for the state.

        Outputs of the present shapes swap some tensors, and so the same again swap them back.
        """
        if (swing := self._swing) and outputs == swing[0]:
            return swing[2] if self.now is swing[1] else swing[1]
        self._swing = None
        spilled = [i for i, x in enumerate(outputs) if x.spill_offset not in (None, UNCHANGED)]
        if spilled:
            self._drop_spares(spilled)
        now = self.now
        tensors = list(map(_Tensor.stepped, now.tensors, outputs))
        if spilled:
            places = self._allocate([tensors[index] for index in spilled])
            for index, place in zip(spilled, places, strict=True):
                tensors[index] = tensors[index].moved(place)
                read_spill(spill, outputs[index], tensors[index].view())
        after = Arrangement(tensors)
        pairs = zip(now.tensors, outputs, strict=True)
        if not spilled and all(x.input.shape == y.shape and not x.ahead for x, y in pairs):
            self._swing = outputs, now, after
        return after

    def _leave(self, values: Sequence[Array | None]) -> None:
        """Give up the shared memory for these values, of which ``None`` is zeros."""
        self._private, self.now, self._connection, self._swing = values, _NOWHERE, None, None

    def _enter(self, values: Sequence[Array | None]) -> Arrangement:
        """Put values in new segments. Large spares get their own, to be freed when outgrown."""
        shapes = list(map(_shape_of, self._tensors, values))
        dtypes = [tensor.spec.dtype for tensor in self._tensors]
        sizes = [math.prod(x) * dtype.itemsize for x, dtype in zip(shapes, dtypes, strict=True)]
        if sum(sizes) <= _SMALL_BYTES:
            places = self._cut(sizes * 2)
        else:
            places = self._cut(sizes) + self._cut(sizes)
        tensors = []
        for i, value in enumerate(values):
            present, spare = places[i], places[len(sizes) + i]
            first = Input(
                present.slot.segment, present.slot.offset, WIRE_NAMES[dtypes[i]], shapes[i]
            )
            tensors.append(_Tensor(dtypes[i], first, sizes[i], 0, present, spare))
            if value is not None:
                tensors[i].view()[...] = value
        return Arrangement(tensors)

    def _widen_spares(self) -> None:
        cramped = self.now.cramped
        self._drop_spares(cramped)
        tensors = list(self.now.tensors)
        places = self._allocate([tensors[index] for index in cramped])
        for index, place in zip(cramped, places, strict=True):
            tensors[index] = replace(tensors[index], spare=place)
        self.now = Arrangement(tensors)

    def _drop_spares(self, indices: Sequence[int]) -> None:
        """Free spares that are too small, so that their memory can go to their successors."""
        tensors = list(self.now.tensors)
        for index in indices:
            tensors[index] = replace(tensors[index], spare=tensors[index].present.emptied())
        self.now, self._swing = Arrangement(tensors), None

    def _allocate(self, tensors: Sequence[_Tensor]) -> list[_Place]:
        """Make places with room for half as much again, or for less as the limit comes near."""
        least = [aligned(x.nbytes) for x in tensors]
        more = [x.ahead + (x.nbytes + x.ahead) // 2 for x in tensors]
        left = max(self._endpoint.free_bytes - sum(least) - ALIGNMENT * len(least), 0)
        share = min(left / (4 * sum(more) or 1), 1)
        return self._cut([size + int(x * share) for size, x in zip(least, more, strict=True)])

    def _cut(self, sizes: Sequence[int]) -> list[_Place]:
        """Make one segment, with a place of at least each size."""
        segment = self._endpoint.allocate(sum(map(aligned, sizes)) or 1, "state")
        places, offset = [], 0
        for size in map(aligned, sizes):
            places.append(_Place(segment, OutputSlot(segment.id, offset, size, strict=False)))
            offset += size
        return places


def _copies(
    tensors: Sequence[StateTensor], private: Sequence[Array | None] | None, now: Arrangement
) -> dict[str, Array]:
    values = [tensor.view() for tensor in now.tensors] if private is None else private
    return {
        x.spec.name: np.zeros(_shape_of(x, None), x.spec.dtype) if value is None else value.copy()
        for x, value in zip(tensors, values, strict=True)
    }


def _shape_of(tensor: StateTensor, value: Array | None) -> tuple[int, ...]:
    return tuple(size or 0 for size in tensor.spec.shape or ()) if value is None else value.shape
