"""A real ``trilane serve``, started apart from the test as a service would be."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgpack
import psutil
import zmq

import trilane
from tests.support.models import ENDLESS
from tests.support.waiting import PATIENCE_S, until
from trilane import RequestStatus

TRILANE = [sys.executable, "-m", "trilane"]


def flags(settings):
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}={v}" for v in (value if isinstance(value, list) else [value]))


def all_workers(stats):
    """The rows of the cores' workers, and those of the accelerators'."""
    on_slots = (worker for row in stats.get("accelerators", ()) for worker in row["workers"])
    return [*stats["workers"], *on_slots]


class Daemon:
    def __init__(self, env=None, **settings):
        self._stack = contextlib.ExitStack()
        # Not pytest's folders, whose paths are too long for sockets.
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tl-", dir="/tmp"))
        self.folder = Path(folder)
        self.address = str(self.folder / "d")
        self.settings = settings
        self.env = env or {}
        self.expects_tracebacks = bool(env)
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, error_type, *_):
        with self._stack:
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGCONT)
                self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(PATIENCE_S)
            finally:
                self.process.kill()
            log = self.log
        print(log, file=sys.stderr, end="")
        assert error_type or self.expects_tracebacks or "Traceback" not in log

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [*TRILANE, "serve", "--address", self.address, *flags(self.settings)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
                env=os.environ | self.env,
            )
        with self.process.stdout:
            self.ready_line = self.process.stdout.readline()
        assert "ready" in self.ready_line, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()

    def kill_workers(self):
        """Kill every worker once all are idle, and give them when they are gone."""
        workers = [psutil.Process(row["pid"]) for row in self.settled()["workers"]]
        kill_each(workers)
        return workers

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def connect(self, **options):
        return self._stack.enter_context(trilane.connect(self.address, **options))

    def stats(self, question=b"stats"):
        """As any other program would read them."""
        with zmq.Context() as context, context.socket(zmq.REQ) as sock:
            sock.linger, sock.rcvtimeo = 0, PATIENCE_S * 1000
            sock.connect(f"ipc://{self.address}/stats")
            sock.send(question)
            return msgpack.unpackb(sock.recv())

    def processes(self):
        broker = psutil.Process(self.process.pid)
        return [broker, *broker.children(recursive=True)]

    def worker_of(self, job, state="running", priority=None):
        """The worker's row in the stats, once it has the job and is in that state.

        Each client numbers its own requests, so with several clients give the job's priority.
        """

        def find():
            assert not job.done(), job.exception()
            rows = all_workers(self.stats())
            mine = (w for w in rows if w["request"] == job.id and priority in (None, w["priority"]))
            return next((w for w in mine if w["state"] == state), None)

        return until(find, f"a worker is {state} with {job}")

    def settled(self):
        """The stats, once nothing is open and no worker is starting or warming."""

        def check():
            stats = self.stats()
            calm = all(worker["state"] == "idle" for worker in all_workers(stats))
            return calm and stats["status"] == "idle" and not self.strays(stats) and stats

        try:
            return until(check, "the daemon is idle")
        except AssertionError as error:
            stats = self.stats()
            error.add_note(f"{stats['status']}: {stats['workers']}, strays {self.strays(stats)}")
            raise

    def strays(self, stats):
        """Children of the templates that are not workers: compilers, and those that are dying."""
        broker, workers = psutil.Process(self.process.pid), {w["pid"] for w in all_workers(stats)}
        templates = {child.pid for child in broker.children()}
        return {child.pid for child in broker.children(recursive=True)} - templates - workers

    def start_endless(self, model, **constraints):
        """A request that holds a core until it is stopped, and has begun to compute."""
        job = model.submit(*ENDLESS, **{"timeout_ms": None, **constraints})
        priority = constraints.get("priority", model.priority)
        self.worker_of(job, priority=getattr(priority, "name", priority).lower())
        assert job.status is RequestStatus.RUNNING
        return job


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def mapped(process):
    """The path of each of a process's mappings. One that has just ended has none."""
    try:
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return []
    return [line.split(maxsplit=5)[-1] for line in lines]


def memfds(process):
    """The names of the memfds that a process has open or mapped."""
    names = []
    with contextlib.suppress(OSError):  # it has just ended
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(link))
        names += mapped(process)
    return [name.split()[0].removeprefix("/memfd:") for name in names if "/memfd:" in name]


def signal_each(processes, number):
    """Signal those that are still there. A compiler or a spare worker may just have ended."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_each(processes):
    """Kill these, and wait until they are gone."""
    signal_each(processes, signal.SIGKILL)
    stop_being(processes)


def stop_being(processes):
    """Wait until each of these is gone."""
    until(lambda: all(map(is_gone, processes)), "the processes have ended")


def _sleeps(process):
    threads = (psutil.Process(thread.id) for thread in process.threads())
    return all(thread.status() == psutil.STATUS_SLEEPING for thread in threads)


def _has_closed_dropped_models(worker):
    """A worker does that in short turns, with sleeps between. It has an image for each model."""
    images = set()
    with contextlib.suppress(OSError):  # It has just ended, or closed a descriptor.
        for link in Path(f"/proc/{worker['pid']}/fd").iterdir():
            if re.search(r"memfd:trilane-image|\.image$", os.readlink(link)):
                images.add(link.stat().st_ino)
        return len(images) <= len(worker["models"])


def holdings(daemon):
    """What an idle daemon has in the way of processes, threads, descriptors and shared memory."""
    until(
        lambda: all(map(_has_closed_dropped_models, all_workers(daemon.settled()))),
        "the workers have closed the models that they dropped",
    )
    processes = daemon.processes()
    # A template may still be importing, or ZeroMQ closing the connection that read the stats.
    until(lambda: all(map(_sleeps, processes)), "every thread of the daemon sleeps")
    return {
        "processes": len(processes),
        "threads": sum(process.num_threads() for process in processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "memfds": sorted(name for process in processes for name in memfds(process)),
    }


def at_rest(daemon):
    """The holdings of a daemon without clients, once two looks at them agree."""

    def steady():
        with contextlib.suppress(psutil.NoSuchProcess):
            first = holdings(daemon)
            return set(first["memfds"]) <= {"trilane-loans"} and first == holdings(daemon) and first

    return until(steady, "the daemon is at rest")
