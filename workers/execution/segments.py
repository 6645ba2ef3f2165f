"""A client's memory, as a worker maps it. Nothing about it is trusted."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator

import numpy as np

from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError
from trilane.runtime.protocol.records import FileRange
from trilane.runtime.system import pages, shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.runtime.tensors import Array, TensorSpec

_DMA_BUF_IOCTL_SYNC = 0x40086200
_SYNC_START, _SYNC_END = struct.pack("Q", 3), struct.pack("Q", 7)  # for reading and writing
_LARGE_BYTES = 16 * 2**20
"""A segment of this size keeps its descriptor, so that it can be unmapped and mapped again."""


class Segment:
    """A client's memfd of fixed size, which is mapped on first use.

    ``fd`` is ``None`` if the worker had too many descriptors open to receive it.
    """

    def __init__(self, fd: Fd | None) -> None:
        self._fd = fd
        self._mapping: mmap.mmap | None = None

    @property
    def fd(self) -> Fd:
        if self._fd is None:
            raise ResourceExhaustedError("the worker is out of file descriptors.")
        return self._fd

    @property
    def size(self) -> int:
        if self._mapping is not None:
            return len(self._mapping)
        return os.fstat(self._fd.number).st_size if self._fd else 0

    @property
    def mapping(self) -> mmap.mmap:
        if self._mapping is None:
            try:
                self._mapping = self._map()
            except (OSError, ValueError, OverflowError) as error:
                if pages.is_shortage(error):
                    raise ResourceExhaustedError(
                        f"the system refused to map {format_size(self.size)} of shared memory in "
                        "a worker. Send smaller tensors, or raise the daemon's `ulimit -v`."
                    ) from None
                raise InvalidDataError(f"a segment cannot be mapped: {error}") from None
        return self._mapping

    def view(self, spec: TensorSpec, shape: tuple[int, ...], offset: int) -> Array:
        """Return an array over the segment, or raise if it would reach outside."""
        mapping = self.mapping
        try:
            return np.ndarray(shape, spec.dtype, mapping, offset)
        except (TypeError, ValueError):
            raise InvalidDataError(f"{spec.name!r} lies outside its segment.") from None

    def unmap(self) -> None:
        """Give back the address space, if the segment can be mapped again and has no views."""
        if self._fd is not None:
            self._mapping = None

    def close_in_steps(self) -> Iterator[None]:
        """Unmap the segment for good, a little for each item."""
        if self._mapping is not None:
            yield from pages.release_in_steps(self._mapping)
        self._mapping = self._fd = None

    def _map(self) -> mmap.mmap:
        mapping = shm.map_writable(self.fd)
        if len(mapping) < _LARGE_BYTES:
            self._fd = None
        return mapping


class Imported(Segment):
    """Part of a file or of a dma-buf, or a burst's eventfd.

    If a file shrinks during a run, SIGBUS kills the worker, which fails that request.
    """

    def __init__(self, fd: Fd | None, file_range: FileRange) -> None:
        super().__init__(fd)
        self._file_range = file_range
        self.kind = os.readlink(f"/proc/self/fd/{fd.number}") if fd else ""
        self._is_dma_buf = self.kind.startswith(("/dmabuf:", "anon_inode:dmabuf"))

    @property
    def size(self) -> int:
        return self._file_range.size

    def begin_access(self) -> None:
        """Check before a run that the file has not shrunk, and synchronise a dma-buf."""
        self._check_size()
        self._sync(_SYNC_START)

    def end_access(self) -> None:
        self._sync(_SYNC_END)

    def _check_size(self) -> None:
        size, end = (
            os.fstat(self.fd.number).st_size,
            self._file_range.offset + self._file_range.size,
        )
        if size < end:
            raise InvalidDataError(
                f"the file of an imported buffer has shrunk to {size:,} bytes, and needs {end:,}."
            )

    def _sync(self, flags: bytes) -> None:
        """Make the processor's caches agree with the device that shares a dma-buf.

        The kernel asks for the call to be repeated after EINTR and EAGAIN.
        """
        while self._is_dma_buf:
            with contextlib.suppress(InterruptedError, BlockingIOError):
                fcntl.ioctl(self.fd.number, _DMA_BUF_IOCTL_SYNC, flags)
                return

    def _map(self) -> mmap.mmap:
        self._check_size()
        return shm.map_range(self.fd, self._file_range.offset, self._file_range.size)
