"""The blocking interface's paths for loops: bound requests, streams and bursts."""

from __future__ import annotations

import select
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar, Unpack

from trilane.clients.base import BurstHandle, RequestHandle
from trilane.clients.requests import job as jobs
from trilane.clients.requests.burst import BurstDriver, Steps
from trilane.clients.requests.job import Job
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.result import Result
from trilane.clients.transport.connection import OUTCOME_WAIT_S
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import TrilaneError
from trilane.runtime.system import linux

_T = TypeVar("_T")

_LONGEST_POLL_S = 86400


class Request(RequestHandle):
    """A request that is bound to its buffers, from ``model.request``. Results alias them."""

    def run(self, **constraints: Unpack[Overrides]) -> Result:
        return jobs.run(self._call(constraints))

    def submit(
        self,
        *,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        return jobs.submit(self._call(constraints), tag, jobs.check_callback(callback))

    def close(self) -> None:
        """Let go of the buffers. What is open still finishes."""
        self._placement = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream:
    """Frames for a model that may be slower than they come, from ``model.stream``."""

    def __init__(self, frames: FrameQueue, callback: Callable[[Job], object] | None) -> None:
        self._frames, self._callback = frames, jobs.check_callback(callback)
        self._pushing = threading.Lock()
        self.mode = frames.mode

    def push(self, *inputs: Any, tag: Any = None) -> Job:
        """Give a frame, whose plain arrays have been copied when this returns."""
        with self._pushing:
            prepared = self._frames.check(inputs)
            while ahead := self._frames.make_room():
                ahead._wait(None)
            job = Job(prepared, tag)
            if self._callback is not None:
                job._call_back(self._callback)
            self._frames.take(job, prepared)
        return job

    def close(self) -> None:
        """Take no more frames, and wait for those that are open."""
        with self._pushing:
            open_jobs = self._frames.close()
        for job in open_jobs:
            job._wait(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for job in reversed(self._frames.close() if error_type else []):
            job._ask_to_cancel()
        self.close()


class Burst(BurstHandle):
    """A core and a worker of one's own, rung directly. From ``model.burst``."""

    def __init__(self, driver: BurstDriver, open_timeout_ms: float | None) -> None:
        super().__init__(driver)
        self._lock = threading.Lock()
        self._poller = select.poll()
        for fd in driver.descriptors:
            self._poller.register(fd, select.POLLIN)
        self._drive(self._opening(open_timeout_ms))

    def run(self, *inputs: Any) -> Result:
        """Copy the inputs in, or with none take ``inputs`` as they are; ring, and wait."""
        return self._drive(self._driver.running(inputs))

    def wait(self, wait_ms: float | None = None) -> Result | None:
        """The result of a run that ``ring_fd`` was rung for. ``None`` if none came in that time."""
        return self._drive(self._awaiting(wait_ms))

    def close(self) -> None:
        """Give the core back."""
        if job := self._driver.close():
            job._wait(self._CLOSING_S)
            job.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drive(self, steps: Steps[_T]) -> _T:
        with self._lock:
            try:
                until = next(steps)
                while True:
                    until = steps.send(self._sleep_or_poll(until))
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            except TrilaneError:
                raise
            except BaseException:  # such as Ctrl-C, which may leave a run going
                if job := self._driver.abandon():
                    job._wait(OUTCOME_WAIT_S)
                raise

    def _sleep_or_poll(self, until: float) -> bool:
        poll, polls = self._poller.poll, self._driver.polls
        while not poll(0 if polls else _ms_until(until)):
            if time.monotonic() >= until:
                return False
            linux.yield_core()
        return True


def _ms_until(until: float) -> float:
    return min(max(until - time.monotonic(), 0), _LONGEST_POLL_S) * 1000
