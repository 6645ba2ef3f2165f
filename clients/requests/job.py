"""The public future of a request, and the record from which it reads the request's status."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport import polling
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import RequestStatus


class Progress:
    """How far a request has got, which is all that is needed to show its status or cancel it.

    ``PendingRequest`` writes this record and its ``Job`` reads it. So the job needs no reference
    back, which would be a cycle and keep results alive until the next garbage collection.
    """

    withdraw: Callable[[], None] | None = None
    """Cancels the request while it waits in a stream, unsent."""
    connection: Connection | None = None
    """Where the request is open. It is ``None`` before it is sent and after it has ended."""
    slot: int | None = None
    """Its place in the connection's status table. It stays ``None`` if it is never sent."""
    outcome = RequestStatus.PENDING

    def __init__(self, request: PreparedRequest) -> None:
        self.id = request.id
        self.endpoint = request.model.endpoint
        self.constraints = request.constraints

    def ask_to_cancel(self) -> None:
        if withdraw := self.withdraw:
            withdraw()
        if (connection := self.connection) and self.outcome is RequestStatus.PENDING:
            connection.cancel(self.id)


class Job(Future[Result]):
    """A submitted request. ``tag`` is whatever the caller gave to ``submit``."""

    def __init__(self, progress: Progress, tag: Any = None) -> None:
        super().__init__()
        self.id = progress.id
        self.tag = tag
        self._progress = progress

    @property
    def status(self) -> RequestStatus:
        """Where the request is just now. Reading it sends no message to the daemon."""
        self._progress.endpoint.check_not_forked()
        connection, slot = self._progress.connection, self._progress.slot
        shown = RequestStatus.PENDING
        if connection is not None and slot is not None:
            shown = connection.status_table[slot]
        return self._progress.outcome if self.done() else shown

    def running(self) -> bool:
        """Whether it has started and not ended, even if it is suspended just now."""
        return self.status in (RequestStatus.RUNNING, RequestStatus.PAUSED)

    def cancel(self) -> bool:
        """Cancel the request, even if it is running, and wait for its outcome.

        Returns true if the cancellation came before any other outcome.
        """
        self._progress.endpoint.check_not_forked()
        self._progress.ask_to_cancel()
        with contextlib.suppress(CancelledError):
            self.exception()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Result:
        return super().result(self._poll(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._poll(timeout))

    def add_done_callback(self, fn: Callable[[Job], object]) -> None:
        """Run ``fn(job)`` on the client's callback thread, or at once if the job is done."""
        endpoint = self._progress.endpoint
        endpoint.check_not_forked()
        callback: Any = fn if self.done() else partial(endpoint.callbacks.post, fn)
        super().add_done_callback(callback)

    def __repr__(self) -> str:
        status = "inherited" if self._progress.endpoint.forked else self.status.name
        return f"<Job {self.id} {status}>"

    def _invoke_callbacks(self) -> None:
        """Run the callbacks and then drop them, since one that refers to the job is a cycle."""
        super()._invoke_callbacks()  # type: ignore[misc]
        self._done_callbacks.clear()  # type: ignore[attr-defined]

    def _poll(self, timeout: float | None) -> float | None:
        """Poll for the outcome if the request asks for it. Returns what is left of the timeout."""
        progress = self._progress
        progress.endpoint.check_not_forked()
        if not progress.constraints.notimode:
            return timeout
        until = math.inf if timeout is None else time.monotonic() + timeout
        polling.poll(self.done, progress.constraints.priority, until)
        return None if timeout is None else until - time.monotonic()
