"""Tensors between a client's shared memory and a backend.

The places come from the client unchecked, so nothing here trusts them.
"""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence

import numpy as np

from trilane.runtime import memory
from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError
from trilane.runtime.memory import Fd, format_size
from trilane.runtime.protocol import Input, Output, Room
from trilane.runtime.tensors import DTYPE_NAMES, Array, Signature, TensorSpec, check_shape
from trilane.runtime.worker_protocol import Run


class Segment:
    """A client's shared memory, mapped on first use."""

    def __init__(self, fd: Fd | None) -> None:
        self._fd = fd
        self._mapping: mmap.mmap | None = None

    def view(self, spec: TensorSpec, shape: tuple[int, ...], offset: int) -> Array:
        if self._mapping is None:
            self._mapping, self._fd = self._map(), None
        try:
            return np.ndarray(shape, spec.dtype, self._mapping, offset)
        except (TypeError, ValueError):
            raise InvalidDataError(f"{spec.name!r} lies outside its segment.") from None

    def _map(self) -> mmap.mmap:
        if self._fd is None:
            raise ResourceExhaustedError("the worker is out of file descriptors.")
        try:
            return memory.map_writable(self._fd)
        except (OSError, ValueError) as error:
            raise InvalidDataError(f"a segment cannot be mapped for writing: {error}") from None


class Transfer:
    """The tensors of a run. An app in a loop reuses its places, and so the worker reuses this."""

    def __init__(
        self,
        run: Run,
        model: str,
        signature: Signature,
        segments: Mapping[tuple[int, int], Segment],
    ) -> None:
        self.run, self.model, self.signature, self.segments = run, model, signature, segments
        inputs, outputs = signature
        if len(run.inputs) != len(inputs) or len(run.outputs) != len(outputs):
            raise InvalidDataError(
                f"{model!r} has {len(inputs)} inputs and {len(outputs)} outputs, "
                f"but the request has {len(run.inputs)} and {len(run.outputs)}."
            )
        self.inputs = tuple(map(self._input, inputs, run.inputs))
        self._shapes: list[tuple[int, ...]] | None = None
        self._targets: list[Array] = []
        self._outputs: tuple[Output, ...] = ()

    def suits(self, run: Run) -> bool:
        mine = self.run
        same_tensors = run.inputs == mine.inputs and run.outputs == mine.outputs
        return same_tensors and run.model == mine.model and run.app == mine.app

    def deliver(self, arrays: Sequence[Array]) -> tuple[tuple[Output, ...], Fd | None]:
        """Write each output to its room. Those that do not fit go to one new memfd."""
        shapes = [array.shape for array in arrays]
        outputs, targets, spill = self._outputs, self._targets, None
        if shapes != self._shapes:
            outputs, targets, spill = self._place_all(arrays)
            if spill is None:
                self._shapes, self._outputs, self._targets = shapes, outputs, targets
        for index, array in enumerate(arrays):
            np.copyto(targets[index], array, "no")
        return outputs, spill

    def _place_all(
        self, arrays: Sequence[Array]
    ) -> tuple[tuple[Output, ...], list[Array], Fd | None]:
        places = list(zip(self.signature.outputs, self.run.outputs, arrays, strict=True))
        outputs, size = [], 0
        for spec, room, array in places:
            offset = None
            if not self._fits(spec, room, array):
                offset, size = size, size + memory.aligned(array.nbytes)
            outputs.append(Output(DTYPE_NAMES[spec.dtype], array.shape, offset))
        spill = self._allocate(size) if size else None
        extra = Segment(spill)
        targets = [
            self.segments[self.run.app, room.segment].view(spec, output.shape, room.offset)
            if output.spill_offset is None
            else extra.view(spec, output.shape, output.spill_offset)
            for (spec, room, _), output in zip(places, outputs, strict=True)
        ]
        return tuple(outputs), targets, spill

    def _input(self, spec: TensorSpec, given: Input) -> Array:
        if given.dtype != DTYPE_NAMES[spec.dtype] or given.offset % spec.dtype.itemsize:
            raise InvalidDataError(
                f"input {spec.name!r} of {self.model!r} needs aligned {spec.dtype}, "
                f"got {given.dtype!r} at offset {given.offset}."
            )
        check_shape(self.model, spec, given.shape)
        array = self.segments[self.run.app, given.segment].view(spec, given.shape, given.offset)
        array.setflags(write=False)
        return array

    def _fits(self, spec: TensorSpec, room: Room, array: Array) -> bool:
        if array.nbytes > room.size and room.strict:
            raise InvalidDataError(
                f"output {spec.name!r} of {self.model!r} needs a buffer of shape {array.shape} "
                f"({array.nbytes:,} bytes), but its buffer has {room.size:,} bytes."
            )
        return array.nbytes <= room.size

    def _allocate(self, size: int) -> Fd:
        if size > self.run.max_spill_bytes:
            raise ResourceExhaustedError(
                f"the outputs of {self.model!r} take {format_size(size)}, over the daemon's "
                f"max_client_memory_mb of {format_size(self.run.max_spill_bytes)}."
            )
        return memory.allocate("outputs", size)
