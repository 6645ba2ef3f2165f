"""Kills the daemon's processes and an app of its own, at moments that a seed chooses."""

import contextlib
import random
import time
from collections import Counter

import psutil

from tests.support.chaos.apps import (
    OUTCOMES,
    PHASE_S,
    WORK,
    subprocess_ids,
)
from tests.support.daemon import stop_being
from tests.support.scripts import script

DOOMED_APP = """
    client = trilane.connect(sys.argv[1], name="doomed", wait_ms=None)
    work, x = client.load(sys.argv[2], device="core", timeout_ms=200), client.buffer(320, "float32")
    spawning, folder = client.model("spawning"), np.frombuffer(sys.argv[3].encode(), "uint8")
    sleeper = spawning.submit(folder, 1.0, 120, priority="low", timeout_ms=None)
    while True:
        jobs = [work.submit(x, [320, 320], priority=level) for level in ("low", "mid", "high")]
        [job.exception() for job in jobs]
"""


class Killer:
    def __init__(self, daemon, seed):
        self._daemon, self._chance = daemon, random.Random(seed)
        self._model_file = daemon.folder / "work.onnx"
        self._model_file.write_bytes(WORK)
        self.kills = Counter()

    def rampage(self, *, kill_broker):
        """One phase, in the course of which another app comes and is killed."""
        moments = [self._chance.uniform(0, PHASE_S) for _ in range(12)]
        acts = [self._kill_child] * 9 + [self._kill_slots_worker] * 2
        acts.append(self._kill_broker if kill_broker else self._kill_child)
        started = time.monotonic()
        arguments = self._daemon.address, self._model_file, subprocess_ids(self._daemon)
        with script(DOOMED_APP, *arguments) as doomed:
            for moment, index in sorted(zip(moments, range(12), strict=True)):
                time.sleep(max(started + moment - time.monotonic(), 0))
                acts[index]()
                _check_totals(self._daemon.stats()["totals"])
            self.kills["clients"] += doomed.poll() is None

    def _kill_child(self):
        fork_servers = self._daemon.processes()[0].children()
        kind = self._chance.choices(["workers and compilers", "fork servers"], [12, 1])[0]
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            children = [child for fork_server in fork_servers for child in fork_server.children()]
            self._chance.choice(fork_servers if kind == "fork servers" else children).kill()
            self.kills[kind] += 1

    def _kill_slots_worker(self):
        (npu,) = self._daemon.stats()["accelerators"]
        pids = {row["pid"] for row in npu["workers"]}
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self._chance.choice([p for p in self._daemon.processes() if p.pid in pids]).kill()
            self.kills["slots' workers"] += 1

    def _kill_broker(self):
        restart(self._daemon)
        self.kills["brokers"] += 1


def restart(daemon):
    family = daemon.processes()
    daemon.kill()
    stop_being(family)
    daemon.start()


def _check_totals(totals):
    ended = sum(totals.get(outcome, 0) for outcome in OUTCOMES.values())
    assert totals["submitted"] == ended + totals["open"], totals
