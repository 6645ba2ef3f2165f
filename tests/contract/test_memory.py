"""Memory comes back by itself, loading takes little of it, and a shortage hurts one request."""

import contextlib
import os
import resource
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import trilane
from tests.support import devices, memory, models
from tests.support.daemon import memfds
from tests.support.memory import MIB, private_bytes
from tests.support.models import X
from tests.support.waiting import until

ROOT = Path(__file__).resolve().parents[2]
PLUGIN = {"backend": ["tests.support.memory:Hoarding"], "import_path": ROOT}


def pids(daemon, lane="mid"):
    return [row["pid"] for row in daemon.settled()["workers"] if row["priority"] == lane]


def total(workers):
    return sum(map(private_bytes, workers))


def test_memory_comes_back_on_every_device_whether_or_not_small_requests_go_on(serve):
    daemon = serve(model=["cycles=tests.support.memory:in_cycles"], low_yields=False, **PLUGIN)
    client, lanes = daemon.connect(), ["low", "mid"]
    cases = [(client.load(b"a", device="hoarding", warm=lanes), np.int64(0), np.int64(64))]
    for device in devices.ENGINES:
        model = client.load(memory.convolutions(device), device=device, warm=lanes)
        side = 336 if device == "core" else 512  # The core keeps nothing of a larger one.
        cases.append((model, memory.picture(device, 8), memory.picture(device, side)))
    cases.append((client.model("cycles", warm=lanes), np.int64(0), np.int64(64)))
    for lane in lanes:
        for model, small, _ in cases:
            model.run(small, priority=lane, timeout_ms=None)
    workers = {lane: pids(daemon, lane) for lane in lanes}
    before = {lane: total(workers[lane]) for lane in lanes}
    for lane in lanes:
        results = [m.run(large, priority=lane, timeout_ms=None)[0] for m, _, large in cases]
        assert total(workers[lane]) > before[lane] + 32 * MIB

    def is_back():
        for model, small, _ in cases:
            model.run(small, priority="mid", timeout_ms=None)
        return all(total(workers[lane]) < before[lane] + 14 * MIB for lane in lanes)

    until(is_back)
    assert workers == {lane: pids(daemon, lane) for lane in lanes}
    for (model, _, large), expected in zip(cases[1:], results[1:], strict=True):
        np.testing.assert_array_equal(model.run(large, timeout_ms=None)[0], expected)


def test_a_steady_stream_and_a_small_model_keep_their_memory(serve):
    client = serve(**PLUGIN).connect()
    steady, small, once = (
        client.load(name, device="hoarding", timeout_ms=None) for name in (b"a", b"b", b"c")
    )
    small.run(np.int64(8))
    steady.run(np.int64(64))
    once.run(np.int64(64))

    def once_is_trimmed():
        assert steady.run(np.int64(64))[0] == 0
        return once.run(np.int64(0))[0] == 1

    until(once_is_trimmed)
    assert small.run(np.int64(8))[0] == 0


def test_memory_comes_back_during_a_burst(serve):
    model = serve(cores=2, **PLUGIN).connect().load(b"a", device="hoarding", priority="high")
    with model.burst() as burst:
        burst.run(np.int64(64))
        until(lambda: burst.run(np.int64(0))[0] == 1)


@pytest.mark.parametrize("device", ["core", "onnxruntime"])
@pytest.mark.parametrize(
    ("operator", "layers", "external"), [("MatMul", 1, False), ("Gemm", 16, True)]
)
def test_loading_takes_under_three_times_the_weights(
    serve, tmp_path, device, operator, layers, external
):
    path, x, y = memory.write_layers(tmp_path, 272, layers, operator=operator, external=external)
    daemon = serve(cache_mb=0)
    client = daemon.connect()
    with memory.watching_growth(daemon) as growth:
        model = client.load(path, device=device, warm=["mid", "high"], timeout_ms=None)
        daemon.settled()
        np.testing.assert_allclose(model.run(x)[0], y, atol=1e-3)
    assert 272 * MIB < max(growth) < 3 * 272 * MIB


def test_a_request_is_answered_before_closed_buffers_are_unmapped(serve):
    """The worker is stopped, so that it finds the request queued behind the buffers."""
    daemon = serve()
    client = daemon.connect()
    add = client.load(models.add(shape=[None]), timeout_ms=None)
    buffers = [client.buffer([64 * MIB], np.float32) for _ in range(2)]
    add.run(buffers[0], out=buffers[1:])
    add.run(X)
    worker = psutil.Process(*pids(daemon))
    worker.suspend()
    while buffers:
        buffers.pop().close()
    job = add.submit(X)
    daemon.worker_of(job)
    held = []
    job.add_done_callback(lambda _: held.append(worker.memory_info().shared))
    worker.resume()
    assert until(lambda: held)[0] > 128 * MIB
    until(lambda: worker.memory_info().shared < 128 * MIB)


def test_the_broker_frees_large_memory_on_a_thread_that_yields(serve):
    daemon = serve()
    client, broker = daemon.connect(), psutil.Process(daemon.process.pid)

    def frees_idly():
        buffer = client.buffer([128 * MIB], np.uint8)
        buffer.array[:] = 1
        daemon.stats()
        buffer.close()
        watch_until = time.monotonic() + 0.1
        while time.monotonic() < watch_until:
            for thread in map(int, os.listdir(f"/proc/{broker.pid}/task")):
                with contextlib.suppress(ProcessLookupError):
                    if os.sched_getscheduler(thread) == os.SCHED_IDLE:
                        return True
        return False

    until(frees_idly)


@pytest.mark.parametrize("device", devices.ENGINES)
def test_a_closed_models_image_is_let_go(serve, device):
    daemon = serve(cache_mb=0)
    model = devices.load(daemon.connect(), "add", device)
    model.run(X)
    model.close()
    until(lambda: not any("trilane-image" in memfds(p) for p in daemon.processes()))


def limit_address_space(daemon, room):
    """Do as ``ulimit -v`` does to each MID worker, and leave it so many bytes."""
    workers = list(map(psutil.Process, pids(daemon)))
    for worker in workers:
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + room,) * 2)
    return workers


@pytest.mark.parametrize("device", devices.ENGINES)
def test_under_a_limit_on_address_space_only_the_oversized_request_fails(serve, device):
    daemon = serve()
    source = memory.convolutions(device)
    mine, yours = (daemon.connect().load(source, device=device, timeout_ms=None) for _ in "ab")
    expected = yours.run(memory.picture(device, 8))[0]
    workers = limit_address_space(daemon, 400 * MIB)
    before = sum(worker.memory_info().vms for worker in workers)
    for side in (1536, 4096):
        with pytest.raises(trilane.ResourceExhaustedError):
            mine.run(memory.picture(device, side))
        np.testing.assert_array_equal(yours.run(memory.picture(device, 8))[0], expected)
        assert sum(worker.memory_info().vms for worker in workers) < before + 128 * MIB
        yours.run(memory.picture(device, 256))
    assert list(map(psutil.Process, pids(daemon))) == workers


def test_a_buffer_that_cannot_be_mapped_is_a_lack_of_resources(serve):
    daemon = serve()
    client = daemon.connect()
    add = client.load(models.add(shape=[None]), timeout_ms=None)
    limit_address_space(daemon, 100 * MIB)
    with pytest.raises(trilane.ResourceExhaustedError, match=r"refused to map 256\.0 MiB"):
        add.run(client.buffer([64 * MIB], np.float32))
    np.testing.assert_array_equal(add.run(X)[0], X + 1)


def test_a_worker_that_has_leaked_its_address_space_is_replaced(serve):
    daemon = serve(**devices.installing("leak"))
    leak = daemon.connect().model("leak", timeout_ms=None)
    limit_address_space(daemon, 400 * MIB)
    with pytest.raises(trilane.ResourceExhaustedError):
        leak.run(np.array(1))
    assert leak.run(np.array(0))[0].shape == (1,)
