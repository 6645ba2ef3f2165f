"""Clauses 1 to 5 and 7 as invariants of random histories.

The machine knows only the events that it sent and the actions that came back. From them it keeps
its own picture of the cores, and judges each action by the contract.
"""

import collections
import math
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from trilane import Priority, RequestStatus
from trilane.scheduler.policy import events
from trilane.scheduler.policy.scheduler import STOP_GRACE_S, Scheduler

MAX_REQUESTS, MAX_CLIENT_REQUESTS = 5, 3
CLIENTS = st.integers(1, 3)
PICK = st.integers(0, 1000)
STEPS_S = st.sampled_from([0, 0, 0, 0.004, 0.02, 0.3])


@dataclass
class Seen:
    request: events.Request
    state: str  # held, queued, running or suspended
    core: int | None = None
    pending_outcome: RequestStatus | None = None  # what the first event decided
    interrupted_at: float | None = None
    on_worker: bool = False
    suspensions: int = 0

    @property
    def level(self):
        return self.request.priority


class Contract(RuleBasedStateMachine):
    order = "fifo"

    @initialize(cores=st.sampled_from([[0], [3, 5], [0, 1, 2]]))
    def set_up(self, cores):
        self.cores = cores
        self.scheduler = Scheduler(
            cores,
            order=self.order,
            max_requests=MAX_REQUESTS,
            max_client_requests=MAX_CLIENT_REQUESTS,
        )
        self.now = 0.0
        self.open = {}
        self.ended = {}
        self.count = 0
        self.left = False

    def having(self, *states):
        return [seen for seen in self.open.values() if seen.state in states]

    # The world.

    @rule(
        burst=st.lists(
            st.tuples(
                CLIENTS,
                st.sampled_from(Priority),
                st.sampled_from([math.inf, math.inf, 1, 0.03, 0.002]),
                st.sampled_from([False, False, False, True]),
            ),
            min_size=1,
            max_size=4,
        ),
        in_transit=st.sampled_from([0, 0.003]),
        step=STEPS_S,
    )
    def submit(self, burst, in_transit, step):
        self.now += step
        for client, priority, timeout, held in burst:
            self.count += 1
            sent = self.now - in_transit
            request = events.Request(self.count, client, priority, sent, sent + timeout)
            self.open[request.id] = Seen(request, "held" if held else "queued")
            self.send(events.Submitted(request, held), newcomer=self.open[request.id])

    @precondition(lambda self: self.having("running", "suspended"))
    @rule(pick=PICK, ok=st.booleans(), step=STEPS_S)
    def worker_answers(self, pick, ok, step):
        """A suspended worker's answer may have been on its way."""
        self.now += step
        seen = choose(self.having("running", "suspended"), pick)
        seen.on_worker = False
        seen.pending_outcome = seen.pending_outcome or (
            RequestStatus.FINISHED if ok else RequestStatus.FAILED
        )
        self.send((events.Finished if ok else events.Failed)(seen.request.id))
        assert seen.request.id in self.ended

    @precondition(lambda self: self.having("held"))
    @rule(pick=PICK, ok=st.booleans())
    def compilation_ends(self, pick, ok):
        seen = choose(self.having("held"), pick)
        if ok:
            seen.state = "queued"
        else:
            seen.pending_outcome = RequestStatus.FAILED
        self.send((events.Released if ok else events.Failed)(seen.request.id))

    @precondition(lambda self: self.open)
    @rule(pick=PICK, step=STEPS_S)
    def cancel(self, pick, step):
        self.now += step
        seen = choose(list(self.open.values()), pick)
        seen.pending_outcome = seen.pending_outcome or RequestStatus.CANCELLED
        self.send(events.Cancelled(seen.request.id))

    @rule(client=CLIENTS)
    def client_leaves(self, client):
        self.left = True
        for seen in self.open.values():
            if seen.request.client == client:
                seen.pending_outcome = seen.pending_outcome or RequestStatus.CANCELLED
        self.send(events.ClientLeft(client))

    @precondition(lambda self: self.ended)
    @rule(
        pick=PICK,
        kind=st.sampled_from([events.Finished, events.Failed, events.Cancelled, events.Released]),
    )
    def late_news_changes_nothing(self, pick, kind):
        assert self.scheduler.handle(kind(choose(list(self.ended), pick)), self.now) == []

    @precondition(lambda self: self.scheduler.next_alarm() < math.inf)
    @rule()
    def sleep_until_the_alarm(self):
        self.now = self.scheduler.next_alarm()
        assert self.send(events.Ticked()), "it asked to be woken for nothing"

    def teardown(self):
        """Clause 5: with workers that never answer, everything still ends."""
        if hasattr(self, "open"):
            for client in (1, 2, 3):
                self.client_leaves(client)
            self.now += STOP_GRACE_S
            self.send(events.Ticked())
            assert sorted(self.ended) == list(range(1, self.count + 1))
            assert self.scheduler.next_alarm() == math.inf

    # The judge of each action.

    def send(self, event, newcomer=None):
        for seen in self.open.values():
            if seen.request.deadline <= self.now:
                seen.pending_outcome = seen.pending_outcome or RequestStatus.TIMED_OUT
        limit = newcomer and self.limit_met_by(newcomer)
        if limit and not newcomer.pending_outcome:
            newcomer.pending_outcome = RequestStatus.REJECTED
        actions = self.scheduler.handle(event, self.now)
        for action in actions:
            getattr(self, f"on_{type(action).__name__.lower()}")(action, self.open[action.id])
            if isinstance(action, events.Report) and action.status is RequestStatus.REJECTED:
                assert action.limit == limit
        return actions

    def limit_met_by(self, newcomer):
        """Clause 7. Only requests that still hold a place count."""
        rivals = [
            seen
            for seen in self.open.values()
            if seen is not newcomer and seen.level is newcomer.level and self.outlasts_now(seen)
        ]
        if sum(s.request.client == newcomer.request.client for s in rivals) >= MAX_CLIENT_REQUESTS:
            return "client"
        return "total" if len(rivals) >= MAX_REQUESTS else None

    def outlasts_now(self, seen):
        if seen.interrupted_at is not None:
            return self.now < seen.interrupted_at + STOP_GRACE_S
        return seen.pending_outcome is None or seen.state == "running"

    def on_start(self, action, seen):
        assert seen.state == "queued", "a request starts once"
        assert not [s for s in self.having("suspended") if s.level is seen.level]
        self.take_core(action, seen)

    def on_resume(self, action, seen):
        assert seen.state == "suspended"
        self.take_core(action, seen)

    def take_core(self, action, seen):
        assert seen.pending_outcome is None, "an expired, cancelled or refused request got a core"
        assert action.core in self.cores
        assert action.core not in [other.core for other in self.having("running")]
        assert max(other.level for other in self.having("queued", "suspended")) is seen.level
        peers = [other for other in self.having(seen.state) if other.level is seen.level]
        if seen.state == "queued":
            self.check_turn(seen, peers)
        else:
            assert min(other.request.id for other in peers) == seen.request.id
        seen.state, seen.core, seen.on_worker = "running", action.core, True

    def check_turn(self, seen, peers):
        assert min(other.request.id for other in peers) == seen.request.id, "first in, first out"

    def on_suspend(self, action, seen):
        assert seen.pending_outcome is None
        self.check_victim(seen)
        seen.state, seen.core = "suspended", None
        seen.suspensions += 1

    def check_victim(self, seen):
        """Clause 2."""
        running = self.having("running")
        assert len(running) == len(self.cores), "a core was free"
        assert any(other.level > seen.level for other in self.having("queued", "suspended"))
        lowest = [other for other in running if other.level is min(s.level for s in running)]
        assert seen is max(lowest, key=lambda other: other.request.id)

    def on_interrupt(self, action, seen):
        assert seen.state == "running" and seen.pending_outcome and seen.interrupted_at is None
        seen.interrupted_at = self.now

    def on_kill(self, action, seen):
        assert seen.on_worker and seen.pending_outcome
        if seen.state == "running" and self.now < seen.interrupted_at + STOP_GRACE_S:
            self.check_victim(seen)
        seen.on_worker = False

    def on_report(self, action, seen):
        """Clause 5. A second report would find nothing open."""
        assert action.status is seen.pending_outcome
        assert not seen.on_worker, "the caller heard while a worker could touch its buffers"
        timings = action.timings
        assert timings.preemptions == seen.suspensions
        if action.status is not RequestStatus.REJECTED:
            lifetime = self.now - seen.request.submitted_at
            assert timings.queue_s + timings.run_s + timings.paused_s == pytest.approx(lifetime)
        self.ended[action.id] = self.open.pop(action.id)

    # What holds between events.

    @invariant()
    def no_request_runs_while_a_higher_one_waits(self):
        for waiting in self.having("queued", "suspended"):
            assert all(seen.level >= waiting.level for seen in self.having("running"))

    @invariant()
    def no_core_idles_while_a_request_could_run(self):
        busy = [seen.core for seen in self.having("running")]
        assert sorted(busy + self.scheduler.free_cores) == self.cores
        assert not (self.scheduler.free_cores and self.having("queued", "suspended"))

    @invariant()
    def a_decided_request_ends_within_the_grace(self):
        """Clauses 3 and 4."""
        for seen in self.open.values():
            if seen.pending_outcome is not None:
                assert seen.state == "running"
                assert self.now < seen.interrupted_at + STOP_GRACE_S

    @invariant()
    def the_alarm_is_set_for_the_next_deadline(self):
        times = [
            seen.request.deadline
            if seen.pending_outcome is None
            else seen.interrupted_at + STOP_GRACE_S
            for seen in self.open.values()
        ]
        assert self.scheduler.next_alarm() == min(times, default=math.inf)

    @invariant()
    def a_lane_needs_one_worker_per_core(self):
        for level in Priority:
            assert sum(s.on_worker for s in self.open.values() if s.level is level) <= len(
                self.cores
            )


def choose(candidates, pick):
    return candidates[pick % len(candidates)]


class ByDeadline(Contract):
    order = "deadline"

    def check_turn(self, seen, peers):
        assert seen is min(peers, key=lambda other: (other.request.deadline, other.request.id))


class Fair(Contract):
    """On one core, an app that has yet to run is not passed by one that ran while it waited."""

    order = "fair"

    def __init__(self):
        super().__init__()
        self.lead_s = collections.Counter()  # by level and two apps, since the second has queued
        self.has_run = set()

    def check_turn(self, seen, peers):
        mine = seen.request.client
        super().check_turn(seen, [other for other in peers if other.request.client == mine])
        for other in {other.request.client for other in peers} - {mine}:
            if (seen.level, other) not in self.has_run and not self.left:
                assert not self.lead_s[seen.level, mine, other], "it passed an app that had nothing"
        self.has_run.add((seen.level, mine))

    def on_report(self, action, seen):
        super().on_report(action, seen)
        queued = {(other.level, other.request.client) for other in self.having("queued")}
        for key in [key for key in self.lead_s if key[::2] not in queued]:
            del self.lead_s[key]
        for level, other in queued:
            if level is seen.level and self.cores == [0]:
                self.lead_s[level, seen.request.client, other] += action.timings.run_s


TestFifo, TestDeadline, TestFair = (kind.TestCase for kind in (Contract, ByDeadline, Fair))
TestFifo.settings = TestDeadline.settings = TestFair.settings = settings(
    max_examples=200, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
