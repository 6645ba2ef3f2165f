"""An inference request and its answer, as protobuf messages."""

from __future__ import annotations

import itertools
import struct
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from trilane.clients.gateway.core import tensors
from trilane.clients.gateway.core.calls import LARGE_BYTES
from trilane.clients.gateway.core.parameters import Parameters, TensorParameters, report
from trilane.clients.gateway.core.service import check_outputs
from trilane.clients.gateway.grpc.schema import MESSAGES
from trilane.clients.result import Result
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.records import MAX_RANK, MAX_TENSORS
from trilane.runtime.tensors import Array

_Parameters = TypeVar("_Parameters", Parameters, TensorParameters)

_RAW_INPUT, _RAW_OUTPUT, _STREAMED_RESPONSE = 7, 6, 2  # the numbers of those fields
_PIECE_ELEMENTS = 4096
_MAX_FIELDS = 4 * MAX_TENSORS
_DOUBLE = struct.Struct("<d")
_FINAL = "triton_final_response"
_TYPED_CONTENTS = {
    "bool": "bool_contents",
    **dict.fromkeys(("int8", "int16", "int32"), "int_contents"),
    **dict.fromkeys(("uint8", "uint16", "uint32"), "uint_contents"),
    "int64": "int64_contents",
    "uint64": "uint64_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
    "object": "bytes_contents",
}


class _Input(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    contents: Any
    has_contents: bool


class Request(NamedTuple):
    name: str
    version: str
    id: str
    parameters: Parameters
    inputs: tuple[_Input, ...]
    wanted: tuple[str, ...]
    more_raw: tuple[memoryview, ...]
    """The raw contents that followed a field which this release does not know."""


def parse(kind: str, packet: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(packet)
    except DecodeError:
        raise InvalidArgumentError("the request is not this method's message.") from None


def identify(packet: bytes) -> tuple[str, str]:
    """Return the model's name and the id of an inference request, however wrong the rest is."""
    message = parse("RequestName", _split(packet)[0])
    return message.model_name, message.id


def decode(packet: bytes) -> tuple[Request, list[slice]]:
    """Return an inference request, and where in the packet its raw_input_contents are."""
    rest, raw = _split(packet)
    return _decode(rest), raw


def _split(packet: bytes) -> tuple[bytes, list[slice]]:
    """Take the raw contents out of a request, since protobuf would copy them twice.

    Each of a request's fields is a tag, a size and so many bytes. From anything else on, the packet
    is left to protobuf.
    """
    view, rest, raw, start = memoryview(packet), list[memoryview](), list[slice](), 0
    while start < len(packet) and packet[start] & 0x87 == 2 and len(rest) + len(raw) < _MAX_FIELDS:
        size, shift, at = 0, 0, start + 1
        while at < len(packet) and shift < 35:
            size, shift, at = size | (packet[at] & 0x7F) << shift, shift + 7, at + 1
            if packet[at - 1] < 0x80:
                break
        else:
            break
        if at + size > len(packet):
            break
        if packet[start] >> 3 == _RAW_INPUT:
            raw.append(slice(at, at + size))
        else:
            rest.append(view[start : at + size])
        start = at + size
    return _join([*rest, view[start:]]), raw


def _decode(packet: bytes) -> Request:
    message = parse("InferRequest", packet)
    _check_count(len(message.inputs), "inputs")
    _check_count(len(message.outputs), "outputs")
    for tensor in (*message.inputs, *message.outputs):
        _parameters_of(tensor, TensorParameters).check_supported(tensor.name)
    return Request(
        message.model_name,
        message.model_version,
        message.id,
        _parameters_of(message, Parameters),
        tuple(map(_input, message.inputs)),
        tuple(dict.fromkeys(output.name for output in message.outputs)),
        tuple(map(memoryview, message.raw_input_contents)),
    )


def _input(tensor: Any) -> _Input:
    shape = tuple(tensor.shape[: MAX_RANK + 1])
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise InvalidArgumentError(
            f"input {tensor.name!r} needs a shape of up to {MAX_RANK} sizes from 0 up, "
            f"got {list(shape)}."
        )
    contents = tensor.contents
    return _Input(tensor.name, tensor.datatype, shape, contents, bool(contents.ListFields()))


def _parameters_of(message: Any, kind: type[_Parameters]) -> _Parameters:
    if not (given := message.parameters):
        return kind()
    chosen = ((name, given[name].WhichOneof("choice")) for name in given)
    values = {name: getattr(given[name], field) for name, field in chosen if field}
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"the request's parameters are malformed: {error}.") from None


def read_inputs(request: Request, packet: bytes, spans: list[slice]) -> dict[str, Array]:
    """Return the inputs by name. ``spans`` are what ``decode`` gave with the request."""
    inputs: dict[str, Array] = {}
    raw = [*map(memoryview(packet).__getitem__, spans), *request.more_raw]
    if raw and len(raw) != len(request.inputs):
        raise InvalidArgumentError(
            f"raw_input_contents needs an entry for each of the {len(request.inputs)} inputs, "
            f"got {len(raw)}."
        )
    for index, (name, datatype, shape, contents, has_contents) in enumerate(request.inputs):
        if not raw:
            tensors.add_input(inputs, name, datatype, shape, _from_contents, contents)
        elif has_contents:
            raise InvalidArgumentError(f"input {name!r} has contents beside raw_input_contents.")
        else:
            tensors.add_input(inputs, name, datatype, shape, tensors.from_binary, raw[index])
    return inputs


def _check_count(count: int, noun: str) -> None:
    if count > MAX_TENSORS:
        raise InvalidArgumentError(f"a request has up to {MAX_TENSORS} {noun}, got {count:,}.")


def _from_contents(contents: Any, dtype: np.dtype[Any], count: int) -> Array:
    if (field := _TYPED_CONTENTS.get(dtype.name)) is None:
        raise ValueError("that type can come only in raw_input_contents")
    if len(values := getattr(contents, field)) != count:
        raise ValueError(f"it has {len(values):,} elements in {field}")
    flat = np.empty(count, dtype)
    for start in range(0, count, _PIECE_ELEMENTS):
        flat[start : start + _PIECE_ELEMENTS] = values[start : start + _PIECE_ELEMENTS]
    return flat


def outline(request: Request, result: Result) -> list[bytes | memoryview]:
    """Make the parts of an answer, without its parameters. A message is just its fields, joined."""
    check_outputs(request.wanted, result.names, result)
    response = MESSAGES["InferResponse"](model_name=request.name, model_version="1", id=request.id)
    contents: list[bytes | memoryview] = []
    for name in request.wanted or result.names:
        array = result[name]
        datatype, binary = tensors.datatype_of(name, array), tensors.as_binary(array)
        response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        contents += _field_head(_RAW_OUTPUT, len(binary)), binary
    return [response.SerializeToString(), *contents]


def encode(parts: list[bytes | memoryview], parameters: dict[str, Any]) -> bytes:
    return _join([*itertools.starmap(_parameter, parameters.items()), *parts])


def encode_streamed(request: Request, result: Result) -> bytes:
    parameters = report(result, result.priority) | {_FINAL: False}
    parts = [*itertools.starmap(_parameter, parameters.items()), *outline(request, result)]
    return _join([_field_head(_STREAMED_RESPONSE, sum(map(len, parts))), *parts])


def _parameter(name: str, value: float) -> bytes:
    """Encode one of an answer's parameters. A double is the last 8 bytes of its field."""
    if type(value) is float:
        return _parameter_field(name, 0.0)[:-8] + _DOUBLE.pack(value)
    return _parameter_field(name, value)


@lru_cache(maxsize=256, typed=True)
def _parameter_field(name: str, value: float) -> bytes:
    field = {float: "double_param", int: "int64_param", bool: "bool_param"}[type(value)]
    return bytes(MESSAGES["InferResponse"](parameters={name: {field: value}}).SerializeToString())


def _join(parts: list[bytes | memoryview]) -> bytes:
    """Join parts, and let other threads run meanwhile, which ``join`` does only for ``bytes``."""
    if sum(map(len, parts)) <= LARGE_BYTES:
        return b"".join(parts)
    return b"".join(
        [bytes(x[at : at + LARGE_BYTES]) for x in parts for at in range(0, len(x), LARGE_BYTES)]
    )


def encode_end(model: str, request_id: str, error: str = "") -> bytes:
    """Make the last answer to one request of a stream, which has no outputs."""
    answer = MESSAGES["StreamResponse"](
        error_message=error.encode(errors="replace"),
        infer_response={"model_name": model, "model_version": "1", "id": request_id},
    )
    answer.infer_response.parameters[_FINAL].bool_param = True
    return bytes(answer.SerializeToString())


def _field_head(number: int, size: int) -> bytes:
    """Return what precedes a field of ``size`` bytes: its tag, and the size, 7 bits at a time."""
    head = bytearray([number << 3 | 2])
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)
