"""The part of the world that checks what must hold between events."""

import collections

from tests.scheduler.simulation import slots
from trilane import Priority
from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool import lanes
from trilane.scheduler.pool.limits import PATIENCE_S, TRIAL_PATIENCES


class Invariants:
    def each_started_request_has_a_worker(self):
        """This holds whenever the policy is asked, or its decision could find no worker."""
        started = self.contract.having("running", "suspended", "waiting")
        assert {seen.request.id for seen in started} == self.pool.assigned.keys()

    def no_core_is_lost_or_given_twice(self):
        cores = self.cores
        assert sorted([*cores.free, *cores.holders, *cores.helpers]) == self.contract.cores
        assert sorted(self.contract.in_use() + cores.free) == self.contract.cores
        assert not cores.helpers.keys() & cores.loans
        for seen in self.contract.having("running"):
            process = self.processes[self.pool.assigned[seen.request.id].id]
            assert isinstance(process.task, pool.Run) or not seen.borrowed
        holders = {core: self.pool.assigned[request].id for core, request in cores.holders.items()}
        users = [*holders.items(), *cores.loans.items()]
        assert len({worker for _, worker in users}) == len(users), "a worker has two cores"
        assert not any(self.processes[worker].terminated for _, worker in users)
        for process in self.on_cores:
            if process.computes:
                assert (process.pinned_to, process.id) in users, "it runs on another's core"
        if self.pool.alarm > self.now:
            shared = [c for c in cores.loans if c in holders and holders[c] not in self.blocked]
            for core in shared:
                guest, host = self.processes[cores.loans[core]], self.processes[holders[core]]
                is_awaited = self.reload and self.reload.may_share(guest, host)
                assert is_awaited or guest.lane > host.lane == Priority.LOW
                assert isinstance(guest.task, pool.Load | pool.Trial) or guest.abandoned

    def a_model_that_has_cost_a_worker_is_kept_apart(self):
        for process in self.on_cores:
            is_at_rest = self.pool.alarm > self.now and self.pool.lanes.by_id[process.id].is_unused
            if is_at_rest and process.models & self.costly:
                assert len(process.models) == 1

    def no_worker_is_stuck(self):
        """Each is idle, is going to reply, waits for a core, or has an alarm that will free it."""
        for process in self.on_cores:
            assert process.task or not process.stopped, "an idle worker is suspended"
            if process.computes and (isinstance(process.task, pool.Trial) or process.abandoned):
                task = self.requests[process.task.request] if process.abandoned else process.task
                patience_s = max(PATIENCE_S, self.load_s[task.model])
                limit_s = patience_s * (1 if process.interrupted else TRIAL_PATIENCES)
                left_s = max(limit_s - process.task_s, 0) if task.model in self.models else 1
                assert self.pool.alarm <= self.now + left_s + 1e-6, "an unwanted run has no limit"
        for seen in self.contract.having("running"):
            process = self.processes[self.pool.assigned[seen.request.id].id]
            waits = process.computes or process.replies or not process.started
            assert waits or seen.request.deadline <= self.now, "a request holds a core in vain"
        if self.pool.alarm > self.now:
            polling = [p for p in self.alive if p.polls and not p.task and not p.dead]
            assert all(self.cores.loans.get(p.pinned_to) == p.id for p in polling)
            if len(self.cores.free) > len(self.cores.loans) - len(polling):
                unassigned = [w.id for w in self.pool.lanes if not w.request]
                stopped = [p for p in self.alive if p.stopped and p.id in unassigned]
                assert not stopped, "a core idles beside a warm-up"

    def each_request_has_one_outcome(self):
        assert self.outcomes.keys() == self.contract.ended.keys()
        assert sorted([*self.outcomes, *self.contract.open]) == sorted(self.requests)

    def no_lane_is_short_or_overgrown(self):
        for lane in Priority:
            workers, width = [w for w in self.pool.lanes if w.lane is lane], self.cores.count
            assert len(workers) >= (0 if self.power == "save" else min(width, lanes.KEPT))
            groups = collections.Counter(w.group for w in workers if w.group and not w.request)
            assert max(groups.values(), default=0) <= 2 * width + 1 + self.most_waiting

    def check(self):
        try:
            self.each_started_request_has_a_worker()
            self.no_core_is_lost_or_given_twice()
            self.no_worker_is_stuck()
            if self.pool.alarm > self.now:
                self.contract.no_wish_goes_unmet()
            self.a_model_that_has_cost_a_worker_is_kept_apart()
            self.each_request_has_one_outcome()
            self.no_lane_is_short_or_overgrown()
            slots.check_workers(self)
            if self.reload:
                self.reload.it_does_not_wait_for_ever()
        except AssertionError as error:
            error.add_note(f"The last events were:\n{self.dispatcher.describe_history()}")
            raise
