"""The public future of a request."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from trilane.clients.requests.pending import PendingRequest
from trilane.clients.result import Result
from trilane.runtime.constraints import RequestStatus


class Job(Future[Result]):
    """A submitted request. ``tag`` is whatever the caller gave to ``submit``."""

    def __init__(self, request: PendingRequest, tag: Any = None) -> None:
        super().__init__()
        self.id = request.id
        self.tag = tag
        self._request = request
        request.shows_status = True
        request.on_done(self._complete)

    @property
    def status(self) -> RequestStatus:
        """Where the request is just now. Reading it sends no message to the daemon."""
        shown = self._request.status
        return self._request.outcome if self.done() else shown

    def running(self) -> bool:
        """Whether it has started and not ended, even if it is suspended just now."""
        return self.status in (RequestStatus.RUNNING, RequestStatus.PAUSED)

    def cancel(self) -> bool:
        """Cancel the request, even if it is running, and wait for its outcome.

        Returns true if the cancellation came before any other outcome.
        """
        self._request.ask_to_cancel()
        with contextlib.suppress(CancelledError):
            self.exception()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Result:
        self._request.wait(timeout)
        value = self._request.value
        return value if self._request.done and type(value) is Result else super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._request.wait(timeout)
        return super().exception(0)

    def add_done_callback(self, fn: Callable[[Job], object]) -> None:
        """Run ``fn(job)`` on the client's callback thread, or at once if the job is done."""
        endpoint = self._request.endpoint
        self._request.check_not_inherited()
        callback: Any = fn if self.done() else partial(endpoint.callbacks.post, fn)
        super().add_done_callback(callback)

    def __repr__(self) -> str:
        status = "inherited" if self._request.is_inherited else self.status.name
        return f"<Job {self.id} {status}>"

    def _invoke_callbacks(self) -> None:
        """Run the callbacks and then drop them, since one that refers to the job is a cycle."""
        super()._invoke_callbacks()  # type: ignore[misc]
        self._done_callbacks.clear()  # type: ignore[attr-defined]

    def _complete(self, request: PendingRequest) -> None:
        if isinstance(value := request.value, Result):
            self.set_result(value)
        elif isinstance(value, CancelledError):
            Future.cancel(self)
            self.set_running_or_notify_cancel()  # which is what wakes concurrent.futures.wait
        else:
            self.set_exception(value)
