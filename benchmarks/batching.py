"""MiniLM on 16 tokens, from many callers and from one, with and without ``max_batch``."""

from __future__ import annotations

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import trilane
from benchmarks.support.harness import alternate, options, p50, print_report, shuffled
from benchmarks.zoo import Inputs
from tests.support import real_models
from tests.support.daemon import Daemon

MAX_BATCH = 16
WINDOW_S = 3.0
"""A window ends with batches that leave a core idle, so it has to be far longer than one."""


def inputs_for(model: trilane.Model, caller: int, tokens: int) -> Inputs:
    ids = np.random.default_rng(caller).integers(1000, 30000, (1, tokens))
    arrays = ids, np.ones_like(ids), np.zeros_like(ids)
    return {spec.name: array for spec, array in zip(model.inputs, arrays, strict=True)}


def keep_calling(end: float, model: trilane.Model, inputs: Inputs) -> list[trilane.Result]:
    results = []
    while time.monotonic() < end:
        results.append(model.run(inputs))
    return results


def measure(daemon: Daemon, device: str, callers: int, tokens: int, rounds: int) -> list[str]:
    """Each caller is a thread with a client and an input of its own."""
    clients, source = [daemon.connect() for _ in range(callers)], real_models.minilm()
    sides = {
        most: [client.load(source, device=device, max_batch=most) for client in clients]
        for most in (1, MAX_BATCH)
    }
    inputs = [inputs_for(model, n, tokens) for n, model in enumerate(sides[1])]
    alone = [model.run(x)[0].copy() for model, x in zip(sides[1], inputs, strict=True)]
    rates, sizes, worst = defaultdict[int, list[float]](list), list[int](), 0.0
    with ThreadPoolExecutor(callers) as threads:
        for _ in range(rounds):
            for most, models in shuffled(sides.items()):
                began = time.monotonic()
                answers = list(threads.map(partial(keep_calling, began + WINDOW_S), models, inputs))
                rates[most].append(sum(map(len, answers)) / (time.monotonic() - began))
                for results, expected in zip(answers, alone, strict=True):
                    worst = max(worst, *(np.abs(r[0] - expected).max() for r in results))
                    sizes += [r.batch_size for r in results if most > 1]
    lone = {str(most): partial(models[0].run, inputs[0]) for most, models in sides.items()}
    plain_ms, batched_ms = map(p50, alternate(lone, 10 * rounds, 10).values())
    for client in clients:
        client.close()
    return [
        device,
        *(f"{p50(rates[most]):.0f}" for most in sides),
        f"{p50(np.divide(rates[MAX_BATCH], rates[1]).tolist()):.2f}x",
        f"{np.mean(sizes):.1f}",
        f"{worst:.1e}",
        f"{plain_ms:.2f}",
        f"{batched_ms:.2f} ({batched_ms / plain_ms:.3f}x)",
    ]


def engines_own_gains(tokens: int, rounds: int) -> str:
    """Time batches on one thread of onnxruntime in this process, which bounds the gain."""
    session = real_models.onnxruntime_session(real_models.minilm())
    names, calls = [argument.name for argument in session.get_inputs()], {}
    for size in (1, MAX_BATCH // 2, MAX_BATCH):
        ids = np.random.default_rng(0).integers(1000, 30000, (size, tokens))
        feed = dict(zip(names, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))
        calls[str(size)] = partial(session.run, None, feed)
    row_ms = {int(n): p50(times) / int(n) for n, times in alternate(calls, 3 * rounds, 3).items()}
    return ", ".join(f"{ms:.2f} ms in {n} ({row_ms[1] / ms:.2f}x)" for n, ms in row_ms.items())


def main() -> None:
    arguments = options(__doc__, rounds=10, callers=16, tokens=16)
    with Daemon() as daemon:
        rows = [
            measure(daemon, device, arguments.callers, arguments.tokens, arguments.rounds)
            for device in ("onnxruntime", "core")
        ]
    headers = ["Device", "Requests a second", f"With `max_batch={MAX_BATCH}`", "Ratio"]
    headers += ["Mean `batch_size`", "Largest difference", "A lone request, ms", "With `max_batch`"]
    print_report(headers, rows)
    print(f"\nA row on the bare engine: {engines_own_gains(arguments.tokens, arguments.rounds)}")


if __name__ == "__main__":
    main()
