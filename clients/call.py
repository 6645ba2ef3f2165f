"""One request on the client's side: its arguments, its shared memory, and its result."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from trilane.clients.arguments import Out, Shared, bind_inputs, bind_out
from trilane.clients.endpoint import Connection
from trilane.clients.pool import Pool, PoolBusyError, Slab
from trilane.clients.registration import Registration
from trilane.clients.result import Result
from trilane.runtime.constraints import Constraints, RequestStatus
from trilane.runtime.errors import ResourceExhaustedError, TrilaneError
from trilane.runtime.memory import Fd, aligned
from trilane.runtime.protocol import Failure, Input, Outcome, Output, Room, Submit
from trilane.runtime.tensors import DTYPE_NAMES, Array, TensorSpec


class Call:
    """Made from checked arguments, then staged once and concluded once."""

    def __init__(
        self, model: Registration, inputs: Sequence[Any], out: Out, constraints: Constraints
    ) -> None:
        self.submitted_at = time.monotonic()
        model.check_open()
        endpoint = model.endpoint
        self.model = model
        self.constraints = constraints
        self.inputs = bind_inputs(endpoint, model.name, model.inputs, inputs)
        self._out = bind_out(endpoint, model.name, model.outputs, out, self.inputs)
        self.id = next(endpoint.request_ids)
        self._block: tuple[Pool, Slab, int] | None = None
        self._rooms: tuple[Room, ...] = ()
        self._input_bytes = 0

    @property
    def bytes_to_copy(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs if not isinstance(tensor, Shared))

    def stage(self, connection: Connection) -> Submit:
        """Copy the plain arrays into one block, which also has room for the outputs."""
        session, pool = connection
        model, constraints = self.model, self.constraints
        model.register(session)
        input_sizes = [
            0 if isinstance(tensor, Shared) else tensor.size * spec.dtype.itemsize
            for spec, tensor in zip(model.inputs, self.inputs, strict=True)
        ]
        self._input_bytes = sum(tensor.nbytes for tensor in self.inputs)
        output_sizes = [
            size if shared is None else 0
            for size, shared in zip(model.output_sizes(self._input_bytes), self._out, strict=True)
        ]
        size = sum(map(aligned, input_sizes)) + sum(map(aligned, output_sizes))
        slab, offset = pool.take(size, constraints.priority)
        self._block = pool, slab, offset
        block = slab.segment
        session.attach(block.id, block.fd)

        inputs = []
        for spec, tensor, size in zip(model.inputs, self.inputs, input_sizes, strict=True):
            if isinstance(tensor, Shared):
                session.attach(tensor.segment.id, tensor.segment.fd)
                inputs.append(Input(tensor.segment.id, 0, DTYPE_NAMES[spec.dtype], tensor.shape))
            else:
                np.ndarray(tensor.shape, spec.dtype, block.mapping, offset)[...] = tensor
                inputs.append(Input(block.id, offset, DTYPE_NAMES[spec.dtype], tensor.shape))
                offset += aligned(size)
        rooms = []
        for shared, size in zip(self._out, output_sizes, strict=True):
            if shared is None:
                rooms.append(Room(block.id, offset, size, False))
                offset += aligned(size)
            else:
                session.attach(shared.segment.id, shared.segment.fd)
                rooms.append(Room(shared.segment.id, 0, shared.nbytes, True))
        self._rooms = tuple(rooms)
        self.inputs = [tensor for tensor in self.inputs if isinstance(tensor, Shared)]

        timeout_s = None if constraints.timeout_ms is None else constraints.timeout_ms / 1000
        return Submit(
            request=self.id,
            model=model.id,
            priority=constraints.priority,
            submitted_at=self.submitted_at,
            timeout_s=timeout_s,
            line=0,
            slot=None,
            inputs=tuple(inputs),
            outputs=self._rooms,
        )

    def refusal(self, error: TrilaneError) -> Outcome:
        """The outcome of a request that could not be sent."""
        refused = isinstance(error, ResourceExhaustedError)
        status = RequestStatus.REJECTED if refused else RequestStatus.FAILED
        return Outcome(self.id, status, Failure.of(error), isinstance(error, PoolBusyError))

    def conclude(self, outcome: Outcome, spill: Fd | None) -> Result:
        """Give the result or raise the error, and either way let go of the shared memory."""
        try:
            if outcome.status is RequestStatus.FINISHED:
                return self._collect(outcome, spill)
            if outcome.failure is None:
                raise CancelledError(f"request {self.id} on {self.model.name!r} was cancelled.")
            self.model.retry_if_refused()
            raise outcome.failure.to_error()
        finally:
            self.release()

    def release(self) -> None:
        if block := self._block:
            self._block = None
            block[0].give_back(block[1], block[2])
        self.inputs, self._out = [], []

    def _collect(self, outcome: Outcome, spill: Fd | None) -> Result:
        model = self.model
        places = zip(model.outputs, outcome.outputs, self._rooms, self._out, strict=True)
        arrays = tuple([self._output(*place, spill) for place in places])
        model.remember_sizes(self._input_bytes, (array.nbytes for array in arrays))
        return Result(
            arrays,
            model.output_names,
            self.id,
            self.constraints.priority,
            outcome.queue_ms,
            outcome.run_ms,
            outcome.paused_ms,
            (time.monotonic() - self.submitted_at) * 1000,
            outcome.preemptions,
        )

    def _output(
        self, spec: TensorSpec, output: Output, room: Room, shared: Shared | None, spill: Fd | None
    ) -> Array:
        if shared is not None:
            return np.ndarray(output.shape, spec.dtype, shared.segment.mapping)
        if output.spill_offset is not None:
            return _read_spilled(spec, output.shape, spill, output.spill_offset)
        assert self._block is not None
        mapping = self._block[1].segment.mapping
        return np.ndarray(output.shape, spec.dtype, mapping, room.offset).copy()


def _read_spilled(spec: TensorSpec, shape: tuple[int, ...], spill: Fd | None, offset: int) -> Array:
    if spill is None:
        raise ResourceExhaustedError("this process has no file descriptor left for the result.")
    array = np.empty(shape, spec.dtype)
    rest = array.reshape(-1).view(np.uint8).data
    while rest:  # one read takes 2 GiB at most
        count = os.preadv(spill.number, [rest], offset)
        rest, offset = rest[count:], offset + count
    return array
