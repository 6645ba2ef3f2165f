"""Neighbours that want the cores, or the broker's attention."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import time
from functools import partial
from typing import Any, ClassVar

import trilane
from benchmarks.neighbours import stand_ins
from benchmarks.neighbours.neighbour import Finding, Neighbour, outcome_of, repeatedly
from benchmarks.support.arrivals import closed_loop, finished_per_s, open_loop
from benchmarks.support.busy_program import core_used_by, keep_busy
from benchmarks.support.harness import p50, sleep_until
from tests.support import models, real_models
from tests.support.daemon import TRILANE
from tests.support.scripts import next_line, script
from tests.support.waiting import until
from trilane.cli import architectures
from trilane.cli.flood import Flood
from trilane.cli.inputs import random_inputs

MASS = 16_384


class Nobody(Neighbour):
    title = "Nothing: the control against itself, which shows the noise"

    def act(self, end: float) -> None:
        pass

    def finding(self) -> Finding:
        return Finding("")


class UnderLowFlood(Neighbour):
    """Two LOW ResNet-50 requests are open for each core, in the windows of both sides."""

    background = "A LOW flood"

    def set_up(self) -> None:
        client = self.connect("flood", priority="low")
        model = client.load(architectures.resnet50(), device="core")
        depth = 2 * client.stats()["cores"]
        flood = Flood(model, random_inputs(model.inputs), trilane.Priority.LOW, depth)
        self.stack.enter_context(flood)


class Overload(Neighbour):
    title = "MID requests arrive at 1.5 times capacity"
    _TIMEOUT_S = 0.3
    _STEADY_AFTER_S = 0.9  # The queue is as long as the timeout after two timeouts.

    def set_up(self) -> None:
        model = self.client.load(architectures.resnet18(), device="core")
        self._kinds = itertools.repeat(partial(model.submit, random_inputs(model.inputs)))
        self._shares: list[float] = []

    def prepare(self) -> None:
        self._capacity = finished_per_s(closed_loop(self._kinds, 4, 0.6), 0.1, 0.6).total()

    def act(self, end: float) -> None:
        seconds = end - time.monotonic()
        sent = open_loop(self._kinds, 1.5 * self._capacity, seconds, self._TIMEOUT_S * 1000)
        self.counts["timeouts"] += sum(arrival.finished_at is None for arrival in sent)
        rate = finished_per_s(sent, self._STEADY_AFTER_S, seconds).total()
        self._shares.append(rate / self._capacity)

    def finding(self) -> Finding:
        share = sum(self._shares) / len(self._shares)
        text = f"{self.happened('timeouts'):,} timeouts; {share:.0%} of the capacity finished"
        return Finding(text, share >= 0.85)


class BusyCore(Neighbour):
    title = "A busy program is pinned to the core that the camera used last"

    def set_up(self) -> None:
        self._shares: list[float] = []

    def prepare(self) -> None:
        self._cpu = core_used_by(self.client, partial(time.sleep, 0.1))

    def act(self, end: float) -> None:
        self._shares.append(keep_busy(self._cpu, lambda: time.monotonic() < end))

    def finding(self) -> Finding:
        return Finding(f"Pinned {len(self._shares)} times; got {p50(self._shares):.0%} of the core")


class _Mass(UnderLowFlood):
    """Queues so many LOW requests, each of them so long, that hardly any of them run."""

    settings: ClassVar[dict[str, Any]] = {
        "cores": 2,
        "max_client_requests": MASS,
        "max_requests": 2 * MASS,  # which leaves room for the flood
    }


class MassExpiry(_Mass):
    title = f"{MASS:,} LOW requests expire together"

    def set_up(self) -> None:
        super().set_up()
        self._model = self.client.load(models.work(), device="core", priority="low")
        self._inputs = self.client.buffer(256, "float32"), self.client.buffer(2, "int64")
        self._inputs[1].array[...] = 256
        self._lead_s = 2.5

    def prepare(self) -> None:
        """Submit them with one deadline, and again with a later one if that took too long."""
        while True:
            started = time.monotonic()
            deadline, self._jobs = started + self._lead_s, []
            while len(self._jobs) < MASS and (left_s := deadline - time.monotonic()) > 0.5:
                self._jobs.append(self._model.submit(*self._inputs, timeout_ms=left_s * 1000))
            sleep_until(deadline - 0.3)
            if len(self._jobs) == MASS and self.client.stats()["queues"]["low"] > 0.98 * MASS:
                return sleep_until(deadline - 0.1)
            for job in self._jobs:
                job.exception()
            self._lead_s *= 1.5

    def act(self, end: float) -> None:
        self.counts.update(map(outcome_of, self._jobs))
        self.counts["windows"] += 1

    def finding(self) -> Finding:
        expired = self.happened("RequestTimeoutError")
        return Finding(f"{expired:,} expired, in {self.counts['windows']} windows")


class MassDeparture(_Mass):
    title = f"A process is killed with {MASS:,} LOW requests open"
    _APP = """
        client = trilane.connect(sys.argv[1], name="leaver", priority="low")
        model = client.load(sys.argv[2], device="core", timeout_ms=None)
        x, shape = client.buffer(256, "float32"), client.buffer(2, "int64")
        shape.array[...] = 256
        jobs = [model.submit(x, shape) for _ in range(int(sys.argv[3]))]
        print("submitted")
        sys.stdin.read()
    """

    def set_up(self) -> None:
        super().set_up()
        self._file = self.folder / "work.onnx"
        self._file.write_bytes(models.work())
        self._running = self.stack.enter_context(contextlib.ExitStack())

    def prepare(self) -> None:
        self._app = self._running.enter_context(script(self._APP, self.address, self._file, MASS))
        next_line(self._app)
        until(lambda: self.client.stats()["queues"]["low"] > 0.98 * MASS, "they are queued")
        time.sleep(0.1)

    def act(self, end: float) -> None:
        self._running.close()
        self.counts["deaths"] += 1

    def finding(self) -> Finding:
        self.counts["cancelled"] = self.client.stats()["totals"]["cancelled"]
        return Finding(
            f"{self.happened('cancelled'):,} cancelled, in {self.counts['deaths']} windows"
        )


class TwoSentences(Neighbour):
    title = "Two long requests at HIGH, like sentences of speech, with `max_cores=1`"

    def set_up(self) -> None:
        self._model = self.client.load(
            stand_ins.long_nodes(),
            device="onnxruntime",
            priority="high",
            timeout_ms=None,
            max_cores=1,
        )

    def act(self, end: float) -> None:
        for _ in repeatedly(end, 0):
            jobs = [self._model.submit(*stand_ins.SENTENCE) for _ in range(2)]
            first, second = (job.result() for job in jobs)
            self.counts["pairs"] += 1
            self.counts["in turn"] += second.queue_ms > first.run_ms / 2

    def finding(self) -> Finding:
        pairs, in_turn = self.happened("pairs"), self.counts["in turn"]
        return Finding(f"{in_turn} of {pairs} pairs ran one after the other", in_turn == pairs)


class DroppingStreams(Neighbour):
    title = "Two MID streams push frames faster than their model runs"
    _NAMES = ("porch", "garden")

    def set_up(self) -> None:
        model = self.client.load(architectures.resnet50(), device="core")
        self._picture = random_inputs(model.inputs)
        run_ms = min(model.run(self._picture).run_ms for _ in range(3))
        self._period_s = run_ms / 2000
        self._streams = [
            self.stack.enter_context(model.stream(mode="drop_old", name=name))
            for name in self._NAMES
        ]

    def act(self, end: float) -> None:
        pushes = repeatedly(end, self._period_s)
        jobs = [stream.push(self._picture) for _ in pushes for stream in self._streams]
        self.counts.update(map(outcome_of, jobs))

    def finding(self) -> Finding:
        dropped = self.happened("DroppedError")
        rows = [row for row in self.client.stats()["streams"] if row["name"] in self._NAMES]
        shown = sum(row["dropped"] for row in rows)
        text = f"{dropped:,} of {self.counts.total():,} dropped; the stats show {shown:,}"
        return Finding(text, shown == dropped and len(rows) == len(self._NAMES))


class LoadGenerator(Neighbour):
    title = "`loadgen --input input_ids=1,16` on MiniLM"

    def set_up(self) -> None:
        path = real_models.minilm()
        self._held = self.client.load(path)  # so that it is compiled once, and not for each window
        self._command = [*TRILANE, "loadgen", str(path), "--address", self.address, "--json"]
        self._command += ["--name", "loadgen", "--input", "input_ids=1,16", "--seconds", "2"]
        self._statuses: set[int] = set()

    def prepare(self) -> None:
        """Wait while it imports and loads, until it sends."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = self.stack.enter_context(subprocess.Popen(self._command, **pipes))
        before = self._ended()
        while self._ended() == before and self._process.poll() is None:
            time.sleep(0.05)

    def _ended(self) -> int:
        rows = [row for row in self.client.stats()["usage"] if row["name"] == "loadgen"]
        return sum(row.get("finished", 0) + row.get("failed", 0) for row in rows)

    def act(self, end: float) -> None:
        stream = json.loads(self._process.communicate()[0])["streams"]["loadgen"]
        self._statuses.add(self._process.returncode)
        self.counts.update(requests=stream["requests"], finished=stream["outcomes"]["finished"])

    def finding(self) -> Finding:
        requests, finished = self.happened("requests"), self.counts["finished"]
        statuses = " and ".join(map(str, sorted(self._statuses)))
        text = f"{finished:,} of {requests:,} finished; exit status {statuses}"
        return Finding(text, finished == requests and self._statuses == {0})
