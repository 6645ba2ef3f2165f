"""Apps that do everything at once, while the daemon's processes and other apps are killed.

The seed fixes what each app and the killer choose; how those interleave is up to the machine.
Only processes that descend from this one's daemon or scripts are signalled.
"""

import contextlib
import gc
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import psutil

import trilane
from tests.support import models
from tests.support.daemon import Daemon, at_rest, memfds, stop_being
from tests.support.real_models import onnxruntime_session
from tests.support.scripts import script
from tests.support.waiting import PATIENCE_S, until

APPS = 3
PHASE_S = 3
WORK = models.work(40)
JOBS = [models.job_of(size, seed) for size in (4, 64, 192, 320) for seed in range(2)]
OUTCOMES = {
    type(None): "finished",
    trilane.RequestTimeoutError: "timed_out",
    CancelledError: "cancelled",
    trilane.OperationFailedError: "failed",
    trilane.ResourceExhaustedError: "rejected",
    trilane.UnavailableError: "unavailable",
}
DOOMED_APP = """
    client = trilane.connect(sys.argv[1], name="doomed", wait_ms=None)
    work, x = client.load(sys.argv[2], device="core", timeout_ms=200), client.buffer(320, "float32")
    while True:
        jobs = [work.submit(x, [320, 320], priority=level) for level in ("low", "mid", "high")]
        [job.exception() for job in jobs]
"""


def undisturbed_answers(daemon):
    """The bytes of an idle daemon, which must be close to onnxruntime's."""
    session = onnxruntime_session(WORK)
    with trilane.connect(daemon.address) as client:
        work = client.load(WORK, device="core", timeout_ms=None)
        answers = [work.run(*job)[0] for job in JOBS]
    for (x, shape), answer in zip(JOBS, answers, strict=True):
        np.testing.assert_allclose(answer, session.run(None, {"x": x, "shape": shape})[0], 1e-3)
    return answers


class App:
    """One client, which keeps the same objects through every restart, and a count of its own."""

    def __init__(self, address, name, seed, answers):
        self.name, self._answers = name, answers
        self._chance = random.Random(f"{seed} {name}")
        self.client = trilane.connect(address, name=name)
        self._work = self.client.load(WORK, device="core")
        self._amount, self._add = 1, self.client.load(models.add(1, [None]), device="core")
        self._buffers = [self.client.buffer(1000, np.float32) for _ in range(2)]
        self._open, self._heard, self._submitted = [], [], []
        self.outcomes = Counter()

    def act_until(self, stop):
        acts = [self._run, self._submit, self._burst, self._cancel, self._in_buffers, self._reload]
        while not stop.wait(self._chance.expovariate(200)):
            self._chance.choices(acts, [10, 10, 0.3, 6, 3, 0.2])[0]()
            self._collect([entry for entry in self._open if entry[0].done()])
        self._collect(list(self._open))
        until(lambda: len(self._heard) >= len(self._submitted), "every callback has run")
        assert sorted(self._heard) == self._submitted, "each request has exactly one outcome"
        self._heard, self._submitted = [], []

    def _terms(self):
        return {
            "priority": self._chance.choice(["low", "mid", "high"]),
            "timeout_ms": self._chance.choice([None, 3000, 3000, 100, 20, 2]),
            "notimode": self._chance.choice(["interrupt"] * 9 + ["polling"]),
        }

    def _request(self):
        """A model, its inputs, and the right answer."""
        if self._chance.random() < 0.3:
            index = self._chance.randrange(len(JOBS))
            return self._work, JOBS[index], self._answers[index]
        x = np.arange(int(2 ** self._chance.uniform(0, 16)), dtype=np.float32)
        x *= self._chance.random()
        return self._add, [x], x + self._amount

    def _count(self, get_result, expected):
        error = None
        try:
            assert get_result()[0].tobytes() == expected.tobytes()
        except tuple(OUTCOMES)[1:] as caught:
            error = caught
        self.outcomes[OUTCOMES[type(error)]] += 1

    def _collect(self, entries):
        for job, expected in entries:
            self._count(lambda job=job: job.result(2 * PATIENCE_S), expected)
            assert job.done(), f"{job} hangs"
        self._open = [entry for entry in self._open if not any(entry is e for e in entries)]

    def _run(self):
        model, inputs, expected = self._request()
        self._count(lambda: model.run(*inputs, **self._terms()), expected)

    def _submit(self):
        model, inputs, expected = self._request()
        job = model.submit(*inputs, callback=lambda j: self._heard.append(j.id), **self._terms())
        self._submitted.append(job.id)
        self._open.append((job, expected))

    def _burst(self):
        for _ in range(40):
            self._submit()

    def _cancel(self):
        if self._open:
            job, _ = self._chance.choice(self._open)
            assert job.cancel() == job.cancelled() and job.done()

    def _in_buffers(self):
        source, target = self._buffers
        source.array[:] = self._chance.random()
        expected, terms = source.array + self._amount, self._terms()
        self._count(lambda: self._add.run(source, out=[target], **terms), expected)

    def _reload(self):
        """The old model is closed with its requests still open."""
        amount = self._amount + 1
        with contextlib.suppress(trilane.UnavailableError, trilane.OperationFailedError):
            old, self._add = self._add, self.client.load(models.add(amount, [None]), device="core")
            self._amount = amount
            old.close()


class Killer:
    def __init__(self, daemon, seed):
        self._daemon, self._chance = daemon, random.Random(seed)
        self._model_file = daemon.folder / "work.onnx"
        self._model_file.write_bytes(WORK)
        self.kills = Counter()

    def rampage(self, *, kill_broker):
        """One phase, in the course of which another app comes and is killed."""
        moments = [self._chance.uniform(0, PHASE_S) for _ in range(10)]
        acts = [self._kill_child] * 9 + [self._kill_broker if kill_broker else self._kill_child]
        started = time.monotonic()
        with script(DOOMED_APP, self._daemon.address, self._model_file) as doomed:
            for moment, index in sorted(zip(moments, range(10), strict=True)):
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

    def _kill_broker(self):
        family = self._daemon.processes()
        self._daemon.kill()
        stop_being(family)
        self._daemon.start()
        self.kills["brokers"] += 1


def _check_totals(totals):
    ended = sum(totals.get(outcome, 0) for outcome in OUTCOMES.values())
    assert totals["submitted"] == ended + totals["open"], totals


def _differences(daemon, apps):
    """By how much each app's own count of outcomes is ahead of the daemon's."""
    ahead = Counter({(app.name, o): count for app in apps for o, count in app.outcomes.items()})
    for row in daemon.settled()["usage"]:
        if any(row["name"] == app.name for app in apps):
            ahead.subtract({(row["name"], o): row.get(o, 0) for o in OUTCOMES.values()})
    return ahead


def _phase(daemon, apps, killer, *, kill_broker):
    """A dead broker takes its counts with it. In any other phase they must equal the apps'."""
    before, stop = _differences(daemon, apps), threading.Event()
    with ThreadPoolExecutor(len(apps)) as threads:
        acting = [threads.submit(app.act_until, stop) for app in apps]
        try:
            killer.rampage(kill_broker=kill_broker)
        finally:
            stop.set()
        for future in acting:
            future.result()
    assert kill_broker or _differences(daemon, apps) == before


def _footprint(daemon):
    """What the daemon and this process hold, and the daemon's PSS in MB."""
    with trilane.connect(daemon.address) as client:
        client.load(models.add(), device="core")  # which brings back the compilers' fork server
    del client
    gc.collect()  # errors that were caught hold their frames, and so buffers
    me = psutil.Process()
    held = at_rest(daemon), me.num_fds(), me.num_threads(), memfds(me), len(me.children())
    return held, sum(process.memory_full_info().pss for process in daemon.processes()) / 1e6


def run_chaos(seed, phases):
    """Raises if anything is amiss. Gives the counts."""
    cores = min(len(os.sched_getaffinity(0)), 2)
    with Daemon(cores=cores, low_yields=False, max_client_requests=8) as daemon:
        answers = undisturbed_answers(daemon)
        held, pss_before = _footprint(daemon)
        apps = [App(daemon.address, f"app {i}", seed, answers) for i in range(APPS)]
        killer = Killer(daemon, seed)
        try:
            for phase in range(phases):
                _phase(daemon, apps, killer, kill_broker=phase % 4 == 0)
        finally:
            for app in apps:
                app.client.close()
        outcomes = sum((app.outcomes for app in apps), Counter())
        del apps, app
        with contextlib.suppress(AssertionError):  # the comparison below says more
            until(lambda: _footprint(daemon)[0] == held)
        held_after, pss_after = _footprint(daemon)
        assert held_after == held, f"{held} became {held_after}"
    return {"outcomes": outcomes, "kills": killer.kills, "pss_mb": (pss_before, pss_after)}
