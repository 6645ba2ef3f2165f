"""Real models through the daemon, against onnxruntime in this process. One thread each."""

from __future__ import annotations

import os
from functools import partial

import numpy as np
import onnxruntime

from benchmarks.harness import alternate, options, p50, print_report
from tests.support import real_models
from tests.support.daemon import Daemon
from trilane.cli.inputs import random_inputs
from trilane.runtime.tensors import Array


def tokens(length: int) -> dict[str, Array]:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def main() -> None:
    arguments = options(__doc__, rounds=40, calls=8)
    resnet, minilm = real_models.resnet18(), real_models.minilm().read_bytes()
    cases = {
        "ResNet-18, 224x224": (resnet, None),
        "MiniLM, 128 tokens": (minilm, tokens(128)),
        "MiniLM, 16 tokens": (minilm, tokens(16)),
    }
    rows = []
    with Daemon(cores=1) as daemon:
        client = daemon.connect()
        worker_core, everywhere = client.stats()["cpus"], os.sched_getaffinity(0)
        for name, (source, inputs) in cases.items():
            session = real_models.onnxruntime_session(source)
            with client.load(source, device="core") as model:
                inputs = inputs or random_inputs(model.inputs)
                contenders = {
                    "ours": partial(model.run, inputs),
                    "theirs": partial(session.run, None, inputs),
                }
                os.sched_setaffinity(0, worker_core)  # virtual cores differ in speed
                times = alternate(contenders, arguments.rounds, arguments.calls)
                os.sched_setaffinity(0, everywhere)
            ours, theirs = p50(times["ours"]), p50(times["theirs"])
            rows.append([name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}x"])
    rival = f"onnxruntime {onnxruntime.__version__}, p50 ms"
    print_report(["Model", "Trilane's core, p50 ms", rival, "Ratio"], rows)


if __name__ == "__main__":
    main()
