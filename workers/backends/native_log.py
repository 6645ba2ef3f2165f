"""Catching what an engine's native code writes to stderr."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from trilane.runtime.system import pages


@contextlib.contextmanager
def captured_stderr() -> Iterator[list[str]]:
    """Keep the block's output from stderr. Afterwards, the list has its lines.

    ``errno`` stays as the block left it, since it may be the only sign that memory was refused.
    """
    lines: list[str] = []
    errno = pages.c_errno()
    with open(os.dup(2), "wb") as saved, open(os.memfd_create("stderr"), "rb") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            left = errno.value
            os.dup2(saved.fileno(), 2)
            file.seek(0)
            lines += file.read().decode(errors="replace").splitlines()
            errno.value = left
