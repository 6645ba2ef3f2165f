"""Where a session's state lies: within the client's limit, and out of reach of stray workers."""

import gc
import signal
import threading

import numpy as np
import psutil
import pytest

import trilane
from tests.support import stateful_models
from tests.support.daemon import memfds
from tests.support.stateful_models import EMPTY_LOG, JOURNAL, Deed
from tests.support.waiting import reaches, until
from trilane import RequestStatus, ResourceExhaustedError, UnavailableError

SETTINGS = stateful_models.installing("journal") | {"max_client_memory_mb": 8}
MIB = 2**20 // 8
"""So many numbers of a log."""


def states_in(processes):
    return sum(memfds(process).count("trilane-state") for process in processes)


def test_both_copies_count_against_the_limit(client, journal):
    def with_log(mib):
        return journal.session(state=JOURNAL, initial={"log": np.ones(mib * MIB, np.int64)})

    with pytest.raises(ResourceExhaustedError, match="max_client_memory_mb"):
        with_log(5)
    gc.collect()
    with with_log(3) as session:
        for more in (lambda: with_log(2), lambda: client.buffer(3 * MIB, np.int64)):
            with pytest.raises(ResourceExhaustedError, match="max_client_memory_mb"):
                more()
        assert session.run(0, Deed.KEEP)[0][0] == 3 * MIB
    client.buffer(7 * MIB, np.int64)


@pytest.mark.parametrize("growth", [MIB // 16, MIB, 9 * MIB])
def test_state_that_outgrows_the_limit_fails_its_step_and_stays(session, growth):
    steps = 0
    while not (error := session.submit(growth, Deed.REPEAT).exception()):
        steps += 1
    assert isinstance(error, ResourceExhaustedError) and "max_client_memory_mb" in str(error)
    log = session.state["log"]
    assert len(log) == steps * growth > 3.5 * MIB - growth and (log == growth).all()
    assert session.run(0, Deed.HALVE)[0][0] == len(log) - len(log) // 2


@pytest.mark.parametrize("closes", [True, False])
def test_a_session_that_is_closed_or_dropped_leaves_no_memory(daemon, journal, closes):
    processes = [psutil.Process(), *daemon.processes()]
    gc.collect()
    gc.disable()
    try:
        session = journal.session(state=JOURNAL, initial=EMPTY_LOG, timeout_ms=1e6)
        jobs = [session.submit(1000, Deed.REPEAT) for _ in range(20)]
        assert session.run(0, Deed.KEEP)[0][0] == 20_000 and states_in(processes)
        session.close() if closes else (session := None)
        until(lambda: not states_in(processes), "the state is unmapped everywhere")
        assert jobs[0].result()[0][0] == 1000
    finally:
        gc.enable()


def test_state_outlives_its_workers(daemon, session):
    for number in range(1, 4):
        assert session.run(number, Deed.APPEND)[0][0] == number
        workers = daemon.kill_workers()
        until(lambda: not {w.pid for w in workers} & {w["pid"] for w in daemon.stats()["workers"]})  # noqa: B023
    assert session.state["log"].tolist() == [1, 2, 3]


def scribbler(session):
    """Return a function that overwrites the present spares, as a stray worker might."""
    spares = [tensor.spare for tensor in session._steps._memory.now.tensors]  # noqa: SLF001

    def scribble():
        for spare in spares:
            np.frombuffer(spare.segment.mapping, "B", spare.slot.size, spare.slot.offset)[:] = 255

    return scribble


def test_state_outlives_the_daemon_and_steps_into_fresh_memory(serve):
    daemon = serve(**SETTINGS)
    model = daemon.connect().model("journal", timeout_ms=None)
    session = model.session(state=JOURNAL, initial={"log": [1, 2]})
    session.run(3, Deed.APPEND)
    jobs = [session.submit(0, Deed.HANG), session.submit(4, Deed.APPEND)]
    reaches(jobs[0], RequestStatus.RUNNING)
    scribble = scribbler(session)
    daemon.kill()
    assert all(isinstance(job.exception(), UnavailableError) for job in jobs)
    with pytest.raises(UnavailableError):
        session.run(5, Deed.APPEND)
    assert session.state["log"].tolist() == [1, 2, 3]
    opened_meanwhile = model.session(state=JOURNAL, initial=EMPTY_LOG)
    daemon.start()
    for count in (2, 3, 4):
        assert session.run(0, Deed.REVERSE)[0].tolist() == [3, 6]
        scribble()
        assert session.state["count"] == count
    assert opened_meanwhile.run(6, Deed.APPEND)[0].tolist() == [1, 6]


def test_so_it_does_after_a_step_whose_outcome_never_came(daemon, session, monkeypatch):
    monkeypatch.setattr(trilane.clients.transport.connection, "OUTCOME_WAIT_S", 0.01)
    session.run(1, Deed.APPEND)
    session.run(0, Deed.REVERSE)
    scribble = scribbler(session)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(2, Deed.APPEND)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert session.run(3, Deed.APPEND)[0].tolist() == [2, 4]
    scribble()
    assert session.state["log"].tolist() == [1, 3] and session.state["count"] == 3
