"""An inference request and its answer, as protobuf messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from trilane.clients.gateway.core import tensors
from trilane.clients.gateway.core.parameters import Parameters, TensorParameters, report
from trilane.clients.gateway.core.service import check_outputs
from trilane.clients.gateway.grpc.schema import MESSAGES
from trilane.clients.result import Result
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.records import MAX_RANK, MAX_TENSORS
from trilane.runtime.tensors import Array

_Parameters = TypeVar("_Parameters", Parameters, TensorParameters)

_RAW_OUTPUT, _STREAMED_RESPONSE = 6, 2  # the numbers of those fields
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


def parse(kind: str, packet: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(packet)
    except DecodeError:
        raise InvalidArgumentError("the request is not this method's message.") from None


def parameters_of(given: Mapping[str, Any], kind: type[_Parameters]) -> _Parameters:
    if not given:
        return kind()
    chosen = ((name, given[name].WhichOneof("choice")) for name in given)
    values = {name: getattr(given[name], field) for name, field in chosen if field}
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"the request's parameters are malformed: {error}.") from None


def wanted_outputs(request: Any) -> list[str]:
    _check_count(len(outputs := request.outputs), "outputs")
    for output in outputs:
        parameters_of(output.parameters, TensorParameters).check_supported(output.name)
    return list(dict.fromkeys([output.name for output in outputs]))


def read_inputs(request: Any) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    given, raw = request.inputs, request.raw_input_contents
    _check_count(len(given), "inputs")
    if raw and len(raw) != len(given):
        raise InvalidArgumentError(
            f"raw_input_contents needs an entry for each of the {len(given)} inputs, "
            f"got {len(raw)}."
        )
    for index, x in enumerate(given):
        name, shape = x.name, x.shape[: MAX_RANK + 1]
        parameters_of(x.parameters, TensorParameters).check_supported(name)
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise InvalidArgumentError(
                f"input {name!r} needs a shape of up to {MAX_RANK} sizes from 0 up, got {shape}."
            )
        if not raw:
            tensors.add_input(inputs, name, x.datatype, shape, _from_contents, x.contents)
        elif x.HasField("contents") and x.contents.ListFields():
            raise InvalidArgumentError(f"input {name!r} has contents beside raw_input_contents.")
        else:
            content = memoryview(raw[index])
            tensors.add_input(inputs, name, x.datatype, shape, tensors.from_binary, content)
    return inputs


def _check_count(count: int, noun: str) -> None:
    if count > MAX_TENSORS:
        raise InvalidArgumentError(f"a request has up to {MAX_TENSORS} {noun}, got {count:,}.")


def _from_contents(contents: Any, dtype: np.dtype[Any], count: int) -> Array:
    if (field := _TYPED_CONTENTS.get(dtype.name)) is None:
        raise ValueError("that type can come only in raw_input_contents")
    if len(values := getattr(contents, field)) != count:
        raise ValueError(f"it has {len(values):,} elements in {field}")
    return np.fromiter(values, dtype, count)


def encode(request: Any, wanted: list[str], result: Result, is_streamed: bool = False) -> bytes:
    """Make an answer. Its tensors are appended as bytes, which spares protobuf's two copies."""
    check_outputs(wanted, result.names, result)
    response = _response_to(request, False if is_streamed else None)
    for name, value in report(result).items():
        field = "double_param" if isinstance(value, float) else "int64_param"
        setattr(response.parameters[name], field, value)
    contents: list[bytes | memoryview] = []
    for name in wanted or result.names:
        array = result[name]
        datatype, binary = tensors.datatype_of(name, array), tensors.as_binary(array)
        response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        contents += _field_head(_RAW_OUTPUT, len(binary)), binary
    parts = [response.SerializeToString(), *contents]
    if is_streamed:
        parts.insert(0, _field_head(_STREAMED_RESPONSE, sum(map(len, parts))))
    return b"".join(parts)


def encode_end(request: Any, error: str = "") -> bytes:
    """Make the last answer to one request of a stream, which has no outputs."""
    response = _response_to(request, True)
    packet: bytes = MESSAGES["StreamResponse"](
        error_message=error.encode(errors="replace"), infer_response=response
    ).SerializeToString()
    return packet


def _response_to(request: Any, is_final: bool | None) -> Any:
    response = MESSAGES["InferResponse"](
        model_name=request.model_name, model_version="1", id=request.id
    )
    if is_final is not None:
        response.parameters["triton_final_response"].bool_param = is_final
    return response


def _field_head(number: int, size: int) -> bytes:
    """Return what precedes a field of ``size`` bytes: its tag, and the size, 7 bits at a time."""
    head = bytearray([number << 3 | 2])
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)
