"""The saved form of a ``Graph``: the calls that built it, which the daemon makes again.

After the magic comes one msgpack ``Recording``. Calls name operators and options as the public
methods do, so the format lasts as long as those do. Tensors are numbered in the order in which they
were made.
"""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import msgspec

from trilane.workers.compute.limits import MAX_NODES

MAGIC = b"TRLGRAPH"
VERSION = 1

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class _Record(msgspec.Struct, tag=str.lower, forbid_unknown_fields=True):
    """The base of the recorded calls. Each is tagged with its class's name in lower case."""


class Input(_Record):
    """A call of ``Graph.input``."""

    name: str
    shape: tuple[_Natural | None, ...]
    dtype: str
    quant: tuple[float, int] | None


class Constant(_Record):
    """A call of ``Graph.constant``, or an array that was given in the place of a tensor."""

    shape: tuple[_Natural, ...]
    dtype: str
    data: bytes
    """The elements, in C order and little-endian."""
    quant: tuple[float | list[float], int | list[int]] | None
    axis: int


class Apply(_Record):
    """A call of an operator's method. ``operands`` has the numbers of its tensors."""

    op: str
    operands: dict[str, _Natural | list[_Natural | None] | None]
    options: dict[str, Any]


class Output(_Record):
    """A call of ``Graph.output``."""

    name: str
    tensor: _Natural


RecordedOp: TypeAlias = Input | Constant | Apply | Output


class Versioned(msgspec.Struct):
    """The part of a recording that every release can read."""

    version: int


class Recording(Versioned):
    """A whole graph."""

    calls: Annotated[list[RecordedOp], msgspec.Meta(max_length=MAX_NODES)]
