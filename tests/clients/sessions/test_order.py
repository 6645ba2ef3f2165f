"""Steps run in order, and one that does not succeed changes nothing."""

import asyncio
import random
import signal
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import trilane
from tests.support import stateful_models
from tests.support.scripts import output_of, script
from tests.support.stateful_models import EMPTY_LOG, JOURNAL, Deed, next_journal
from tests.support.waiting import PATIENCE_S, reaches, until
from trilane import (
    InvalidArgumentError,
    InvalidDataError,
    OperationFailedError,
    RequestTimeoutError,
    UnavailableError,
)
from trilane import RequestStatus as Status

SETTINGS = stateful_models.installing("journal")


@pytest.fixture
def hold(daemon, work):
    """Takes the only core, until the job that it gives is cancelled."""
    return lambda: daemon.start_endless(work, priority="high")


def log_of(session):
    return session.state["log"].tolist()


def append(session, *numbers, **options):
    return [session.submit(number, Deed.APPEND, **options) for number in numbers]


def test_queued_steps_run_in_order_on_the_inputs_that_they_were_given(session, hold):
    held, number, heard, jobs = hold(), np.array(0), [], []
    for value in range(50):
        number[...] = value
        priority = ["low", "mid"][value % 2]
        jobs += append(session, number, tag=value, callback=heard.append, priority=priority)
    assert log_of(session) == [] and {job.status for job in jobs} == {Status.PENDING}
    held.cancel()
    assert session.run(50, Deed.APPEND)[0][0] == 51 and log_of(session) == list(range(51))
    until(lambda: len(heard) == 50)
    assert [(job.tag, job.result()[0][0]) for job in heard] == [(n, n + 1) for n in range(50)]


@pytest.mark.parametrize(
    ("deed", "timeout_ms", "error", "why"),
    [
        (Deed.RAISE, None, InvalidDataError, "failed: .*as it was told"),
        (Deed.DIE, None, OperationFailedError, "failed: .*worker"),
        (Deed.HANG, 500, RequestTimeoutError, "failed: .*timeout"),
        (Deed.HANG, None, CancelledError, "was cancelled"),
    ],
)
def test_a_step_that_fails_takes_those_behind_it(session, hold, deed, timeout_ms, error, why):
    held = hold()
    (first,) = append(session, 1)
    bad = session.submit(0, deed, timeout_ms=timeout_ms)
    behind = append(session, 2, 3, 4)
    held.cancel()
    if error is CancelledError:
        assert reaches(bad, Status.RUNNING).cancel()
    with pytest.raises(error):
        bad.result()
    assert session.run(5, Deed.APPEND)[0].tolist() == [2, 6] and first.result()[0][0] == 1
    for job in behind:
        with pytest.raises(OperationFailedError, match=f"since step {bad.id} before it {why}"):
            job.result()
        assert job.status is Status.FAILED


@pytest.mark.parametrize("status", [Status.TIMED_OUT, Status.CANCELLED])
def test_a_waiting_step_ends_without_its_turn(session, hold, status):
    held = hold()
    ahead = append(session, 1) + append(session, 2, timeout_ms=1e300)
    (waiting,) = append(session, 3, timeout_ms=500 if status is Status.TIMED_OUT else None)
    behind = append(session, *range(1500 if status is Status.CANCELLED else 1))
    assert waiting.cancel() if status is Status.CANCELLED else waiting.exception()
    assert waiting.status is status and not any(job.done() for job in ahead)
    held.cancel()
    assert all(isinstance(job.exception(), OperationFailedError) for job in behind)
    assert ahead[-1].result()[0][0] == 2 and log_of(session) == [1, 2]


def test_bad_arguments_concern_no_other_step(session, hold):
    held = hold()
    jobs = append(session, 1, 2)
    with pytest.raises(InvalidDataError):
        session.submit("one", Deed.APPEND)
    with pytest.raises(InvalidArgumentError):
        session.submit(1, Deed.APPEND, callback=5)
    jobs += append(session, 3)
    held.cancel()
    assert jobs[-1].result()[0].tolist() == [3, 6]


def test_threads_share_a_session(session):
    def steps(thread):
        run = session.run if thread % 2 else lambda *inputs: session.submit(*inputs).result()
        lengths = []
        for _ in range(40):
            lengths.append(run(thread, Deed.APPEND)[0][0])
            state = session.state
            assert len(state["log"]) == state["count"] >= lengths[-1]
        return lengths

    with ThreadPoolExecutor(6) as threads:
        lengths = list(threads.map(steps, range(6)))
    log = log_of(session)
    assert np.sort(lengths, axis=None).tolist() == list(range(1, 241))
    assert all(log[length - 1] == thread for thread in range(6) for length in lengths[thread])


@pytest.mark.parametrize("end", ["reset", "close"])
def test_reset_and_close_wait_for_the_open_steps(session, hold, end):
    held = hold()
    jobs = append(session, 1, 2, 3)
    threading.Timer(0.05, held.cancel).start()
    getattr(session, end)()
    assert [job.result(1)[0][0] for job in jobs] == [1, 2, 3]
    if end == "reset":
        assert log_of(session) == []
        return
    for use in (session.reset, lambda: session.state, lambda: append(session, 1)):
        with pytest.raises(InvalidArgumentError, match="the session is closed"):
            use()


def test_an_exception_in_the_block_cancels_the_open_steps(session):
    jobs = [session.submit(0, Deed.HANG), *append(session, 1, 2)]
    with pytest.raises(KeyError), session:
        raise KeyError
    assert all(job.cancelled() for job in jobs)


def test_closing_the_model_lets_open_steps_finish(session, journal, hold):
    held = hold()
    jobs = append(session, 1, 2)
    journal.close()
    with pytest.raises(InvalidArgumentError, match="the model 'journal' is closed"):
        append(session, 3)
    held.cancel()
    assert jobs[-1].result()[0][0] == 2


def test_closing_the_client_cancels_them_and_leaves_the_state_to_read(session, client):
    session.run(1, Deed.APPEND)
    jobs = [session.submit(0, Deed.HANG), *append(session, 2, 3)]
    client.close()
    assert all(job.cancelled() for job in jobs) and log_of(session) == [1]
    with pytest.raises(UnavailableError, match="client is closed"):
        session.run(1, Deed.APPEND)


SCRIPT = f"""
model = trilane.connect(sys.argv[1]).model("journal", timeout_ms=None)
session = model.session(state={JOURNAL}, initial={{"log": [7]}})
"""


def test_ctrl_c_cancels_a_running_step_and_leaves_the_state_as_it_was(daemon):
    code = """
try:
    session.run(1, 7)
except KeyboardInterrupt:
    print(session.state["log"], session.run(1, 0)[0])
"""
    with script(SCRIPT + code, daemon.address) as app:
        until(lambda: any(row["state"] == "running" for row in daemon.stats()["workers"]))
        app.send_signal(signal.SIGINT)
        assert app.communicate(timeout=PATIENCE_S) == ("[7] [2 8]\n", "")


def test_a_forked_child_cannot_touch_its_parents_session(daemon):
    code = f"""
import warnings
warnings.simplefilter("ignore")
if (child := os.fork()) == 0:
    for use in (lambda: session.run(1, 0), lambda: session.state, session.reset):
        try:
            use()
        except trilane.UnavailableError as error:
            print("inherited" in str(error))
    session.close()
    print(model.session(state={JOURNAL}, initial={{"log": [1]}}).run(1, 0)[0])
    os._exit(0)
os.waitpid(child, 0)
print(session.run(1, 0)[0])
"""
    lines = output_of(SCRIPT + code, daemon.address).splitlines()
    assert lines == ["True", "True", "True", "[2 2]", "[2 8]"]


@pytest.mark.parametrize("seed", range(3))
def test_any_history_leaves_the_state_of_its_successful_steps(daemon, session, seed):
    chance, start = random.Random(seed), (np.zeros(0, np.int64), np.array(0), np.zeros(4, np.int64))
    state, deeds = start, [*list(Deed)[:5] * 6, Deed.RAISE]
    for _ in range(40):
        steps = [
            (int(2 ** chance.uniform(0, 15)), chance.choice(deeds))
            for _ in range(chance.choice([1, 1, 3, 12]))
        ]
        daemon.process.send_signal(signal.SIGSTOP)  # So none ends before all are queued.
        jobs = [session.submit(*step) for step in steps]
        ends_at = len(jobs)
        if len(jobs) > 1 and chance.random() < 0.3:
            ends_at = chance.randrange(1, len(jobs))
            assert jobs[ends_at].cancel()
        daemon.process.send_signal(signal.SIGCONT)
        for index, (job, step) in enumerate(zip(jobs, steps, strict=True)):
            if index < ends_at and step[1] is not Deed.RAISE:
                log, summary, *others = next_journal(*step, *state)
                state = log, *others
                assert job.result()[0].tolist() == summary.tolist()
            else:
                ends_at = min(ends_at, index)
                assert job.cancelled() or job.exception()
        if chance.random() < 0.1:
            session.reset()
            state = start
        assert [x.tolist() for x in session.state.values()] == [x.tolist() for x in state]


@pytest.fixture
async def awaited(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        model = await client.model("journal", timeout_ms=None)
        async with model.session(state=JOURNAL, initial=EMPTY_LOG) as session:
            yield session


async def test_tasks_take_their_turns_in_the_order_of_their_calls(awaited):
    assert isinstance(awaited, trilane.aio.Session) and await awaited is awaited
    await asyncio.gather(*(awaited.run(number, Deed.APPEND) for number in range(30)))
    assert (await append(awaited, 30, 31)[-1])[0][0] == 32 and log_of(awaited) == list(range(32))
    steps = [asyncio.create_task(awaited.run(1, Deed.APPEND)) for _ in range(3)]
    await asyncio.sleep(0)
    await awaited.reset()
    assert [(await step)[0][0] for step in steps] == [33, 34, 35] and log_of(awaited) == []


async def test_a_long_copy_keeps_its_place(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        source = stateful_models.cached(1)
        model = await client.load(source, device="onnxruntime", timeout_ms=None)
        session = model.session(**stateful_models.cache_options(1))
        large, small = np.ones((1, 3, 1400, 64), "f"), np.zeros((1, 3, 1, 64), "f")
        await asyncio.gather(session.run(large), session.run(small))
        assert session.state["past0"][0, 0, :, 0].tolist() == [1] * 1400 + [0]


@pytest.mark.parametrize("deed", [Deed.HANG, Deed.APPEND])
async def test_a_cancelled_task_leaves_the_state_even_if_its_step_has_finished(
    daemon, awaited, deed
):
    await awaited.run(1, Deed.APPEND)
    task = asyncio.create_task(awaited.run(2, deed))
    await asyncio.sleep(0)
    (behind,) = append(awaited, 3)
    if deed is Deed.APPEND:  # This blocks the loop, so the task cannot take its result.
        until(lambda: next(iter(awaited._steps._open)).request.done)  # noqa: SLF001
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(OperationFailedError, match="before it was cancelled"):
        await behind
    assert (await awaited.run(4, Deed.APPEND))[0].tolist() == [2, 5]
