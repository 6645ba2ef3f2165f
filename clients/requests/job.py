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

from trilane.clients.requests.call import Call
from trilane.clients.result import Result
from trilane.clients.transport import polling
from trilane.clients.transport.connection import VERDICT_WAIT_S, Session
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import InvalidArgumentError, TrilaneError
from trilane.runtime.protocol.client import Outcome, Submit
from trilane.runtime.system.shm import Fd

_Callback = TypeVar("_Callback")


class Job(Future[Result]):
    """A submitted request. ``tag`` is whatever the caller gave to ``submit``."""

    def __init__(self, call: Call, tag: Any = None) -> None:
        super().__init__()
        self.id = call.id
        self.tag = tag
        self._endpoint = call.model.endpoint
        self._constraints = call.constraints
        self._session: Session | None = None
        self._slot: int | None = None
        self._outcome = RequestStatus.PENDING
        self._overloaded = False
        self._withdraw: Callable[[], None] | None = None  # while it waits in a stream

    @property
    def status(self) -> RequestStatus:
        self._check_process()
        session, slot = self._session, self._slot
        shown = RequestStatus.PENDING if session is None or slot is None else session.board[slot]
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
        if (session := self._session) and not self.done():
            session.cancel(self.id)

    def _start(self, call: Call) -> None:
        if send := self._stage(call):
            send()

    def _stage(self, call: Call) -> Callable[[], None] | None:
        """Copy the inputs, and give what sends the request; unless that has ended it."""
        try:
            connection = self._endpoint.connection()
            return partial(self._send, call, connection.session, call.stage(connection))
        except TrilaneError as error:
            self._settle(call, call.refusal(error), None)
            return None

    def _send(self, call: Call, session: Session, submit: Submit) -> None:
        try:
            self._session = session
            submit.slot = self._slot = session.board.take_slot()
            session.submit(submit, partial(self._settle, call))
        except TrilaneError as error:
            self._settle(call, call.refusal(error), None)

    def _settle(self, call: Call, outcome: Outcome, spill: Fd | None) -> None:
        self._outcome, self._overloaded = outcome.status, outcome.overloaded
        self._withdraw = None
        try:
            try:
                result = call.conclude(outcome, spill)
            finally:
                call.release()
        except CancelledError:
            super().cancel()
            self.set_running_or_notify_cancel()  # which is what wakes concurrent.futures.wait
        except Exception as error:
            if outcome.status is RequestStatus.FINISHED:
                self._outcome = RequestStatus.FAILED
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(result)
        session, self._session = self._session, None
        if session is not None and self._slot is not None:
            session.board.give_back(self._slot)


def check_callback(callback: _Callback) -> _Callback:
    if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
        raise InvalidArgumentError(
            f"callback must be a plain function that takes the job, got {callback!r}."
        )
    return callback


def submit(call: Call, tag: Any = None, callback: Callable[[Job], object] | None = None) -> Job:
    job = Job(call, tag)
    if callback is not None:
        job._call_back(callback)
    job._start(call)
    return job


def run(call: Call) -> Result:
    """Wait on a line of our own, or if none is left as a job."""
    connection = call.model.endpoint.connection()
    line = connection.session.lines.take()
    if line is None:
        return _run_as_job(call)
    try:
        try:
            message = call.stage(connection)
        except BaseException:
            connection.session.lines.give_back(line)
            raise
        return call.conclude(*connection.session.exchange(line, message, call.constraints))
    finally:
        call.release()


def _run_as_job(call: Call) -> Result:
    job = submit(call)
    try:
        return job.result()
    except BaseException:
        job._ask_to_cancel()
        job._wait(VERDICT_WAIT_S)
        raise
