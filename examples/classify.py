"""A picture in, labels out.

    pip install ".[examples]"
    python examples/classify.py photo.jpg
    python examples/classify.py photo.jpg --model mobilenet_v2_uint8.tflite --labels labels.txt

Without a model, it uses the ResNet-18 of networks.py, with weights from the Hugging Face hub.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
from networks import IMAGENET_MEAN, IMAGENET_STD, imagenet_labels, resnet18
from numpy.typing import NDArray
from PIL import Image, ImageOps

import trilane

DYNAMIC_SIZE = 224


def read_labels(arguments: argparse.Namespace) -> dict[int, str]:
    if arguments.labels:
        return dict(enumerate(arguments.labels.read_text(encoding="utf-8-sig").splitlines()))
    return {} if arguments.model else imagenet_labels()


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
