"""Neighbours that occupy, block or cost the daemon's workers and compilers."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import psutil

import trilane
from benchmarks.neighbours import stand_ins
from benchmarks.neighbours.crowding import UnderLowFlood
from benchmarks.neighbours.neighbour import Finding, Neighbour, outcome_of, repeatedly
from benchmarks.zoo import tokens
from tests.support import busy_models, devices, models, real_models
from tests.support.waiting import until
from trilane.cli import architectures
from trilane.cli.flood import Flood

_LAST_CPU = max(os.sched_getaffinity(0))


class Load(Neighbour):
    title = "MiniLM is loaded at HIGH, run once and closed"

    def set_up(self) -> None:
        self._path = real_models.minilm()

    def act(self, end: float) -> None:
        for _ in repeatedly(end, 0.1):
            with self.client.load(self._path, priority="high") as model:
                model.run(tokens(16))
                self.counts["loads"] += 1

    def finding(self) -> Finding:
        return Finding(f"{self.happened('loads')} loads, of which the first compiled it")


class _Stopper(Neighbour):
    """Stops a HIGH request that cannot stop in time, again and again."""

    model: trilane.Model

    def stop_one(self) -> None:
        raise NotImplementedError

    def act(self, end: float) -> None:
        for _ in repeatedly(end, 0):
            self.model.run(*models.QUICK)  # so that the next request is stopped in its run
            before = self.children()
            self.stop_one()
            time.sleep(0.15)
            self.counts["kills"] += sum(not process.is_running() for process in before)


class LiteRtTimeout(_Stopper, UnderLowFlood):
    title = "A LiteRT model at HIGH times out"

    def set_up(self) -> None:
        super().set_up()
        self.model = devices.load(self.client, "work", "litert", priority="high")

    def stop_one(self) -> None:
        self.counts[outcome_of(self.model.submit(*models.job_of(512), timeout_ms=50))] += 1

    def finding(self) -> Finding:
        timeouts, kills = self.happened("RequestTimeoutError"), self.happened("kills")
        return Finding(f"{timeouts} timeouts; {kills} workers killed")


class CancelledSentence(_Stopper):
    title = "A HIGH request on onnxruntime with long nodes, like speech, is cancelled"

    def set_up(self) -> None:
        options = {"device": "onnxruntime", "priority": "high", "timeout_ms": None}
        self.model = self.client.load(stand_ins.long_nodes(), **options)

    def stop_one(self) -> None:
        job = self.model.submit(*stand_ins.SENTENCE)
        time.sleep(0.05)
        self.counts["cancellations"] += job.cancel()

    def finding(self) -> Finding:
        cancellations, kills = self.happened("cancellations"), self.happened("kills")
        return Finding(f"{cancellations} cancellations; {kills} workers killed")


class Compilers(Neighbour):
    title = "Four LOW apps compile a ResNet-18 each, on a daemon with one CPU"
    settings: ClassVar[dict[str, Any]] = {"cpus": _LAST_CPU, "cache_mb": 0}

    def set_up(self) -> None:
        self._apps = [self.connect(f"compiling {n}", priority="low") for n in range(4)]
        self._sources = [architectures.resnet18(size=64 + 32 * n) for n in range(4)]
        self._cpus: set[int] = set()

    def act(self, end: float) -> None:
        with ThreadPoolExecutor(len(self._apps)) as threads:
            for _ in repeatedly(end, 0):
                loads = threads.map(self._load, self._apps, self._sources)
                time.sleep(0.5)
                for compiler in self.compilers():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self._cpus.update(compiler.cpu_affinity())
                        self.counts["compilers"] += 1
                self.counts["loads"] += len(list(loads))

    @staticmethod
    def _load(app: trilane.Client, source: bytes) -> None:
        app.load(source, device="core").close()

    def finding(self) -> Finding:
        self.happened("compilers")
        text = f"{self.counts['loads']} compilations, allowed on CPUs {sorted(self._cpus)}"
        return Finding(text, self._cpus == {_LAST_CPU})


class FileLock(Neighbour):
    title = "A HIGH Python model needs the file lock of the LOW one that it suspends"
    background = "A long MID request"
    settings: ClassVar[dict[str, Any]] = {"cores": 2, **busy_models.installing("locking")}

    def set_up(self) -> None:
        self._file = self.folder / "lock"
        self._file.touch()
        self._path = busy_models.path_tensor(self._file)
        self._model = self.client.model("locking", warm=["low", "high"], timeout_ms=None)
        work = self.client.load(models.work(1000), device="core")
        inputs = dict(zip(("x", "shape"), models.job_of(768), strict=True))
        self.stack.enter_context(Flood(work, inputs, trilane.Priority.MID, depth=1))

    def act(self, end: float) -> None:
        for _ in repeatedly(end, 0.05):
            low = self._model.submit(self._path, 60.0, priority="low")
            until(lambda low=low: self._is_locked() or low.done(), "LOW has the lock")
            high = self._model.submit(self._path, 1.0, priority="high", timeout_ms=500)
            self.counts[outcome_of(high)] += 1
            self.counts["tries"] += 1
            self.counts["suspensions"] += low.result().preemptions

    def _is_locked(self) -> bool:
        with open(self._file, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def finding(self) -> Finding:
        self.happened("suspensions")
        finished, tries = self.counts["finished"], self.counts["tries"]
        return Finding(f"HIGH finished {finished} of {tries} times", finished == tries)


class Subprocesses(Neighbour):
    title = "Two MID Python models run busy subprocesses, are suspended, and time out"
    settings: ClassVar[dict[str, Any]] = {"cores": 2, **busy_models.installing("spawning")}

    def set_up(self) -> None:
        self._ids = self.folder / "subprocesses"
        self._ids.mkdir()
        self._model = self.client.model("spawning", timeout_ms=400)
        self.stack.callback(busy_models.kill_subprocesses, self._ids)

    def act(self, end: float) -> None:
        folder = busy_models.path_tensor(self._ids)
        for _ in repeatedly(end, 0.1):
            jobs = [self._model.submit(folder, 2000.0) for _ in range(2)]
            self.counts.update(map(outcome_of, jobs))

    def tidy(self) -> None:
        self.counts["survivors"] += busy_models.kill_subprocesses(self._ids)

    def finding(self) -> Finding:
        self.counts["subprocesses"] = busy_models.spawned_count(self._ids)
        self.counts["suspensions"] = self.client.stats()["totals"]["preemptions"]
        self.happened("RequestTimeoutError")
        started, suspensions = self.happened("subprocesses"), self.happened("suspensions")
        survivors = self.counts["survivors"]
        text = f"{started} subprocesses, {suspensions} suspensions; {survivors} outlived a timeout"
        return Finding(text, not survivors)
