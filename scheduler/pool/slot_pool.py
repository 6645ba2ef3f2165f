"""One accelerator's workers, a process for each slot, as a state machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from trilane.runtime.protocol.worker import DropModel
from trilane.scheduler.policy import events as policy
from trilane.scheduler.pool import events
from trilane.scheduler.pool.endings import crash_of, ending_of
from trilane.scheduler.pool.limits import SLOT_LOAD_S, slot_time_limit
from trilane.scheduler.pool.models import Model
from trilane.scheduler.pool.pool import Pool
from trilane.scheduler.pool.slot_warmup import SlotWarmUps, Want
from trilane.scheduler.pool.worker import (
    ENDING_TRIAL,
    IDLE,
    LOADING,
    RUNNING,
    STARTING,
    TRIAL,
    SlotWorker,
)
from trilane.scheduler.slots import Slots

News: TypeAlias = events.WorkerEvent | policy.Action
Places: TypeAlias = dict[int, tuple["SlotPool", SlotWorker]]
"""Where each worker, or each started request, is among all the accelerators."""


class SlotPool:
    """Does for an accelerator what ``Pool`` does for the cores, and adds to the same two lists.

    A slot is free only while its worker is idle, or while it has none. So a request that starts
    waits for no other work. A warm-up takes turns like a request of its priority that is first in
    line: one for the load, and one for the trial run.

    A worker gives its device only copies of the inputs, so any run can be abandoned. The caller
    then hears at once, and the worker is killed only if the run does not end.
    """

    def __init__(self, slots: Slots, pool: Pool, by_worker: Places, by_request: Places) -> None:
        self.slots, self._ids = slots, pool.worker_ids
        self._actions, self._for_policy = pool.actions, pool.for_policy
        self._by_worker, self._by_request = by_worker, by_request
        self.workers: dict[int, SlotWorker] = {}
        """The worker of each slot that has one."""
        self.models: dict[int, Model] = {}
        self.lost_workers = 0
        """How many have died or been killed while there were models to serve."""
        self.alarm = math.inf
        self._warm_ups = SlotWarmUps()
        self._is_settled = True
        """Whether no warm-up is left to do or to announce, so that a request causes no tick."""
        self._is_crash_looping = False
        self._busy_slots, self._busy_s, self._counted_at = 0, 0.0, 0.0
        self._handlers: dict[type, Callable[[Any, SlotWorker, float], None]] = {
            policy.Interrupt: self._interrupt,
            policy.Kill: self._abandon,
            policy.Report: self._release,
            events.Ready: self._on_ready,
            events.Loaded: self._on_loaded,
            events.Done: self._on_done,
            events.Disconnected: self._on_disconnected,
            events.Died: self._on_died,
        }
        slots.free = dict.fromkeys(range(slots.count), 0)

    def handle(self, news: News, worker: SlotWorker, now: float) -> None:
        """Act on a worker's event, or on a decision about its request."""
        if handler := self._handlers.get(type(news)):
            handler(news, worker, now)
            self._offer(now)

    def busy_s(self, now: float) -> float:
        """Return how long the slots have been held or out, in sum."""
        return self._busy_s + (now - self._counted_at) * self._busy_slots

    # The policy's decisions.

    def start(self, start: policy.StartOnSlot, now: float) -> None:
        worker = self.workers.get(start.slot) or self._spawn(start.slot)
        worker.request, self._by_request[start.id] = start.request, (self, worker)
        self._advance(worker, now)
        self._offer(now)

    def _interrupt(self, interrupt: policy.Interrupt, worker: SlotWorker, now: float) -> None:
        if worker.state is RUNNING:
            worker.order(events.Interrupt(worker.id), now)
        else:
            self._for_policy.append(policy.Finished(interrupt.id))

    def _abandon(self, kill: policy.Kill, worker: SlotWorker, now: float) -> None:
        if worker.state is RUNNING and worker.request:
            worker.preparing = self.models[worker.request.model]
            worker.order(events.Abandon(worker.id), now)

    def _release(self, report: policy.Report, worker: SlotWorker, now: float) -> None:
        worker.request = None
        del self._by_request[report.id]

    # What workers do.

    def _on_ready(self, ready: events.Ready, worker: SlotWorker, now: float) -> None:
        if worker.hear(ready, now):
            self._is_crash_looping = False
            self._advance(worker, now)

    def _on_loaded(self, loaded: events.Loaded, worker: SlotWorker, now: float) -> None:
        if (model := worker.preparing) is None or worker.state is not LOADING:
            return
        load_s, worker.preparing, self._is_settled = now - worker.since, None, False
        worker.hear(loaded, now)
        if loaded.failure is not None:
            model.failed_loads, model.last_failure = model.failed_loads + 1, loaded.failure
            if worker.request is not None:
                self._for_policy.append(policy.Failed(worker.request.id, loaded.failure))
        elif model.unloaded_at is not None:
            self._actions.append(events.Send(worker.id, DropModel(model.id)))
        else:
            worker.models[model.id] = model
            model.load_s, model.failed_loads = load_s, 0
            model.crashes.succeeded()
            self._advance(worker, now)

    def _on_done(self, done: events.Done, worker: SlotWorker, now: float) -> None:
        if not worker.hear(done, now):
            return
        model, worker.preparing = worker.preparing, None
        if worker.request is not None:
            model = self.models[worker.request.model]
            self._for_policy.append(ending_of(worker.request, done))
        if model is not None and model.id in worker.models:
            worker.tried.add(model.id)
        if done.is_spent:
            self._terminate(worker, now)

    def _on_disconnected(self, event: events.Disconnected, worker: SlotWorker, now: float) -> None:
        worker.hear(event, now)

    def _on_died(self, died: events.Died, worker: SlotWorker, now: float) -> None:
        """A request that has not reached its worker yet gets a new one."""
        request, state = worker.request, worker.state
        self._is_crash_looping |= died.crash_looping
        if worker.preparing is not None and state is LOADING:
            worker.preparing.note_crash(died.cause, now)
        self._terminate(worker, now)
        if request is not None and state is STARTING and not died.crash_looping:
            self.start(policy.StartOnSlot(request.id, worker.slot, request), now)
        elif request is not None:
            self._for_policy.append(crash_of(request, died))

    # What clients do with models.

    def on_warm_up_wanted(self, wanted: events.WarmUpWanted, now: float) -> None:
        self._warm_ups.add(wanted, self.models.setdefault(wanted.model, Model(wanted.model)))
        self._is_settled = False
        self._offer(now)

    def on_reference_released(self, released: events.ReferenceReleased, now: float) -> None:
        self._warm_ups.remove(released.reference)
        self._offer(now)

    def on_model_unloaded(self, unloaded: events.ModelUnloaded, now: float) -> None:
        if (model := self.models.pop(unloaded.model, None)) is None:
            return
        model.unloaded_at = now
        for worker in self.workers.values():
            if worker.state is TRIAL and worker.preparing is model:
                worker.order(events.Interrupt(worker.id), now)
            if model.id in worker.models:
                worker.drop(model, now)
        self._offer(now)

    # What time does.

    def tick(self, now: float) -> None:
        """Enforce the time limits, and give the slots that no request has taken to the warm-ups."""
        for worker in list(self.workers.values()):
            if slot_time_limit(worker, not self.models) <= now:
                self._end_work(worker, now)
        if self._offer(now):  # The policy has its turn first.
            return
        for slot, want in self._plans().items():
            self._prepare(slot, want.model, now)
        self._offer(now)
        workers, warm_ups = self.workers.values(), self._warm_ups
        is_progressing = not self._is_crash_looping and any(w.is_warming for w in workers)
        self._actions += warm_ups.announcements(workers, is_progressing, now)
        self._is_settled = warm_ups.are_done(map(self.workers.get, range(self.slots.count)))
        self.alarm = min(warm_ups.alarm, self._next_limit())

    def _end_work(self, worker: SlotWorker, now: float) -> None:
        if worker.state is TRIAL:
            worker.order(events.Interrupt(worker.id), now)
        elif worker.state is LOADING:
            self._on_died(events.Died(worker.id, f"took over {SLOT_LOAD_S:g} s"), worker, now)
        else:
            self._terminate(worker, now)

    def _prepare(self, slot: int, model: Model, now: float) -> None:
        """Take one step of a warm-up: start the slot's worker, load the model, or try it."""
        if (worker := self.workers.get(slot)) is None:
            self._spawn(slot)
        elif model.id not in worker.models:
            worker.load(model, now)
        else:
            worker.preparing = model
            worker.order(events.Trial(worker.id, model.id), now)

    # The steps that those share.

    def _offer(self, now: float) -> bool:
        """Bring the free slots and the alarm up to date, and say if the policy has been told."""
        before, free = self.slots.free, dict.fromkeys(self._idle_slots(), 0)
        if not self._is_settled:
            free |= {slot: want.priority + 1 for slot, want in self._plans().items()}
        self._busy_s, self._counted_at = self.busy_s(now), now
        self.slots.free, self._busy_slots = free, self.slots.count - len(free)
        self.alarm = self._next_limit() if self._is_settled else 0.0
        if has_opened := any(lowest < before.get(s, math.inf) for s, lowest in free.items()):
            self._for_policy.append(policy.SlotsFreed())
        return has_opened

    def _idle_slots(self) -> Iterator[int]:
        for slot in dict.fromkeys([*self.slots.free, *range(self.slots.count)]):
            worker = self.workers.get(slot)
            if slot not in self.slots.holders and (worker is None or worker.is_unused):
                yield slot

    def _plans(self) -> dict[int, Want]:
        """Choose warm-ups for the idle slots, but for only one that serves other models."""
        is_one_out = any(
            w.preparing and w.serves_others(w.preparing) for w in self.workers.values()
        )
        plans = {}
        for slot in sorted(self._idle_slots()):
            worker = self.workers.get(slot)
            if (want := self._warm_ups.next_for(worker)) is None:
                continue
            if worker is None and self._is_crash_looping:  # Let requests try, and fail.
                continue
            if worker and worker.serves_others(want.model):
                if is_one_out:
                    continue
                is_one_out = True
            plans[slot] = want
        return plans

    def _next_limit(self) -> float:
        limits = (slot_time_limit(worker, not self.models) for worker in self.workers.values())
        return min(limits, default=math.inf)

    def _advance(self, worker: SlotWorker, now: float) -> None:
        """Take an idle worker's request one step closer to running."""
        request = worker.request
        if request is None or worker.state is not IDLE or now >= request.deadline:
            return
        if (model := self.models[request.model]).id in worker.models:
            worker.order(events.Run(worker.id, request.id), now)
        elif model.is_resting(now):
            self._for_policy.append(policy.Failed(request.id, model.last_crash))
        else:
            worker.load(model, now)

    def _spawn(self, slot: int) -> SlotWorker:
        worker = self.workers[slot] = SlotWorker(next(self._ids), slot, self._actions)
        self._by_worker[worker.id], self.slots.models[slot] = (self, worker), worker.models
        self._actions.append(events.Spawn(worker.id, worker.lane, (self.slots.name, slot)))
        return worker

    def _terminate(self, worker: SlotWorker, now: float) -> None:
        if worker.preparing is not None and worker.state in (TRIAL, ENDING_TRIAL):
            worker.preparing.trial_failed = True
        self.lost_workers += bool(self.models)
        worker.order(events.Terminate(worker.id), now)
        del self.workers[worker.slot], self._by_worker[worker.id]
        self.slots.models[worker.slot] = ()
        self._is_settled = False
