"""The interface between Trilane's processes and a device.

A model is compiled once, in a process of its own, into an *image*: read-only bytes that every
worker maps. A backend reports what is the caller's fault by raising a ``TrilaneError``; any other
exception reaches the caller as an ``OperationFailedError``.

A backend needs no code for priorities or timeouts, since its process is suspended and, if need be,
killed from outside.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, TypeAlias

from trilane.runtime import memory
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import Part
from trilane.runtime.tensors import Array, Signature

Checkpoint: TypeAlias = Callable[[], None]
"""Raises if the work should stop; costs about a microsecond.

Calling it every few milliseconds lets a cancelled request end without costing the worker its life.
What it raises derives from ``BaseException`` and must be let through.
"""


@dataclass(frozen=True)
class ModelSource:
    """A model file, and the files beside it that it refers to, by the names that it uses.

    A model whose graphs lie within each other deeper than ``max_nesting`` must be refused.
    """

    data: memoryview
    sidecars: Mapping[str, memoryview] = field(default_factory=dict)
    max_nesting: int = 16

    @classmethod
    def unpack(cls, fd: Fd, size: int, parts: Sequence[Part], max_nesting: int) -> ModelSource:
        """From a frozen memfd: ``size`` bytes of model, then the sidecars."""
        view = memory.map_frozen(fd)
        if any(part.offset + part.size > len(view) for part in parts):
            raise InvalidArgumentError("a sidecar lies outside the model's memfd.")
        sidecars = {part.name: view[part.offset : part.offset + part.size] for part in parts}
        return cls(view[:size], sidecars, max_nesting)


class MissingSidecarsError(Exception):
    """The model refers to other files. The client opens them, and the compilation starts again."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(", ".join(names))
        self.names = tuple(names)


class Executable(ABC):
    """A compiled model, opened in one worker. Calls never overlap within a process."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        """Compute the outputs.

        The inputs are read-only, contiguous and match the signature, and no reference to them may
        be kept. The outputs may have any strides, and need only last until the next call on any
        executable of this process.
        """

    @abstractmethod
    def warm(self, checkpoint: Checkpoint) -> None:
        """Do ahead of time whatever would make the first ``run`` slow."""

    @abstractmethod
    def close(self) -> None:
        """Drop every reference to the image, and the memory that only this model needed."""


class Backend(ABC):
    """A device."""

    def preload_compiler(self) -> None:  # noqa: B027
        """Import what only ``compile`` needs, once for all compilations. Start no thread."""

    @abstractmethod
    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        """Check the model and write its image to an empty, seekable file."""

    @abstractmethod
    def open(self, image: memoryview) -> Executable:
        """Make a page-aligned image runnable, without copying its weights."""
