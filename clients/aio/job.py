"""Waiting for a job from an event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

from trilane.clients.requests import job as jobs
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport import polling
from trilane.clients.transport.connection import OUTCOME_WAIT_S
from trilane.runtime.constraints import NotiMode, RequestStatus

_LONG_COPY_BYTES = 2**20


def _when_done(job: jobs.Job, callback: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()

    def hand_over(_: jobs.Job) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(callback)

    job._on_done(hand_over)


async def settled(job: jobs.Job) -> None:
    """Wait for any outcome."""
    job._check_process()
    if job._constraints.notimode is NotiMode.POLLING:
        while not job.done() and polling.poll_once(job._constraints.priority):
            await asyncio.sleep(0)
    if not job.done():
        done = asyncio.Event()
        _when_done(job, done.set)
        await done.wait()


async def stop(open_jobs: Sequence[jobs.Job]) -> None:
    """Cancel jobs and wait for their verdicts, after which their buffers are the caller's again."""
    for job in open_jobs:
        job._ask_to_cancel()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(OUTCOME_WAIT_S):
            for job in open_jobs:
                await settled(job)


class Job:
    """A submitted request. Awaiting it gives its ``Result``.

    If the request was cancelled but the awaiting task was not, that raises
    ``concurrent.futures.CancelledError``, which is an ordinary exception.
    """

    def __init__(self, job: jobs.Job) -> None:
        self._job = job
        self.id = job.id
        self.tag = job.tag

    @property
    def status(self) -> RequestStatus:
        return self._job.status

    def done(self) -> bool:
        return self._job.done()

    def cancelled(self) -> bool:
        return self._job.cancelled()

    def result(self) -> Result:
        """The result, or the error, of a job that is done."""
        return self._finished().result()

    def exception(self) -> BaseException | None:
        return self._finished().exception()

    def add_done_callback(self, fn: Callable[[Job], object]) -> None:
        """``fn(job)`` will run on the present event loop."""
        _when_done(self._job, lambda: fn(self))

    async def cancel(self) -> bool:
        """Stop the request, wherever it is. True if that came before any other outcome."""
        self._job._ask_to_cancel()
        await settled(self._job)
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._outcome().__await__()

    def __repr__(self) -> str:
        return repr(self._job)

    async def _outcome(self) -> Result:
        try:
            await settled(self._job)
        except asyncio.CancelledError:
            await stop([self._job])
            raise
        return self._job.result()

    def _finished(self) -> jobs.Job:
        if not self.done():
            raise asyncio.InvalidStateError(f"{self!r} is not done. Await it first.")
        return self._job


def submit(prepared: PreparedRequest, tag: Any, callback: Callable[[Job], object] | None) -> Job:
    jobs.check_callback(callback)
    job = Job(jobs.submit(prepared, tag))
    if callback is not None:
        job.add_done_callback(callback)
    return job


async def run(prepared: PreparedRequest) -> Result:
    job = jobs.Job(prepared)
    await sending(job, prepared, job._start)
    return await Job(job)


async def sending(
    job: jobs.Job, prepared: PreparedRequest, send: Callable[[PreparedRequest], None]
) -> None:
    try:
        await copying(prepared, send)
    except asyncio.CancelledError:
        await stop([job])
        raise


async def copying(prepared: PreparedRequest, send: Callable[[PreparedRequest], None]) -> None:
    """Even if the task is cancelled the call is sent first, so that there is a request to stop."""
    if prepared.bytes_to_copy < _LONG_COPY_BYTES:
        send(prepared)
        return
    sent = asyncio.get_running_loop().run_in_executor(None, send, prepared)
    try:
        await asyncio.shield(sent)
    except asyncio.CancelledError:
        await sent
        raise
