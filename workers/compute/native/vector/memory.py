"""Pointers, and a kernel's arguments. No load or store touches a byte beyond its own elements."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from trilane.workers.compute.native.vector.values import (
    BOOL,
    INDEX,
    INT32,
    Index,
    Operand,
    Value,
    alike,
    constant,
    emit,
    intrinsic,
    type_name,
    vector_of,
    where,
)
from trilane.workers.compute.native.vector.writer import current
from trilane.workers.compute.workspace import DType

BYTE = np.dtype(np.uint8)
LINE_BYTES = 64


class Span(NamedTuple):
    """The elements that one vector covers: from ``start``, all its lanes or only ``live`` ones."""

    start: Index
    lanes: int
    live: Index | None = None

    def mask(self) -> Value:
        assert self.live is not None
        count = self.live.to(INT32) if isinstance(self.live, Value) else self.live
        return vector_of(range(self.lanes), INT32) < count

    def padded(self, x: Value, filling: Operand) -> Value:
        """Put the filling in the lanes that hold no element."""
        return x if self.live is None else where(self.mask(), x, filling)


class Pointer:
    """A typed address. Indexing it with a number reaches a scalar, and with a ``Span`` a vector."""

    __slots__ = ("dtype", "text")
    type = "ptr"

    def __init__(self, text: str, dtype: DTypeLike) -> None:
        self.text, self.dtype = text, np.dtype(dtype)

    def __str__(self) -> str:
        return f"ptr {self.text}"

    def renamed(self, text: str) -> Pointer:
        return Pointer(text, self.dtype)

    def of(self, dtype: DTypeLike) -> Pointer:
        """Return the same address, as a pointer to another type."""
        return Pointer(self.text, dtype)

    @property
    def _stored(self) -> DType:
        return BYTE if self.dtype == BOOL else self.dtype

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int) and not elements:
            return self
        step = f"getelementptr {type_name(self._stored)}, {self}, {alike(elements)[0]}"
        return self.renamed(current().assign(step))

    def __getitem__(self, place: Index | Span) -> Value:
        span = place if isinstance(place, Span) else Span(place, 0)
        at, dtype = self + span.start, self._stored
        if span.live is None or _in_pieces(span):
            lanes = span.live if isinstance(span.live, int) else span.lanes
            loaded = emit(f"load {type_name(dtype, lanes)}, {at}, align 1", dtype, lanes)
            return loaded.resized(span.lanes).to(self.dtype)
        zeros = constant(0, dtype, span.lanes)
        name, operands = f"masked.load.{zeros.suffix}.p0", (at, span.mask(), zeros)
        return zeros.renamed(intrinsic(name, zeros.type, *operands)).to(self.dtype)

    def __setitem__(self, place: Index | Span, value: Operand) -> None:
        span = place if isinstance(place, Span) else Span(place, 0)
        given = value if isinstance(value, Value) else constant(value, self.dtype)
        at, stored = self + span.start, given.broadcast(span.lanes).to(self._stored)
        if span.live is None or _in_pieces(span):
            stored = stored.resized(span.live) if isinstance(span.live, int) else stored
            current().lines.append(f"store {stored}, {at}, align 1")
        else:
            intrinsic(f"masked.store.{stored.suffix}.p0", "void", stored, at, span.mask())

    def address(self) -> Value:
        return emit(f"ptrtoint {self} to i64", INDEX)

    def prefetch(self) -> None:
        """Start bringing this line into the second-level cache. Any address will do."""
        intrinsic("prefetch.p0", "void", self, "i32 0", "i32 2", "i32 1")


def _in_pieces(span: Span) -> bool:
    """Whether a known count is moved in pieces of exact sizes. Only AVX-512 has fast masks.

    Even there, LLVM forgets to narrow a stored element that is alone in its register's mask.
    """
    return isinstance(span.live, int) and (current().target.lanes < 16 or span.live % 8 == 1)


def pointer_at(address: Value, dtype: DTypeLike) -> Pointer:
    return Pointer(current().assign(f"inttoptr {address} to ptr"), dtype)


def on_stack(dtype: DTypeLike, count: int) -> Pointer:
    function = current()
    name = function.new_name()
    function.stack.append(f"{name} = alloca i8, i32 {count * np.dtype(dtype).itemsize}, align 64")
    return Pointer(name, dtype)


def all_arguments() -> Pointer:
    return Pointer("%arguments", INDEX)


def argument(name: str, dtype: DTypeLike = INDEX) -> Value:
    """Load the number that the caller gives under this name."""
    names = current().arguments
    if name not in names:
        names.append(name)
    return (all_arguments() + names.index(name)).of(dtype)[0]


def pointer(name: str, dtype: DTypeLike) -> Pointer:
    """Load the address that the caller gives under this name."""
    return pointer_at(argument(name), dtype)
