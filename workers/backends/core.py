"""Trilane's own device: the numpy compute core."""

from __future__ import annotations

from typing import BinaryIO

from trilane.runtime import npubin
from trilane.runtime.tensors import Signature
from trilane.workers.backends.base import Backend, Executable, MissingSidecarsError, ModelSource
from trilane.workers.compute import compiled_file
from trilane.workers.compute.image import read_image, write_image
from trilane.workers.compute.program import Program
from trilane.workers.compute.runner import Runner


class CoreExecutable(Runner, Executable):
    """The core's runner already has the methods of an executable."""


class CoreBackend(Backend):
    def preload_compiler(self) -> None:
        from trilane.workers.compute import compiler, passes  # noqa: F401
        from trilane.workers.compute.importers import reading

        reading.preload()

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        if npubin.is_npubin(source.data):
            compiled = compiled_file.image_of(npubin.read(source.data))
            image.write(compiled)
            return read_image(compiled).signature
        program = _compile(source)
        write_image(program, image)
        return program.signature

    def open(self, image: memoryview) -> Executable:
        return CoreExecutable(read_image(image))


def _compile(source: ModelSource) -> Program:
    # Imported here, so that what only runs models, or loads compiled ones, never loads a parser.
    from trilane.workers.compute import compiler, passes
    from trilane.workers.compute.importers import reading

    try:
        graph = reading.read_model(source.data, source.sidecars, source.max_nesting)
    except reading.NeedsFilesError as error:
        raise MissingSidecarsError(error.args) from None
    graph = passes.optimise(graph)
    return compiler.lower(graph)
