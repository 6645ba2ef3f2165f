"""Trilane's own device: the numpy compute core."""

from __future__ import annotations

from typing import BinaryIO

from trilane.runtime.tensors import Signature
from trilane.workers.backends.base import Backend, Executable, MissingSidecarsError, ModelSource
from trilane.workers.compute.image import read_image, write_image
from trilane.workers.compute.runner import Runner


class CoreExecutable(Runner, Executable):
    """The core's runner already has the methods of an executable."""


class CoreBackend(Backend):
    def preload_compiler(self) -> None:
        from trilane.workers.compute import compiler, passes  # noqa: F401
        from trilane.workers.compute.importers import onnx_model

        onnx_model.load_specification()

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        # Imported here, so that the workers that only run models never load the parser.
        from trilane.workers.compute import compiler, passes
        from trilane.workers.compute.importers import formats, onnx_model

        formats.check_is_onnx(source.data)
        model = onnx_model.parse(source.data, source.max_nesting)
        names = onnx_model.sidecar_names(model)
        if not source.sidecars.keys() >= set(names):
            raise MissingSidecarsError(names)
        graph = onnx_model.import_model(model, source.sidecars)
        del model  # It holds a second copy of the weights.
        graph = passes.optimise(graph)
        write_image(compiler.lower(graph), image)
        return compiler.signature(graph)

    def open(self, image: memoryview) -> Executable:
        return CoreExecutable(read_image(image))
