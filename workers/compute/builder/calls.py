"""A ``Graph`` as bytes: the calls that built it, which the daemon makes again.

After the magic comes one msgpack ``Recording``. Calls name operators and options as the public
methods do, so the format lasts as long as those. Tensors are numbered in the order of their making.
"""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import msgspec

from trilane.workers.compute.limits import MAX_NODES

MAGIC = b"TRLGRAPH"
VERSION = 1

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class _Record(msgspec.Struct, tag=str.lower, forbid_unknown_fields=True):
    pass


class Input(_Record):
    name: str
    shape: tuple[_Natural | None, ...]
    dtype: str
    quant: tuple[float, int] | None


class Constant(_Record):
    shape: tuple[_Natural, ...]
    dtype: str
    data: bytes
    """In C order, little-endian."""
    quant: tuple[float | list[float], int | list[int]] | None
    axis: int


class Apply(_Record):
    op: str
    operands: dict[str, _Natural | list[_Natural | None] | None]
    options: dict[str, Any]


class Output(_Record):
    name: str
    tensor: _Natural


RecordedOp: TypeAlias = Input | Constant | Apply | Output


class Versioned(msgspec.Struct):
    version: int


class Recording(Versioned):
    calls: Annotated[list[RecordedOp], msgspec.Meta(max_length=MAX_NODES)]
