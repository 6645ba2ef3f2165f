"""The bodies of an inference request and of its answer: JSON, then any binary tensors."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from trilane.clients.gateway.core import tensors
from trilane.clients.gateway.core.parameters import Parameters, TensorParameters
from trilane.clients.gateway.core.service import check_outputs
from trilane.clients.gateway.http.messages import Response
from trilane.clients.models.view import ModelView
from trilane.clients.result import Result
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.records import MAX_TENSORS, Shape
from trilane.runtime.strings import as_strings
from trilane.runtime.tensors import Array

_PIECE_ELEMENTS = 4096
"""How many elements are written as JSON before other requests get a turn."""

_ELEMENTS: dict[str, set[type]] = {"b": {bool}, "f": {int, float}, "i": {int}, "u": {int}}
_ELEMENTS["O"] = {str}
_ZEROS = bytes(8)
_BINARY_HEADERS = "Content-Type: application/octet-stream\r\nInference-Header-Content-Length: "


class _Input(Struct):
    name: str
    shape: Shape
    datatype: str
    data: list[Any] | None = None
    parameters: TensorParameters = TensorParameters()


class _Output(Struct):
    name: str
    parameters: TensorParameters = TensorParameters()


class Inference(Struct, dict=True):
    """The JSON of an inference request."""

    inputs: Annotated[list[_Input], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[_Output], Meta(max_length=MAX_TENSORS)] = []
    parameters: Parameters = Parameters()
    id: str | None = None

    @cached_property
    def wanted(self) -> dict[str, bool]:
        """The names of the outputs that were asked for, and whether each is to be binary."""
        binary, wanted = self.parameters.binary_data_output, {}
        for output in self.outputs:
            output.parameters.check_supported(output.name)
            flag = output.parameters.binary_data
            wanted[output.name] = binary if flag is None else flag
        return wanted

    def wants_only_binary(self) -> bool:
        return all(self.wanted.values()) if self.outputs else self.parameters.binary_data_output


def json_length(headers: Mapping[str, str], body_bytes: int | None) -> int | None:
    """Return how many of the body's bytes are JSON, if that is known."""
    if (given := headers.get("inference-header-content-length")) is None:
        return body_bytes
    if given.isdecimal() and len(given) < 20 and (body_bytes is None or int(given) <= body_bytes):
        return int(given)
    raise InvalidArgumentError(
        "Inference-Header-Content-Length must be from 0 to the number of the body's bytes."
    )


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


_STRICT = msgspec.json.Decoder(Inference)
_LENIENT = json.JSONDecoder(object_hook=_without_nulls)


def decode(text: bytes | memoryview) -> Inference:
    """Decode a request's JSON. Clients also send NaN and nulls, which the quick decoder refuses."""
    try:
        try:
            return _STRICT.decode(text)
        except msgspec.DecodeError:
            return msgspec.convert(_LENIENT.decode(str(text, "utf-8-sig")), Inference)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidArgumentError(f"the request's JSON is malformed: {error}.") from None


def raw_request(model: ModelView, size: int) -> Inference:
    """Make up the JSON of a raw binary request, whose whole body is the model's one input."""
    spec = model.inputs[0] if len(model.inputs) == 1 else None
    if spec is None or (axes := (None,) if spec.shape is None else spec.shape).count(None) > 1:
        raise InvalidArgumentError(
            "a raw binary request, with Inference-Header-Content-Length 0, needs a model that "
            "declares one input, with one dynamic axis at most. Send JSON ahead of the bytes."
        )
    fixed = math.prod(axis for axis in axes if axis is not None)
    count = 1 if spec.element else size // spec.dtype.itemsize
    shape = tuple(count // max(fixed, 1) if axis is None else axis for axis in axes)
    datatype, binary = tensors.datatype_of(spec.name, spec), TensorParameters(size)
    return Inference(
        [_Input(spec.name, shape, datatype, None, binary)], [], Parameters(binary_data_output=True)
    )


def read_inputs(inference: Inference, binary: memoryview, is_raw: bool) -> dict[str, Array]:
    """Return the inputs by name. ``binary`` is what follows the JSON."""
    inputs: dict[str, Array] = {}
    for x in inference.inputs:
        x.parameters.check_supported(x.name)
        size = x.parameters.binary_data_size
        if (size is None) == (x.data is None):
            raise InvalidArgumentError(
                f"input {x.name!r} needs either data or parameters.binary_data_size."
            )
        if size is None:
            data, x.data = x.data or [], None  # A large list is freed once it is an array.
            tensors.add_input(inputs, x.name, x.datatype, x.shape, _from_json, data)
        else:
            flatten = _as_one_item if is_raw and x.datatype == "BYTES" else _from_binary
            tensors.add_input(inputs, x.name, x.datatype, x.shape, flatten, (binary[:size], size))
            binary = binary[size:]
    if binary:
        raise InvalidArgumentError(f"the body has {len(binary):,} bytes more than its inputs.")
    return inputs


def blank_inputs(inference: Inference, binary_bytes: int) -> dict[str, Array] | None:
    """Return arrays without memory that stand for the inputs, in the order of the body.

    This gives ``None`` unless the rest of the body is just these arrays' bytes.
    """
    blanks: dict[str, Array] = {}
    for x in inference.inputs:
        x.parameters.check_supported(x.name)
        dtype, size = tensors.DATATYPES.get(x.datatype), x.parameters.binary_data_size
        if dtype is None or dtype.kind not in "iuf" or x.data is not None or x.name in blanks:
            return None
        if not size or size > binary_bytes or size != math.prod(x.shape) * dtype.itemsize:
            return None
        blanks[x.name] = np.ndarray(x.shape, dtype, _ZEROS, 0, (0,) * len(x.shape))
        binary_bytes -= size
    return None if binary_bytes else blanks


def _from_binary(content: tuple[memoryview, int], dtype: np.dtype[Any], count: int) -> Array:
    raw, size = content
    if size != len(raw):
        needs = "" if dtype.kind == "O" else f"needs {count * dtype.itemsize:,} bytes, "
        raise ValueError(f"it {needs}says {size:,} and has {len(raw):,}")
    return tensors.from_binary(raw, dtype, count)


def _as_one_item(content: tuple[memoryview, int], dtype: np.dtype[Any], _: int) -> Array:
    return np.array([bytes(content[0])], dtype)


def _from_json(data: list[Any], dtype: np.dtype[Any], count: int) -> Array:
    """Make a flat array of ``count`` elements from a flat or nested JSON list."""
    is_nested = data and isinstance(data[0], list)
    flat = np.array(data, object).reshape(-1).tolist() if is_nested else data
    if wrong_types := set(map(type, flat)) - _ELEMENTS[dtype.kind]:
        raise ValueError(
            f"it has a {min(kind.__name__ for kind in wrong_types)} among its elements"
        )
    if len(flat) != count:
        raise ValueError(f"it has {len(flat):,} elements")
    with np.errstate(over="raise"):
        return np.array(flat, dtype)


class Outline:
    """An answer without its parameters: the rest of its JSON, and the binary tensors after that."""

    def __init__(self, fields: dict[str, Any], binaries: list[memoryview]) -> None:
        self._rest, self._binaries = memoryview(msgspec.json.encode(fields))[1:], binaries

    def respond(self, parameters: dict[str, Any]) -> Response:
        start = b'{"parameters":%b,' % msgspec.json.encode(parameters)
        if not self._binaries:
            return Response([start, self._rest])
        headers = f"{_BINARY_HEADERS}{len(start) + len(self._rest)}\r\n"
        return Response([start, self._rest, *self._binaries], 200, headers)


async def outline(model: str, inference: Inference, result: Result) -> Outline:
    check_outputs(wanted := inference.wanted, result.names, result)
    outputs, binaries = list[dict[str, Any]](), list[memoryview]()
    wanted = wanted or dict.fromkeys(result.names, inference.parameters.binary_data_output)
    for name, binary in wanted.items():
        array = result[name]
        output = {"name": name, "datatype": tensors.datatype_of(name, array), "shape": array.shape}
        if binary:
            binaries.append(tensors.as_binary(array))
            outputs.append({**output, "parameters": {"binary_data_size": len(binaries[-1])}})
        else:
            outputs.append({**output, "data": await _as_json(name, array.reshape(-1))})
    fields: dict[str, Any] = {"model_name": model, "model_version": "1", "outputs": outputs}
    if inference.id is not None:  # It may have a lone surrogate, which only ``json`` can write.
        fields["id"] = msgspec.Raw(json.dumps(inference.id))
    return Outline(fields, binaries)


async def _as_json(name: str, flat: Array) -> msgspec.Raw:
    text = bytearray(b"[")
    for start in range(0, len(flat), _PIECE_ELEMENTS):
        if start:
            text += b","
            await asyncio.sleep(0)
        text += _as_list(name, flat[start : start + _PIECE_ELEMENTS])[1:-1]
    text += b"]"
    return msgspec.Raw(text)


def _as_list(name: str, piece: Array) -> bytes:
    if piece.dtype.kind == "f" and not np.isfinite(piece).all():  # which msgspec writes as null
        return json.dumps(piece.tolist()).encode()
    try:
        items = as_strings(piece, str) if piece.dtype.kind == "O" else piece
    except ValueError as error:
        raise InvalidArgumentError(
            f"output {name!r} has {error}, which JSON cannot hold. Ask for it with binary_data."
        ) from None
    return msgspec.json.encode(items.tolist())
