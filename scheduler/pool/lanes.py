"""Which workers there are, and which of them gets a request."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from trilane.runtime.constraints import Priority
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy.events import Request
from trilane.scheduler.pool.events import Action, Spawn, Terminate
from trilane.scheduler.pool.models import Group, Model
from trilane.scheduler.pool.worker import ABANDONED, IDLE, LOADING, STARTING, Worker

KEPT = 4
"""A group has a worker for each core, but no more than so many until its requests need them."""
SHRINK_S = 30.0
"""A group that has grown loses the workers that have been unused for this long."""


class Lanes:
    """A lane of workers for each priority. Dead ones are replaced.

    A worker holds the models of one group, or is blank. A request never waits for a worker that is
    preparing another model. If its group has no other, it takes a blank one or a new one. A group
    thus grows to at most two workers for each core, for as long as the preparations last. It also
    grows by a worker for each request that waits for its calls or its reader.
    """

    def __init__(self, cores: Cores, actions: list[Action], ids: Iterator[int]) -> None:
        self._cores, self._actions, self._ids = cores, actions, ids
        self._lanes: list[list[Worker]] = [[] for _ in Priority]
        self.by_id: dict[int, Worker] = {}
        self.terminated: list[Worker] = []
        """The workers whose loss the warm-ups have yet to see to."""
        self._kept = min(cores.count, KEPT)
        self.grows_from = KEPT - 1 if cores.count > KEPT else math.inf
        """With fewer requests started, ``grow`` has nothing to do."""
        self._grown: dict[tuple[Priority, Group], int] = {}
        self._shrinks_at = math.inf
        self.min_workers = [self._kept] * len(Priority)
        self.crash_looping: set[Priority] = set()
        """The lanes whose new workers keep failing to start."""
        for lane in Priority:
            self._refill(lane)

    def __iter__(self) -> Iterator[Worker]:
        """Iterate over all workers, from the highest lane to the lowest."""
        return itertools.chain(*reversed(self._lanes))

    def members(self, lane: Priority, group: Group | None) -> list[Worker]:
        """List a lane's workers of one group, or with ``None`` its blank ones."""
        return [worker for worker in self._lanes[lane] if worker.group == group]

    def size_of(self, lane: Priority, group: Group) -> int:
        return self._grown.get((lane, group), self._kept)

    def grow(self, lane: Priority, group: Group, now: float) -> bool:
        """Double a group's size if a request is about to take its last worker. Say if so."""
        size = self.size_of(lane, group)
        if size >= self._cores.count or len(self._cores.holders) < size:
            return False
        if sum(bool(w.request) for w in self._lanes[lane] if w.group in (group, None)) + 1 < size:
            return False
        self._resize(lane, group, min(2 * size, self._cores.count), now)
        return True

    def _resize(self, lane: Priority, group: Group, size: int, now: float) -> None:
        self._grown[lane, group] = size
        self._shrinks_at = min(self._shrinks_at, now + SHRINK_S)

    def shrink(self, now: float) -> float:
        """Cut the grown groups' sizes to the workers that are in use, and return when to again."""
        if self._shrinks_at <= now:
            for key, size in list(self._grown.items()):
                used = sum(not w.is_unused or w.since > now - SHRINK_S for w in self.members(*key))
                self._grown[key] = min(size, 2 * used)
            self._grown = {key: size for key, size in self._grown.items() if size > self._kept}
            self._shrinks_at = now + SHRINK_S if self._grown else math.inf
        return self._shrinks_at

    def is_surplus(self, worker: Worker) -> bool:
        """Whether a worker is blank, in a lane that has enough others."""
        is_ample = len(self._lanes[worker.lane]) > self.min_workers[worker.lane]
        return is_ample and worker.group is None

    def ready_for(self, request: Request, core: int | None) -> Worker | None:
        """Find a worker that is warm and pinned to the core, and so needs only the message."""
        for worker in self._lanes[request.priority]:
            if worker.pinned_to != core or worker.state is not IDLE:
                continue
            if worker.request is None and request.model in worker.models:
                return worker
        return None

    def choose(
        self, lane: Priority, model: Model, evict: Callable[[Worker, float], None], now: float
    ) -> Worker:
        """Return the worker of a lane that can run a model soonest. A full group loses one."""
        best = max(self._lanes[lane], key=partial(_fitness, model), default=None)
        fitness = _fitness(model, best) if best else 0
        if best and fitness and best.group is not None:
            return best
        members = self.members(lane, model.group)
        needed = 1 + sum(worker.request is not None for worker in members)
        if needed > self.size_of(lane, model.group) and any(worker.waits for worker in members):
            self._resize(lane, model.group, needed, now)
        if best and fitness:
            return best
        if len(members) >= 2 * self._cores.count:
            for worker in [worker for worker in members if worker.request is None][-1:]:
                evict(worker, now)
                return self.choose(lane, model, evict, now)
        return self.add(lane)

    def add(self, lane: Priority) -> Worker:
        worker = Worker(next(self._ids), lane, self._actions)
        self.by_id[worker.id] = worker
        self._lanes[lane].append(worker)
        self._actions.append(Spawn(worker.id, lane))
        return worker

    def terminate(self, worker: Worker, now: float) -> None:
        """End a worker, take back what it borrowed, and replace it if its lane is short."""
        worker.order(Terminate(worker.id), now)
        self._cores.end_loans(worker.id)
        self._lanes[worker.lane].remove(worker)
        self.terminated.append(self.by_id.pop(worker.id))
        self._refill(worker.lane)

    def terminate_spares(self, size_of: Callable[[Priority, Group], int], now: float) -> bool:
        """Shrink each group to its size, keeping the workers with most models.

        A group that is preparing a model keeps its spares. Returns whether any are left.
        """
        groups: dict[tuple[Priority, Group], list[Worker]] = defaultdict(list)
        for worker in self:
            if worker.group is not None:
                groups[worker.lane, worker.group].append(worker)
        left = False
        for key, members in groups.items():
            if len(members) > self._kept and (spares := len(members) - size_of(*key)) > 0:
                unassigned = [worker for worker in members if worker.request is None]
                if any(worker.preparing for worker in members):
                    unassigned.clear()
                for worker in sorted(unassigned, key=lambda w: (len(w.models), w.since))[:spares]:
                    self.terminate(worker, now)
                left |= len(unassigned) < spares
        return left

    def _refill(self, lane: Priority) -> None:
        while len(self._lanes[lane]) < self.min_workers[lane]:
            self.add(lane)


def _fitness(model: Model, worker: Worker) -> int:
    """Rank a worker by how soon it could run a model. A new one is better than one of rank 0."""
    if worker.request is not None:
        return 0
    if worker.group is None:
        return {IDLE: 2, STARTING: 1}.get(worker.state, 0)
    if worker.group != model.group:
        return 0
    if worker.state is IDLE:
        return 5 if model.id in worker.models else 3
    if worker.preparing is model:
        return 0 if model.trial_failed and worker.state not in (LOADING, ABANDONED) else 4
    return 0
