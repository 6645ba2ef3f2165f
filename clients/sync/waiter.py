"""Waiting by blocking the caller's thread, and the fast path of a blocking ``run``."""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from trilane.clients.requests.job import Job
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Callback, Readable, Waiter
from trilane.clients.result import Result
from trilane.runtime.system import linux

_T = TypeVar("_T")

_LONGEST_POLL_S = 86400


class _BlockingWaiter(Waiter[Job]):
    """Its coroutines block, and never suspend."""

    interruption = BaseException  # Ctrl-C, or whatever a signal handler raises

    def job_for(self, request: PendingRequest, tag: Any, callback: Callback[Job]) -> Job:
        job = Job(request, tag)
        if callback is not None:
            job.add_done_callback(callback)
        return job

    async def copy(self, request: PendingRequest, send: Callable[[], object]) -> None:
        send()

    async def wait(self, request: PendingRequest, timeout_s: float | None = None) -> None:
        request.wait(timeout_s)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def watch(self, descriptors: Sequence[int], polls: bool) -> Readable:
        poller = select.poll()
        for fd in descriptors:
            poller.register(fd, select.POLLIN)

        async def readable(until: float) -> bool:
            while not poller.poll(0 if polls else _ms_until(until)):
                if time.monotonic() >= until:
                    return False
                linux.yield_core()
            return True

        return readable


WAITER = _BlockingWaiter()


def complete(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine that awaits nothing but ``WAITER``, and return its value."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("code that both clients share may await only its Waiter")


def run(prepared: PreparedRequest) -> Result:
    """Run a request and wait for its result, on a direct connection unless none is free."""
    connection, pool = prepared.model.endpoint.connection_and_pool()
    direct = connection.direct_connections.take()
    if direct is None:
        request = PendingRequest(prepared)
        request.start()
        return complete(WAITER.result(request))
    try:
        try:
            message = prepared.stage(connection, pool)
        except BaseException:
            connection.direct_connections.give_back(direct)
            raise
        return prepared.conclude(*connection.exchange(direct, message, prepared.constraints))
    finally:
        prepared.release()


def _ms_until(until: float) -> float:
    return min(max(until - time.monotonic(), 0), _LONGEST_POLL_S) * 1000
