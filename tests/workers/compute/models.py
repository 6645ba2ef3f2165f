"""Builds small ONNX models, and runs them on the core and on onnxruntime."""

import io
import itertools
import mmap

import numpy as np
from onnx import helper, numpy_helper

from tests.support.real_models import onnxruntime_session
from trilane.workers.backends.core import CoreBackend
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.executor.runner import WORKSPACE, Runner
from trilane.workers.compute.formats.image import read_image
from trilane.workers.compute.importers.reading import read_model
from trilane.workers.compute.ir.lower import lower
from trilane.workers.compute.native.steps.bands import Banded
from trilane.workers.compute.workspace import never_interrupt


class Builder:
    """``b.Add(x, array)`` adds a node and gives its output's name. Arrays become initialisers."""

    def __init__(self, opset=17):
        self.opset, self._numbers = opset, itertools.count()
        self.nodes, self.inputs, self.tensors = [], [], []

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            name = f"{op_type.lower()}{next(self._numbers)}"
            results = [name] if outputs == 1 else [f"{name}.{i}" for i in range(outputs)]
            inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
            self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
            return name if outputs == 1 else results

        return add

    def branches(self, condition, if_true, if_false):
        """An ``If`` node. Each function builds a branch, and gives its result."""
        graphs = {}
        for name, build in (("then_branch", if_true), ("else_branch", if_false)):
            outer, self.nodes = self.nodes, []
            result = helper.make_empty_tensor_value_info(self.Identity(build(self)))
            graphs[name], self.nodes = helper.make_graph(self.nodes, name, [], [result]), outer
        return self.If(condition, **graphs)

    def _constant(self, value):
        array = np.float32(value) if isinstance(value, float) else value
        self.tensors.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.tensors)}"))
        return self.tensors[-1].name

    def proto(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.tensors)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def build(self, *outputs):
        return self.proto(*outputs).SerializeToString()


def compile_model(model, external_files=None):
    file = io.BytesIO()
    signature = CoreBackend().compile(
        ModelSource(memoryview(bytes(model)), external_files or {}), file
    )
    return signature, file.getvalue()


def mapped(image):
    memory = mmap.mmap(-1, len(image))
    memory.write(image)
    return memoryview(memory).toreadonly()


class Core:
    """A model, compiled and opened as the daemon would."""

    def __init__(self, model, external_files=None, threads=1):
        self.signature, image = compile_model(model, external_files)
        self.image = mapped(image)
        self.executable = CoreBackend().open(self.image, threads)

    def run(self, *inputs, checkpoint=never_interrupt, litter=0xFF):
        """Also holds the results to the signature, and leaves litter for a kernel to pass on."""
        for arena in (WORKSPACE.tensors, WORKSPACE.temporaries):
            np.frombuffer(arena.take(0), np.uint8, 2**18).fill(litter)
        results = [np.array(result) for result in self.executable.run(inputs, checkpoint)]
        for spec, result in zip(self.signature.outputs, results, strict=True):
            assert result.dtype == spec.dtype
            if spec.shape is not None:
                pairs = zip(spec.shape, result.shape, strict=True)
                assert all(promised in (None, actual) for promised, actual in pairs)
        return results

    def operators(self):
        """The name of each step, or of each member of one that runs in bands."""
        ops = (step.op for step in read_image(self.image).steps)
        members = ([m.step for m in op.members] if isinstance(op, Banded) else [op] for op in ops)
        return [op.name for op in itertools.chain.from_iterable(members)]


def run_unoptimised(model, *inputs):
    graph = read_model(memoryview(bytes(model)), {}, 16)
    return [np.array(result) for result in Runner(lower(graph)).run(inputs, never_interrupt)]


def run_session(session, *inputs):
    names = [spec.name for spec in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def run_onnxruntime(model, *inputs):
    return run_session(onnxruntime_session(model, optimise=False), *inputs)


def assert_close(results, expected, tolerance=1e-4):
    """The tolerance is a share of each output's largest value."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        largest = np.abs(wanted.astype(np.float64)).max(initial=0)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * largest)


def check(model, *inputs):
    """Compare the core, optimised and not, with onnxruntime."""
    core, expected = Core(model), run_onnxruntime(model, *inputs)
    assert_close(core.run(*inputs), expected)
    assert_close(run_unoptimised(model, *inputs), expected)
    return core


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, True)
