"""What a worker spawns shares its fate. Only descendants of this test's daemons are signalled."""

import contextlib
import os
import signal
import sys

import psutil
import pytest

from tests.support import models
from tests.support.daemon import is_gone, signal_each, stop_being
from tests.support.spawning_models import WAYS, installing
from tests.support.waiting import until

IN_GROUP = [way for way in WAYS if way != "new session"]
OLD_KERNEL = """
from trilane.runtime.system import linux
linux._signals_groups = lambda: False
"""


@pytest.fixture(params=["by pidfd", "by killpg"])
def start(request, serve, tmp_path):
    """Starts a daemon that signals groups in either way."""
    env = {}
    if request.param == "by killpg":
        (tmp_path / "sitecustomize.py").write_text(OLD_KERNEL)
        env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    return lambda **settings: serve(env=env, low_yields=False, **installing("spawner"), **settings)


@contextlib.contextmanager
def spawning(daemon, ways, priority="mid"):
    """Yields a running job, its worker, and all that the worker has spawned."""
    model = daemon.connect().model("spawner", timeout_ms=None)
    job = model.submit([WAYS.index(way) for way in ways], priority=priority)

    def family():
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(daemon.worker_of(job, priority=priority)["pid"])
            spawned = worker.children(recursive=True)
            return [each.name() for each in spawned].count("sleep") == len(ways) and (
                worker,
                spawned,
            )

    worker, spawned = until(family)
    try:
        yield job, worker, spawned
    finally:
        for process in spawned:
            if not is_gone(process):
                process.kill()


def states(processes):
    return {process.status() for process in processes}


@pytest.mark.parametrize("cores", [1, 2])
def test_subprocesses_are_suspended_and_resumed_with_their_worker(start, cores):
    daemon = start(cores=cores, cores_per_worker=cores)
    work = daemon.connect().load(models.work(), device="core")
    with spawning(daemon, IN_GROUP) as (job, _, spawned):
        high = daemon.start_endless(work, priority="high")
        until(lambda: states(spawned) == {psutil.STATUS_STOPPED})
        assert high.cancel()
        until(lambda: states(spawned) == {psutil.STATUS_SLEEPING})
        daemon.start_endless(work, priority="high")
        assert job.cancel()
        stop_being(spawned)


def test_subprocesses_move_to_another_core_with_their_worker(serve):
    # A helper of the HIGH request would take the core on which the LOW one is to resume.
    daemon = serve(cores=2, low_yields=False, spread=False, **installing("spawner"))
    work = daemon.connect().load(models.work(), device="core")
    with spawning(daemon, WAYS, "low") as (job, worker, spawned):
        first = spawned[0].cpu_affinity()

        def move():
            """Resume the worker on the other core. Placement may swap it back, so this repeats."""
            mid, high = daemon.start_endless(work), daemon.start_endless(work, priority="high")
            assert mid.cancel()
            daemon.worker_of(job, priority="low")
            moved = all(first != each.cpu_affinity() == worker.cpu_affinity() for each in spawned)
            assert high.cancel()
            return moved

        until(move, "the subprocesses have followed their worker")


@pytest.mark.parametrize("end", ["cancelled", "daemon stops"])
def test_subprocesses_are_killed_with_their_worker_even_in_a_new_session(start, end):
    daemon = start()
    with spawning(daemon, WAYS) as (job, _, spawned):
        if end == "cancelled":
            assert job.cancel()
        else:
            daemon.process.send_signal(signal.SIGINT)
        stop_being(spawned)


@pytest.mark.parametrize("victim", ["worker", "fork server", "broker", "all"])
def test_subprocesses_end_when_the_daemons_processes_are_killed(serve, victim):
    daemon = serve(**installing("spawner"))
    with spawning(daemon, IN_GROUP) as (_, worker, spawned):
        own = [process for process in daemon.processes() if process not in spawned]
        victims = {
            "worker": [worker],
            "fork server": [worker.parent()],
            "broker": own[:1],
            "all": own,
        }
        signal_each(victims[victim], signal.SIGSTOP)  # So that none can tidy up after another.
        signal_each(reversed(victims[victim]), signal.SIGKILL)
        stop_being(spawned)


def test_what_a_factory_spawns_ends_with_its_compiler(serve, tmp_path):
    daemon = serve(env={"SPAWNED": str(tmp_path / "pids")}, **installing("spawning_factory"))
    pid = int((tmp_path / "pids").read_text().split()[0])
    with contextlib.suppress(psutil.NoSuchProcess):
        stop_being([psutil.Process(pid)])
    assert daemon.process.poll() is None


def test_a_model_can_terminate_its_subprocesses(serve):
    terminator = serve(**installing("terminator")).connect().model("terminator", timeout_ms=30_000)
    for number in (signal.SIGTERM, signal.SIGINT):
        assert terminator.run(int(number))[0].tolist() == [-number, -number]
