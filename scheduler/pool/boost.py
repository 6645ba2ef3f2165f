"""The power mode ``boost``, in which HIGH workers stay awake between requests."""

from __future__ import annotations

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.worker import Poll
from trilane.scheduler.cores import Claim, Cores
from trilane.scheduler.pool.events import Action, Send
from trilane.scheduler.pool.lanes import Lanes


def poll_on_free_cores(cores: Cores, lanes: Lanes, now: float) -> list[Action]:
    """Lend each core that is left to an unused HIGH worker, to poll on. The others sleep."""
    actions: list[Action] = []
    lendable = set(cores.open_to(Claim.POLLING))
    workers = [worker for worker in lanes if worker.lane is Priority.HIGH and worker.is_unused]
    for worker in sorted(workers, key=lambda w: (not w.models, w.pinned_to not in lendable)):
        core = worker.pinned_to if worker.pinned_to in lendable else min(lendable, default=None)
        if core is not None:
            lendable.remove(core)
            cores.lend(core, worker.id, Claim.POLLING)
            worker.place(core, now)
        if worker.polls != (core is not None):
            worker.polls = not worker.polls
            actions.append(Send(worker.id, Poll(worker.polls)))
    return actions
