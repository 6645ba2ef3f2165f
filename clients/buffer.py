"""Arrays in shared memory, which workers read and write in place."""

from __future__ import annotations

import math
import mmap
import operator
import os
import stat
from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trilane.clients.closing import Closing
from trilane.clients.memory.segments import Segment, Shared
from trilane.clients.origin import inherited
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.config.address import PathLike
from trilane.runtime.errors import InvalidArgumentError, PermissionDeniedError
from trilane.runtime.protocol.records import MAX_RANK, FileRange
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import DTYPE_NAMES, DTYPES, Array, TensorSpec


class _HasFileno(Protocol):
    def fileno(self) -> int: ...


File: TypeAlias = int | PathLike | _HasFileno
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | TensorSpec


class Buffer(Closing):
    """An array in shared memory, from ``client.buffer`` or ``client.import_buffer``.

    As an input, or in ``out=``, it is not copied; leave it alone until that request has ended.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        segment: Segment,
        start: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._endpoint, self._shape, self._dtype = endpoint, shape, dtype
        found, offset = os.fstat(segment.fd.number), start % mmap.PAGESIZE
        file = found.st_dev, found.st_ino
        endpoint.buffers[self] = Shared(segment, offset, shape, dtype, self.nbytes, file, start)
        self._writable = not memoryview(segment.mapping).readonly

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    @property
    def writable(self) -> bool:
        """Whether it can be written to, which a file that was imported read-only cannot."""
        return self._writable

    @property
    def array(self) -> Array:
        """A view of the memory, which stays valid after ``close``."""
        shared = memory_of(self, self._endpoint)
        return np.ndarray(self._shape, self._dtype, shared.segment.mapping, shared.offset)

    def fileno(self) -> int:
        """Return its descriptor, for another process to map. The buffer still owns it."""
        return _open_memory(self, self._endpoint).segment.fd.number

    def close(self) -> None:
        """Give the memory up. It is freed once no request and no view uses it."""
        self._endpoint.buffers[self] = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        state = "" if self._endpoint.buffers[self] else ", closed"
        return f"<Buffer {self._dtype}{list(self._shape)}{state}>"


def memory_of(buffer: Buffer, endpoint: Endpoint) -> Shared:
    """Return the memory of a buffer, which must be open and belong to that client and process."""
    if endpoint.inherited_buffers and buffer in endpoint.inherited_buffers:
        raise inherited("buffer")
    return _open_memory(buffer, endpoint)


def _open_memory(buffer: Buffer, endpoint: Endpoint) -> Shared:
    try:
        shared = endpoint.buffers[buffer]
    except KeyError:
        raise InvalidArgumentError(
            f"{buffer!r} belongs to another client. Pass its .array to have it copied."
        ) from None
    if shared is None:
        raise InvalidArgumentError("the buffer is closed.")
    return shared


def new_buffer(endpoint: Endpoint, shape: ShapeLike, dtype: DTypeLike | None) -> Buffer:
    sizes, kind = _parse_shape_and_dtype(shape, dtype)
    segment = endpoint.allocate(max(math.prod(sizes) * kind.itemsize, 1))
    return Buffer(endpoint, segment, 0, sizes, kind)


def _parse_shape_and_dtype(
    shape: ShapeLike, dtype: DTypeLike | None
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if isinstance(shape, TensorSpec):
        if shape.element and dtype is None:
            raise InvalidArgumentError(
                f"{shape.name!r} has items of {shape.element.__name__}, and a buffer holds only "
                "numbers. Pass the model an array or a list."
            )
        return _whole_shape(shape), _parse_dtype(shape.dtype if dtype is None else dtype)
    return _parse_shape(shape), _parse_dtype(dtype)


def _whole_shape(spec: TensorSpec) -> tuple[int, ...]:
    if spec.shape is None or None in spec.shape:
        raise InvalidArgumentError(
            f"{spec.name!r} has the dynamic shape {spec.shape}. "
            "Give the sizes: client.buffer(shape, spec.dtype)."
        )
    return tuple(size or 0 for size in spec.shape)


def _parse_shape(shape: SupportsIndex | Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        sizes = (-1,)
    if len(sizes) > MAX_RANK or any(size < 0 for size in sizes):
        raise InvalidArgumentError(
            f"a buffer's shape must be up to {MAX_RANK} whole numbers from 0 up, got {shape!r}."
        )
    return sizes


def _parse_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    try:
        return DTYPES[DTYPE_NAMES[np.dtype("V" if dtype is None else dtype)]]
    except (TypeError, ValueError, KeyError):
        raise InvalidArgumentError(
            f"a buffer's dtype must be one of {', '.join(DTYPES)}, got {dtype!r}."
        ) from None


def import_buffer(
    endpoint: Endpoint, file: File, shape: ShapeLike, dtype: DTypeLike | None, offset: int
) -> Buffer:
    """Make a buffer over memory that the client has already: a file, a memfd or a dma-buf."""
    endpoint.check_usable()
    sizes, kind = _parse_shape_and_dtype(shape, dtype)
    if not hasattr(offset, "__index__") or offset < 0 or offset % kind.itemsize:
        raise InvalidArgumentError(
            f"offset must be a multiple of the {kind.itemsize} bytes of {kind}, got {offset!r}."
        )
    start, size = int(offset), math.prod(sizes) * kind.itemsize
    file_range = FileRange(start - start % mmap.PAGESIZE, start % mmap.PAGESIZE + max(size, 1))
    subject = f"cannot import {os.fspath(file) if isinstance(file, os.PathLike) else file!r:.200}"
    try:
        fd = _open(file)
        _check_file(subject, os.fstat(fd.number), file_range.offset + file_range.size)
        mapping = shm.map_range(fd, file_range.offset, file_range.size)
    except PermissionError:
        raise PermissionDeniedError(f"{subject}: it may not be read.") from None
    except OSError as error:
        raise InvalidArgumentError(f"{subject}: {error.strerror}.") from None
    except InvalidArgumentError:
        raise
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"{subject}: {error}.") from None
    return Buffer(endpoint, endpoint.adopt(fd, file_range, mapping), start, sizes, kind)


def _open(file: File) -> Fd:
    """Return a descriptor of our own. A path is opened for writing too, if that is allowed."""
    if isinstance(file, str | os.PathLike):
        path = os.path.expanduser(file)
        mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
        return Fd(os.open(path, mode | os.O_NONBLOCK))
    if isinstance(file, int) or hasattr(file, "fileno"):
        return Fd(os.dup(file if isinstance(file, int) else file.fileno()))
    raise InvalidArgumentError(
        f"a buffer is imported from a descriptor or a path, got a {type(file).__name__}."
    )


def _check_file(subject: str, found: os.stat_result, needed: int) -> None:
    if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, 0):  # a dma-buf has no type
        raise InvalidArgumentError(f"{subject}: it is no file, memfd or dma-buf.")
    if found.st_size < needed:
        raise InvalidArgumentError(
            f"{subject}: it has {found.st_size:,} bytes, and that shape and offset need {needed:,}."
        )
