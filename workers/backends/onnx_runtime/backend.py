"""The backend's entry points."""

from __future__ import annotations

from typing import BinaryIO

from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.reports import Performance
from trilane.runtime.tensors import Signature
from trilane.workers.backends.base import Backend, Executable
from trilane.workers.backends.onnx_runtime import engine, libraries
from trilane.workers.backends.onnx_runtime.provider import Provider
from trilane.workers.backends.onnx_runtime.session import Session
from trilane.workers.backends.source import ModelSource
from trilane.workers.backends.versions import check_version


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    formats = "onnx", "ort"
    relative_time = Performance(float16=1.2, float32=1.2, quant8=1.2)
    remedy = "Install Trilane's extra 'onnxruntime' for the daemon."
    _provider: Provider | None = None

    def version(self) -> str:
        return engine.version()

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        from trilane.workers.backends.onnx_runtime import compiler  # This loads the parsers.

        return compiler.compile_model(source, image, self._provider)

    def open(self, image: memoryview, threads: int) -> Executable:
        return Session(image, threads, self._provider)


class ProviderBackend(OnnxRuntimeBackend):
    """An accelerator that onnxruntime reaches through an execution provider."""

    type = "accelerator"
    _provider: Provider

    def __init__(self, name: str, table: Accelerator) -> None:
        self._provider = Provider(name, table)

    def version(self) -> str:
        check_version("onnxruntime", version := super().version())
        libraries.find_device(self._provider.table)
        return version
