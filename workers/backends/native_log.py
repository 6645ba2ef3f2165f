"""Catching what an engine's native code writes to stderr."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def captured_stderr() -> Iterator[list[str]]:
    """Keep the block's output from stderr. Afterwards, the list has its lines."""
    lines: list[str] = []
    with open(os.dup(2), "wb") as saved, open(os.memfd_create("stderr"), "rb") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved.fileno(), 2)
            file.seek(0)
            lines += file.read().decode(errors="replace").splitlines()
