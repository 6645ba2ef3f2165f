"""The parts of the judge and of the world that know accelerators, by docs/accelerators.md."""

from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool.limits import PATIENCE_S, SLOT_LOAD_S, SLOT_PATIENCE_S, TRIAL_PATIENCES


class SlotJudge:
    def add_accelerator(self, slots):
        super().add_accelerator(slots)
        self.slots[slots.name] = slots

    def on_slots_of(self, accelerator):
        return [s for s in self.having("on_slot") if s.request.accelerator == accelerator]

    def at_cap_of_slots(self, seen):
        cap, others = seen.request.cap, self.on_slots_of(seen.request.accelerator)
        return cap and sum(other.request.cap == cap for other in others) >= cap.cores

    def on_startonslot(self, action, seen):
        first = self.first_of(action, seen)
        accelerator = first.request.accelerator
        assert first.state == "queued" and first in self.waiting(accelerator)
        assert max(other.priority for other in self.waiting(accelerator)) is first.priority
        assert action.slot in range(self.slots[accelerator].count)
        assert action.slot not in [other.core for other in self.on_slots_of(accelerator)]
        self.check_order(first)
        first.state, first.core = "on_slot", action.slot
        self.begin(seen, first)

    def no_slot_idles_while_a_request_could_run(self):
        for name, slots in self.slots.items():
            assert not any(slots.is_open_to(seen.priority) for seen in self.waiting(name))


def check_workers(world):
    """A request waits behind no other work in its slot, and no slot stays out for ever."""
    for name, accelerator in world.dispatcher.accelerators.items():
        by_slot = {p.slot[1]: p for p in world.alive if p.slot and p.slot[0] == name}
        holders = {seen.core: seen.request for seen in world.contract.on_slots_of(name)}
        for slot in range(accelerator.slots.count):
            process, request = by_slot.get(slot), holders.get(slot)
            if request is not None:
                its_request_is_next(world, process, request)
            elif process is None or (process.started and not process.task and not process.replies):
                assert slot in accelerator.slots.free, "a slot was lost"
                is_reserved = accelerator.slots.free[slot] > 0
                assert not is_reserved or accelerator.alarm <= world.now, "a slot idles in reserve"
            elif process.task:
                assert slot not in accelerator.slots.free
                it_comes_back(world, process, accelerator.alarm)


def its_request_is_next(world, process, request):
    task = process.task
    if isinstance(task, pool.Run):
        assert task.request == request.id, "a request waits for another's run"
    elif task is not None:
        assert task == pool.Load(process.id, request.model), "a request waits for a warm-up"
    else:
        assert not process.started or process.replies or request.deadline <= world.now


def it_comes_back(world, process, alarm):
    loads_s = sum(world.load_s[model] for model in process.models)
    if process.abandoned or (process.interrupted and isinstance(process.task, pool.Trial)):
        longest_s = max(SLOT_PATIENCE_S, loads_s) - process.task_s
    elif isinstance(process.task, pool.Trial):
        longest_s = TRIAL_PATIENCES * max(PATIENCE_S, loads_s) - process.task_s
    else:
        longest_s = SLOT_LOAD_S
    assert alarm <= world.now + max(longest_s, 0) + 1e-6, "a slot might never come back"


def check_at_rest(world):
    """Every slot has every model, and an accelerator without models has no process."""
    for name, accelerator in world.dispatcher.accelerators.items():
        workers = [p for p in world.alive if p.slot and p.slot[0] == name]
        models = {model for model in world.models if world.devices[model] == name}
        assert models or not workers
        wanted = {model for model, _ in world.references.values()} & models
        for model in () if name in world.troubled else wanted - world.troubled:
            assert sum(model in process.models for process in workers) == accelerator.slots.count
