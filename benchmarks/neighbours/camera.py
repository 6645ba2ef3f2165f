"""The app whose latency is measured. It runs in a process of its own, all through a row."""

from __future__ import annotations

import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import trilane
from benchmarks.support.harness import sleep_until
from tests.support.real_models import SHARED_DATA
from trilane.cli.inputs import random_inputs

MODEL = SHARED_DATA / "models" / "ultraface_rfb_320.onnx"
PERIOD_S = 1 / 30
TIMEOUT_MS = 50


class Frame(NamedTuple):
    sent_at: float
    latency_ms: float
    """From the call to the answer, or to the error."""
    lost: bool
    """Whether it ended in an error, or was answered after its timeout."""


def film(address: str, max_cores: int | None, pipe: Connection) -> None:
    with trilane.connect(address, name="camera", priority="high") as client:
        model = client.load(MODEL, device="core", timeout_ms=TIMEOUT_MS, max_cores=max_cores)
        film_with(model, pipe)


def film_with(model: trilane.Model, pipe: Connection) -> None:
    """Send frames until a message comes, and answer it with all of them.

    No frame waits for the one before it, so a daemon that stalls is charged for every frame of the
    stall. If the host stalls the camera itself, the frames that it has missed are never sent.
    """
    frames: list[Frame] = []

    def record(job: trilane.Job) -> None:
        failed = job.exception() is not None
        ms = (time.monotonic() - job.tag) * 1000 if failed else job.result().total_ms
        frames.append(Frame(job.tag, ms, failed or ms > TIMEOUT_MS))

    picture = random_inputs(model.inputs)
    model.run(picture, timeout_ms=None)
    pipe.send(None)
    sent = 0
    while not pipe.poll():
        sleep_until((time.monotonic() // PERIOD_S + 1) * PERIOD_S)
        model.submit(picture, tag=time.monotonic(), callback=record)
        sent += 1
    while len(frames) < sent:
        time.sleep(PERIOD_S)
    pipe.recv()
    pipe.send(frames)
