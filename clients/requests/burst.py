"""A burst on its owner's side, without the waiting.

Each of the ``Steps`` yields the time until which to wait for one of ``descriptors``, and is sent
whether one became readable.
"""

from __future__ import annotations

import math
import os
import select
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, TypeAlias, TypeVar, Unpack

import numpy as np

from trilane.clients.buffer import Buffer, new_buffer
from trilane.clients.memory.placement import Placement
from trilane.clients.memory.pool import Pool
from trilane.clients.memory.segments import Segment, Shared
from trilane.clients.models.registration import Registration
from trilane.clients.requests import job as jobs
from trilane.clients.requests.arguments import as_buffers, bind_inputs
from trilane.clients.requests.prepared import BoundRequest, place_in_buffers
from trilane.clients.result import Result
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import Constraints, NotiMode, Overrides, Priority
from trilane.runtime.errors import InvalidArgumentError, RequestTimeoutError, UnavailableError
from trilane.runtime.protocol import control_block
from trilane.runtime.protocol.channel import decode
from trilane.runtime.protocol.client import RESPONSES, BurstChannel, Outcome, Submit
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array, TensorSpec, static_size

_T = TypeVar("_T")
Steps: TypeAlias = Generator[float, bool, _T]

_LEAST_NAP_S = 0.01


class _BurstRequest(BoundRequest):
    def __init__(
        self, model: Registration, placement: Placement, segments: Sequence[Segment], polls: bool
    ) -> None:
        super().__init__(model, placement, Constraints(Priority.HIGH, None))
        self._segments, self._polls = segments, polls

    def stage(self, connection: Connection, pool: Pool) -> Submit:
        for segment in self._segments:
            connection.attach(segment)
        submit = super().stage(connection, pool)
        ring, done, control = self._segments
        submit.burst = BurstChannel(ring.id, done.id, control.id, self._polls)
        return submit


class BurstDriver:
    """Whatever ends the daemon's side, the next run opens it again."""

    def __init__(
        self, model: Registration, inputs: object, outputs: object, **constraints: Unpack[Overrides]
    ) -> None:
        self._job: jobs.Job | None = None
        model.check_open()
        constraints.setdefault("priority", Priority.HIGH)
        chosen = model.defaults.override(**constraints)
        if chosen.priority is not Priority.HIGH:
            raise InvalidArgumentError(f"a burst is always HIGH, got {chosen.priority.name}.")
        self.polls = chosen.notimode is NotiMode.POLLING
        self._model, self._timeout_s = model, (chosen.timeout_ms or math.inf) / 1000
        self.inputs = _buffers(model, "inputs", model.inputs, inputs)
        self.outputs = _buffers(model, "outputs", model.outputs, outputs)
        self._placement = place_in_buffers(model, self.inputs, self.outputs)
        self._keep = methodcaller("copy" if outputs is None else "view")
        self._read_only = not all(buffer.writable for buffer in self.inputs)
        self._targets = [buffer.array for buffer in self.inputs]
        pairs = zip(self._placement.layout.specs, self.inputs, strict=True)
        self._specs = [TensorSpec(spec.name, buffer.shape, spec.dtype) for spec, buffer in pairs]
        self._names = model.output_names or tuple(f"output_{i}" for i in range(len(self.outputs)))
        endpoint = model.endpoint
        self._segments = [
            endpoint.eventfd(),
            endpoint.eventfd(),
            endpoint.allocate(control_block.SIZE),
        ]
        self.ring, self._done = (segment.fd.number for segment in self._segments[:2])
        os.set_blocking(self._done, False)
        self._control_block = self._segments[2].mapping
        self.free, self._ended = Fd(os.eventfd(0)), Fd(os.eventfd(0))
        self.descriptors = self._done, self._ended.number
        self._live = self._doomed = self._closed = False
        self._record: tuple[int, Outcome | None] = 0, None

    def __del__(self) -> None:
        if self._job is not None and not self._model.endpoint.forked:
            self._job._ask_to_cancel()

    def opening(self, deadline: float) -> Steps[bool]:
        """Whether the worker is listening by then. If not, it goes on getting ready."""
        self._check_open()
        over = self._job is not None and (self._doomed or self._job.done())
        if over and not (yield from self._ending(deadline)):
            return False
        if self._job is None:
            self._submit()
        if not self._live:
            if not (yield deadline):
                return False
            self._hear()
            self._live = True
            os.eventfd_write(self.free.number, 1)
        return True

    def running(self, inputs: Sequence[Any]) -> Steps[Result]:
        called_at = time.monotonic()
        deadline, model = called_at + self._timeout_s, self._model
        given = inputs and bind_inputs(model.endpoint, model.name, self._specs, inputs)
        if given and self._read_only:
            raise InvalidArgumentError("the burst's inputs are read-only. Call run() without any.")
        if not self._is_ready() and not (yield from self.opening(deadline)):
            raise self._timeout("it had no core yet")
        for index, tensor in enumerate(given):
            self._targets[index][...] = _as_array(tensor, self._specs[index])
        rung_at = time.monotonic()
        os.eventfd_write(self.ring, 1)
        while (yield deadline):
            if (report := self._hear())[1] >= rung_at:  # or it is of a ring that nobody waited for
                return self._collect(report, called_at, self._keep)
        yield from self.stopping()
        raise self._timeout("it was stopped")

    def awaiting(self, give_up_at: float) -> Steps[Result | None]:
        """The result of a run that another process rings for."""
        if not (yield from self.opening(give_up_at)):
            return None
        while True:
            now, (busy_since,) = (
                time.monotonic(),
                control_block.BUSY_SINCE.unpack_from(
                    self._control_block, control_block.BUSY_OFFSET
                ),
            )
            if busy_since and now >= busy_since + self._timeout_s:
                yield from self.stopping()
                raise self._timeout("it was stopped")
            look_at = (
                busy_since + self._timeout_s
                if busy_since
                else now + max(self._timeout_s, _LEAST_NAP_S)
            )
            if (yield min(look_at, give_up_at)):
                try:
                    return self._collect(self._hear(), None, np.copy)  # the next run is imminent
                finally:
                    if self._live:
                        os.eventfd_write(self.free.number, 1)
            if time.monotonic() >= give_up_at:
                return None

    def stopping(self) -> Steps[None]:
        """After this no worker touches the buffers."""
        self.abandon()
        yield from self._ending(math.inf)

    def abandon(self) -> jobs.Job | None:
        """Cancel the daemon's side, and give the job whose end says that it is gone."""
        if self._job is not None:
            self._doomed, self._live = True, False
            self._job._ask_to_cancel()
        return self._job

    def close(self) -> jobs.Job | None:
        """Any thread may call this. It gives the job to wait for, and if that takes long cancel."""
        if self._closed or self._model.endpoint.forked:
            return None
        self._closed, self._live, self._control_block[control_block.CLOSING_OFFSET] = True, False, 1
        os.eventfd_write(self.ring, 1)
        return self._job

    def _is_ready(self) -> bool:
        job = self._job
        return (
            self._live and job is not None and job._connection is not None and self._model.is_open()
        )

    def _check_open(self) -> None:
        self._model.check_open()
        if self._closed:
            raise InvalidArgumentError("the burst is closed.")

    def _submit(self) -> None:
        for fd in (self.ring, self._done):  # what the last worker left unanswered is not run again
            _drain(fd)
        self._control_block[: control_block.CLOSING_OFFSET] = bytes(control_block.CLOSING_OFFSET)
        self._record = 0, None
        self._job = jobs.submit(
            _BurstRequest(self._model, self._placement, self._segments, self.polls)
        )
        self._job._on_done(partial(_ring, self._ended))

    def _ending(self, deadline: float) -> Steps[bool]:
        while self._job is not None and not _drain(self._ended.number):
            _drain(self._done)
            if not (yield deadline):
                return False
        self._job, self._live, self._doomed = None, False, False
        return True

    def _hear(self) -> tuple[Any, ...]:
        """Take the worker's ring and give its report, or raise what has ended the burst."""
        try:
            os.eventfd_read(self._done)
        except BlockingIOError:
            job, self._live, self._doomed = self._job, False, True
            self._check_open()
            assert job is not None
            error = None if job.cancelled() else job.exception()
            raise error or UnavailableError(
                "the daemon is shutting down, and ended the burst."
            ) from None
        return control_block.REPORT.unpack_from(self._control_block)

    def _collect(
        self, report: tuple[Any, ...], called_at: float | None, keep: Callable[[Any], Array]
    ) -> Result:
        _, started, ended, number, length, _ = report
        noted, outcome = self._record
        if number != noted or outcome is None:
            note = decode(
                RESPONSES,
                self._control_block[control_block.NOTE_OFFSET : control_block.NOTE_OFFSET + length],
            )
            assert isinstance(note, Outcome)
            self._record, outcome = (number, note), note
        if outcome.failure is not None:
            raise outcome.failure.to_error()
        arrays = tuple(map(keep, self._placement.views(outcome.outputs)))
        since, job = called_at or started, self._job
        assert job is not None
        return Result(
            arrays,
            self._names,
            job.id,
            Priority.HIGH,
            (started - since) * 1000,
            (ended - started) * 1000,
            0.0,
            (time.monotonic() - since) * 1000,
            0,
        )

    def _timeout(self, fate: str) -> RequestTimeoutError:
        return RequestTimeoutError(
            f"a run of the burst on {self._model.name!r} missed its timeout of "
            f"{self._timeout_s * 1000:g} ms, and {fate}. "
            "Raise timeout_ms, or pass None for no limit."
        )


def _buffers(
    model: Registration, side: str, specs: Sequence[TensorSpec], given: object
) -> list[Buffer]:
    if given is not None:
        return as_buffers(side, model.name, specs, given)
    if not model.outputs or None in map(static_size, specs):
        raise InvalidArgumentError(
            f"the sizes of the {side} of {model.name!r} are not fixed. Give the burst "
            f"{side}=[client.buffer(shape, dtype)], with a buffer for each."
        )
    return [new_buffer(model.endpoint, spec, None) for spec in specs]


def _as_array(tensor: Array | Shared, spec: TensorSpec) -> Array:
    if isinstance(tensor, Shared):
        return np.ndarray(tensor.shape, spec.dtype, tensor.segment.mapping, tensor.offset)
    return tensor


def _ring(eventfd: Fd, _: object) -> None:
    os.eventfd_write(eventfd.number, 1)


def _drain(eventfd: int) -> bool:
    """Whether it had been rung."""
    poller = select.poll()
    poller.register(eventfd, select.POLLIN)
    return bool(poller.poll(0) and os.eventfd_read(eventfd))
