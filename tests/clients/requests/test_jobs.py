"""Jobs, callbacks, ``map`` and threads."""

import concurrent.futures
import gc
import itertools
import logging
import queue
import threading
import weakref

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.models import ENDLESS, QUICK, X
from tests.support.waiting import PATIENCE_S, until
from trilane import RequestStatus as Status


def test_a_job_is_a_future_that_wait_understands(daemon, work):
    endless = daemon.start_endless(work)
    queued = work.submit(*QUICK, tag="mine")
    assert isinstance(queued, concurrent.futures.Future) and queued.tag == "mine"
    assert endless.running() and not queued.running()
    with pytest.raises(TimeoutError):
        queued.result(timeout=0.01)
    endless.cancel()
    assert concurrent.futures.wait([endless, queued], PATIENCE_S).done == {endless, queued}
    assert queued.status is Status.FINISHED and queued.result().id == queued.id


def test_callbacks_run_once_for_any_outcome_and_never_on_the_callers_thread(daemon, work):
    heard = queue.SimpleQueue()

    def note(job):
        heard.put((job.tag, job.status, threading.current_thread()))

    work.submit(*QUICK, callback=note, tag="finished").result()
    work.submit(*ENDLESS, callback=note, tag="timed_out", timeout_ms=1).exception()
    work.submit(*ENDLESS, callback=note, tag="cancelled").cancel()
    work.submit(X, [5, 5], callback=note, tag="failed").exception()
    notes = [heard.get(timeout=PATIENCE_S) for _ in range(4)]
    assert [tag for tag, _, _ in notes] == [status.name.lower() for _, status, _ in notes]
    assert len({thread for _, _, thread in notes} - {threading.current_thread()}) == 1
    assert heard.empty()


def test_a_callback_may_block_raise_or_call_back_in(add, caplog):
    release, heard = threading.Event(), queue.SimpleQueue()
    add.submit(X, callback=lambda _: release.wait(PATIENCE_S))
    add.submit(X, callback=lambda _: 1 / 0)
    add.submit(X, callback=lambda job: heard.put(add.run(job.result()[0])))
    add.submit(X, callback=lambda job: heard.put(add.submit(job.result()[0]).result()))
    assert add.submit(X).result(PATIENCE_S)[0][0] == 1 and heard.empty()
    release.set()
    assert [heard.get(timeout=PATIENCE_S)[0][0] for _ in range(2)] == [2, 2]
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert record.exc_info[0] is ZeroDivisionError


def test_a_done_callback_added_later_delays_no_result(daemon, add, work):
    blocker, heard = daemon.start_endless(work), queue.SimpleQueue()
    first, second = add.submit(X), add.submit(X)
    first.add_done_callback(lambda _: heard.put(second.result(PATIENCE_S)))
    blocker.cancel()
    assert heard.get(timeout=PATIENCE_S).id == second.id


def test_closing_the_client_cancels_what_is_open_and_runs_its_callbacks(daemon, client, work):
    heard = []
    jobs = [daemon.start_endless(work), work.submit(*QUICK, callback=heard.append)]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(work.run, *QUICK)
        until(lambda: daemon.stats()["queues"]["mid"] == 2)
        client.close()
        assert all(job.cancelled() for job in jobs) and heard == jobs[1:]
        assert isinstance(blocked.exception(PATIENCE_S), concurrent.futures.CancelledError)
    assert daemon.stats()["totals"]["open"] == 0
    with pytest.raises(trilane.UnavailableError, match="closed"):
        work.submit(*QUICK)


def test_many_threads_share_one_client(add):
    def hammer(seed):
        return all(
            (add.run(X + seed * 1000 + i)[0] == X + seed * 1000 + i + 1).all() for i in range(100)
        )

    with concurrent.futures.ThreadPoolExecutor(24) as threads:
        assert all(threads.map(hammer, range(24)))


def test_map_is_lazy_and_in_order(client):
    model = client.load(models.sum_and_difference(), device="core")
    taken = itertools.count()

    def items():
        while True:
            a = np.full(1, next(taken), np.float32)
            yield (a, a) if a[0] % 2 else {"a": a, "b": a}

    results = model.map(items(), max_in_flight=3)
    assert [next(results)["sum"][0] for _ in range(20)] == list(range(0, 40, 2))
    assert next(taken) <= 23


def test_map_has_no_timeout_unless_given_one(client):
    hasty = client.load(models.add(), device="core", timeout_ms=1e-6)
    assert len(list(hasty.map([X, X]))) == 2
    with pytest.raises(trilane.RequestTimeoutError):
        list(hasty.map([X], timeout_ms=1e-6))


def test_map_gives_errors_their_place_in_the_order(add):
    items = [X, X[:3], X]
    kinds = [type(result) for result in add.map(items, return_exceptions=True)]
    assert kinds == [trilane.Result, trilane.InvalidDataError, trilane.Result]

    def broken():
        yield X
        raise KeyError("the source's own")

    for source, error in ((items, trilane.InvalidDataError), (broken(), KeyError)):
        results = add.map(source)
        assert next(results)[0][0] == 1
        with pytest.raises(error):
            next(results)


def test_closing_a_map_cancels_what_is_open(daemon, work):
    before = daemon.stats()["totals"]["cancelled"]
    results = work.map([QUICK, *[ENDLESS] * 10], max_in_flight=4)
    next(results)
    results.close()
    totals = daemon.stats()["totals"]
    assert (totals["open"], totals["cancelled"] - before) == (0, 3)


def test_map_keeps_every_core_fed(serve):
    daemon = serve(cores=2)
    work = daemon.connect().load(models.work(), device="core")
    results = work.map([QUICK, *[ENDLESS] * 10])
    next(results)
    until(lambda: [w["state"] for w in daemon.stats()["workers"]].count("running") == 2)


def test_a_job_keeps_no_model_and_is_freed_without_the_garbage_collector(daemon, client):
    gc.disable()
    try:
        job = client.load(models.add(), device="core").submit(X)
        job.result()
        until(lambda: not daemon.stats()["models"])
        reference = weakref.ref(job)
        del job
        until(lambda: reference() is None)
    finally:
        gc.enable()
