"""A camera's lost frames and the daemon's memory over a hundred reloads of the camera's model.

Each reload installs other weights. The control is as many seconds of the same camera without
reloads, in windows that alternate with those of the reloads.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from onnx import helper

import trilane
from benchmarks.neighbours.camera import PERIOD_S, TIMEOUT_MS, Frame, film_with
from benchmarks.support.harness import Helper, options, p50, p99, print_report, timed_ms
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.site import Site
from tests.support.waiting import until

ROWS, WIDTH = 64, 1024
"""The model is one matrix product, with 4 MiB of weights."""
WINDOWS = 5

FACTORY = f"""
import numpy as np
from trilane import TensorSpec
from trilane.backend import Function

def make():
    weights = np.random.default_rng(SEED).random(({WIDTH}, {WIDTH}), np.float32)
    spec = TensorSpec("x", [{ROWS}, {WIDTH}], "float32")
    return Function(lambda x: x @ weights, [spec], [spec])
"""


def as_file(seed: int) -> bytes:
    x, y = (models.tensor(name, np.float32, [ROWS, WIDTH]) for name in "xy")
    weights = np.random.default_rng(seed).random((WIDTH, WIDTH), np.float32)
    return models.build([helper.make_node("MatMul", ["x", "w"], ["y"])], [x], [y], w=weights)


def as_code(seed: int) -> str:
    return FACTORY.replace("SEED", str(seed))


def film(address: str, pipe: Connection) -> None:
    with trilane.connect(address, name="camera", priority="high") as client:
        film_with(client.model("detector", timeout_ms=TIMEOUT_MS), pipe)


def footprint_mb(daemon: Daemon) -> float:
    """Return the PSS of the daemon's processes, once its spare workers have gone."""

    def measure() -> float | None:
        stats = daemon.stats()
        if len(stats["workers"]) > 3 * stats["cores"] or daemon.strays(stats):
            return None
        with contextlib.suppress(psutil.NoSuchProcess):
            return sum(process.memory_full_info().pss for process in daemon.processes()) / 1e6
        return None

    time.sleep(1)  # Workers give memory back in their own time.
    return until(measure)


def row(name: str, version: Callable[[int], bytes | str], count: int, site: Site) -> list[object]:
    site.install(detector=version(0))
    seeds, took_ms, windows = iter(range(1, 2**31)), [], []
    with Daemon(config=site.config, cache_mb=0) as daemon, Helper(film, daemon.address) as camera:
        client = daemon.connect()
        camera.receive()

        def reload(times: int) -> None:
            for _ in range(times):
                site.install(detector=version(next(seeds)))
                took_ms.append(timed_ms(client.reload))

        reload(3)  # The first ones fill the caches of each process.
        before_mb = footprint_mb(daemon)
        for _ in range(WINDOWS):
            began = time.monotonic()
            reload(count // WINDOWS)
            ended = time.monotonic()
            time.sleep(ended - began)
            windows.append((began, ended, time.monotonic()))
        after_mb = footprint_mb(daemon)
        frames: list[Frame] = camera.ask(None)
    during = [f for f in frames if any(a <= f.sent_at < b for a, b, _ in windows)]
    control = [f for f in frames if any(b <= f.sent_at < c for _, b, c in windows)]
    lost = (f"{sum(f.lost for f in each)} of {len(each)}" for each in (during, control))
    tails = (f"{p99([f.latency_ms for f in each]):.1f}" for each in (during, control))
    return [name, f"{p50(took_ms):.0f}", *lost, *tails, f"{before_mb:.1f}", f"{after_mb:.1f}"]


def main() -> None:
    count = options(__doc__, reloads=100).reloads
    rows = []
    for name, version in (("An ONNX file", as_file), ("A Python model", as_code)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(name, version, count, Site(Path(folder))))
    print(f"{count} reloads, under {1 / PERIOD_S:.0f} frames a second that have {TIMEOUT_MS} ms.")
    frames = "Frames lost", "In the control", "p99, ms", "In the control"
    print_report(["Model", "A reload, ms", *frames, "MB before", "MB after"], rows)


if __name__ == "__main__":
    main()
