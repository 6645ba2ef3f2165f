import asyncio
import concurrent.futures

import numpy as np
import pytest

import trilane
import trilane.aio
from tests.support import models
from tests.support.models import X
from tests.support.waiting import until
from trilane import DroppedError
from trilane import RequestStatus as Status


@pytest.fixture
def blocker(daemon, work):
    return daemon.start_endless(work, priority="high")


def fate(job):
    return "dropped" if isinstance(job.exception(), DroppedError) else job.result()[0][0] - 1


@pytest.mark.parametrize(
    ("mode", "fates"),
    [
        (trilane.DropMode.DROP_OLD, [0, "dropped", "dropped", 3]),
        ("drop_new", [0, 1, "dropped", "dropped"]),
    ],
)
def test_one_frame_is_in_the_daemon_and_one_waits(daemon, add, blocker, mode, fates):
    heard, frame, jobs = [], X.copy(), []
    with add.stream(mode=mode, callback=heard.append) as stream:
        for number in range(4):
            frame[:] = number
            jobs.append(stream.push(frame, tag=number))
        assert [job.done() for job in jobs] == [f == "dropped" for f in fates]
        until(lambda: daemon.stats()["queues"]["mid"] == 1)
        blocker.cancel()
    assert all(job.done() for job in jobs) and list(map(fate, jobs)) == fates
    until(lambda: sorted(job.tag for job in heard) == [0, 1, 2, 3])
    with pytest.raises(trilane.InvalidArgumentError, match="stream is closed"):
        stream.push(X)


def test_in_wait_mode_the_third_frame_blocks_and_none_is_lost(add, blocker):
    with add.stream(mode="WAIT") as stream, concurrent.futures.ThreadPoolExecutor(1) as thread:
        jobs = [stream.push(X + n) for n in range(2)]
        third = thread.submit(stream.push, X + 2)
        assert concurrent.futures.wait([third], 0.05).not_done
        blocker.cancel()
        jobs += [third.result(), *(stream.push(X + n) for n in range(3, 200))]
    assert list(map(fate, jobs)) == list(range(200))


def test_a_waiting_frame_can_be_cancelled_and_can_time_out(add, blocker):
    stream = add.stream(timeout_ms=200)
    first, waiting = stream.push(X), stream.push(X)
    assert waiting.status is Status.PENDING and waiting.cancel()
    last = stream.push(X)
    assert [type(job.exception()) for job in (first, last)] == [trilane.RequestTimeoutError] * 2


def test_frames_from_several_threads_each_end_once_and_the_last_is_never_dropped(add):
    heard = []
    with (
        add.stream(callback=heard.append) as stream,
        concurrent.futures.ThreadPoolExecutor(4) as threads,
    ):
        jobs = list(threads.map(lambda n: stream.push(np.full(4, n, "f"), tag=n), range(1000)))
        jobs.append(stream.push(X + 1000, tag=1000))
    assert all(fate(job) in ("dropped", job.tag) for job in jobs) and fate(jobs[-1]) == 1000
    until(lambda: sorted(job.tag for job in heard) == list(range(1001)))


def test_two_frames_need_room_for_no_more_than_two(serve):
    daemon = serve(max_client_memory_mb=32)
    client = daemon.connect()
    blocker = daemon.start_endless(client.load(models.work(), device="core"), priority="high")
    stream = client.load(models.add(shape=[600_000]), device="core", timeout_ms=None).stream()
    jobs = [stream.push(np.full(600_000, n, "f")) for n in range(3)]
    blocker.cancel()
    assert list(map(fate, jobs)) == [0, "dropped", 2]


def test_both_frames_end_with_their_client(daemon, blocker):
    with daemon.connect() as other:
        stream = other.load(models.add(), device="core", timeout_ms=None).stream()
        jobs = stream.push(X), stream.push(X)
    assert [job.status for job in jobs] == [Status.CANCELLED] * 2


async def test_with_asyncio(daemon, blocker):
    async with trilane.aio.connect(daemon.address) as client:
        add, heard = await client.load(models.add(), timeout_ms=None), []
        async with add.stream(callback=heard.append) as old, add.stream(mode="wait") as patient:
            jobs = [await old.push(X + n) for n in range(3)]
            jobs += [await patient.push(X + n) for n in range(2)]
            abandoned, third = (asyncio.create_task(patient.push(X + n)) for n in (9, 2))
            assert not (await asyncio.wait([abandoned, third], timeout=0.05))[0]
            abandoned.cancel()
            blocker.cancel()
            jobs.append(await third)
        assert list(map(fate, jobs)) == [0, "dropped", 2, 0, 1, 2] and len(heard) == 3
