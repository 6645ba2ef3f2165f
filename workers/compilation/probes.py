"""Trying an engine's accelerator on a tiny model, y = x + x, for the list of devices."""

from __future__ import annotations

import flatbuffers
from onnx import TensorProto, helper

from trilane.runtime.errors import TrilaneError
from trilane.runtime.system import shm
from trilane.workers.backends.base import Backend
from trilane.workers.backends.source import ModelSource

_SHAPE = [1, 8, 8, 4]


def why_it_fails(backend: Backend, engine: str) -> str | None:
    """Compile and open the model, and return the cause if either fails."""
    model = _tflite() if engine == "litert" else _onnx()
    try:
        with shm.frozen_file("probe") as (fd, image):
            backend.compile(ModelSource(memoryview(model)), image)
        backend.open(shm.map_frozen(fd)[: shm.sealed_size(fd)], 1)
    except TrilaneError as error:
        return f"a test with one float32 addition failed, since {error}"
    return None


def _onnx() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, _SHAPE) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())


def _tflite() -> bytes:
    from ai_edge_litert import schema_py_generated as schema

    add = schema.OperatorT(inputs=[0, 0], outputs=[1])  # The default operator code is ADD's.
    tensors = [schema.TensorT(shape=_SHAPE, name=name) for name in "xy"]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT()],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=[add])],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
