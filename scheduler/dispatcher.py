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
Action: TypeAlias = policy.Action | pool.Action

HISTORY_LENGTH = 256
_ENDINGS = policy.Finished, policy.Failed


class Dispatcher:
    """Takes an event and the time, and returns the actions to carry out, in order.

    The pool hears each of the policy's decisions, and the policy hears of each request that the
    pool has finished with. That exchange runs to its end within ``handle``, at one instant, so
    nothing can come between the two. Nothing else changes their state: the same events at the
    same times give the same actions, and ``history`` has the latest of them.
    """

    def __init__(self, cores: Cores, scheduler: Scheduler, power: str = "balanced") -> None:
        self.policy = scheduler
        self.pool = Pool(cores, scheduler.request, power)
        self.history: deque[tuple[float, Event]] = deque(maxlen=HISTORY_LENGTH)

    def next_alarm(self) -> float:
        """Return the time at which ``Ticked`` is due. It is in the past while there is work."""
        return min(self.policy.next_alarm(), self.pool.alarm)

    def handle(self, event: Event, now: float) -> list[Action]:
        self.history.append((now, event))
        actions: list[Action] = []
        for_policy: list[policy.Event] = []
        if isinstance(event, pool.Event) or (
            isinstance(event, policy.Ticked) and now < self.policy.next_alarm()
        ):
            self._tell_pool(event, now, actions, for_policy)
        else:
            for_policy.append(event)
        for item in for_policy:  # The list grows as the pool answers.
            for decision in self.policy.handle(item, now):
                self._tell_pool(decision, now, actions, for_policy)
                actions.append(decision)
        return actions

    def describe_history(self) -> str:
        return "\n".join(f"{now!r}: {event!r}" for now, event in self.history)

    def _tell_pool(
        self, item: pool.Input, now: float, actions: list[Action], for_policy: list[policy.Event]
    ) -> None:
        for output in self.pool.handle(item, now):
            if isinstance(output, _ENDINGS):
                for_policy.append(output)
            else:
                actions.append(output)
