"""Tensors of text and bytes, and how they cross shared memory.

Such a tensor is *packed*: it travels as one axis of bytes, which hold ``[shape, items]`` in
msgpack. Packed arrays have types of their own, so that none passes for a caller's uint8.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from trilane.runtime.protocol.records import Shape
from trilane.runtime.tensors import EDGE_DTYPES, ELEMENTS, Array, Element, TensorSpec

_PACKED = {element: np.dtype([(name, "u1")]) for name, element in ELEMENTS.items()}
PACKED_ELEMENTS = {dtype: element for element, dtype in _PACKED.items()}

WIRE_DTYPES = EDGE_DTYPES | {name: _PACKED[element] for name, element in ELEMENTS.items()}
"""The type of the array that lies in shared memory, by each name of a type on the wire."""
WIRE_NAMES = {dtype: name for name, dtype in WIRE_DTYPES.items()}

_BYTES = bytes, bytearray, memoryview
_ROWS = list, tuple, np.ndarray
_OUTLINE = msgspec.msgpack.Decoder(tuple[Shape, msgspec.Raw])
_ITEMS: dict[Element, msgspec.msgpack.Decoder[Any]] = {
    str: msgspec.msgpack.Decoder(list[str]),
    bytes: msgspec.msgpack.Decoder(list[bytes]),
}
_BYTES_PER_ITEM = 80
"""The most that a string takes in Python beyond its characters, with its places in two lists."""


def as_sent(spec: TensorSpec) -> TensorSpec:
    """Return the spec of a tensor as it lies in shared memory."""
    return TensorSpec(spec.name, [None], _PACKED[spec.element]) if spec.element else spec


def element_of(value: object) -> Element | None:
    """Tell from its first item whether a value is a tensor of text or of bytes."""
    for _ in range(64):  # A list may contain itself.
        if isinstance(value, str | bytes):
            return str if isinstance(value, str) else bytes
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            return TensorSpec("", None, value.dtype).element
        if isinstance(value, np.ndarray):
            value = value.flat[0] if value.size else ""
        elif isinstance(value, list | tuple) and value:
            value = value[0]
        else:
            break
    return None


def as_strings(value: object, element: Element, *, spell: bool = False) -> Array:
    """Make an array of objects that are all of this type. ``ValueError`` says what came instead.

    Text and bytes convert to each other as UTF-8. With ``spell``, any other item becomes its text.
    """
    try:
        array = np.array(_with_bytes(value), object)
    except Exception as error:  # Other libraries' arrays raise what they like.
        raise ValueError(
            f"a {type(value).__name__} that cannot be made an array: {error}"
        ) from None
    items = array.reshape(-1).tolist()
    if set(map(type, items)) <= {element}:
        return array
    if spell:
        items = [x if isinstance(x, (str, *_BYTES, *_ROWS)) else str(x) for x in items]
    return np.array([_as_element(item, element) for item in items], object).reshape(array.shape)


def _with_bytes(value: object) -> object:
    """Make bytes of each bytearray and memoryview, which numpy would take for a row of numbers."""
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {str, bytes}:
        return list(map(_with_bytes, value))
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _as_element(item: object, element: Element) -> Any:
    if isinstance(item, str):
        return str.__str__(item) if element is str else _utf8(item)
    if not isinstance(item, _BYTES):
        uneven = ", so its rows differ in length" if isinstance(item, _ROWS) else ""
        raise ValueError(f"an item of type {type(item).__name__}{uneven}")
    try:
        return str(item, "utf-8") if element is str else bytes(memoryview(item))
    except UnicodeDecodeError as error:
        raise ValueError(f"bytes that are not UTF-8 at position {error.start}") from None


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise _surrogate(error) from None


def _surrogate(error: UnicodeEncodeError) -> ValueError:
    character = error.object[error.start]
    return ValueError(f"text with the lone surrogate {character!r}, which UTF-8 cannot encode")


def pack(array: Array, element: Element) -> Array:
    """Pack what ``as_strings`` has made. ``ValueError`` says what cannot be packed."""
    try:
        packed = msgspec.msgpack.encode((array.shape, array.reshape(-1).tolist()))
    except UnicodeEncodeError as error:
        raise _surrogate(error) from None
    except msgspec.EncodeError:
        raise ValueError("an item of 4 GiB or more") from None
    return np.frombuffer(packed, _PACKED[element])


def unpack(packed: Array, check_memory: Callable[[int], None] | None = None) -> Array:
    """Make the array of objects. ``ValueError`` says how the packing is wrong.

    The bytes are copied first, since another process may be changing them. ``check_memory`` is
    given the size of the result before that is made.
    """
    try:
        shape, encoded = _OUTLINE.decode(packed.view(np.uint8).tobytes())
        outline = memoryview(encoded)  # type: ignore[arg-type, unused-ignore]
        if (count := _length_of_list(outline)) != math.prod(shape):
            raise ValueError(f"it has {count:,} items for the shape {shape}")
        if check_memory:
            check_memory(count * _BYTES_PER_ITEM + len(outline))
        items = _ITEMS[PACKED_ELEMENTS[packed.dtype]].decode(encoded)
        return np.array(items, object).reshape(shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _length_of_list(encoded: memoryview) -> int:
    """Read a list's length from its head in msgpack. Decoding refuses anything that is no list."""
    width = {0xDC: 2, 0xDD: 4}.get(encoded[0])
    return int.from_bytes(encoded[1 : 1 + width], "big") if width else encoded[0] & 0x0F
