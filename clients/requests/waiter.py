"""How the code that both clients share waits: by blocking, or on an event loop.

What has to wait is written once, as a coroutine that awaits nothing but a ``Waiter``. The asyncio
client awaits that coroutine. The blocking client's waiter blocks instead of suspending, so there
one ``send`` runs the coroutine to its end, with no event loop; see ``sync.waiter.complete``.
"""

from __future__ import annotations

import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport.connection import OUTCOME_WAIT_S
from trilane.runtime.errors import InvalidArgumentError

JobT = TypeVar("JobT")
Callback: TypeAlias = Callable[[JobT], object] | None
Readable: TypeAlias = Callable[[float], Awaitable[bool]]
"""Waits for a descriptor until a time on the monotonic clock, and says whether one is readable."""


class Waiter(ABC, Generic[JobT]):
    """All that differs between the two clients: how they wait, and their class of job."""

    interruption: type[BaseException]
    """What ends a wait early, such as Ctrl-C or a task's cancellation."""

    @abstractmethod
    def job_for(self, request: PendingRequest, tag: Any, callback: Callback[JobT]) -> JobT:
        """Return the job that the caller gets, with the callback added if there is one."""

    @abstractmethod
    async def copy(self, request: PendingRequest, send: Callable[[], object]) -> None:
        """Call ``send``, which copies the request's inputs and so may take long."""

    @abstractmethod
    async def wait(self, request: PendingRequest, timeout_s: float | None = None) -> None:
        """Wait until the request has any outcome, or the time is over."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def watch(self, descriptors: Sequence[int], polls: bool) -> Readable:
        """Return a function that waits for these descriptors. ``polls`` asks it to stay awake."""

    def submit(self, prepared: PreparedRequest, tag: Any, callback: Callback[JobT]) -> JobT:
        check_callback(callback)
        request = PendingRequest(prepared)
        job = self.job_for(request, tag, callback)
        request.start()
        return job

    async def result(self, request: PendingRequest) -> Result:
        """Wait for the request's result. If the wait is interrupted, the request is cancelled."""
        try:
            await self.wait(request)
        except self.interruption:
            await self.cancel([request])
            raise
        return request.result()

    async def cancel(self, requests: Sequence[PendingRequest]) -> None:
        """Cancel requests, and wait for their outcomes, after which no worker uses their buffers.

        Give the oldest first. The newest is cancelled first, so that none starts in place of
        another. A daemon that does not answer is given up on after ``OUTCOME_WAIT_S``.
        """
        for request in reversed(requests):
            request.ask_to_cancel()
        give_up_at = time.monotonic() + OUTCOME_WAIT_S
        for request in requests:
            await self.wait(request, give_up_at - time.monotonic())


def check_callback(callback: object) -> None:
    if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
        raise InvalidArgumentError(
            f"callback must be a plain function that takes the job, got {callback!r}."
        )
