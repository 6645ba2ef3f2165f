"""What each route does."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable
from typing import Protocol

from trilane.clients.gateway.core.calls import LARGE_BYTES, Call
from trilane.clients.gateway.core.catalog import Entry
from trilane.clients.gateway.core.errors import RefusalError, explain
from trilane.clients.gateway.core.parameters import Parameters
from trilane.clients.gateway.core.service import Service, labelled_priority
from trilane.clients.gateway.core.tensors import as_binary
from trilane.clients.gateway.http import codec, embeddings
from trilane.clients.gateway.http.bodies import Body
from trilane.clients.gateway.http.connection import Connection
from trilane.clients.gateway.http.messages import Head, Response
from trilane.clients.gateway.http.stations import SMALL_BYTES, STATIONS, Station
from trilane.runtime.constraints import Constraints, Priority

_LARGE_AS_JSON_BYTES = 4096
"""Outputs of more bytes take long to write as JSON."""


class Host(Protocol):
    """The server, as a route sees it."""

    service: Service

    def move_to(self, station: Station, connection: Connection) -> None:
        """Raise, so that the request starts again at that station, unless this is the one."""

    async def before_long_work(self, connection: Connection) -> None:
        """Say that this connection's request is going to keep the process busy."""


class Request:
    """A request whose head has been read. ``calls`` end once its answer has been written."""

    def __init__(self, host: Host, connection: Connection, head: Head) -> None:
        self.host, self.service, self.connection = host, host.service, connection
        self.head, self.headers = head, head.headers
        self.body = Body(connection, head.headers, host.service.options.max_body_bytes)
        self.calls: list[Call] = []
        self.name = self.version = ""

    def move_to(self, priority: Priority | None) -> None:
        self.host.move_to(STATIONS[priority], self.connection)

    async def weigh(self, is_long: bool) -> None:
        if is_long:
            await self.host.before_long_work(self.connection)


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


async def _infer(request: Request) -> Response:
    service, connection = request.service, request.connection
    inference, length = await _sort_and_decode(request)
    parameters = inference.parameters if inference else Parameters()
    constraints = service.constraints_of(parameters, request.headers)
    entry = await service.model_for(
        request.name, request.version, constraints, connection.received_at
    )
    await request.weigh((request.body.size or 0) > LARGE_BYTES)
    if is_raw := inference is None:
        size = request.body.size or len(await request.body.read_all())
        inference = codec.raw_request(entry.model, size)
    assert inference is not None
    wanted = inference.wanted()
    call = await _read_in_place(request, entry, inference, length, constraints)
    if call is None:
        await request.weigh(request.body.size is None and not request.body.is_whole)
        binary = memoryview(await request.body.read_all())[length:]
        inputs = codec.read_inputs(inference, binary, is_raw)
        request.calls.append(call := service.call(entry, inputs, wanted, constraints))
    connection.watch()
    size = await call.run(connection.received_at)
    is_binary = all(wanted.values()) if wanted else inference.parameters.binary_data_output
    await request.weigh(size > (LARGE_BYTES if is_binary else _LARGE_AS_JSON_BYTES))
    text, binaries = await codec.encode(request.name, inference, wanted, call.result())
    if not binaries:
        return Response([text])
    headers = "Content-Type: application/octet-stream\r\nInference-Header-Content-Length: "
    return Response([text, *binaries], 200, f"{headers}{len(text)}\r\n")


async def _sort_and_decode(request: Request) -> tuple[codec.Inference | None, int]:
    """Move an inference request to its station, and return its JSON with the length of that.

    Small JSON is decoded first, for its priority. A raw binary request has none.
    """
    body, headers = request.body, request.headers
    length = codec.json_length(headers, body.size)
    start = SMALL_BYTES if length is None else length
    is_small = start <= SMALL_BYTES and await body.read_start(start)
    if not (is_small and (length is not None or body.is_whole)):
        is_small, label = False, labelled_priority(headers)
        most = request.service.options.max_priority
        request.move_to(most if most is Priority.LOW else label)
        await request.weigh(True)
        await body.read_all()
    length = codec.json_length(headers, len(body.content)) or 0
    inference = None
    if length or "inference-header-content-length" not in headers:
        inference = codec.decode(memoryview(body.content)[:length])
    if is_small:
        asked = inference.parameters.level if inference else None
        request.move_to(request.service.priority_of(asked, headers))
    return inference, length


async def _read_in_place(
    request: Request,
    entry: Entry,
    inference: codec.Inference,
    length: int,
    constraints: Constraints,
) -> Call | None:
    """Read binary inputs from the socket into shared memory, if they need no conversion."""
    body = request.body
    if body.size is None or body.size - len(body.content) <= len(request.connection.unread):
        return None
    if (blanks := codec.blank_inputs(inference, body.size - length)) is None:
        return None
    call = request.service.call(entry, blanks, inference.wanted(), constraints)
    request.calls.append(call)
    if (places := call.reserve(list(blanks.values()))) is None:
        return None
    await body.read_into(map(as_binary, places))
    return call


async def _embed(request: Request) -> Response:
    service, connection = request.service, request.connection
    constraints = service.constraints_of(Parameters(), request.headers)
    request.move_to(constraints.priority)
    await request.weigh(request.body.size is None or request.body.size > SMALL_BYTES)
    asked = embeddings.decode(await request.body.read_all())
    entry = await service.model_for(asked.model, "", constraints, connection.received_at)
    inputs = embeddings.inputs_for(asked, entry.model.inputs, entry.model.outputs)
    request.calls.append(call := service.call(entry, inputs, (), constraints))
    connection.watch()
    await request.weigh(await call.run(connection.received_at) > _LARGE_AS_JSON_BYTES)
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
    _Route("POST", f"{_MODEL}/infer", _infer),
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
