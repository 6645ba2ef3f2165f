"""Which workers there are, and which of them gets a request."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from trilane.runtime.constraints import Priority
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy.events import Request
from trilane.scheduler.pool.events import Action, Spawn, Terminate
from trilane.scheduler.pool.worker import IDLE, LOADING, STARTING, Worker


class Lanes:
    """A lane of workers for each priority, with one worker for each core. Dead ones are replaced.

    A request never waits for a worker that is preparing another model. If its lane has no other,
    the lane grows by a spare worker, up to twice its size, for as long as the preparation lasts.
    """

    def __init__(self, cores: Cores, actions: list[Action]) -> None:
        self._cores, self._actions = cores, actions
        self._lanes: list[list[Worker]] = [[] for _ in Priority]
        self._ids = itertools.count(1)
        self.by_id: dict[int, Worker] = {}
        self.min_workers = [cores.count] * len(Priority)
        self.crash_looping: set[Priority] = set()
        """The lanes whose new workers keep failing to start."""
        for lane in Priority:
            self._refill(lane)

    def __iter__(self) -> Iterator[Worker]:
        """Iterate over all workers, from the highest lane to the lowest."""
        return itertools.chain(*reversed(self._lanes))

    @property
    def has_spares(self) -> bool:
        return max(map(len, self._lanes)) > self._cores.count

    def choose(self, request: Request, core: int | None, now: float) -> Worker:
        """Return the worker of the request's lane that can run it soonest.

        One that is warm and pinned to the core already needs no system call but the message.
        """
        lane, model = self._lanes[request.priority], request.model
        for worker in lane:
            is_here = worker.pinned_to == core and worker.state is IDLE
            if is_here and worker.request is None and model in worker.models:
                return worker
        best = max(lane, key=partial(_fitness, model), default=None)
        return best if best and _fitness(model, best) else self._add_spare(request.priority, now)

    def terminate(self, worker: Worker, now: float) -> None:
        """End a worker, take back what it borrowed, and replace it if its lane is short."""
        worker.order(Terminate(worker.id), now)
        self._cores.end_loans(worker.id)
        self._lanes[worker.lane].remove(worker)
        del self.by_id[worker.id]
        self._refill(worker.lane)

    def terminate_spares(self, now: float) -> None:
        """Shrink each lane that is preparing no model, keeping the workers with most models."""
        for lane in self._lanes:
            if len(lane) > self._cores.count and not any(worker.preparing for worker in lane):
                unassigned = [worker for worker in lane if worker.request is None]
                unassigned.sort(key=lambda worker: len(worker.models))
                for worker in unassigned[: len(lane) - self._cores.count]:
                    self.terminate(worker, now)

    def _add_spare(self, lane: Priority, now: float) -> Worker:
        workers = self._lanes[lane]
        if len(workers) >= 2 * self._cores.count:  # Only one for each core can have a request.
            self.terminate(next(w for w in reversed(workers) if w.request is None), now)
        return self._add(lane)

    def _refill(self, lane: Priority) -> None:
        while len(self._lanes[lane]) < self.min_workers[lane]:
            self._add(lane)

    def _add(self, lane: Priority) -> Worker:
        worker = Worker(next(self._ids), lane, self._actions)
        self.by_id[worker.id] = worker
        self._lanes[lane].append(worker)
        self._actions.append(Spawn(worker.id, lane))
        return worker


def _fitness(model: int, worker: Worker) -> int:
    """Rank a worker by how soon it could run a model. A new spare is better than one of rank 0."""
    if worker.request is not None:
        return 0
    if worker.state is IDLE:
        return 4 if model in worker.models else 2
    if worker.preparing is not None and worker.preparing.id == model:
        return 0 if worker.preparing.trial_failed and worker.state is not LOADING else 3
    return 1 if worker.state is STARTING else 0
