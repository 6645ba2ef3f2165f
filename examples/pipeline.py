"""A pipeline that detects, crops and classifies at HIGH, beside an indexer at LOW.

    pip install ".[examples]"
    python examples/pipeline.py photo.jpg [more.jpg ...]

DETR finds the objects in each frame, and ResNet-18 takes a closer look at each. Their weights, of
210 MB, come from the Hugging Face hub. The pipeline is a Python function in the daemon, so a frame
is one request, and the calls that the function makes have that request's priority and deadline.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import networks
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

import trilane
from trilane import TensorSpec, backend

DETECTOR_SIZE, CLASSIFIER_SIZE = 416, 224
LEAST_SCORE = 0.8
PAUSE_S = 0.2

Array = NDArray[Any]


def as_input(picture: Image.Image, size: int) -> Array:
    pixels = np.float32(picture.resize((size, size), Image.Resampling.BILINEAR))
    return (pixels[None] / 255 - networks.IMAGENET_MEAN) / networks.IMAGENET_STD


def square(picture: Image.Image, box: Array) -> Image.Image:
    """Crop the square around a box, so that the classifier sees its object undistorted."""
    centre, radius = box[:2], max(*box[2:], 2) / 2
    corners = np.clip([centre - radius, centre + radius], 0, picture.size)
    return picture.crop(tuple(corners.flat))


def make() -> backend.Function:
    """Make the pipeline. The daemon's workers call this."""
    detector, classifier = backend.model("detector"), backend.model("classifier")

    def recognise(frame: Array) -> tuple[Array, ...]:
        picture = Image.fromarray(frame)
        boxes, scores = detector.run(as_input(picture, DETECTOR_SIZE))
        found = scores.max(axis=1) >= LEAST_SCORE
        boxes = boxes[found] * np.tile(picture.size, 2)
        crops = (as_input(square(picture, box), CLASSIFIER_SIZE) for box in boxes)
        details = [result[0].argmax() for result in classifier.map(crops)]
        return boxes, scores[found].argmax(axis=1), np.int64(details)

    outputs = [TensorSpec("boxes", [None, 4], "float32")]
    outputs += [TensorSpec(name, [None], "int64") for name in ("objects", "details")]
    return backend.Function(recognise, [TensorSpec("frame", [None, None, 3], "uint8")], outputs)


@contextlib.contextmanager
def daemon() -> Iterator[trilane.Client]:
    """Start a private daemon, in which the two networks and the pipeline are installed."""
    with tempfile.TemporaryDirectory() as folder:
        models = {"pipeline": "pipeline:make"}
        graphs = {"detector": networks.detr(DETECTOR_SIZE), "classifier": networks.resnet18()}
        for name in list(graphs):
            models[name] = f"{folder}/{name}"
            Path(models[name]).write_bytes(bytes(graphs.pop(name)))
        with trilane.embedded(name="camera", model=models) as client:
            yield client


def index(address: str, pictures: Sequence[Image.Image], stop: threading.Event) -> int:
    """Classify the pictures over and over, on every core. Return how many that were."""
    archive = itertools.cycle([as_input(picture, CLASSIFIER_SIZE) for picture in pictures])
    with trilane.connect(address, name="indexer", priority="low") as client:
        results = client.model("classifier").map(archive)
        return sum(1 for _ in itertools.takewhile(lambda _: not stop.is_set(), results))


def watch(pipeline: trilane.Model, pictures: Sequence[Image.Image], frames: int) -> str:
    times_ms = []
    for picture in itertools.islice(itertools.cycle(pictures), frames):
        time.sleep(PAUSE_S)
        times_ms.append(pipeline.run(np.asarray(picture)).total_ms)
    return f"{np.median(times_ms):.0f} ms at the median, and {max(times_ms):.0f} at most"


def main() -> None:
    parser = argparse.ArgumentParser(description="Detect, crop and classify beside an indexer.")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument(
        "--frames", type=int, default=10, help="to time, alone and with the indexer"
    )
    arguments = parser.parse_args()
    if arguments.frames < 1:
        parser.error("--frames must be at least 1.")
    pictures = [ImageOps.exif_transpose(Image.open(x)).convert("RGB") for x in arguments.pictures]
    objects, details = networks.coco_labels(), networks.imagenet_labels()

    with daemon() as client, ThreadPoolExecutor(1) as background:
        pipeline = client.model("pipeline", priority="high", timeout_ms=None)
        for path, picture in zip(arguments.pictures, pictures, strict=True):
            print(path)
            for (x, y, *_), kind, detail in zip(*pipeline.run(np.asarray(picture)), strict=True):
                print(f"  {objects[kind]} at ({x:.0f}, {y:.0f}): {details[detail]}")
        print(f"Alone, a frame took {watch(pipeline, pictures, arguments.frames)}.")
        indexed = background.submit(index, client.address, pictures, stop := threading.Event())
        try:
            print(f"Beside the indexer, it took {watch(pipeline, pictures, arguments.frames)}.")
        finally:
            stop.set()
        print(f"Meanwhile the indexer did {indexed.result()} pictures.")


if __name__ == "__main__":
    try:
        main()
    except (OSError, trilane.TrilaneError) as error:
        sys.exit(str(error))
