"""The route of inference requests."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from functools import partial

from trilane.clients.gateway.core.calls import LARGE_BYTES, Call
from trilane.clients.gateway.core.catalog import Entry
from trilane.clients.gateway.core.parameters import Parameters, report
from trilane.clients.gateway.core.repeats import Repeat
from trilane.clients.gateway.core.service import labelled_priority
from trilane.clients.gateway.http import codec
from trilane.clients.gateway.http.codec import Inference, Outline
from trilane.clients.gateway.http.messages import Response
from trilane.clients.gateway.http.request import LARGE_AS_JSON_BYTES, Request
from trilane.clients.gateway.http.stations import SMALL_BYTES
from trilane.runtime.constraints import Constraints, Priority
from trilane.runtime.tensors import Array


async def infer(request: Request) -> Response:
    service, connection, body = request.service, request.connection, request.body
    packet = connection.transcript[0] if connection.transcript else b""
    given, length = await _sort_and_decode(request)
    parameters = given.parameters if given else Parameters()
    constraints = service.constraints_of(parameters, request.headers)
    entry = await service.model_for(
        request.name, request.version, constraints, connection.received_at
    )
    await request.weigh((body.size or 0) > LARGE_BYTES)
    inference = given or codec.raw_request(entry.model, body.size or len(await body.read_all()))
    inputs: dict[str, Array] = {}
    if (call := await _read_in_place(request, entry, inference, length, constraints)) is None:
        await request.weigh(body.size is None and not body.is_whole)
        binary = (await body.read_all())[length:]
        inputs = codec.read_inputs(inference, binary, is_raw=given is None)
        request.calls.append(call := service.call(entry, inputs, inference.wanted, constraints))
    await call.start(connection.received_at)
    outline = await _outline(request, inference, call)
    is_lone = body.size is not None and len(packet) == request.head.size + body.size
    if is_lone and inputs and inference.id is None and inference.wants_only_binary():
        request.sequel = partial(_repeat, request, inference, outline, packet, inputs.values())
    return _respond(outline, call)


async def _outline(request: Request, inference: Inference, call: Call) -> Outline:
    large_bytes = LARGE_BYTES if inference.wants_only_binary() else LARGE_AS_JSON_BYTES
    await request.wait_for(call, large_bytes)
    return await codec.outline(request.name, inference, call.result())


def _respond(outline: Outline, call: Call) -> Response:
    assert call.outcome is not None
    return outline.respond(report(call.outcome, call.constraints.priority))


async def _sort_and_decode(request: Request) -> tuple[Inference | None, int]:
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
        if label is None:  # If the gateway allows only LOW, that is known all the same.
            request.move_to(most if most is Priority.LOW else None)
        else:
            request.move_to(min(label, most))
        await request.weigh(True)
        await body.read_all()
    length = codec.json_length(headers, len(body.content)) or 0
    inference = None
    if length or "inference-header-content-length" not in headers:
        inference = codec.decode(body.content[:length])
    if is_small:
        asked = inference.parameters.asked_priority if inference else None
        request.move_to(request.service.priority_of(asked, headers))
    return inference, length


async def _read_in_place(
    request: Request, entry: Entry, inference: Inference, length: int, constraints: Constraints
) -> Call | None:
    """Read binary inputs from the socket into shared memory, if they need no conversion."""
    body = request.body
    if body.size is None or body.size - len(body.content) <= len(request.connection.unread):
        return None
    if (blanks := codec.blank_inputs(inference, body.size - length)) is None:
        return None
    call = request.service.call(entry, blanks, inference.wanted, constraints)
    request.calls.append(call)
    if (places := call.places_of(blanks.values())) is None:
        return None
    await body.read_into(places)
    return call


async def _repeat(
    request: Request,
    inference: Inference,
    outline: Outline,
    packet: bytes,
    inputs: Collection[Array],
) -> Response | None:
    """Answer repeats of a request from the loop's callbacks, for as long as nothing else happens.

    If one of them is still open then, or has ended otherwise, this returns its answer.
    """
    connection, call = request.connection, request.calls[-1]
    sizes = [x.parameters.binary_data_size or 0 for x in inference.inputs]
    if connection.unread or not all(sizes) or not request.host.keeps_idle():
        return None
    ends = itertools.accumulate(sizes, initial=len(packet) - sum(sizes))
    spans = [slice(*pair) for pair in itertools.pairwise(ends)]
    if (repeat := Repeat.of(call, packet, spans, inputs)) is None:
        return None
    timeout_ms = call.constraints.timeout_ms

    def start(received: bytes) -> bool:
        if is_repeat := repeat.matches(received):
            repeat.start(received, connection.received_at, timeout_ms)
        return is_repeat

    def on_outcome() -> None:
        if repeat.is_as_before():
            response = _respond(outline, call)
            parts = [response.head(keeps_alive=True), *response.parts]
            if connection.finish_shortcut(parts) and request.host.keeps_idle():
                return
        connection.interrupt()

    call.on_outcome = on_outcome
    try:
        is_answered = await connection.shortcut(start)
    finally:
        call.on_outcome = None
    return None if is_answered else _respond(await _outline(request, inference, call), call)
