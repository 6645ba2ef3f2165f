import asyncio
import concurrent.futures
import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.models import ENDLESS, QUICK, X
from tests.support.waiting import PATIENCE_S, until
from trilane import RequestStatus as Status


@pytest.fixture
async def client(daemon):
    async with trilane.aio.connect(daemon.address, name="aio") as client:
        yield client


@pytest.fixture
async def add(client):
    return await client.load(models.add(shape=[None]), device="core", timeout_ms=None)


@pytest.fixture
async def work(client):
    return await client.load(models.work(), device="core", timeout_ms=None)


async def open_requests(client, count):
    async with asyncio.timeout(PATIENCE_S):
        while (await client.stats())["totals"]["open"] != count:
            pass


async def test_max_batch_joins_the_requests_of_many_tasks(serve, tmp_path):
    (file := tmp_path / "rows.onnx").write_bytes(models.add(shape=[None]))
    daemon = serve(cores=1, model=f"rows={file}")
    work = daemon.connect().load(models.work(), device="core")
    async with trilane.aio.connect(daemon.address) as client:
        for model in (
            await client.load(file, max_batch=8),
            await client.model("rows", max_batch=8),
        ):
            blocker = daemon.start_endless(work, priority="high")
            results = asyncio.gather(*(model.run(X + i, timeout_ms=None) for i in range(3)))
            await open_requests(client, 4)
            assert blocker.cancel()
            assert [(r[0][0], r.batch_size) for r in await results] == [(1, 2), (2, 2), (3, 1)]


@pytest.mark.parametrize("notimode", ["interrupt", "polling"])
async def test_many_tasks_get_their_own_answers(add, notimode):
    results = await asyncio.gather(*(add.run(X + i, notimode=notimode) for i in range(100)))
    assert [result[0][0] for result in results] == list(range(1, 101))


async def test_high_preempts_low_while_the_loop_runs(client, add, work):
    low = work.submit(*ENDLESS, priority="low", tag=7)
    while low.status is not Status.RUNNING:
        await asyncio.sleep(0)
    result = await add.run(X, priority="HIGH")
    assert result.priority is trilane.Priority.HIGH and not low.done() and low.tag == 7
    with pytest.raises(asyncio.InvalidStateError):
        low.result()
    assert await low.cancel() and low.status is Status.CANCELLED
    with pytest.raises(concurrent.futures.CancelledError):
        await low


async def test_cancelling_a_task_cancels_its_request_before_it_ends(client, work):
    task = asyncio.create_task(work.run(*ENDLESS))
    await open_requests(client, 1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await client.stats())["totals"]["open"] == 0


async def test_a_task_cancelled_while_its_input_is_copied_leaves_no_request(
    daemon, client, add, work
):
    blocker = work.submit(*ENDLESS)
    task = asyncio.create_task(add.run(np.ones(2**23, np.float32)))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await client.stats())["totals"]["open"] == 1
    await blocker.cancel()


async def test_cancelling_a_load_leaves_no_model(daemon, client):
    task = asyncio.create_task(client.load(models.work(3000), device="core"))
    while not (await client.stats())["models"]:
        assert not task.done()
    task.cancel()
    async with asyncio.timeout(PATIENCE_S):
        while (await client.stats())["models"]:
            pass


async def test_errors_are_those_of_the_blocking_client(client, work):
    with pytest.raises(trilane.RequestTimeoutError):
        await work.run(*ENDLESS, timeout_ms=20)
    with pytest.raises(trilane.InvalidDataError):
        work.submit(X)
    with pytest.raises(trilane.InvalidModelError):
        await client.load(b"<html></html>")
    with pytest.raises(trilane.UnavailableError, match="trilane serve"):
        await trilane.aio.connect(client.address + "-not")


async def test_a_callback_runs_on_the_loop(add):
    heard = asyncio.Queue()
    job = add.submit(X, callback=lambda job: heard.put_nowait((job, threading.current_thread())))
    assert await heard.get() == (job, threading.current_thread())
    assert job.result()[0][0] == 1 and job.exception() is None


async def test_buffers(client, add):
    source, target = await client.buffer(4, np.float32), await client.buffer(4, np.float32)
    source.array[:] = X
    await add.run(source, out=[target])
    assert target.array.tolist() == [1, 2, 3, 4]


async def test_map_takes_plain_and_async_sources(add):
    async def source():
        for i in range(30):
            yield np.full(2**19 if i % 7 == 0 else 2, i, np.float32)

    assert [result[0][0] async for result in add.map(source())] == list(range(1, 31))
    kinds = [type(result) async for result in add.map([X, "bad"], return_exceptions=True)]
    assert kinds == [trilane.Result, trilane.InvalidDataError]


async def test_closing_a_map_cancels_what_is_open(client, work):
    async with contextlib.aclosing(work.map([QUICK, ENDLESS, ENDLESS])) as results:
        await anext(results)
    assert (await client.stats())["totals"]["open"] == 0


@pytest.mark.daemon
async def test_embedded_and_map_under_overload():
    async with trilane.aio.embedded(cores=1, max_client_requests=1) as client:
        async with await client.load(models.add(), device="core") as model:
            assert [r[0][0] async for r in model.map(X + i for i in range(20))] == [*range(1, 21)]
        address = client.address
    with pytest.raises(trilane.UnavailableError):
        trilane.connect(address)


async def test_a_stream_and_a_callback_keep_no_result_and_no_model_alive(daemon):
    gc.disable()
    try:
        async with trilane.aio.connect(daemon.address) as client:
            model, called = await client.load(models.add(), device="core"), asyncio.Event()
            async with model.stream(callback=lambda _: called.set()) as stream:
                job = await stream.push(X)
            await called.wait()
            reference = weakref.ref(job)
            del model, stream, job
            await asyncio.to_thread(until, lambda: not reference() and not daemon.stats()["models"])
    finally:
        gc.enable()
