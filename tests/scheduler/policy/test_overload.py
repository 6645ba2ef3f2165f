"""Steady overload on the policy alone, with a fake clock and run times that vary."""

import heapq
import itertools
import math
import random

import pytest

from trilane import Priority, RequestStatus
from trilane.runtime.protocol.records import Input
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events
from trilane.scheduler.policy.estimates import Estimate
from trilane.scheduler.policy.scheduler import Scheduler

CORES, SECONDS = 2, 6
POLICIES = ["fifo", "deadline", "fair"]
SHORT_S, LONG_S = 0.01, 0.1


def simulate(order, arrivals, timeout_s=0.5, cap=None):
    """Return the end and the work of each request that finished in time.

    Each arrival has a time, a client, a size of input and its work. No run can be interrupted.
    """
    scheduler, rng = Scheduler(Cores(range(CORES)), order=order), random.Random(1)
    agenda = [(at, id, "arrives") for id, (at, *_) in enumerate(arrivals)]
    finished = []
    while agenda:
        if scheduler.alarm < agenda[0][0]:
            now, event = scheduler.alarm, events.Ticked()
        else:
            now, id, what = heapq.heappop(agenda)
            _, client, size, _ = arrivals[id]
            inputs = (Input(0, 0, "float32", (size,)),)
            request = events.Request(
                id, client, Priority.MID, now, now + timeout_s, 1, "", inputs, cap
            )
            event = events.Submitted(request) if what == "arrives" else events.Finished(id)
        for action in scheduler.handle(event, now):
            *_, work_s = arrivals[action.id]
            if isinstance(action, events.Start):
                heapq.heappush(agenda, (now + work_s * rng.uniform(0.8, 1.2), action.id, "ends"))
            elif isinstance(action, events.Report) and action.status is RequestStatus.FINISHED:
                finished.append((now, work_s))
    return finished


def steady(load, share_of_long=0.0, clients=1, same_shape=False):
    rng, now, arrivals = random.Random(0), 0.0, []
    mean_s = SHORT_S + share_of_long * (LONG_S - SHORT_S)
    while (now := now + rng.expovariate(load * CORES / mean_s)) < SECONDS:
        is_long = rng.random() < share_of_long
        size = 1000 if is_long and not same_shape else 100
        arrivals.append((now, rng.randrange(clients), size, LONG_S if is_long else SHORT_S))
    return arrivals


def share_of_capacity(finished, cores=CORES):
    return sum(work_s for at, work_s in finished if 1 < at <= SECONDS) / (cores * (SECONDS - 1))


@pytest.mark.parametrize("order", POLICIES)
@pytest.mark.parametrize("load", [1.5, 3, 10])
@pytest.mark.parametrize(
    "traffic",
    [
        {},
        {"clients": 50},
        {"share_of_long": 0.1},
        {"share_of_long": 0.01},
        {"share_of_long": 0.1, "clients": 20},
        {"share_of_long": 0.1, "same_shape": True},
    ],
    ids=str,
)
def test_nearly_the_capacity_finishes_and_long_requests_are_not_shut_out(order, load, traffic):
    arrivals = steady(load, **traffic)
    finished = simulate(order, arrivals)
    assert share_of_capacity(finished) >= 0.9
    for work_s in (SHORT_S, LONG_S):
        offered = sum(work == work_s for *_, work in arrivals)
        assert sum(work == work_s for _, work in finished) >= offered / load / 3


def test_without_estimates_almost_nothing_would_finish(monkeypatch):
    monkeypatch.setattr(Estimate, "is_late", lambda *_: False)
    assert share_of_capacity(simulate("fifo", steady(3))) < 0.1


@pytest.mark.parametrize("order", POLICIES)
def test_a_model_at_its_cap_degrades_as_gently(order):
    finished = simulate(order, steady(3), cap=events.Cap(0, 0, 1))
    assert 0.9 <= share_of_capacity(finished, cores=1) <= 1.05


@pytest.mark.parametrize("order", POLICIES)
@pytest.mark.parametrize("has_rival", [False, True])
@pytest.mark.parametrize(("before_s", "after_s"), [(0.01, 0.1), (0.1, 0.01), (0.4, 0.04)])
def test_a_model_whose_time_changes_tenfold_is_served_again_within_a_second(
    order, has_rival, before_s, after_s
):
    change = SECONDS / 2
    own = [(at, 7, 5, before_s if at < change else after_s) for at, *_ in steady(1.5)]
    rival = [(at + 1e-4, 0, 100, 0.02) for at, *_ in steady(1.5) if has_rival]
    finished = simulate(order, sorted(own + rival), timeout_s=0.3)
    served = sorted(at for at, work_s in finished if work_s == after_s)
    gaps = [later - at for at, later in itertools.pairwise([change, *served, SECONDS])]
    assert max(gaps, default=math.inf) < 1
