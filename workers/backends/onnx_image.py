"""An ONNX model as an image: its large weights, then its graph, then the graph's length (u64).

The graph refers to the weights as external data in the file ``WEIGHTS``, which is the image.
"""

from __future__ import annotations

import copy
import math
import struct
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, BinaryIO

from trilane.runtime.errors import InvalidModelError
from trilane.runtime.system.shm import aligned

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

WEIGHTS = "image"

_LENGTH = struct.Struct("<Q")
_LARGE_BYTES = 1024
_MOST_REPACKED_BYTES = 256 * 2**20
"""Each worker repacks its own copy of the products' float weights, unless they are larger."""


def graph_of(image: memoryview) -> bytes:
    """Return the serialised model that an image holds after its weights."""
    end = len(image) - _LENGTH.size
    return bytes(image[end - _LENGTH.unpack_from(image, end)[0] : end])


def write(
    model: ModelProto,
    external_files: Mapping[str, memoryview],
    image: BinaryIO,
    name: str = WEIGHTS,
) -> None:
    """Write a model's image, moving its large weights out of ``model`` to the file ``name``.

    No tensor keeps a location that the model's author chose, since the engine would open it.
    """
    from trilane.workers.compute.importers.reading import tensors_within

    external = []
    for tensor in model.graph.initializer:
        data = _take_bytes(tensor, external_files)
        may_be_sizes = len(tensor.dims) == 1 and tensor.data_type in (tensor.INT32, tensor.INT64)
        if len(data) >= _LARGE_BYTES and not may_be_sizes:  # Shape inference needs sizes inline.
            external.append((tensor, image.seek(aligned(image.tell())), image.write(data)))
        elif data:
            tensor.raw_data = bytes(data)
    for tensor in tensors_within(model):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = bytes(_take_bytes(tensor, external_files))
    for tensor, offset, length in external:
        tensor.data_location = tensor.EXTERNAL
        for key, value in (("location", name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    image.write(_LENGTH.pack(image.write(model.SerializeToString())))
    image.flush()


def hide_large_matrices(model: ModelProto) -> list[TensorProto]:
    """If a model's products have very large float weights, turn those into inputs and return them.

    The engine copies each weight several times while it optimises and saves a graph. It has next to
    nothing to gain from seeing these, which only products and lookups read.
    """
    graph = model.graph
    readers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.op_type)
    found = [
        index
        for index, tensor in enumerate(graph.initializer)
        if tensor.data_location == tensor.EXTERNAL
        and tensor.data_type == tensor.FLOAT
        and readers[tensor.name] <= {"MatMul", "Gemm", "Gather"}
    ]
    multiplied = (
        x for x in map(graph.initializer.__getitem__, found) if readers[x.name] - {"Gather"}
    )
    if sum(4 * math.prod(tensor.dims) for tensor in multiplied) <= _MOST_REPACKED_BYTES:
        return []
    hidden = [copy.deepcopy(graph.initializer.pop(index)) for index in reversed(found)][::-1]
    for tensor in hidden:
        declared = graph.input.add(name=tensor.name).type.tensor_type
        declared.elem_type = tensor.data_type
        for size in tensor.dims:
            declared.shape.dim.add(dim_value=size)
    return hidden


def _take_bytes(
    tensor: TensorProto, external_files: Mapping[str, memoryview]
) -> bytes | memoryview:
    """Remove a tensor's raw or external data from it, and return that data."""
    from trilane.workers.compute.importers.from_onnx.tensors import external_bytes
    from trilane.workers.compute.shapes import OperandError

    try:
        external = tensor.data_location == tensor.EXTERNAL
        data = external_bytes(tensor, external_files) if external else tensor.raw_data
    except OperandError as error:
        raise InvalidModelError(f"tensor {tensor.name!r} {error}") from None
    for field in ("raw_data", "data_location", "external_data"):
        tensor.ClearField(field)
    return data
