"""Requests that are under way while their caller does something else."""

from __future__ import annotations

import contextlib
import inspect
import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport import polling
from trilane.clients.transport.connection import OUTCOME_WAIT_S, Connection
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import InvalidArgumentError, TrilaneError
from trilane.runtime.protocol.client import Outcome, Submit
from trilane.runtime.system.shm import Fd

_Callback = TypeVar("_Callback")


class Job(Future[Result]):
    """A submitted request. ``tag`` is whatever the caller gave to ``submit``."""

    def __init__(self, prepared: PreparedRequest, tag: Any = None) -> None:
        super().__init__()
        self.id = prepared.id
        self.tag = tag
        self._endpoint = prepared.model.endpoint
        self._constraints = prepared.constraints
        self._connection: Connection | None = None
        self._slot: int | None = None
        self._outcome = RequestStatus.PENDING
        self._overloaded = False
        self._withdraw: Callable[[], None] | None = None  # while it waits in a stream

    @property
    def status(self) -> RequestStatus:
        self._check_process()
        connection, slot = self._connection, self._slot
        shown = (
            RequestStatus.PENDING
            if connection is None or slot is None
            else connection.status_table[slot]
        )
        return self._outcome if self.done() else shown

    def running(self) -> bool:
        """Whether it has started and not ended, even if it is suspended just now."""
        return self.status in (RequestStatus.RUNNING, RequestStatus.PAUSED)

    def cancel(self) -> bool:
        """Stop the request, wherever it is. True if that came before any other outcome."""
        self._check_process()
        self._ask_to_cancel()
        self._wait(None)
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Result:
        return super().result(self._poll(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._poll(timeout))

    def add_done_callback(self, fn: Callable[[Job], object]) -> None:
        """``fn`` runs on the client's callback thread, or here and now if the job is done."""
        self._check_process()
        if self.done():
            self._on_done(fn)
        else:
            self._call_back(fn)

    def __repr__(self) -> str:
        status = "inherited" if self._endpoint.forked else self.status.name
        return f"<Job {self.id} {status}>"

    def _call_back(self, fn: Callable[[Job], object]) -> None:
        callbacks = self._endpoint.callbacks
        self._on_done(lambda job: callbacks.post(partial(fn, job)))

    def _on_done(self, fn: Callable[[Job], object]) -> None:
        """``fn`` runs on the thread that delivers results, so it must not wait."""
        super().add_done_callback(fn)  # type: ignore[arg-type]

    def _check_process(self) -> None:
        if self._endpoint.forked:
            self._endpoint.check_usable()

    def _poll(self, timeout: float | None) -> float | None:
        """Poll if the request asks for it, and give what is left of the timeout."""
        self._check_process()
        until = math.inf if timeout is None else time.monotonic() + timeout
        polling.poll(self.done, self._constraints, until)
        return None if timeout is None else until - time.monotonic()

    def _wait(self, timeout: float | None) -> None:
        with contextlib.suppress(CancelledError, TimeoutError):
            self.exception(timeout)

    def _ask_to_cancel(self) -> None:
        if withdraw := self._withdraw:
            withdraw()
        if (connection := self._connection) and not self.done():
            connection.cancel(self.id)

    def _start(self, prepared: PreparedRequest) -> None:
        if send := self._stage(prepared):
            send()

    def _stage(self, prepared: PreparedRequest) -> Callable[[], None] | None:
        """Copy the inputs, and give what sends the request; unless that has ended it."""
        try:
            connection, pool = self._endpoint.connection_and_pool()
            return partial(self._send, prepared, connection, prepared.stage(connection, pool))
        except TrilaneError as error:
            self._settle(prepared, prepared.refusal(error), None)
            return None

    def _send(self, prepared: PreparedRequest, connection: Connection, submit: Submit) -> None:
        try:
            self._connection = connection
            submit.slot = self._slot = connection.status_table.take_slot()
            connection.submit(submit, partial(self._settle, prepared))
        except TrilaneError as error:
            self._settle(prepared, prepared.refusal(error), None)

    def _settle(self, prepared: PreparedRequest, outcome: Outcome, spill: Fd | None) -> None:
        self._outcome, self._overloaded = outcome.status, outcome.overloaded
        self._withdraw = None
        try:
            try:
                result = prepared.conclude(outcome, spill)
            finally:
                prepared.release()
        except CancelledError:
            super().cancel()
            self.set_running_or_notify_cancel()  # which is what wakes concurrent.futures.wait
        except Exception as error:
            if outcome.status is RequestStatus.FINISHED:
                self._outcome = RequestStatus.FAILED
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(result)
        connection, self._connection = self._connection, None
        if connection is not None and self._slot is not None:
            connection.status_table.give_back(self._slot)


def check_callback(callback: _Callback) -> _Callback:
    if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
        raise InvalidArgumentError(
            f"callback must be a plain function that takes the job, got {callback!r}."
        )
    return callback


def submit(
    prepared: PreparedRequest, tag: Any = None, callback: Callable[[Job], object] | None = None
) -> Job:
    job = Job(prepared, tag)
    if callback is not None:
        job._call_back(callback)
    job._start(prepared)
    return job


def run(prepared: PreparedRequest) -> Result:
    """Wait on a line of our own, or if none is left as a job."""
    connection, pool = prepared.model.endpoint.connection_and_pool()
    direct = connection.direct_connections.take()
    if direct is None:
        return _run_as_job(prepared)
    try:
        try:
            message = prepared.stage(connection, pool)
        except BaseException:
            connection.direct_connections.give_back(direct)
            raise
        return prepared.conclude(*connection.exchange(direct, message, prepared.constraints))
    finally:
        prepared.release()


def _run_as_job(prepared: PreparedRequest) -> Result:
    job = submit(prepared)
    try:
        return job.result()
    except BaseException:
        job._ask_to_cancel()
        job._wait(OUTCOME_WAIT_S)
        raise
