import asyncio
import concurrent.futures
import signal

import numpy as np
import pytest

import trilane
import trilane.aio
from tests.compatibility import wire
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


def counted(daemon, app):
    rows = daemon.stats()["streams"]
    return {row["name"]: (row["frames"], row["dropped"]) for row in rows if row["app_name"] == app}


def test_each_streams_drops_reach_the_stats_by_themselves_in_few_messages(daemon, blocker):
    with wire.recording() as steps, daemon.connect(name="cameras") as client:
        add = client.load(models.add(), device="core", timeout_ms=None)
        door, old, new = add.stream(name="door"), add.stream(), add.stream(mode="drop_new")
        patient = add.stream(name="patient", mode="wait")
        for stream, frames in ((door, 500), (old, 5), (new, 7), (patient, 2)):
            for _ in range(frames):
                stream.push(X)
        expected = {"door": (500, 498), "model-1": (5, 3), "model-2": (7, 5), "patient": (2, 0)}
        until(lambda: counted(daemon, "cameras") == expected)
        assert (old.name, old.dropped) == ("model-1", 3)
        door.push(X)
    assert counted(daemon, "cameras")["door"] == (501, 499)
    assert sum(step["tag"] == "frames" for step in steps) < 100


def test_a_frozen_daemon_blocks_no_push_and_gets_the_counts_later(serve):
    daemon = serve()
    add = daemon.connect(name="cameras").load(models.add(), device="core", timeout_ms=None)
    busy = add.stream(name="busy")
    add.run(X)
    daemon.process.send_signal(signal.SIGSTOP)
    for _ in range(2000):  # Each close reports the counts, which soon fills the lifeline.
        busy.push(X)
        add.stream().close()
    daemon.process.send_signal(signal.SIGCONT)
    until(lambda: counted(daemon, "cameras") == {"busy": (2000, 1998)})


@pytest.mark.parametrize("name", [5, "n" * 129])
def test_a_name_is_short_text(add, name):
    with pytest.raises(trilane.InvalidArgumentError, match="name must be a name such as 'door'"):
        add.stream(name=name)
