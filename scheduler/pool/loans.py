"""Loans: putting to use the cores that no request is computing on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from trilane.scheduler.cores import Claim, Cores, claim_of_work
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.warmup import Target, WarmUps
from trilane.scheduler.pool.worker import Worker


class Lender:
    """Makes three kinds of loan, each of which ends when a request is placed on that core.

    - A free core goes to a warm-up, and so does a helper's, unless that has the stronger claim.
    - One core that a LOW request holds is shared with the warm-up that replaces a lost worker of a
      higher lane, or a flood would keep that lane cold for ever. So is one with a warm-up that is
      awaited, as by a reload, and that may be a MID request's too.
    - A blocked worker's core goes to the suspended workers in turn, since one of them may hold the
      lock that it waits for.
    """

    def __init__(
        self, cores: Cores, lanes: Lanes, warm_ups: WarmUps, assigned: Mapping[int, Worker]
    ) -> None:
        self._cores, self._lanes, self._warm_ups, self._assigned = cores, lanes, warm_ups, assigned
        self._blocked: Collection[int] = ()

    def lend(self, now: float) -> None:
        """End the loans that have lost their reason, and lend cores to the warm-ups."""
        cores, cold = self._cores, self._warm_ups.cold
        for core in list(cores.loans):
            if not self._keeps(core):
                self.recall(core, now)
        for core in cores.lendable(Claim.HIGHER_WORK):
            held = cores.helpers[core].claim if core in cores.helpers else Claim.NONE
            targets = (target for target in reversed(cold) if claim_of_work(target.lane) > held)
            begun = (w for w in self._suspended_preparations() if claim_of_work(w.lane) > held)
            if not self._warm_on(core, targets, begun, now):
                return
        urgent = self._warm_ups.urgent()
        if urgent and cores.holders and not cores.loans.keys() & cores.holders:
            core = max(cores.holders, key=lambda c: (-self._holder(c).lane, cores.grade(c)))
            able = [target for target in urgent if urgent[target] >= self._holder(core).lane]
            begun = (w for w in self._suspended_preparations() if (w.preparing, w.lane) in able)
            self._warm_on(core, iter(able), begun, now)

    def relieve(self, blocked: Collection[int], now: float) -> None:
        """Pass each blocked worker's core to the worker that has been suspended for longest."""
        cores, self._blocked = self._cores, blocked
        for core in {*cores.holders, *cores.loans}:
            user = self._holder(core).id if core in cores.holders else cores.loans[core]
            suspended = [worker for worker in self._lanes if worker.could_resume]
            if user in blocked and suspended:
                if core in cores.loans:
                    self.recall(core, now)
                self._give(core, min(suspended, key=lambda w: w.suspended_at or 0), now)

    def recall(self, core: int, now: float) -> None:
        self._lanes.by_id[self._cores.recall(core)].place(None, now)

    def _keeps(self, core: int) -> bool:
        """Whether a core's loan goes on. A warm-up gives its core up if a better one is free."""
        cores = self._cores
        worker = self._lanes.by_id[cores.loans[core]]
        if core in cores.holders and self._holder(core).id in self._blocked:
            return worker.is_busy
        if worker.preparing is None or worker.request is not None:
            return False
        if core in cores.holders:
            highest = self._warm_ups.urgent().get(Target(worker.preparing, worker.lane))
            may_share = highest is not None and self._holder(core).lane <= highest
            return may_share and not cores.lendable(Claim.HIGHER_WORK)
        return not any(cores.is_better(other, core) for other in cores.open_to(Claim.POLLING))

    def _warm_on(
        self, core: int, targets: Iterator[Target], begun: Iterator[Worker], now: float
    ) -> bool:
        """Lend a core to a warm-up that has ``begun``, or to a new one. Say if there was one."""
        if worker := next(begun, None):
            self._give(core, worker, now)
        elif load := self._warm_ups.next_load(targets):
            worker, model = load
            self._give(core, worker, now)
            worker.load(model, now)
        return worker is not None

    def _give(self, core: int, worker: Worker, now: float) -> None:
        self._cores.lend(core, worker.id, claim_of_work(worker.lane))
        worker.place(core, now)

    def _holder(self, core: int) -> Worker:
        return self._assigned[self._cores.holders[core]]

    def _suspended_preparations(self) -> Iterator[Worker]:
        return (w for w in self._lanes if w.preparing and w.core is None and not w.request)
