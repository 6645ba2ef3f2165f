"""A table of native calls: what it holds, and how steps record one.

A table is a list of records, made of 64-bit words, which the kernel ``walk`` goes through.

    a call      the kernel's address, its cost in cycles, the lengths of the next two parts;
                its arguments; and (argument, loop level, stride) for each that a loop moves
    a loop end  0, the loop's level, its number of turns, and the length of its body
    a phase     1, and the rest of what ``team/phases.py`` puts before records that threads share

Each call is short enough that an interrupt need only be checked for between calls. A table does not
depend on the number of threads, so neither do its results.

While a table is recorded, a loop's counter is the integer ``1 << 64 * (level + 1)``. Sums and
multiples of counters are then ordinary arithmetic, and ``call`` reads each stride back as a digit.
The first two levels are no loops. They are 0 for a run's owner, and for a helper they are the
address of its private scratch space and 1. A larger digit for the first level is the mark of one of
the step's tensors (see ``loader.marking``).
"""

from __future__ import annotations

import bisect
import contextlib
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import Array
from trilane.workers.compute.native import loader
from trilane.workers.compute.native.library import Library, make_runner
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team.board import MAX_DEPTH, PRIVATE_BYTES
from trilane.workers.compute.native.team.phases import PHASE_MARK, Head, Node
from trilane.workers.compute.workspace import Arena, DType

FIRST_LEVEL, MAX_WORDS, WORD_GROUP = 2, 264, 4
TASK_CYCLES = 300_000
"""Steps cut their work into calls of about this cost at most: a tenth of a millisecond."""

_SHARED_CYCLES = 16_000
"""Work of fewer cycles is not shared, since it would be over before other threads could help."""
_CLAIM_CYCLES = 15_000
"""Tasks are not cut smaller than this, and smaller ones are claimed several at a time."""
_TASKS = 32
"""How many tasks a phase is cut into, if that leaves them neither too short nor too long."""
_LONGEST_TASK_CYCLES = 600_000
"""A phase with a longer task is not shared, since a helper could not leave its CPU in time."""
_HALF, _WORD = 1 << 63, (1 << 64) - 1


class Table:
    """The recorded calls of one plan's native steps, and the memory that they point to."""

    def __init__(
        self,
        library: Library,
        temporaries: Arena,
        *,
        shares: bool = True,
        base: Table | None = None,
    ) -> None:
        self.library, self.words, self.shares = library, array("q"), shares
        """Without ``shares``, it gets no phases, and work is cut only as one thread needs."""
        self.held: list[Array] = []
        """The constants that steps have made for their calls, such as lists of offsets."""
        self._held_in_step: set[int] = set()
        self.pointers: list[tuple[int, int]] = []
        """The place of each word that had a mark, with the position of the tensor that it marks."""
        self._base = base
        """The table that it copies records from, and whose memory it therefore needs."""
        self.scratch_bytes: int = base.scratch_bytes if base else 0
        self._temporaries, self._used, self._depth = temporaries, 0, FIRST_LEVEL
        self.cycles, self._turns = 0, 1
        """The cost of all the calls, each counted once for each turn of its loops."""
        self.phases: Counter[tuple[int, int]] = Counter()
        """How often the walk meets a phase of so many claims and so many cycles."""
        self._nodes: list[Node] | None = None
        """Where in a phase's index the next task belongs, unless a call would be no task."""
        self._task_cycles = self._phase_start = self._private_bytes = 0
        self._scratch = temporaries.take(0)
        self._owners: dict[int, object] = {id(self._scratch): self._scratch}
        """The memory of the tensors and the scratch space that the records point to."""

    def start_step(self, tensors: Iterable[Array | None]) -> None:
        """Keep a step's tensors alive, and let it reuse the scratch space."""
        self._used = 0
        self._held_in_step.clear()
        for tensor in tensors:
            if tensor is not None:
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

    def private(self, dtype: DType, *shape: int) -> int:
        """Take scratch space of which each thread in this phase has its own. Give its address."""
        owners = self.scratch(dtype, *shape)
        if self._nodes is None:
            return address_of(owners)
        offset, address = self._private_bytes, address_of(owners)
        self._private_bytes += aligned(owners.nbytes)
        return address + (1 << 64) + (offset - address << 128)

    def hold(self, constant: Array) -> int:
        """Keep an array for as long as the table lives, and give its address."""
        address = address_of(constant)
        owner: object = constant if constant.base is None else constant.base
        is_scratch = owner is self._scratch or getattr(owner, "base", None) is self._scratch
        is_kept = is_scratch or address > _WORD  # A marked address is in one of the step's tensors.
        if constant.size and not is_kept and id(owner) not in self._held_in_step:
            self._held_in_step.add(id(owner))
            self.held.append(constant)
        return address

    def call(self, kernel: int, cycles: int, /, **arguments: int) -> None:
        """Record a call of about this many cycles. The kernel gets only the arguments it uses."""
        address, names = self.library.kernels[kernel]
        words, strides = [arguments[name] for name in names], list[int]()
        assert len(words) <= MAX_WORDS and self._depth <= MAX_DEPTH
        for place, word in enumerate(words):
            if not -_HALF <= word < _HALF:
                words[place], level = (word + _HALF & _WORD) - _HALF, 0
                while word := word + _HALF >> 64:
                    stride = (word + _HALF & _WORD) - _HALF
                    if not level and stride >= loader.FIRST_MARK:
                        at = len(self.words) + 4 + place
                        self.pointers.append((at, stride - loader.FIRST_MARK))
                    elif stride:
                        strides += place, level, stride
                    level += 1
        words += [0] * (-len(words) % WORD_GROUP)
        self.words.extend([address, cycles + 50, len(words), len(strides), *words, *strides])
        self.cycles += (cycles + 50) * self._turns
        if self._nodes is not None:
            self._add_task(len(self.words) - 4 - len(words) - len(strides), cycles + 50)

    def loop(self, count: int) -> Iterator[int]:
        """Record a loop around the calls that the body of a ``for`` over this records.

        The body itself runs once, with a counter as described at the top of this module.
        """
        if count == 1:
            yield 0
        elif count:
            start, level, outer = len(self.words), self._depth, self._nodes
            self._depth, self._turns = level + 1, self._turns * count
            self._nodes = inner = None if outer is None else list[Node]()
            yield 1 << 64 * (level + 1)
            self._depth, self._turns, self._nodes = level, self._turns // count, outer
            self.words.extend((0, level, count, len(self.words) - start))
            if outer is not None and inner:
                outer.append(Node.over(inner, count, level))

    @contextlib.contextmanager
    def shared(self, cycles: int) -> Iterator[int]:
        """Record a phase of about this cost: each call in the ``with`` is a task for any thread.

        It gives the most cycles that a task should have. Within another phase it adds its tasks to
        that, and within a task it does nothing.
        """
        if self._task_cycles or cycles < _SHARED_CYCLES or not self.shares:
            outer, self._task_cycles = self._task_cycles, self._task_cycles or TASK_CYCLES
            yield self._task_cycles
            self._task_cycles = outer
            return
        self._task_cycles = min(max(cycles // _TASKS, _CLAIM_CYCLES), TASK_CYCLES)
        self._phase_start, self._private_bytes, before = len(self.words), 0, self.cycles
        self._nodes = nodes = list[Node]()
        yield self._task_cycles
        self._task_cycles, self._nodes = 0, None
        self._index_phase(Node.over(nodes), (self.cycles - before) // self._turns)

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        """Make one task of the calls in the ``with``, so that one thread makes them in order."""
        nodes, limit, start, before = self._nodes, self._task_cycles, len(self.words), self.cycles
        self._nodes, self._task_cycles = None, limit and TASK_CYCLES
        yield
        self._nodes, self._task_cycles = nodes, limit
        self._add_task(start, (self.cycles - before) // self._turns)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Make the first task in the ``with`` a preparation of private scratch space.

        Each thread that takes any of the other tasks does that one first.
        """
        outer = self._nodes
        self._nodes = inner = None if outer is None else list[Node]()
        yield
        self._nodes = outer
        if outer is not None and inner and len(inner) > 1:
            node, (_, cycles, begin, end, *_) = Node.over(inner[1:]), inner[0]
            outer.append(node._replace(longest=node.longest + cycles, begin=begin, end=end))

    def _add_task(self, start: int, cycles: int) -> None:
        if self._nodes is not None:
            first = self._phase_start
            self._nodes.append(Node(1, cycles, start - first, len(self.words) - first))

    def _index_phase(self, root: Node, cycles: int) -> None:
        """Put a head and an index before a phase's records, if threads can share them."""
        if root.tasks < 2 or root.longest > _LONGEST_TASK_CYCLES:
            return
        batch = max(min(_CLAIM_CYCLES * root.tasks // cycles, TASK_CYCLES // root.longest), 1)
        if batch < root.tasks < 1 << 31 and self._private_bytes <= PRIVATE_BYTES:
            index, start = root.words(), self._phase_start
            body = len(Head._fields) + len(index)
            end = body + len(self.words) - start
            head = Head(PHASE_MARK, cycles, root.tasks, batch, self._depth, body, end)
            self.words[start:start] = array("q", [*head, *index])
            moved = bisect.bisect(self.pointers, (start,))
            self.pointers[moved:] = [(at + body, x) for at, x in self.pointers[moved:]]
            self.phases[-(-root.tasks // batch), cycles] += self._turns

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
        return make_runner(self.library, self.words, begin, end, explain, self)


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """Choose a block size that cuts ``total`` evenly into the fewest blocks of up to ``most``.

    It is rounded up to a multiple of ``multiple``, and so may exceed ``most``.
    """
    count = max(-(-total // max(most, 1)), 1)
    return max(-(-total // (count * multiple)), 1) * multiple


def bits_of(number: float, dtype: DType) -> int:
    """Encode a number as an argument, which the kernel reads from the start of its 64-bit word."""
    return int.from_bytes(np.array(number, dtype).tobytes().ljust(8, b"\0"), "little", signed=True)
