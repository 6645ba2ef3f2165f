"""The lending of cores, case by case. The state machine's test has its rules in general."""

import itertools

from trilane import Priority
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events
from trilane.scheduler.policy.events import Finished, Lend, Resume, Start, Suspend, Ticked
from trilane.scheduler.policy.helpers import DELAY_S
from trilane.scheduler.policy.scheduler import Scheduler

LOW, MID, HIGH = Priority


class Policy:
    def __init__(self, cores, order="fifo", siblings=None):
        self.cores = Cores(range(cores), siblings=siblings)
        self.scheduler, self.ids, self.now = (
            Scheduler(self.cores, order=order),
            itertools.count(1),
            0,
        )

    def send(self, event, after_s=0):
        self.now += after_s
        self.last = self.scheduler.handle(event, self.now)
        return [type(action) for action in self.last]

    def submit(self, priority, wish=1, client=1, cap=None):
        request = events.Request(next(self.ids), client, priority, self.now, cap=cap)
        self.send(events.Submitted(request))
        if wish > 1:
            self.send(events.Wished(request.id, wish))
        return request.id

    def helpers(self, *requests):
        borrowers = [helper.request for helper in self.cores.helpers.values()]
        return list(map(borrowers.count, requests))


def test_a_newcomer_takes_a_helpers_core_at_once_and_suspends_nothing():
    policy = Policy(2)
    policy.submit(MID, wish=2)
    policy.submit(LOW)
    assert [type(action) for action in policy.last] == [Lend, Start] and not policy.cores.helpers


def test_equal_requests_share_the_cores_evenly_and_a_higher_one_takes_them():
    policy = Policy(9)
    equals = [policy.submit(LOW, wish=9) for _ in range(3)]
    assert policy.helpers(*equals) == [2, 2, 2]
    higher = policy.submit(MID, wish=3)
    assert policy.helpers(higher, *equals) == [2, 1, 1, 1]


def test_a_core_that_a_request_has_left_is_lent_only_after_a_moment():
    policy = Policy(2)
    brief, long = policy.submit(MID), policy.submit(MID, wish=2)
    policy.send(Finished(brief))
    assert policy.helpers(long) == [0] and policy.scheduler.alarm == DELAY_S
    assert policy.send(Ticked(), DELAY_S) == [Lend]


def test_two_clients_in_step_borrow_nothing_from_each_other_but_one_alone_borrows_at_once():
    policy = Policy(2)
    for request in [policy.submit(MID, wish=2) for _ in range(2)]:
        policy.send(Finished(request))
    alone = policy.submit(MID, wish=2)
    assert policy.helpers(alone) == [0]
    policy.send(Ticked(), DELAY_S)
    policy.send(Finished(alone))
    assert policy.helpers(policy.submit(MID, wish=2)) == [1]


def test_a_high_helper_comes_before_low_work_and_after_mid():
    policy = Policy(2)
    policy.submit(LOW), policy.submit(LOW)
    high = policy.submit(HIGH, wish=2)
    assert [type(action) for action in policy.last] == [Suspend, Lend]
    mid = policy.submit(MID)
    assert policy.helpers(high) == [0]
    assert policy.send(Finished(mid)) == [events.Report, Lend]
    assert policy.send(Finished(high)) == [Lend, events.Report, Resume, Resume]


def test_a_cap_counts_helpers():
    policy, cap = Policy(8), events.Cap(1, 1, 3)
    first = policy.submit(HIGH, wish=8, cap=cap)
    assert policy.helpers(first) == [2]
    second = policy.submit(HIGH, wish=8, cap=cap)
    assert sum(policy.helpers(first, second)) == 1


def test_no_helper_shares_a_physical_core_with_a_request_of_its_priority():
    policy = Policy(4, siblings={0: [1], 1: [0], 2: [3], 3: [2]})
    low = policy.submit(LOW, wish=4)
    assert policy.helpers(low) == [3]
    policy.submit(HIGH)
    assert policy.helpers(low) == [1] and len(policy.cores.free) == 1


def test_an_equal_request_gets_whichever_borrowed_core_suits_it():
    policy = Policy(4, siblings={0: [1], 1: [0]})
    policy.cores.prefer(0)
    first = policy.submit(HIGH, wish=4)
    second = policy.submit(HIGH, wish=4)
    assert policy.helpers(first, second) == [1, 1] and policy.cores.helpers[1].request == first


def test_the_fair_order_counts_the_time_of_helpers():
    policy = Policy(2, "fair")
    policy.send(Finished(policy.submit(MID, client=1, wish=2)), 1.0)
    policy.send(Finished(policy.submit(MID, client=2)), 1.5)
    blocker, _ = (policy.submit(HIGH, client=3) for _ in range(2))
    _, of_the_less_served = (policy.submit(MID, client=client) for client in (1, 2))
    policy.send(Finished(blocker))
    assert policy.last[-1].id == of_the_less_served
