"""A client that floods the simulated accelerator at LOW."""

from __future__ import annotations

from collections import deque
from multiprocessing.connection import Connection

import trilane
from benchmarks.accelerator.device import Simulated

FLOOD_MS, DEPTH = 30.0, 8


def flood_on_request(address: str, pipe: Connection) -> None:
    """Keep requests open from one message to the next, and then send the span of each run."""
    with trilane.connect(address, name="flood", priority="low") as client:
        model = client.load(b"flood", device=Simulated.name, timeout_ms=None)
        while True:
            pipe.recv()
            jobs, spans = deque(model.submit(FLOOD_MS) for _ in range(DEPTH)), []
            while jobs:
                spans.append(jobs.popleft().result()[0].tolist())
                jobs += [] if pipe.poll() else [model.submit(FLOOD_MS)]
            pipe.recv()
            pipe.send(spans)
