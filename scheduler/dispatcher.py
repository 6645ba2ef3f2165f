"""The policy and the worker pool, joined into one state machine."""

from __future__ import annotations

from collections import deque
from typing import TypeAlias

from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events as policy
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool.pool import Pool

Event: TypeAlias = policy.Event | pool.Event

HISTORY_LENGTH = 64


class Dispatcher:
    """Takes an event and the time, and returns the actions to carry out, in order.

    The pool hears each of the policy's decisions, and the policy hears of each request that the
    pool has finished with. That exchange runs to its end within ``handle``, at one instant, so
    nothing can come between the two. Nothing else changes their state: the same events at the
    same times give the same actions, and ``history`` has the latest of them.
    """

    def __init__(self, cores: Cores, scheduler: Scheduler, power: str = "balanced") -> None:
        self.policy = scheduler
        self.pool = Pool(cores, power)
        self.history: deque[tuple[float, Event]] = deque(maxlen=HISTORY_LENGTH)
        self._actions, self._for_policy = self.pool.actions, self.pool.for_policy
        self._handlers = {**self.pool.handlers, policy.Ticked: self._tick}

    def next_alarm(self) -> float:
        """Return the time at which ``Ticked`` is due. It is in the past while there is work.

        Every turn of the loop calls this, and ``min`` is slower than a comparison.
        """
        of_policy = self.policy.alarm
        return of_policy if of_policy < self.pool.alarm else self.pool.alarm

    def handle(self, event: Event, now: float) -> list[pool.Action]:
        self.history.append((now, event))
        handlers, actions, for_policy = self._handlers, self._actions, self._for_policy
        if handler := handlers.get(type(event)):
            handler(event, now)
        else:
            for_policy.append(event)  # type: ignore[arg-type]
        while for_policy:
            for decision in self.policy.handle(for_policy.popleft(), now):
                handlers[type(decision)](decision, now)
                actions.append(decision)
        if not self.pool.settled and (actions or not isinstance(event, policy.Ticked)):
            self.pool.alarm = 0.0  # The pool ticks again, until a tick finds nothing to do.
        taken = actions.copy()
        actions.clear()
        return taken

    def describe_history(self) -> str:
        return "\n".join(f"{now!r}: {event!r}" for now, event in self.history)

    def _tick(self, ticked: policy.Ticked, now: float) -> None:
        """Serve the pool's alarm and the policy's, so that neither can keep the other waiting."""
        if self.pool.alarm <= now:
            if self.policy.helpers.wishers:  # It must hear of this before anything else.
                self._for_policy.append(policy.LoansChanged())
            self.pool.tick(now)
        if self.policy.alarm <= now:
            self._for_policy.append(ticked)
