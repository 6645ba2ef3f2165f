"""The files that commands write."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trilane.runtime.errors import InvalidArgumentError


@contextlib.contextmanager
def write_atomically(path: str) -> Iterator[BinaryIO]:
    """Give a file to write, which replaces ``path`` only once it is whole.

    A pipe or a device is simply written to.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    partial = target.with_name(f".trilane-{os.urandom(8).hex()}")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                yield file
            return
        with partial.open("xb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path!r}: {error.strerror}.") from None


def check_writable(path: str) -> None:
    """Refuse a path that cannot be written, before the work whose result would be lost."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if target.is_dir() or not (is_special or os.access(target.parent, os.W_OK)):
        raise InvalidArgumentError(
            f"cannot write {path!r}: it is a folder, or its folder is missing or read-only."
        )
