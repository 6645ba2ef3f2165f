"""The pool of shared memory behind plain arrays."""

import numpy as np
import psutil
import pytest

import trilane
from tests.support import models
from tests.support.daemon import memfds
from tests.support.models import QUICK, X
from tests.support.waiting import until
from trilane.clients.memory.pool import LITTLE_BYTES, MAX_IDLE_BYTES, block_size_for


def held_bytes(client):
    app = next(app for app in client.stats()["apps"] if app["status"] in ("pending", "started"))
    return app["allocated_bytes"] - app["freed_bytes"]


def test_memory_is_reused_and_what_is_idle_is_bounded(client):
    add = client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    for _ in range(2):
        add.run(X)
    before = client.stats()["apps"][0]["allocated_bytes"]
    for _ in range(200):
        add.run(X)
    assert client.stats()["apps"][0]["allocated_bytes"] == before
    for size in range(1_000_000, 4_000_000, 200_000):
        add.run(np.zeros(size, np.float32))
    until(lambda: held_bytes(client) <= MAX_IDLE_BYTES)


def test_the_block_that_a_loop_reuses_keeps_no_larger_request_out(serve):
    client = serve(max_client_memory_mb=4).connect()
    add = client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    add.run(X)
    assert add.run(np.zeros(2**18, np.float32))[0].all()
    add.run(X)
    add.trim()
    until(lambda: held_bytes(client) == 0)


def test_a_long_queue_of_large_requests_needs_few_descriptors(daemon, client, work):
    add = client.load(models.add(shape=[50_000]), device="core", timeout_ms=None)
    blocker = daemon.start_endless(work)
    jobs = [add.submit(np.full(50_000, i, np.float32)) for i in range(500)]
    until(lambda: daemon.stats()["queues"]["mid"] == 500)
    assert memfds(daemon.processes()[0]).count("trilane-request") < 16
    blocker.cancel()
    assert all((job.result()[0] == i + 1).all() for i, job in enumerate(jobs))
    assert isinstance(work.run(*QUICK), trilane.Result)


@pytest.mark.parametrize("size", [0, 1, 256, 257, 5000, 602_112, 2**30 + 1])
def test_a_block_is_aligned_and_wastes_little(size):
    block = block_size_for(size)
    assert block % 256 == 0 and max(size, 1) <= block <= max(size * 1.25, size + 256)


@pytest.mark.parametrize("afterwards", ["nothing", "small requests"])
def test_a_large_block_goes_back_by_itself(daemon, client, monkeypatch, afterwards):
    monkeypatch.setattr("trilane.clients.memory.pool._SWEEP_EVERY_S", 0.05)
    add = client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    assert (add.run(np.ones(2**22, np.float32))[0] == 2).all()

    def is_back():
        assert afterwards == "nothing" or add.run(X)[0][0] == 1
        return held_bytes(client) <= LITTLE_BYTES

    until(is_back)
    blocks = [m for m in psutil.Process().memory_maps(grouped=False) if "trilane-request" in m.path]
    assert sum(block.size for block in blocks) <= LITTLE_BYTES


def test_a_request_may_take_a_block_that_is_being_freed(client, monkeypatch):
    monkeypatch.setattr("trilane.clients.memory.pool._SWEEP_EVERY_S", 0)
    monkeypatch.setattr("trilane.clients.memory.pool._UNMAPPED_AT_ONCE", 2**16)
    add = client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    for number in range(30):
        assert (add.run(np.full(2**21, number, np.float32))[0] == number + 1).all()


def test_a_trickle_does_not_keep_the_memory_of_a_long_queue(daemon, client, work):
    add = client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    add.run(frame := np.zeros(2**18, np.float32))
    blocker = daemon.start_endless(work)
    jobs = [add.submit(frame) for _ in range(100)]
    blocker.cancel()
    assert all(job.result() for job in jobs)
    until(lambda: add.run(frame) and held_bytes(client) <= MAX_IDLE_BYTES)
