"""The daemon's memory: in steady use, after large requests, and while a large model loads."""

from __future__ import annotations

import argparse
import itertools
import random
import tempfile
import time

import numpy as np
import psutil

import trilane
from benchmarks.support.harness import options, p50, print_report, timed_ms
from benchmarks.support.residency import MB, pss_mb, run_everywhere
from benchmarks.zoo import tokens
from tests.support import memory, models, real_models
from tests.support.daemon import Daemon
from trilane.runtime.system import linux

LONGEST = 512
SIDE, PICTURES, PATIENCE_S = 1536, 6, 10
LOADS = [
    *(
        (device, *form)
        for form in (
            ("MatMul", 1, False),
            ("MatMul", 1, True),
            ("Gemm", 32, False),
            ("Gemm", 32, True),
        )
        for device in ("core", "onnxruntime")
    ),
    ("litert", "FULLY_CONNECTED", 32, False),
]
"""The device, the operator, the number of layers, and whether the weights are external."""


def run_lengths(model: trilane.Model, count: int) -> None:
    lengths = random.Random(0).sample(range(1, LONGEST + 1), count)
    for priority in trilane.Priority:
        for _ in model.map(map(tokens, lengths), priority=priority):
            pass


def report_steady_use(arguments: argparse.Namespace) -> None:
    path, lanes = real_models.minilm(), list(trilane.Priority)
    with Daemon() as daemon:
        client = daemon.connect()
        stages = {"started": pss_mb(daemon)}
        minilm = client.load(path, device="core", warm=lanes, timeout_ms=None)
        tiny = client.load(models.add(), device="core", warm=lanes, timeout_ms=None)
        stages["MiniLM warm in every lane"] = pss_mb(daemon)
        run_everywhere(daemon, minilm, tokens(LONGEST))
        warm = pss_mb(daemon)
        stages[f"warm-up: {LONGEST} tokens in every worker"] = warm

        for priority in lanes:
            items = itertools.repeat(models.X, -(-arguments.requests // len(lanes)))
            for _ in tiny.map(items, priority=priority):
                pass
        stages[f"after {arguments.requests:,} tiny requests"] = pss_mb(daemon)
        run_lengths(minilm, arguments.lengths)
        stages[f"after {arguments.lengths} different lengths in each lane"] = pss_mb(daemon)
    budget = 1.3 * path.stat().st_size / MB + 200
    print_report(
        ["Stage", "PSS of all its processes, MB", "÷ warm-up", "÷ (1.3 x file + 200 MB)"],
        [[s, f"{mb:.0f}", f"{mb / warm:.3f}", f"{mb / budget:.2f}"] for s, mb in stages.items()],
    )


def after_pictures(device: str) -> list[str]:
    """Send large pictures, and then small ones 30 times a second while the memory comes back."""
    with Daemon() as daemon:
        model = daemon.connect().load(memory.convolutions(device), device=device, timeout_ms=None)
        small, waits_ms = memory.picture(device, 32), []
        model.run(small)
        before = pss_mb(daemon)
        list(model.map([memory.picture(device, SIDE)] * PICTURES))
        ended, used = time.monotonic(), pss_mb(daemon)
        model.run(small)
        while time.monotonic() < ended + PATIENCE_S:
            waits_ms.append(timed_ms(lambda: model.run(small)))
            time.sleep(1 / 30)
        sizes = (f"{mb:.0f}" for mb in (before, used, pss_mb(daemon)))
        return [device, *sizes, f"{p50(waits_ms):.1f}", f"{max(waits_ms):.1f}"]


def report_large_requests(_: argparse.Namespace) -> None:
    stages = "PSS before, MB", f"After {PICTURES} of {SIDE}x{SIDE}", f"{PATIENCE_S} s later"
    print_report(
        ["Device", *stages, "A small request meanwhile: p50, ms", "Worst"],
        [after_pictures(device) for device in ("core", "onnxruntime", "litert")],
    )


def while_loading(mib: int, device: str, operator: str, layers: int, external: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, Daemon(cores=2, cache_dir=folder) as daemon:
        path, x, y = memory.write_layers(folder, mib, layers, operator=operator, external=external)
        client = daemon.connect()
        linux.trim_heap()
        idle = memory.held_bytes([psutil.Process(), *daemon.processes()])
        with memory.watching_growth(daemon) as growth:
            model = client.load(path, device=device, timeout_ms=None)
            daemon.settled()
            np.testing.assert_allclose(model.run(x)[0], y, atol=1e-3)
    form = f"{layers} x {operator}, {'external' if external else 'inline'}"
    sizes = (f"{size / MB:.0f}" for size in (idle, idle + max(growth), idle + growth[-1]))
    return [device, form, *sizes, f"{(idle + max(growth)) / (mib * memory.MIB):.2f}"]


def report_loading(arguments: argparse.Namespace) -> None:
    print_report(
        ["Device", "Weights", "Client and daemon before, MB", "Peak", "Loaded", "Peak ÷ weights"],
        [while_loading(arguments.weights, *load) for load in LOADS],
    )


def main() -> None:
    arguments = options(
        __doc__, parts="steady,large,loading", requests=100_000, lengths=500, weights=512
    )
    reports = {
        "steady": report_steady_use,
        "large": report_large_requests,
        "loading": report_loading,
    }
    for part in arguments.parts.split(","):
        reports[part](arguments)


if __name__ == "__main__":
    main()
