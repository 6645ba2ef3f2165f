"""The Open Inference Protocol's types, and its binary form of a tensor."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from trilane.runtime.errors import InvalidArgumentError, NotSupportedError
from trilane.runtime.strings import as_strings
from trilane.runtime.tensors import DTYPES, Array, TensorSpec

_Content = TypeVar("_Content")

DATATYPES = {name.upper().replace("FLOAT", "FP"): dtype for name, dtype in DTYPES.items()}
DATATYPES["BYTES"] = np.dtype(object)
_DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_LENGTH = struct.Struct("<I")  # It precedes each item of a binary BYTES tensor.


def add_input(
    inputs: dict[str, Array],
    name: str,
    datatype: str,
    shape: Sequence[int],
    flatten: Callable[[_Content, np.dtype[Any], int], Array],
    content: _Content,
) -> None:
    """Add an input. ``flatten`` gives its elements, or says with a ``ValueError`` what is wrong."""
    if name in inputs:
        raise InvalidArgumentError(f"input {name!r} is given twice.")
    if (dtype := DATATYPES.get(datatype)) is None:
        raise InvalidArgumentError(
            f"input {name!r} has the datatype {datatype!r:.40}, "
            f"which is none of {', '.join(DATATYPES)}."
        )
    try:
        inputs[name] = flatten(content, dtype, math.prod(shape)).reshape(shape)
    except (ValueError, OverflowError, FloatingPointError) as error:
        raise InvalidArgumentError(
            f"input {name!r} is no {datatype} of shape {list(shape)}: {error}."
        ) from None


def from_binary(raw: memoryview, dtype: np.dtype[Any], count: int) -> Array:
    """Make a flat array of ``count`` elements. Numbers are not copied."""
    if dtype.kind == "O":
        return _split(raw, count)
    if len(raw) != count * dtype.itemsize:
        raise ValueError(f"it needs {count * dtype.itemsize:,} bytes, and has {len(raw):,}")
    return np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)


def _split(raw: memoryview, count: int) -> Array:
    items, end = list[bytes](), 0
    while len(items) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        items.append(bytes(raw[start:end]))
    if len(items) != count or end != len(raw):
        raise ValueError(f"its {len(raw):,} bytes are not {count:,} items, each after its length")
    return np.array(items, object)


def as_binary(array: Array) -> memoryview:
    """Return a tensor's bytes. Those of numbers are the array's own memory."""
    flat = array.reshape(-1)
    if flat.dtype.kind != "O":
        return flat.view(np.uint8).data
    return memoryview(b"".join(_LENGTH.pack(len(x)) + x for x in as_strings(flat, bytes)))


def datatype_of(name: str, tensor: Array | TensorSpec) -> str:
    if (datatype := _DATATYPE_NAMES.get(tensor.dtype)) is None:
        raise NotSupportedError(f"{name!r} is {tensor.dtype}, which this protocol has no type for.")
    return datatype


def describe(spec: TensorSpec) -> dict[str, Any]:
    """Give a tensor's metadata. The protocol has no unknown rank, so that is one dynamic axis."""
    shape = [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]
    described = {"name": spec.name, "datatype": datatype_of(spec.name, spec), "shape": shape}
    return described | ({"parameters": {"aliases": spec.aliases}} if spec.aliases else {})


def configure(spec: TensorSpec) -> dict[str, Any]:
    """Give a tensor's entry in a model's configuration, where BYTES is called STRING."""
    described = describe(spec)
    kind = described["datatype"].replace("BYTES", "STRING")
    return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": described["shape"]}
