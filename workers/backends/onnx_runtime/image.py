"""An ONNX model as an image: its large weights, its graph, the graph's length (u64), and ``Flags``.

The graph refers to the weights as external data in the file ``WEIGHTS``, which is the image.
An output that the model only passes on from an input is a placeholder, whose name says which.
"""

from __future__ import annotations

import enum
import re
import struct
from typing import Any, BinaryIO

WEIGHTS = "image"
SHAPE_NODES = "trilane/shape nodes"
"""In an accelerator's image, the metadata that lists in JSON the nodes that only compute shapes."""

_TRAILER = struct.Struct("<QB")
_PLACEHOLDER = re.compile(r"trilane/input ([0-9]{1,9}) as/(.*)", re.DOTALL)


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


def placeholder(index: int, name: str) -> str:
    """Name the placeholder for the output ``name``, which is the input of this index."""
    return f"trilane/input {index} as/{name}"


def passed_on(session: Any) -> dict[int, tuple[int, str]]:
    """Map the index of each placeholder among the outputs to its input's index and its name."""
    found = enumerate(_PLACEHOLDER.fullmatch(output.name) for output in session.get_outputs())
    count = len(session.get_inputs())
    return {out: (int(x[1]), x[2]) for out, x in found if x and int(x[1]) < count}


def finish(image: BinaryIO, graph: bytes, flags: Flags) -> None:
    """Write the rest of an image whose weights are written."""
    image.write(_TRAILER.pack(image.write(graph), flags.value))
    image.flush()
