"""Inputs that take long to copy: a timeout or a cancellation ends the copy."""

import asyncio
import concurrent.futures
import itertools
import threading
import types

import numpy as np
import psutil
import pytest

import trilane
import trilane.aio
from tests.support import models
from tests.support.waiting import PATIENCE_S
from trilane import InvalidDataError, RequestStatus, RequestTimeoutError
from trilane.clients.memory.placement import PIECE_ELEMENTS
from trilane.clients.requests import copying

SHAPE = 2**14, 2**14
# Each is 1 GiB once it is copied, but takes no memory before.
LARGE = {
    "plain": np.zeros(SHAPE, np.float32),
    "transposed": np.zeros(SHAPE, np.float32).T,
    "cast": np.broadcast_to(np.float64(1), SHAPE),
    "narrowed": np.broadcast_to(np.int64(1), SHAPE),
}
CALLS = {
    "run": lambda model, x: model.run(x),
    "submit": lambda model, x: model.submit(x).result(),
    "map": lambda model, x: next(model.map([x], timeout_ms=model.timeout_ms)),
    "stream": lambda model, x: model.stream().push(x).result(),
}


def add_for(x):
    return models.add(shape=[None] * x.ndim, dtype=np.int32 if x.dtype.kind == "i" else np.float32)


def copied_bytes():
    maps = psutil.Process().memory_maps()
    return sum(mapping.rss for mapping in maps if "trilane-request" in mapping.path)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", LARGE)
def test_the_copy_stops_at_the_deadline(daemon, client, call, kind):
    add = client.load(add_for(LARGE[kind]), device="core", timeout_ms=2)
    before = daemon.stats()["totals"]["submitted"]
    with pytest.raises(RequestTimeoutError, match=r"timeout of 2 ms while .* were being copied"):
        CALLS[call](add, LARGE[kind])
    assert copied_bytes() < 2**29 and daemon.stats()["totals"]["submitted"] == before
    assert add.run(np.ones((1, 1), LARGE[kind].dtype), timeout_ms=None)[0] == 2


def test_the_job_has_timed_out_and_map_says_so_before_it_takes_more_items(client):
    x, taken = LARGE["plain"], itertools.count()
    add = client.load(add_for(x), device="core", timeout_ms=2)
    assert add.submit(x).status is RequestStatus.TIMED_OUT
    results = add.map((x for _ in taken), timeout_ms=2, return_exceptions=True)
    assert isinstance(next(results), RequestTimeoutError) and next(taken) == 1


def test_a_bursts_copy_stops_too(serve):
    client, x = serve(cores=2).connect(), LARGE["cast"]
    add = client.load(add_for(x), device="core", timeout_ms=2)
    with add.burst(*([client.buffer(SHAPE, "f")] for _ in range(2))) as burst:
        with pytest.raises(RequestTimeoutError, match="still being copied"):
            burst.run(x)
        assert burst.inputs[0].array[-1, -1] == 0


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", [(PIECE_ELEMENTS + 1,), (2, 1, PIECE_ELEMENTS + 3), (3001, 701)])
def test_the_pieces_make_the_whole_and_each_is_checked(client, call, shape):
    x = np.random.default_rng(0).integers(0, 1000, shape[::-1]).T
    add = client.load(add_for(x), device="core", timeout_ms=None)
    assert np.array_equal(CALLS[call](add, x)[0], x + 1)
    x.flat[-1] = 2**40
    with pytest.raises(InvalidDataError, match="do not fit"):
        (add.submit if call == "submit" else lambda x: CALLS[call](add, x))(x)


@pytest.fixture
def pieces(monkeypatch):
    """Counts the pieces that are copied, and holds the first until ``go`` is set."""
    state = types.SimpleNamespace(count=0, began=threading.Event(), go=threading.Event())

    def held(*_):
        state.count += 1
        state.began.set()
        state.go.wait(PATIENCE_S)

    monkeypatch.setattr(copying, "check_range", held)
    return state


AWAITED = {
    "run": lambda model, x: model.run(x),
    "map": lambda model, x: anext(model.map([x], timeout_ms=model.timeout_ms)),
    "stream": lambda model, x: pushed(model.stream(), x),
}


async def pushed(stream, x):
    return await (await stream.push(x))


@pytest.mark.parametrize("call", AWAITED)
async def test_cancelling_a_task_stops_its_copy(daemon, pieces, call):
    async with trilane.aio.connect(daemon.address) as client:
        add = await client.load(add_for(LARGE["plain"]), device="core", timeout_ms=None)
        before = daemon.stats()["totals"]["submitted"]
        task = asyncio.ensure_future(AWAITED[call](add, LARGE["plain"]))
        assert await asyncio.to_thread(pieces.began.wait, PATIENCE_S)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        pieces.go.set()
        await asyncio.wait([task])
        assert task.cancelled() and pieces.count == 1
        assert daemon.stats()["totals"]["submitted"] == before


@pytest.mark.parametrize("call", AWAITED)
@pytest.mark.parametrize("threads", ["free", "busy"])
async def test_a_task_hears_of_its_timeout_even_if_no_thread_is_free(daemon, call, threads):
    executor, release = concurrent.futures.ThreadPoolExecutor(1), threading.Event()
    asyncio.get_running_loop().set_default_executor(executor)
    async with trilane.aio.connect(daemon.address) as client:
        add = await client.load(add_for(LARGE["plain"]), device="core", timeout_ms=2)
        occupant = executor.submit(release.wait, PATIENCE_S if threads == "busy" else 0)
        with pytest.raises(RequestTimeoutError, match="were being copied"):
            await AWAITED[call](add, LARGE["plain"])
        assert threads == "free" or not occupant.done()
        release.set()
