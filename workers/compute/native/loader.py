"""Makes an image's machine code executable, without LLVM."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.system import linux, shm
from trilane.runtime.tensors import Array

FIRST_MARK = 2
"""What ``marking`` adds to an address in its first tensor, in units of 2⁶⁴."""

_word_at = ctypes.c_size_t.from_address
_marked: list[tuple[int, int, int]] = []


def address_of(array: Array) -> int:
    # This is numpy's PyArray_DATA. Its ways to get that in Python take ten times as long.
    address = _word_at(id(array) + object.__basicsize__).value
    for start, end, mark in _marked:
        if start <= address < end:
            return address + mark
    return address


@contextlib.contextmanager
def marking(spans: Mapping[int, tuple[int, int]]) -> Iterator[None]:
    """Have ``address_of`` say, above an address's 64 bits, which of these tensors it lies in.

    The mark outlasts arithmetic on the address, so a table can tell which of its words to move.
    """
    _marked[:] = [(*span, FIRST_MARK + position << 64) for position, span in spans.items()]
    try:
        yield
    finally:
        _marked.clear()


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
