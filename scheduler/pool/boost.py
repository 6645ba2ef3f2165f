"""The power mode ``boost``, in which HIGH workers stay awake between requests."""

from __future__ import annotations

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.worker import Poll
from trilane.scheduler.cores import Cores
from trilane.scheduler.pool.events import Action, Send
from trilane.scheduler.pool.lanes import Lanes


def poll_on_spare_cores(cores: Cores, lanes: Lanes, now: float) -> list[Action]:
    """Lend each spare core to an unused HIGH worker, which polls there. The others sleep."""
    actions: list[Action] = []
    spare = set(cores.spare())
    unused = [worker for worker in lanes if worker.lane is Priority.HIGH and worker.is_unused]
    for worker in sorted(unused, key=lambda worker: worker.pinned_to not in spare):
        core = worker.pinned_to if worker.pinned_to in spare else min(spare, default=None)
        if core is not None:
            spare.remove(core)
            cores.lend(core, worker.id)
            worker.place(core, now)
        if worker.polls != (core is not None):
            worker.polls = not worker.polls
            actions.append(Send(worker.id, Poll(worker.polls)))
    return actions
