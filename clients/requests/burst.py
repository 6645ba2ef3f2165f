"""The client's side of a burst."""

from __future__ import annotations

import math
import os
import select
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, TypeAlias, TypeVar

import numpy as np

from trilane.clients.buffer import Buffer, new_buffer
from trilane.clients.memory.placement import PIECE_ELEMENTS
from trilane.clients.memory.segments import Shared
from trilane.clients.models.registration import Registration
from trilane.clients.requests.arguments import as_buffers, bind_inputs
from trilane.clients.requests.bound import BoundRequest, place_in_buffers
from trilane.clients.requests.copying import copy_input
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.waiter import Waiter
from trilane.clients.result import Result, numbered_outputs
from trilane.clients.transport.connection import OUTCOME_WAIT_S
from trilane.runtime.constraints import (
    Constraints,
    NotiMode,
    Overrides,
    Priority,
    parse_timeout,
    parse_wait,
)
from trilane.runtime.errors import (
    InvalidArgumentError,
    NotSupportedError,
    RequestTimeoutError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol import control_block
from trilane.runtime.protocol.channel import decode
from trilane.runtime.protocol.client import RESPONSES, Outcome
from trilane.runtime.protocol.records import BurstChannel
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array, TensorSpec, static_size

_A = TypeVar("_A")
_T = TypeVar("_T")
_Method: TypeAlias = Callable[["BurstDriver", _A], Coroutine[Any, Any, _T]]

_LEAST_NAP_S = 0.01
_CLOSING_S = 0.1  # for the worker to leave by itself, before it is cancelled


def _cancels_if_interrupted(method: _Method[_A, _T]) -> _Method[_A, _T]:
    """Have a method cancel the burst on Ctrl-C or a task's cancellation, as a run may be going."""

    async def guarded(self: BurstDriver, argument: _A) -> _T:
        try:
            return await method(self, argument)
        except TrilaneError:
            raise
        except self._waiter.interruption:
            await self._cancel(time.monotonic() + OUTCOME_WAIT_S)
            raise

    return guarded


class BurstDriver:
    """The client's state machine for a burst. It reopens the burst after a timeout or a death.

    To the daemon a burst is one long request. A run starts with a write to the ``ring`` eventfd,
    and the worker answers on the ``done`` eventfd, with its report in the control block. Only one
    caller at a time may be in ``open``, ``run`` or ``wait``, and checks ``origin`` first.
    """

    _request: PendingRequest | None = None
    """The finaliser reads it, even if Ctrl-C cut ``__init__`` short."""

    def __init__(
        self,
        model: Registration,
        waiter: Waiter[Any],
        inputs: object,
        outputs: object,
        constraints: Overrides,
    ) -> None:
        model.check_open()
        self.origin = model.endpoint.origin
        constraints.setdefault("priority", Priority.HIGH)
        chosen = model.defaults.override(**constraints)
        if chosen.priority is not Priority.HIGH:
            raise InvalidArgumentError(f"a burst is always HIGH, got {chosen.priority.name}.")
        self._model, self._timeout_s = model, (chosen.timeout_ms or math.inf) / 1000
        self.inputs = _buffers(model, "inputs", model.inputs, inputs)
        self.outputs = _buffers(model, "outputs", model.outputs, outputs)
        self._placement = place_in_buffers(model, self.inputs, self.outputs)
        self._keep = methodcaller("copy" if outputs is None else "view")
        self._read_only = not all(buffer.writable for buffer in self.inputs)
        self._targets = [buffer.array for buffer in self.inputs]
        pairs = zip(self._placement.layout.specs, self.inputs, strict=True)
        self._specs = [replace(spec, shape=buffer.shape) for spec, buffer in pairs]
        self._names = model.output_names or numbered_outputs(len(self.outputs))
        ring, done = model.endpoint.eventfd(), model.endpoint.eventfd()
        block = model.endpoint.allocate(control_block.SIZE)
        self._placement.segments += ring, done, block  # so that they are attached with the buffers
        polls = chosen.notimode is NotiMode.POLLING
        self._channel = BurstChannel(ring.id, done.id, block.id, polls)
        self.ring, self._done, self._block = ring.fd.number, done.fd.number, block.mapping
        os.set_blocking(self._done, False)
        self.free, self._ended = Fd(os.eventfd(0)), Fd(os.eventfd(0))
        self._waiter = waiter
        self._readable = waiter.watch((self._done, self._ended.number), polls)
        self._listening = False  # whether the worker is ready for a run
        self._ending = False  # whether the daemon's request has been cancelled, or has ended
        self._closed = False
        self._last_outcome: tuple[int, Outcome | None] = 0, None  # with its number

    def __del__(self) -> None:
        if self._request is not None:
            self._request.ask_to_cancel()

    @_cancels_if_interrupted
    async def open(self, timeout_ms: float | None) -> None:
        """Wait until the burst has its core and its worker."""
        limit_ms = parse_timeout("open_timeout_ms", timeout_ms) or math.inf
        if not await self._ensure_open(time.monotonic() + limit_ms / 1000):
            await self._cancel()
            raise RequestTimeoutError(
                f"the burst got no core in its open_timeout_ms of {limit_ms:g}."
            )

    @_cancels_if_interrupted
    async def run(self, inputs: Sequence[Any]) -> Result:
        """Copy the inputs in, if there are any, start a run, and wait for its result."""
        called_at = time.monotonic()
        deadline, model, request = called_at + self._timeout_s, self._model, self._request
        given = inputs and bind_inputs(model, self._specs, inputs)
        if given and self._read_only:
            raise InvalidArgumentError("the burst's inputs are read-only. Call run() without any.")
        is_ready = self._listening and request and request.connection and model.is_open()
        if not is_ready and not await self._ensure_open(deadline):
            raise self._timeout("it had no core yet")
        for index, tensor in enumerate(given):
            if (target := self._targets[index]).size <= PIECE_ELEMENTS:
                target[...] = _as_array(tensor)
            elif not copy_input(
                model.name,
                self._specs[index],
                _as_array(tensor),
                target,
                lambda: time.monotonic() >= deadline,
            ):
                raise self._timeout("its inputs were still being copied")
        rung_at = time.monotonic()
        os.eventfd_write(self.ring, 1)
        while await self._readable(deadline):
            _, started_at, *_ = report = self._read_report()
            if started_at >= rung_at:  # An earlier start is of a run that nobody waited for.
                return self._collect(report, called_at, self._keep)
        await self._cancel()
        raise self._timeout("it was stopped")

    @_cancels_if_interrupted
    async def wait(self, wait_ms: float | None) -> Result | None:
        """Wait for the result of a run that another process starts, and enforce its timeout."""
        give_up_at = time.monotonic() + parse_wait(wait_ms)
        if not await self._ensure_open(give_up_at):
            return None
        while True:
            now = time.monotonic()
            busy_since = control_block.REPORT.unpack_from(self._block)[-1]
            due = busy_since + self._timeout_s
            if busy_since and now >= due:
                await self._cancel()
                raise self._timeout("it was stopped")
            look_at = due if busy_since else now + max(self._timeout_s, _LEAST_NAP_S)
            if await self._readable(min(look_at, give_up_at)):
                try:  # with copies, since the next run is imminent
                    return self._collect(self._read_report(), None, np.copy)
                finally:
                    if self._listening:
                        os.eventfd_write(self.free.number, 1)
            if time.monotonic() >= give_up_at:
                return None

    async def close(self) -> None:
        """End the burst for good. This may be called while another caller is in ``run``."""
        if self._closed or self.origin.forked:
            return
        self._closed, self._listening = True, False
        self._block[control_block.CLOSING_OFFSET] = 1
        os.eventfd_write(self.ring, 1)
        if request := self._request:
            try:
                await self._waiter.wait(request, _CLOSING_S)
            finally:
                await self._waiter.cancel([request])

    async def _ensure_open(self, deadline: float) -> bool:
        """Return whether the worker listens by the deadline. If not, it goes on getting ready."""
        self._check_open()
        is_over = self._request is not None and (self._ending or self._request.value is not None)
        if is_over and not await self._wait_for_end(deadline):
            return False
        if self._request is None:
            self._submit()
        if not self._listening:
            if not await self._readable(deadline):
                return False
            self._read_report()
            self._listening = True
            os.eventfd_write(self.free.number, 1)
        return True

    async def _cancel(self, deadline: float = math.inf) -> None:
        """Cancel the daemon's request, and wait until no worker touches the buffers."""
        if self._request is not None:
            self._ending, self._listening = True, False
            self._request.ask_to_cancel()
            await self._wait_for_end(deadline)

    def _check_open(self) -> None:
        self._model.check_open()
        if self._closed:
            raise InvalidArgumentError("the burst is closed.")

    def _submit(self) -> None:
        """Send the daemon the request that stands for the burst. Its end signals ``_ended``."""
        for fd in (self.ring, self._done):  # what the last worker left unanswered is not run again
            _drain(fd)
        self._block[: control_block.CLOSING_OFFSET] = bytes(control_block.CLOSING_OFFSET)
        self._last_outcome = 0, None
        constraints = Constraints(Priority.HIGH, None)
        request = PendingRequest(BoundRequest(self._model, self._placement, constraints))
        request.on_done(partial(_signal, self._ended))
        if submit := request.stage():
            submit.burst = self._channel
            request.send()
        self._request = request

    async def _wait_for_end(self, deadline: float) -> bool:
        """Return whether the daemon's request has ended by the deadline, and if so forget it."""
        while self._request is not None and not _drain(self._ended.number):
            _drain(self._done)
            if not await self._readable(deadline):
                return False
        self._request, self._listening, self._ending = None, False, False
        return True

    def _read_report(self) -> tuple[Any, ...]:
        """Return the report that the worker has signalled, or raise what has ended the burst."""
        try:
            os.eventfd_read(self._done)
        except BlockingIOError:
            request, self._listening, self._ending = self._request, False, True
            self._check_open()
            assert request is not None
            error = request.value
            if not isinstance(error, Exception) or isinstance(error, CancelledError):
                error = UnavailableError("the daemon is shutting down, and ended the burst.")
            raise error from None
        return control_block.REPORT.unpack_from(self._block)

    def _collect(
        self, report: tuple[Any, ...], called_at: float | None, keep: Callable[[Any], Array]
    ) -> Result:
        """Make a run's result. ``keep`` makes a copy or a view of each output."""
        _, started, ended, number, length, _ = report
        last_number, outcome = self._last_outcome
        if number != last_number or outcome is None:
            start = control_block.OUTCOME_OFFSET
            decoded = decode(RESPONSES, self._block[start : start + length])
            assert isinstance(decoded, Outcome)
            self._last_outcome, outcome = (number, decoded), decoded
        if outcome.failure is not None:
            raise outcome.failure.to_error()
        arrays = tuple(map(keep, self._placement.views(outcome.outputs)))
        since, request = called_at or started, self._request
        assert request is not None
        return Result(
            arrays,
            self._names,
            request.id,
            Priority.HIGH,
            (started - since) * 1000,
            (ended - started) * 1000,
            0.0,
            (time.monotonic() - since) * 1000,
            0,
            outcome.cores,
            self._model.output_aliases,
        )

    def _timeout(self, fate: str) -> RequestTimeoutError:
        return RequestTimeoutError(
            f"a run of the burst on {self._model.name!r} missed its timeout of "
            f"{self._timeout_s * 1000:g} ms, and {fate}. "
            "Give it a longer timeout_ms, or none."
        )


def _buffers(
    model: Registration, side: str, specs: Sequence[TensorSpec], given: object
) -> list[Buffer]:
    """Return the caller's buffers for the inputs or the outputs, or make them if there are none."""
    for spec in specs:
        if spec.element:
            raise NotSupportedError(
                f"a burst's tensors are buffers, which hold only numbers, and {spec.name!r} of "
                f"{model.name!r} has items of {spec.element.__name__}. Use model.run."
            )
    if given is not None:
        return as_buffers(side, model.name, specs, given)
    if not model.outputs or None in map(static_size, specs):
        raise InvalidArgumentError(
            f"the sizes of the {side} of {model.name!r} are not fixed. Give the burst "
            f"{side}=[client.buffer(shape, dtype)], with a buffer for each."
        )
    return [new_buffer(model.endpoint, spec, None) for spec in specs]


def _as_array(tensor: Array | Shared) -> Array:
    if isinstance(tensor, Shared):
        return np.ndarray(tensor.shape, tensor.dtype, tensor.segment.mapping, tensor.offset)
    return tensor


def _signal(eventfd: Fd, _: object) -> None:
    os.eventfd_write(eventfd.number, 1)


def _drain(eventfd: int) -> bool:
    """Reset an eventfd without waiting, and return whether it had been written to."""
    poller = select.poll()
    poller.register(eventfd, select.POLLIN)
    return bool(poller.poll(0) and os.eventfd_read(eventfd))
