"""Collects the LLVM IR of the kernel that is being written."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

from trilane.workers.compute.native.target import Target

_current: ContextVar[KernelWriter] = ContextVar("function")


class KernelWriter:
    """The text of one kernel's function, as far as it has been written.

    Every kernel takes a pointer to its arguments, which are 64-bit words, and returns a status.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.arguments: list[str] = []
        """The names of the words, in the order in which the kernel first used them."""
        self.stack: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.block = "%entry"
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def assign(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = self.new_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")
        self.block = label

    def text(self) -> str:
        width = self.target.lanes * 32
        return "\n".join(
            [
                *sorted(self.declarations),
                "define i64 @kernel(ptr %arguments) nounwind",
                f'"prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" {{',
                "entry:",
                *self.stack,
                *self.lines,
                "ret i64 0",
                "}",
            ]
        )


@contextlib.contextmanager
def writing(target: Target) -> Iterator[KernelWriter]:
    """Start a kernel, to which the vector layer adds its instructions within the ``with``."""
    function = KernelWriter(target)
    token = _current.set(function)
    try:
        yield function
    finally:
        _current.reset(token)


def current() -> KernelWriter:
    return _current.get()


def lanes() -> int:
    """How many float32 numbers one of the target's registers holds."""
    return current().target.lanes
