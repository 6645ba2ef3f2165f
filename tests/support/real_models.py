"""Trained models that were made elsewhere, and the engines that they are compared with."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from trilane.cli import architectures

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
"""Nine real architectures, each weight of which is one constant."""


def resnet18() -> bytes:
    """ResNet-18 trained on ImageNet, from "image" (1, 3, 224, 224) to "logits"."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return architectures.resnet18(weights=weights)


def minilm(*, quantised=False) -> Path:
    """all-MiniLM-L6-v2: takes int64 input_ids, attention_mask, token_type_ids (batch, length)."""
    name = "model_quantized" if quantised else "model"
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def shared_file(relative: str) -> Path:
    """A file of the test data beside the repository. Skips the test if it is not there."""
    path = SHARED_DATA / relative
    if not path.exists():
        pytest.skip(f"{relative} is not in {SHARED_DATA}")
    return path


def with_constant_weights(model: bytes | Path) -> bytes:
    """An old file lists its initialisers as inputs too, so onnxruntime cannot fuse them."""
    proto = onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)
    stored = {tensor.name for tensor in proto.graph.initializer}
    for info in [info for info in proto.graph.input if info.name in stored]:
        proto.graph.input.remove(info)
    proto.ir_version = max(proto.ir_version, 4)
    return proto.SerializeToString()


def onnxruntime_session(model: bytes | Path, *, optimise=True) -> onnxruntime.InferenceSession:
    """A session that computes on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class LiteRT:
    """An interpreter on one thread, with the reference kernels or the default ones.

    Its inputs get the shapes of the arrays in ``like``, if there are any.
    """

    def __init__(self, model: bytes, *, reference=True, like=()):
        kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
        self.interpreter = Interpreter(
            model_content=model, num_threads=1, experimental_op_resolver_type=kernels
        )
        for detail, array in zip(self.interpreter.get_input_details(), like, strict=False):
            self.interpreter.resize_tensor_input(detail["index"], array.shape)
        self.interpreter.allocate_tensors()
        self.inputs = self.interpreter.get_input_details()
        self.outputs = self.interpreter.get_output_details()

    def run(self, *inputs, fresh=True):
        """``fresh`` starts from a zero state."""
        if fresh:
            self.interpreter.reset_all_variables()
        for detail, array in zip(self.inputs, inputs, strict=True):
            self.interpreter.set_tensor(detail["index"], array)
        self.interpreter.invoke()
        return [np.array(self.interpreter.get_tensor(detail["index"])) for detail in self.outputs]
