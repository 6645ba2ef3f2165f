"""The backend's entry points."""

from __future__ import annotations

from typing import BinaryIO

from trilane.runtime.reports import Performance
from trilane.runtime.tensors import Signature
from trilane.workers.backends.base import Backend, Executable
from trilane.workers.backends.onnx_runtime import engine
from trilane.workers.backends.onnx_runtime.session import Session
from trilane.workers.backends.source import ModelSource


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    formats = "onnx", "ort"
    relative_time = Performance(float16=1.2, float32=1.2, quant8=1.2)
    remedy = "Install Trilane's extra 'onnxruntime' for the daemon."

    def version(self) -> str:
        return engine.version()

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        from trilane.workers.backends.onnx_runtime import compiler  # This loads the parsers.

        return compiler.compile_model(source, image)

    def open(self, image: memoryview, threads: int) -> Executable:
        return Session(image, threads)
