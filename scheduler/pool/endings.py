"""How the end of a worker's run, or of the worker, is told to the policy."""

from __future__ import annotations

from trilane.runtime.errors import OperationFailedError
from trilane.runtime.protocol.records import Failure
from trilane.scheduler.policy.events import Failed, Finished, Request
from trilane.scheduler.pool.events import Died, Done


def ending_of(request: Request, done: Done) -> Finished | Failed:
    if done.failure is None:
        return Finished(request.id, done.delivered)
    return Failed(request.id, done.failure)


def crash_of(request: Request, died: Died) -> Failed:
    error = OperationFailedError(f"the worker for {request.model_name!r} {died.cause}.")
    return Failed(request.id, Failure.of(error), is_crash=True)
