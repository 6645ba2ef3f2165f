"""Moves a model's weights from the files that it names to its image."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from onnx import ModelProto, TensorProto

from trilane.runtime.errors import InvalidModelError
from trilane.runtime.system.shm import aligned
from trilane.workers.backends.onnx_runtime.image import WEIGHTS
from trilane.workers.compute.importers.from_onnx.order import stored_names
from trilane.workers.compute.importers.from_onnx.tensors import external_bytes, external_entries
from trilane.workers.compute.shapes import OperandError

_LARGE_BYTES = 1024
_LARGE_SIZES_BYTES = 2**20
"""Shape inference reads a list of sizes only if it is in the graph."""
_BITS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8}
"""The widths of the element types whose names do not give them."""


def write(model: ModelProto, files: Mapping[str, memoryview], image: BinaryIO) -> None:
    """Write the main graph's large weights to an image, and put all others into ``model``.

    No tensor keeps a location that the model's author chose, since the engine would open it.
    Tensors of one name stay in ``model``: the engine would find only one of them in the image.
    """
    external, names = [], Counter(stored_names(model.graph))
    names.update(name for node in model.graph.node for name in node.output)
    for tensor in model.graph.initializer:
        data = _take_bytes(tensor, files)
        may_be_sizes = len(tensor.dims) == 1 and tensor.data_type in (tensor.INT32, tensor.INT64)
        is_large = len(data) >= (_LARGE_SIZES_BYTES if may_be_sizes else _LARGE_BYTES)
        if is_large and names[tensor.name] == 1:
            external.append((tensor, image.seek(aligned(image.tell())), image.write(data)))
        elif data:
            tensor.raw_data = bytes(data)
    for tensor in _tensors_within(model):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = bytes(_take_bytes(tensor, files))
    for tensor, offset, length in external:
        tensor.data_location = tensor.EXTERNAL
        for key, value in (("location", WEIGHTS), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))


def external_size(tensor: TensorProto, files: Mapping[str, memoryview]) -> int:
    """Return how many of a tensor's bytes lie outside the parsed model."""
    return len(_external(tensor, files)) if tensor.data_location == tensor.EXTERNAL else 0


def _take_bytes(tensor: TensorProto, files: Mapping[str, memoryview]) -> bytes | memoryview:
    """Remove a tensor's raw or external data from it, and return that data."""
    data = _external(tensor, files) if tensor.data_location == tensor.EXTERNAL else tensor.raw_data
    for field in ("raw_data", "data_location", "external_data"):
        tensor.ClearField(field)
    return data


def _external(tensor: TensorProto, files: Mapping[str, memoryview]) -> memoryview:
    """Find a tensor's external data. The engine takes a length of 0 for one that is left out."""
    try:
        if external_entries(tensor).get("length", "") in ("", "0"):
            length = -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)
            tensor.external_data.add(key="length", value=str(length))
        return external_bytes(tensor, files)
    except OperandError as error:
        raise InvalidModelError(f"tensor {tensor.name!r} {error}") from None


def _bits(code: int) -> int:
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else ""
    if width := re.search(r"\d+", name):
        return int(width[0])
    if name not in _BITS:
        raise OperandError(f"is external, but has no element type of a fixed size (code {code})")
    return _BITS[name]


def _tensors_within(message: Any) -> Iterator[TensorProto]:
    """Yield every tensor in a protobuf message.

    Reflection misses none, even in a field that nothing else reads or that ONNX adds later.
    """
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_within(inner)
