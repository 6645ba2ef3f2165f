"""The protocol's routes, as an ASGI application on an asyncio client."""

from __future__ import annotations

import asyncio
import hmac
import json
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from trilane.clients.aio.client import Client, Model
from trilane.clients.aio.waiter import in_thread
from trilane.clients.base import BlockingCalls
from trilane.clients.gateway import codec
from trilane.clients.gateway.bodies import read_body
from trilane.clients.models.registration import Registration
from trilane.clients.result import Result
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime import VERSION
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.errors import (
    NotSupportedError,
    PermissionDeniedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.tensors import selectors

_T = TypeVar("_T")

_HEADER_LENGTH = "Inference-Header-Content-Length"
_LONG_BYTES = 64 * 1024  # converting more on the event loop would hold other callers up
_HUNG_UP = 499
_STATUSES = {
    **dict.fromkeys(("invalid_argument", "invalid_data"), 400),
    "permission_denied": 403,
    "not_supported": 501,
    **dict.fromkeys(("timeout", "resource_exhausted", "unavailable"), 503),
}


@dataclass(frozen=True)
class GatewayOptions:
    """What the gateway asks of its callers, and the limits that it puts on them."""

    token: str | None
    max_priority: Priority
    timeout_ms: float | None
    max_body_bytes: int


class _InstalledModel(Model):
    """A model whose registration the gateway watches, to let go of it once it is outdated."""

    @property
    def registration(self) -> Registration:
        return self._registration


class Gateway:
    """Serves the models that it was given and those that the daemon has installed.

    One that it was given hides an installed one of the same name.
    """

    def __init__(self, endpoint: Endpoint, options: GatewayOptions) -> None:
        self._client, self._options = Client(endpoint), options
        self._calls = BlockingCalls(endpoint, _InstalledModel)
        self._given: dict[str, Model] = {}
        self._installed: dict[str, _InstalledModel] = {}
        self._warm = [priority for priority in Priority if priority <= options.max_priority]
        self._defaults = Overrides(
            priority=min(Priority.MID, options.max_priority), timeout_ms=options.timeout_ms
        )

    async def load(self, name: str, path: str) -> None:
        self._given[name] = await self._client.load(path, warm=self._warm, **self._defaults)

    def application(self) -> Starlette:
        models = [
            Route(f"/v2/models/{{name}}{version}{tail}", self._guarded(endpoint), methods=[method])
            for tail, method, endpoint in (
                ("/infer", "POST", self._infer),
                ("", "GET", self._metadata),
                ("/ready", "GET", self._model_ready),
                ("/config", "GET", self._config),
            )
            for version in ("", "/versions/{version}")
        ]
        routes = [
            *models,
            Route("/v2", self._guarded(self._server)),
            Route("/v2/repository/index", self._guarded(self._index), methods=["POST"]),
            Route("/v2/health/live", lambda _: Response()),
            Route("/v2/health/ready", self._ready),
        ]
        handlers = dict.fromkeys(
            (HTTPException, TrilaneError, ClientDisconnect, CancelledError, Exception), _explain
        )
        return Starlette(routes=routes, exception_handlers=handlers)

    def _guarded(
        self, endpoint: Callable[[Request], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        """Have a route ask for the bearer token, if the gateway has one."""
        if (token := self._options.token) is None:
            return endpoint

        async def guarded(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.strip().encode("latin-1"), token.encode()
            ):
                message = "this gateway needs the header 'Authorization: Bearer TOKEN'."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return await endpoint(request)

        return guarded

    async def _model(self, request: Request) -> Model:
        """Return the model that a request's path names, or raise a 404."""
        name, version = request.path_params["name"], request.path_params.get("version", "1")
        if version != "1":
            raise HTTPException(404, f"models have only the version 1, got {version!r}.")
        if given := self._given.get(name):
            return given
        if (model := self._installed.get(name)) and not model.registration.is_outdated:
            return model
        self._installed.pop(name, None)
        if name not in (names := await self._names()):
            raise HTTPException(404, f"there is no model {name!r}; the gateway has {names}.")
        model = await in_thread(partial(self._calls.model, name, warm=self._warm, **self._defaults))
        model.registration.on_outdated = partial(self._installed.pop, name, None)
        return self._installed.setdefault(name, model)

    async def _names(self) -> list[str]:
        return sorted({*self._given, *(await self._client.stats())["installed"]})

    async def _server(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration", "schedule_policy"]
        return _json({"name": "trilane", "version": VERSION, "extensions": extensions})

    async def _ready(self, _: Request) -> Response:
        if (await self._client.stats())["status"] == "error":
            raise UnavailableError("the daemon's workers keep dying.")
        return Response()

    async def _index(self, _: Request) -> Response:
        names = await self._names()
        return _json([{"name": name, "version": "1", "state": "READY"} for name in names])

    async def _model_ready(self, request: Request) -> Response:
        await self._model(request)
        return await self._ready(request)

    async def _metadata(self, request: Request) -> Response:
        model = await self._model(request)
        inputs = [codec.describe(spec) for spec in model.inputs]
        outputs = [codec.describe(spec) for spec in model.outputs]
        about = {"name": request.path_params["name"], "versions": ["1"], "platform": model.device}
        properties = {"properties": metadata} if (metadata := _metadata_of(model)) else {}
        return _json({**about, "inputs": inputs, "outputs": outputs, **properties})

    async def _config(self, request: Request) -> Response:
        model = await self._model(request)
        inputs = [codec.configure(spec) for spec in model.inputs]
        outputs = [codec.configure(spec) for spec in model.outputs]
        about = {"name": request.path_params["name"], "platform": model.device, "max_batch_size": 0}
        values = {key: {"string_value": value} for key, value in _metadata_of(model).items()}
        parameters = {"parameters": values} if values else {}
        return _json({**about, "input": inputs, "output": outputs, **parameters})

    async def _infer(self, request: Request) -> Response:
        try:
            return await self._answer(request, await self._model(request))
        except asyncio.CancelledError:  # by the server, whose time to drain is over
            raise UnavailableError("the gateway is shutting down.") from None

    async def _answer(self, request: Request, model: Model) -> Response:
        body = await read_body(request, self._options.max_body_bytes)
        length = codec.json_length(body, request.headers.get(_HEADER_LENGTH))
        inference = await _convert(length, codec.decode, body, length)
        priority = inference.constraints.get("priority", model.priority)
        if isinstance(priority, Priority) and priority > self._options.max_priority:
            raise PermissionDeniedError(
                f"this gateway allows priorities from {3 - self._options.max_priority} "
                f"({self._options.max_priority.name}) down, and was asked for {3 - priority}."
            )
        if model.outputs:
            names = [spec.name for spec in model.outputs]
            codec.check_outputs(inference, names, selectors(model.outputs))
        result = await _unless_hung_up(request, model, inference)
        size = sum(codec.size_of(array, _LONG_BYTES) for array in result)
        answer, json_bytes = await _convert(
            size, codec.encode, request.path_params["name"], inference, result
        )
        if json_bytes is None:
            return Response(answer, media_type="application/json")
        return Response(answer, 200, {_HEADER_LENGTH: str(json_bytes)}, "application/octet-stream")


def _metadata_of(model: Model) -> dict[str, str]:
    try:
        return model.metadata
    except NotSupportedError:  # An older daemon's models are described without it.
        return {}


async def _convert(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """Decode or encode a body, on a thread if it is large."""
    if size < _LONG_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


async def _unless_hung_up(request: Request, model: Model, inference: codec.Inference) -> Result:
    """Run the model, and cancel the request if the caller hangs up.

    The body has been read, so hanging up is the only event that is left to receive.
    """
    inputs = [inference.inputs] if model.outputs else codec.by_number(inference.inputs)
    running = asyncio.ensure_future(model.run(*inputs, **inference.constraints))
    leaving = asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: running.cancel())
    try:
        return await running
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


async def _explain(_: Request, error: Exception) -> Response:
    """Turn any error into a JSON response with the status that suits it."""
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, TrilaneError):
        return _json({"error": str(error)}, _STATUSES.get(error.code, 500))
    if isinstance(error, ClientDisconnect | CancelledError):
        status = 503 if isinstance(error, CancelledError) else _HUNG_UP
        return _json({"error": "the request was cancelled."}, status)
    return _json({"error": "the gateway failed; its log has the cause."}, 500)
