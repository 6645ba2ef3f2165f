"""The device "onnxruntime" in the test's own process, and the bare engine to compare it with."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from trilane.runtime.system import shm
from trilane.runtime.tensors import check_shape
from trilane.workers.backends.onnx_runtime.backend import OnnxRuntimeBackend
from trilane.workers.backends.source import ModelSource

LEVELS = onnxruntime.GraphOptimizationLevel


class Device:
    """Compiles a model and runs it, with the checks that a worker makes."""

    def __init__(self, model: bytes, files=None):
        backend = OnnxRuntimeBackend()
        source = ModelSource(
            memoryview(model), {k: memoryview(v) for k, v in (files or {}).items()}
        )
        with shm.frozen_file("image") as (fd, image):
            self.inputs, self.outputs = backend.compile(source, image)
        self.image = shm.map_frozen(fd)
        self.executable = backend.open(self.image, 1)

    def run(self, feed):
        for spec in self.inputs:
            check_shape("model", spec, feed[spec.name].shape)
            assert feed[spec.name].dtype == spec.dtype
        results = self.executable.run([feed[spec.name] for spec in self.inputs], lambda: None)
        for spec, result in zip(self.outputs, results, strict=True):
            assert result.dtype == spec.dtype
        return results


def bare(model, level=LEVELS.ORT_ENABLE_ALL, save_as=None, **entries):
    """A session of the engine, which may also save the model as it has optimised it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level, options.optimized_model_filepath = level, str(save_as or "")
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def model_of(nodes, inputs, outputs, constants=None, functions=(), opset=17):
    """An ONNX model that may use any domain. An output that is only a name gets no type."""
    stored = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    results = [helper.make_empty_tensor_value_info(x) if isinstance(x, str) else x for x in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, stored)
    versions = {"": opset, "ai.onnx.ml": 1, "com.microsoft": 1, "local": 1}
    opsets = [helper.make_opsetid(*item) for item in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9, functions=functions)


def assert_same(ours, theirs, **tolerances):
    for result, wanted in zip(ours, theirs, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if tolerances and wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, **tolerances)
        else:
            np.testing.assert_array_equal(result, wanted)
