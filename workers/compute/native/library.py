"""A model's loaded code, and the one call into it that runs a table."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache

from trilane.workers.compute.ir.program import Code
from trilane.workers.compute.native import loader
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team import TEAM
from trilane.workers.compute.native.team.board import CHECK
from trilane.workers.compute.workspace import never_interrupt

WALK, COPY, ASSIST, PERFORM = range(4)
"""The numbers of the kernels that every model's code starts with."""
INTERRUPTED = 1
"""The status that ``walk`` returns when the checkpoint has raised."""
POLL_CYCLES = 1_000_000
"""The walk calls the checkpoint whenever its calls have cost this many cycles in all."""

_NATIVE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Library:
    """A model's code, loaded and ready to be called."""

    def __init__(self, code: Code) -> None:
        self._memory = loader.executable(code.text)
        start = address_of(self._memory)
        self.kernels = [(start + offset, arguments) for offset, arguments in code.entries]
        self.walk = _NATIVE(self.kernels[WALK][0])
        self.assist = self._memory[code.entries[ASSIST][0] : code.entries[ASSIST + 1][0]].data
        """The code that helpers run between tasks. It works at any address."""


def make_runner(
    library: Library,
    words: array[int],
    begin: int,
    end: int,
    explain: Callable[[int], Exception],
    table: object,
) -> Callable[[Callable[[], None]], None]:
    """Do the work of ``Table.runner``. The function that it returns keeps ``table`` alive."""
    base, poller, walk = words.buffer_info()[0], _poller(), library.walk
    arguments = _packed(
        library.kernels[WALK][1],
        begin=base + 8 * begin,
        end=base + 8 * end,
        interval=POLL_CYCLES,
        poll=poller.address or 0,
        board=TEAM.address,
        perform=library.kernels[PERFORM][0],
    )

    def run(checkpoint: Callable[[], None], _alive: object = table) -> None:
        poller.checkpoint = checkpoint
        if status := walk(arguments):
            raise (poller.raised.pop() if status == INTERRUPTED else explain((status - base) // 8))

    return run


def _packed(names: Sequence[str], **arguments: int) -> bytes:
    return struct.pack(f"{len(names)}q", *map(arguments.__getitem__, names))


class _Poller:
    """Lets native code call a checkpoint, and tend the team.

    An exception cannot unwind native code, so it is kept, and raised once the walk has returned.
    """

    def __init__(self) -> None:
        self.checkpoint: Callable[[], None] = never_interrupt
        self.raised: list[BaseException] = []
        self._function = _NATIVE(self._poll)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def _poll(self, reason: int | None) -> int:
        try:
            if (reason := reason or 0) == CHECK:
                self.checkpoint()
            TEAM.tend(reason)
        except BaseException as error:
            self.raised[:] = [error]
        return len(self.raised)


_poller = cache(_Poller)
"""The process's one poller. It is made on first use, as a callback needs executable memory."""
