"""Reads a model's bytes into an ``IrGraph``, with the importer for their format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnx import ModelProto, TensorProto

from trilane.workers.compute.importers import formats, from_graph
from trilane.workers.compute.importers.from_onnx import model as onnx_model
from trilane.workers.compute.importers.from_onnx.in_place import ITSELF, with_itself
from trilane.workers.compute.importers.from_onnx.tensors import external_entries
from trilane.workers.compute.importers.from_tflite import model as tflite_model
from trilane.workers.compute.ir.graph import IrGraph


class NeedsFilesError(Exception):
    """The model needs external files that were not all given. The arguments are their names."""


def read_model(
    data: memoryview, external_files: Mapping[str, memoryview], max_nesting: int
) -> IrGraph:
    kind = formats.identify(data)
    if kind != "onnx":
        return (tflite_model.import_model if kind == "tflite" else from_graph.import_graph)(data)
    model = onnx_model.parse(data, max_nesting)
    if not external_files.keys() >= set(onnx_model.external_file_names(model)):
        raise NeedsFilesError(*missing_files(model, external_files))
    return onnx_model.import_model(model, with_itself(data, external_files))


def missing_files(model: ModelProto, given: Mapping[str, memoryview]) -> list[str]:
    """List all of a model's external files if any is not given, since a client sends them once."""
    external = (x for x in tensors_within(model) if x.data_location == x.EXTERNAL)
    names = {external_entries(tensor)["location"] for tensor in external} - {ITSELF}
    return [] if given.keys() >= names else sorted(names)


def tensors_within(message: Any) -> Iterator[TensorProto]:
    """Yield every tensor in a protobuf message.

    Reflection misses none in a function, in an attribute, or in a field that ONNX adds later.
    """
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_within(inner)
