"""Makes an image's machine code executable, without LLVM."""

from __future__ import annotations

import mmap
import os
from functools import cache

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.system import linux, shm
from trilane.runtime.tensors import Array


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def executable(text: memoryview) -> Array:
    """Return the same bytes in memory that can be executed for as long as the result lives.

    Code in a read-only mapping is used in place, so that all workers share its pages. Where that is
    refused, as on a file system that is mounted noexec, it is copied to a sealed memfd.
    """
    mapped = np.frombuffer(text, np.uint8)
    if isinstance(text.obj, mmap.mmap) and memoryview(text.obj).readonly:
        try:
            linux.protect(address_of(mapped), len(text), mmap.PROT_READ | mmap.PROT_EXEC)
        except OSError:
            pass
        else:
            return mapped
    try:
        return np.frombuffer(_executable_copy(bytes(text)), np.uint8)
    except PermissionError as error:
        raise NotSupportedError(f"the system forbids executable memory: {error.strerror}") from None


@cache
def refusal() -> str | None:
    """Return the system's reason if it will not map any memory as executable, or else ``None``."""
    try:
        _executable_copy(bytes(1)).close()
    except PermissionError as error:
        return os.strerror(error.errno or 0)
    return None


def _executable_copy(text: bytes) -> mmap.mmap:
    file = shm.frozen_copy("code", text)
    return mmap.mmap(file.number, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
