"""What each gRPC method does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.json_format import ParseDict

from trilane.clients.gateway.core.errors import RefusalError
from trilane.clients.gateway.core.service import Service
from trilane.clients.gateway.grpc import codec
from trilane.clients.gateway.grpc.inference import Inference, Stream
from trilane.clients.gateway.grpc.schema import MESSAGES
from trilane.clients.gateway.grpc.server import Method, Rpc
from trilane.runtime.errors import TrilaneError

_Query: TypeAlias = Callable[[Service, Rpc, Any], Awaitable[dict[str, Any]]]

_SERVING, _NOT_SERVING = 1, 2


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


async def _query(
    service: Service, takes: str, gives: str, function: _Query, rpc: Rpc, message: bytes
) -> bytes:
    """Serve a method by a function that gives its answer's fields as HTTP's JSON has them."""
    fields = await function(service, rpc, codec.parse(takes, message))
    answer = ParseDict(fields, MESSAGES[gives](), ignore_unknown_fields=True)
    return bytes(answer.SerializeToString())


def methods(service: Service) -> dict[str, Method]:
    def query(takes: str, gives: str, function: _Query, needs_token: bool = True) -> Method:
        return Method(partial(_query, service, takes, gives, function), needs_token)

    inference = Inference(service)
    named = {
        "ModelInfer": Method(inference.serve, shortcut=inference.repeat),
        "ModelStreamInfer": Method(lambda rpc, x: Stream(service, rpc).serve(x), is_stream=True),
        "ServerLive": query("Empty", "Flag", _live, needs_token=False),
        "ServerReady": query("Empty", "Flag", _ready, needs_token=False),
        "ModelReady": query("ModelName", "Flag", _model_ready),
        "ServerMetadata": query("Empty", "ServerMetadata", _server_metadata),
        "ModelMetadata": query("ModelName", "ModelMetadata", _model_metadata),
        "ModelConfig": query("ModelName", "ModelConfigResponse", _model_config),
        "RepositoryIndex": query("Empty", "RepositoryIndex", _index),
    }
    return {
        **{f"/inference.GRPCInferenceService/{name}": method for name, method in named.items()},
        "/grpc.health.v1.Health/Check": query("Empty", "HealthCheckResponse", _health, False),
    }
