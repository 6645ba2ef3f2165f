"""The pool of shared memory behind plain arrays."""

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.daemon import memfds
from tests.support.models import QUICK, X
from tests.support.waiting import until
from trilane.clients.memory.pool import MAX_IDLE_BYTES, block_size_for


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
