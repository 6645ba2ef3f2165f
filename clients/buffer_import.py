"""Buffers over memory that the app has already: a file, a memfd or a dma-buf."""

from __future__ import annotations

import math
import mmap
import os
import stat
from typing import Protocol, TypeAlias

from numpy.typing import DTypeLike

from trilane.clients.buffer import Buffer, ShapeLike, parse_shape_and_dtype
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.config.address import PathLike
from trilane.runtime.errors import InvalidArgumentError, PermissionDeniedError
from trilane.runtime.protocol.client import FileRange
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd


class _HasFileno(Protocol):
    def fileno(self) -> int: ...


File: TypeAlias = int | PathLike | _HasFileno


def import_buffer(
    endpoint: Endpoint, file: File, shape: ShapeLike, dtype: DTypeLike | None, offset: int
) -> Buffer:
    endpoint.check_usable()
    sizes, kind = parse_shape_and_dtype(shape, dtype)
    if not hasattr(offset, "__index__") or offset < 0 or offset % kind.itemsize:
        raise InvalidArgumentError(
            f"offset must be a multiple of the {kind.itemsize} bytes of {kind}, got {offset!r}."
        )
    start, size = int(offset), math.prod(sizes) * kind.itemsize
    window = FileRange(start - start % mmap.PAGESIZE, start % mmap.PAGESIZE + max(size, 1))
    subject = f"cannot import {os.fspath(file) if isinstance(file, os.PathLike) else file!r:.200}"
    try:
        fd = _open(file)
        _check(subject, os.fstat(fd.number), window.offset + window.size)
        mapping = shm.map_window(fd, window.offset, window.size)
    except PermissionError:
        raise PermissionDeniedError(f"{subject}: it may not be read.") from None
    except OSError as error:
        raise InvalidArgumentError(f"{subject}: {error.strerror}.") from None
    except InvalidArgumentError:
        raise
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"{subject}: {error}.") from None
    return Buffer(endpoint, endpoint.adopt(fd, window, mapping), start, sizes, kind)


def _open(file: File) -> Fd:
    """The caller keeps its own descriptor. A path is opened for writing too, where it may be."""
    if isinstance(file, str | os.PathLike):
        path = os.path.expanduser(file)
        return Fd(
            os.open(path, (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY) | os.O_NONBLOCK)
        )
    if isinstance(file, int) or hasattr(file, "fileno"):
        return Fd(os.dup(file if isinstance(file, int) else file.fileno()))
    raise InvalidArgumentError(
        f"a buffer is imported from a descriptor or a path, got a {type(file).__name__}."
    )


def _check(subject: str, found: os.stat_result, needed: int) -> None:
    if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, 0):  # a dma-buf has no type
        raise InvalidArgumentError(f"{subject}: it is no file, memfd or dma-buf.")
    if found.st_size < needed:
        raise InvalidArgumentError(
            f"{subject}: it has {found.st_size:,} bytes, and that shape and offset need {needed:,}."
        )
