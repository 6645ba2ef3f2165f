"""An ONNX model as an image: its large weights, its graph, the graph's length (u64), and ``Flags``.

The graph refers to the weights as external data in the file ``WEIGHTS``, which is the image.
"""

from __future__ import annotations

import enum
import struct
from typing import BinaryIO

WEIGHTS = "image"

_TRAILER = struct.Struct("<QB")


class Flags(enum.Flag):
    """What a worker must leave undone when it loads an image: optimising, packing, a trial run."""

    NONE = 0
    OPTIMISED = 1
    UNPACKED = 2
    UNTRIED = 4


def graph_of(image: memoryview) -> bytes:
    """Return the serialised model that an image holds after its weights."""
    end = len(image) - _TRAILER.size
    return bytes(image[end - _TRAILER.unpack_from(image, end)[0] : end])


def flags_of(image: memoryview) -> Flags:
    return Flags(image[-1])


def finish(image: BinaryIO, graph: bytes, flags: Flags) -> None:
    """Write the rest of an image whose weights are written."""
    image.write(_TRAILER.pack(image.write(graph), flags.value))
    image.flush()
