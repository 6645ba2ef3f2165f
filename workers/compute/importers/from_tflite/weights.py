"""Decodes a file's constants into plain arrays, whether they are packed or sparse."""

from __future__ import annotations

import math

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute.importers.from_tflite.file import FileTensor, Sparsity, Subgraph
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import BUDGET_BYTES, BUDGET_PER_WEIGHT_BYTE
from trilane.workers.compute.ops.base import ALL_TYPES
from trilane.workers.compute.shapes import OperandError, check_limits
from trilane.workers.compute.workspace import DType

_DTYPES = {dtype.name: dtype for dtype in ALL_TYPES}
_COMPLEX = {name: np.dtype(name) for name in ("complex64", "complex128")}
_PACKED = {"int4": (4, np.int8), "uint4": (4, np.uint8), "int2": (2, np.int8)}
"""The bits of each type that shares its bytes, and the type that its constants become."""


def dtype_of(tensor: FileTensor) -> DType:
    """Return the type of a tensor that the model computes."""
    if tensor.unsupported or tensor.type not in _DTYPES:
        raise NotSupportedError(tensor.unsupported or f"type {tensor.type}")
    return _DTYPES[tensor.type]


def is_quantised(tensor: FileTensor) -> bool:
    """Whether a tensor has scales that count. LiteRT's kernels derive those of a wider bias."""
    return tensor.type in ("int8", "uint8", "int16", *_PACKED) and any(tensor.scales)


class Weights:
    """The constants of one file. Each is decoded once, and all of them within one budget."""

    def __init__(self, file_bytes: int) -> None:
        self._room = BUDGET_BYTES + BUDGET_PER_WEIGHT_BYTE * file_bytes
        self._values: dict[tuple[int, int], list[Value]] = {}

    def values(self, graph: Subgraph, index: int) -> list[Value]:
        """Return a constant's elements as they are stored, or a complex one's two parts."""
        if (graph.index, index) not in self._values:
            array = self._dense(graph.tensors[index])
            parts = [array.real.copy(), array.imag.copy()] if array.dtype.kind == "c" else [array]
            self._values[graph.index, index] = list(map(constant, parts))
        return self._values[graph.index, index]

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise NotSupportedError("weights that unpack to many times the file's size")

    def _dense(self, tensor: FileTensor) -> Array:
        check_limits(tuple(tensor.shape))
        count, data = math.prod(tensor.shape), np.frombuffer(tensor.data or b"", np.uint8)
        if tensor.type in _PACKED and not tensor.unsupported:
            bits, kind = _PACKED[tensor.type]
            self._spend(len(data) * 8 // bits)
            # The first element is in a byte's lowest bits. Shifting it down extends its sign.
            shifts = np.arange(8 - bits, -1, -bits).astype(kind)
            values = ((data.view(kind)[:, None] << shifts) >> (8 - bits)).reshape(-1)
            values = values[:count] if len(values) < count + 8 // bits else values
        elif len(data) % (dtype := _COMPLEX.get(tensor.type) or dtype_of(tensor)).itemsize:
            raise OperandError(f"reads {len(data)} bytes, which are no elements of {dtype}")
        else:
            values = data != 0 if dtype.kind == "b" else np.require(data.view(dtype), None, "A")
        if tensor.sparsity:
            self._spend(count * values.itemsize + 8 * len(values))
            return _densified(values, tensor.shape, tensor.sparsity)
        if len(values) != count:
            raise OperandError(
                f"reads {len(data)} bytes, which do not make {tensor.type} {tensor.shape}"
            )
        return np.reshape(values, tensor.shape)


def _densified(values: Array, shape: list[int], sparsity: Sparsity) -> Array:
    """Walk a sparse tensor's tree level by level, with the place of each entry in the result."""
    sizes, strides = _axes(shape, sparsity)
    places, most = np.zeros(1, np.int64), max(len(values), 1 << 24)
    for axis, (size, segments, indices) in zip(sparsity.order, sparsity.levels, strict=True):
        if segments is None or indices is None:
            if size != sizes[axis] or len(places) * size > most:
                raise OperandError(f"reads a sparse tensor whose levels do not make {shape}")
            places = np.add.outer(places, np.arange(size) * strides[axis]).reshape(-1)
            continue
        ends = segments[: len(places) + 1].astype(np.int64)
        counts = np.diff(ends)
        if len(counts) != len(places) or ends[:1].any() or counts.min(initial=0) < 0:
            raise OperandError("reads a sparse tensor with bad segments")
        children = indices[: counts.sum()].astype(np.int64)
        if len(children) != counts.sum() or ((children < 0) | (children >= sizes[axis])).any():
            raise OperandError("reads a sparse tensor with bad indices")
        places = places.repeat(counts) + children * strides[axis]
    if len(places) > len(values):
        raise OperandError(f"reads {len(values)} values for {len(places)} places")
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[places] = values[: len(places)]
    return dense


def _axes(shape: list[int], sparsity: Sparsity) -> tuple[list[int], list[int]]:
    """Return the size and the stride of each axis of a sparse tensor, those of its blocks last."""
    order, blocked, levels = sparsity
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if sorted(order) != list(range(len(shape) + len(blocked))):
        raise OperandError(f"reads a sparse tensor of shape {shape} in the order {order}")
    for axis in blocked:
        size = levels[order.index(len(sizes))].size
        if not 0 <= axis < len(shape) or size < 1 or sizes[axis] % size:
            raise OperandError(f"reads a sparse tensor whose blocks do not make {shape}")
        sizes.append(size)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // size, strides[axis] * size
    return sizes, strides
