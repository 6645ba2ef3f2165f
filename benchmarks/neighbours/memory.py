"""Neighbours that take and give back much memory. ``benchmarks.memory`` measures how much."""

from __future__ import annotations

import contextlib
import time
from typing import Any, ClassVar

import numpy as np
import psutil

import trilane
from benchmarks.neighbours import stand_ins
from benchmarks.neighbours.neighbour import Finding, Neighbour, outcome_of, repeatedly
from benchmarks.support.residency import MB
from tests.support import models
from trilane.cli.inputs import random_inputs

GIB = 2**30
_FLOATS_IN_GIB = GIB // 4


class Free(Neighbour):
    title = "2 GB of buffers that the HIGH lane has read are closed"

    def set_up(self) -> None:
        options = {"device": "core", "priority": "high", "timeout_ms": None}
        self._model = self.client.load(stand_ins.largest(), **options)
        self._next_ms: list[float] = []

    def prepare(self) -> None:
        self._buffers = [self.client.buffer(_FLOATS_IN_GIB // 2, np.float32) for _ in range(4)]
        for buffer in self._buffers:
            buffer.array[...] = 1
        self.counts.update(map(outcome_of, [self._model.submit(b) for b in self._buffers]))
        self.calm_down()
        time.sleep(0.1)

    def act(self, end: float) -> None:
        while self._buffers:
            self._buffers.pop().close()
        self._next_ms.append(self._model.run(models.X).total_ms)

    def finding(self) -> Finding:
        self.happened("finished")
        times, worst = len(self._next_ms), max(self._next_ms)
        return Finding(f"{times} times; its next request took at most {worst:.0f} ms", worst < 50)


class _Visitor(Neighbour):
    """An app that comes, makes the daemon grow, and leaves.

    Giving the memory back is part of the disturbance, so the window stays open for that.
    """

    _BACK_WITHIN_S = 10
    _SLACK_MB = 100

    def visit(self, client: trilane.Client) -> None:
        raise NotImplementedError

    def set_up(self) -> None:
        self._before_mb: float | None = None
        self._grown_mb = self._left_mb = 0.0

    def act(self, end: float) -> None:
        self._before_mb = self._before_mb or self._private_mb()
        with trilane.connect(self.address, name="visitor") as client:
            self.visit(client)
        self.counts["visits"] += 1
        for _ in repeatedly(time.monotonic() + self._BACK_WITHIN_S, 0.25):
            if (left_mb := self._private_mb() - self._before_mb) < self._SLACK_MB:
                break
        self._left_mb = max(self._left_mb, left_mb)

    def note_growth(self) -> None:
        self._grown_mb = max(self._grown_mb, self._private_mb() - self._before_mb)

    def _private_mb(self) -> float:
        """Add up the workers' own pages. Reading their PSS would hold them up."""
        total = 0
        for process in self.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                total += memory.rss - memory.shared
        return total / MB

    def finding(self) -> Finding:
        grown = f"the workers' private memory grew by {self._grown_mb:,.0f} MB"
        text = f"{self.happened('visits')} times; {grown}, of which {self._left_mb:,.0f} stayed"
        return Finding(text, self._left_mb < self._SLACK_MB)


class Pages(_Visitor):
    title = "Six 1536x1536 pages go through a convolutional model on onnxruntime, like OCR"

    def set_up(self) -> None:
        super().set_up()
        self._source = stand_ins.page_detector()
        self._held = self.client.load(self._source, device="onnxruntime")  # as by another app
        self._page = np.random.default_rng(0).random(stand_ins.PAGE_SHAPE, np.float32)

    def visit(self, client: trilane.Client) -> None:
        model = client.load(self._source, device="onnxruntime")
        for _ in model.map([self._page] * 6):
            self.note_growth()


class HeavyModel(_Visitor):
    title = "A 512 MB model is loaded on onnxruntime, run once and closed"
    settings: ClassVar[dict[str, Any]] = {"cores": 2, "cache_mb": 0}

    def set_up(self) -> None:
        super().set_up()
        self._file = self.folder / "heavy.onnx"
        self._file.write_bytes(stand_ins.heavy_weights())

    def visit(self, client: trilane.Client) -> None:
        model = client.load(self._file, device="onnxruntime", timeout_ms=None)
        model.run(random_inputs(model.inputs))
        self.note_growth()


class HugeArray(Neighbour):
    title = "A plain array of 1 GB is sent at MID with a 100 ms timeout"

    def set_up(self) -> None:
        self._model = self.client.load(stand_ins.largest(), device="core", timeout_ms=100)
        self._array = np.ones(_FLOATS_IN_GIB, np.float32)
        self._heard_ms: list[float] = []

    def act(self, end: float) -> None:
        for _ in repeatedly(end, 0.1):
            started = time.monotonic()
            try:
                self._model.run(self._array)
            except trilane.RequestTimeoutError:
                self._heard_ms.append((time.monotonic() - started) * 1000)
                self.counts["timeouts"] += 1

    def finding(self) -> Finding:
        timeouts, worst = self.happened("timeouts"), max(self._heard_ms)
        return Finding(f"{timeouts} timeouts, heard after at most {worst:.0f} ms", worst <= 150)


class Oversized(Neighbour):
    title = "HIGH requests need more memory than the daemon's `ulimit -v` allows"
    _LIMIT = 2 * GIB
    _OVERSIZED = models.job_of(16_500)  # Its first matrix fits the limit, and its second cannot.

    def set_up(self) -> None:
        options = {"priority": "high", "timeout_ms": 10_000}
        self._largest = self.client.load(stand_ins.largest(), device="core", **options)
        self._work = self.client.load(stand_ins.long_nodes(), device="onnxruntime", **options)
        bystander = self.connect("bystander")
        self._good = bystander.load(stand_ins.page_detector(), device="onnxruntime", **options)
        self._page = np.zeros((1, 3, 1024, 1024), np.float32)
        self._unmappable = self.client.buffer(self._LIMIT // 4, np.float32)
        for process in (self.broker, *self.broker.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_AS, (self._LIMIT, self._LIMIT))

    def act(self, end: float) -> None:
        for _ in repeatedly(end, 0.1):
            for model, inputs in (
                (self._work, self._OVERSIZED),
                (self._largest, [self._unmappable]),
            ):
                outcome = outcome_of(model.submit(*inputs))
                self.counts["failures"] += outcome != "finished"
                self.counts["named"] += outcome == "ResourceExhaustedError"
                good = self._good.submit(self._page)
                self.counts["harmed"] += outcome_of(good) != "finished"

    def finding(self) -> Finding:
        failures = self.happened("failures")
        named, harmed = self.counts["named"], self.counts["harmed"]
        text = f"{failures} failed, {named} as `ResourceExhaustedError`; {harmed} of another app's"
        return Finding(text, named == failures and not harmed)
