"""The daemon among other programs: what it inherits, which CPUs it takes, and its compilers."""

import contextlib
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.daemon import Daemon, stop_being
from tests.support.devices import installing
from tests.support.raw import FIXED, HIGH, LOW, MID, RawClient, memfd
from tests.support.scripts import output_of
from tests.support.waiting import until

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs 2 cores")


def skip_unless_allowed(*prefix):
    try:
        subprocess.run([*prefix, sys.executable, "-c", ""], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"cannot run {' '.join(prefix)} here")


@pytest.mark.daemon
@needs_two_cpus
def test_two_daemons_that_start_together_take_different_cores():
    prefix = ["unshare", "--map-root-user", "--net"]  # There, no other daemon's claims are seen.
    skip_unless_allowed(*prefix)
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as threads:
            clients = list(threads.map(lambda _: trilane.embedded(cores=1), range(2)))
        print(len({cpu for client in clients for cpu in client.stats()["cpus"]}))
        for client in clients:
            client.close()
    """
    assert output_of(code, prefix=prefix) == "2\n"


@pytest.mark.daemon
@pytest.mark.parametrize("policy", ["--fifo 1", "--rr 1", "--batch 0"])
def test_an_inherited_policy_is_dropped(policy):
    prefix = ["chrt", *policy.split()]
    skip_unless_allowed(*prefix)
    code = """
        import psutil
        with trilane.embedded(cores=1, low_yields=False) as client:
            (broker,) = psutil.Process().children()
            tasks = [thread.id for thread in broker.threads()]
            tasks += [worker["pid"] for worker in client.stats()["workers"]]
            print(*{os.sched_getscheduler(task) for task in tasks})
    """
    assert output_of(code, prefix=prefix) == f"{os.SCHED_OTHER}\n"


@pytest.mark.daemon
@needs_two_cpus
def test_cpus_outside_the_inherited_mask_are_used():
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, CPUS)
        os.sched_setaffinity(0, CPUS[:1])
        daemon = stack.enter_context(Daemon(cpus=CPUS[1]))
        work = daemon.connect().load(models.work(), device="core")
        worker = daemon.worker_of(daemon.start_endless(work))
        assert os.sched_getaffinity(worker["pid"]) == {CPUS[1]}
        assert os.sched_getaffinity(daemon.process.pid) == {CPUS[0]}


def test_a_killed_worker_frees_its_memory_in_the_background(serve):
    daemon = serve(**installing("stuck"))
    job = daemon.connect().model("stuck", timeout_ms=None).submit(1)
    worker = psutil.Process(daemon.worker_of(job)["pid"])
    until(lambda: worker.status() == psutil.STATUS_SLEEPING)
    fork_server, niceness = worker.parent(), worker.nice()
    fork_server.suspend()  # The worker then stays as it died, since nobody reaps it.
    try:
        assert job.cancel()
        until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        assert worker.nice() > niceness and os.sched_getscheduler(worker.pid) == os.SCHED_BATCH
    finally:
        fork_server.resume()


@pytest.fixture
def connect():
    """Connects clients that do not wait for their loads."""
    with contextlib.ExitStack() as stack:

        def connect(daemon):
            client = stack.enter_context(RawClient(daemon.address))
            client.hello()
            assert client.receive()[0] == "welcome"
            return client

        yield connect


def begin_load(client, number, source, priority):
    with memfd(source, FIXED | fcntl.F_SEAL_WRITE) as file:
        load = ["load", number, "raw", "core", [], len(source), [], [], [], False, None, priority]
        client.send(load, file)


def hold_compiler(daemon, client, priority):
    """Begin a long load, and return its compiler, stopped once it has begun to work."""
    known = set(daemon.processes())
    begin_load(client, 1, models.work(20_000), priority)

    def compiler():
        new = (p for p in set(daemon.processes()) - known if p.name() == "trilane-compile")
        return next((p for p in new if any("memfd:raw" in m.path for m in p.memory_maps())), None)

    process = until(compiler)
    process.suspend()
    return process


def yields(pid):
    """Whether it gives way within its session or cgroup, and between sessions."""
    group = Path(f"/proc/{pid}/autogroup")
    idle = os.sched_getscheduler(pid) == os.SCHED_IDLE
    assert not group.exists() or group.read_text().endswith("nice 19\n") == idle
    return idle


@pytest.mark.parametrize("low_yields", [True, False])
def test_compilers_keep_to_the_daemons_cpus_and_to_their_priority(serve, connect, low_yields):
    daemon = serve(low_yields=low_yields)
    compilers = [hold_compiler(daemon, connect(daemon), level) for level in (LOW, MID, HIGH)]
    low, mid, high = compilers
    assert [compiler.cpu_affinity() for compiler in compilers] == [daemon.stats()["cpus"]] * 3
    assert [yields(compiler.pid) for compiler in compilers] == [low_yields, False, False]
    assert low.nice() > mid.nice() > high.nice() > daemon.processes()[0].nice()


def test_a_load_above_the_users_ceiling_compiles_at_the_ceiling(serve, connect):
    daemon = serve(max_priority="low")
    assert yields(hold_compiler(daemon, connect(daemon), HIGH).pid)


@pytest.mark.parametrize(("lower", "higher"), [(LOW, MID), (MID, HIGH)])
def test_a_load_waits_behind_its_equals_and_never_behind_lower_ones(serve, connect, lower, higher):
    daemon = serve(low_yields=False)
    clients = [connect(daemon) for _ in range(4)]
    compilers = [hold_compiler(daemon, client, lower) for client in clients]
    newcomer = connect(daemon)
    begin_load(newcomer, 1, models.add(1), lower)
    for client in (clients[0], newcomer):
        begin_load(client, 2, models.add(2), higher)
        assert client.receive()[:2] == ["loaded", 2]
    clients[1].send(["unload", 1])
    stop_being(compilers[1:2])
    assert newcomer.receive()[:2] == ["loaded", 1]
