"""A reload as the pool sees it, and a judge of the warm-ups that it waits for."""

import math

from trilane import Priority
from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool import warmup


class Reload:
    """Warms a new version of a model in the lanes of the old one's references."""

    def __init__(self, world, old, kind):
        self.world, self.old, self.began_at = world, old, world.now
        self.new = world.add_model(kind, world.devices[old])
        lanes = {lane for model, warm in world.references.values() if model == old for lane in warm}
        self.waiting, self.references, self.is_refused = {}, [], False
        world.reload = self
        for lane in sorted(lanes):
            self.references.append(reference := world.warm(self.new, lane, is_awaited=True))
            self.waiting[reference] = lane

    def end(self):
        """Swap, unless it is refused or abandoned. Return the version that is no longer wanted."""
        world, self.world.reload = self.world, None
        swaps = not (self.waiting or self.is_refused)
        for reference, (model, warm) in list(world.references.items()):
            if swaps and model == self.old:
                world.warm(self.new, *warm)
                world.release(reference)
        for reference in self.references:
            world.release(reference)
        return self.old if swaps else self.new

    def preparing(self):
        busy = (p for p in self.world.alive if p.computes and p.lane in self.waiting.values())
        return [p for p in busy if getattr(p.task, "model", None) == self.new]

    def the_answer_is_true(self, announce):
        world, lane = self.world, self.waiting[announce.reference]
        if announce.failure is not None:
            assert self.new in world.troubled
            self.is_refused = True
        elif announce.is_cold:
            assert world.now >= self.began_at + warmup.STARVED_S - 1e-9
            assert not [p for p in self.preparing() if p.id in world.cores.loans.values()]
        else:
            assert any(self.new in p.models for p in world.alive if p.slot or p.lane is lane)
        del self.waiting[announce.reference]

    def may_share(self, guest, host):
        task = self.world.requests[guest.task.request] if guest.abandoned else guest.task
        is_awaited = task.model == self.new and guest.lane in self.waiting.values()
        return is_awaited and host.lane <= min(guest.lane, Priority.MID)

    def it_does_not_wait_for_ever(self):
        world = self.world
        busy = (p for p in world.alive if p.computes and not isinstance(p.task, pool.Run))
        starting = not all(p.started and not p.replies for p in world.alive)
        alarm = min(each.alarm for each in world.dispatcher.pools())
        assert not self.waiting or any(busy) or starting or alarm < math.inf
