"""The apps of the chaos test, each of which checks every answer that it gets."""

import contextlib
import random
from collections import Counter
from concurrent.futures import CancelledError, wait
from functools import partial

import numpy as np
from onnx import helper

import trilane
from tests.support import busy_models, models
from tests.support.real_models import onnxruntime_session
from tests.support.waiting import PATIENCE_S, until

PHASE_S = 3
LEVELS = ["low", "mid", "high"]
MOST_OPEN = 256
"""The daemon's limit on a client's open requests of one priority."""
LARGE_BUFFER = 2**25
"""Floats, which are 128 MiB."""
INSTALLED = "locking", "spawning"
WORK = models.work(40)
JOBS = [models.job_of(size, seed) for size in (4, 64, 192, 320) for seed in range(2)]
LARGEST = models.build(
    [helper.make_node("ReduceMax", ["x"], ["y"])],
    [models.tensor("x", np.float32, [None])],
    [models.tensor("y", np.float32, [1])],
)
OUTCOMES = {
    type(None): "finished",
    trilane.RequestTimeoutError: "timed_out",
    CancelledError: "cancelled",
    trilane.OperationFailedError: "failed",
    trilane.ResourceExhaustedError: "rejected",
    trilane.UnavailableError: "unavailable",
}
KILLED_MEANWHILE = trilane.UnavailableError, trilane.OperationFailedError
"""What a call that is not a request raises if the broker or its compiler is killed."""


def subprocess_ids(daemon):
    return daemon.folder / "subprocesses"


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

    def __init__(self, daemon, name, seed, answers):
        self.name, self._answers = name, answers
        self._chance = random.Random(f"{seed} {name}")
        self.client = trilane.connect(daemon.address, name=name)
        self._work = self.client.load(WORK, device="core")
        self._amount, self._add = 1, self.client.load(models.add(1, [None]), device="core")
        self._buffers = [self.client.buffer(1000, np.float32) for _ in range(2)]
        self._open, self._heard, self._submitted = [], [], []
        self._locking, self._spawning = map(self.client.model, INSTALLED)
        self._lock_file = busy_models.path_tensor(daemon.folder / "lock")
        self._ids = busy_models.path_tensor(subprocess_ids(daemon))
        self.outcomes, self.acts = Counter(), Counter()

    def _acts(self, stop):
        weights = {self._run: 10, self._submit: 10, self._burst: 0.3, self._cancel: 6}
        weights |= {self._in_buffers: 3, self._reload: 0.2, self._lock: 1.5, self._spawn: 0.4}
        weights |= {self._map: 0.5}
        while not stop.wait(self._chance.expovariate(200)):
            yield from self._chance.choices(list(weights), weights.values())

    def act_until(self, stop):
        for act in self._acts(stop):
            act()
            self._collect([entry for entry in self._open if entry[0].done()])
        self._collect(list(self._open))
        until(lambda: len(self._heard) >= len(self._submitted), "every callback has run")
        assert sorted(self._heard) == self._submitted, "each request has exactly one outcome"
        self._heard, self._submitted = [], []

    def _terms(self):
        return {
            "priority": self._chance.choice(LEVELS),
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
        return error is None

    def _collect(self, entries):
        for job, expected in entries:
            finished = self._count(lambda job=job: job.result(2 * PATIENCE_S), expected)
            assert job.done(), f"{job} hangs"
            if finished and job.tag:
                self.acts[f"{job.tag}, and finished"] += 1
        collected = {job for job, _ in entries}
        self._open = [entry for entry in self._open if entry[0] not in collected]

    def _run(self):
        model, inputs, expected = self._request()
        self._count(lambda: model.run(*inputs, **self._terms()), expected)

    def _submit(self):
        self._send(*self._request())

    def _send(self, model, inputs, expected, **terms):
        """Submit a request, to be collected later. One with a ``tag`` is counted under that."""
        terms = self._terms() | terms
        job = model.submit(*inputs, callback=lambda j: self._heard.append(j.id), **terms)
        self._submitted.append(job.id)
        self._open.append((job, expected))
        if job.tag:
            self.acts[job.tag] += 1

    def _burst(self):
        for _ in range(40):
            self._submit()

    def _map(self):
        """Its tiny requests travel in bundles and convoys.

        It has its own client, since what it sends again after a refusal cannot be counted here.
        """
        items = [np.full(4, number, np.float32) for number in range(150)]
        priority, address = self._chance.choice(LEVELS), self.client.address
        with contextlib.suppress(*KILLED_MEANWHILE), trilane.connect(address, name="map") as client:
            add = client.load(models.add(1, [None]), device="core", priority=priority)
            for x, result in zip(items, add.map(items, return_exceptions=True), strict=True):
                assert isinstance(result, KILLED_MEANWHILE) or (result[0] == x + 1).all()
            self.acts["maps"] += 1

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
        with contextlib.suppress(*KILLED_MEANWHILE):
            old, self._add = self._add, self.client.load(models.add(amount, [None]), device="core")
            self._amount = amount
            old.close()
            self.acts["models loaded and unloaded"] += 1

    def _lock(self):
        """All apps share the lock, at all priorities, and some wait for it without a timeout."""
        ms = self._chance.uniform(1, 10)
        tag = "requests that take a file lock"
        self._send(self._locking, [self._lock_file, ms], np.array([ms]), tag=tag)

    def _spawn(self):
        """Some subprocesses would outlast the test, unless they end with their request."""
        ms, tag = self._chance.uniform(1, 20), "requests that run a subprocess"
        sleep_s, terms = self._chance.choice(
            [(0, {}), (0, {}), (4 * PATIENCE_S, {"timeout_ms": 200})]
        )
        self._send(self._spawning, [self._ids, ms, sleep_s], np.array([2 * ms]), tag=tag, **terms)


class Neighbour(App):
    """An app that does the large things, each of them once in each phase."""

    def __init__(self, daemon, name, seed, answers):
        super().__init__(daemon, name, seed, answers)
        self._address = daemon.address
        self._largest = self.client.load(LARGEST, device="core")

    def _acts(self, stop):
        acts = [self._load_and_unload, self._free, self._overload, self._leave]
        for act in self._chance.sample(acts, len(acts)):
            stop.wait(self._chance.uniform(0, 1.5 * PHASE_S / len(acts)))
            yield act
        stop.wait()
        for act in (self._lock, self._spawn):
            until(partial(self._finishes, act), "the Python models have recovered")

    def _finishes(self, act):
        self._collect(list(self._open))
        before = self.outcomes["finished"]
        act()
        self._collect(list(self._open))
        return self.outcomes["finished"] > before

    def _load_and_unload(self):
        """It is closed while it is being warmed, or has requests open."""
        amount, device = self._chance.randrange(8), self._chance.choice(["core", "onnxruntime"])
        warm = self._chance.sample(LEVELS, self._chance.randint(0, len(LEVELS)))
        with (
            contextlib.suppress(*KILLED_MEANWHILE),
            self.client.load(models.add(amount), device=device, warm=warm) as model,
        ):
            for _ in range(self._chance.randrange(4)):
                self._send(model, [models.X], models.X + amount)
            self.acts["models loaded and unloaded"] += 1

    def _free(self):
        """The buffer is closed after its request, or while that is open."""
        with (
            contextlib.suppress(trilane.UnavailableError),
            self.client.buffer(LARGE_BUFFER, np.float32) as buffer,
        ):
            buffer.array[:] = -1
            buffer.array[self._chance.randrange(LARGE_BUFFER)] = largest = self._chance.random()
            self._send(self._largest, [buffer], np.float32([largest]))
            wait([self._open[-1][0]], self._chance.choice([0, 0.01, 1]))
            self.acts["large buffers freed"] += 1

    def _overload(self):
        """More than the limit, of short and long requests, with timeouts that few can meet."""
        priority = self._chance.choice(LEVELS)
        for _ in range(MOST_OPEN * 3 // 2):
            index = self._chance.randrange(len(JOBS))
            terms = {"priority": priority, "timeout_ms": self._chance.choice([20, 100, 200])}
            self._send(self._work, JOBS[index], self._answers[index], notimode="interrupt", **terms)
        self.acts["bursts of overload"] += 1

    def _leave(self):
        """Another client comes, fills the queues and leaves. Its requests are counted apart."""
        jobs, heard = [], []
        with (
            contextlib.suppress(*KILLED_MEANWHILE),
            trilane.connect(self._address, name="leaver") as client,
        ):
            work = client.load(WORK, device="core", timeout_ms=None)
            for priority in LEVELS * (MOST_OPEN // 2):
                jobs.append(work.submit(*JOBS[-1], priority=priority, callback=heard.append))
            self.acts["clients that left with requests open"] += 1
            self.acts["requests that they left open"] += sum(not job.done() for job in jobs)
        until(lambda: len(heard) >= len(jobs), "every callback has run")
        assert Counter(heard) == Counter(jobs), "each request has exactly one outcome"
        for job in jobs:
            with contextlib.suppress(*tuple(OUTCOMES)[1:]):
                assert job.result(0)[0].tobytes() == self._answers[-1].tobytes()
