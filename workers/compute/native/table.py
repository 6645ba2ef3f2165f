"""A table of native calls: how steps record one, and how it runs.

A table is a list of records, made of 64-bit words, which the kernel ``walk`` goes through.

    a call      the kernel's address, its cost in cycles, the lengths of the next two parts;
                its arguments; and (argument, loop level, stride) for each that a loop moves
    a loop end  0, the loop's level, its number of turns, and the length of its body

Each call is a task, short enough that an interrupt need only be checked for between calls.

While a table is recorded, a loop's counter is the integer ``1 << 64 * (level + 1)``. Sums and
multiples of counters are then ordinary arithmetic, and ``call`` reads each stride back as a digit.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.program import Code
from trilane.workers.compute.native import loader
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team import Team
from trilane.workers.compute.workspace import Arena, DType, never_interrupt

MAX_DEPTH, MAX_WORDS, WORD_GROUP = 64, 264, 4
WALK, COPY, SHARE, ASSIST = range(4)
"""The numbers of the kernels that every model's code starts with."""
INTERRUPTED = 1
"""The status that ``walk`` returns when the checkpoint has raised."""
TASK_CYCLES = 300_000
"""Steps cut their work into calls of about this cost at most: a tenth of a millisecond."""
POLL_CYCLES = 1_000_000
"""The walk calls the checkpoint whenever its calls have cost this many cycles in all."""

_SHARED_CYCLES = 20_000
"""A loop of fewer cycles is not shared, since it would be over before other threads could help."""
_HALF, _WORD = 1 << 63, (1 << 64) - 1
_NATIVE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Library:
    """A model's code, loaded and ready to be called on this many threads."""

    def __init__(self, code: Code, threads: int = 1) -> None:
        self._memory = loader.executable(code.text)
        start = address_of(self._memory)
        self.kernels = [(start + offset, arguments) for offset, arguments in code.entries]
        self.walk = _NATIVE(self.kernels[WALK][0])
        self.team = Team(threads, self._assist) if threads > 1 else None

    def close(self) -> None:
        if self.team:
            self.team.close()
        self.team = None

    def _assist(self, board: int, run: int) -> None:
        _NATIVE(self.kernels[ASSIST][0])(_packed(self.kernels[ASSIST][1], board=board, run=run))


def _packed(names: Sequence[str], **arguments: int) -> bytes:
    return struct.pack(f"{len(names)}q", *map(arguments.__getitem__, names))


class _Poller:
    """Lets native code call a checkpoint.

    An exception cannot unwind native code, so it is kept, and raised once the walk has returned.
    """

    def __init__(self) -> None:
        self.checkpoint: Callable[[], None] = never_interrupt
        self.raised: list[BaseException] = []
        self._function = _NATIVE(self._poll)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def _poll(self, _: int) -> int:
        try:
            self.checkpoint()
        except BaseException as error:
            self.raised.append(error)
        return len(self.raised)


class Table:
    """The recorded calls of one plan's native steps, and the memory that they point to."""

    def __init__(self, library: Library, temporaries: Arena) -> None:
        self.library, self.words = library, array("q")
        self.held: list[Array] = []
        """The constants that steps have made for their calls, such as lists of offsets."""
        self.scratch_bytes = 0
        self._temporaries, self._used, self._depth = temporaries, 0, 0
        self._shared_turns, self._needs_team = 0, False
        self._scratch = temporaries.take(0)
        self._owners: dict[int, object] = {id(self._scratch): self._scratch}
        """All the memory that the records point to."""

    def start_step(self, tensors: Iterable[Array]) -> None:
        """Keep a step's tensors alive, and let it reuse the scratch space."""
        self._used = 0
        for tensor in tensors:
            owner = tensor if tensor.base is None else tensor.base
            self._owners[id(owner)] = owner

    def scratch(self, dtype: DType, *shape: int) -> Array:
        """Take an uninitialised array from the scratch space. It lasts to the end of the step."""
        size = aligned(math.prod(shape) * dtype.itemsize)
        self.scratch_bytes = max(self.scratch_bytes, self._used + size)
        if self._used + size > len(self._scratch):
            self._scratch = self._temporaries.take(self._used + size)
            self._owners[id(self._scratch)] = self._scratch
        self._used += size
        return np.ndarray(shape, dtype, self._scratch, self._used - size)

    @contextlib.contextmanager
    def returning_scratch(self) -> Iterator[None]:
        """Give back, at the end of a ``with``, the scratch arrays that were taken within it."""
        used = self._used
        yield
        self._used = used

    def hold(self, constant: Array) -> int:
        """Keep an array for as long as the table lives, and give its address."""
        owner = constant if constant.base is None else constant.base
        if id(owner) not in self._owners:
            self._owners[id(owner)] = owner
            self.held.append(constant)
        return address_of(constant)

    def call(self, kernel: int, cycles: int, /, **arguments: int) -> None:
        """Record a call of about this many cycles. The kernel gets only the arguments it uses."""
        address, names = self.library.kernels[kernel]
        words, strides = [arguments[name] for name in names], list[int]()
        if self._shared_turns and (team := self.library.team):
            shift = 64 * (self._depth + 1)
            steps = [word + (1 << shift - 1) >> shift for word in words]
            firsts = [word - (step << shift) for word, step in zip(words, steps, strict=True)]
            words = [team.address, address, self._shared_turns, len(words), *firsts, *steps]
            address = self.library.kernels[SHARE][0]
            cycles = cycles * self._shared_turns // team.size
        assert len(words) <= MAX_WORDS and self._depth <= MAX_DEPTH
        for place, word in enumerate(words):
            if not -_HALF <= word < _HALF:
                words[place], level = (word + _HALF & _WORD) - _HALF, 0
                while word := word + _HALF >> 64:
                    if stride := (word + _HALF & _WORD) - _HALF:
                        strides += place, level, stride
                    level += 1
        words += [0] * (-len(words) % WORD_GROUP)
        self.words.extend([address, cycles + 50, len(words), len(strides), *words, *strides])

    def loop(self, count: int) -> Iterator[int]:
        """Record a loop around the calls that the body of a ``for`` over this records.

        The body itself runs once, with a counter as described at the top of this module.
        """
        if count == 1:
            yield 0
        elif count:
            start, level = len(self.words), self._depth
            self._depth += 1
            yield 1 << 64 * (level + 1)
            self._depth -= 1
            self.words.extend((0, level, count, len(self.words) - start))

    def shared_loop(self, count: int, cycles: int) -> Iterator[int]:
        """Record a ``loop`` around one call of this cost, whose turns threads take in any order."""
        team = self.library.team
        if not team or count < 2 or count * cycles < _SHARED_CYCLES:
            yield from self.loop(count)
            return
        self._needs_team, each = True, max(POLL_CYCLES // cycles, 1)
        for first, self._shared_turns in self.blocks(count, each * team.size):  # noqa: B020
            yield first + (1 << 64 * (self._depth + 1))
        self._shared_turns = 0

    def blocks(self, total: int, size: int) -> Iterator[tuple[int, int]]:
        """Cut a range into blocks of this size and a shorter last one, as (start, size)."""
        for turn in self.loop(total // size):
            yield turn * size, size
        if total % size:
            yield total - total % size, total % size

    def tiles(
        self, shape: Sequence[int], most: int, multiple: int = 1
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Cut a grid into tiles of at most ``most`` points, and yield their starts and sizes.

        A tile spans the last axes whole, and a part of the axis before them. A part of the last
        axis is a multiple of ``multiple``, unless it ends that axis.
        """
        inner, most = math.prod(shape[1:]), max(most, 1)
        if not shape:
            yield [], []
        elif inner <= most:
            step = even_size(shape[0], most // max(inner, 1), multiple if len(shape) == 1 else 1)
            for start, size in self.blocks(shape[0], step):
                yield [start, *[0] * (len(shape) - 1)], [size, *shape[1:]]
        else:
            for start in self.loop(shape[0]):
                for starts, sizes in self.tiles(shape[1:], most, multiple):
                    yield [start, *starts], [1, *sizes]

    def runner(
        self, begin: int, end: int, explain: Callable[[int], Exception]
    ) -> Callable[[Callable[[], None]], None]:
        """Return a function that runs these records with a checkpoint. The table must be complete.

        If a call fails, the function raises what ``explain`` gives for the place of that call's
        record.
        """
        base, poller, walk = self.words.buffer_info()[0], _poller(), self.library.walk
        arguments = _packed(
            self.library.kernels[WALK][1],
            begin=base + 8 * begin,
            end=base + 8 * end,
            interval=POLL_CYCLES,
            poll=poller.address or 0,
        )

        def run(checkpoint: Callable[[], None], _alive: Table = self) -> None:
            poller.checkpoint = checkpoint
            if status := walk(arguments):
                raise (
                    poller.raised.pop() if status == INTERRUPTED else explain((status - base) // 8)
                )

        team = self.library.team
        return team.awake()(run) if team and self._needs_team else run


_poller = cache(_Poller)
"""The process's one poller. It is made on first use, as a callback needs executable memory."""


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """Choose a block size that cuts ``total`` evenly into the fewest blocks of up to ``most``.

    It is rounded up to a multiple of ``multiple``, and so may exceed ``most``.
    """
    count = max(-(-total // max(most, 1)), 1)
    return max(-(-total // (count * multiple)), 1) * multiple


def bits_of(number: float, dtype: DType) -> int:
    """Encode a number as an argument, which the kernel reads from the start of its 64-bit word."""
    return int.from_bytes(np.array(number, dtype).tobytes().ljust(8, b"\0"), "little", signed=True)
