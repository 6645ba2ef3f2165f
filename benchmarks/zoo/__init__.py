"""The catalogue of models that the benchmarks run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.zoo.light import with_random_weights
from benchmarks.zoo.mobilenet import mobilenet_v3_large
from benchmarks.zoo.vit import vit_small
from benchmarks.zoo.yolo import yolov8n
from tests.support import real_models
from trilane.runtime.tensors import Array

Inputs = dict[str, Array]

_LIGHT = {
    "bvlc_alexnet": "AlexNet",
    "densenet121": "DenseNet-121",
    "inception_v1": "Inception v1",
    "inception_v2": "Inception v2",
    "resnet50": "ResNet-50",
    "shufflenet": "ShuffleNet",
    "squeezenet": "SqueezeNet",
    "vgg19": "VGG-19",
    "zfnet512": "ZFNet-512",
}
_SHARED = {
    "models/ultraface_rfb_320.onnx": "UltraFace 320",
    "models/mobilenet_v2_224_uint8.tflite": "MobileNetV2 224, uint8",
    "models/deeplabv3_dm05_uint8.tflite": "DeepLabv3 0.5, uint8",
    "more_models/movenet_lightning_int8.tflite": "MoveNet Lightning, int8",
    "models/mobilenet_v1_025_128_uint8.tflite": "MobileNetV1 0.25 128, uint8",
    "models/vww_96_float.tflite": "Visual wake words, float",
    "models/vww_96_int8.tflite": "Visual wake words, int8",
    "models/resnet8_float.tflite": "ResNet-8, float",
    "models/resnet8_int8.tflite": "ResNet-8, int8",
    "models/kws_hybrid.tflite": "Keyword spotting, hybrid",
    "models/kws_int8.tflite": "Keyword spotting, int8",
    "models/micro_speech_int8.tflite": "Micro speech, int8",
    "models/mnist.onnx": "MNIST",
    "models/mnist_lstm_float.tflite": "MNIST LSTM",
    "models/ad01_int8.tflite": "Anomaly detection, int8",
}


@dataclass(frozen=True)
class Case:
    """A model and its inputs. Where ``inputs`` is ``None``, any of the declared shapes will do."""

    short_name: str
    name: str
    read: Callable[[], bytes]
    inputs: Inputs | None = None


def tokens(length: int) -> Inputs:
    """Return MiniLM's inputs for one text of that many random tokens."""
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def catalogue(only: str = "") -> list[Case]:
    """Return the cases that have one of the comma-separated words of ``only`` in a name."""
    return [case for case in _cases() if is_chosen(only, case.short_name, case.name)]


def is_chosen(only: str, *names: str) -> bool:
    return any(word.strip() in name.lower() for word in only.lower().split(",") for name in names)


def _cases() -> Iterator[Case]:
    yield Case("resnet18", "ResNet-18", real_models.resnet18)
    for length in (128, 16):
        yield Case(f"minilm_{length}", f"MiniLM, {length} tokens", _minilm, tokens(length))
    quantised = partial(_minilm, quantised=True)
    yield Case("minilm_int8", "MiniLM int8, 128 tokens", quantised, tokens(128))
    yield Case("yolov8n", "YOLOv8n 640", yolov8n)
    yield Case("mobilenet_v3_large", "MobileNetV3-Large 224", mobilenet_v3_large)
    yield Case("vit_small", "ViT-Small/16 224", vit_small)
    for stem, name in _LIGHT.items():
        path = real_models.LIGHT / f"light_{stem}.onnx"
        yield Case(stem.removeprefix("bvlc_"), name, partial(with_random_weights, path))
    for relative, name in _SHARED.items():
        path = real_models.SHARED_DATA / relative
        if path.exists():
            yield Case(path.stem, name, path.read_bytes)


def _minilm(*, quantised: bool = False) -> bytes:
    return real_models.minilm(quantised=quantised).read_bytes()
