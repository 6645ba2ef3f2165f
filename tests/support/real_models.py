"""Trained models that were made elsewhere, and the engine that they are compared with."""

from pathlib import Path

import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from trilane.cli import architectures

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def resnet18() -> bytes:
    """ResNet-18 trained on ImageNet, from "image" (1, 3, 224, 224) to "logits"."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return architectures.resnet18(weights=weights)


def minilm() -> Path:
    """all-MiniLM-L6-v2: takes int64 input_ids, attention_mask, token_type_ids (batch, length)."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def shared_file(relative: str) -> Path:
    """A file of the test data beside the repository. Skips the test if it is not there."""
    path = SHARED_DATA / relative
    if not path.exists():
        pytest.skip(f"{relative} is not in {SHARED_DATA}")
    return path


def onnxruntime_session(model: bytes | Path, *, optimise=True) -> onnxruntime.InferenceSession:
    """A session that computes on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
