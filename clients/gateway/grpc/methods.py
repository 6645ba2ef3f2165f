"""What each gRPC method does."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.protobuf.json_format import ParseDict

from trilane.clients.gateway.core.calls import LARGE_BYTES
from trilane.clients.gateway.core.errors import RefusalError, explain
from trilane.clients.gateway.core.service import Service
from trilane.clients.gateway.grpc import codec
from trilane.clients.gateway.grpc.schema import MESSAGES
from trilane.clients.gateway.grpc.server import Method, Rpc
from trilane.runtime.constraints import Constraints
from trilane.runtime.errors import TrilaneError

_T = TypeVar("_T")

_OPEN_IN_A_STREAM = 32
"""How many of a stream's requests are open at once. The caller's further ones wait unread."""
_SERVING, _NOT_SERVING = 1, 2


async def _infer(service: Service, rpc: Rpc, message: bytes) -> bytes:
    since, size = rpc.received_at, len(message)
    request, raw = await _convert(size, codec.decode, message)
    parameters = request.parameters
    constraints = service.constraints_of(parameters, rpc.headers)
    if rpc.deadline is not None:  # It takes the place of the gateway's default.
        left_ms = max((rpc.deadline - since) * 1000, 0.001)
        timeout_ms = min(left_ms, parameters.timeout / 1000 or left_ms)
        constraints = Constraints(constraints.priority, timeout_ms)
    entry = await service.model_for(request.name, request.version, constraints, since)
    call = await _convert(
        size,
        lambda: service.call(entry, codec.read_inputs(request, raw), request.wanted, constraints),
    )
    with contextlib.closing(call):
        return await _convert(await call.run(since), lambda: codec.encode(request, call.result()))


async def _convert(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """Decode or encode, on a thread if there is much, since all gRPC calls share one process."""
    if size <= LARGE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


class _Stream:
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
        request, raw = await _convert(len(message), codec.decode, message)
        constraints = service.constraints_of(request.parameters, self._rpc.headers)
        entry = await service.model_for(request.name, request.version, constraints, since)
        inputs = await _convert(len(message), codec.read_inputs, request, raw)
        arguments = entry, inputs, request.wanted, constraints
        async with await _convert(len(message), service.generate, *arguments) as results:
            async for result in results:
                size = sum(array.nbytes for array in result)
                await self._write(await _convert(size, codec.encode, request, result, True))
        if request.parameters.triton_enable_empty_final_response:
            await self._write(codec.encode_end(request.name, request.id))

    async def _write(self, message: bytes) -> None:
        async with self._writing:
            await self._rpc.write(message)


async def _stream_infer(service: Service, rpc: Rpc, message: bytes) -> None:
    await _Stream(service, rpc).serve(message)


async def _passes(check: Awaitable[None]) -> bool:
    try:
        await check
    except (RefusalError, TrilaneError) as error:
        if error.code in ("invalid_argument", "permission_denied"):
            raise
        return False
    return True


async def _live(*_: object) -> dict[str, Any]:
    return {"value": True}


async def _ready(service: Service, *_: object) -> dict[str, Any]:
    return {"value": await _passes(service.check_ready())}


async def _health(service: Service, *_: object) -> dict[str, Any]:
    return {"status": _SERVING if await _passes(service.check_ready()) else _NOT_SERVING}


async def _model_ready(service: Service, rpc: Rpc, model: Any) -> dict[str, Any]:
    check = service.check_model_ready(model.name, model.version, rpc.headers)
    return {"value": await _passes(check)}


async def _server_metadata(service: Service, *_: object) -> dict[str, Any]:
    return service.describe()


async def _model_metadata(service: Service, _: Rpc, model: Any) -> dict[str, Any]:
    return await service.describe_model(model.name, model.version)


async def _model_config(service: Service, _: Rpc, model: Any) -> dict[str, Any]:
    return {"config": await service.configure_model(model.name, model.version)}


async def _index(service: Service, *_: object) -> dict[str, Any]:
    return {"models": await service.list_models()}


def _query(
    takes: str,
    gives: str,
    function: Callable[[Service, Rpc, Any], Awaitable[dict[str, Any]]],
    needs_token: bool = True,
) -> Method:
    """Make a method of a function that gives its answer's fields as HTTP's JSON has them."""

    async def serve(service: Service, rpc: Rpc, message: bytes) -> bytes:
        fields = await function(service, rpc, codec.parse(takes, message))
        answer = ParseDict(fields, MESSAGES[gives](), ignore_unknown_fields=True)
        return bytes(answer.SerializeToString())

    return Method(serve, needs_token)


_INFERENCE = {
    "ModelInfer": Method(_infer),
    "ModelStreamInfer": Method(_stream_infer, is_stream=True),
    "ServerLive": _query("Empty", "Flag", _live, needs_token=False),
    "ServerReady": _query("Empty", "Flag", _ready, needs_token=False),
    "ModelReady": _query("ModelName", "Flag", _model_ready),
    "ServerMetadata": _query("Empty", "ServerMetadata", _server_metadata),
    "ModelMetadata": _query("ModelName", "ModelMetadata", _model_metadata),
    "ModelConfig": _query("ModelName", "ModelConfigResponse", _model_config),
    "RepositoryIndex": _query("Empty", "RepositoryIndex", _index),
}
METHODS = {
    **{f"/inference.GRPCInferenceService/{name}": method for name, method in _INFERENCE.items()},
    "/grpc.health.v1.Health/Check": _query("Empty", "HealthCheckResponse", _health, False),
}
