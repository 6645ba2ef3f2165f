"""A picture in, labels out.

    pip install ".[examples]"
    python examples/classify.py photo.jpg
    python examples/classify.py photo.jpg --model mobilenet_v2_uint8.tflite --labels labels.txt

Without a model, it builds ResNet-18 as a ``trilane.Graph``, on weights from the Hugging Face hub.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import trilane

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DYNAMIC_SIZE = 224


def resnet18() -> trilane.Graph:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    graph = trilane.Graph()

    def conv(x: trilane.Tensor, name: str, norm: str, stride: int = 1) -> trilane.Tensor:
        kernel = weights[f"{name}.weight"].transpose(0, 2, 3, 1)
        margin = (kernel.shape[1] // 2,) * 2
        y = graph.conv(x, kernel, stride=stride, padding=(margin, margin))
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        # The compiler folds this, the sum and the activation below into the convolution.
        return y * scale + (weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale)

    x = graph.relu(conv(graph.input("image", (1, 224, 224, 3)), "conv1", "bn1", stride=2))
    x = graph.max_pool(x, 3, stride=2, padding=((1, 1), (1, 1)))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = graph.relu(conv(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1))
        if shrinks:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = graph.relu(conv(y, f"{block}.conv2", f"{block}.bn2") + x)
    logits = graph.fully_connected(graph.mean(x, [1, 2]), weights["fc.weight"], weights["fc.bias"])
    graph.output("scores", graph.softmax(logits))
    return graph


def read_labels(arguments: argparse.Namespace) -> dict[int, str]:
    if arguments.labels:
        return dict(enumerate(arguments.labels.read_text(encoding="utf-8-sig").splitlines()))
    if arguments.model:
        return {}
    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
    return {int(number): label for number, label in config["id2label"].items()}


def prepare(spec: trilane.TensorSpec, arguments: argparse.Namespace) -> NDArray[np.generic]:
    """A model for integers takes the pixels themselves, and one for floats normalised ones."""
    _, height, width, _ = (size or DYNAMIC_SIZE for size in spec.shape or ())
    picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), int)[None]
    if spec.dtype.kind == "f":
        return (pixels / 255 - arguments.mean) / arguments.std
    return pixels - 128 * (spec.dtype == np.int8)


def main() -> None:
    parser = argparse.ArgumentParser(description="A picture in, labels out.")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", type=Path, help="an ONNX or TFLite classifier of RGB pictures")
    parser.add_argument("--labels", type=Path, help="a text file with a line for each class")
    for name, default in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
        about = "of RGB from 0 to 1, for a model of floats (default: ImageNet's)"
        parser.add_argument(f"--{name}", type=float, nargs=3, default=default, help=about)
    parser.add_argument("--top", type=int, default=5)
    arguments = parser.parse_args()

    labels = read_labels(arguments)
    with trilane.embedded(cores=1) as client:
        model = client.load(
            arguments.model or resnet18(),
            input_info=trilane.TensorInfo(layout="NHWC"),
            output_info=trilane.TensorInfo(dtype="float32"),
            timeout_ms=None,
        )
        scores = model.run(prepare(model.inputs[0], arguments))[0].reshape(-1)
    if labels and len(labels) != len(scores):
        sys.exit(f"the model has {len(scores)} classes, and there are {len(labels)} labels.")
    for number in np.argsort(-scores)[: arguments.top]:
        print(f"{scores[number]:7.3f}  {labels.get(number, f'class {number}')}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError, trilane.TrilaneError) as error:
        sys.exit(str(error))
