"""What clients, simulated worker processes and a fake clock do to the dispatcher."""

import collections
import itertools
import math

from tests.scheduler.simulation.actions import ActionJudge
from tests.scheduler.simulation.contract import Fifo
from tests.scheduler.simulation.invariants import Invariants
from trilane import Priority
from trilane.runtime.protocol.records import Failure
from trilane.scheduler.cores import Cores
from trilane.scheduler.dispatcher import Dispatcher
from trilane.scheduler.policy import events as policy
from trilane.scheduler.pool import events as pool

FAILURE = Failure("operation_failed", "the backend failed")
GOOD, SLOW, HANGS, BAD_TRIAL, CRASHES, UNLOADABLE = KINDS = (
    "good",
    "has a trial run that ends only when it is interrupted",
    "has a trial run that never ends",
    "kills its worker in its trial run",
    "kills its worker as it loads",
    "fails to load",
)


class World(ActionJudge, Invariants):
    def __init__(
        self, cores=(0,), contract=Fifo, power="balanced", speeds=None, siblings=None, gpu=0
    ):
        self.cores, self.power = Cores(cores, speeds, siblings), power
        self.contract = contract(self.cores)
        self.dispatcher = Dispatcher(self.cores, self.contract, power)
        self.pool = self.dispatcher.pool
        self.contract.before_each_event = self.each_started_request_has_a_worker
        self.now = 0.0
        self.processes = {}
        self.models = {}  # the kind of each
        self.devices = {}
        self.costly = set()  # the models that have cost a worker
        self.blocked = frozenset()
        self.load_s = collections.defaultdict(float)
        self.references, self.unannounced = {}, set()
        self.requests, self.outcomes = {}, {}
        self.runs, self.answered, self.members = set(), set(), {}
        self.troubled = set()  # the models and the lanes whose requests may fail
        self.most_waiting = 0
        self.reload = None
        self.ids = itertools.count(2, 2)
        if gpu:
            self.send(pool.AcceleratorFound("gpu", gpu))
        self.tick()

    @property
    def alive(self):
        return [process for process in self.processes.values() if not process.terminated]

    @property
    def on_cores(self):
        return [process for process in self.alive if not process.slot]

    def accelerator_of(self, model):
        return self.devices[model] if self.devices[model] in self.contract.slots else None

    # What clients do.

    def add_model(self, kind=GOOD, device="core"):
        self.models[model := next(self.ids)] = kind
        self.devices[model] = device
        self.warm(model)
        return model

    def warm(self, model, *priorities, is_awaited=False):
        priorities = () if self.power == "save" else priorities
        self.references[reference := next(self.ids)] = model, priorities
        self.unannounced.add(reference)
        self.send(pool.WarmUpWanted(reference, model, priorities, self.devices[model], is_awaited))
        return reference

    def release(self, reference):
        del self.references[reference]
        self.unannounced.discard(reference)
        self.send(pool.ReferenceReleased(reference))

    def unload(self, model):
        for reference in [ref for ref, (its, _) in self.references.items() if its == model]:
            self.release(reference)
        del self.models[model]
        self.send(pool.ModelUnloaded(model))

    def submit(
        self,
        model,
        priority,
        timeout_s=math.inf,
        client=1,
        held=False,
        in_transit_s=0,
        cap=None,
        **more,
    ):
        sent = self.now - in_transit_s
        request = policy.Request(
            next(self.ids), client, priority, sent, sent + timeout_s, model, **more
        )
        request.cap = cap and policy.Cap(client, cap, cap)
        request.accelerator = None if held else self.accelerator_of(model)
        self.requests[request.id] = request
        self.send(policy.Submitted(request, held))
        return request.id

    # What Python models do. Their messages may cross a suspension, or their request's end.

    def cooperate(self, process):
        process.cooperating.add(model := self.requests[process.task.request].model)
        self.send(pool.Cooperated(process.id, model))

    def call(self, process, model, priority=Priority.LOW, timeout_s=math.inf, rows=None):
        parent = self.requests[process.task.request]
        priority, deadline = max(priority, parent.priority), self.now + timeout_s
        call = policy.Request(next(self.ids), parent.client, priority, self.now, deadline, model)
        call.cap, call.parent, call.depth = parent.cap, parent.id, parent.depth + 1
        call.accelerator, call.rows = self.accelerator_of(model), rows
        self.requests[call.id] = call
        self.send(policy.Submitted(call))
        return call.id

    # What processes and time do.

    def can_step(self, process):
        if process.dead or process.terminated or process.stopped or process.replies:
            return False
        if process.abandoned and process.hangs:
            return False
        if process.has_computed:
            return process.delivering is not None or process.interrupted
        if isinstance(process.task, pool.Trial):
            kind = self.models.get(process.task.model, HANGS)
            return kind != HANGS and (kind != SLOW or process.interrupted)
        return not process.started or process.task is not None

    def step(self, process, ok=True):
        """Let a process finish what it is doing. Its reply waits for ``deliver``."""
        task, failure = process.task, None if ok else FAILURE
        kind = self.models.get(getattr(task, "model", None))
        if not process.started:
            process.started = True
            process.replies.append(pool.Ready(process.id))
        elif (type(task), kind) in ((pool.Load, CRASHES), (pool.Trial, BAD_TRIAL)):
            self.die(process)
        elif isinstance(task, pool.Load):
            failure = FAILURE if kind == UNLOADABLE else failure
            process.models |= set() if failure else {task.model}
            process.replies.append(pool.Loaded(process.id, failure))
        elif isinstance(task, pool.Run) and self.requests[task.request].is_batch:
            self.step_batch(process, ok)
        else:
            failure = failure if isinstance(task, pool.Run) else None
            is_spent = failure is not None and task.request % 4 == 0
            process.replies.append(pool.Done(process.id, failure, is_spent))

    def step_batch(self, process, ok):
        """One that is not ok lacks its rows, fails on an input, or cannot deliver to a member."""
        batch = process.task.request
        left_out = dict.fromkeys(self.members[batch][2:] if batch % 3 == 0 else (), 2)
        if process.delivering is not None:
            delivered = frozenset(process.delivering[0 if ok else 1 :]).difference(left_out)
            process.replies.append(pool.Done(process.id, delivered=delivered))
        elif process.interrupted or not ok:
            lacks_rows = not ok and batch % 4 == 1
            process.replies.append(pool.Done(process.id, FAILURE if lacks_rows else None))
        else:
            process.has_computed = True
            process.replies.append(
                policy.Computed(batch, len(self.members[batch]) - len(left_out), left_out)
            )

    def wish(self, process, cores):
        process.replies.append(pool.Wished(process.id, cores))

    def die(self, process, crash_looping=False):
        process.dead = True
        died = pool.Died(process.id, "crashed", crash_looping)
        process.replies += [pool.Disconnected(process.id), died]

    def deliver(self, process):
        reply, task = process.replies.popleft(), process.task
        if process.terminated:
            assert self.send(reply) == [], "a dead worker's late reply changed something"
            return
        if isinstance(reply, pool.Wished | policy.Computed):
            self.send(reply)
            return
        if isinstance(task, pool.Load) and not isinstance(reply, pool.Disconnected):
            if reply == pool.Loaded(process.id):
                self.load_s[task.model] = process.task_s
            else:
                self.troubled.add(task.model)
        if isinstance(reply, pool.Died) and reply.crash_looping:
            self.troubled.add(process.slot[0] if process.slot else process.lane.name)
        if isinstance(task, pool.Run) and not isinstance(reply, pool.Disconnected):
            ok = isinstance(reply, pool.Done) and reply.failure is None
            (self.answered if ok else self.troubled).add(task.request)
            self.answered |= reply.delivered if ok else set()
            if isinstance(reply, pool.Done) and not ok:
                self.troubled.update(self.members.get(task.request, ()))
        if isinstance(reply, pool.Loaded | pool.Done):
            process.task, process.abandoned, process.hangs = None, False, False
            process.has_computed, process.delivering = False, None
        self.send(reply)
        if isinstance(task, pool.Run) and not isinstance(reply, pool.Disconnected):
            assert task.request in self.outcomes

    def survey(self, *blocked):
        self.blocked = frozenset(process.id for process in blocked)
        self.send(pool.Blocked(self.blocked))

    def wait(self, seconds):
        self.now += seconds
        for process in self.alive:
            process.task_s += seconds if process.computes else 0

    def sleep_until_the_alarm(self):
        alarm = max(self.dispatcher.next_alarm(), self.now)
        self.wait(alarm - self.now)
        self.now = alarm
        self.tick()

    def tick(self):
        """Do what the broker does at the end of each turn of its loop."""
        for _ in range(20):
            if self.dispatcher.next_alarm() > self.now:
                return
            self.send(policy.Ticked())
        raise AssertionError("the broker would spin")

    def catch_up(self):
        """Let everything happen that takes no time and needs no new event."""
        for _ in range(1000):
            self.tick()
            if process := next((p for p in self.alive if p.replies), None):
                self.deliver(process)
            elif process := next(filter(self.can_step, self.alive), None):
                self.step(process)
            else:
                return
        raise AssertionError("the workers would go round in circles")

    def settle(self):
        """Let everything happen, however long it takes."""
        for _ in range(200):
            self.catch_up()
            if self.dispatcher.next_alarm() == math.inf:
                return
            self.sleep_until_the_alarm()
        raise AssertionError("the daemon would never be idle")
