"""The bodies of an inference request and of its answer: JSON, then any binary tensors."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Container, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from trilane.clients.result import Result
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.errors import InvalidArgumentError, NotSupportedError
from trilane.runtime.protocol.records import MAX_TENSORS, Count, Shape
from trilane.runtime.strings import as_strings
from trilane.runtime.tensors import DTYPES, Array, TensorSpec

DATATYPES = {name.upper().replace("FLOAT", "FP"): dtype for name, dtype in DTYPES.items()}
DATATYPES["BYTES"] = np.dtype(object)
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}

_ELEMENTS: dict[str, set[type]] = {"b": {bool}, "f": {int, float}, "i": {int}, "u": {int}}
_ELEMENTS["O"] = {str}
_LENGTH = struct.Struct("<I")  # It precedes each item of a binary BYTES tensor.
_REPORTED = "queue_ms", "run_ms", "paused_ms", "preemptions"


class _TensorParameters(Struct):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class _Input(Struct):
    name: str
    shape: Shape
    datatype: str
    data: list[Any] | None = None
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _Output(Struct):
    name: str
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _Parameters(Struct):
    priority: Annotated[int, Meta(ge=0)] = 0
    timeout: Count = 0
    binary_data_output: bool = False
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False


class _Header(Struct):
    inputs: Annotated[list[_Input], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[_Output], Meta(max_length=MAX_TENSORS)] = []
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)
    id: str | None = None


class Inference(NamedTuple):
    """A decoded inference request.

    ``outputs`` names the outputs that were asked for, and says whether each is to be binary. If it
    is empty all are given, and ``binary`` says how.
    """

    id: str | None
    inputs: dict[str, Array]
    constraints: Overrides
    outputs: dict[str, bool]
    binary: bool


def json_length(body: bytes, header: str | None) -> int:
    """Return how many of the body's bytes are JSON, going by that header if there is one."""
    if header is None:
        return len(body)
    if not (header.isdecimal() and len(header) < 20 and int(header) <= len(body)):
        raise InvalidArgumentError(
            f"Inference-Header-Content-Length must be from 0 to the body's {len(body)} bytes."
        )
    return int(header)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


_JSON = json.JSONDecoder(object_hook=_without_nulls)  # unlike msgspec's, it takes NaN


def decode(body: bytes, length: int) -> Inference:
    """Decode a request's body, whose first ``length`` bytes are JSON."""
    try:
        header = msgspec.convert(_JSON.decode(body[:length].decode("utf-8-sig")), _Header)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidArgumentError(f"the request's JSON is malformed: {error}.") from None
    _refuse_extensions(header)
    inputs, rest = {}, memoryview(body)[length:]
    for tensor in header.inputs:
        if tensor.name in inputs:
            raise InvalidArgumentError(f"input {tensor.name!r} is given twice.")
        size = tensor.parameters.binary_data_size or 0
        inputs[tensor.name], rest = _array(tensor, rest[:size]), rest[size:]
    if rest:
        raise InvalidArgumentError(f"the body has {len(rest):,} bytes more than its inputs.")
    binary = header.parameters.binary_data_output
    asked = ((output.name, output.parameters.binary_data) for output in header.outputs)
    outputs = {name: binary if flag is None else flag for name, flag in asked}
    return Inference(header.id, inputs, _constraints(header.parameters), outputs, binary)


def _refuse_extensions(header: _Header) -> None:
    given = header.parameters
    if given.sequence_id or given.sequence_start or given.sequence_end:
        raise NotSupportedError("sequences are not supported: each request stands alone.")
    for tensor in (*header.inputs, *header.outputs):
        assert isinstance(tensor, _Input | _Output)
        if tensor.parameters.classification or tensor.parameters.shared_memory_region:
            raise NotSupportedError(
                f"{tensor.name!r}: classification and shared memory are not supported."
            )


def _constraints(given: _Parameters) -> Overrides:
    """Translate the parameters. Priority 1 is HIGH, a timeout is in microseconds, 0 is unset."""
    constraints = Overrides()
    if given.priority:
        constraints["priority"] = Priority(max(3 - given.priority, 0))
    if given.timeout:
        constraints["timeout_ms"] = given.timeout / 1000
    return constraints


def _array(tensor: _Input, raw: memoryview) -> Array:
    subject = f"input {tensor.name!r}"
    if (dtype := DATATYPES.get(tensor.datatype)) is None:
        raise InvalidArgumentError(
            f"{subject} has the datatype {tensor.datatype!r:.40}, "
            f"which is none of {', '.join(DATATYPES)}."
        )
    count, size = math.prod(tensor.shape), tensor.parameters.binary_data_size
    if (size is None) == (tensor.data is None):
        raise InvalidArgumentError(f"{subject} needs either data or parameters.binary_data_size.")
    try:
        if tensor.data is not None:
            return _from_json(tensor.data, dtype, count).reshape(tensor.shape)
        if dtype.kind == "O":
            return _split(raw, size, count).reshape(tensor.shape)
        if not size == len(raw) == count * dtype.itemsize:
            raise ValueError(
                f"it needs {count * dtype.itemsize:,} bytes, says {size:,} and has {len(raw):,}"
            )
        flat = np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)
        return flat.reshape(tensor.shape)
    except (ValueError, OverflowError, FloatingPointError) as error:
        raise InvalidArgumentError(
            f"{subject} is no {tensor.datatype} of shape {list(tensor.shape)}: {error}."
        ) from None


def _split(raw: memoryview, size: int | None, count: int) -> Array:
    """Make a flat array of ``count`` items of bytes, each of which comes after its length."""
    if size != len(raw):
        raise ValueError(f"it says that it has {size:,} bytes, and has {len(raw):,}")
    items, end = list[bytes](), 0
    while len(items) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        items.append(bytes(raw[start:end]))
    if len(items) != count or end != len(raw):
        raise ValueError(f"its {len(raw):,} bytes are not {count:,} items, each after its length")
    return np.array(items, object)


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


def encode(model: str, inference: Inference, result: Result) -> tuple[bytes, int | None]:
    """Return the answer's body, and the length of its JSON if binary tensors follow that."""
    check_outputs(inference, result.names, result)
    outputs, binaries = list[dict[str, Any]](), []
    wanted = inference.outputs or dict.fromkeys(result.names, inference.binary)
    for name, binary in wanted.items():
        array = result[name]
        outputs.append({"name": name, "datatype": _datatype(name, array), "shape": array.shape})
        if binary:
            binaries.append(_as_binary(array.reshape(-1)))
            outputs[-1]["parameters"] = {"binary_data_size": len(binaries[-1])}
        else:
            outputs[-1]["data"] = _as_json(name, array.reshape(-1))
    facts = {key: getattr(result, key) for key in _REPORTED}
    facts["priority"] = 3 - result.priority
    answer = {"model_name": model, "model_version": "1", "parameters": facts, "outputs": outputs}
    header = json.dumps(answer if inference.id is None else {"id": inference.id, **answer}).encode()
    return b"".join([header, *binaries]), len(header) if binaries else None


def _datatype(name: str, tensor: Array | TensorSpec) -> str:
    if tensor.dtype not in DATATYPE_NAMES:
        raise NotSupportedError(f"{name!r} is {tensor.dtype}, which this protocol has no type for.")
    return DATATYPE_NAMES[tensor.dtype]


def _as_binary(flat: Array) -> bytes | memoryview:
    if flat.dtype.kind != "O":
        return flat.view(np.uint8).data
    return b"".join(_LENGTH.pack(len(item)) + item for item in as_strings(flat, bytes))


def _as_json(name: str, flat: Array) -> Any:
    try:
        return (as_strings(flat, str) if flat.dtype.kind == "O" else flat).tolist()
    except ValueError as error:
        raise InvalidArgumentError(
            f"output {name!r} has {error}, which JSON cannot hold. Ask for it with binary_data."
        ) from None


def size_of(array: Array, most: int) -> int:
    """Return about how many bytes an array has. Strings are counted only if it may be small."""
    if array.dtype.kind != "O" or array.nbytes >= most:
        return array.nbytes
    return array.nbytes + sum(map(len, array.flat))


def by_number(inputs: dict[str, Array]) -> list[Array]:
    """Order the inputs of a model that declares none. They must be named input_0, input_1, ..."""
    names = [f"input_{number}" for number in range(len(inputs))]
    if inputs.keys() != set(names):
        raise InvalidArgumentError(f"this model declares no inputs, so call them {names}.")
    return [inputs[name] for name in names]


def check_outputs(inference: Inference, names: Sequence[str], aliases: Container[Any]) -> None:
    for name in inference.outputs:
        if name not in names and name not in aliases:
            raise InvalidArgumentError(
                f"there is no output {name!r}; the outputs are {list(names)}."
            )


def describe(spec: TensorSpec) -> dict[str, Any]:
    """Give a tensor's metadata. The protocol has no unknown rank, so that is one dynamic axis."""
    shape = [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]
    described = {"name": spec.name, "datatype": _datatype(spec.name, spec), "shape": shape}
    return described | ({"parameters": {"aliases": spec.aliases}} if spec.aliases else {})


def configure(spec: TensorSpec) -> dict[str, Any]:
    """Give a tensor's entry in a model's configuration, where BYTES is called STRING."""
    described = describe(spec)
    kind = described["datatype"].replace("BYTES", "STRING")
    return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": described["shape"]}
