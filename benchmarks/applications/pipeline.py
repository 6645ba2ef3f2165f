"""A HIGH pipeline, on an idle daemon and under a LOW flood, and what one nested call costs.

The pipeline finds the four faces of a frame with UltraFace, and gives each to MobileNetV2. Beside
it, an app makes the same requests itself.
"""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.support.harness import (
    Flooder,
    alternate,
    options,
    p50,
    p99,
    print_report,
    shuffled,
    table,
    timed_ms,
    yes_or_no,
)
from tests.support.daemon import Daemon
from tests.support.real_models import SHARED_DATA
from trilane import Client, TensorSpec, backend
from trilane.runtime.tensors import Array

FILES = {"detector": "ultraface_rfb_320.onnx", "classifier": "mobilenet_v2_224_uint8.tflite"}
FACES, TARGET = 4, 1.15
PAUSE_S, SETTLE_S = 0.02, 0.3
CALLS = 10
TINY = np.zeros(4, np.float32)

PIPELINE, BY_HAND = "The pipeline", "An app's own requests"


def recognise(detector: Any, classifier: Any, frame: Array) -> Array:
    """Return a class for each face, with models of a client or of ``trilane.backend``."""
    scores, boxes = detector.run((np.float32(frame).transpose(2, 0, 1)[None] - 127) / 128)
    likely = np.flatnonzero(scores[0, :, 1] > 0.9)
    corners = (boxes[0, likely].clip(0, 1) * (frame.shape[1::-1] * 2)).tolist()
    faces: list[list[float]] = []
    for box in corners:
        x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        if not any(left < x < right and top < y < bottom for left, top, right, bottom in faces):
            faces.append(box)
    picture = Image.fromarray(frame)
    crops = (picture.resize((224, 224), Image.Resampling.BILINEAR, tuple(box)) for box in faces)
    return np.int64([y.argmax() for (y,) in classifier.map(np.asarray(x)[None] for x in crops)])


def pipeline() -> backend.Function:
    call = partial(recognise, backend.model("detector"), backend.model("classifier"))
    frame, classes = TensorSpec("frame", (240, 320, 3), "uint8"), TensorSpec("y", [None], "int64")
    return backend.Function(call, [frame], [classes])


def echo() -> Callable[[Array], Array]:
    return lambda x: x


def relay() -> Callable[[Array], Array]:
    """Passes its input through ``CALLS`` nested calls."""
    inner = backend.model("echo")

    def call(x: Array) -> Array:
        for _ in range(CALLS):
            (x,) = inner.run(x)
        return x

    return call


def compare_latencies(client: Client, daemon: Daemon, rounds: int, samples: int) -> None:
    portrait = Image.open(SHARED_DATA / "samples/grace_hopper.bmp").convert("RGB")
    frame = np.tile(portrait.resize((160, 120), box=(0, 0, 512, 384)), (2, 2, 1))
    whole, detector, classifier = map(client.model, ("pipeline", *FILES))
    calls = {
        PIPELINE: lambda: whole.run(frame)[0],
        BY_HAND: partial(recognise, detector, classifier, frame),
    }
    answers = [call().tolist() for call in calls.values()]
    assert answers[0] == answers[1] and len(answers[0]) == FACES, answers
    times: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    with Flooder(daemon.address) as flood:
        for _ in range(rounds):
            for priority in shuffled((None, "low")):
                daemon.settled()  # A flood's end costs workers, which are then replaced.
                with flood.at(priority):
                    time.sleep(SETTLE_S)
                    for name, call in shuffled([*calls.items()] * samples):
                        time.sleep(PAUSE_S)
                        times[name, priority].append(timed_ms(call))
    rows = []
    for name in calls:
        for statistic in (p50, p99):
            idle, flooded = statistic(times[name, None]), statistic(times[name, "low"])
            met = yes_or_no(flooded <= TARGET * idle) if name == PIPELINE else ""
            figures = f"{idle:.1f}", f"{flooded:.1f}", f"{flooded / idle:.2f}x"
            rows.append([name, statistic.__name__, *figures, met])
    print_report(["At HIGH", "", "Idle ms", "LOW flood ms", "Ratio", f"Within {TARGET}x"], rows)


def compare_calls(client: Client, rounds: int) -> None:
    contenders = {name: partial(client.model(name).run, TINY) for name in ("echo", "relay")}
    direct, relayed = map(p50, alternate(contenders, rounds, 50).values())
    nested = (relayed - direct) / CALLS
    row = [f"{1000 * direct:.0f}", f"{1000 * nested:.0f}", f"{nested / direct:.2f}x"]
    print("\n" + table(["A direct request of 16 bytes, µs", "A nested call, µs", "Ratio"], [row]))


def main() -> None:
    arguments = options(__doc__, rounds=25, samples=20)
    if not SHARED_DATA.exists():
        sys.exit(f"Skipped: its models are in {SHARED_DATA}, which is absent.")
    models = [f"{name}={SHARED_DATA}/models/{file}" for name, file in FILES.items()]
    models += [f"{name}={__spec__.name}:{name}" for name in ("pipeline", "echo", "relay")]
    with Daemon(model=models, import_path=Path(__file__).resolve().parents[2]) as daemon:
        client = daemon.connect(name="camera", priority="high")
        compare_latencies(client, daemon, arguments.rounds, arguments.samples)
        compare_calls(client, arguments.rounds)


if __name__ == "__main__":
    main()
