"""Two trained models that turn phonemes into sound, and inputs for them."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from trilane.runtime.tensors import Array


def piper() -> bytes:
    """Return piper's voice "ljspeech, medium", which gives 22,050 samples a second."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(hf_hub_download("rhasspy/piper-voices", name)).read_bytes()


def piper_inputs(phonemes: int = 24, *, noise: bool = False) -> dict[str, Array]:
    """Return a sentence of random phonemes. Without noise, its sound is the same in every run."""
    ids = np.zeros((1, 2 * phonemes + 3), np.int64)  # A pad follows each phoneme.
    ids[0, ::2] = 1, *np.random.default_rng(phonemes).integers(14, 39, phonemes), 2
    scales = np.array([0.667, 1, 0.8] if noise else [0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}


def kokoro(*, quantised: bool = False) -> bytes:
    """Return Kokoro-82M, which gives 24,000 samples a second."""
    name = "onnx/model_quantized.onnx" if quantised else "onnx/model.onnx"
    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", name)).read_bytes()


def kokoro_inputs(phonemes: int = 12) -> dict[str, Array]:
    """Return a sentence of random phonemes, in a random voice."""
    ids = np.random.default_rng(phonemes).integers(50, 69, (1, phonemes))
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": np.pad(ids, ((0, 0), (1, 1))), "style": style, "speed": np.ones(1, "f4")}
