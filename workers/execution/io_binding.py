"""Binding a request's inputs and outputs to the client's shared memory.

The offsets and shapes come from the client unchecked, so nothing here trusts them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from trilane.runtime.errors import (
    InvalidDataError,
    NotSupportedError,
    OperationFailedError,
    ResourceExhaustedError,
)
from trilane.runtime.protocol.client import lacks_types
from trilane.runtime.protocol.records import MAX_TENSORS, Input, Output, OutputSlot
from trilane.runtime.protocol.worker import Run
from trilane.runtime.strings import PACKED_ELEMENTS, WIRE_DTYPES, WIRE_NAMES
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.runtime.tensors import Array, Signature, TensorSpec, check_shape, undeclared
from trilane.workers.execution.segments import Imported, Segment

Delivery: TypeAlias = tuple[tuple[Output, ...], Fd | None]
"""The outputs, and the memfd of those that were spilled."""
Placed: TypeAlias = tuple[tuple[Output, ...], list[tuple[int, Array]], Fd | None]
"""The same, with the index and the target of each output that is to be copied."""
Settled: TypeAlias = Mapping[int, int | None] | None
"""The outputs that need no copy, each with its ``spill_offset``."""


class IoBinding:
    """Views of one request's inputs and outputs. It is reused while a client reuses its memory.

    The outputs of a profile, or of a model that declares none, are whatever they turn out to be.
    """

    def __init__(
        self,
        run: Run,
        signature: Signature,
        segments: Mapping[tuple[int, int], Segment],
        max_spill_bytes: int,
    ) -> None:
        self._run, self._segments, self._max_spill_bytes = run, segments, max_spill_bytes
        inputs, outputs = signature
        if not outputs:
            types = (WIRE_DTYPES.get(given.dtype, WIRE_DTYPES["float32"]) for given in run.inputs)
            inputs = tuple(undeclared("input", *item) for item in enumerate(types))
        self._declared = () if run.profile_runs else outputs
        has_slots = run.generates or len(self._declared) in (0, len(run.outputs))
        if len(run.inputs) != len(inputs) or not has_slots:
            raise InvalidDataError(
                f"{run.name!r} has {len(inputs)} inputs and {len(outputs)} outputs, "
                f"but the request has {len(run.inputs)} and {len(run.outputs)}."
            )
        self.inputs = tuple(map(self._input, inputs, run.inputs))
        numbers = {tensor.segment for tensor in run.inputs + run.outputs}
        self.used = {segments[run.client, number] for number in numbers}
        self.imported = [segment for segment in self.used if isinstance(segment, Imported)]
        self._forms: object = None
        self._settled: Settled = None
        self._targets: list[tuple[int, Array]] = []
        self._outputs: tuple[Output, ...] = ()

    def matches(self, run: Run) -> bool:
        """Whether this request differs from the one that was bound only in its id."""
        self._run.request = run.request
        return run == self._run

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        """Check and synchronise the imported segments, around a use of the tensors."""
        with contextlib.ExitStack() as stack:
            for segment in self.imported:
                stack.callback(segment.end_access)
                segment.begin_access()
            yield

    def deliver(self, arrays: Sequence[Array], settled: Settled = None) -> Delivery:
        """Write each output to its slot. Those that do not fit are spilled to one new memfd."""
        forms = [(array.shape, array.dtype) for array in arrays]
        outputs, targets, spill = self._outputs, self._targets, None
        if forms != self._forms or settled != self._settled:
            outputs, targets, spill = self._place_all(arrays, settled)
            if spill is None:
                self._forms, self._settled = forms, settled
                self._outputs, self._targets = outputs, targets
        for index, target in targets:
            target[...] = arrays[index]
        return outputs, spill

    def _place_all(self, arrays: Sequence[Array], settled: Settled) -> Placed:
        specs, slots = self._specs_of(arrays), self._run.outputs
        outputs, to_copy, size = [], [], 0
        for index, (spec, array) in enumerate(zip(specs, arrays, strict=True)):
            offset = None
            if settled and index in settled:
                offset = settled[index]
            else:
                to_copy.append(index)
                if index >= len(slots) or not self._fits(spec, slots[index], array):
                    offset, size = size, size + shm.aligned(array.nbytes or 1)
            outputs.append(Output(WIRE_NAMES[spec.dtype], array.shape, offset))
        spill = self._allocate(size) if size else None
        extra, targets = Segment(spill), []
        for index in to_copy:
            spec, output = specs[index], outputs[index]
            if output.spill_offset is None:
                slot = slots[index]
                segment, start = self._segments[self._run.client, slot.segment], slot.offset
            else:
                segment, start = extra, output.spill_offset
            targets.append((index, target := segment.view(spec, output.shape, start)))
            if not target.flags.writeable:
                raise InvalidDataError(f"the buffer for output {spec.name!r} is read-only.")
        return tuple(outputs), targets, spill

    def _specs_of(self, arrays: Sequence[Array]) -> Sequence[TensorSpec]:
        if len(arrays) > MAX_TENSORS:
            raise ResourceExhaustedError(
                f"it gave {len(arrays)} outputs; the limit is {MAX_TENSORS}."
            )
        specs = self._declared or [undeclared("output", i, x.dtype) for i, x in enumerate(arrays)]
        got, promised = [x.dtype for x in arrays], [x.dtype for x in specs]
        if got != promised:
            raise OperationFailedError(
                f"the backend gave outputs of {got}, and promised {promised}."
            )
        if not PACKED_ELEMENTS.keys().isdisjoint(got):
            if not self._run.takes_later_types:
                raise lacks_types()
            if self._run.burst:
                raise NotSupportedError("a burst's outputs are buffers, which hold only numbers.")
        return specs

    def _input(self, spec: TensorSpec, given: Input) -> Array:
        model = self._run.name
        if given.dtype != WIRE_NAMES[spec.dtype] or given.offset % spec.dtype.itemsize:
            raise InvalidDataError(
                f"input {spec.name!r} of {model!r} needs aligned {WIRE_NAMES[spec.dtype]}, "
                f"got {given.dtype!r} at offset {given.offset}."
            )
        check_shape(model, spec, given.shape)
        array = self._segments[self._run.client, given.segment].view(
            spec, given.shape, given.offset
        )
        array.setflags(write=False)
        return array

    def _fits(self, spec: TensorSpec, slot: OutputSlot, array: Array) -> bool:
        if array.nbytes > slot.size and slot.strict:
            raise InvalidDataError(
                f"output {spec.name!r} of {self._run.name!r} needs a buffer of shape "
                f"{array.shape} ({array.nbytes:,} bytes), but its buffer has {slot.size:,} bytes."
            )
        return array.nbytes <= slot.size

    def _allocate(self, size: int) -> Fd:
        if self._run.burst:
            raise InvalidDataError(
                f"{self._run.name!r} gave more outputs than the burst has buffers."
            )
        if size > self._max_spill_bytes:
            raise ResourceExhaustedError(
                f"the outputs of {self._run.name!r} take {format_size(size)}, over the daemon's "
                f"max_client_memory_mb of {format_size(self._max_spill_bytes)}."
            )
        return shm.allocate("outputs", size)
