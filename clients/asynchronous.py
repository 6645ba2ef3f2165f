"""The asyncio interface. What could hold the event loop up is done on a thread."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from numpy.typing import DTypeLike

from trilane.clients import endpoint, questions
from trilane.clients import job as jobs
from trilane.clients.arguments import Out
from trilane.clients.async_job import Job, settled, stop
from trilane.clients.buffer import Buffer, ShapeLike
from trilane.clients.call import Call, ProfileCall
from trilane.clients.handles import ClientHandle, ModelHandle
from trilane.clients.registration import Installed, Registration, Upload, Warm
from trilane.clients.result import Result
from trilane.clients.tensor_info import Infos
from trilane.clients.window import Window
from trilane.runtime.address import PathLike
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.reports import Device, Profile, Verdict
from trilane.runtime.sources import Source

_LONG_COPY_BYTES = 2**20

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
        return await asyncio.to_thread(Buffer, self._endpoint, shape, dtype)

    async def devices(self) -> list[Device]:
        return await asyncio.to_thread(questions.devices, self._endpoint)

    async def supported_operations(self, source: Source, device: str = "auto") -> list[Verdict]:
        return await asyncio.to_thread(
            questions.supported_operations, self._endpoint, source, device
        )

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
        return await _run(Call(model, inputs, out, model.defaults.override(**constraints)))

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
        call = Call(model, inputs, out, model.defaults.override(**constraints))
        jobs.check_callback(callback)
        job = Job(jobs.submit(call, tag))
        if callback is not None:
            job.add_done_callback(callback)
        return job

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
        window = Window(self._registration, max_in_flight, return_exceptions, **constraints)
        return _drive(window, _each(items))

    async def profile(
        self, *inputs: Any, runs: int = 5, **constraints: Unpack[Overrides]
    ) -> Profile:
        return ProfileCall.read(
            await _run(ProfileCall(self._registration, inputs, runs, **constraints))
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


async def _run(call: Call) -> Result:
    job = jobs.Job(call)
    try:
        await _copying(call, job._start)
    except asyncio.CancelledError:
        await stop([job])
        raise
    return await Job(job)


async def _copying(call: Call, send: Callable[[Call], None]) -> None:
    """Even if the task is cancelled the call is sent first, so that there is a request to stop."""
    if call.bytes_to_copy < _LONG_COPY_BYTES:
        send(call)
        return
    sending = asyncio.get_running_loop().run_in_executor(None, send, call)
    try:
        await asyncio.shield(sending)
    except asyncio.CancelledError:
        await sending
        raise


async def _each(items: Iterable[_T] | AsyncIterable[_T]) -> AsyncGenerator[_T, None]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


async def _drive(
    window: Window, items: AsyncGenerator[Any, None]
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


async def _fill(window: Window, items: AsyncGenerator[Any, None]) -> bool:
    await asyncio.sleep(0)  # results that are always ready must not keep other tasks waiting
    while window.wants_item:
        try:
            item = await anext(items)
        except StopAsyncIteration:
            window.end()
        except Exception as error:
            window.end(error)
        else:
            if call := window.check(item):
                await _copying(call, window.add)
    return len(window) > 0
