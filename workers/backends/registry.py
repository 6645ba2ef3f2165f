"""The devices by name."""

from __future__ import annotations

from trilane.runtime.errors import NotSupportedError
from trilane.workers.backends.base import Backend
from trilane.workers.backends.core import CoreBackend

_BACKENDS: dict[str, Backend] = {"core": CoreBackend()}


def find_backend(device: str) -> tuple[str, Backend]:
    """The device's own name, which for "auto" is the one chosen, and its backend."""
    name = "core" if device == "auto" else device
    if name not in _BACKENDS:
        names = ", ".join(map(repr, ["auto", *_BACKENDS]))
        raise NotSupportedError(f"there is no device {device!r}; the daemon has {names}.")
    return name, _BACKENDS[name]


def preload_compilers() -> None:
    for backend in _BACKENDS.values():
        backend.preload_compiler()
