"""The public classes of the asyncio interface. Calls that block are made on a thread."""

from __future__ import annotations

import asyncio
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
)
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, Unpack, overload

from trilane.clients.aio.waiter import WAITER, Job, finish_in_thread, in_thread, run
from trilane.clients.base import (
    BlockingCalls,
    BurstHandle,
    ClientHandle,
    ModelHandle,
    RequestHandle,
    StreamHandle,
)
from trilane.clients.closing import AsyncClosing
from trilane.clients.requests.arguments import Out
from trilane.clients.requests.burst import BurstDriver
from trilane.clients.requests.generation import Generation
from trilane.clients.requests.map_window import MapWindow
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.profile import ProfileRequest
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.result import Result
from trilane.clients.sessions.handle import SessionHandle
from trilane.clients.transport import endpoint
from trilane.runtime.config.address import PathLike
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.reports import Profile

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MAP_TURN_S = 0.0002


class Connecting:
    """A connection that is yet to be made. ``async with`` or ``await`` gives its ``Client``."""

    def __init__(self, make: Callable[[], endpoint.Endpoint]) -> None:
        self._make = make

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        self._client = Client(await in_thread(self._make))
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect(
    address: PathLike | None = None,
    *,
    name: str | None = None,
    priority: Priority | str = Priority.MID,
    wait_ms: float | None = 0,
) -> Connecting:
    """Connect to a daemon, with ``async with`` or ``await``. See ``trilane.connect``."""
    return Connecting(partial(endpoint.connect, address, name, priority, wait_ms))


def embedded(
    *, name: str | None = None, priority: Priority | str = Priority.MID, **settings: object
) -> Connecting:
    """Start a private daemon, with ``async with`` or ``await``. See ``trilane.embedded``."""
    return Connecting(partial(endpoint.embed, name, priority, settings))


class Request(RequestHandle[Job], AsyncClosing):
    """The asyncio form of ``trilane.Request``."""

    _waiter = WAITER

    async def run(self, **constraints: Unpack[Overrides]) -> Result:
        return await run(self._prepare(constraints))

    async def close(self) -> None:
        self._placement = None


class Session(SessionHandle[Job], AsyncClosing):
    """The asyncio form of ``trilane.Session``. Awaiting it, as one does a burst, gives itself."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def run(self, *inputs: Any, out: Out = None, **constraints: Unpack[Overrides]) -> Result:
        return await self._steps.run(self._steps.prepare(inputs, out, constraints))

    async def reset(self) -> None:
        await self._steps.reset()

    async def close(self) -> None:
        await self._steps.close()

    async def __aexit__(self, *error: object) -> None:
        await self._steps.close(cancelling=error[0] is not None)


class Stream(StreamHandle[Job], AsyncClosing):
    """The asyncio form of ``trilane.Stream``. ``await push(...)`` gives a job to await in turn."""

    def __init__(self, frames: FrameQueue[Job]) -> None:
        super().__init__(frames)
        self._pushing = asyncio.Lock()

    async def push(self, *inputs: Any, tag: Any = None) -> Job:
        self._frames.origin.check("stream")
        async with self._pushing:
            return await self._frames.push(inputs, tag)

    async def close(self) -> None:
        if self._frames.origin.forked:  # The task that holds the lock may be the parent's.
            return
        async with self._pushing:
            requests = self._frames.close()
        for request in requests:
            await WAITER.wait(request)

    async def __aexit__(self, *error: object) -> None:
        await (WAITER.cancel(self._frames.close()) if error[0] else self.close())


class Burst(BurstHandle, AsyncClosing):
    """The asyncio form of ``trilane.Burst``, which opens with ``async with`` or ``await``.

    With POLLING only its worker stays awake, and not the event loop.
    """

    def __init__(self, driver: BurstDriver, open_timeout_ms: float | None) -> None:
        self._driver, self._lock = driver, asyncio.Lock()
        self._open_timeout_ms = open_timeout_ms

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def run(self, *inputs: Any) -> Result:
        self._driver.origin.check("burst")
        async with self._lock:
            return await self._driver.run(inputs)

    async def wait(self, wait_ms: float | None = None) -> Result | None:
        self._driver.origin.check("burst")
        async with self._lock:
            return await self._driver.wait(wait_ms)

    async def close(self) -> None:
        await self._driver.close()

    async def __aenter__(self) -> Self:
        self._driver.origin.check("burst")
        async with self._lock:
            await self._driver.open(self._open_timeout_ms)
        return self


class Results(AsyncIterator[Result], AsyncClosing):
    """The results of ``model.generate``. Closing or dropping this cancels the request."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    async def __anext__(self) -> Result:
        if (result := await self._generation.next()) is None:
            raise StopAsyncIteration
        return result

    async def close(self) -> None:
        await self._generation.close()

    aclose = close


def _threaded(
    method: Callable[Concatenate[BlockingCalls[Model], _P], _T],
) -> Callable[Concatenate[Client, _P], Coroutine[Any, Any, _T]]:
    """Make an awaitable method out of a blocking one, with its signature and docstring."""

    @wraps(method)
    async def threaded(self: Client, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        calls = BlockingCalls(self._endpoint, Model)
        return await in_thread(partial(method, calls, *args, **kwargs))

    return threaded


class Client(ClientHandle, AsyncClosing):
    """The asyncio form of ``trilane.Client``, whose every method is awaited."""

    load = _threaded(BlockingCalls["Model"].load)
    model = _threaded(BlockingCalls["Model"].model)
    reload = _threaded(BlockingCalls["Model"].reload)
    buffer = _threaded(BlockingCalls["Model"].buffer)
    import_buffer = _threaded(BlockingCalls["Model"].import_buffer)
    devices = _threaded(BlockingCalls["Model"].devices)
    supported_operations = _threaded(BlockingCalls["Model"].supported_operations)
    stats = _threaded(BlockingCalls["Model"].stats)

    async def close(self) -> None:
        await finish_in_thread(self._endpoint.close)


class Model(ModelHandle[Job, Request, Stream, Burst, Session], AsyncClosing):
    """The asyncio form of ``trilane.Model``. Cancelling a task cancels the request it awaits."""

    _waiter, _request_type, _stream_type, _burst_type = WAITER, Request, Stream, Burst
    _session_type = Session

    async def run(self, *inputs: Any, out: Out = None, **constraints: Unpack[Overrides]) -> Result:
        model = self._registration
        chosen = model.defaults.override(**constraints)
        return await run(PreparedRequest(model, inputs, out, chosen))

    @overload
    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: Literal[False] = False,
        **constraints: Unpack[Overrides],
    ) -> AsyncGenerator[Result, None]: ...
    @overload
    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: bool,
        **constraints: Unpack[Overrides],
    ) -> AsyncGenerator[Result | Exception, None]: ...
    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: bool = False,
        **constraints: Unpack[Overrides],
    ) -> AsyncGenerator[Result | Exception, None]:
        """Give a result for each item, as ``trilane.Model.map`` does. ``items`` may be async."""
        window = MapWindow(
            self._registration, WAITER, items, max_in_flight, return_exceptions, constraints
        )
        return _results(window, items)

    def generate(self, *inputs: Any, **constraints: Unpack[Overrides]) -> Results:
        """Give a result for each ``yield``, to ``async for``. This copies as ``submit`` does."""
        return Results(Generation(self._registration, WAITER, inputs, constraints))

    async def profile(
        self, *inputs: Any, runs: int = 5, **constraints: Unpack[Overrides]
    ) -> Profile:
        request = ProfileRequest(self._registration, inputs, runs, constraints)
        return ProfileRequest.read(await run(request))

    async def trim(self) -> None:
        await in_thread(self._registration.trim)

    async def close(self) -> None:
        self._registration.close()


async def _results(
    window: MapWindow, source: Iterable[Any] | AsyncIterable[Any]
) -> AsyncGenerator[Result | Exception, None]:
    items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
    is_async = isinstance(source, AsyncIterable)
    share_at = 0.0
    try:
        while (result := await window.next(items, is_async)) is not None:
            while result is not None:
                yield result
                if time.monotonic() >= share_at:  # Ready results must not starve other tasks.
                    await asyncio.sleep(0)
                    share_at = time.monotonic() + _MAP_TURN_S
                result = window.next_if_ready()
    finally:
        await window.cancel()
