"""The promises of docs/scheduling.md, one short history each, on the policy alone."""

import collections
import functools
import itertools
import math

import pytest
from msgspec.structs import replace

from trilane import Priority, RequestStatus
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy.events import (
    Cancelled,
    ClientLeft,
    Compiled,
    Crowded,
    Failed,
    Finished,
    Interrupt,
    Kill,
    Move,
    Report,
    Request,
    Resume,
    Start,
    Submitted,
    Suspend,
    Ticked,
    Timings,
)
from trilane.scheduler.policy.lifecycle import INTERRUPT_GRACE_S
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.policy.turns import REST_S, STEP

LOW, MID, HIGH = Priority
FINISHED, TIMED_OUT = RequestStatus.FINISHED, RequestStatus.TIMED_OUT
CANCELLED, REJECTED = RequestStatus.CANCELLED, RequestStatus.REJECTED
BLANKS = {Report: {"timings": Timings()}, Start: {"request": None}}
start = functools.partial(Start, request=None)


def submitted(id, priority, *, client=1, deadline=math.inf, at=0, held=False):
    return Submitted(Request(id, client, priority, at, deadline), held)


class Bare(Scheduler):
    """Leaves out what its decisions merely carry along, so that the tests compare the rest."""

    def handle(self, event, now):
        actions = super().handle(event, now)
        return [replace(action, **BLANKS.get(type(action), {})) for action in actions]


def scheduler_with(*events, cores=(0,), **limits):
    scheduler = Bare(Cores(cores), **limits)
    for event in events:
        scheduler.handle(event, now=0)
    return scheduler


def test_high_suspends_the_running_low():
    scheduler = scheduler_with(submitted(1, LOW))
    assert scheduler.handle(submitted(2, HIGH), now=1) == [Suspend(1), start(2, core=0)]


def test_an_equal_priority_waits():
    scheduler = scheduler_with(submitted(1, HIGH))
    assert scheduler.handle(submitted(2, HIGH), now=1) == []


def test_the_victim_is_the_youngest_of_the_lowest():
    scheduler = scheduler_with(
        submitted(1, LOW), submitted(2, LOW), submitted(3, MID), cores=(2, 1, 0)
    )
    assert scheduler.handle(submitted(4, HIGH), now=1) == [Suspend(2), start(4, core=1)]


def test_the_suspended_resumes_before_the_queued_on_whichever_core_is_free():
    scheduler = scheduler_with(
        submitted(1, LOW), submitted(2, LOW), submitted(3, LOW), submitted(4, HIGH), cores=(1, 0)
    )
    assert scheduler.handle(Finished(1), now=1) == [Report(1, FINISHED), Resume(2, core=0)]


def test_an_answer_that_crosses_the_suspension_counts():
    scheduler = scheduler_with(submitted(1, LOW), submitted(2, HIGH))
    assert scheduler.handle(Finished(1), now=1) == [Report(1, FINISHED)]


def test_a_request_that_expires_as_the_core_comes_free_never_starts():
    scheduler = scheduler_with(submitted(1, MID), submitted(2, MID, deadline=5))
    assert scheduler.handle(Finished(1), now=5) == [Report(1, FINISHED), Report(2, TIMED_OUT)]


def test_a_running_request_is_asked_to_stop_and_then_killed():
    scheduler = scheduler_with(submitted(1, MID, deadline=5), submitted(2, MID))
    assert scheduler.alarm == 5
    assert scheduler.handle(Ticked(), now=5) == [Interrupt(1)]
    assert scheduler.alarm == 5 + INTERRUPT_GRACE_S
    assert scheduler.handle(Ticked(), now=6) == [Kill(1), Report(1, TIMED_OUT), start(2, core=0)]
    assert scheduler.alarm == math.inf


@pytest.mark.parametrize("answer", [Finished, Failed])
def test_the_first_event_wins(answer):
    scheduler = scheduler_with(submitted(1, MID))
    assert scheduler.handle(Cancelled(1), now=1) == [Interrupt(1)]
    assert scheduler.handle(answer(1), now=1) == [Report(1, CANCELLED)]
    assert scheduler.handle(answer(1), now=1) == []


def test_a_suspended_request_is_killed_at_once():
    scheduler = scheduler_with(submitted(1, LOW), submitted(2, HIGH))
    assert scheduler.handle(Cancelled(1), now=1) == [Kill(1), Report(1, CANCELLED)]


def test_a_higher_request_does_not_wait_out_the_grace():
    scheduler = scheduler_with(submitted(1, LOW), Cancelled(1))
    actions = scheduler.handle(submitted(2, HIGH), now=0)
    assert actions == [Kill(1), Report(1, CANCELLED), start(2, core=0)]


def test_limits_are_per_level_and_name_themselves():
    scheduler = scheduler_with(
        submitted(1, LOW), submitted(2, LOW, client=2), max_requests=2, max_client_requests=1
    )
    assert scheduler.handle(submitted(3, LOW), now=0) == [Report(3, REJECTED, "client")]
    assert scheduler.handle(submitted(4, LOW, client=3), now=0) == [Report(4, REJECTED, "total")]
    assert scheduler.handle(submitted(5, HIGH), now=0) == [Suspend(1), start(5, core=0)]


def test_a_held_request_takes_no_core_and_keeps_its_place():
    scheduler = scheduler_with(submitted(1, MID, held=True), submitted(2, MID), submitted(3, MID))
    assert scheduler.handle(Compiled(1), now=1) == []
    assert scheduler.handle(Finished(2), now=2) == [Report(2, FINISHED), start(1, core=0)]


def test_none_of_a_departed_clients_requests_starts():
    scheduler = scheduler_with(submitted(1, LOW), submitted(2, LOW), submitted(3, LOW, client=2))
    assert scheduler.handle(ClientLeft(1), now=1) == [Interrupt(1), Report(2, CANCELLED)]


def test_the_timings_split_a_requests_life():
    scheduler = Scheduler(Cores([0]))
    scheduler.handle(submitted(1, LOW, at=1), now=3)
    scheduler.handle(submitted(2, HIGH, at=7), now=7)
    urgent, _ = scheduler.handle(Finished(2), now=15)
    (background,) = scheduler.handle(Finished(1), now=31)
    assert urgent.timings == Timings(run_s=8, preemptions_caused=1)
    assert background.timings == Timings(queue_s=2, run_s=20, paused_s=8, preemptions=1)


def test_fair_shares_time_not_turns_and_an_idle_app_saves_nothing_up():
    scheduler, now, run_s = Scheduler(Cores([0]), order="fair"), 0.0, {1: 0.1, 2: 0.01, 3: 0.01}
    ids, owners, served, running = itertools.count(1), {}, [], []

    def handle(event):
        running.extend(a.id for a in scheduler.handle(event, now) if isinstance(a, Start))

    def flood(client):
        for _ in range(500):
            owners[id := next(ids)] = client
            handle(submitted(id, MID, client=client, at=now))

    flood(1)
    flood(2)
    for turn in range(320):
        if turn == 110:
            flood(3)
        served.append(owners[running[0]])
        now += run_s[served[-1]]
        handle(Finished(running.pop()))
    assert collections.Counter(served[:110]) == pytest.approx({1: 10, 2: 100}, abs=1)
    assert collections.Counter(served[110:]) == pytest.approx({1: 10, 2: 100, 3: 100}, abs=2)


def test_a_high_request_does_not_wait_for_a_mass_of_low_ones_to_expire():
    scheduler = scheduler_with(
        submitted(0, MID), *(submitted(n, LOW, deadline=5) for n in range(1, 2000))
    )
    assert len(scheduler.handle(Ticked(), now=5)) == STEP
    assert scheduler.handle(submitted(2000, HIGH, at=5), now=5) == [Suspend(0), start(2000, core=0)]
    assert scheduler.alarm == 5 + REST_S


def test_a_departure_cancels_the_running_request_first_and_the_rest_in_batches():
    scheduler = scheduler_with(*(submitted(n, MID) for n in range(100)))
    actions = scheduler.handle(ClientLeft(1), now=1)
    assert actions[0] == Interrupt(0) and len(actions) == 1 + STEP
    while scheduler.alarm <= 1:
        actions += scheduler.handle(Ticked(), now=1)
    assert actions[1:] == [Report(n, CANCELLED) for n in range(1, 100)]


def test_requests_take_whole_fast_cores_then_slow_ones_and_then_siblings():
    speeds, siblings = {0: 1, 1: 1, 2: 1, 3: 1, 4: 0}, {0: [1], 1: [0], 2: [3], 3: [2]}
    scheduler = Bare(Cores(range(5), speeds, siblings))
    cores = [scheduler.handle(submitted(n, MID), now=0)[0].core for n in range(5)]
    assert [{0, 1}, {2, 3}] == sorted(({c, *siblings[c]} for c in cores[:2]), key=min)
    assert cores[2] == 4


def test_a_request_moves_off_a_crowded_core_and_a_higher_one_takes_the_better():
    scheduler = Bare(Cores([0, 1]))
    assert scheduler.handle(submitted(1, LOW), now=0) == [start(1, core=1)]
    assert scheduler.handle(Crowded(frozenset({1})), now=1) == [Move(1, core=0)]
    assert scheduler.handle(submitted(2, LOW), now=1) == [start(2, core=1)]
    assert scheduler.handle(submitted(3, HIGH), now=1) == [Suspend(2), Move(1, 1), start(3, core=0)]
