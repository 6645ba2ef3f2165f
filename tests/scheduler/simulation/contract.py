"""Promises 1 to 5 and 7 of docs/scheduling.md, as a judge of each of the policy's decisions."""

import collections
import math
from dataclasses import dataclass

import pytest

from trilane import Priority, RequestStatus
from trilane.scheduler.policy import events
from trilane.scheduler.policy.scheduler import INTERRUPT_GRACE_S, Scheduler

MAX_REQUESTS, MAX_CLIENT_REQUESTS = 5, 3
OUTCOMES = {
    events.Finished: RequestStatus.FINISHED,
    events.Failed: RequestStatus.FAILED,
    events.Cancelled: RequestStatus.CANCELLED,
}


@dataclass
class Seen:
    request: events.Request
    state: str  # held, queued, running or suspended
    core: int | None = None
    outcome: RequestStatus | None = None  # what the first event decided
    interrupted_at: float | None = None
    on_worker: bool = False
    suspensions: int = 0

    @property
    def priority(self):
        return self.request.priority


class Fifo(Scheduler):
    """The real policy, judged after every event that it handles."""

    order = "fifo"

    def __init__(self, cores):
        limits = {"max_requests": MAX_REQUESTS, "max_client_requests": MAX_CLIENT_REQUESTS}
        super().__init__(cores, order=self.order, **limits)
        self.allocator, self.cores = cores, sorted(cores.free)
        self.open, self.ended = {}, {}
        self.now, self.left = 0.0, False
        self.before_each_event = lambda: None

    def having(self, *states):
        return [seen for seen in self.open.values() if seen.state in states]

    def handle(self, event, now):
        self.before_each_event()
        self.now = now
        newcomer = self.note(event)
        for seen in self.open.values():
            if seen.request.deadline <= now:
                seen.outcome = seen.outcome or RequestStatus.TIMED_OUT
        limit = newcomer and self.limit_met_by(newcomer)
        if limit and not newcomer.outcome:
            newcomer.outcome = RequestStatus.REJECTED
        actions = super().handle(event, now)
        for action in actions:
            getattr(self, f"on_{type(action).__name__.lower()}")(action, self.open[action.id])
            if isinstance(action, events.Report) and action.status is RequestStatus.REJECTED:
                assert action.limit == limit
        if isinstance(event, events.Finished | events.Failed):
            assert event.id in self.ended
        if isinstance(event, events.Ticked):
            assert actions, "it asked to be woken for nothing"
        self.check()
        return actions

    def note(self, event):
        """Update the picture, and return the request that the event brings, if it brings one."""
        if isinstance(event, events.Submitted):
            self.open[event.request.id] = Seen(event.request, "held" if event.held else "queued")
            return self.open[event.request.id]
        if isinstance(event, events.ClientLeft):
            self.left = True
            for seen in self.open.values():
                if seen.request.client == event.client:
                    seen.outcome = seen.outcome or RequestStatus.CANCELLED
        elif isinstance(event, events.RequestEvent) and (seen := self.open.get(event.id)):
            if isinstance(event, events.Compiled):
                seen.state = "queued"
            else:
                seen.outcome = seen.outcome or OUTCOMES[type(event)]
                seen.on_worker &= isinstance(event, events.Cancelled)
        return None

    def limit_met_by(self, newcomer):
        """Promise 7. Only requests that still hold a place count."""
        rivals = [
            seen
            for seen in self.open.values()
            if seen is not newcomer
            and seen.priority is newcomer.priority
            and self.outlasts_now(seen)
        ]
        if sum(s.request.client == newcomer.request.client for s in rivals) >= MAX_CLIENT_REQUESTS:
            return "client"
        return "total" if len(rivals) >= MAX_REQUESTS else None

    def outlasts_now(self, seen):
        if seen.interrupted_at is not None:
            return self.now < seen.interrupted_at + INTERRUPT_GRACE_S
        return seen.outcome is None or seen.state == "running"

    def on_start(self, action, seen):
        assert seen.state == "queued", "a request starts once"
        assert not [s for s in self.having("suspended") if s.priority is seen.priority]
        self.take_core(action, seen)

    def on_resume(self, action, seen):
        assert seen.state == "suspended"
        self.take_core(action, seen)

    def take_core(self, action, seen):
        assert seen.outcome is None, "an expired, cancelled or refused request got a core"
        assert action.core in self.cores
        assert action.core not in [other.core for other in self.having("running")]
        assert max(other.priority for other in self.having("queued", "suspended")) is seen.priority
        peers = [other for other in self.having(seen.state) if other.priority is seen.priority]
        if seen.state == "queued":
            self.check_turn(seen, peers)
        else:
            assert min(other.request.id for other in peers) == seen.request.id
        seen.state, seen.core, seen.on_worker = "running", action.core, True

    def check_turn(self, seen, peers):
        assert min(other.request.id for other in peers) == seen.request.id, "first in, first out"

    def on_suspend(self, action, seen):
        assert seen.outcome is None
        self.check_victim(seen)
        seen.state, seen.core = "suspended", None
        seen.suspensions += 1

    def check_victim(self, seen):
        """Promise 2."""
        running = self.having("running")
        assert len(running) == len(self.cores), "a core was free"
        assert any(other.priority > seen.priority for other in self.having("queued", "suspended"))
        lowest = [other for other in running if other.priority is min(s.priority for s in running)]
        assert seen is max(lowest, key=lambda other: other.request.id)

    def on_interrupt(self, action, seen):
        assert seen.state == "running" and seen.outcome and seen.interrupted_at is None
        seen.interrupted_at = self.now

    def on_kill(self, action, seen):
        assert seen.on_worker and seen.outcome
        if seen.state == "running" and self.now < seen.interrupted_at + INTERRUPT_GRACE_S:
            self.check_victim(seen)
        seen.on_worker = False

    def on_report(self, action, seen):
        """Promise 5. A second report would find nothing open."""
        assert action.status is seen.outcome
        assert not seen.on_worker, "the caller heard while a worker could touch its buffers"
        timings = action.timings
        assert timings.preemptions == seen.suspensions
        if action.status is not RequestStatus.REJECTED:
            lifetime = self.now - seen.request.submitted_at
            assert timings.queue_s + timings.run_s + timings.paused_s == pytest.approx(lifetime)
        self.ended[action.id] = self.open.pop(action.id)

    def check(self):
        self.no_request_runs_while_a_higher_one_waits()
        self.no_core_idles_while_a_request_could_run()
        self.a_decided_request_ends_within_the_grace()
        self.the_alarm_is_set_for_the_next_deadline()
        self.a_lane_needs_one_worker_per_core()

    def no_request_runs_while_a_higher_one_waits(self):
        for waiting in self.having("queued", "suspended"):
            assert all(seen.priority >= waiting.priority for seen in self.having("running"))

    def no_core_idles_while_a_request_could_run(self):
        busy = [seen.core for seen in self.having("running")]
        assert sorted(busy + self.allocator.free) == self.cores
        assert not (self.allocator.free and self.having("queued", "suspended"))

    def a_decided_request_ends_within_the_grace(self):
        """Promises 3 and 4."""
        for seen in self.open.values():
            if seen.outcome is not None:
                assert seen.state == "running"
                assert self.now < seen.interrupted_at + INTERRUPT_GRACE_S

    def the_alarm_is_set_for_the_next_deadline(self):
        times = [
            seen.request.deadline
            if seen.outcome is None
            else seen.interrupted_at + INTERRUPT_GRACE_S
            for seen in self.open.values()
        ]
        assert self.alarms.lowest == min(times, default=math.inf)

    def a_lane_needs_one_worker_per_core(self):
        for priority in Priority:
            assert sum(s.on_worker for s in self.open.values() if s.priority is priority) <= len(
                self.cores
            )


class ByDeadline(Fifo):
    order = "deadline"

    def check_turn(self, seen, peers):
        assert seen is min(peers, key=lambda other: (other.request.deadline, other.request.id))


class Fair(Fifo):
    """On one core, a client that has yet to run is not passed by one that ran while it waited."""

    order = "fair"

    def __init__(self, cores):
        super().__init__(cores)
        self.lead_s = (
            collections.Counter()
        )  # by priority and two clients, since the second has queued
        self.has_run = set()

    def check_turn(self, seen, peers):
        mine = seen.request.client
        super().check_turn(seen, [other for other in peers if other.request.client == mine])
        for other in {other.request.client for other in peers} - {mine}:
            if (seen.priority, other) not in self.has_run and not self.left:
                assert not self.lead_s[seen.priority, mine, other], (
                    "it passed a client that had nothing"
                )
        self.has_run.add((seen.priority, mine))

    def on_report(self, action, seen):
        super().on_report(action, seen)
        queued = {(other.priority, other.request.client) for other in self.having("queued")}
        for key in [key for key in self.lead_s if key[::2] not in queued]:
            del self.lead_s[key]
        for priority, other in queued:
            if priority is seen.priority and self.cores == [0]:
                self.lead_s[priority, seen.request.client, other] += action.timings.run_s
