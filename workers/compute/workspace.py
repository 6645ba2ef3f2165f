"""The memory that kernels work in: one workspace per process, shared by every model and plan."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import KEPT_BYTES, MAX_RUN_BYTES, MIB

DType: TypeAlias = np.dtype[Any]


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    """A heap array aligned like the arena's, since BLAS may round differently elsewhere."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def check_memory(size: int) -> None:
    if size > MAX_RUN_BYTES:
        raise ResourceExhaustedError(
            f"this run needs {size // MIB:,} MiB of working memory; the limit is "
            f"{MAX_RUN_BYTES // MIB:,} MiB. Send smaller inputs, or split the batch."
        )


class Arena:
    """Address space that never moves, so views of it last. Only touched pages cost memory."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, KEPT_BYTES, mmap.MAP_PRIVATE)

    def take(self, size: int) -> mmap.mmap:
        """The arena; or, for more than it holds, a mapping that goes away with its last view."""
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

    def trim(self, keep: int) -> None:
        """Give back the pages past the first ``keep`` bytes."""
        start = -(-keep // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < KEPT_BYTES:
            self._memory.madvise(mmap.MADV_DONTNEED, start)


def never_interrupt() -> None:
    """The checkpoint of work that nobody can cancel."""


class Workspace:
    """The arenas hold garbage when a run starts, and the temporaries when a step does."""

    def __init__(self) -> None:
        self.tensors = Arena()
        self.temporaries = Arena()
        """The scratch space of native steps."""
        self.checkpoint: Callable[[], None] = never_interrupt
        """For a numpy kernel to call between the parts of a long step."""
