"""The interface between Trilane's processes and a device.

A model is compiled once, in a process of its own, into an *image*: read-only bytes that every
worker maps. A backend reports what is the caller's fault by raising a ``TrilaneError``; any other
exception reaches the caller as an ``OperationFailedError``.

A backend needs no code for priorities or timeouts, since its process is suspended and, if need be,
killed from outside.
"""

from __future__ import annotations

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import BinaryIO, ClassVar, TypeAlias

import numpy as np

from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError
from trilane.runtime.reports import Performance, Timing
from trilane.runtime.tensors import Array, Signature, TensorSpec
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.workspace import check_memory

Checkpoint: TypeAlias = Callable[[], None]
"""Raises if the work should stop; costs about a microsecond.

Calling it every few milliseconds lets a cancelled request end without costing the worker its life.
What it raises derives from ``BaseException`` and must be let through.
"""


_WARM_SIZE = 8
"""Of a dynamic dimension in the trial run, other than the first."""


def _zeros(spec: TensorSpec) -> Array:
    dims = enumerate(spec.shape or ())
    shape = [(_WARM_SIZE if axis else 1) if dim is None else dim for axis, dim in dims]
    check_memory(math.prod(shape) * spec.dtype.itemsize)
    return np.zeros(shape, spec.dtype)


class Executable(ABC):
    """A compiled model, opened in one worker. But for ``interrupt``, calls never overlap.

    Apps share it, so a run must leave nothing behind that a later run's outputs depend on.
    """

    @abstractmethod
    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        """Compute the outputs.

        The inputs are read-only, contiguous and match the signature, and no reference to them may
        be kept. The outputs may have any strides, and need only last until the next call on any
        executable of this process.
        """

    def warm(self, signature: Signature, checkpoint: Checkpoint) -> None:
        """Do ahead of time whatever would make the first ``run`` slow. By default: run on zeros."""
        with contextlib.suppress(InvalidDataError, ResourceExhaustedError):
            self.run([_zeros(spec) for spec in signature.inputs], checkpoint)

    def interrupt(self) -> None:  # noqa: B027
        """From another thread: make ``run`` reach a checkpoint soon. It may be a false alarm."""

    def profile(
        self, inputs: Sequence[Array], checkpoint: Checkpoint, runs: int
    ) -> Sequence[Sequence[Timing]]:
        """The steps of each of so many runs. By default a whole run is one step."""
        timings = []
        for _ in range(runs):
            checkpoint()
            started = time.perf_counter()
            self.run(inputs, checkpoint)
            timings.append([Timing("whole model", (), 0, (time.perf_counter() - started) * 1000)])
        return timings

    def trim(self) -> None:  # noqa: B027
        """Release the temporary memory that is kept between runs."""

    def close(self) -> None:  # noqa: B027
        """Drop every reference to the image, and the memory that only this model needed."""


class Backend(ABC):
    """A device. Its module is imported before processes fork, so import the engine in methods."""

    name: ClassVar[str]
    type: ClassVar[str] = "cpu"
    formats: ClassVar[tuple[str, ...] | None] = None
    """Which of "onnx", "tflite", "graph" and "npubin" it reads. ``None`` offers it every file."""
    relative_time: ClassVar[Performance] = Performance(1, 1, 1)
    """What it takes where the core takes 1. ``device="auto"`` tries the lowest first."""
    caches: ClassVar[bool] = True
    """Whether an image may be kept on disk, for as long as ``version`` stays the same."""
    remedy: ClassVar[str] = ""
    """What to tell the user if the engine is missing."""

    @abstractmethod
    def version(self) -> str:
        """Import the engine, and give its version. ``ImportError`` means that it is missing."""

    @abstractmethod
    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        """Check the model and write its image to an empty, seekable file.

        Raise ``NotSupportedError``, or ``UnsupportedNodesError``, to leave it to another device.
        """

    @abstractmethod
    def open(self, image: memoryview, threads: int) -> Executable:
        """Make an image runnable on so many threads. It is aligned to 64 bytes; use it in place."""
