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
from functools import cache, partial
from pathlib import Path

import numpy as np

import trilane

PERIOD_S = 0.05

Window = dict[str, list[float]]
"""Microseconds for each request: its "time", and for a map the CPU time of the "broker"."""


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


def cpu_us(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1000


def through_map(model: trilane.Model, x: np.ndarray, broker: int, items: int, maps: int) -> Window:
    before = cpu_us(broker)
    batches = times_us(lambda: list(model.map(itertools.repeat(x, items))), maps)
    spent = (cpu_us(broker) - before) / (items * (maps + 1))
    return {"time": [batch / items for batch in batches], "broker": [spent]}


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
        (tiny, x), broker = load(client, "tiny", "high"), client.stats()["pid"]
        load_urgent = cache(partial(load, client, "urgent", "high"))
        for case in map(str.strip, sys.stdin):
            match case:
                case "run":
                    window = {"time": times_us(lambda: tiny.run(x), 300)}
                case "submit":
                    window = {"time": times_us(lambda: tiny.submit(x).result(), 200)}
                case "map":
                    window = through_map(tiny, x, broker, items=100, maps=5)
                case "long-map":
                    window = through_map(tiny, x, broker, items=1000, maps=1)
                case "idle" | "flood":
                    urgent, picture = load_urgent()
                    with flooding(client.address) if case == "flood" else contextlib.nullcontext():
                        window = {"time": times_us(partial(urgent.run, picture), 20, PERIOD_S)}
            print(json.dumps(window), flush=True)


if __name__ == "__main__":
    flood(sys.argv[2]) if sys.argv[2:] else measure()
