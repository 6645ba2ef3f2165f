"""Apps that do everything at once, while the daemon's processes and other apps are killed.

Beside ordinary requests they call Python models that hold a file lock or run a subprocess, and one
of them loads and unloads models, frees large buffers, overloads the daemon and leaves in a hurry.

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
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import psutil
from onnx import helper

import trilane
from tests.support import busy_models, models
from tests.support.daemon import Daemon, holdings, memfds, stop_being
from tests.support.real_models import onnxruntime_session
from tests.support.scripts import script
from tests.support.waiting import PATIENCE_S, until

APPS = 3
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
DOOMED_APP = """
    client = trilane.connect(sys.argv[1], name="doomed", wait_ms=None)
    work, x = client.load(sys.argv[2], device="core", timeout_ms=200), client.buffer(320, "float32")
    spawning, folder = client.model("spawning"), np.frombuffer(sys.argv[3].encode(), "uint8")
    sleeper = spawning.submit(folder, 1.0, 120, priority="low", timeout_ms=None)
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
        self._ids = busy_models.path_tensor(_subprocess_ids(daemon))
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
        arguments = self._daemon.address, self._model_file, _subprocess_ids(self._daemon)
        with script(DOOMED_APP, *arguments) as doomed:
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


def _subprocess_ids(daemon):
    return daemon.folder / "subprocesses"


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
        except BaseException:
            daemon.kill()  # which frees the apps' threads
            raise
        finally:
            stop.set()
        _wait_for(daemon, acting)
    assert kill_broker or _differences(daemon, apps) == before
    ids = _subprocess_ids(daemon)
    until(lambda: not busy_models.living_subprocesses(ids), "no subprocess outlives its request")


def _wait_for(daemon, acting):
    """An app may hang in a request without a timeout. Only the daemon's death frees its thread."""
    if wait(acting, PATIENCE_S).not_done:
        stats = daemon.stats()
        daemon.kill()
        raise AssertionError(f"requests hang: {stats['queues']}, {stats['workers']}")
    for future in acting:
        future.result()


def _end_workers_of_installed_models(daemon):
    """An installed model is never unloaded, so the workers that ran it may stay.

    Check that they are few and hold no client's memory. With them gone, the daemon is as it began.
    """
    lasting = {"trilane-image", "trilane-loans"}
    until(lambda: set(_at_rest(daemon)["memfds"]) == lasting, "only images and loans are left")
    stats = daemon.stats()
    installed = {model["id"] for model in stats["models"] if model["installed"]}
    workers = [psutil.Process(w["pid"]) for w in stats["workers"] if installed & set(w["models"])]
    assert len(workers) <= len(INSTALLED) * len(LEVELS) * stats["cores"], stats["workers"]
    for worker in workers:
        worker.kill()
    stop_being(workers)


def _at_rest(daemon):
    """The holdings of a daemon without clients, once two looks at them agree."""

    def steady():
        with contextlib.suppress(psutil.NoSuchProcess):
            first = _without_first_uses(daemon)
            return first == _without_first_uses(daemon) and first

    return until(steady, "the daemon is at rest")


def _without_first_uses(daemon):
    """The holdings, less what a worker keeps from its first helper and its first convoy."""
    held, stats = holdings(daemon), daemon.stats()
    of_broker = set(_open_files(stats["pid"]))
    for worker in (psutil.Process(row["pid"]) for row in stats["workers"] if row["pid"]):
        names = [psutil.Process(thread.id).name() for thread in worker.threads()]
        files, helpers = _open_files(worker.pid), names.count("trilane-helper")
        code = sum("trilane-code" in name for name in files)
        tickets = sum(name.startswith("socket:") and name in of_broker for name in files)
        assert helpers < stats["cores"] and code <= 1 and tickets <= 1
        held["threads"] -= helpers
        held["descriptors"] -= code + 3 * tickets  # The broker holds both ends of that socket.
    held["memfds"] = [name for name in held["memfds"] if name != "trilane-code"]
    return held


def _open_files(pid):
    """Name a process's descriptors, apart from the standard ones."""
    try:
        return [
            os.readlink(f"/proc/{pid}/fd/{n}") for n in os.listdir(f"/proc/{pid}/fd") if int(n) > 2
        ]
    except FileNotFoundError:
        raise psutil.NoSuchProcess(pid) from None


def _footprint(daemon):
    """What the daemon and this process hold, and the daemon's PSS in MB."""
    with trilane.connect(daemon.address) as client:
        client.load(models.add(), device="core")  # which brings back the compilers' fork server
    del client
    gc.collect()  # errors that were caught hold their frames, and so buffers
    me = psutil.Process()
    held = _at_rest(daemon), me.num_fds(), me.num_threads(), memfds(me), len(me.children())
    return held, until(partial(_pss_mb, daemon))


def _pss_mb(daemon):
    """Give None if a spare worker exits meanwhile."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(process.memory_full_info().pss for process in daemon.processes()) / 1e6


def run_chaos(seed, phases=1, seconds=0):
    """Go on for at least so many phases and seconds, and give the counts. Raises on any fault."""
    cores = min(len(os.sched_getaffinity(0)), 2)
    settings = {"max_client_requests": MOST_OPEN, **busy_models.installing(*INSTALLED)}
    with Daemon(cores=cores, low_yields=False, **settings) as daemon:
        (daemon.folder / "lock").touch()
        (ids := _subprocess_ids(daemon)).mkdir()
        answers = undisturbed_answers(daemon)
        held, pss_before = _footprint(daemon)
        apps = [App(daemon, f"app {i}", seed, answers) for i in range(APPS)]
        apps.append(Neighbour(daemon, "neighbour", seed, answers))
        killer, phase, end = Killer(daemon, seed), 0, time.monotonic() + seconds
        try:
            while phase < phases or time.monotonic() < end:
                _phase(daemon, apps, killer, kill_broker=phase % 4 == 0)
                phase += 1
        finally:
            for app in apps:
                app.client.close()
            busy_models.kill_subprocesses(ids)  # of which there are none, unless a phase has failed
        acts = sum((app.acts for app in apps), Counter())
        acts["subprocesses started"] = busy_models.spawned_count(ids)
        outcomes = sum((app.outcomes for app in apps), Counter())
        del apps, app
        _end_workers_of_installed_models(daemon)
        with contextlib.suppress(AssertionError):  # the comparison below says more
            until(lambda: _footprint(daemon)[0] == held)
        held_after, pss_after = _footprint(daemon)
        assert held_after == held, f"{held} became {held_after}: {daemon.stats()['workers']}"
    pss_mb = pss_before, pss_after
    return {"outcomes": outcomes, "acts": acts, "kills": killer.kills, "pss_mb": pss_mb}
