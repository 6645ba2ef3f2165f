"""Convoys: a worker runs the tiny requests of a bundle in a row, and each keeps every promise."""

import contextlib
import fcntl
import itertools
import os
import signal
import socket

import numpy as np
import pytest

from tests.support.devices import installing
from tests.support.raw import CANCELLED, FAILED, FINISHED, HIGH, MID, REJECTED, RawClient
from tests.support.waiting import until

PLAIN, WAITS, RAISES, DIES, GROWS = range(5)
"""What a request asks the model ``scripted`` to do."""


class Script:
    """A client of that model. Each request has a number, which the model logs and gives back."""

    def __init__(self, client, folder):
        self.client, self.log = client, folder / "log"
        self.log.touch()
        self.gate = open(folder / "log", "rb")  # noqa: SIM115
        fcntl.flock(self.gate, fcntl.LOCK_EX)
        self.numbers, self.outcomes = itertools.count(1), {}
        client.hello()
        self.memory = np.frombuffer(client.attach(1, bytes(1 << 20)), np.int64).reshape(-1, 8)
        client.send(["use", 1, "scripted", [MID, HIGH]])
        assert [client.receive()[0] for _ in range(2)] == ["welcome", "loaded"]
        for _ in range(20):  # The daemon learns that these requests are tiny.
            self.wait_for(self.send([PLAIN] * 2))
        self.log.write_text("")

    def send(self, deeds, priority=MID):
        numbers, submits = list(itertools.islice(self.numbers, len(deeds))), []
        for number, deed in zip(numbers, deeds, strict=True):
            self.memory[number, :2] = number, deed
            tensors = [[1, 64 * number, "int64", [2]]], [[1, 64 * number + 32, 32, True]]
            submits.append(self.client.submission(number, 1, *tensors, priority))
        self.client.order(["submits", submits])
        return numbers

    def wait_for(self, numbers):
        """Return the statuses of these requests, and check that a finished one has its bytes."""
        while not self.outcomes.keys() >= set(numbers):
            message = self.client.receive()
            for _, number, *outcome in message[1] if message[0] == "outcomes" else [message]:
                assert number not in self.outcomes
                assert outcome[0] != FINISHED or self.memory[number, 4] == number
                self.outcomes[number] = outcome
        return [self.outcomes[number][0] for number in numbers]

    def runs(self):
        return sorted(map(int, self.log.read_text().split()))

    def open_gate(self):
        self.gate.close()


@pytest.fixture
def start(serve, tmp_path):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("SCRIPTED_LOG", str(tmp_path / "log"))
        (tmp_path / "log").touch()

        def start(**settings):
            daemon = serve(**installing("scripted"), **settings)
            script = Script(stack.enter_context(RawClient(daemon.address)), tmp_path)
            stack.callback(script.open_gate)
            return daemon, script

        yield start


def test_a_bundle_starts_as_fewer_requests_and_each_is_counted(start):
    daemon, script = start()
    before, first = daemon.stats()["totals"], daemon.stats(b"trace")["next"]
    numbers = [n for _ in range(4) for n in script.send([PLAIN] * 32)]
    assert set(script.wait_for(numbers)) == {FINISHED} and script.runs() == numbers
    assert len(daemon.stats(b"trace %d" % first)["spans"]) < len(numbers)
    stats = daemon.settled()
    assert stats["totals"]["finished"] == before["finished"] + len(numbers)
    assert stats["totals"]["open"] == 0 and not any(stats["queues"].values())
    assert all(min(script.outcomes[n][4:7]) >= 0 for n in numbers), "a time is negative"


@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize(("deed", "status"), [(RAISES, FAILED), (DIES, FAILED), (GROWS, FINISHED)])
def test_an_odd_request_spares_the_others_and_none_runs_twice(start, deed, status, place):
    daemon, script = start()
    daemon.expects_tracebacks = deed == RAISES
    numbers = script.send([deed if index == place else PLAIN for index in range(6)])
    assert script.wait_for(numbers) == [
        status if n == numbers[place] else FINISHED for n in numbers
    ]
    assert script.runs() == numbers
    shapes = [script.outcomes[n][3][0][1] for n in numbers if script.outcomes[n][0] == FINISHED]
    assert shapes.count([2]) == (deed == GROWS)


def test_a_slow_request_holds_up_no_other(start):
    _, script = start(cores=2)
    *before, slow, after, last = script.send([PLAIN, PLAIN, WAITS, PLAIN, PLAIN])
    assert set(script.wait_for([*before, after, last])) == {FINISHED}
    assert slow not in script.outcomes
    script.open_gate()
    assert script.wait_for([slow]) == [FINISHED]


@pytest.mark.parametrize("victim", [0, 2])
def test_one_request_of_a_convoy_can_be_cancelled(start, victim):
    _, script = start()
    blocker = script.send([WAITS])
    until(script.runs)
    numbers = script.send([PLAIN] * 5)
    script.client.order(["cancel", cancelled := numbers[victim]])
    assert script.wait_for([cancelled]) == [CANCELLED]
    script.open_gate()
    numbers.remove(cancelled)
    assert set(script.wait_for(blocker + numbers)) == {FINISHED}
    assert script.runs() == blocker + numbers


def test_a_higher_request_passes_a_convoy(start):
    _, script = start()
    numbers = script.send([PLAIN, WAITS, PLAIN, PLAIN])
    until(lambda: numbers[1] in script.runs())
    assert script.wait_for(script.send([PLAIN], HIGH) + numbers[:1]) == [FINISHED] * 2
    assert not script.outcomes.keys() & numbers[1:]
    script.open_gate()
    assert set(script.wait_for(numbers)) == {FINISHED}
    assert [script.outcomes[n][7] for n in numbers] == [0, 1, 0, 0], "the suspensions of each"


def test_followers_count_against_the_limits_and_in_the_queue(start):
    daemon, script = start(max_client_requests=8)
    blocker = script.send([WAITS])
    until(script.runs)
    admitted, over = script.send([PLAIN] * 6), script.send([PLAIN] * 3)
    assert script.wait_for(over[1:]) == [REJECTED] * 2
    stats = daemon.stats()
    assert (stats["totals"]["open"], stats["queues"]["mid"]) == (8, 7)
    script.open_gate()
    assert set(script.wait_for(blocker + admitted + over[:1])) == {FINISHED}


def test_a_client_that_leaves_takes_its_convoys_with_it(start):
    daemon, script = start()
    blocker = script.send([WAITS])
    until(script.runs)
    numbers = script.send([PLAIN] * 8)
    until(lambda: daemon.stats()["totals"]["open"] == 9)
    script.client.lifeline.shutdown(socket.SHUT_WR)
    assert set(script.wait_for(blocker + numbers)) == {CANCELLED}
    assert script.client.receive() is None and script.runs() == blocker


def test_a_draining_daemon_finishes_its_convoys(start):
    daemon, script = start()
    numbers = script.send([WAITS]) + script.send([PLAIN] * 8)
    until(lambda: daemon.stats()["totals"]["open"] == 9)
    os.kill(daemon.process.pid, signal.SIGTERM)
    script.open_gate()
    assert set(script.wait_for(numbers)) == {FINISHED}
