"""Copying a model file, and its external files, into one frozen memfd.

That is how the daemon gets a model: it never opens a path that a client names.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, SupportsBytes, TypeAlias

from trilane.runtime.config.address import PathLike
from trilane.runtime.errors import (
    InvalidArgumentError,
    InvalidModelError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from trilane.runtime.protocol.records import MAX_NAME_CHARS, ExternalFile
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.runtime.text import encodable

Source: TypeAlias = PathLike | bytes | bytearray | memoryview | SupportsBytes

_LARGE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Snapshot:
    """A frozen copy of a model, from which it can be loaded again after the daemon restarts.

    The model takes the first ``size`` bytes, and its ``external_files`` follow.
    """

    fd: Fd
    size: int
    external_files: tuple[ExternalFile, ...] = ()


def path_of(source: Source) -> Path | None:
    """Return the path of a model that was given as one, or ``None`` for bytes or a ``Graph``."""
    if isinstance(source, str | os.PathLike):
        return Path(os.path.expanduser(source))
    if isinstance(source, bytes | bytearray | memoryview | SupportsBytes):
        return None
    raise InvalidArgumentError(
        f"a model must be given as a path, bytes or a Graph, got a {type(source).__name__}."
    )


def name_of(path: Path | None) -> str:
    """Return a model's display name: the stem of its file, or "model" if it has none."""
    return encodable(path.stem)[:MAX_NAME_CHARS] if path and path.stem else "model"


def snapshot(source: Source, path: Path | None, max_bytes: int) -> Snapshot:
    """Copy a model without its external files. ``path`` is what ``path_of`` gave."""
    with shm.frozen_file("model") as (fd, copy):
        if path is not None:
            _append(copy, path, "the file", max_bytes)
        else:
            data = source if isinstance(source, bytes) else bytes(source)  # type: ignore[arg-type]
            _check_size(len(data), max_bytes)
            copy.write(data)
        return Snapshot(fd, copy.tell())


class Original:
    """A large model's own file, which the daemon can look up while the client still copies it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = _stamp(path)
        self.size = self._stamp[0]
        self.fd = Fd(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    @classmethod
    def of(cls, path: Path | None) -> Original | None:
        """Open the file, or return ``None`` if it is small or cannot be opened."""
        with contextlib.suppress(OSError, ValueError):  # Making the snapshot will say why.
            if path is not None and path.stat().st_size >= _LARGE_BYTES:
                return cls(path)
        return None

    def is_unchanged(self) -> bool:
        """Whether the path still names the same file, with the same size and time of change."""
        with contextlib.suppress(OSError):
            return _stamp(self._path) == self._stamp
        return False


def _stamp(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_size, found.st_dev, found.st_ino, found.st_ctime_ns


def with_external_files(
    model: Snapshot, path: Path, names: Sequence[str], max_bytes: int
) -> Snapshot:
    """Return a new snapshot that also holds the named external files from beside ``path``."""
    files = []
    with shm.frozen_file("model") as (fd, copy):
        copy.write(shm.map_frozen(model.fd)[: model.size])
        for name in names:
            offset = copy.seek(shm.aligned(copy.tell()))
            _append(copy, _locate(path, name), f"its external data {name!r}", max_bytes)
            files.append(ExternalFile(name, offset, copy.tell() - offset))
        copy.truncate()
    return replace(model, fd=fd, external_files=tuple(files))


def _locate(model: Path, name: str) -> Path:
    """Find an external file, which must lie within the model's folder.

    Otherwise a stranger's model could read this user's other files. If the model is a link, the
    folder of its target counts too, as a hub's cache needs.
    """
    folders = [Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent]
    if "\0" not in name:
        found = next((f / name for f in folders if os.path.lexists(f / name)), folders[0] / name)
        if any(Path(os.path.realpath(found)).is_relative_to(folder) for folder in folders):
            return found
    raise InvalidModelError(f"its external data {name!r} lies outside the model's folder.")


def _append(copy: BinaryIO, path: Path, what: str, max_bytes: int) -> None:
    """Copy a regular file to the end of ``copy``. Errors call the file ``what``."""
    try:
        found = path.stat()
        if stat.S_ISDIR(found.st_mode):
            raise InvalidModelError("it is a folder. Give the path of the model file inside it.")
        if not stat.S_ISREG(found.st_mode):
            raise InvalidModelError(f"{what} is a pipe, a socket or a device.")
        _check_size(copy.tell() + found.st_size, max_bytes)
        with path.open("rb") as file:
            copy.flush()
            while os.sendfile(copy.fileno(), file.fileno(), None, 2**26):
                _check_size(copy.seek(0, os.SEEK_END), max_bytes)
    except PermissionError:
        raise PermissionDeniedError(f"this user may not read {what}.") from None
    except FileNotFoundError:
        raise InvalidModelError(f"{what} does not exist.") from None
    except OSError as error:
        raise InvalidModelError(f"{what} cannot be read: {error.strerror}.") from None
    except ValueError as error:  # One of ours from above, or a path with a null byte.
        raise InvalidModelError(str(error)) from None


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ResourceExhaustedError(
            f"its {format_size(size)} are over the daemon's max_model_mb of "
            f"{format_size(max_bytes)}."
        )
