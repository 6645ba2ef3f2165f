"""What a generator's result costs, and how soon a cancelled generation is followed by the next.

The language model is a stand-in, whose factory takes 2 s and whose tokens take 50 ms each.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import numpy as np

import trilane
from benchmarks.support import harness
from tests.support.daemon import Daemon
from trilane.runtime.tensors import Array

FACTORY_S, TOKEN_S, RESULTS = 2.0, 0.05, 200
X = np.zeros(4, np.float32)


def _compute(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def echo() -> Callable[[Array], Array]:
    return lambda x: x


def repeat() -> Callable[[Array], Iterator[Array]]:
    return lambda x: (x for _ in range(RESULTS))


def writer() -> Callable[[Array, Array], Array]:
    _compute(FACTORY_S)

    def write(tokens: Array, has_checkpoints: Array) -> Array:
        for _ in range(int(tokens)):
            if has_checkpoints:
                trilane.backend.checkpoint()
            _compute(TOKEN_S)
        return tokens

    return write


def _next_token_ms(model: trilane.Model, has_checkpoints: bool) -> float:
    """Time the cancellation of a generation together with one token of the next."""
    job = model.submit(10**6, has_checkpoints)
    time.sleep(2.5 * TOKEN_S)
    return harness.timed_ms(lambda: (job.cancel(), model.run(1, has_checkpoints)))


def main() -> None:
    rounds = harness.options(__doc__, rounds=7).rounds
    installed = [f"{name}={__spec__.name}:{name}" for name in ("echo", "repeat", "writer")]
    with Daemon(cores=1, model=installed) as daemon, Daemon(cores=1, model=installed) as other:
        client = daemon.connect()
        single, stream = client.model("echo"), client.model("repeat")
        calls: dict[str, Callable[[], object]] = {
            "request": lambda: [single.run(X) for _ in range(RESULTS)],
            "result": lambda: list(stream.generate(X)),
        }
        costs = harness.alternate(calls, rounds, 3)
        writers = {
            True: client.model("writer", timeout_ms=None),
            False: other.connect().model("writer", timeout_ms=None),
        }
        pauses = [[_next_token_ms(writers[key], key) for key in writers] for _ in range(rounds)]
    result_ms, request_ms = (harness.p50(costs[key]) / RESULTS for key in ("result", "request"))
    kept_ms, killed_ms = map(harness.p50, zip(*pauses, strict=True))
    rows = [
        ("A tiny result of a generator, against a tiny request", result_ms, request_ms),
        ("From a cancellation to the next token, against no checkpoints", kept_ms, killed_ms),
    ]
    harness.print_report(
        ["", "ms", "against, ms", "ratio"],
        [(name, f"{ms:.3f}", f"{base:.3f}", f"{ms / base:.2f}") for name, ms, base in rows],
    )


if __name__ == "__main__":
    main()
