import asyncio
import concurrent.futures
import os
import select

import numpy as np
import psutil
import pytest

import trilane
import trilane.aio
from tests.support import devices, models
from tests.support.daemon import Daemon, at_rest
from tests.support.devices import installing, on_every_device
from tests.support.models import QUICK, X
from tests.support.raw import FAILED, HIGH, INPUTS, OUTPUTS, RawClient
from tests.support.scripts import next_line, script
from tests.support.waiting import until
from trilane import RequestStatus as Status

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores")

CAMERA = """
    import mmap
    memory, ring, free = map(int, sys.argv[1:4])
    frame = np.frombuffer(mmap.mmap(memory, 0), sys.argv[4])
    for number in range(1, 51):
        os.eventfd_read(free)
        frame[:] = number
        os.eventfd_write(ring, 1)
    input()
"""


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon(cores=2, low_yields=False, **installing("add", "stuck")) as daemon:
        yield daemon


def camera(burst):
    fds = burst.inputs[0].fileno(), burst.ring_fd, burst.free_fd
    return script(CAMERA, *fds, burst.inputs[0].dtype, pass_fds=fds)


def stuck_burst(client, **options):
    return client.model("stuck").burst(*(client.buffer((), np.int64) for _ in range(2)), **options)


def worker_of(daemon):
    (row,) = (
        w for w in daemon.stats()["workers"] if (w["priority"], w["state"]) == ("high", "running")
    )
    return psutil.Process(row["pid"])


@on_every_device
@pytest.mark.parametrize("notimode", ["interrupt", "polling"])
def test_runs_go_past_the_broker_as_one_request_that_the_stats_show(daemon, add, notimode):
    before = daemon.stats()["totals"]
    with add.burst(notimode=notimode) as burst:
        results = [burst.run(X + n) for n in range(300)]
        assert [result["y" if add.device != "litert" else 0][0] for result in results] == list(
            range(1, 301)
        )
        burst.inputs[0].array[:] = 7
        assert burst.run()[0].tolist() == [8] * 4
        (row,) = daemon.stats()["bursts"]
        assert (row["runs"], row["notimode"]) == (301, notimode)
        assert worker_of(daemon).cpu_affinity() == [row["core"]]
    after = daemon.settled()
    assert after["totals"]["submitted"] - before["submitted"] == 1 and after["bursts"] == []
    assert after["totals"]["finished"] - before["finished"] == 1
    with pytest.raises(trilane.InvalidArgumentError, match="burst is closed"):
        burst.run(X)


def test_it_preempts_for_its_core_and_the_last_is_never_given(daemon, add, work):
    lows = [daemon.start_endless(work, priority="low") for _ in range(2)]
    with add.burst():
        assert [job.status for job in lows] == [Status.RUNNING, Status.PAUSED]
        with pytest.raises(trilane.ResourceExhaustedError, match="last is never given"):
            add.burst()
        assert add.run(X)[0][0] == 1
    until(lambda: lows[1].status is Status.RUNNING)


def test_opening_has_a_timeout(daemon, add, work):
    highs = [daemon.start_endless(work, priority="high") for _ in range(2)]
    with pytest.raises(trilane.RequestTimeoutError, match="open_timeout_ms of 50"):
        add.burst(open_timeout_ms=50)
    assert daemon.stats()["bursts"] == [] and all(job.running() for job in highs)


def test_a_sleeping_burst_uses_no_cpu_and_a_polling_one_does(daemon, add):
    with add.burst(notimode="polling"):
        worker = worker_of(daemon)
        used = sum(worker.cpu_times()[:2])
        until(lambda: sum(worker.cpu_times()[:2]) > used + 0.05)
    with add.burst():
        until(lambda: worker_of(daemon).status() == psutil.STATUS_SLEEPING)


def test_a_ring_that_nobody_waited_for_is_not_taken_for_a_later_run(daemon, add):
    with add.burst() as burst:
        os.eventfd_write(burst.ring_fd, 1)
        until(lambda: daemon.stats()["bursts"][0]["runs"])
        assert [burst.run(X + n)[0][0] for n in range(1, 99)] == list(range(2, 100))


@pytest.mark.parametrize("own_outputs", [False, True])
def test_another_process_rings_it(client, add, own_outputs):
    with add.burst(outputs=client.buffer(4, "f") if own_outputs else None) as burst:
        assert burst.wait(1) is None
        with camera(burst):
            results = [burst.wait() for _ in range(50)]
        assert [result[0].tolist() for result in results] == [[n + 1] * 4 for n in range(1, 51)]
        assert burst.wait(1) is None


@pytest.mark.parametrize("notimode", ["interrupt", "polling"])
def test_a_run_that_is_stuck_times_out_and_frees_the_core_and_the_next_works(
    daemon, client, notimode
):
    with stuck_burst(client, timeout_ms=300, notimode=notimode) as burst:
        with pytest.raises(trilane.RequestTimeoutError, match="timeout of 300 ms"):
            burst.run(1)
        assert daemon.stats()["bursts"] == []
        assert burst.run(0)[0] == 0
        os.eventfd_read(burst.free_fd)
        burst.inputs[0].array[...] = 1
        os.eventfd_write(burst.ring_fd, 1)
        with pytest.raises(trilane.RequestTimeoutError):
            burst.wait()


def test_a_bad_input_fails_its_run_only_and_sizes_may_vary_within_buffers(client):
    repeat = client.load(models.repeat(), device="core")
    with pytest.raises(trilane.InvalidArgumentError, match=r"outputs .* are not fixed"):
        repeat.burst()
    out = client.buffer(6, "f")
    with repeat.burst(outputs=[out]) as burst:
        assert burst.run([1.0], [2, 3])[0].shape == (2, 3)
        for shape, complaint in [([3, 3], "needs a buffer of shape"), ([-1, 1], "Expand")]:
            with pytest.raises(trilane.InvalidDataError, match=complaint):
                burst.run([1.0], shape)
        with pytest.raises(trilane.InvalidDataError, match="needs shape"):
            burst.run([1.0], [1])
        assert np.shares_memory(burst.run([5.0], [1, 2])[0], out.array) and out.array[1] == 5


def test_a_dead_worker_or_a_close_wakes_the_caller(daemon, client):
    with (
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        stuck_burst(client, timeout_ms=None) as burst,
    ):
        running = thread.submit(burst.run, 2)
        until(lambda: burst.inputs[0].array == 2)
        worker_of(daemon).kill()
        assert isinstance(running.exception(), trilane.OperationFailedError)
        os.eventfd_read(burst.free_fd)
        waiting = thread.submit(burst.wait)
        until(lambda: select.select([burst.free_fd], [], [], 0)[0], "wait has opened it again")
        worker_of(daemon).kill()
        assert isinstance(waiting.exception(), trilane.OperationFailedError)
        assert burst.run(0)[0] == 0
        running = thread.submit(burst.run, 1)
        until(lambda: burst.inputs[0].array == 1)
        burst.close()
        assert isinstance(running.exception(), trilane.InvalidArgumentError)


def test_it_notices_a_dead_daemon_and_works_again_once_that_is_back(serve):
    daemon = serve(cores=2)
    burst = devices.load(daemon.connect(), "add", "core").burst()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(burst.wait)
        daemon.kill()
        assert isinstance(waiting.exception(), trilane.UnavailableError)
    daemon.start()
    assert burst.run(X)[0][0] == 1
    daemon.settings["drain_ms"] = 600_000
    daemon.kill()
    daemon.start()
    burst.run(X)
    daemon.process.terminate()
    assert daemon.process.wait(30) == 0


def test_a_dead_owner_or_a_forgotten_burst_gives_the_core_back(serve, files):
    daemon = serve(cores=2)
    before = at_rest(daemon)
    code = """
        client = trilane.connect(sys.argv[1])
        model = client.load(sys.argv[2])
        model.burst()
        while client.stats()["bursts"]: pass
        burst = model.burst(notimode="polling")
        print("open"), input()
    """
    with script(code, daemon.address, files / "add.onnx") as app:
        assert next_line(app) == "open"
    assert at_rest(daemon) == before


def test_doorbells_that_are_none_fail_their_request_only(daemon, work):
    with RawClient(daemon.address) as raw:
        raw.set_up(models.add())
        raw.order([*raw.submission(1, 1, INPUTS, OUTPUTS, HIGH), 0, [1, 1, 1, False]])
        _, _, status, (_, message), *_ = raw.receive()
    assert status == FAILED and "eventfds" in message
    assert work.run(*QUICK, priority="high")[0].shape == (4,)


async def test_with_asyncio(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        stuck = await client.model("stuck", timeout_ms=None)
        async with stuck.burst(*[await client.buffer((), np.int64) for _ in range(2)]) as burst:
            assert (await burst.run(0))[0] == 0 and await burst.wait(1) is None
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(burst.run(1), 0.05)
            assert (await client.stats())["bursts"] == []
            assert (await burst.run(0))[0] == 0


async def test_a_cancelled_close_still_gives_the_core_back(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        stuck = await client.model("stuck", timeout_ms=None)
        burst = await stuck.burst(*[await client.buffer((), np.int64) for _ in range(2)])
        worker = worker_of(daemon)
        burst.inputs[0].array[...] = 1
        until(lambda: worker.status() == psutil.STATUS_SLEEPING)
        switches = worker.num_ctx_switches().voluntary
        os.eventfd_write(burst.ring_fd, 1)
        until(lambda: worker.num_ctx_switches().voluntary > switches, "the worker is in its run")
        closing = asyncio.create_task(burst.close())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        assert closing.cancelled()
        until(lambda: not daemon.stats()["bursts"])
