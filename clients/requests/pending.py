"""A request that is under way while its caller does something else."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from trilane.clients.memory.pool import PoolBusyError
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport import polling
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import (
    InvalidDataError,
    RequestTimeoutError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.protocol.client import Outcome, Submit
from trilane.runtime.protocol.records import Failure
from trilane.runtime.system.shm import Fd

log = logging.getLogger("trilane")

_PENDING, _FINISHED = RequestStatus.PENDING, RequestStatus.FINISHED


class PendingRequest:
    """Sends a request, and keeps its result or error. A job is a public face for one of these.

    ``start`` is ``stage`` followed by ``send``. ``settle`` ends the request.
    """

    __slots__ = (
        *("again", "connection", "constraints", "done", "endpoint", "id", "may_retry", "outcome"),
        *("origin", "overloaded", "prepared", "shows_status", "value", "was_sent", "withdraw"),
        *("_listeners", "_slot", "_staged"),
    )

    def __init__(self, prepared: PreparedRequest, may_retry: bool = False) -> None:
        self.prepared = prepared
        self.id = prepared.id
        self.endpoint = prepared.model.endpoint
        self.origin = self.endpoint.origin
        self.constraints = prepared.constraints
        self.may_retry = may_retry
        self.shows_status = False
        """Set this to have the broker show in the status table whether the request runs."""
        self.withdraw: Callable[[], None] | None = None
        """Cancels the request while it waits in a stream, unsent."""
        self.connection: Connection | None = None
        """Where the request is open. It is ``None`` before it is sent and after it has ended."""
        self.was_sent = False
        self.outcome = _PENDING
        self.value: Result | Exception | None = None
        """The result or the error, once the request has ended."""
        self.overloaded = False
        """Whether it was refused for a load that will pass, so that it is worth sending again."""
        self.again: PreparedRequest | None = None
        """With ``may_retry``, such a refusal leaves the request here, ready to be sent anew."""
        self.done = False
        """Whether it has ended, and its listeners have heard so."""
        self._slot: int | None = None
        self._listeners: list[Callable[[PendingRequest], object]] = []

    @property
    def is_inherited(self) -> bool:
        """Whether it was open when this process was forked, so that it can never end here."""
        return self.origin.forked and self.value is None

    def check_not_inherited(self) -> None:
        if self.value is None:
            self.origin.check("job")

    @property
    def status(self) -> RequestStatus:
        self.check_not_inherited()
        connection, slot, shown = self.connection, self._slot, _PENDING
        if connection is not None and slot is not None:
            shown = connection.status_table[slot]
        return self.outcome if self.done else shown

    def start(self, hold: bool = False) -> None:
        """Copy the inputs and send the request. ``Connection.submit`` explains ``hold``."""
        if self.stage():
            self.send(hold)

    def stage(self) -> Submit | None:
        """Copy the inputs, and return the message to send. A failure ends the request instead.

        An input whose values do not fit is a bad argument, and so is raised.
        """
        try:
            connection, pool = self.endpoint.connection_and_pool()
            self._staged = connection, self.prepared.stage(connection, pool)
            return self._staged[1]
        except CancelledError:
            self.settle(Outcome(self.id, RequestStatus.CANCELLED), None)
        except BaseException as error:
            if isinstance(error, InvalidDataError) or not isinstance(error, TrilaneError):
                self.prepared.release()
                self._listeners.clear()
                raise
            self.refuse(error)
        return None

    def send(self, hold: bool = False) -> None:
        connection, submit = self._staged
        del self._staged
        try:
            self.connection, self.was_sent = connection, True
            if self.shows_status:
                submit.slot = self._slot = connection.status_table.take_slot()
            connection.submit(submit, self.settle, hold)
        except TrilaneError as error:
            self.refuse(error)
        except BaseException:  # After Ctrl-C it may be on its way, and yet nobody can cancel it.
            self.ask_to_cancel()
            raise

    def refuse(self, error: TrilaneError) -> None:
        """End a request that could not be sent, with this error."""
        status = RequestStatus.FAILED
        if isinstance(error, ResourceExhaustedError):
            status = RequestStatus.REJECTED
        elif isinstance(error, RequestTimeoutError):
            status = RequestStatus.TIMED_OUT
        overloaded = isinstance(error, PoolBusyError)
        self.settle(Outcome(self.id, status, Failure.of(error), overloaded), None)

    def settle(self, outcome: Outcome, spill: Fd | None) -> None:
        """Keep the result or the error, free the shared memory, and tell the listeners."""
        prepared, status = self.prepared, outcome.status
        del self.prepared  # or a job that is kept would keep its model loaded
        value: Result | Exception
        try:
            if outcome.overloaded and self.may_retry and outcome.failure:
                prepared.unstage()
                self.again, value = prepared, outcome.failure.to_error()
            else:
                value = prepared.conclude(outcome, spill)
        except Exception as error:
            value = error.with_traceback(None)
            status = RequestStatus.FAILED if status is _FINISHED else status
        if self.again is None:
            prepared.release()
        self.outcome, self.overloaded, self.withdraw = status, outcome.overloaded, None
        self.finish(value)
        connection, self.connection = self.connection, None
        if connection is not None and self._slot is not None:
            connection.status_table.give_back(self._slot)

    def finish(self, value: Result | Exception) -> None:
        self.value = value
        if self._listeners:
            self._tell_listeners()
        self.done = True
        if self._listeners:  # Another thread has added one meanwhile.
            self._tell_listeners()

    def result(self) -> Result:
        """Return the result, or raise the error, of a request that has ended."""
        if isinstance(self.value, Exception):
            raise self.value
        assert self.value is not None
        return self.value

    def ask_to_cancel(self) -> None:
        """Ask for the request to be cancelled, without waiting for its outcome."""
        if self.origin.forked:
            return
        if withdraw := self.withdraw:
            withdraw()
        if (connection := self.connection) and self.value is None:
            connection.cancel(self.id)

    def wait(self, timeout_s: float | None = None) -> None:
        """Block until the request has any outcome, or the time is over."""
        if self.done or self.origin.forked:
            self.check_not_inherited()
            return
        until = math.inf if timeout_s is None else time.monotonic() + timeout_s
        if self.constraints.notimode:
            polling.poll(lambda: self.done, self.constraints.priority, until)
        asleep = threading.Lock()
        asleep.acquire()
        self.on_done(wake := lambda _: asleep.release())
        left_s = -1 if timeout_s is None else max(until - time.monotonic(), 0)
        if not asleep.acquire(timeout=min(left_s, threading.TIMEOUT_MAX)):
            with contextlib.suppress(ValueError):
                self._listeners.remove(wake)

    def on_done(self, listener: Callable[[PendingRequest], object]) -> None:
        """Call ``listener(request)`` on the thread that delivers results. So it must not wait."""
        self._listeners.append(listener)
        if self.done:
            self._tell_listeners()

    def _tell_listeners(self) -> None:
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # Another thread has taken the last.
                return
            try:
                listener(self)
            except Exception:  # It must not end the thread that delivers every result.
                log.exception("a request's listener raised an exception")
