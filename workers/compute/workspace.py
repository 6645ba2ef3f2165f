"""The memory that kernels work in: one workspace per process, shared by every model and plan."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.system import pages
from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import KEPT_BYTES, MAX_RUN_BYTES, MIB

DType: TypeAlias = np.dtype[Any]
Pairs: TypeAlias = tuple[tuple[int, int], ...]
"""A session's state, as the index of each output with that of its input."""
Places: TypeAlias = Mapping[int, tuple[int, Array]]
"""By the index of each output that is state: its input's index, and the bytes that it will go to.

Those are a writable 1-D array of uint8, aligned to 64 bytes, which may be too short.
"""


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    """Allocate an array with the arena's alignment, on which BLAS's rounding may depend."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def check_memory(size: int) -> None:
    """Refuse a run that needs more bytes of working memory than the limit."""
    if size > MAX_RUN_BYTES:
        raise ResourceExhaustedError(
            f"this run needs {size // MIB:,} MiB of working memory; the limit is "
            f"{MAX_RUN_BYTES // MIB:,} MiB. Send smaller inputs, or split the batch."
        )


class Arena:
    """Memory that runs reuse.

    It never moves, so views of it stay valid. Only the pages that have been touched cost anything.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, KEPT_BYTES, mmap.MAP_PRIVATE)

    def take(self, size: int) -> mmap.mmap:
        """Return at least ``size`` bytes: the arena itself, if that is large enough.

        Otherwise they are a new mapping, which is freed with its last view.
        """
        if size <= KEPT_BYTES:
            return self._memory
        check_memory(size)
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise ResourceExhaustedError(
                f"the system refused {size // MIB:,} MiB of working memory: {error.strerror}"
            ) from None
        with contextlib.suppress(OSError):  # Huge pages are far quicker to get and to give back.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def trim_in_steps(self, keep: int) -> Iterator[None]:
        """Give back the pages past the first ``keep`` bytes. Runs may come between the items."""
        return pages.release_in_steps(self._memory, keep)


def never_interrupt() -> None:
    """Do nothing, as the checkpoint of work that nobody can interrupt."""


class Workspace:
    """The memory that a run works in, and the run's checkpoint.

    ``tensors`` holds garbage when a run starts, and ``temporaries`` whenever a step starts.
    """

    def __init__(self) -> None:
        self.tensors = Arena()
        self.temporaries = Arena()
        """The scratch space of native steps."""
        self.checkpoint: Callable[[], None] = never_interrupt
        """Raises if the run is interrupted. A numpy kernel calls it between parts of long work."""
        self.state: Pairs = ()
        self.places: Places = {}
        """What is state and where it goes, during a step of a session."""
        self.outside: Sequence[Array] = ()
        """The memory of the running stage's tensors that lie outside the arena."""
