"""Reads a model's bytes into an ``IrGraph``, with the importer for their format."""

from __future__ import annotations

from collections.abc import Mapping

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers import formats, from_graph
from trilane.workers.compute.importers.from_onnx import model as onnx_model
from trilane.workers.compute.importers.from_onnx.in_place import with_itself
from trilane.workers.compute.importers.from_tflite import model as tflite_model
from trilane.workers.compute.ir.graph import IrGraph


class NeedsFilesError(Exception):
    """The model needs external files that were not all given. The arguments are their names."""


def read_model(
    data: memoryview, external_files: Mapping[str, memoryview], max_nesting: int
) -> IrGraph:
    kind = formats.identify(data)
    if kind == "ort":
        raise NotSupportedError(
            "the core does not read .ort files, which are for the device 'onnxruntime'."
        )
    if kind == "tflite":
        return tflite_model.import_model(data, max_nesting)
    if kind != "onnx":
        return from_graph.import_graph(data)
    model = onnx_model.parse(data, max_nesting)
    if not external_files.keys() >= set(names := onnx_model.external_file_names(model)):
        raise NeedsFilesError(*names)
    return onnx_model.import_model(model, with_itself(data, external_files))
