"""A measurement of the compute core's speed on this machine."""

from __future__ import annotations

import time

import numpy as np

from trilane.runtime.reports import Performance
from trilane.workers.compute import passes
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.ir.lower import lower
from trilane.workers.compute.native.lowering.selection import Selection
from trilane.workers.compute.native.target import host
from trilane.workers.compute.workspace import never_interrupt

_ROWS, _WIDTH = 256, 256
_TRIES = 10


def measure_gflops() -> Performance:
    """Time a fully connected layer with its activation in each type, on one CPU core."""
    return Performance(_rate("float16", None), _rate("float32", None), _rate("uint8", (0.5, 128)))


def _rate(dtype: str, quant: tuple[float, int] | None) -> float:
    """Return the GFLOPS of the best of a few tries."""
    graph = InternalGraph()
    x = graph.input("x", (_ROWS, _WIDTH), dtype, quant=quant)
    weights = graph.constant(np.ones((_WIDTH, _WIDTH), dtype), quant=quant)
    graph.output("y", graph.fully_connected(x, weights, activation="relu", quant=quant))
    optimised, target = passes.optimise(graph.recorder.ir_graph()), host().target
    runner = Runner(Selection(optimised).compile(target) if target else lower(optimised))
    inputs, times = [np.ones((_ROWS, _WIDTH), dtype)], []
    for _ in range(_TRIES):
        started = time.thread_time()
        runner.run(inputs, never_interrupt)
        times.append(time.thread_time() - started)
    return 2 * _ROWS * _WIDTH**2 / min(times) / 1e9
