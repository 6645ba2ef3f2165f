"""A judge of the policy, by promises 1 to 5 and 7 of docs/scheduling.md."""

import collections
import math

import pytest
from msgspec.structs import replace

from tests.scheduler.simulation.batches import BatchJudge
from tests.scheduler.simulation.lending import LendingJudge
from tests.scheduler.simulation.seen import Seen
from tests.scheduler.simulation.slots import SlotJudge
from trilane import Priority, RequestStatus
from trilane.scheduler.policy import events, turns
from trilane.scheduler.policy.lifecycle import INTERRUPT_GRACE_S
from trilane.scheduler.policy.scheduler import SLOT_READER_S, Scheduler
from trilane.scheduler.policy.turns import REST_S

MAX_REQUESTS, MAX_CLIENT_REQUESTS = 5, 3
STARTS = events.Start, events.StartOnSlot
WORKERS_WORD = RequestStatus.FINISHED, RequestStatus.FAILED
OUTCOMES = {
    events.Finished: RequestStatus.FINISHED,
    events.Failed: RequestStatus.FAILED,
    events.Cancelled: RequestStatus.CANCELLED,
}


class Fifo(BatchJudge, LendingJudge, SlotJudge, Scheduler):
    """The real policy, judged after every event that it handles."""

    order = "fifo"

    def __init__(self, cores):
        limits = {"max_requests": MAX_REQUESTS, "max_client_requests": MAX_CLIENT_REQUESTS}
        super().__init__(cores, order=self.order, **limits)
        self.allocator, self.cores = cores, sorted(cores.free)
        self.open, self.ended, self.slots = {}, {}, {}
        self.now, self.left, self.newcomer = 0.0, False, None
        self.got_core_at, self.is_behind = {}, False
        self.has_called_off_the_cores = False
        self.debts = set()  # the kinds that have lost a turn
        self.longest_s = collections.defaultdict(float)  # how long each model has needed
        self.before_each_event = lambda: None

    def having(self, *states):
        return [seen for seen in self.open.values() if seen.state in states]

    def waiting(self, accelerator=None):
        """The requests that could use a core, or a slot: those at their cap do not count."""
        there = (
            s for s in self.having("queued", "suspended") if s.request.accelerator == accelerator
        )
        at_cap = self.at_cap_of_slots if accelerator else self.at_cap
        return [s for s in there if not (s.outcome or at_cap(s) or self.is_full_for(s))]

    def is_full_for(self, seen):
        """Whether too many requests like it wait for their calls."""
        callers = [s.pipeline for s in self.open.values() if s.awaited - {"reader"}]
        most = len(self.cores) + turns.SPARE_CALLERS
        return seen.state == "queued" and callers.count(seen.pipeline) >= most

    def on_defer(self, action, seen):
        assert self.is_full_for(seen)

    def sharing_the_cap_of(self, seen):
        cap = seen.request.cap
        return [other for other in self.having("running") if cap and other.request.cap == cap]

    def at_cap(self, seen):
        sharing = self.sharing_the_cap_of(seen)
        held = sum(other.priority >= seen.priority for other in sharing)
        held += sum(len(other.borrowed) for other in sharing if not other.yields_to(seen))
        return seen.request.cap and held >= seen.request.cap.cores

    def room_under_the_cap_of(self, seen):
        held = sum(1 + len(other.borrowed) for other in self.sharing_the_cap_of(seen))
        return seen.request.cap.cores - held if seen.request.cap else math.inf

    def in_use(self):
        return [core for seen in self.having("running") for core in (seen.core, *seen.borrowed)]

    def handle(self, event, now):
        self.before_each_event()
        for seen in self.open.values():
            seen.helper_s += len(seen.borrowed) * (now - self.now)
        self.now = now
        newcomer = self.newcomer = self.note(event)
        for seen in self.open.values():
            if seen.request.deadline <= now:
                seen.decide(RequestStatus.TIMED_OUT)
        self.note_call(newcomer)
        unstarted = {seen.request.id for seen in self.having("held", "queued")}
        actions = super().handle(event, now)
        skips = [a for a in actions if a.id in unstarted and not isinstance(a, STARTS)]
        own = sum(not self.open[action.id].request.parent for action in skips)
        assert own <= (len(Priority) + 1 + len(self.slots)) * turns.STEP + 1, (
            "its work has no bound"
        )
        self.is_behind = len(skips) >= turns.STEP and self.alarm <= now + REST_S
        for action in actions:
            if isinstance(action, events.Report) and action.status is RequestStatus.REJECTED:
                self.check_refusal(action, newcomer, len(skips) > turns.STEP)
            getattr(self, f"on_{type(action).__name__.lower()}")(action, self.open.get(action.id))
        if newcomer and newcomer.request.id in self.open and not newcomer.request.parent:
            assert not self.limit_met_by(newcomer, self.open.values())
        if isinstance(event, events.Crowded):
            self.check_placement()
        if isinstance(event, events.Finished | events.Failed):
            assert event.id in self.ended
        if isinstance(event, events.Ticked):
            assert actions or self.alarm > now, "it would be woken for ever"
        self.check()
        return actions

    def note(self, event):
        """Update the picture, and return the request that the event brings, if it brings one."""
        if isinstance(event, events.Submitted):
            seen = self.open[event.request.id] = Seen(event.request, "held")
            if not event.held:
                self.note_queued(seen)
            return seen
        if isinstance(event, events.ClientLeft):
            self.left = True
            for seen in self.open.values():
                if seen.request.client == event.client:
                    seen.decide(RequestStatus.CANCELLED)
        elif isinstance(event, events.RequestEvent) and (seen := self.open.get(event.id)):
            self.note_news(seen, event)
        return None

    def note_news(self, seen, event):
        if isinstance(event, events.Compiled):
            seen.request = replace(seen.request, model=event.model, accelerator=event.accelerator)
            self.note_queued(seen)
        elif isinstance(event, events.Wished):
            seen.wish = max(seen.wish, event.cores)
        elif isinstance(event, events.Disbanded):
            seen.request = replace(seen.request, followers=0)
        elif isinstance(event, events.ReaderReady | events.ReaderBehind):
            self.note_reader(seen, event)
        elif isinstance(event, events.Computed):
            seen.left_out = {} if seen.outcome else event.left_out
        else:
            self.note_batchs_end(seen, event)
            seen.decide(OUTCOMES[type(event)])
            seen.on_worker &= isinstance(event, events.Cancelled)

    def note_call(self, call):
        if call is None or not call.request.parent or call.outcome:
            return
        parent = ancestor = self.open.get(call.request.parent)
        while ancestor and ancestor.request.parent and not ancestor.outcome:
            ancestor = self.open[ancestor.request.parent]
        if ancestor is None or ancestor.outcome:
            call.decide(RequestStatus.CANCELLED)
        else:
            parent.awaited.add(call.request.id)

    def note_reader(self, seen, event):
        keeps_its_slot = seen.state == "on_slot" and isinstance(event, events.ReaderBehind)
        if keeps_its_slot and not seen.outcome:
            deadline = min(seen.request.deadline, self.now + SLOT_READER_S)
            seen.request = replace(seen.request, deadline=deadline)
            self.note_need(seen, self.now - seen.request.submitted_at)
        elif not seen.outcome:
            seen.request = replace(seen.request, deadline=getattr(event, "deadline", math.inf))
            seen.has_yielded = True
            self.note_need(seen, self.now - seen.request.submitted_at)
            if isinstance(event, events.ReaderBehind):
                seen.awaited.add("reader")
            else:
                seen.wake("reader")

    def note_need(self, seen, seconds):
        self.longest_s[seen.request.model] = max(self.longest_s[seen.request.model], seconds)

    def note_queued(self, seen):
        seen.state, request = "queued", seen.request
        self.has_called_off_the_cores |= bool(
            request.parent and (request.accelerator or request.rows)
        )
        seen.is_owed = seen.kind in self.debts and seen.request.deadline < math.inf

    def check_refusal(self, report, newcomer, ended_a_batch):
        """Promise 7. Only requests that still hold a place count, unless very many are overdue."""
        holding = [s for s in self.open.values() if ended_a_batch or self.outlasts_now(s)]
        assert not newcomer.request.parent, "a request was accepted, and then its call was not"
        assert report.limit and report.limit == self.limit_met_by(newcomer, holding)
        newcomer.decide(RequestStatus.REJECTED)

    def limit_met_by(self, newcomer, others):
        rivals = [s for s in others if s is not newcomer and s.priority is newcomer.priority]
        rivals = [s for s in rivals if not (s.request.parent or s.request.is_batch)]
        clients = [s.request.client for s in rivals for _ in range(1 + s.request.followers)]
        if clients.count(newcomer.request.client) >= MAX_CLIENT_REQUESTS:
            return "client"
        return "total" if len(clients) >= MAX_REQUESTS else None

    def outlasts_now(self, seen):
        if seen.batch and seen.outcome and not seen.batch.outlives(seen):
            seen = seen.batch
            return seen.has_place and (seen.interrupted_at is None or self.outlasts_now(seen))
        if seen.interrupted_at is not None:
            return self.now < seen.interrupted_at + INTERRUPT_GRACE_S
        return seen.outcome is None or seen.has_place

    def on_join(self, action, _):
        self.open[action.id] = Seen(None, "joined")
        super().on_join(action, self.open[action.id])

    def on_start(self, action, seen):
        first = self.first_of(action, seen)
        assert first.state == "queued", "a request starts once"
        assert not [s for s in self.peers_of(first) if s.state == "suspended"]
        self.take_core(action, first)
        self.begin(seen, first)

    def on_resume(self, action, seen):
        assert seen.state == "suspended"
        self.take_core(action, seen)

    def take_core(self, action, seen):
        assert seen.outcome is None, "an expired, cancelled or refused request got a core"
        assert action.core in self.cores and not self.is_full_for(seen)
        assert action.core not in self.in_use()
        assert max(other.priority for other in self.waiting()) is seen.priority
        free = set(self.cores) - {other.core for other in self.having("running")}
        free -= {c for s in self.having("running") if not s.yields_to(seen) for c in s.borrowed}
        assert action.core not in self.allocator.crowded or free <= self.allocator.crowded
        self.check_order(seen)
        seen.state, seen.core, seen.on_worker = "running", action.core, True
        self.got_core_at[action.id] = self.now

    def check_order(self, seen):
        peers = [other for other in self.peers_of(seen) if other.state == seen.state]
        on_time = [other for other in peers if not other.passed_over]
        if seen.state == "suspended":
            assert min(other.request.id for other in peers) == seen.request.id
        elif calls := [other.request for other in peers if other.request.parent]:
            assert seen.request is min(calls, key=lambda call: (-call.depth, call.id))
        elif seen.passed_over:
            assert not on_time, "a late request took a core from one that could finish"
            assert seen.request.deadline == max(other.request.deadline for other in peers)
        elif not seen.is_owed:
            self.check_turn(seen, on_time)

    def peers_of(self, seen):
        return [s for s in self.waiting(seen.request.accelerator) if s.priority is seen.priority]

    def on_passover(self, action, seen):
        """Only a request with too little time left, by a run of its model, loses its turn."""
        assert seen.state == "queued" and not seen.passed_over and not seen.outcome
        assert seen.request.deadline - self.now < 1.5 * action.took_s
        assert action.took_s <= self.longest_s[seen.request.model] + 1e-9
        seen.passed_over = True
        self.debts.add(seen.kind)

    def check_turn(self, seen, peers):
        assert min(other.request.id for other in peers) == seen.request.id, "first in, first out"

    def on_suspend(self, action, seen):
        assert seen.outcome is None and not seen.borrowed
        urgent = [s for s in self.having("running") if s.helper_rank is Priority.HIGH]
        if not (seen.priority is Priority.LOW and any(other.wants_more for other in urgent)):
            self.check_victim(seen)
        seen.state, seen.core = "suspended", None
        seen.suspensions += 1

    def on_wait(self, action, seen):
        assert seen.state in ("running", "suspended") and seen.awaited and not seen.borrowed
        seen.state, seen.core = "waiting", None

    def on_wake(self, action, seen):
        """If a call arrives just as the one before expires, its parent wakes and waits anew."""
        if self.newcomer and seen.awaited == {self.newcomer.request.id}:
            assert seen.state == "waiting"
            seen.state = "suspended"
        else:
            assert seen.state == "suspended" and not seen.awaited

    def check_victim(self, seen):
        """Promise 2."""
        running = self.having("running")
        higher = [other for other in self.waiting() if other.priority > seen.priority]
        assert higher
        sharing = self.sharing_the_cap_of(seen)
        cap_is_full = sharing and not self.room_under_the_cap_of(seen)
        if cap_is_full and any(other.request.cap == seen.request.cap for other in higher):
            running = sharing
        else:
            assert len(running) == len(self.cores), "a core was free, or had a helper"
        lowest = [other for other in running if other.priority is min(s.priority for s in running)]
        assert seen is max(lowest, key=lambda other: other.request.id)

    def on_interrupt(self, action, seen):
        self.excuse_stopping(seen)
        assert seen.has_place and seen.outcome and seen.interrupted_at is None
        seen.interrupted_at = self.now

    def on_kill(self, action, seen):
        self.excuse_stopping(seen)
        assert seen.on_worker and seen.outcome
        if seen.has_place and self.now < seen.interrupted_at + INTERRUPT_GRACE_S:
            assert seen.state == "running", "an accelerator's request was displaced"
            self.check_victim(seen)
        seen.on_worker = False

    def on_report(self, action, seen):
        """Promise 5. A second report would find nothing open."""
        started = seen.state not in ("held", "queued")
        if seen.request.is_batch:
            seen.outcome = seen.outcome if seen.outcome in WORKERS_WORD else action.status
            seen.causes.add(action.status)
        if seen.batch:
            self.leave_batch(seen)
        is_stopped = seen.outcome in (RequestStatus.TIMED_OUT, RequestStatus.CANCELLED)
        if started and not (is_stopped and seen.request.parent):  # Its parent may end just then.
            assert action.status is seen.outcome
        assert action.status in seen.causes
        assert not seen.on_worker, "the caller heard while a worker could touch its buffers"
        timings = action.timings
        assert timings.preemptions == seen.suspensions
        assert not seen.borrowed
        assert timings.cores == (0 if seen.request.accelerator else seen.most_cores) or not started
        assert timings.helper_s == pytest.approx(seen.helper_s)
        needed_s = timings.run_s + timings.paused_s + timings.waiting_s
        if action.status is not RequestStatus.REJECTED:
            lifetime = self.now - seen.request.submitted_at
            assert timings.queue_s + needed_s == pytest.approx(lifetime)
        timed_out = action.status is RequestStatus.TIMED_OUT
        if started:
            self.note_need(seen, needed_s + timed_out * timings.queue_s / 2)
        for call in seen.awaited - {"reader"}:
            self.open[call].decide(action.status if timed_out else RequestStatus.CANCELLED)
        if parent := self.open.get(seen.request.parent):
            parent.wake(action.id)
        self.ended[action.id] = self.open.pop(action.id)

    def check(self):
        assert sorted(self.in_use() + self.allocator.free) == self.cores
        self.each_batch_keeps_its_promises()
        if not self.is_behind:
            self.no_slot_idles_while_a_request_could_run()
            self.no_request_runs_while_a_higher_one_waits()
            self.no_core_idles_while_a_request_could_run()
            self.no_helper_delays_a_request()
        self.no_cap_is_exceeded()
        self.a_decided_request_ends_within_the_grace()
        self.the_alarm_is_set_for_the_next_deadline()
        self.a_request_waits_without_a_core()
        self.a_lane_needs_one_worker_per_core()

    def no_request_runs_while_a_higher_one_waits(self):
        for waiting in self.waiting():
            assert all(seen.priority >= waiting.priority for seen in self.having("running"))

    def no_core_idles_while_a_request_could_run(self):
        assert not (self.allocator.free and self.waiting())

    def no_cap_is_exceeded(self):
        assert all(self.room_under_the_cap_of(seen) >= 0 for seen in self.having("running"))

    def a_decided_request_ends_within_the_grace(self):
        """Promises 3 and 4."""
        for seen in self.open.values():
            if seen.outcome is not None and seen.state in ("held", "queued"):
                assert self.alarm <= self.now + REST_S
            elif seen.outcome is not None:
                assert (runner := seen.batch or seen).has_place
                assert self.now < runner.interrupted_at + INTERRUPT_GRACE_S

    def the_alarm_is_set_for_the_next_deadline(self):
        times = [
            seen.request.deadline + REST_S * (seen.state in ("held", "queued"))
            if seen.outcome is None
            else seen.interrupted_at + INTERRUPT_GRACE_S
            for seen in self.open.values()
            if seen.outcome is None or seen.has_place
        ]
        assert self.alarm <= min(times, default=math.inf)
        assert self.open or self.alarm == math.inf, "an idle daemon would be woken"

    def a_request_waits_without_a_core(self):
        for seen in self.open.values():
            assert (seen.state == "waiting") == bool(seen.awaited)
            assert seen.awaited - {"reader"} <= self.open.keys()

    def a_lane_needs_one_worker_per_core(self):
        """That is for each level of calls, and each cap, whose suspended requests others may pass.

        Generators come on top, and have limits of their own. Calls that share a core or need none
        let more requests start, but only so many of each model.
        """
        working = (s for s in self.open.values() if s.on_worker and not s.has_yielded)
        working = (s for s in working if not s.request.accelerator)
        if self.has_called_off_the_cores:
            started = [(s.pipeline, s.request.cap) for s in working]
            most = 2 * len(self.cores) + turns.SPARE_CALLERS - 1
        else:
            started = [(s.priority, s.request.cap, s.request.depth) for s in working]
            most = len(self.cores)
        assert max(collections.Counter(started).values(), default=0) <= most
