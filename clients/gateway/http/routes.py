"""What each route does."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable

from trilane.clients.gateway.core.errors import RefusalError, explain
from trilane.clients.gateway.core.parameters import Parameters
from trilane.clients.gateway.http import embeddings
from trilane.clients.gateway.http.inference import infer
from trilane.clients.gateway.http.messages import Response
from trilane.clients.gateway.http.request import LARGE_AS_JSON_BYTES, Request
from trilane.clients.gateway.http.stations import SMALL_BYTES


async def answer(request: Request) -> Response:
    path = request.head.path
    for route in _ROUTES:
        if match := route.path.fullmatch(path):
            if route.needs_token:
                request.service.authorise(request.headers)
            if request.head.method.replace("HEAD", "GET") != route.method:
                refusal = refuse(RefusalError("wrong_method", "Method Not Allowed"), path)
                return refusal._replace(headers=f"{refusal.headers}Allow: {route.method}\r\n")
            named = match.groupdict("")
            request.name, request.version = named.get("name", ""), named.get("version", "")
            request.body.check()
            return await route.serve(request)
    raise RefusalError("not_found", "Not Found")


def refuse(error: Exception, path: str) -> Response:
    """Make the response to an error, in OpenAI's form on its routes."""
    status, _, message = explain(error)
    if path.startswith("/v1/"):
        response = Response([embeddings.explain(status, message)], status)
    else:
        response = _json({"error": message}, status)
    challenge = "WWW-Authenticate: Bearer\r\n" if status == 401 else ""
    return response._replace(headers=response.headers + challenge)


def _json(content: object, status: int = 200) -> Response:
    return Response([json.dumps(content).encode()], status)


async def _live(_: Request) -> Response:
    return _json({"live": True})


async def _ready(request: Request) -> Response:
    await request.service.check_ready()
    return _json({"ready": True})


async def _server(request: Request) -> Response:
    return _json(request.service.describe())


async def _index(request: Request) -> Response:
    return _json(await request.service.list_models())


async def _model_ready(request: Request) -> Response:
    await request.service.check_model_ready(request.name, request.version, request.headers)
    return _json({"name": request.name, "ready": True})


async def _metadata(request: Request) -> Response:
    return _json(await request.service.describe_model(request.name, request.version))


async def _config(request: Request) -> Response:
    return _json(await request.service.configure_model(request.name, request.version))


async def _embed(request: Request) -> Response:
    service, connection = request.service, request.connection
    constraints = service.constraints_of(Parameters(), request.headers)
    request.move_to(constraints.priority)
    await request.weigh(request.body.size is None or request.body.size > SMALL_BYTES)
    asked = embeddings.decode(await request.body.read_all())
    entry = await service.model_for(asked.model, "", constraints, connection.received_at)
    inputs = embeddings.inputs_for(asked, entry.model.inputs, entry.model.outputs)
    request.calls.append(call := service.call(entry, inputs, (), constraints))
    await call.start(connection.received_at)
    await request.wait_for(call, LARGE_AS_JSON_BYTES)
    return Response([embeddings.encode(asked, call.result()[0])])


async def _openai_models(request: Request) -> Response:
    return Response([embeddings.list_models(await request.service.catalog.names())])


async def _openai_model(request: Request) -> Response:
    return Response(
        [embeddings.describe_model((await request.service.catalog.find(request.name)).name)]
    )


class _Route:
    def __init__(
        self,
        method: str,
        path: str,
        serve: Callable[[Request], Awaitable[Response]],
        needs_token: bool = True,
    ) -> None:
        self.method, self.serve, self.needs_token = method, serve, needs_token
        self.path = re.compile(f"{path}/?")


_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_ROUTES = (
    _Route("POST", f"{_MODEL}/infer", infer),
    _Route("POST", "/v1/embeddings", _embed),
    _Route("GET", "/v2/health/live", _live, needs_token=False),
    _Route("GET", "/v2/health/ready", _ready, needs_token=False),
    _Route("GET", f"{_MODEL}/ready", _model_ready),
    _Route("GET", f"{_MODEL}/config", _config),
    _Route("GET", _MODEL, _metadata),
    _Route("GET", "/v2", _server),
    _Route("POST", "/v2/repository/index", _index),
    _Route("GET", "/v1/models", _openai_models),
    _Route("GET", "/v1/models/(?P<name>.+?)", _openai_model),
)
