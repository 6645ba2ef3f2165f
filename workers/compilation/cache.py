"""Compiled models on disk. Whatever goes wrong here costs a compilation, and nothing else.

An entry is the image, the signature and the notes in msgpack, the image's length (u64), and a
BLAKE3 of all that under the entry's key. Entries are renamed into place and never changed, so
workers can map them.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import stat
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.protocol.records import Spec
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Signature, signature_from_wire, to_wire
from trilane.workers.compilation.cache_keys import digest

log = logging.getLogger("trilane")

MAX_ENTRIES = 1024

_TRAILER = struct.Struct("<Q32s")
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.image(\.\w+)?")
_DESCRIPTIONS = msgspec.msgpack.Decoder(tuple[list[Spec], list[Spec], bytes])


class Image(NamedTuple):
    """A compiled model: the first ``size`` bytes of a file, its signature and its encoded notes."""

    file: Fd
    size: int
    signature: Signature
    notes: bytes = b""


def cache_folder(settings: Settings) -> Path:
    """Return the folder in the settings, or systemd's ``CACHE_DIRECTORY``, or the user's own."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = settings.cache_dir or os.environ.get("CACHE_DIRECTORY") or f"{home}/trilane"
    return Path(os.path.expanduser(chosen))


class Cache:
    """The cache folder, which any number of compilers may use at once."""

    def __init__(self, settings: Settings) -> None:
        self._folder, self._max_bytes = cache_folder(settings), settings.cache_mb * MIB

    def find(self, key: bytes) -> Image | None:
        """Return the entry with this key, unless it is absent or damaged."""
        if not self._max_bytes:
            return None
        try:
            self._check_folder()
            file = Fd(os.open(self._path(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
            view = shm.map_frozen(file)
        except OSError:
            return None
        size, checksum = _TRAILER.unpack(bytes(view[-_TRAILER.size :]).rjust(_TRAILER.size))
        if checksum != digest(view[: -len(checksum)], key=key):
            log.warning("trilane: %s is damaged, and will be made again", self._path(key))
            return None
        with contextlib.suppress(OSError):
            os.utime(file.number)  # Eviction goes by this time.
        inputs, outputs, notes = _DESCRIPTIONS.decode(view[size : -_TRAILER.size])
        return Image(file, size, signature_from_wire(inputs, outputs), notes)

    def store(self, key: bytes, image: Image) -> None:
        """Add an entry, unless it is larger than the whole cache. A failure is only logged."""
        specs = (list(map(to_wire, side)) for side in image.signature)
        described = msgspec.msgpack.encode([*specs, image.notes])
        parts = shm.map_frozen(image.file), described, image.size.to_bytes(8, "little")
        size = image.size + len(described) + _TRAILER.size
        if size > self._max_bytes:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_folder()
            self._evict(size)
            self._write(self._path(key), [*parts, digest(*parts, key=key)])
            self._evict(0)  # Other compilers may have added entries meanwhile.
        except OSError as error:
            log.warning("trilane: cannot cache a model in %s: %s", self._folder, error.strerror)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.image"

    def _check_folder(self) -> None:
        """Refuse a folder that others may write to, since images hold machine code."""
        found = self._folder.stat()
        if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(0, "other users may write to it")

    def _write(self, path: Path, parts: list[bytes | memoryview]) -> None:
        """Write a file and rename it into place. The checksum makes an fsync needless."""
        fd, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=self._folder)
        try:
            with open(fd, "wb") as file:
                file.writelines(parts)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _evict(self, size: int) -> None:
        """Delete the least recently used entries, until a new one of ``size`` bytes fits.

        A file that a killed compiler left half written ages like any entry.
        """
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY_NAME.fullmatch(path.name):
                    entries.append((path.lstat(), path))
        entries.sort(key=lambda entry: entry[0].st_mtime_ns, reverse=True)
        for count, (found, path) in enumerate(entries, 2 if size else 1):
            size += found.st_size
            if size > self._max_bytes or count > MAX_ENTRIES:
                path.unlink(missing_ok=True)
