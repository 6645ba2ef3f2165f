"""The policy and the worker pools, joined into one state machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events as policy
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool.pool import Pool
from trilane.scheduler.pool.slot_pool import Places, SlotPool
from trilane.scheduler.pool.worker import Worker
from trilane.scheduler.slots import Slots

Event: TypeAlias = policy.Event | pool.Event

HISTORY_LENGTH = 64


class Dispatcher:
    """Takes an event and the time, and returns the actions to carry out, in order.

    The pool hears each of the policy's decisions, and the policy hears of each request that the
    pool has finished with. That exchange runs to its end within ``handle``, at one instant, so
    nothing can come between the two. Nothing else changes their state: the same events at the
    same times give the same actions, and ``history`` has the latest of them.

    Each accelerator has a pool of its own, which gets what concerns its workers and its models.
    """

    def __init__(self, cores: Cores, scheduler: Scheduler, power: str = "balanced") -> None:
        self.policy, self._cores = scheduler, cores
        self.pool = Pool(cores, power)
        self.history: deque[tuple[float, Event]] = deque(maxlen=HISTORY_LENGTH)
        self._actions, self._for_policy = self.pool.actions, self.pool.for_policy
        self.accelerators: dict[str, SlotPool] = {}
        self._slot_workers: Places = {}
        self._on_slots: Places = {}
        self._handlers: dict[type, Callable[[Any, float], None]] = {
            **self.pool.handlers,
            policy.Ticked: self._tick,
            policy.StartOnSlot: self._start_on_slot,
            pool.AcceleratorFound: self._add_accelerator,
            pool.WarmUpWanted: self._on_warm_up_wanted,
            pool.ReferenceReleased: self._on_reference_released,
            pool.ModelUnloaded: self._on_model_unloaded,
        }

    def next_alarm(self) -> float:
        """Return the time at which ``Ticked`` is due. It is in the past while there is work.

        Every turn of the loop calls this, and ``min`` is slower than a comparison.
        """
        alarm = self.policy.alarm if self.policy.alarm < self.pool.alarm else self.pool.alarm
        if self.accelerators:
            return min(alarm, *[each.alarm for each in self.accelerators.values()])
        return alarm

    def handle(self, event: Event, now: float) -> list[pool.Action]:
        self.history.append((now, event))
        handlers, actions, for_policy = self._handlers, self._actions, self._for_policy
        workers, on_slots = self._slot_workers, self._on_slots
        if workers and isinstance(event, pool.WorkerEvent) and event.worker in workers:
            owner, worker = workers[event.worker]
            owner.handle(event, worker, now)
        elif handler := handlers.get(type(event)):
            handler(event, now)
        else:
            for_policy.append(event)  # type: ignore[arg-type]
        while for_policy:
            for decision in self.policy.handle(for_policy.popleft(), now):
                if decision.id in on_slots:
                    owner, worker = on_slots[decision.id]
                    owner.handle(decision, worker, now)
                else:
                    handlers[type(decision)](decision, now)
                actions.append(decision)
        if not self.pool.settled and (actions or not isinstance(event, policy.Ticked)):
            self.pool.alarm = 0.0  # The pool ticks again, until a tick finds nothing to do.
        taken = actions.copy()
        actions.clear()
        return taken

    def workers(self) -> Iterator[Worker]:
        yield from self.pool.lanes
        yield from (worker for _, worker in self._slot_workers.values())

    def holders(self) -> Iterator[tuple[int, int]]:
        """Yield each core or slot that is held, with the id of its request."""
        yield from self._cores.holders.items()
        for accelerator in self.accelerators.values():
            yield from accelerator.slots.holders.items()

    def describe_history(self) -> str:
        return "\n".join(f"{now!r}: {event!r}" for now, event in self.history)

    def _tick(self, ticked: policy.Ticked, now: float) -> None:
        """Serve the pools' alarms and the policy's, so that none can keep another waiting."""
        if self.pool.alarm <= now:
            if self.policy.helpers.wishers:  # It must hear of this before anything else.
                self._for_policy.append(policy.LoansChanged())
            self.pool.tick(now)
        for accelerator in self.accelerators.values():
            if accelerator.alarm <= now:
                accelerator.tick(now)
        if self.policy.alarm <= now:
            self._for_policy.append(ticked)

    def _add_accelerator(self, found: pool.AcceleratorFound, now: float) -> None:
        slots = Slots(found.name, found.slots)
        self.accelerators[found.name] = SlotPool(
            slots, self.pool, self._slot_workers, self._on_slots
        )
        self.policy.add_accelerator(slots)

    def _start_on_slot(self, start: policy.StartOnSlot, now: float) -> None:
        assert start.request.accelerator is not None
        self.accelerators[start.request.accelerator].start(start, now)

    def _on_warm_up_wanted(self, wanted: pool.WarmUpWanted, now: float) -> None:
        self.accelerators.get(wanted.device, self.pool).on_warm_up_wanted(wanted, now)

    def _on_reference_released(self, released: pool.ReferenceReleased, now: float) -> None:
        for each in self.pools():
            each.on_reference_released(released, now)

    def _on_model_unloaded(self, unloaded: pool.ModelUnloaded, now: float) -> None:
        for each in self.pools():
            each.on_model_unloaded(unloaded, now)

    def pools(self) -> list[Pool | SlotPool]:
        return [self.pool, *self.accelerators.values()]
