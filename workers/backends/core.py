"""Trilane's own device: the numpy compute core."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from trilane import workers
from trilane.runtime import VERSION, npubin
from trilane.runtime.errors import NotSupportedError
from trilane.runtime.reports import Timing
from trilane.runtime.tensors import Array, Signature
from trilane.workers.backends.base import Backend, Checkpoint, Executable
from trilane.workers.backends.source import MissingSidecarsError, ModelSource
from trilane.workers.compute import compiled_file
from trilane.workers.compute.image import read_image, write_image
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS
from trilane.workers.compute.profiler import time_steps
from trilane.workers.compute.runner import Runner

if TYPE_CHECKING:
    from trilane.workers.compute.graph import Graph

# The parsers are imported in functions, so that what only runs models never loads one.


class CoreExecutable(Runner, Executable):
    """The core's runner already has most methods of an executable."""

    def profile(
        self, inputs: Sequence[Array], checkpoint: Checkpoint, runs: int
    ) -> Sequence[Sequence[Timing]]:
        return [time_steps(self, inputs, checkpoint) for _ in range(runs)]


class CoreBackend(Backend):
    name = "core"
    formats = "onnx", "tflite", "graph", "npubin"

    def version(self) -> str:
        operators = sorted(f"{name} {kind.version}" for name, kind in CUSTOM_OPERATORS.items())
        return ", ".join([f"{VERSION}+{_fingerprint()}", *operators])

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        if source.format == "npubin":
            start, signature = find_image(source)
            image.write(source.data[start:])
            return signature
        from trilane.workers.compute import compiler, passes

        program = compiler.lower(passes.optimise(_read(source)))
        write_image(program, image)
        return program.signature

    def open(self, image: memoryview, threads: int) -> Executable:
        return CoreExecutable(read_image(image))  # BLAS has its threads from the environment


def preload_compiler() -> None:
    """Do once, in the template, what every compilation would."""
    from trilane.workers.compute import compiler, passes  # noqa: F401
    from trilane.workers.compute.importers import listing, reading  # noqa: F401

    reading.preload()
    _fingerprint()


def find_image(source: ModelSource) -> tuple[int, Signature]:
    """Where in a compiled file its image starts, once that is checked; and its signature."""
    image = compiled_file.image_of(npubin.read(source.data))
    return len(source.data) - len(image), read_image(image).signature


def common_signature(source: ModelSource) -> Signature | None:
    """What the core would make of a model's tensors, unless it lacks some operator.

    Other devices adopt it and its errors, so that a model looks the same wherever it lands.
    """
    from trilane.workers.compute import compiler, passes

    with contextlib.suppress(NotSupportedError):
        return compiler.signature_of(passes.settle_shapes(_read(source)))
    return None


def _read(source: ModelSource) -> Graph:
    from trilane.workers.compute.importers import reading

    try:
        return reading.read_model(source.data, source.sidecars, source.max_nesting)
    except reading.NeedsFilesError as error:
        raise MissingSidecarsError(error.args) from None


@cache
def _fingerprint() -> str:
    """Of the code that writes and reads images, which a version number does not pin down."""
    import blake3

    files = sorted(Path(workers.__path__[0]).rglob("*.py"))
    return blake3.blake3(b"".join(map(Path.read_bytes, files))).hexdigest(4)
