"""The asyncio interface's paths for loops: bound requests, streams and bursts."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from trilane.clients.aio import job as async_job
from trilane.clients.aio.job import Job, settled, stop
from trilane.clients.base import BurstHandle, RequestHandle
from trilane.clients.requests import job as jobs
from trilane.clients.requests.burst import BurstDriver, Steps
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.result import Result
from trilane.runtime.constraints import Overrides

_T = TypeVar("_T")


class Request(RequestHandle):
    """As ``trilane.Request``."""

    async def run(self, **constraints: Unpack[Overrides]) -> Result:
        return await async_job.run(self._call(constraints))

    def submit(
        self,
        *,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        return async_job.submit(self._call(constraints), tag, callback)

    async def close(self) -> None:
        self._placement = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Stream:
    """As ``trilane.Stream``. ``await push(...)`` gives a job, which is awaited in its turn."""

    def __init__(self, frames: FrameQueue, callback: Callable[[Job], object] | None) -> None:
        self._frames, self._callback = frames, jobs.check_callback(callback)
        self._pushing = asyncio.Lock()
        self.mode = frames.mode

    async def push(self, *inputs: Any, tag: Any = None) -> Job:
        async with self._pushing:
            prepared = self._frames.check(inputs)
            while ahead := self._frames.make_room():
                await settled(ahead)
            job = Job(jobs.Job(prepared, tag))
            if self._callback is not None:
                job.add_done_callback(self._callback)
            await async_job.sending(job._job, prepared, partial(self._frames.take, job._job))
        return job

    async def close(self) -> None:
        async with self._pushing:
            open_jobs = self._frames.close()
        for job in open_jobs:
            await settled(job)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await (stop(self._frames.close()[::-1]) if error_type else self.close())


class Burst(BurstHandle):
    """As ``trilane.Burst``. It opens with ``async with`` or ``await``; only its worker polls."""

    def __init__(self, driver: BurstDriver, open_timeout_ms: float | None) -> None:
        super().__init__(driver)
        self._lock = asyncio.Lock()
        self._open_timeout_ms = open_timeout_ms

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def run(self, *inputs: Any) -> Result:
        return await self._drive(self._driver.running(inputs))

    async def wait(self, wait_ms: float | None = None) -> Result | None:
        return await self._drive(self._awaiting(wait_ms))

    async def close(self) -> None:
        if job := self._driver.close():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(settled(job), self._CLOSING_S)
            await stop([job])

    async def __aenter__(self) -> Self:
        await self._drive(self._opening(self._open_timeout_ms))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _drive(self, steps: Steps[_T]) -> _T:
        async with self._lock:
            try:
                until = next(steps)
                while True:
                    until = steps.send(await self._sleep(until))
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            except asyncio.CancelledError:
                await stop([job] if (job := self._driver.abandon()) else [])
                raise

    async def _sleep(self, until: float) -> bool:
        loop, rung = asyncio.get_running_loop(), asyncio.Event()
        for fd in self._driver.descriptors:
            loop.add_reader(fd, rung.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if until == math.inf else until - time.monotonic()):
                    await rung.wait()
        finally:
            for fd in self._driver.descriptors:
                loop.remove_reader(fd)
        return rung.is_set()
