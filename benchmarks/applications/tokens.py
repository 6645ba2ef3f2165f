"""A language model in a session: its rate, Trilane's own cost for a token, and a camera beside it.

--model is an ONNX decoder, and by default SmolLM2-135M as PyTorch exports it. Every contender
continues the same text greedily, from a cache of one of --lengths that onnxruntime has filled. The
rate is measured at the first two of those, and the camera at the second.

The rate is all the tokens over all the time, in turns of a few tokens, against onnxruntime in this
process. The daemon, its client and that engine all have the same CPUs.

Trilane's own cost is the time of ``session.run`` less that token's time in native kernels, on one
core. So it counts the client, the broker, planning and every numpy step, but not the model's own
concatenation of its cache.

The camera is that of ``benchmarks.neighbours``. --seconds is how long it films on each side.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import trilane
from benchmarks.neighbours import camera
from benchmarks.support.harness import (
    Helper,
    alternate,
    machine,
    options,
    p50,
    p99,
    sleep_until,
    table,
    yes_or_no,
)
from benchmarks.support.windows import pinned
from benchmarks.zoo.exports import EXPORTS
from tests.support.daemon import Daemon
from trilane.runtime.tensors import Array

BARE = "in-process"
DEVICES = "auto", "onnxruntime"
LEAST_RATE, MOST_P99 = 0.9, 1.5
TURN_TOKENS, WINDOW_S = 8, 2

Tensors = Mapping[str, Array]


class Text:
    """A text that is continued greedily. ``step`` takes the inputs and gives the logits."""

    def __init__(self, step: Callable[[Tensors], Array], names: Sequence[str], length: int) -> None:
        self._step, self._names, self.length, self.tokens = step, names, length, [504]

    def __call__(self) -> None:
        logits = self._step(inputs_for(self._names, self.tokens[-1:], self.length))
        self.tokens.append(int(logits[0, -1].argmax()))
        self.length += 1


def inputs_for(names: Sequence[str], ids: Sequence[int], past: int) -> dict[str, Array]:
    inputs = {
        "input_ids": np.array([ids]),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": np.arange(past, past + len(ids))[None],
    }
    return {name: inputs[name] for name in names}


class Decoder:
    """A model's file, with its cache after a prompt of each length."""

    def __init__(self, path: Path, lengths: Sequence[int]) -> None:
        self.path, engine = path, self._engine(path, 2)
        presents = {x.name: x.shape for x in engine.get_outputs()[1:]}
        self.state = {name: name.replace("present", "past_key_values") for name in presents}
        self.names = [x.name for x in engine.get_inputs() if x.name not in self.state.values()]
        # An export may leave the size of a head open, which is 64 in most small models.
        sizes = [(x[1], 0, x[3] if isinstance(x[3], int) else 64) for x in presents.values()]
        cache = {x: np.zeros((1, *y), "f") for x, y in zip(self.state.values(), sizes, strict=True)}
        prompt, self.caches = np.random.default_rng(0).integers(1000, 30000, max(lengths)), {}
        for past, end in zip([0, *lengths], lengths, strict=False):
            given = inputs_for(self.names, prompt[past:end].tolist(), past) | cache
            cache = dict(zip(cache, engine.run(list(presents), given), strict=True))
            self.caches[end] = cache

    @staticmethod
    def _engine(path: Path, threads: int) -> onnxruntime.InferenceSession:
        chosen = onnxruntime.SessionOptions()
        chosen.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(path, chosen, providers=["CPUExecutionProvider"])

    def in_process(self, threads: int) -> Callable[[int], Text]:
        engine = self._engine(self.path, threads)

        def start(length: int) -> Text:
            cache = dict(self.caches[length])

            def step(inputs: Tensors) -> Array:
                logits, *presents = engine.run(None, {**inputs, **cache})
                cache.update(zip(cache, presents, strict=True))
                return np.asarray(logits)

            return Text(step, self.names, length)

        return start

    def session(self, model: trilane.Model, length: int, priority: str = "mid") -> trilane.Session:
        return model.session(state=self.state, initial=self.caches[length], priority=priority)

    def text(self, session: trilane.Session, length: int) -> Text:
        return Text(lambda inputs: session.run(inputs)[0], self.names, length)


def rates(decoder: Decoder, cpus: Sequence[int], rounds: int) -> list[list[object]]:
    """The compute core borrows the second CPU by itself, and onnxruntime needs to be given it."""
    rows: list[list[object]] = []
    with pinned(cpus), contextlib.ExitStack() as stack:
        models, in_process = {}, decoder.in_process(len(cpus))
        for device, threads in zip(DEVICES, (1, len(cpus)), strict=True):
            daemon = Daemon(cpus=",".join(map(str, cpus)), cores_per_worker=threads)
            client = stack.enter_context(daemon).connect()
            models[device] = client.load(decoder.path, device=device, timeout_ms=None)
            daemon.settled()
        for length in list(decoder.caches)[:2]:
            with contextlib.ExitStack() as sessions:
                texts = {BARE: in_process(length)}
                for device, model in models.items():
                    session = sessions.enter_context(decoder.session(model, length))
                    texts[device] = decoder.text(session, length)
                alternate(texts, 1, 2)
                ms = {x: np.mean(y) for x, y in alternate(texts, rounds, TURN_TOKENS).items()}
            for device, model in models.items():
                rate, is_same = ms[BARE] / ms[device], texts[device].tokens == texts[BARE].tokens
                name = device + f" ({model.device})" * (device != model.device)
                figures = f"{ms[BARE]:.1f}", f"{ms[device]:.1f}", f"{rate:.2f}x"
                judged = map(yes_or_no, (rate >= LEAST_RATE, is_same))
                rows.append([len(cpus), length, name, *figures, *judged])
    return rows


def own_costs(decoder: Decoder, cpu: int, rounds: int) -> list[list[object]]:
    """Return a row for each length. The sessions take turns in one worker."""
    plug_in = "benchmarks.support.timed_core:TimedCore"
    with pinned([cpu]), Daemon(cpus=cpu, backend=plug_in, import_path=".") as daemon:
        model = daemon.connect().load(decoder.path, device="timed", timeout_ms=None)
        daemon.settled()
        kernels_ms: dict[int, list[float]] = {length: [] for length in decoder.caches}
        own_ms: dict[int, list[float]] = {length: [] for length in decoder.caches}

        def step(session: trilane.Session, length: int, inputs: Tensors) -> Array:
            started, logits = time.perf_counter(), session.run(inputs)[0]
            own_ms[length].append((time.perf_counter() - started) * 1000 - logits.flat[0])
            kernels_ms[length].append(logits.flat[0])
            return logits

        steps = {n: partial(step, decoder.session(model, n), n) for n in decoder.caches}
        texts = {str(n): Text(step, decoder.names, n) for n, step in steps.items()}
        alternate(texts, rounds, TURN_TOKENS)
    first = p50(next(iter(own_ms.values())))
    return [
        [n, f"{p50(kernels_ms[n]):.1f}", f"{p50(ms):.2f}", f"{p50(ms) / first:.2f}x"]
        for n, ms in own_ms.items()
    ]


def beside_a_camera(decoder: Decoder, cpus: Sequence[int], seconds: int) -> list[object]:
    """The model writes at LOW in every other window, and starts its text again each time."""
    windows: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    length, tokens = list(decoder.caches)[:2][-1], 0
    with (
        pinned(cpus),
        Daemon(cpus=",".join(map(str, cpus))) as daemon,
        Helper(camera.film, daemon.address, None) as filming,
    ):
        client = daemon.connect(name="writer")
        model = client.load(decoder.path, timeout_ms=None, warm=["low"])
        filming.receive()
        daemon.settled()
        for is_writing in [True, False] * -(-seconds // WINDOW_S):
            end = (start := time.monotonic()) + WINDOW_S
            if is_writing:
                with decoder.session(model, length, priority="low") as session:
                    text = decoder.text(session, length)
                    while time.monotonic() < end:
                        text()
                tokens += text.length - length
            sleep_until(end)
            windows[is_writing].append((start, time.monotonic()))
        frames = filming.ask("stop")
    beside, alone = (
        [x.latency_ms for x in frames if any(a <= x.sent_at < b for a, b in side)]
        for side in windows.values()
    )
    ratio, rate = p99(beside) / p99(alone), tokens / (WINDOW_S * len(windows[True]))
    figures = (f"{p50(ms):.1f} / {p99(ms):.1f}" for ms in (beside, alone))
    return [len(cpus), f"{rate:.0f}", *figures, f"{ratio:.2f}x", yes_or_no(ratio <= MOST_P99)]


def main() -> None:
    arguments = options(
        __doc__, model="", lengths="64,1000,2000", rounds=5, seconds=12, parts="rate,cost,camera"
    )
    exported = next(x.path for x in EXPORTS if x.short_name == "smollm_token")
    decoder = Decoder(
        Path(arguments.model or exported()), sorted(map(int, arguments.lengths.split(",")))
    )
    cpus, parts = sorted(os.sched_getaffinity(0))[:2], arguments.parts.split(",")
    choices = [cpus[-count:] for count in range(1, len(cpus) + 1)]
    print(machine())
    if "rate" in parts:
        headers = ["Cores", "Cached tokens", "Device", "In-process ms", "Its ms", "Rate"]
        rows = [row for x in choices for row in rates(decoder, x, arguments.rounds)]
        print("", table([*headers, f"At least {LEAST_RATE}x", "Same tokens"], rows), sep="\n")
    if "cost" in parts:
        headers = ["Cached tokens", "Kernels, p50 ms", "Trilane itself, p50 ms", "÷ the first"]
        print("", table(headers, own_costs(decoder, cpus[-1], arguments.rounds)), sep="\n")
    if "camera" in parts and not camera.MODEL.exists():
        print(f"\nSkipped the camera, since its model, {camera.MODEL}, is not there.")
    elif "camera" in parts:
        headers = ["Cores", "Tokens a second", "Camera beside, p50 / p99 ms", "Alone", "p99 ratio"]
        rows = [beside_a_camera(decoder, cpus, arguments.seconds)]
        print("", table([*headers, f"Within {MOST_P99}x"], rows), sep="\n")


if __name__ == "__main__":
    main()
