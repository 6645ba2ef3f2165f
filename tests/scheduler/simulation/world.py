"""Simulated worker processes, which check each action as they obey it, and a fake clock."""

import collections
import itertools
import math
from dataclasses import dataclass, field

from tests.scheduler.simulation import slots
from tests.scheduler.simulation.contract import Fifo
from trilane import Priority, RequestStatus
from trilane.runtime.protocol.records import Failure
from trilane.runtime.protocol.worker import DropModel
from trilane.scheduler.cores import Cores
from trilane.scheduler.dispatcher import Dispatcher
from trilane.scheduler.policy import events as policy
from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool import lanes
from trilane.scheduler.pool.limits import PATIENCE_S, SLOT_LOAD_S, SLOT_PATIENCE_S, TRIAL_PATIENCES

FAILURE = Failure("operation_failed", "the backend failed")
GOOD, SLOW, HANGS, BAD_TRIAL, CRASHES, UNLOADABLE = KINDS = (
    "good",
    "has a trial run that ends only when it is interrupted",
    "has a trial run that never ends",
    "kills its worker in its trial run",
    "kills its worker as it loads",
    "fails to load",
)


@dataclass
class Process:
    id: int
    lane: Priority
    slot: tuple[str, int] | None = None
    started: bool = False
    dead: bool = False
    terminated: bool = False
    pinned_to: int | None = None
    stopped: bool = False
    polls: bool = False
    task: pool.WorkerAction | None = None  # until its reply has been delivered
    task_s: float = 0.0  # on a core, since the task began or was interrupted
    interrupted: bool = False
    abandoned: bool = False
    hangs: bool = False  # Its run will reach no further checkpoint, once it is abandoned.
    has_computed: bool = False  # Its batch waits for the broker's word, or has had it.
    delivering: tuple[int, ...] | None = None
    cooperating: set[int] = field(default_factory=set)
    models: set[int] = field(default_factory=set)
    code: int | None = None  # the Python model that it has begun to load
    replies: collections.deque = field(default_factory=collections.deque)  # on their way

    @property
    def computes(self):
        return self.task is not None and not self.stopped


class World:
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

    # The judge of each action.

    def send(self, event):
        actions = self.dispatcher.handle(event, self.now)
        for action in actions:
            if isinstance(action, pool.Spawn):
                assert action.worker not in self.processes
                assert action.slot is None or all(p.slot != action.slot for p in self.alive)
                self.processes[action.worker] = Process(action.worker, action.lane, action.slot)
            elif isinstance(action, pool.WorkerAction):
                process = self.processes[action.worker]
                assert not process.terminated
                assert process.started or isinstance(action, pool.Terminate)
                getattr(self, f"on_{type(action).__name__.lower()}")(action, process)
            elif isinstance(action, pool.Announce):
                self.unannounced.remove(action.reference)
                if self.reload and action.reference in self.reload.waiting:
                    self.reload.the_answer_is_true(action)
            elif judge := getattr(self, f"after_{type(action).__name__.lower()}", None):
                judge(action)
        return actions

    def after_wait(self, _):
        self.most_waiting = max(self.most_waiting, len(self.pool.assigned))

    def after_join(self, join):
        self.requests[join.id] = (self.contract.open | self.contract.ended)[join.id].request
        self.members[join.id] = join.members

    def after_deliver(self, deliver):
        (process,) = (p for p in self.alive if getattr(p.task, "request", None) == deliver.id)
        assert process.has_computed and not process.interrupted
        assert self.outcomes.keys().isdisjoint(deliver.members)
        process.delivering = deliver.members

    def after_requeue(self, requeue):
        assert not self.is_being_written(requeue.id)

    def is_being_written(self, member):
        return any(member in (p.delivering or ()) and not p.dead for p in self.alive)

    def on_terminate(self, _, process):
        process.terminated = True
        if isinstance(process.task, pool.Run) and process.slot:
            has_hung = process.abandoned and process.task_s >= SLOT_PATIENCE_S - 1e-9
            assert process.dead or has_hung, "a run cost its slot's worker, and might have ended"
        elif isinstance(process.task, pool.Load) and process.slot:
            is_wanted = process.task.model in self.models and not process.dead
            assert not is_wanted or process.task_s >= SLOT_LOAD_S - 1e-6
            self.troubled.add(process.task.model)
        elif isinstance(process.task, pool.Run):
            self.costly.add((request := self.requests[process.task.request]).model)
            is_fit = not (process.dead or process.replies or process.abandoned or request.is_burst)
            is_fit &= request.id not in self.troubled and request.model in process.models
            assert not (is_fit and request.model in process.cooperating), "it had checkpoints"

    def on_pin(self, pin, process):
        assert not process.slot
        process.pinned_to = pin.core

    def on_stop(self, _, process):
        assert not process.stopped and not process.slot
        process.stopped = True

    def on_continue(self, _, process):
        assert process.stopped
        process.stopped = False

    def on_load(self, load, process):
        assert load.model in self.models and load.model not in process.models
        assert self.accelerator_of(load.model) == (process.slot and process.slot[0])
        for other in process.models:
            assert self.devices[other] == self.devices[load.model] != "python", "strangers share"
        assert process.code is None, "another model's imports are still there"
        process.code = load.model if self.devices[load.model] == "python" else None
        self.begin(load, process)

    def on_trial(self, trial, process):
        assert trial.model in process.models
        self.begin(trial, process)

    def on_run(self, run, process):
        request = self.requests[run.request]
        assert request.id not in self.runs | self.outcomes.keys(), "a request was replayed"
        assert self.now < request.deadline, "an expired request started"
        assert (
            process.slot or request.priority is process.lane
        ) and request.model in process.models
        self.runs.add(request.id)
        self.begin(run, process)

    def begin(self, task, process):
        assert process.task is None, "a worker does one thing at a time"
        process.task, process.task_s, process.interrupted = task, 0.0, False

    def on_interrupt(self, _, process):
        assert isinstance(process.task, pool.Run | pool.Trial) and not process.interrupted
        process.task_s, process.interrupted = 0.0, True

    def on_abandon(self, _, process):
        assert process.slot or self.requests[process.task.request].model in process.cooperating
        assert not process.abandoned
        process.task_s, process.interrupted, process.abandoned = 0.0, True, True
        if process.has_computed:  # It may be writing, so the broker kills it and closes its socket.
            process.dead = True
            process.replies = collections.deque([pool.Died(process.id, "was stopped")])

    def on_send(self, send, process):
        if isinstance(send.command, DropModel):
            process.models.remove(send.command.model)
        else:
            process.polls = send.command.on

    def after_report(self, report):
        request = self.requests[report.id]
        assert report.id not in self.outcomes, "a request got a second outcome"
        self.outcomes[report.id] = report.status
        running = [p for p in self.alive if getattr(p.task, "request", None) == report.id]
        assert all(p.abandoned for p in running), "the caller heard while a worker could write"
        assert not self.is_being_written(report.id), "the caller heard while its batch could write"
        if report.status is RequestStatus.FINISHED and not request.is_batch:
            assert report.id in self.answered
        if report.status is RequestStatus.FAILED:
            assert report.failure is not None
            place = request.accelerator or request.priority.name
            assert self.troubled & {request.id, request.model, place}

    # What holds between events.

    def each_started_request_has_a_worker(self):
        """This holds whenever the policy is asked, or its decision could find no worker."""
        started = self.contract.having("running", "suspended", "waiting")
        assert {seen.request.id for seen in started} == self.pool.assigned.keys()

    def no_core_is_lost_or_given_twice(self):
        cores = self.cores
        assert sorted([*cores.free, *cores.holders, *cores.helpers]) == self.contract.cores
        assert sorted(self.contract.in_use() + cores.free) == self.contract.cores
        assert not cores.helpers.keys() & cores.loans
        for seen in self.contract.having("running"):
            process = self.processes[self.pool.assigned[seen.request.id].id]
            assert isinstance(process.task, pool.Run) or not seen.borrowed
        holders = {core: self.pool.assigned[request].id for core, request in cores.holders.items()}
        users = [*holders.items(), *cores.loans.items()]
        assert len({worker for _, worker in users}) == len(users), "a worker has two cores"
        assert not any(self.processes[worker].terminated for _, worker in users)
        for process in self.on_cores:
            if process.computes:
                assert (process.pinned_to, process.id) in users, "it runs on another's core"
        if self.pool.alarm > self.now:
            shared = [c for c in cores.loans if c in holders and holders[c] not in self.blocked]
            for core in shared:
                guest, host = self.processes[cores.loans[core]], self.processes[holders[core]]
                is_awaited = self.reload and self.reload.may_share(guest, host)
                assert is_awaited or guest.lane > host.lane == Priority.LOW
                assert isinstance(guest.task, pool.Load | pool.Trial) or guest.abandoned

    def a_model_that_has_cost_a_worker_is_kept_apart(self):
        for process in self.on_cores:
            is_at_rest = self.pool.alarm > self.now and self.pool.lanes.by_id[process.id].is_unused
            if is_at_rest and process.models & self.costly:
                assert len(process.models) == 1

    def no_worker_is_stuck(self):
        """Each is idle, is going to reply, waits for a core, or has an alarm that will free it."""
        for process in self.on_cores:
            assert process.task or not process.stopped, "an idle worker is suspended"
            if process.computes and (isinstance(process.task, pool.Trial) or process.abandoned):
                task = self.requests[process.task.request] if process.abandoned else process.task
                patience_s = max(PATIENCE_S, self.load_s[task.model])
                limit_s = patience_s * (1 if process.interrupted else TRIAL_PATIENCES)
                left_s = max(limit_s - process.task_s, 0) if task.model in self.models else 1
                assert self.pool.alarm <= self.now + left_s + 1e-6, "an unwanted run has no limit"
        for seen in self.contract.having("running"):
            process = self.processes[self.pool.assigned[seen.request.id].id]
            waits = process.computes or process.replies or not process.started
            assert waits or seen.request.deadline <= self.now, "a request holds a core in vain"
        if self.pool.alarm > self.now:
            polling = [p for p in self.alive if p.polls and not p.task and not p.dead]
            assert all(self.cores.loans.get(p.pinned_to) == p.id for p in polling)
            if len(self.cores.free) > len(self.cores.loans) - len(polling):
                unassigned = [w.id for w in self.pool.lanes if not w.request]
                stopped = [p for p in self.alive if p.stopped and p.id in unassigned]
                assert not stopped, "a core idles beside a warm-up"

    def each_request_has_one_outcome(self):
        assert self.outcomes.keys() == self.contract.ended.keys()
        assert sorted([*self.outcomes, *self.contract.open]) == sorted(self.requests)

    def no_lane_is_short_or_overgrown(self):
        for lane in Priority:
            workers, width = [w for w in self.pool.lanes if w.lane is lane], self.cores.count
            assert len(workers) >= (0 if self.power == "save" else min(width, lanes.KEPT))
            groups = collections.Counter(w.group for w in workers if w.group and not w.request)
            assert max(groups.values(), default=0) <= 2 * width + 1 + self.most_waiting

    def check(self):
        try:
            self.each_started_request_has_a_worker()
            self.no_core_is_lost_or_given_twice()
            self.no_worker_is_stuck()
            if self.pool.alarm > self.now:
                self.contract.no_wish_goes_unmet()
            self.a_model_that_has_cost_a_worker_is_kept_apart()
            self.each_request_has_one_outcome()
            self.no_lane_is_short_or_overgrown()
            slots.check_workers(self)
            if self.reload:
                self.reload.it_does_not_wait_for_ever()
        except AssertionError as error:
            error.add_note(f"The last events were:\n{self.dispatcher.describe_history()}")
            raise
