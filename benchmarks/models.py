"""Models through the daemon, against onnxruntime or LiteRT in this process. One thread each."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import alternate, options, p50, print_report
from tests.support import models, real_models
from tests.support.daemon import Daemon
from trilane.cli.inputs import random_inputs
from trilane.runtime.tensors import Array

Inputs = dict[str, Array]


def tokens(length: int) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def cases() -> Iterator[tuple[str, Callable[[], bytes], Inputs | None]]:
    yield "ResNet-18", real_models.resnet18, None
    for length in (128, 16):
        yield f"MiniLM, {length} tokens", real_models.minilm().read_bytes, tokens(length)
    yield "MiniLM int8, 128 tokens", real_models.minilm(quantised=True).read_bytes, tokens(128)
    files: list[Path] = sorted(real_models.LIGHT.glob("*.onnx"))
    for path in files + sorted(real_models.SHARED_DATA.glob("models/*")):
        yield path.name, path.read_bytes, None


def rival(source: bytes, inputs: Inputs) -> tuple[str, Callable[[], object]]:
    """Each engine reads one format, and runs it with its default, fastest kernels."""
    if source[4:8] == b"TFL3":
        litert = real_models.LiteRT(source, reference=False)
        return "LiteRT", partial(litert.run, *inputs.values(), fresh=False)
    session = real_models.onnxruntime_session(real_models.with_constant_weights(source))
    return "onnxruntime", partial(session.run, None, inputs)


def main() -> None:
    arguments = options(__doc__, seconds=8, only="", device="auto")
    rows = []
    with Daemon(cores=1, cache_mb=0) as daemon:
        client = daemon.connect()
        worker_core, everywhere = client.stats()["cpus"], os.sched_getaffinity(0)
        tiny = partial(client.load(models.add(), device=arguments.device).run, models.X)
        for name, read, given in cases():
            if arguments.only not in name:
                continue
            source = read()
            with client.load(source, device=arguments.device, timeout_ms=None) as model:
                inputs = given or random_inputs(model.inputs)
                engine, theirs = rival(source, inputs)
                contenders = {"ours": partial(model.run, inputs), "theirs": theirs, "tiny": tiny}
                os.sched_setaffinity(0, worker_core)  # virtual cores differ in speed
                pair_ms = sum(map(p50, alternate(contenders, 1, 1).values()))
                calls = max(round(100 / pair_ms), 3)
                rounds = max(round(arguments.seconds * 1000 / pair_ms / (calls + 1)), 3)
                ours, others, trip = map(p50, alternate(contenders, rounds, calls).values())
                os.sched_setaffinity(0, everywhere)
            times = (f"{ms:.{1 if ms > 10 else 3}f}" for ms in (ours, others, trip))
            ratios = ours / others, ours / (1.05 * others + trip)
            rows.append([name, engine, *times, *(f"{ratio:.2f}x" for ratio in ratios)])
    times_ms = ["Trilane, p50 ms", "Rival, p50 ms", "Tiny request, p50 ms"]
    print_report(["Model", "Rival", *times_ms, "÷ rival", "÷ (1.05 rival + tiny)"], rows)


if __name__ == "__main__":
    main()
