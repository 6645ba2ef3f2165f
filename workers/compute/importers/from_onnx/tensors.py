"""ONNX's element types and stored tensors, external data included."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import BUDGET_BYTES, MIB
from trilane.workers.compute.ops.base import ALL_TYPES
from trilane.workers.compute.ops.layers.blockwise import unpack_bits
from trilane.workers.compute.shapes import OperandError, check_limits
from trilane.workers.compute.workspace import DType

_DTYPES = {int(onnx.helper.np_dtype_to_tensor_dtype(dtype)): dtype for dtype in ALL_TYPES}
_NARROW = {
    code: np.dtype(np.uint8 if name.startswith("U") else np.int8, metadata={"bits": int(name[-1])})
    for name, code in TensorProto.DataType.items()
    if name in ("INT2", "UINT2", "INT4", "UINT4")
}
"""Integers of under 8 bits are held in bytes, whose type remembers their width."""


def element_type(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise OperandError(f"has no valid element type (code {code})")
    raise NotSupportedError(f"type {TensorProto.DataType.Name(code).lower()}")


def stored_type(code: int) -> DType:
    """As ``element_type``, for a tensor that may also be of quantised integers of under 8 bits."""
    return _NARROW[code] if code in _NARROW else element_type(code)


def bits_in(dtype: DType) -> int:
    return int(dtype.metadata["bits"]) if dtype.metadata else 8 * dtype.itemsize


def _size(dims: Sequence[int], dtype: DType) -> int:
    return -(-math.prod(dims) * bits_in(dtype) // 8)


def text(field: str | bytes) -> str:
    """Read a string field, for which protobuf gives bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def read_tensor(tensor: TensorProto, external_files: Mapping[str, memoryview]) -> Array:
    dtype, shape = stored_type(tensor.data_type), tuple(tensor.dims)
    check_limits(shape)
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = external_bytes(tensor, external_files)
    elif tensor.HasField("raw_data"):
        raw = memoryview(tensor.raw_data)
    else:
        try:
            return onnx.numpy_helper.to_array(tensor).astype(dtype)
        except (ValueError, TypeError) as error:
            raise OperandError(f"has data that does not fit shape {shape}: {error}") from None
    if len(raw) != _size(shape, dtype):
        raise OperandError(f"has {len(raw)} bytes of data, which do not make {dtype} {shape}")
    if (spare := 8 - bits_in(dtype)) > 0:
        numbers = unpack_bits(np.frombuffer(raw, np.uint8), bits_in(dtype))[: math.prod(shape)]
        return ((numbers << spare).view(dtype) >> spare).view(dtype).reshape(shape)
    array = np.frombuffer(raw, dtype).reshape(shape)
    return array.view(np.uint8).astype(bool) if dtype.kind == "b" else array


def read_sparse(sparse: onnx.SparseTensorProto, external_files: Mapping[str, memoryview]) -> Array:
    """Read a sparse tensor as a dense one."""
    values, indices = (read_tensor(x, external_files) for x in (sparse.values, sparse.indices))
    check_limits(shape := tuple(sparse.dims))
    if math.prod(shape) * values.itemsize > BUDGET_BYTES:
        raise NotSupportedError(f"a sparse tensor of over {BUDGET_BYTES // MIB} MiB")
    dense = np.zeros(math.prod(shape), values.dtype)
    try:
        flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim > 1 else indices
        dense[flat.astype(np.int64, casting="safe")] = values
    except (ValueError, TypeError, IndexError) as error:
        raise OperandError(f"has indices that do not fit shape {shape}: {error}") from None
    return dense.reshape(shape)


def external_entries(tensor: TensorProto) -> dict[str, str]:
    """Return where a tensor's external data is: its "location", and any "offset" and "length"."""
    entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    if not entries.get("location"):
        raise InvalidModelError(f"tensor '{text(tensor.name)}' is external, but names no file")
    return entries


def external_bytes(tensor: TensorProto, external_files: Mapping[str, memoryview]) -> memoryview:
    entries = external_entries(tensor)
    if (file := external_files.get(entries["location"])) is None:
        raise NotSupportedError(f"external data in '{entries['location']}', which was not sent")
    size = entries.get("length") or _size(tensor.dims, stored_type(tensor.data_type))
    try:
        offset, length = int(entries.get("offset", 0)), int(size)
    except ValueError:
        raise OperandError("has an external offset or length that is not a number") from None
    if min(offset, length) < 0 or offset + length > len(file):
        raise OperandError(
            f"needs bytes {offset} to {offset + length} of '{entries['location']}', which has "
            f"{len(file)}; that file is truncated or belongs to another model"
        )
    return file[offset : offset + length]
