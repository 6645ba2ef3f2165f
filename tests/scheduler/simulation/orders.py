"""The judges of the orders within a priority, other than first in, first out."""

import collections

from tests.scheduler.simulation.contract import Fifo


class ByDeadline(Fifo):
    order = "deadline"

    def check_turn(self, seen, peers):
        assert seen is min(peers, key=lambda other: (other.request.deadline, other.request.id))


class Fair(Fifo):
    """On one core, a client that has yet to run is not passed by one that ran while it waited."""

    order = "fair"

    def __init__(self, cores):
        super().__init__(cores)
        self.lead_s = (
            collections.Counter()
        )  # by priority and two clients, since the second has queued
        self.has_run = set()

    def check_turn(self, seen, peers):
        mine = seen.request.client
        super().check_turn(seen, [other for other in peers if other.request.client == mine])
        for other in {other.request.client for other in peers} - {mine}:
            is_judged = not (self.left or seen.request.accelerator)
            if (seen.priority, other) not in self.has_run and is_judged:
                assert not self.lead_s[seen.priority, mine, other], (
                    "it passed a client that had nothing"
                )

    def begin(self, seen, first):
        super().begin(seen, first)
        self.has_run |= {(each.priority, each.request.client) for each in (seen, *seen.members)}

    def on_report(self, action, seen):
        super().on_report(action, seen)
        for_cores = (other for other in self.having("queued") if not other.request.accelerator)
        queued = {(other.priority, other.request.client) for other in for_cores}
        for key in [key for key in self.lead_s if key[::2] not in queued]:
            del self.lead_s[key]
        for priority, other in queued:
            if priority is seen.priority and self.cores == [0] and not seen.request.accelerator:
                self.lead_s[priority, seen.request.client, other] += action.timings.run_s
