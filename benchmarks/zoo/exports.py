"""Fresh PyTorch exports, and what onnxruntime's optimisers and quantisers make of models.

Each file is made once, and kept in the folder that ``TRILANE_EXPORTS`` names. Making one needs
torch, transformers and onnxscript, but using one does not.
"""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.support import real_models
from trilane.runtime.tensors import Array

_LAYERS, _CACHED_HEADS, _HEAD_SIZE = 30, 3, 64
"""The sizes of SmolLM2's cache."""


class Export(NamedTuple):
    """A model with typical inputs. Two may share a file."""

    short_name: str
    name: str
    path: Callable[[], Path]
    """Returns the file, and first makes it if need be."""
    inputs: Callable[[], dict[str, Array]]


def _file(stem: str, exporter: str, *arguments: Any) -> Path:
    """Return a file that a function of ``exporters`` makes. Callable arguments are called first."""
    folder = Path(os.environ.get("TRILANE_EXPORTS") or Path.home() / ".cache" / "trilane-exports")
    if not (path := folder / f"{stem}.onnx").exists():
        make = getattr(importlib.import_module("benchmarks.zoo.exporters"), exporter)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            make(Path(scratch) / path.name, *(x() if callable(x) else x for x in arguments))
            (Path(scratch) / path.name).rename(path)
    return path


def text(length: int = 128, batch: int = 1) -> dict[str, Array]:
    """Return a BERT's inputs. Each text after the first ends in more padding."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids * 0}


def continuation(length: int, past: int, batch: int = 1) -> dict[str, Array]:
    """Return SmolLM2's inputs. Each text after the first starts with more padding."""
    rng = np.random.default_rng(0)
    inputs = {
        "input_ids": rng.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(past + length) >= np.arange(batch)[:, None]).astype(np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    }
    for layer in range(_LAYERS):
        for part in ("key", "value"):
            cached = rng.standard_normal((batch, _CACHED_HEADS, past, _HEAD_SIZE), np.float32)
            inputs[f"past_key_values.{layer}.{part}"] = cached
    return inputs


def noise(name: str, *shape: int) -> dict[str, Array]:
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def _from_pytorch(opset: int | None) -> list[Export]:
    suffix, note = (f"_opset{opset}", f", opset {opset}") if opset else ("", "")
    picture = partial(noise, "pixel_values", 1, 3, 224, 224)
    sound = partial(noise, "input_features", 1, 80, 3000)
    rows: list[tuple[str, str, str, Callable[[], dict[str, Array]]]] = [
        ("reranker", "Reranker, 128 tokens", "reranker", text),
        ("dinov2", "DINOv2-small 224", "vision_transformer", picture),
        ("whisper", "Whisper-tiny encoder", "speech_encoder", sound),
        ("smollm_prompt", "SmolLM2, prompt of 32", "language_model", partial(continuation, 32, 0)),
        ("smollm_token", "SmolLM2, token 129", "language_model", partial(continuation, 1, 128)),
    ]
    return [
        Export(short + suffix, name + note, partial(_file, maker + suffix, maker, opset), inputs)
        for short, name, maker, inputs in rows
    ]


def _from_onnxruntime() -> list[Export]:
    def minilm(stem: str, note: str, *recipe: Any) -> Export:
        stem = f"minilm_{stem}"
        return Export(stem, f"MiniLM, {note}", partial(_file, stem, *recipe), text)

    plain, samples = real_models.minilm, map(text, (16, 64, 128))
    fused = minilm("fused", "transformer optimiser", "optimise_transformer", plain)
    exported = partial(_file, "language_model", "language_model", None)
    small = partial(_file, "language_model_4bit", "quantise_to_4_bits", exported)
    return [
        minilm("optimised", "session's optimiser", "optimise_in_session", plain),
        fused,
        minilm("static", "static int8", "quantise_statically", plain, samples),
        minilm("dynamic", "dynamic int8", "quantise_dynamically", plain),
        minilm("fused_dynamic", "fused, dynamic int8", "quantise_dynamically", fused.path),
        minilm("4bit", "4 bits", "quantise_to_4_bits", plain),
        Export("smollm_4bit", "SmolLM2 4 bits, token 129", small, partial(continuation, 1, 128)),
    ]


EXPORTS = [*_from_pytorch(None), *_from_pytorch(23), *_from_onnxruntime()]
