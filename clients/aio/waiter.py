"""Waiting on an event loop: for a request, whose ``Job`` is awaitable, and for a thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Callback, Readable, Waiter
from trilane.clients.result import Result
from trilane.clients.transport import polling
from trilane.clients.transport.abandonment import ABANDONED
from trilane.runtime.constraints import NotiMode, RequestStatus

_T = TypeVar("_T")

_LONG_COPY_BYTES = 2**20


class Job:
    """A submitted request. Awaiting it gives its ``Result``.

    If the request was cancelled but the awaiting task was not, that raises
    ``concurrent.futures.CancelledError``, which is an ordinary exception.
    """

    def __init__(self, request: PendingRequest, tag: Any = None) -> None:
        self.id = request.id
        self.tag = tag
        self._request = request
        request.shows_status = True

    @property
    def status(self) -> RequestStatus:
        shown = self._request.status
        return self._request.outcome if self.done() else shown

    def done(self) -> bool:
        return self._request.value is not None

    def cancelled(self) -> bool:
        return isinstance(self._request.value, CancelledError)

    def result(self) -> Result:
        """Return the result, or raise the error, of a job that is done."""
        self._check_done()
        return self._request.result()

    def exception(self) -> BaseException | None:
        self._check_done()
        if isinstance(value := self._request.value, CancelledError):
            raise value
        return None if isinstance(value, Result) else value

    def add_done_callback(self, fn: Callable[[Job], object]) -> None:
        """Have ``fn(job)`` run on the present event loop, once the job is done."""
        self._request.check_not_inherited()
        _when_done(self._request, lambda: fn(self))

    async def cancel(self) -> bool:
        """Cancel the request, even if it is running, and wait for its outcome.

        Returns true if the cancellation came before any other outcome.
        """
        self._request.ask_to_cancel()
        await WAITER.wait(self._request)
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        return WAITER.result(self._request).__await__()

    def __repr__(self) -> str:
        status = "inherited" if self._request.is_inherited else self.status.name
        return f"<Job {self.id} {status}>"

    def _check_done(self) -> None:
        self._request.check_not_inherited()
        if not self.done():
            raise asyncio.InvalidStateError(f"{self!r} is not done. Await it first.")


class _AsyncioWaiter(Waiter[Job]):
    """Its coroutines suspend, so that other tasks run meanwhile."""

    interruption = asyncio.CancelledError

    def job_for(self, request: PendingRequest, tag: Any, callback: Callback[Job]) -> Job:
        job = Job(request, tag)
        if callback is not None:
            job.add_done_callback(callback)
        return job

    async def copy(self, request: PendingRequest, send: Callable[[], object]) -> None:
        """Make a long copy on a thread. If the task is cancelled, it stops at its next piece.

        If no thread has come free by then, or by the deadline, ``send`` is called here, where it
        has at most one piece to copy.
        """
        prepared, claim = request.prepared, threading.Lock()
        if prepared.bytes_to_copy < _LONG_COPY_BYTES:
            send()
            return
        sent = asyncio.get_running_loop().run_in_executor(
            None, lambda: claim.acquire(blocking=False) and send()
        )
        try:
            await _at_most(prepared.deadline - time.monotonic(), asyncio.wait([sent]))
            if claim.acquire(blocking=False):
                send()
            else:
                await asyncio.shield(sent)
        except asyncio.CancelledError:
            prepared.cancelled = True
            if claim.acquire(blocking=False):
                send()
            elif await _outlast_cancellations(sent):
                raise  # `send` has raised, so there is no request.
            await self.cancel([request])
            raise

    async def wait(self, request: PendingRequest, timeout_s: float | None = None) -> None:
        if timeout_s is not None:
            await _at_most(timeout_s, self.wait(request))
            return
        constraints = request.constraints
        if request.origin.forked:
            request.check_not_inherited()
            return
        if constraints.notimode is NotiMode.POLLING:
            while not request.done and polling.poll_once(constraints.priority):
                await asyncio.sleep(0)
        if not request.done:
            done = asyncio.Event()
            _when_done(request, done.set)
            await done.wait()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def watch(self, descriptors: Sequence[int], polls: bool) -> Readable:
        return partial(_readable, descriptors)


WAITER = _AsyncioWaiter()


async def run(prepared: PreparedRequest) -> Result:
    """Run a request and wait for its result."""
    request = PendingRequest(prepared)
    await WAITER.copy(request, request.start)
    return await WAITER.result(request)


async def in_thread(function: Callable[[], _T]) -> _T:
    """Call ``function`` on a thread, and end its waits if the task is cancelled.

    Whatever it returns after that is dropped, which releases a client, a model or a buffer. So
    this function keeps no reference to the result, not even through its future.
    """
    abandoned, context = Future[None](), contextvars.copy_context()
    context.run(ABANDONED.set, abandoned)
    try:
        return await asyncio.get_running_loop().run_in_executor(None, context.run, function)
    finally:
        abandoned.set_result(None)


async def finish_in_thread(function: Callable[[], None]) -> None:
    """Call ``function`` on a thread, even if the task is cancelled before a thread is free."""
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, function))


def _when_done(request: PendingRequest, callback: Callable[[], object]) -> None:
    """Have the present event loop call ``callback`` once the request has an outcome."""
    loop = asyncio.get_running_loop()

    def hand_over(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(callback)

    request.on_done(hand_over)


async def _outlast_cancellations(future: asyncio.Future[Any]) -> BaseException | None:
    """Wait for a future however often the task is cancelled, and return its error if any."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    return future.exception()


async def _at_most(seconds: float, wait: Awaitable[object]) -> None:
    """Await ``wait``, but give up quietly after so many seconds."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await wait


async def _readable(descriptors: Sequence[int], until: float) -> bool:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    for fd in descriptors:
        loop.add_reader(fd, readable.set)
    try:
        await _at_most(until - time.monotonic(), readable.wait())
    finally:
        for fd in descriptors:
            loop.remove_reader(fd)
    return readable.is_set()
