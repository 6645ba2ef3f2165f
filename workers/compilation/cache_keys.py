"""The keys that tell when two models are the same, for the cache and for sharing."""

from __future__ import annotations

import mmap
import os

import msgspec
from blake3 import blake3

from trilane.runtime.config.accelerators import Accelerator
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.native.target import processor_flags

_MAX_THREADS = 4
_BYTES_PER_THREAD = 2**22


def digest(*parts: bytes | memoryview, key: bytes = bytes(32)) -> bytes:
    """Hash with BLAKE3. A weaker hash would let one client's model pass for another's."""
    wanted = 1 + sum(map(len, parts)) // _BYTES_PER_THREAD
    hasher = blake3(key=key, max_threads=min(wanted, _MAX_THREADS, len(os.sched_getaffinity(0))))
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def key_of(*facts: object) -> bytes:
    return digest(msgspec.msgpack.encode(facts))


def content_key(source: ModelSource) -> bytes:
    """Return the key of a model's bytes, its external files and its limit on nesting."""
    sidecars = {name: digest(data) for name, data in sorted(source.sidecars.items())}
    return key_of(digest(source.data), sidecars, source.max_nesting)


def accelerator_facts(table: Accelerator | None) -> tuple[object, ...]:
    """List what an image may depend on in an accelerator's table, if the device has one."""
    if table is None:
        return ()
    return (
        table.backend,
        table.provider,
        table.library,
        sorted(table.options.items()),
        table.partial,
    )


def processor() -> str:
    """Describe this processor, since code is compiled for it and machines may share a cache."""
    return " ".join([os.uname().machine, str(mmap.PAGESIZE), *processor_flags()])
