"""The part of the judge that knows helpers, and which core a request should have."""

import math

from trilane import Priority
from trilane.scheduler.policy import helpers, placement


class LendingJudge:
    def on_move(self, action, seen):
        assert seen.state == "running" and action.core != seen.core
        assert not seen.borrowed, "its helpers would be pinned to its own core"
        seen.core = action.core

    def on_lend(self, action, seen):
        assert seen.state == "running" and action.cores != seen.borrowed
        assert len(action.cores) < seen.wish
        assert not (set(action.cores) - set(seen.borrowed)) & set(self.in_use())
        seen.borrowed, seen.most_cores = action.cores, max(seen.most_cores, 1 + len(action.cores))

    def suits(self, core, seen):
        """Whether a helper there would be beside no request that it may not slow."""
        beside = [s for s in self.having("running") if s.core in self.allocator.siblings[core]]
        return all(other is seen or other.priority < seen.priority for other in beside)

    def check_placement(self):
        """No request that has settled is on a worse core than a free one, or a lower one's."""
        grade = self.allocator.grade
        for seen in self.having("running"):
            better = [c for c in self.cores if grade(c) > grade(seen.core)]
            assert not set(better) & set(self.allocator.free)
            if self.now - self.got_core_at[seen.request.id] >= placement.SETTLE_S:
                holders = [other for other in self.having("running") if other.core in better]
                assert all(other.priority >= seen.priority for other in holders)

    def no_helper_delays_a_request(self):
        for seen in self.having("running"):
            assert all(self.suits(core, seen) for core in seen.borrowed)
            assert not (seen.borrowed and any(map(seen.yields_to, self.waiting())))

    def no_wish_goes_unmet(self):
        """Unless a core has just been left, none is idle or has a weaker use than a helper."""
        allocator, running = self.allocator, self.having("running")
        assert self.helpers.due_at == math.inf or self.alarm <= self.now + helpers.DELAY_S
        for seen in running if self.helpers.due_at == math.inf else ():
            rank, count = seen.helper_rank, len(seen.borrowed)
            if seen.wants_more and self.room_under_the_cap_of(seen):
                within_reach = [core for core in allocator.free if core not in allocator.loans]
                for other in running:
                    if (other.helper_rank, count + 1) < (rank, len(other.borrowed)):
                        within_reach += other.borrowed
                    is_victim = other.priority is Priority.LOW and rank is Priority.HIGH
                    if is_victim and not other.outcome and other.core not in allocator.loans:
                        within_reach.append(other.core)
                assert not any(self.suits(core, seen) for core in within_reach)
