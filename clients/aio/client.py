"""The asyncio interface. What could hold the event loop up is done on a thread."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from numpy.typing import DTypeLike

from trilane.clients.aio import job as async_job
from trilane.clients.aio.job import Job, settled, stop
from trilane.clients.aio.realtime import Burst, Request, Stream
from trilane.clients.base import ClientHandle, ModelHandle
from trilane.clients.buffer import Buffer, ShapeLike, new_buffer
from trilane.clients.buffer_import import File, import_buffer
from trilane.clients.models import queries
from trilane.clients.models.registration import Installed, Registration, Upload, Warm
from trilane.clients.requests.arguments import Buffers, Out
from trilane.clients.requests.burst import BurstDriver
from trilane.clients.requests.map_window import MapWindow
from trilane.clients.requests.prepared import PreparedRequest, ProfileRequest
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.result import Result
from trilane.clients.tensor_info import Infos
from trilane.clients.transport import endpoint
from trilane.runtime.config.address import PathLike
from trilane.runtime.constraints import DropMode, Overrides, Priority
from trilane.runtime.model_files import Source
from trilane.runtime.reports import Device, Profile, Verdict

_T = TypeVar("_T")


class Connecting:
    """Gives a ``Client``, with ``async with`` or with ``await``."""

    def __init__(self, make: Callable[[], endpoint.Endpoint]) -> None:
        self._make = make

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        self._client = Client(await asyncio.to_thread(self._make))
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect(
    address: PathLike | None = None,
    *,
    name: str | None = None,
    priority: Priority | str = Priority.MID,
    wait_ms: float = 0,
) -> Connecting:
    """As ``trilane.connect``."""
    return Connecting(partial(endpoint.connect, address, name, priority, wait_ms))


def embedded(
    *, name: str | None = None, priority: Priority | str = Priority.MID, **settings: object
) -> Connecting:
    """As ``trilane.embedded``."""
    return Connecting(partial(endpoint.embed, name, priority, settings))


class Client(ClientHandle):
    """As ``trilane.Client``, with every method awaited."""

    async def load(
        self,
        source: Source,
        *,
        device: str = "auto",
        warm: Warm = None,
        load_timeout_ms: float | None = None,
        input_info: Infos = None,
        output_info: Infos = None,
        **constraints: Unpack[Overrides],
    ) -> Model:
        infos = input_info, output_info
        return await _loaded(
            Upload(self._endpoint, source, device, warm, load_timeout_ms, infos, **constraints)
        )

    async def model(
        self,
        name: str,
        *,
        warm: Warm = None,
        load_timeout_ms: float | None = None,
        **constraints: Unpack[Overrides],
    ) -> Model:
        return await _loaded(Installed(self._endpoint, name, warm, load_timeout_ms, **constraints))

    async def buffer(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> Buffer:
        return await asyncio.to_thread(new_buffer, self._endpoint, shape, dtype)

    async def import_buffer(
        self, fd_or_path: File, shape: ShapeLike, dtype: DTypeLike | None = None, *, offset: int = 0
    ) -> Buffer:
        return await asyncio.to_thread(
            import_buffer, self._endpoint, fd_or_path, shape, dtype, offset
        )

    async def devices(self) -> list[Device]:
        return await asyncio.to_thread(queries.devices, self._endpoint)

    async def supported_operations(self, source: Source, device: str = "auto") -> list[Verdict]:
        return await asyncio.to_thread(queries.supported_operations, self._endpoint, source, device)

    async def stats(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._endpoint.stats)

    async def close(self) -> None:
        await asyncio.to_thread(self._endpoint.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Model(ModelHandle):
    """As ``trilane.Model``. Cancelling a task cancels the request that it awaits."""

    async def run(self, *inputs: Any, out: Out = None, **constraints: Unpack[Overrides]) -> Result:
        model = self._registration
        return await async_job.run(
            PreparedRequest(model, inputs, out, model.defaults.override(**constraints))
        )

    def submit(
        self,
        *inputs: Any,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        out: Out = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        """Give an awaitable job at once. ``callback(job)`` runs on the event loop.

        Plain arrays are copied before this returns; for large ones prefer ``run`` or a buffer.
        """
        model = self._registration
        prepared = PreparedRequest(model, inputs, out, model.defaults.override(**constraints))
        return async_job.submit(prepared, tag, callback)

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
        window = MapWindow(self._registration, max_in_flight, return_exceptions, **constraints)
        return _drive(window, _each(items))

    def request(
        self, inputs: Buffers, outputs: Buffers, **constraints: Unpack[Overrides]
    ) -> Request:
        return Request(self._registration, inputs, outputs, constraints)

    def stream(
        self,
        *,
        mode: DropMode | str = DropMode.DROP_OLD,
        callback: Callable[[Job], object] | None = None,
        **constraints: Unpack[Overrides],
    ) -> Stream:
        return Stream(FrameQueue(self._registration, mode, **constraints), callback)

    def burst(
        self,
        inputs: Buffers | None = None,
        outputs: Buffers | None = None,
        *,
        open_timeout_ms: float | None = 30_000,
        **constraints: Unpack[Overrides],
    ) -> Burst:
        return Burst(
            BurstDriver(self._registration, inputs, outputs, **constraints), open_timeout_ms
        )

    async def profile(
        self, *inputs: Any, runs: int = 5, **constraints: Unpack[Overrides]
    ) -> Profile:
        return ProfileRequest.read(
            await async_job.run(ProfileRequest(self._registration, inputs, runs, **constraints))
        )

    async def trim(self) -> None:
        await asyncio.to_thread(self._registration.trim)

    async def close(self) -> None:
        self._registration.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _loaded(model: Registration) -> Model:
    try:
        await asyncio.to_thread(model.load)
    except BaseException:
        model.close()
        raise
    return Model(model)


async def _each(items: Iterable[_T] | AsyncIterable[_T]) -> AsyncGenerator[_T, None]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


async def _drive(
    window: MapWindow, items: AsyncGenerator[Any, None]
) -> AsyncGenerator[Result | Exception, None]:
    try:
        async with contextlib.aclosing(items):
            while await _fill(window, items):
                if oldest := window.oldest:
                    await settled(oldest)
                if pause_s := window.pause_s():
                    await asyncio.sleep(pause_s)
                    window.retry(1)
                else:
                    yield window.pop()
        window.finish()
    finally:
        await stop(window.abandon())


async def _fill(window: MapWindow, items: AsyncGenerator[Any, None]) -> bool:
    await asyncio.sleep(0)  # results that are always ready must not keep other tasks waiting
    while window.wants_item:
        try:
            item = await anext(items)
        except StopAsyncIteration:
            window.end()
        except Exception as error:
            window.end(error)
        else:
            if prepared := window.check(item):
                await async_job.copying(prepared, window.add)
    return len(window) > 0
