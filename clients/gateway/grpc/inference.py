"""The methods ModelInfer and ModelStreamInfer."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from trilane.clients.gateway.core.calls import LARGE_BYTES, Call
from trilane.clients.gateway.core.errors import explain
from trilane.clients.gateway.core.parameters import report
from trilane.clients.gateway.core.repeats import Repeat
from trilane.clients.gateway.core.service import PRIORITY_HEADER, Service
from trilane.clients.gateway.grpc import codec
from trilane.clients.gateway.grpc.server import Rpc

_T = TypeVar("_T")

_OPEN_IN_A_STREAM = 32
"""How many of a stream's requests are open at once. The caller's further ones wait unread."""
_MAX_REPEATS = 64
_REPEAT_S = 5  # A repeat holds shared memory and its model.


async def _convert(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """Decode or encode, on a thread if there is much, since all gRPC calls share one process."""
    if size <= LARGE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


@dataclass(eq=False, slots=True)
class _Kept:
    repeat: Repeat
    request: codec.Request
    outline: list[bytes | memoryview]
    label: str | None
    """The priority's header, which is no part of the message."""


class Inference:
    """Serves ModelInfer, and keeps finished calls for callers who repeat their requests."""

    def __init__(self, service: Service) -> None:
        self._service, self._loop = service, asyncio.get_running_loop()
        self._kept: list[_Kept] = []
        """The newest is last. One in use is taken out."""
        self._expiry: asyncio.TimerHandle | None = None

    async def serve(self, rpc: Rpc, message: bytes) -> bytes:
        service, since, size = self._service, rpc.received_at, len(message)
        request, spans = await _convert(size, codec.decode, message)
        constraints = service.constraints_of(request.parameters, rpc.headers, rpc.left_ms())
        entry = await service.model_for(request.name, request.version, constraints, since)
        inputs = await _convert(size, codec.read_inputs, request, message, spans)
        call = await _convert(size, service.call, entry, inputs, request.wanted, constraints)
        with contextlib.ExitStack() as stack:
            stack.callback(call.close)
            await call.start(since)
            outline, answer = await _conclude(request, call)
            if not request.id and (repeat := Repeat.of(call, message, spans, inputs.values())):
                stack.pop_all()
                self._keep(_Kept(repeat, request, outline, rpc.headers.get(PRIORITY_HEADER)))
        return answer

    def repeat(self, rpc: Rpc, message: bytes) -> bool:
        """On the queue's thread, start a request if it is a repeat, and return whether it was."""
        label = rpc.headers.get(PRIORITY_HEADER)
        for kept in self._kept[::-1]:
            if kept.label == label and kept.repeat.matches(message):
                break
        else:
            return False
        try:
            self._kept.remove(kept)
        except ValueError:  # The event loop has just dropped it.
            return False
        call = kept.repeat.call
        call.on_outcome = partial(self._on_outcome, rpc, kept)
        timeout_ms = self._service.timeout_ms_of(kept.request.parameters, rpc.left_ms())
        kept.repeat.start(message, rpc.received_at, timeout_ms)
        rpc.interrupt = partial(call.connection.cancel, call.id)
        return True

    def _on_outcome(self, rpc: Rpc, kept: _Kept) -> None:
        call = kept.repeat.call
        if kept.repeat.is_as_before():
            answer = _encode(kept.outline, call)
            self._keep(kept)  # first, since the caller's next request may come at once
            rpc.finish(answer)
        else:  # The task may be cancelled before it begins, so it cannot close the call itself.
            rpc.serve(_answer_once(kept.request, call)).add_done_callback(lambda _: call.close())

    def _keep(self, kept: _Kept) -> None:
        kept.repeat.call.on_outcome = None
        self._kept.append(kept)
        self._drop_beyond(_MAX_REPEATS)
        self._expiry = self._expiry or self._loop.call_later(_REPEAT_S, self._forget)

    def _forget(self) -> None:
        self._expiry = None
        self._drop_beyond(0)

    def _drop_beyond(self, most: int) -> None:
        while len(self._kept) > most:
            with contextlib.suppress(IndexError):  # The queue's thread takes them too.
                self._kept.pop(0).repeat.call.close()


async def _conclude(request: codec.Request, call: Call) -> tuple[list[bytes | memoryview], bytes]:
    """Wait for a call's result, and return the outline of its answer, and the answer."""
    size = await call.wait()
    outline = await _convert(size, lambda: codec.outline(request, call.result()))
    return outline, await _convert(size, _encode, outline, call)


async def _answer_once(request: codec.Request, call: Call) -> bytes:
    return (await _conclude(request, call))[1]


def _encode(outline: list[bytes | memoryview], call: Call) -> bytes:
    assert call.outcome is not None
    return codec.encode(outline, report(call.outcome, call.constraints.priority))


class Stream:
    """A call that carries many requests, each of which is answered with its model's results.

    Requests that have an id run side by side. The others run in turn, since only their order tells
    their answers apart.
    """

    def __init__(self, service: Service, rpc: Rpc) -> None:
        self._service, self._rpc = service, rpc
        self._room = asyncio.Semaphore(_OPEN_IN_A_STREAM)
        self._in_turn, self._writing = asyncio.Lock(), asyncio.Lock()

    async def serve(self, message: bytes | None) -> None:
        async with asyncio.TaskGroup() as tasks:
            while message is not None:
                await self._room.acquire()
                tasks.create_task(self._answer(message)).add_done_callback(self._on_answered)
                del message  # or an idle stream would keep it
                message = await self._rpc.read()

    def _on_answered(self, _: object) -> None:
        self._room.release()

    async def _answer(self, message: bytes) -> None:
        name = request_id = ""
        async with contextlib.AsyncExitStack() as stack:
            try:
                name, request_id = codec.identify(message)
                if not request_id:
                    await stack.enter_async_context(self._in_turn)
                await self._generate(message)
            except Exception as error:
                await self._write(codec.encode_end(name, request_id, explain(error).message))

    async def _generate(self, message: bytes) -> None:
        service, since = self._service, time.monotonic()
        request, spans = await _convert(len(message), codec.decode, message)
        constraints = service.constraints_of(request.parameters, self._rpc.headers)
        entry = await service.model_for(request.name, request.version, constraints, since)
        inputs = await _convert(len(message), codec.read_inputs, request, message, spans)
        arguments = entry, inputs, request.wanted, constraints
        async with await _convert(len(message), service.generate, *arguments) as results:
            async for result in results:
                size = sum(array.nbytes for array in result)
                await self._write(await _convert(size, codec.encode_streamed, request, result))
        if request.parameters.triton_enable_empty_final_response:
            await self._write(codec.encode_end(request.name, request.id))

    async def _write(self, message: bytes) -> None:
        async with self._writing:
            await self._rpc.write(message)
