"""Makes model files as their users do: with PyTorch's exporter, and with onnxruntime's tools.

Each function writes one file. ``exports`` calls them, and only for files that it does not have.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH, _LENGTH, _PAST = "batch", "length", "past"


def _export(
    module: torch.nn.Module,
    inputs: Mapping[str, tuple[torch.Tensor, dict[int, str]]],
    outputs: list[str],
    path: Path,
    opset: int | None,
) -> None:
    """Export a module that takes ``*inputs``. Each comes with the names of its dynamic axes."""
    examples, axes = zip(*inputs.values(), strict=True)
    torch.onnx.export(
        module.eval(),
        examples,
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(axes,),
        opset_version=opset,
        external_data=False,
        verbose=False,
    )


class _FirstOutput(torch.nn.Module):
    """Passes its inputs to a model by name, and returns the first of its outputs."""

    def __init__(self, model: torch.nn.Module, names: Iterable[str]) -> None:
        super().__init__()
        self.model, self.names = model, list(names)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class _WithCache(torch.nn.Module):
    """A language model whose cache comes and goes as tensors: each layer's keys, then values."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        result = self.model(
            ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
        )
        layers = result.past_key_values.layers
        return result.logits, *(x for layer in layers for x in (layer.keys, layer.values))


def _tokens(length: int, name: str = _LENGTH) -> tuple[torch.Tensor, dict[int, str]]:
    return torch.ones(2, length, dtype=torch.int64), {0: _BATCH, 1: name}


def reranker(path: Path, opset: int | None) -> None:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    inputs = {name: _tokens(9) for name in ("input_ids", "attention_mask", "token_type_ids")}
    _export(_FirstOutput(model, inputs), inputs, ["logits"], path, opset)


def language_model(path: Path, opset: int | None) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    config = model.config
    inputs = {
        "input_ids": _tokens(5),
        "attention_mask": _tokens(5 + 7, "total"),
        "position_ids": _tokens(5),
    }
    parts = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    for part in parts:
        past = torch.zeros(2, config.num_key_value_heads, 7, config.head_dim)
        inputs[f"past_key_values.{part}"] = past, {0: _BATCH, 2: _PAST}
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    _export(_WithCache(model), inputs, outputs, path, opset)


def vision_transformer(path: Path, opset: int | None) -> None:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: _BATCH})}
    _export(_FirstOutput(model, inputs), inputs, ["last_hidden_state"], path, opset)


def speech_encoder(path: Path, opset: int | None) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.zeros(2, 80, 3000), {0: _BATCH})}
    _export(_FirstOutput(model, inputs), inputs, ["last_hidden_state"], path, opset)


def optimise_in_session(path: Path, source: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def optimise_transformer(path: Path, source: Path) -> None:
    optimize_model(str(source), "bert").save_model_to_file(str(path))


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterable[Mapping[str, Any]]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Any:
        return next(self._samples, None)


def quantise_statically(path: Path, source: Path, samples: Iterable[Mapping[str, Any]]) -> None:
    quantization.quantize_static(onnx.load(source), path, _Samples(samples))


def quantise_dynamically(path: Path, source: Path) -> None:
    """The quantiser cannot infer the types that onnxruntime's own operators give, so it is told."""
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(onnx.load(source), path, extra_options=options)


def quantise_to_4_bits(path: Path, source: Path) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))
