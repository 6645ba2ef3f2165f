"""The worker pool's state machine: what it does on each event, and on each decision."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.protocol.worker import DropModel
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events as policy
from trilane.scheduler.pool import events
from trilane.scheduler.pool.boost import poll_on_free_cores
from trilane.scheduler.pool.endings import crash_of, ending_of
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.limits import time_limit
from trilane.scheduler.pool.loans import Lender
from trilane.scheduler.pool.models import Model, Models
from trilane.scheduler.pool.warmup import Target, WarmUps
from trilane.scheduler.pool.worker import ABANDONED, DEAD, IDLE, LOADING, RUNNING, TRIAL, Worker

_NOT_FOR_WORKERS = policy.PassOver, policy.Defer, policy.Join, policy.Deliver, policy.Requeue


class Pool:
    """Turns the policy's decisions into actions on workers, and workers' replies into endings.

    ``handlers`` has a method for each worker's event and each decision. They append to ``actions``,
    and put the requests that have ended in ``for_policy``. The dispatcher empties both.

    A request keeps its worker from the policy's ``Start`` to its ``Report``, even once that worker
    has finished or died. So every decision finds the worker that it is about.

    Warm-ups, time limits and spare workers are handled by ``tick``, which is due at ``alarm``.
    While any of them is pending, the pool is not ``settled``, and each event makes a tick due at
    once. A request on a settled pool causes none.
    """

    def __init__(self, cores: Cores, power: str) -> None:
        self._cores, self._power = cores, power
        self.actions: list[events.Action] = []
        self.for_policy: deque[policy.Event] = deque()
        self.worker_ids = itertools.count(1)
        self.lanes = Lanes(cores, self.actions, self.worker_ids)
        self.models = Models()
        self.assigned: dict[int, Worker] = {}
        """The worker of each request that has started."""
        self.alarm = 0.0
        self.settled = False
        self._regrouping = False
        self._warm_ups = WarmUps(cores, self.lanes)
        self._lender = Lender(cores, self.lanes, self._warm_ups, self.assigned)
        self.handlers: dict[type, Callable[[Any, float], None]] = {
            policy.Start: self._start,
            policy.Suspend: self._suspend,
            policy.Wait: self._wait,
            policy.Wake: self._wake,
            policy.Resume: self._resume,
            policy.Move: self._resume,
            policy.Lend: self._lend,
            **dict.fromkeys(_NOT_FOR_WORKERS, lambda *_: None),
            policy.Interrupt: self._interrupt,
            policy.Kill: self._kill,
            policy.Report: self._release,
            events.Done: self._on_done,
            events.Ready: self._on_ready,
            events.Loaded: self._on_loaded,
            events.Wished: self._on_wished,
            events.Cooperated: self._on_cooperated,
            events.Disconnected: self._on_disconnected,
            events.Died: self._on_died,
            events.Blocked: self._on_blocked,
        }

    # The policy's decisions.

    def _start(self, start: policy.Start, now: float) -> None:
        request, core = start.request, start.core
        if len(self.assigned) >= self.lanes.grows_from:
            self._grow(request, now)
        if (worker := self.lanes.ready_for(request, core)) and not self._cores.loans:
            self.assigned[request.id], worker.request, worker.core = worker, request, core
            self._run(worker, request, now)  # This is all that ``_assign`` would come to.
        else:
            self._assign(request, core, now)

    def _suspend(self, suspend: policy.Suspend, now: float) -> None:
        self.assigned[suspend.id].place(None, now)

    def _wait(self, wait: policy.Wait, now: float) -> None:
        """Stop the process too, since it may have threads that would go on without a core."""
        worker = self.assigned[wait.id]
        worker.waits = True
        self._cores.end_loans(worker.id)
        worker.place(None, now)

    def _wake(self, wake: policy.Wake, now: float) -> None:
        self.assigned[wake.id].waits = False

    def _resume(self, resume: policy.Resume | policy.Move, now: float) -> None:
        worker = self.assigned[resume.id]
        self._cores.end_loans(worker.id)
        self._advance(worker, resume.core, now)

    def _lend(self, lend: policy.Lend, now: float) -> None:
        for core in self._cores.loans.keys() & lend.cores:
            self._lender.recall(core, now)

    def _interrupt(self, interrupt: policy.Interrupt, now: float) -> None:
        worker = self.assigned[interrupt.id]
        if worker.state is RUNNING:
            worker.order(events.Interrupt(worker.id), now)
        else:
            self.for_policy.append(policy.Finished(interrupt.id))

    def _kill(self, kill: policy.Kill, now: float) -> None:
        """End a run now. A cooperating model keeps its worker, and ends on borrowed cores."""
        worker = self.assigned[kill.id]
        if worker.state is not RUNNING or (request := worker.request) is None:
            return
        if request.model in worker.cooperating and not request.is_burst:
            worker.preparing, self.settled = self.models.of(request.model), False
            worker.order(events.Abandon(worker.id), now)
        else:
            self._terminate(worker, now)

    def _release(self, report: policy.Report, now: float) -> None:
        """Free the request's worker. One that is still loading waits for a core on loan."""
        if worker := self.assigned.pop(report.id, None):
            if worker.loaded_for == report.id and report.status is not RequestStatus.FINISHED:
                self._make_up_for_trial(worker, now)
            if not worker.models:  # It may be surplus now.
                self.settled = False
            worker.request = worker.core = None
            worker.waits = False
            if worker.state is not IDLE or worker.suspended_at is not None:
                worker.place(None, now)
            if self._cores.loans:
                self._cores.end_loans(worker.id)

    # What workers do. Each event may come from one that the pool has terminated since.

    def _on_ready(self, ready: events.Ready, now: float) -> None:
        if (worker := self.lanes.by_id.get(ready.worker)) and worker.hear(ready, now):
            self.settled = False
            self.lanes.crash_looping.discard(worker.lane)
            if self._power == "save":  # The lane has shown that it can start workers on demand.
                self.lanes.min_workers[worker.lane] = 0
            self._advance(worker, worker.core, now)

    def _on_loaded(self, loaded: events.Loaded, now: float) -> None:
        worker = self.lanes.by_id.get(loaded.worker)
        if worker is None or (model := worker.preparing) is None or worker.state is not LOADING:
            return
        ended = now if worker.suspended_at is None else worker.suspended_at
        load_s = max(ended - worker.since, 0)  # Its reply may have crossed a suspension.
        worker.hear(loaded, now)
        worker.preparing = None
        if loaded.failure is not None:
            model.failed_loads, model.last_failure = model.failed_loads + 1, loaded.failure
            if model.is_code and not worker.models:
                self._terminate(worker, now)
            if worker.request is not None:
                self.for_policy.append(policy.Failed(worker.request.id, loaded.failure))
            if worker.request is not None or worker.state is DEAD:
                return
        elif model.unloaded_at is not None:
            self.actions.append(events.Send(worker.id, DropModel(model.id)))
        else:
            worker.models[model.id] = model
            self._regrouping |= model.group != worker.group
            if model.failed_loads:
                self._warm_ups.check(Target(model, lane) for lane in Priority)
            model.load_s, model.failed_loads = load_s, 0
            model.crashes.succeeded()
            if worker.request is None:
                self._try(worker, model, now)
            else:
                worker.loaded_for = worker.request.id
        self._advance(worker, worker.core, now)

    def _on_done(self, done: events.Done, now: float) -> None:
        worker = self.lanes.by_id.get(done.worker)
        if worker is None:
            return
        if done.is_spent and worker.state is ABANDONED:  # Its request, if any, is a later one.
            self._replace(worker, now)
            return
        if done.is_spent:
            self._terminate(worker, now)
        elif not worker.hear(done, now):
            return
        if worker.preparing is not None:
            worker.preparing.trial_ended, worker.preparing = True, None
            self._advance(worker, worker.core, now)
        elif worker.request is not None:
            self.for_policy.append(ending_of(worker.request, done))

    def _on_wished(self, wished: events.Wished, now: float) -> None:
        worker = self.lanes.by_id.get(wished.worker)
        if worker and worker.state is RUNNING and (request := worker.request):
            if not request.is_batch:
                self.models.of(request.model).note_wish(request.inputs, wished.cores)
            self.for_policy.append(policy.Wished(request.id, wished.cores))

    def _on_cooperated(self, cooperated: events.Cooperated, now: float) -> None:
        if worker := self.lanes.by_id.get(cooperated.worker):
            worker.cooperating |= {cooperated.model} & worker.models.keys()

    def _on_disconnected(self, disconnected: events.Disconnected, now: float) -> None:
        """Give an idle worker no more work. A busy one takes none anyway."""
        if worker := self.lanes.by_id.get(disconnected.worker):
            worker.hear(disconnected, now)

    def _on_died(self, died: events.Died, now: float) -> None:
        """Replace the worker. Its request fails if it may be the cause, and otherwise moves."""
        if (worker := self.lanes.by_id.get(died.worker)) is None:
            return
        request, model = worker.request, worker.preparing
        if died.crash_looping:
            self.lanes.crash_looping.add(worker.lane)
        if model is not None and worker.state is LOADING:
            model.note_crash(died.cause, now)
        if request is not None and (worker.state in (LOADING, RUNNING) or died.crash_looping):
            self._terminate(worker, now)
            self.for_policy.append(crash_of(request, died))
        else:
            self._replace(worker, now)

    def _on_blocked(self, blocked: events.Blocked, now: float) -> None:
        self.settled = False
        self._lender.relieve(blocked.workers, now)

    # What clients do with models.

    def on_warm_up_wanted(self, wanted: events.WarmUpWanted, now: float) -> None:
        self.settled = False
        model = self.models.of(wanted.model, wanted.device)
        self._warm_ups.add(wanted.reference, model, wanted.lanes, wanted.is_awaited)

    def on_reference_released(self, released: events.ReferenceReleased, now: float) -> None:
        self.settled = False
        self._warm_ups.remove(released.reference)

    def on_model_unloaded(self, unloaded: events.ModelUnloaded, now: float) -> None:
        if (model := self.models.pop(unloaded.model, None)) is None:
            return
        model.unloaded_at, self.settled = now, False
        for worker in list(self.lanes):
            if model.is_code and {*worker.models.values(), worker.preparing} - {None} == {model}:
                self._replace(worker, now)
                continue
            if worker.state is TRIAL and worker.preparing is model:
                worker.order(events.Interrupt(worker.id), now)
            if model.id in worker.models:
                worker.drop(model, now)

    # What time does.

    def tick(self, now: float) -> None:
        """Enforce the time limits, shrink the lanes, and lend the free cores out afresh."""
        for worker in list(self.lanes):
            if worker.id in self.lanes.by_id and self._time_limit(worker) <= now:
                if worker.state is TRIAL:
                    worker.order(events.Interrupt(worker.id), now)
                else:
                    self._replace(worker, now)
        if self._regrouping:
            done = [worker.regroup(now) for worker in self.lanes]
            self._regrouping = not all(done)
        shrinks_at = self.lanes.shrink(now)
        has_spares = self.lanes.terminate_spares(self._warm_ups.size_of, now)
        self._warm_ups.refresh()
        self._lender.lend(now)
        self.actions += self._warm_ups.announcements(now)
        if self._power == "boost":
            self.actions += poll_on_free_cores(self._cores, self.lanes, now)
        unfinished = has_spares or self._regrouping or self._warm_ups.cold or self._cores.loans
        preparing = any(worker.preparing for worker in self.lanes)
        self.settled = self._power == "balanced" and not (unfinished or preparing)
        self.alarm = min(shrinks_at, self._warm_ups.alarm, *map(self._time_limit, self.lanes))

    def _time_limit(self, worker: Worker) -> float:
        return time_limit(worker, self._power == "save" or self.lanes.is_surplus(worker))

    # The steps that those share.

    def _try(self, worker: Worker, model: Model, now: float) -> None:
        """Start a trial run, if the model is wanted warm."""
        if self._warm_ups.wants(Target(model, worker.lane)) and not model.trial_failed:
            worker.preparing, self.settled = model, False
            worker.order(events.Trial(worker.id, model.id), now)

    def _make_up_for_trial(self, worker: Worker, now: float) -> None:
        """A first run is slow. If a timeout cut it short, the same could happen to every other."""
        assert worker.request is not None
        if worker.state is IDLE and (model := worker.models.get(worker.request.model)):
            self._try(worker, model, now)

    def _grow(self, request: policy.Request, now: float) -> None:
        if self.lanes.grow(request.priority, self.models.of(request.model).group, now):
            self._warm_ups.check(Target(model, request.priority) for model in self.models.values())
            self.settled = False

    def _assign(self, request: policy.Request, core: int | None, now: float) -> None:
        if (worker := self.lanes.ready_for(request, core)) is None:
            model = self.models.of(request.model)
            worker = self.lanes.choose(request.priority, model, self._evict, now)
        self.assigned[request.id], worker.request = worker, request
        if self._cores.loans:
            self._cores.end_loans(worker.id)
        self._advance(worker, core, now)

    def _advance(self, worker: Worker, core: int | None, now: float) -> None:
        """Place a worker, and take its request one step closer to running if it has a core."""
        request = worker.request
        if core in self._cores.loans and self._cores.loans[core] != worker.id:
            self._lender.recall(core, now)
        worker.place(core, now)
        if request is None or core is None or now >= request.deadline:
            return
        if worker.state is IDLE and request.model in worker.models:
            self._run(worker, request, now)
            return
        self.settled = False
        model = self.models.of(request.model)
        if worker.state is TRIAL:  # The request itself will do what the trial run is for.
            worker.order(events.Interrupt(worker.id), now)
        elif worker.state is IDLE and model.is_resting(now):
            self.for_policy.append(policy.Failed(request.id, model.last_crash))
        elif worker.state is IDLE:
            worker.load(model, now)

    def _run(self, worker: Worker, request: policy.Request, now: float) -> None:
        model, wish = worker.models[request.model], 1
        if model.wishes and (wish := model.wish_for(request.inputs)) > 1:
            self.for_policy.append(policy.Wished(request.id, wish))
        worker.order(events.Run(worker.id, request.id, wish), now)

    def _replace(self, worker: Worker, now: float) -> None:
        """Terminate a worker. If a request was waiting for it, assign that request to another."""
        core = None if worker.id in self._cores.loans.values() else worker.core
        self._terminate(worker, now)
        if (request := worker.request) is not None:
            self._assign(request, core, now)

    def _evict(self, worker: Worker, now: float) -> None:
        """End a worker to make room. That counts against a model only if its run is cut short."""
        if worker.state is ABANDONED:
            self._terminate(worker, now)
        else:
            self.lanes.terminate(worker, now)

    def _terminate(self, worker: Worker, now: float) -> None:
        """End a worker. The model that it was busy with is kept apart from others after that."""
        culprit = worker.preparing
        if worker.request is not None and worker.state is RUNNING:
            culprit = self.models.of(worker.request.model)
        elif culprit is not None and worker.state not in (LOADING, ABANDONED):
            culprit.trial_failed = True
        if culprit is not None and culprit.unloaded_at is None:
            self.models.set_apart(culprit)
            self._warm_ups.check(Target(culprit, lane) for lane in Priority)
            self._regrouping = True
        self.settled = False
        self.lanes.terminate(worker, now)
