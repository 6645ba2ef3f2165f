"""Installed models that yield their results, and that have checkpoints."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trilane
from tests.support import models, pipelines
from tests.support.waiting import until
from trilane.clients.transport import dialing
from trilane.scheduler.frontend.generators import MAX_UNREAD

MODELS = pipelines.installed(
    "double", "count", "words", "paced", "exclusive", "doubling", "streamer", "stubborn"
)
SETTINGS = {"model": MODELS}
ENDLESS = 10**9


@pytest.fixture
def use(client):
    return lambda name, **options: client.model(name, **{"timeout_ms": None, **options})


def waiting(daemon, count=1):
    def find():
        rows = [worker for worker in daemon.stats()["workers"] if worker["state"] == "waiting"]
        return len(rows) == count and rows

    return until(find, "the generators wait for their readers")


def pids(daemon):
    return {worker["pid"] for worker in daemon.settled()["workers"]}


def test_each_yield_is_a_result_with_the_declared_names_and_types(use):
    results = list(use("words").generate(["ab cdé f"]))
    assert [(r["word"].item(), r["length"]) for r in results] == [("ab", 2), ("cdé", 3), ("f", 1)]
    assert results[0]["length"].dtype == np.float32
    assert list(use("words").generate([""])) == []


def test_a_generator_may_make_calls(use):
    rows = np.arange(60.0).reshape(30, 2)
    assert np.array_equal([result[0] for result in use("doubling").generate(rows)], 2 * rows)


def test_any_other_model_gives_one_result_and_a_generator_cannot_be_run(use, add):
    (result,) = add.generate(models.X)
    assert np.array_equal(result[0], add.run(models.X)[0])
    with pytest.raises(trilane.InvalidArgumentError, match=r"model\.generate"):
        use("words").run(["a"])
    with pytest.raises(trilane.InvalidDataError, match="takes 1 input"):
        use("words").generate()


def test_an_error_comes_after_the_results_before_it(use, tmp_path):
    results = use("count").generate(-3, 1, [str(tmp_path)])
    until((tmp_path / "closed").exists, "it has failed")
    assert [next(results)[0].item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(trilane.InvalidDataError, match="run out"):
        next(results)
    assert list(results) == []


@pytest.mark.parametrize(("size", "ahead"), [(1, MAX_UNREAD), (2**21, 2)])
def test_a_slow_reader_holds_back_its_producer_which_holds_no_core(
    daemon, use, tmp_path, size, ahead
):
    results = use("count", priority="high").generate(20, size, [str(tmp_path)])
    (worker,) = waiting(daemon)
    assert worker["core"] is None
    assert use("double", priority="low").run(np.ones(1))[0] == 2
    assert len((tmp_path / "made").read_text()) == ahead
    assert [result[0][-1] for result in results] == list(range(20))


def test_generators_of_one_core_can_be_read_in_turn(use, tmp_path):
    streams = [use("count").generate(30, 1, [str(tmp_path)]) for _ in range(4)]
    for number, results in enumerate(zip(*streams, strict=True)):
        assert [result[0].item() for result in results] == [number] * 4


def test_threads_that_share_an_iterator_get_each_result_once(use):
    pauses = 0.002 + np.arange(50) / 10**6
    results = use("paced").generate(pauses)
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(list, [results] * 4)
    assert sorted(result[0] for share in shares for result in share) == pauses.tolist()


async def test_tasks_that_share_an_iterator_get_each_result_once(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        results = (await client.model("words", timeout_ms=None)).generate(["a b c"])
        got = await asyncio.gather(*(anext(results, None) for _ in range(5)))
    assert sorted(result[0].item() for result in got if result) == ["a", "b", "c"]


@pytest.mark.parametrize(("priority", "closes"), [("mid", False), ("high", False), ("mid", True)])
def test_a_generator_that_holds_a_lock_goes_on_beside_one_that_blocks_on_it(
    daemon, use, tmp_path, priority, closes
):
    exclusive, path = use("exclusive"), [str(tmp_path / "lock")]
    holder = exclusive.generate(path, 30)
    waiting(daemon)
    blocked = exclusive.generate(path, 1, priority=priority)
    until(lambda: any(w["request"] and w["core"] is not None for w in daemon.stats()["workers"]))
    if closes:
        holder.close()
    assert [len(list(results)) for results in (holder, blocked)] == [0 if closes else 30, 1]


def test_the_timeout_is_for_each_result(use):
    paced = use("paced")
    list(paced.generate([0.0]))
    assert len(list(paced.generate([0.2] * 7, timeout_ms=1000))) == 7
    results = paced.generate([0, 1000], timeout_ms=1000)
    next(results)
    with pytest.raises(trilane.RequestTimeoutError, match="1000 ms for a result"):
        next(results)


def test_no_timeout_runs_while_the_reader_is_behind(daemon, monkeypatch, tmp_path):
    monkeypatch.setattr(dialing, "PATIENCE_S", 1)
    client = daemon.connect()
    count = client.model("count", timeout_ms=None)
    list(count.generate(1, 1, [str(tmp_path)]))
    results = count.generate(20, 1, [str(tmp_path)], timeout_ms=500)
    waiting(daemon)
    with pytest.raises(trilane.RequestTimeoutError):  # This lasts for two looks of the watchdog.
        client.model("paced").generate([1000], timeout_ms=2800).__next__()
    assert len(list(results)) == 20


@pytest.mark.parametrize("name", ["count", "streamer"])
@pytest.mark.parametrize("how", ["close", "drop", "leave"])
def test_closing_stops_the_function_and_keeps_its_worker(daemon, tmp_path, name, how):
    client = daemon.connect()
    inputs = [ENDLESS, 1] * (name == "count") + [[str(tmp_path)]]
    results = client.model(name, timeout_ms=None).generate(*inputs)
    pid = int(next(results)[-1])
    if how == "close":
        results.close()
        assert list(results) == []
    elif how == "drop":
        del results
    else:
        client.close()
    until((tmp_path / "closed").exists, "the function has been unwound")
    assert pid in pids(daemon)


def test_a_dead_worker_ends_the_results_with_an_error(daemon, use, tmp_path):
    results = use("count").generate(ENDLESS, 1, [str(tmp_path)])
    os.kill(waiting(daemon)[0]["pid"], signal.SIGKILL)
    with pytest.raises(trilane.OperationFailedError, match="was killed"):
        list(results)


def test_a_dead_daemon_ends_them_too(serve, tmp_path):
    daemon = serve(model=MODELS)
    results = daemon.connect().model("count").generate(ENDLESS, 1, [str(tmp_path)], timeout_ms=None)
    next(results)
    daemon.kill()
    with pytest.raises(trilane.UnavailableError):
        list(results)


def test_open_generators_have_limits_for_each_priority(serve, tmp_path):
    daemon = serve(model=MODELS, max_generators=2, max_client_generators=1)
    first, second, third = (daemon.connect().model("count", timeout_ms=None) for _ in range(3))
    inputs = ENDLESS, 1, [str(tmp_path)]
    held = [model.generate(*inputs) for model in (first, second)]
    waiting(daemon, 2)
    for model, limit in ((first, "max_client_generators"), (third, "max_generators")):
        with pytest.raises(trilane.ResourceExhaustedError, match=limit):
            next(model.generate(*inputs))
    assert next(third.generate(*inputs, priority="high"))[0] == 0
    held.pop().close()
    assert next(third.generate(*inputs))[0] == 0


async def test_asyncio_reads_closes_and_cancels(daemon, tmp_path):
    async with trilane.aio.connect(daemon.address) as client:
        count, paced = [await client.model(name, timeout_ms=None) for name in ("count", "paced")]
        numbers = [r[0].item() async for r in count.generate(30, 1, [str(tmp_path)])]
        assert numbers == list(range(30))
        async with count.generate(ENDLESS, 1, [str(tmp_path)]) as results:
            await anext(results)
        assert (await client.stats())["totals"]["open"] == 0
        results = paced.generate([0, 1000])
        await anext(results)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.01)
        assert (await client.stats())["totals"]["open"] == 0


def start_stubborn(model, folder, catches=False, **options):
    job = model.submit([str(folder)], catches, **options)
    until((folder / "began").exists, "it has begun")
    return job


@pytest.mark.parametrize("suspended", [False, True])
def test_a_function_whose_checkpoints_are_far_apart_keeps_its_worker(
    daemon, use, work, tmp_path, suspended
):
    stubborn = use("stubborn")
    job = start_stubborn(stubborn, tmp_path)
    pid = daemon.worker_of(job)["pid"]
    urgent = daemon.start_endless(work, priority="high") if suspended else None
    assert job.cancel()
    if urgent:
        assert not (tmp_path / "unwound").exists()
        urgent.cancel()
    until((tmp_path / "unwound").exists, "it has reached its checkpoint")
    (tmp_path / "end").touch()
    assert stubborn.run([str(tmp_path)], False)[0] == pid


def test_a_function_that_goes_on_after_its_outcome_writes_nothing(daemon, client, use, tmp_path):
    out = client.buffer((), np.int64)
    job = start_stubborn(use("stubborn"), tmp_path, True, out=[out])
    assert job.cancel()
    (tmp_path / "end").touch()
    daemon.settled()
    assert out.array == 0


def test_a_function_that_never_ends_still_loses_its_worker(daemon, use, tmp_path):
    job = start_stubborn(use("stubborn"), tmp_path, True)
    pid = daemon.worker_of(job)["pid"]
    assert job.cancel()
    assert pid not in pids(daemon)
