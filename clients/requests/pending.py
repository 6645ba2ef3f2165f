"""A request that is under way while its caller does something else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from trilane.clients.memory.pool import PoolBusyError
from trilane.clients.requests.job import Job, Progress
from trilane.clients.requests.prepared import PreparedRequest
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import (
    InvalidDataError,
    RequestTimeoutError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.protocol.client import Failure, Outcome, Submit
from trilane.runtime.system.shm import Fd


class PendingRequest:
    """The machinery behind a ``Job``: it sends the request, and completes the job with its outcome.

    ``start`` is ``stage`` followed by ``send``. ``settle`` ends the request, and is called once.
    """

    overloaded = False
    """Whether it was refused for a load that will pass, so that it is worth sending again."""

    def __init__(self, prepared: PreparedRequest, tag: Any = None) -> None:
        self.prepared = prepared
        self.progress = Progress(prepared)
        self.job = Job(self.progress, tag)

    def start(self) -> Job:
        if self.stage():
            self.send()
        return self.job

    def stage(self) -> Submit | None:
        """Copy the inputs, and return the message to send. A failure ends the request instead.

        An input whose values do not fit is a bad argument, and so is raised.
        """
        try:
            connection, pool = self.progress.endpoint.connection_and_pool()
            self._staged = connection, self.prepared.stage(connection, pool)
            return self._staged[1]
        except CancelledError:
            self.settle(Outcome(self.job.id, RequestStatus.CANCELLED), None)
        except BaseException as error:
            if isinstance(error, InvalidDataError) or not isinstance(error, TrilaneError):
                self.prepared.release()
                raise
            self.refuse(error)
        return None

    def send(self) -> None:
        connection, submit = self._staged
        del self._staged
        try:
            self.progress.connection = connection
            submit.slot = self.progress.slot = connection.status_table.take_slot()
            connection.submit(submit, self.settle)
        except TrilaneError as error:
            self.refuse(error)

    def refuse(self, error: TrilaneError) -> None:
        """End a request that could not be sent, with this error."""
        status = RequestStatus.FAILED
        if isinstance(error, ResourceExhaustedError):
            status = RequestStatus.REJECTED
        elif isinstance(error, RequestTimeoutError):
            status = RequestStatus.TIMED_OUT
        overloaded = isinstance(error, PoolBusyError)
        self.settle(Outcome(self.job.id, status, Failure.of(error), overloaded), None)

    def settle(self, outcome: Outcome, spill: Fd | None) -> None:
        """Free the request's shared memory, and complete the job."""
        prepared, progress, job = self.prepared, self.progress, self.job
        del self.prepared  # or a job that is kept would keep its model loaded
        progress.outcome, progress.withdraw = outcome.status, None
        try:
            try:
                result = prepared.conclude(outcome, spill)
            finally:
                prepared.release()
                self.overloaded = outcome.overloaded
        except CancelledError:
            Future.cancel(job)
            job.set_running_or_notify_cancel()  # which is what wakes concurrent.futures.wait
        except Exception as error:
            if outcome.status is RequestStatus.FINISHED:
                progress.outcome = RequestStatus.FAILED
            job.set_exception(error.with_traceback(None))
        else:
            job.set_result(result)
        connection, progress.connection = progress.connection, None
        if connection is not None and progress.slot is not None:
            connection.status_table.give_back(progress.slot)

    def ask_to_cancel(self) -> None:
        """Ask for the request to be cancelled, without waiting for its outcome."""
        self.progress.ask_to_cancel()

    def wait(self, timeout_s: float | None = None) -> None:
        """Block until the request has any outcome, or the time is over."""
        with contextlib.suppress(CancelledError, TimeoutError):
            self.job.exception(timeout_s)

    def on_done(self, fn: Callable[[Job], object]) -> None:
        """Call ``fn(job)`` on the thread that delivers results. It must therefore not wait."""
        Future.add_done_callback(self.job, fn)  # type: ignore[arg-type]
