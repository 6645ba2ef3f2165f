"""A stand-in for Frigate: its round trips beside a LOW flood, and what its handshakes leave."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.support.harness import (
    Flooder,
    options,
    p50,
    p99,
    print_report,
    shuffled,
    table,
    timed_ms,
)
from benchmarks.zoo.yolo import yolov8n
from tests.support import detectors
from tests.support.daemon import Daemon
from tests.support.frigate import Bridge, StandIn, daemon_footprint
from tests.support.real_models import SHARED_DATA

TIMEOUT_MS = 200
PAUSE_S = 0.02
SETTLE_S = 0.2
CASES = {"Idle": ("high", None), "LOW flood": ("high", "low"), "The same, at LOW": ("low", "low")}
"""The priorities of the frames and of the flood. The last case shows what a priority is worth."""


def subjects() -> Iterator[tuple[str, bytes, np.ndarray, dict[str, str]]]:
    """Yield each detector's name, its file, a picture and Frigate's settings."""
    if SHARED_DATA.exists():
        ssd = {"model_type": "ssd", "input_tensor": "nhwc", "input_dtype": "int"}
        yield "UltraFace, `ssd`", detectors.ultraface_as_ssd(), detectors.faces(), ssd
        yield "UltraFace, `yolo-generic`", detectors.ultraface_as_yolo(), detectors.faces(), {}
    else:
        print(f"UltraFace is left out, since {SHARED_DATA} is absent.")
    yield "YOLOv8n at 640 x 640", yolov8n(), detectors.noise(0, 640, 640), {}


def round_trips(
    flood: Flooder, frigates: dict[str, StandIn], picture: np.ndarray, rounds: int
) -> Iterator[list[object]]:
    """Yield a row for each case. A frame is lost if it is late, or lacks any of its detections."""
    expected, lost = len(frigates["high"].detect(picture)), Counter[str]()
    assert expected, "a lost frame would look the same"
    times: dict[str, list[float]] = defaultdict(list)

    def detect(case: str) -> None:
        lost[case] += len(frigates[CASES[case][0]].detect(picture)) != expected

    for _ in range(rounds):
        for case in shuffled(CASES):
            with flood.at(CASES[case][1]):
                time.sleep(SETTLE_S)
                end = time.monotonic() + 1
                while time.monotonic() < end:
                    times[case].append(timed_ms(partial(detect, case)))
                    time.sleep(PAUSE_S)
    for case in CASES:
        each = times[case]
        median = f"{p50(each):.1f} ({p50(each) / p50(times['Idle']):.2f}x)"
        yield [case, len(each), median, f"{p99(each):.1f}", f"{max(each):.1f}", lost[case]]


def latencies(rounds: int) -> Iterator[list[object]]:
    with Daemon() as daemon, Flooder(daemon.address) as flood:
        for name, model, picture, settings in subjects():
            with contextlib.ExitStack() as stack:
                frigates = {}
                for priority in ("high", "low"):
                    bridge = Bridge(daemon.address, model, priority=priority, timeout_ms=TIMEOUT_MS)
                    stack.enter_context(bridge).logs("is ready at")
                    frigates[priority] = bridge.stand_in(request_timeout_ms=TIMEOUT_MS, **settings)
                    assert frigates[priority].handshake()
                daemon.settled()
                yield from ([name, *row] for row in round_trips(flood, frigates, picture, rounds))


def memory(thousands: int) -> Iterator[list[object]]:
    """Each handshake is on a new socket and is followed by a frame. One in ten has an upload."""
    _, model, picture, settings = next(subjects())
    with Daemon() as daemon, Bridge(daemon.address, model) as bridge:
        frigate, done = bridge.stand_in(**settings), 0
        for goal in range(100, 1000 * thousands + 101, 1000):
            for number in range(done, done := goal):
                frigate.new_socket()
                assert frigate.handshake() and len(frigate.detect(picture))
                assert number % 10 or frigate.upload(model)
            footprints = bridge.footprint(), daemon_footprint(daemon)
            yield [done, *(f"{mb:.1f} MB, {count:.0f} descriptors" for count, mb in footprints)]


def main() -> None:
    arguments = options(__doc__, rounds=6, thousands=2)
    if arguments.rounds:
        headers = ["Model", "Case", "Frames", "p50 ms", "p99 ms", "Worst ms", "Lost"]
        print_report(headers, list(latencies(arguments.rounds)))
    if arguments.thousands:
        headers = ["Handshakes", "`trilane frigate`", "The broker and the workers"]
        print(f"\n{table(headers, list(memory(arguments.thousands)))}")


if __name__ == "__main__":
    main()
