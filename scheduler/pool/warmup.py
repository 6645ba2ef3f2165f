"""Warm-ups: which models are prepared ahead of their requests, in which workers, and when."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trilane.runtime.constraints import Priority
from trilane.scheduler.cores import Cores, claim_of_work
from trilane.scheduler.pool.events import Announce, Reference
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.models import Group, Model
from trilane.scheduler.pool.worker import STARTING, Worker

MAX_FAILED_LOADS = 3
"""After so many in a row, only a request makes a worker load that model."""
STARVED_S = 1.0
"""Awaited warm-ups are given up once they have had no core for this long."""


class Target(NamedTuple):
    """A model, and a lane in which a client wants it warm."""

    model: Model
    lane: Priority


class WarmUps:
    """Keeps each model loaded in every worker of its group, in the lanes that want it.

    Workers that hold other models are warmed one at a time, so that those stay available.
    """

    def __init__(self, cores: Cores, lanes: Lanes) -> None:
        self._cores, self._lanes = cores, lanes
        self._at_once = 1 + cores.count // 8
        self._references: dict[Reference, list[Target]] = {}
        self._unannounced: set[Reference] = set()
        self._awaited: set[Reference] = set()
        """Those that a reload or a check of readiness waits for, until they are announced."""
        self.alarm = math.inf
        """When those will have had no core for too long."""
        self._wanted: Counter[Target] = Counter()
        self.cold: dict[Target, bool] = {}
        """The targets that may lack a warm worker, the newest last, and whether each lost one."""

    def add(
        self, reference: Reference, model: Model, lanes: Iterable[Priority], is_awaited: bool
    ) -> None:
        targets = self._references[reference] = [Target(model, lane) for lane in sorted(set(lanes))]
        if not self._awaited:  # The alarm may still be that of a wait which has just been given up.
            self.alarm = math.inf
        (self._awaited if is_awaited else self._unannounced).add(reference)
        for target in targets:
            if self._cores.count == 1:  # The group may be about to get its second worker.
                self.check(self._wanted_of(target.lane, model.group))
            self._wanted[target] += 1
            self.cold[target] = self.cold.pop(target, False)

    def remove(self, reference: Reference) -> None:
        self._unannounced.discard(reference)
        self._awaited.discard(reference)
        for target in self._references.pop(reference, ()):
            self._wanted[target] -= 1
            if not self._wanted[target]:
                del self._wanted[target]
                self.cold.pop(target, None)

    def check(self, targets: Iterable[Target], lost: bool = False) -> None:
        """Note that these may have become cold, and whether that is since a worker was ``lost``."""
        for target in filter(self.wants, targets):
            self.cold[target] = lost or self.cold.get(target, False)

    def wants(self, target: Target) -> bool:
        return target in self._wanted

    def urgent(self) -> dict[Target, Priority]:
        """Give the targets that may share a request's core, each with the highest such priority.

        Those that are awaited come first, and then those that have lost a worker.
        """
        awaited = (t for r in sorted(self._awaited) for t in self._references[r] if t in self.cold)
        found = {t: min(t.lane, Priority.MID) for t in sorted(awaited, key=lambda t: -t.lane)}
        for target in reversed(self.cold):
            if self.cold[target] and target.lane > Priority.LOW:
                found.setdefault(target, Priority.LOW)
        return found

    def size_of(self, lane: Priority, group: Group) -> int:
        """Return how many workers a group keeps. Several models need two, to take turns."""
        size = self._lanes.size_of(lane, group)
        return 2 if size == 1 and len(self._wanted_of(lane, group)) > 1 else size

    def refresh(self) -> None:
        """Bring ``cold`` up to date: add what dead workers held, and remove what is warm."""
        while self._lanes.terminated:
            worker = self._lanes.terminated.pop()
            self.check((Target(model, worker.lane) for model in worker.models.values()), lost=True)
        for target in list(self.cold):
            members = self._lanes.members(target.lane, target.model.group)
            warm = sum(
                target.model.id in w.models and w.preparing is not target.model for w in members
            )
            is_hopeless = target.model.failed_loads >= MAX_FAILED_LOADS
            if is_hopeless or warm >= self.size_of(target.lane, target.model.group):
                del self.cold[target]

    def next_load(self, targets: Iterable[Target]) -> tuple[Worker, Model] | None:
        """Choose a worker, and one of these targets for it. A group that is short gets a new one.

        The worker with the fewest models goes first, since the fewest requests can miss it.
        """
        by_group = defaultdict(list)
        for target in targets:
            by_group[target.lane, target.model.group].append(target)
        for alike in by_group.values():
            if choices := [(w, target.model) for target in alike for w in self._able(target)]:
                return min(choices, key=lambda choice: (len(choice[0].models), -choice[0].id))
        return None

    def announcements(self, now: float) -> list[Announce]:
        """Answer each client whose model is warm, or whose warm-up cannot go on for now."""
        due = [r for r in self._unannounced if not any(map(self._progresses, self._references[r]))]
        self._unannounced.difference_update(due)
        return [*map(Announce, sorted(due)), *self._awaited_announcements(now)]

    def _awaited_announcements(self, now: float) -> list[Announce]:
        """Answer for each awaited model that is warm or cannot be loaded, or for all if starved."""
        targets = (target for reference in self._awaited for target in self._references[reference])
        is_stalled = bool(self._awaited) and not any(map(self._progresses, targets))
        self.alarm = min(self.alarm, now + STARVED_S) if is_stalled else math.inf
        due = []
        for reference in sorted(self._awaited):
            targets_of = self._references[reference]
            is_cold = any(target in self.cold for target in targets_of)
            if not is_cold or self.alarm <= now:
                failed = (model.last_failure for model, _ in targets_of if model.failed_loads)
                due.append(Announce(reference, next(failed, None), is_cold))
                self._awaited.remove(reference)
        if not self._awaited:
            self.alarm = math.inf
        return due

    def _able(self, target: Target) -> list[Worker]:
        """List the workers that may begin to load a target now.

        One that alone has some model waits until the group's newest worker has that model too.
        """
        model, lane = target
        members = self._lanes.members(lane, model.group)
        size = self.size_of(lane, model.group)
        if sum(model.id in w.models or w.preparing is model for w in members) >= size:
            return []
        is_shared = any(worker.models.keys() - {model.id} for worker in members)
        if is_shared and sum(bool(worker.preparing) for worker in members) >= self._at_once:
            return []
        if len(members) < size:
            missing, members = size - len(members), self._lanes.members(lane, None)
            for _ in range(missing - len(members)):
                self._lanes.add(lane)
        cold = (worker for worker in members if worker.is_unused and model.id not in worker.models)
        holders = Counter(m for worker in members if not worker.preparing for m in worker.models)
        short = {m.id for m, its_lane in self.cold if its_lane is lane and holders[m.id] == 1}
        return [w for w in cold if w is members[-1] or short.isdisjoint(w.models)]

    def _progresses(self, target: Target) -> bool:
        """Whether a warm-up is under way, or waits only for what is known to be brief."""
        model, lane = target
        if target not in self.cold:
            return False
        for worker in map(self._lanes.by_id.__getitem__, self._cores.loans.values()):
            other = worker.preparing if worker.lane is lane else None
            if other is model or (other and other.trial_ended and other.group == model.group):
                return True
        starting = any(worker.state is STARTING for worker in self._lanes.members(lane, None))
        has_core = starting and bool(self._cores.lendable(claim_of_work(lane)))
        return has_core and lane not in self._lanes.crash_looping

    def _wanted_of(self, lane: Priority, group: Group) -> list[Target]:
        return [t for t in self._wanted if t.lane is lane and t.model.group == group]
