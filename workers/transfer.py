"""Tensors between a client's shared memory and a backend.

The places come from the client unchecked, so nothing here trusts them.
"""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(slots=True)
class Transfer:
    """The tensors of one run."""

    run: Run
    model: str
    signature: Signature
    segments: Mapping[tuple[int, int], Segment]

    def inputs(self) -> list[Array]:
        run, (inputs, outputs) = self.run, self.signature
        if len(run.inputs) != len(inputs) or len(run.outputs) != len(outputs):
            raise InvalidDataError(
                f"{self.model!r} has {len(inputs)} inputs and {len(outputs)} outputs, "
                f"but the request has {len(run.inputs)} and {len(run.outputs)}."
            )
        return list(map(self._input, inputs, run.inputs))

    def deliver(self, arrays: Sequence[Array]) -> tuple[tuple[Output, ...], Fd | None]:
        """Write each output to its room. Those that do not fit go to one new memfd."""
        outputs: list[Output] = []
        spilled: list[tuple[TensorSpec, Array, int]] = []
        size = 0
        for spec, room, array in zip(self.signature.outputs, self.run.outputs, arrays, strict=True):
            offset = None
            if not self._place(spec, room, array):
                offset, size = size, size + memory.aligned(array.nbytes)
                spilled.append((spec, array, offset))
            outputs.append(Output(DTYPE_NAMES[spec.dtype], array.shape, offset))
        return tuple(outputs), self._spill(spilled, size) if spilled else None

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

    def _place(self, spec: TensorSpec, room: Room, array: Array) -> bool:
        if array.nbytes <= room.size:
            segment = self.segments[self.run.app, room.segment]
            np.copyto(segment.view(spec, array.shape, room.offset), array, "no")
            return True
        if room.strict:
            raise InvalidDataError(
                f"output {spec.name!r} of {self.model!r} needs a buffer of shape {array.shape} "
                f"({array.nbytes:,} bytes), but its buffer has {room.size:,} bytes."
            )
        return False

    def _spill(self, spilled: list[tuple[TensorSpec, Array, int]], size: int) -> Fd:
        if size > self.run.max_spill_bytes:
            raise ResourceExhaustedError(
                f"the outputs of {self.model!r} take {format_size(size)}, over the daemon's "
                f"max_client_memory_mb of {format_size(self.run.max_spill_bytes)}."
            )
        fd = memory.allocate("outputs", size)
        segment = Segment(fd)
        for spec, array, offset in spilled:
            np.copyto(segment.view(spec, array.shape, offset), array, "no")
        return fd
