"""One step of a session, which tells its queue how it has ended."""

from __future__ import annotations

from concurrent.futures import CancelledError
from typing import Protocol

from trilane.clients.memory.pool import Pool
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.sessions.memory import Arrangement
from trilane.clients.sessions.view import SessionView
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import (
    OperationFailedError,
    RequestTimeoutError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import Outcome, Submit
from trilane.runtime.protocol.records import Output
from trilane.runtime.system.shm import Fd

_FINISHED = RequestStatus.FINISHED


class _Queue(Protocol):
    def succeed(self, step: Step, outputs: tuple[Output, ...], spill: Fd | None) -> None: ...
    def leave(self, step: Step) -> None: ...


class Step(PreparedRequest):
    """A request on a session's other tensors. The state is added when its turn comes."""

    model: SessionView
    queue: _Queue
    request: PendingRequest | None = None
    """One that its caller runs on a direct connection has none."""
    connection: Connection
    message: Submit | None = None
    """Its message, while it has copied its inputs and waits for its turn."""
    is_awaited = False
    """Whether a caller in ``run`` must have its result before the state may change."""
    is_in_daemon = is_dropped = False
    then_resets = False
    after: Arrangement | None = None
    """The state that it leaves, once it has succeeded."""
    error: Exception | None = None
    """Why it has failed, or will not be sent. It is ``None`` for one that is cancelled."""
    kept: Arrangement | None = None
    """The state that its worker may still use, if the queue has given up on its outcome."""

    def stage(self, connection: Connection, pool: Pool) -> Submit:
        self.connection = connection
        return super().stage(connection, pool)

    def conclude(self, outcome: Outcome, spill: Fd | None) -> Result:
        outputs, self.is_in_daemon = outcome.outputs, False
        try:
            if outcome.status is _FINISHED:
                outcome.outputs = self.model.plain_of(outputs)
            result = super().conclude(outcome, spill)
            self.queue.succeed(self, self.model.state_of(outputs), spill)
        except Exception as error:
            self.error = None if isinstance(error, CancelledError) else error
            raise
        return result

    def release(self) -> None:
        super().release()
        if self.after is None or not self.is_awaited:
            self.queue.leave(self)
        self.kept = None

    def end_unsent(self) -> None:
        assert self.request is not None
        if isinstance(self.error, TrilaneError):
            self.request.refuse(self.error)
        else:
            self.request.settle(Outcome(self.id, RequestStatus.CANCELLED), None)

    def timed_out(self) -> TrilaneError:
        return RequestTimeoutError(
            f"step {self.id} on {self.model.name!r} missed its timeout of "
            f"{self.constraints.timeout_ms:g} ms while it waited for the steps before it."
        )

    def error_behind(self, failed: Step) -> TrilaneError | None:
        """Return this step's error for waiting behind one that has not succeeded."""
        if not self.model.endpoint.usable:
            return None  # Closing a client cancels all its requests.
        why = "was cancelled." if failed.error is None else f"failed: {failed.error}"
        is_gone = isinstance(failed.error, UnavailableError)
        return (UnavailableError if is_gone else OperationFailedError)(
            f"step {self.id} on {self.model.name!r} did not run, since step {failed.id} before it "
            f"{why}"
        )
