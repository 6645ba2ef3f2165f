"""Reads an ONNX file into an ``IrGraph``, or reports all that the core lacks for it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.importers.from_onnx.functions import opsets_of, own_functions
from trilane.workers.compute.importers.from_onnx.graphs import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    GraphReader,
    Reading,
    TooComplexError,
)
from trilane.workers.compute.importers.from_onnx.in_place import ITSELF, without_weights
from trilane.workers.compute.importers.from_onnx.order import (
    all_graphs,
    stored_names,
    stored_tensors,
)
from trilane.workers.compute.importers.from_onnx.scope import Scope, TensorList
from trilane.workers.compute.importers.from_onnx.tensors import element_type, external_entries, text
from trilane.workers.compute.ir.graph import IrGraph, Value
from trilane.workers.compute.limits import MAX_NODES
from trilane.workers.compute.shapes import Unknown, check_limits


def parse(data: memoryview, max_nesting: int) -> ModelProto:
    """Parse an ONNX file, and check it against the limits on size and nesting.

    Its large weights stay in ``data``, which ``with_itself`` adds to its external files.
    """
    model = ModelProto()
    try:
        model.ParseFromString(without_weights(data))  # type: ignore[arg-type, unused-ignore]
    except DecodeError:
        starts_well = (
            data[0] == 0x08 and len(data) > 1 and data[1] < 0x20
        )  # ir_version comes first.
        cause = (
            "is truncated, damaged or too deeply nested" if starts_well else "is not ONNX or TFLite"
        )
        raise InvalidModelError(f"the model file {cause}. Download or export it again.") from None
    if not model.graph.output or not model.opset_import:
        raise InvalidModelError(
            "the model file has no graph outputs or no opset: it is truncated, or is not ONNX."
        )
    bodies = [onnx.GraphProto(node=function.node) for function in model.functions]
    found = (each for graph in (model.graph, *bodies) for each in all_graphs(graph))
    depths, graphs = zip(*found, strict=True)
    for what in ("node", "initializer", "input", "output"):
        if (count := sum(len(getattr(graph, what)) for graph in graphs)) > MAX_NODES:
            raise InvalidModelError(f"the model has {count:,} {what}s; the limit is {MAX_NODES:,}")
    if (depth := max(depths)) > max_nesting:
        raise InvalidModelError(
            f"the model nests graphs {depth} deep, over the daemon's max_model_nesting of "
            f"{max_nesting}."
        )
    return model


def external_file_names(model: ModelProto) -> list[str]:
    """List the files that hold the model's external data."""
    external = [x for x in stored_tensors(model) if x.data_location == onnx.TensorProto.EXTERNAL]
    return sorted({external_entries(tensor)["location"] for tensor in external} - {ITSELF})


@np.errstate(all="ignore")
def import_model(model: ModelProto, external_files: Mapping[str, memoryview]) -> IrGraph:
    opsets = {"": NEWEST_OPSET} | opsets_of(model.opset_import)
    if not OLDEST_OPSET <= opsets[""] <= NEWEST_OPSET:
        raise NotSupportedError(
            f"the model uses ONNX opset {opsets['']}, and the core reads {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}. Convert it with onnx.version_converter."
        )
    graph, reading = model.graph, Reading(external_files, own_functions(model))
    stored, blame = set(stored_names(graph)), reading.refusals.blame
    inputs: dict[str, Value | None] = {}
    for info in (info for info in graph.input if info.name not in stored):
        if info.name in inputs:
            raise InvalidModelError(f"the model defines tensor '{text(info.name)}' twice")
        inputs[info.name] = None
        with blame("input", text(info.name)):
            inputs[info.name] = _input(info)
    try:
        results = GraphReader(reading, opsets).read(graph, inputs, Scope())
    except TooComplexError as error:
        raise NotSupportedError(f"the model {error}, which is the core's limit.") from None
    outputs = []
    for info, value in zip(graph.output, results, strict=True):
        with blame("output", text(info.name)):
            outputs += [(text(info.name), _output(info, value))] if value else []
    reading.refusals.raise_any()
    return IrGraph({text(name): value for name, value in inputs.items() if value}, outputs)


def _input(info: ValueInfoProto) -> Value:
    """Make an input's value. As in onnxruntime, dimensions of one name need not be equal."""
    _check_is_tensor(info)
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return Value(element_type(tensor.elem_type), None)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else Unknown()
        for dim in tensor.shape.dim
    )
    check_limits(shape)
    return Value(element_type(tensor.elem_type), shape)


def _check_is_tensor(info: ValueInfoProto) -> None:
    if (kind := info.type.WhichOneof("value")) not in (None, "tensor_type"):
        raise NotSupportedError(kind.replace("_", " "))


def _output(info: ValueInfoProto, value: Value) -> Value:
    """Check that an output is a tensor, of the element type that the file declares for it."""
    _check_is_tensor(info)
    if isinstance(value, TensorList):
        raise NotSupportedError("sequence type")
    declared = info.type.tensor_type.elem_type
    if declared and element_type(declared) != value.dtype:
        raise InvalidModelError(
            f"output '{text(info.name)}' is computed as {value.dtype}, but declared otherwise"
        )
    return value
