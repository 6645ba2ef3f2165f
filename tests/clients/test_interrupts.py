"""Ctrl-C, at whatever point of a blocking call it comes, leaves a client that works."""

import threading

import numpy as np
import pytest

import trilane
from tests.support import models, stateful_models
from tests.support.interrupts import interrupts
from tests.support.scripts import output_of
from tests.support.stateful_models import JOURNAL, Deed
from tests.support.waiting import PATIENCE_S, until
from trilane.clients.models.queries import ModelLease
from trilane.clients.requests.burst import BurstDriver
from trilane.clients.requests.generation import Generation
from trilane.clients.transport.alarms import Alarms
from trilane.clients.transport.connection import Connection
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.system.shm import Fd

SETTINGS = stateful_models.installing("journal")


def at_every_point(trial, *arguments):
    """Call ``trial`` with each point, until it says that there are no more.

    That has a process of its own, since Ctrl-C can lose a descriptor, which other tests would see.
    A request that was interrupted before it was sent has no outcome, so the wait for one is short.
    """
    code = f"""
        import itertools
        sys.path.append({str(SETTINGS["import_path"])!r})
        from {__name__} import {trial.__name__} as trial
        trilane.clients.transport.connection.OUTCOME_WAIT_S = 0.02
        print(next(point for point in itertools.count() if not trial(point, *{arguments!r})))
    """
    assert int(output_of(code)) > 10


def interrupt_a_run(point, address, size, earlier_runs):
    x = np.arange(size, dtype="f")
    with trilane.connect(address) as client:
        model = client.load(models.add(shape=(size,)), timeout_ms=PATIENCE_S * 1000)
        for _ in range(earlier_runs):
            model.run(x)
        was_reached = interrupts(lambda: model.run(-x), point)
        assert np.array_equal(model.run(x)[0], x + 1)
    return was_reached


@pytest.mark.parametrize(("size", "earlier_runs"), [(4, 0), (100_000, 1)])
def test_a_model_still_runs(daemon, client, size, earlier_runs):
    _kept_loaded = client.load(models.add(shape=(size,)))
    at_every_point(interrupt_a_run, daemon.address, size, earlier_runs)


def interrupt_a_step(point, address, earlier, growth):
    with trilane.connect(address) as client:
        model = client.model("journal", timeout_ms=PATIENCE_S * 1000)
        session = model.session(state=JOURNAL, initial={"log": [7]})
        for number in earlier:
            session.run(number, Deed.REPEAT)
        was_reached = interrupts(lambda: session.run(growth, Deed.REPEAT), point)
        state = session.state
        steps = [*earlier, growth][: state["count"]]
        assert len(earlier) <= len(steps) == state["count"]
        assert state["log"].tolist() == [7] + [n for n in steps for _ in range(n)]
        assert session.run(1, Deed.APPEND)[0][0] == len(state["log"]) + 1
    return was_reached


@pytest.mark.parametrize(
    ("earlier", "growth"),
    [([], 1), ([1, 1], 1000), ([1000], 1)],
    ids=["first step", "outgrows its place", "gets a wider place ahead"],
)
def test_a_session_has_a_whole_state_and_still_steps(daemon, earlier, growth):
    at_every_point(interrupt_a_step, daemon.address, earlier, growth)


@pytest.mark.parametrize("kind", [Fd, ModelLease, Generation, BurstDriver, Endpoint])
def test_a_finaliser_accepts_an_object_that_was_never_initialised(kind):
    assert kind.__new__(kind).__del__() is None


def test_other_threads_can_still_set_alarms():
    def trial(point):
        alarms, rung = Alarms(), threading.Event()
        alarms.call_later(3600, print)  # which starts its thread
        was_reached = interrupts(lambda: alarms.call_later(3600, dir), point)
        threading.Thread(target=alarms.call_later, args=(0, rung.set), daemon=True).start()
        assert rung.wait(PATIENCE_S)
        alarms.close()
        return was_reached

    assert not all(map(trial, range(100)))


def test_a_connection_that_never_reached_its_client_is_closed(daemon, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    def readers():
        return {thread for thread in threading.enumerate() if thread.name == "trilane-reader"}

    before = readers()
    monkeypatch.setattr(trilane.clients.transport.endpoint, "Pool", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trilane.connect(daemon.address)
    until(lambda: readers() <= before)


def interrupt_sending(monkeypatch, *, once_sent):
    submit = Connection.submit

    def interrupted(*arguments):
        if once_sent:
            submit(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Connection, "submit", interrupted)


def test_a_stream_ends_though_its_frame_was_never_sent(add, monkeypatch):
    monkeypatch.setattr(trilane.clients.requests.waiter, "OUTCOME_WAIT_S", 0.02)
    interrupt_sending(monkeypatch, once_sent=False)
    with pytest.raises(KeyboardInterrupt), add.stream() as stream:
        stream.push(np.zeros(4, "f"))


def test_a_request_whose_job_never_reached_its_caller_is_cancelled(daemon, work, monkeypatch):
    before = daemon.stats()["totals"]["cancelled"]
    interrupt_sending(monkeypatch, once_sent=True)
    with pytest.raises(KeyboardInterrupt):
        work.submit(*models.ENDLESS, timeout_ms=None)
    until(lambda: daemon.stats()["totals"]["cancelled"] == before + 1)
