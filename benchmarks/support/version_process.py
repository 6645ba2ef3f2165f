"""Measures whichever Trilane its Python has, one window for each line of its input.

It uses only the first release's public names, so that any version can run it. With an address as
its second argument it is that daemon's flood instead, until its input closes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

import trilane

PERIOD_S = 0.05


def load(client: trilane.Client, name: str, priority: str) -> tuple[trilane.Model, np.ndarray]:
    model = client.load(f"{sys.argv[1]}/{name}.onnx", device="core", priority=priority)
    return model, np.ones([size or 1 for size in model.inputs[0].shape or ()], np.float32)


def times_us(call: Callable[[], object], count: int, pause_s: float = 0) -> list[float]:
    times = []
    for _ in range(count + 1):
        if pause_s:
            time.sleep(pause_s)
        started = time.perf_counter()
        call()
        times.append((time.perf_counter() - started) * 1e6)
    return times[1:]


@contextlib.contextmanager
def flooding(address: str) -> Iterator[None]:
    command = [sys.executable, "-P", __file__, sys.argv[1], address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        yield


def flood(address: str) -> None:
    with trilane.connect(address) as client:
        model, x = load(client, "background", "low")
        for _ in range(100):  # These outlast a window.
            model.submit(x, timeout_ms=None)
        print(flush=True)
        sys.stdin.read()


def measure() -> None:
    with trilane.embedded() as client:
        (tiny, x), (urgent, picture) = load(client, "tiny", "high"), load(client, "urgent", "high")
        for line in sys.stdin:
            match line.strip():
                case "run":
                    times = times_us(lambda: tiny.run(x), 300)
                case "submit":
                    times = times_us(lambda: tiny.submit(x).result(), 200)
                case "map":
                    batches = times_us(lambda: list(tiny.map(itertools.repeat(x, 100))), 5)
                    times = [batch / 100 for batch in batches]
                case "idle":
                    times = times_us(lambda: urgent.run(picture), 20, PERIOD_S)
                case "flood":
                    with flooding(client.address):
                        times = times_us(lambda: urgent.run(picture), 20, PERIOD_S)
            print(json.dumps(times), flush=True)


if __name__ == "__main__":
    flood(sys.argv[2]) if sys.argv[2:] else measure()
