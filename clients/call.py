"""One request on the client's side: its arguments, its shared memory, and its result."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from itertools import count, repeat
from typing import Any, Unpack

import msgspec
import numpy as np
from msgspec.structs import replace

from trilane.clients.arguments import (
    Out,
    Shared,
    bind_inputs,
    bind_out,
    describe_inputs,
    describe_out,
)
from trilane.clients.endpoint import Connection
from trilane.clients.pool import Pool, PoolBusyError, Slab
from trilane.clients.questions import Lease
from trilane.clients.registration import Registration
from trilane.clients.result import Result
from trilane.clients.segments import Segment
from trilane.clients.session import Session
from trilane.runtime.constraints import Constraints, Overrides, RequestStatus
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError, TrilaneError
from trilane.runtime.memory import Fd, aligned
from trilane.runtime.protocol import MAX_PROFILE_RUNS, Failure, Input, Outcome, Output, Room, Submit
from trilane.runtime.reports import Profile
from trilane.runtime.tensors import DTYPE_NAMES, DTYPES, Array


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
        self._specs = model.inputs if model.outputs else describe_inputs(model.name, inputs)
        self.inputs = bind_inputs(endpoint, model.name, self._specs, inputs)
        outputs = model.outputs or describe_out(out)
        self._out = bind_out(endpoint, model.name, outputs, out, self.inputs)
        self.id = next(endpoint.request_ids)
        self._block: tuple[Pool, Slab, int] | None = None
        self._lease: Lease | None = None
        self._rooms: tuple[Room, ...] = ()
        self._input_bytes = 0

    @property
    def bytes_to_copy(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs if not isinstance(tensor, Shared))

    def stage(self, connection: Connection) -> Submit:
        """Copy the plain arrays into one block, which also has room for the outputs."""
        session, pool = connection
        model, constraints = self.model, self.constraints
        self._lease = model.register(session)
        size = 0
        for index, tensor in enumerate(self.inputs):
            self._input_bytes += tensor.nbytes
            if not isinstance(tensor, Shared):
                size += aligned(tensor.size * self._specs[index].dtype.itemsize)
        output_sizes = self._output_sizes()
        for index, shared in enumerate(self._out):
            if shared is None:
                size += aligned(output_sizes[index])
        slab, offset = pool.take(size, constraints.priority)
        self._block = pool, slab, offset
        session.attach(slab.segment)
        inputs, offset = self._stage_inputs(session, slab.segment, offset)
        self._rooms = self._stage_outputs(session, slab.segment, offset, output_sizes)
        timeout_s = None if constraints.timeout_ms is None else constraints.timeout_ms / 1000
        terms = constraints.priority, self.submitted_at, timeout_s
        return Submit(self.id, self._lease.model, *terms, 0, None, inputs, self._rooms)

    def _output_sizes(self) -> Sequence[int]:
        sizes = self.model.output_sizes(self._input_bytes)
        if self.model.outputs:
            return sizes
        self._out = self._out or [None] * len(sizes)  # as many as it gave the last time
        return [*sizes, *[0] * len(self._out)]

    def _stage_inputs(
        self, session: Session, block: Segment, offset: int
    ) -> tuple[tuple[Input, ...], int]:
        """From here on the call holds the buffers, and none of the caller's arrays."""
        given, self.inputs, inputs = self.inputs, [], []
        for index, tensor in enumerate(given):
            dtype = self._specs[index].dtype
            if isinstance(tensor, Shared):
                session.attach(tensor.segment)
                self.inputs.append(tensor)
                inputs.append(Input(tensor.segment.id, 0, DTYPE_NAMES[dtype], tensor.shape))
            else:
                copy = np.ndarray(tensor.shape, dtype, block.mapping, offset)
                copy[...] = tensor
                inputs.append(Input(block.id, offset, DTYPE_NAMES[dtype], tensor.shape))
                offset += aligned(copy.nbytes)
        return tuple(inputs), offset

    def _stage_outputs(
        self, session: Session, block: Segment, offset: int, sizes: Sequence[int]
    ) -> tuple[Room, ...]:
        rooms = []
        for index, shared in enumerate(self._out):
            if shared is None:
                rooms.append(Room(block.id, offset, sizes[index], False))
                offset += aligned(sizes[index])
            else:
                session.attach(shared.segment)
                rooms.append(Room(shared.segment.id, 0, shared.nbytes, True))
        return tuple(rooms)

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
        self.inputs, self._out, self._lease = [], [], None

    def _remember(self, arrays: Sequence[Array]) -> None:
        self.model.remember_sizes(self._input_bytes, arrays)

    def _collect(self, outcome: Outcome, spill: Fd | None) -> Result:
        model = self.model
        arrays = tuple(map(self._output, count(), outcome.outputs, repeat(spill)))
        self._remember(arrays)
        return Result(
            arrays,
            model.output_names or tuple(f"output_{index}" for index in range(len(arrays))),
            self.id,
            self.constraints.priority,
            outcome.queue_ms,
            outcome.run_ms,
            outcome.paused_ms,
            (time.monotonic() - self.submitted_at) * 1000,
            outcome.preemptions,
        )

    def _output(self, index: int, output: Output, spill: Fd | None) -> Array:
        if output.spill_offset is not None:
            return read_spilled(output, spill)
        if (shared := self._out[index]) is not None:
            return np.ndarray(output.shape, DTYPES[output.dtype], shared.segment.mapping)
        assert self._block is not None
        mapping, offset = self._block[1].segment.mapping, self._rooms[index].offset
        return np.ndarray(output.shape, DTYPES[output.dtype], mapping, offset).copy()


class ProfileCall(Call):
    """Its result's only array is a ``Profile`` in msgpack."""

    def __init__(
        self,
        model: Registration,
        inputs: Sequence[Any],
        runs: int,
        **constraints: Unpack[Overrides],
    ) -> None:
        if not isinstance(runs, int) or not 1 <= runs <= MAX_PROFILE_RUNS:
            raise InvalidArgumentError(f"runs must be from 1 to {MAX_PROFILE_RUNS}, got {runs!r}.")
        constraints.setdefault("timeout_ms", None)
        super().__init__(model, inputs, None, model.defaults.override(**constraints))
        self._runs = runs

    def stage(self, connection: Connection) -> Submit:
        return replace(super().stage(connection), outputs=(), profile_runs=self._runs)

    def _remember(self, arrays: Sequence[Array]) -> None:
        pass

    @staticmethod
    def read(result: Result) -> Profile:
        return msgspec.msgpack.decode(result[0].data, type=Profile)


def read_spilled(output: Output, spill: Fd | None) -> Array:
    if spill is None:
        raise ResourceExhaustedError("this process has no file descriptor left for the result.")
    array, offset = np.empty(output.shape, DTYPES[output.dtype]), output.spill_offset or 0
    rest = array.reshape(-1).view(np.uint8).data
    while rest:  # one read takes 2 GiB at most
        read = os.preadv(spill.number, [rest], offset)
        rest, offset = rest[read:], offset + read
    return array
