"""The interface between Trilane's processes and a backend.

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
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, BinaryIO, ClassVar, TypeAlias

import numpy as np

from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError
from trilane.runtime.protocol.records import Variables
from trilane.runtime.reports import Performance, Timing
from trilane.runtime.tensors import Array, Signature, TensorSpec
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.workspace import Places as Places
from trilane.workers.compute.workspace import check_memory

Checkpoint: TypeAlias = Callable[[], None]
"""A function that raises if the run has been interrupted. A call costs about a microsecond.

Call it every few milliseconds, so that a cancelled request can end without its worker being killed.
What it raises derives from ``BaseException`` and must be let through.
"""

Results: TypeAlias = Generator[Sequence[Array], None, None]

_WARM_SIZE = 8
"""The size of a dynamic dimension in the trial run. A dynamic first dimension gets 1."""


def _zeros(spec: TensorSpec) -> Array:
    dims = enumerate(spec.shape or ())
    shape = [(_WARM_SIZE if axis else 1) if dim is None else dim for axis, dim in dims]
    check_memory(math.prod(shape) * spec.dtype.itemsize)
    return np.full(shape, spec.element(), object) if spec.element else np.zeros(shape, spec.dtype)


class Executable(ABC):
    """A compiled model, opened in one worker. Calls never overlap, except for ``interrupt``.

    Clients share it, so a run must leave nothing behind that a later run's outputs depend on.
    """

    hidden_specs: tuple[TensorSpec, ...] = ()
    """The variables that ``step`` takes and gives after the signature's own tensors."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        """Compute the outputs.

        The inputs are read-only, contiguous and match the signature, and no reference to them may
        be kept. The outputs may have any strides, and need only last until the next call on any
        executable of this process. A tensor whose spec has an ``element`` is an array of objects,
        all of that type.
        """

    def step(
        self, inputs: Sequence[Array], places: Places, checkpoint: Checkpoint
    ) -> Sequence[Array]:
        """Do as ``run``, for a step of a session. A backend overrides this to save copies.

        State is not copied if its output is its input array, or lies at the start of its place.
        A place holds nothing of use beforehand, and nobody reads it unless the step succeeds.
        """
        return self.run(inputs, checkpoint)

    def generate(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Results:
        """Yield each set of outputs, for ``model.generate``. By default there is one."""
        yield self.run(inputs, checkpoint)

    def warm(self, signature: Signature, checkpoint: Checkpoint) -> None:
        """Do ahead of time whatever would make the first ``run`` slow. The default runs zeros."""
        with contextlib.suppress(InvalidDataError, ResourceExhaustedError):
            results = self.generate([_zeros(spec) for spec in signature.inputs], checkpoint)
            with contextlib.closing(results):
                next(results, None)

    def interrupt(self) -> None:  # noqa: B027
        """Make ``run`` reach a checkpoint soon.

        It is called from another thread, and possibly when no run needs to end.
        """

    def profile(
        self, inputs: Sequence[Array], checkpoint: Checkpoint, runs: int
    ) -> Sequence[Sequence[Timing]]:
        """Run so many times, and return each run's steps. By default a run is one step."""
        timings = []
        for _ in range(runs):
            checkpoint()
            started = time.perf_counter()
            self.run(inputs, checkpoint)
            timings.append([Timing("whole model", (), 0, (time.perf_counter() - started) * 1000)])
        return timings

    def trim(self) -> None:  # noqa: B027
        """Release the temporary memory that is kept between runs.

        The worker calls it by itself some seconds after a run that left much memory behind.
        """

    def trim_in_steps(self) -> Iterator[None]:
        """Do as ``trim``, but yield every fraction of a millisecond, so that runs come between."""
        self.trim()
        yield

    def close(self) -> None:  # noqa: B027
        """Drop every reference to the image, and the memory that only this model needed."""

    def close_in_steps(self) -> Iterator[None]:
        """Do as ``close``, but yield as ``trim_in_steps`` does."""
        self.close()
        yield


class Backend(ABC):
    """A device that compiles models and opens their images.

    Its module is imported before processes fork, so import the engine inside the methods.
    """

    name: ClassVar[str]
    type: ClassVar[str] = "cpu"
    formats: ClassVar[tuple[str, ...] | None] = None
    """Which of "onnx", "tflite", "graph" and "npubin" it reads. With ``None`` it gets any file."""
    relative_time: ClassVar[Performance] = Performance(1, 1, 1)
    """Its time, where the compute core's is 1. ``device="auto"`` tries the lowest first."""
    caches: ClassVar[bool] = True
    """Whether an image may be kept on disk, for as long as ``version`` stays the same."""
    remedy: ClassVar[str] = ""
    """What to tell the user if the engine is missing."""
    slots: int | None = None
    """How many requests it runs at a time, if it is an accelerator. ``None`` runs on the cores."""
    provider: str | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    """A table ``[accelerator.NAME]`` sets those of these three that it has, and also ``name``."""

    @abstractmethod
    def version(self) -> str:
        """Import the engine and return its version. ``ImportError`` means that it is missing."""

    @abstractmethod
    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        """Check the model and write its image to an empty, seekable file.

        Raise ``NotSupportedError``, or ``UnsupportedNodesError``, to leave it to another device.
        """

    @abstractmethod
    def open(self, image: memoryview, threads: int) -> Executable:
        """Make an image runnable on so many threads.

        The image is aligned to 64 bytes. Use it in place, since all workers share its memory.
        """

    def describe_variables(self, image: memoryview) -> Variables | None:
        """Describe the state that a compiled model's file defines, if it defines any."""
        return None
