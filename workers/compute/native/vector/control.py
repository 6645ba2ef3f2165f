"""Loops and conditions of the running code, written as Python's ``for`` and ``with``.

A value that changes from turn to turn lives in the list ``carrying``: the body reads and replaces
its items, and afterwards the list holds the last ones.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from trilane.workers.compute.native.vector.memory import Pointer, Span, argument
from trilane.workers.compute.native.vector.values import INDEX, Index, Value, alike, constant, emit
from trilane.workers.compute.native.vector.writer import current

_SHORT = 32


def loop(
    start: Index, stop: Index, step: Index = 1, carrying: list[Any] | None = None
) -> Iterator[Value]:
    """Count up as ``range`` does."""
    carried = [] if carrying is None else carrying
    state = [*alike(start), *carried]
    with repeat(state) as keep_going:
        keep_going(state[0] < stop)
        carried[:] = tested = state[1:]
        yield state[0]
        state[:] = [state[0] + step, *carried]
    carried[:] = tested


@contextlib.contextmanager
def repeat(carrying: list[Any]) -> Iterator[Any]:
    """Run the body again and again, until the function that it is given is called with false."""
    function = current()
    head, end, entry = function.new_name(), function.new_name(), function.block
    function.lines.append(f"br label {head}")
    function.start_block(head)
    first, place = list(carrying), len(function.lines)
    carrying[:] = inner = [value.renamed(function.new_name()) for value in first]
    function.lines += [""] * len(first)

    def keep_going(condition: Value) -> None:
        rest = function.new_name()
        function.lines.append(f"br {condition}, label {rest}, label {end}")
        function.start_block(rest)

    yield keep_going
    for line, (phi, old, new) in enumerate(zip(inner, first, carrying, strict=True), place):
        sources = f"[{old.text}, {entry}], [{new.text}, {function.block}]"
        function.lines[line] = f"{phi.text} = phi {phi.type} {sources}"
    function.lines.append(f"br label {head}")
    function.start_block(end)
    carrying[:] = inner


@contextlib.contextmanager
def when(condition: Value, carrying: list[Any] | None = None) -> Iterator[None]:
    """Run the body only if the condition holds."""
    function, carried = current(), [] if carrying is None else carrying
    body, end, entry, first = function.new_name(), function.new_name(), function.block, carried[:]
    function.lines.append(f"br {condition}, label {body}, label {end}")
    function.start_block(body)
    yield
    last = function.block
    function.lines.append(f"br label {end}")
    function.start_block(end)
    carried[:] = [
        old.renamed(function.assign(f"phi {old.type} [{old.text}, {entry}], [{new.text}, {last}]"))
        for old, new in zip(first, carried, strict=True)
    ]


def leave_if(condition: Value, status: Index) -> None:
    """Return this status from the kernel if the condition holds."""
    with when(condition):
        function = current()
        function.lines.append(f"ret {alike(status)[0]}")
        function.start_block(function.new_name())


def call(address: Pointer, *arguments: Pointer | Index) -> Value:
    """Call a kernel, or a C function that takes only pointers and integers."""
    given = (x if isinstance(x, Pointer) else alike(x)[0] for x in arguments)
    return emit(f"call i64 {address.text}({', '.join(map(str, given))})", INDEX)


class Extent(NamedTuple):
    """An argument that counts elements, with what is known of it when the code is written.

    A call may cover a block of the elements, if that starts at a multiple of ``lanes``.
    """

    name: str
    lanes: int
    tail: int | None
    """How many elements are left after the last whole vector, or ``None`` if that is dynamic."""
    size: int | None = None
    """The number of elements, if it is small and the same in every call. It then needs no loop."""

    @classmethod
    def of(cls, name: str, size: object, lanes: int) -> Extent:
        """Describe an extent whose ``size`` is an ``int``, or anything else if it is dynamic."""
        return cls(name, lanes, size % lanes if isinstance(size, int) else None)

    @classmethod
    def whole(cls, name: str, size: object, lanes: int) -> Extent:
        """As ``of``, for a kernel whose calls always cover the whole of a short extent."""
        short = size if isinstance(size, int) and size <= _SHORT else None
        return cls.of(name, size, lanes)._replace(size=short)

    def spans(self, vectors: int = 1, carrying: list[Any] | None = None) -> Iterator[Span]:
        """Loop over the elements: ``vectors`` vectors at a time, then one, and then the tail."""
        if self.size is not None:
            whole = self.size - self.size % self.lanes
            yield from (Span(first, self.lanes) for first in range(0, whole, self.lanes))
            yield from [Span(whole, self.lanes, self.tail)] * bool(self.tail)
            return
        size, start = argument(self.name), constant(0, INDEX)
        for width in dict.fromkeys((vectors * self.lanes, self.lanes)):
            stop = size & -width
            for first in loop(start, stop, width, carrying):
                yield Span(first, width)
            start = stop
        if self.tail != 0:  # A block of whole vectors has no tail, whatever the entire extent has.
            with when(size > start, carrying):
                yield Span(start, self.lanes, self.tail or size - start)
