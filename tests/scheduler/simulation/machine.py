"""The rules that make random histories: what clients, workers, the machine and time may do."""

import math

from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)
from msgspec.structs import replace

from tests.scheduler.simulation import slots
from tests.scheduler.simulation.contract import Fifo
from tests.scheduler.simulation.orders import ByDeadline, Fair
from tests.scheduler.simulation.reloads import Reload
from tests.scheduler.simulation.world import FAILURE, GOOD, KINDS, World
from trilane import Priority
from trilane.scheduler.policy import events
from trilane.scheduler.policy.turns import REST_S
from trilane.scheduler.pool import lanes

CLIENTS = st.integers(0, 2)
CAPS = st.sampled_from([None, None, 1, 2])
DEVICES = st.sampled_from(["core", "core", "onnxruntime", "python", "gpu", "gpu"])
ROWS = st.builds(
    events.Rows, st.sampled_from([1, 1, 2]), st.sampled_from([3, 4, 8]), st.sampled_from("aaab")
)
PICK = st.integers(0, 1000)
KIND = st.sampled_from([GOOD, *KINDS])
MOSTLY = st.sampled_from([True, True, True, False])
TIMEOUTS_S = st.sampled_from([math.inf, math.inf, 3, 0.03, 0.002])


def choose(candidates, pick):
    return list(candidates)[pick % len(candidates)]


class Daemon(RuleBasedStateMachine):
    """``then_tick`` says whether an event is the last of its turn of the broker's loop."""

    world = None

    @initialize(
        cores=st.sampled_from([[0], [3, 5], [0, 1, 2], [0, 1, 2, 3, 4]]),
        order=st.sampled_from([Fifo, ByDeadline, Fair]),
        power=st.sampled_from(["balanced", "balanced", "save", "boost"]),
        kinds=st.lists(st.tuples(KIND, DEVICES), min_size=1, max_size=2),
        speeds=st.sampled_from([None, {0: 1, 3: 1}]),
        siblings=st.sampled_from([None, None, {0: [1], 1: [0]}]),
        warm=MOSTLY,
        gpu=st.integers(1, 2),
    )
    def start(self, cores, order, power, kinds, speeds, siblings, warm, gpu):
        self.world = World(cores, order, power, speeds, siblings if 1 in cores else None, gpu)
        self.clients = [1, 2, 3]
        good, *_ = [self.world.add_model(*kind) for kind in [(GOOD, "core"), *kinds]]
        if warm:
            self.world.warm(good, *Priority)
            self.world.catch_up()

    def end_turn(self, then_tick):
        if then_tick:
            self.world.check()
            self.world.tick()

    def step_all(self):
        able = list(filter(self.world.can_step, self.world.alive))
        for process in able:
            self.world.step(process)
        return able

    def deliver_all(self, processes):
        for process in processes:
            self.world.deliver(process)
            self.world.check()

    # Clients.

    @rule(
        burst=st.lists(
            st.tuples(PICK, st.sampled_from(Priority), TIMEOUTS_S, CLIENTS, MOSTLY, CAPS),
            min_size=1,
            max_size=4,
        ),
        in_transit_s=st.sampled_from([0, 0.003]),
        then_tick=MOSTLY,
    )
    def submit(self, burst, in_transit_s, then_tick):
        for pick, priority, timeout_s, client, compiled, cap in burst:
            model, client = choose(self.world.models, pick), self.clients[client]
            self.world.submit(model, priority, timeout_s, client, not compiled, in_transit_s, cap)
        self.end_turn(then_tick)

    @rule(
        pick=PICK,
        priority=st.sampled_from(Priority),
        timeout_s=TIMEOUTS_S,
        pauses_s=st.lists(st.sampled_from([0.05, 0.1]), min_size=3, max_size=5),
    )
    def keep_asking(self, pick, priority, timeout_s, pauses_s):
        """This is how a model that kills its workers gets into a crash loop."""
        for pause_s in pauses_s:
            self.world.wait(pause_s)
            self.world.submit(choose(self.world.models, pick), priority, timeout_s, self.clients[0])
            self.world.check()
            self.world.catch_up()

    @rule(
        priority=st.sampled_from(Priority),
        arrivals=st.lists(
            st.tuples(CLIENTS, st.sampled_from([0.012, 0.03])), min_size=6, max_size=12
        ),
        cap=CAPS,
    )
    def overload(self, priority, arrivals, cap):
        """Requests arrive faster than they finish, so that some are late when their turn comes."""
        model = next(iter(self.world.models))
        for index, (client, timeout_s) in enumerate(arrivals):
            self.world.submit(model, priority, timeout_s, self.clients[client], cap=cap)
            self.world.wait(0.003)
            if index % 3 == 2:
                self.deliver_all(self.step_all())

    @rule(
        priority=st.sampled_from(Priority),
        cores=st.sampled_from([2, 3, 8]),
        cap=st.sampled_from([None, None, 2, 3]),
        is_burst=st.sampled_from([False, False, False, True]),
        prompt=MOSTLY,
    )
    def ask_for_helpers(self, priority, cores, cap, is_burst, prompt):
        """A wish that is not prompt may cross a suspension or a kill. Later ones are foreseen."""
        world, is_burst = self.world, is_burst and priority is Priority.HIGH
        model = next(iter(world.models))
        request = world.submit(model, priority, client=self.clients[1], cap=cap, is_burst=is_burst)
        for process in world.on_cores:
            if getattr(process.task, "request", None) == request and world.can_step(process):
                world.wish(process, cores)
                if prompt:
                    world.deliver(process)

    @rule(
        pick=PICK,
        priority=st.sampled_from(Priority),
        arrivals=st.lists(st.tuples(CLIENTS, TIMEOUTS_S, ROWS), min_size=3, max_size=5),
        cap=st.sampled_from([None, None, None, 1]),
        steps=st.integers(0, 3),
    )
    def submit_rows(self, pick, priority, arrivals, cap, steps):
        """Those that have to queue may be joined. This stops once a batch has taken some steps."""
        world, model = self.world, choose(self.world.models, pick)
        for client, timeout_s, rows in arrivals:
            world.submit(model, priority, timeout_s, self.clients[client], cap=cap, rows=rows)
        for _ in range(6):
            steps -= bool(world.contract.having("member"))
            if steps >= 0:
                self.end_turn(then_tick=True)
                self.deliver_all(self.step_all())

    @precondition(lambda self: self.world.contract.having("member"))
    @rule(pick=PICK, waits_s=st.sampled_from([0, 0, 0.02, 2.1]))
    def cancel_a_member(self, pick, waits_s):
        self.world.send(
            events.Cancelled(choose(self.world.contract.having("member"), pick).request.id)
        )
        self.world.wait(waits_s)
        self.world.tick()

    @rule(priority=st.sampled_from(Priority), client=CLIENTS, followers=st.integers(1, 2))
    def submit_a_convoy(self, priority, client, followers):
        world, client = self.world, self.clients[client]
        model = next(iter(world.models))
        if world.contract.has_room(client, priority, 1 + followers) and not world.accelerator_of(
            model
        ):
            world.submit(model, priority, client=client, followers=followers)

    @precondition(lambda self: any(s.request.followers for s in self.world.contract.open.values()))
    @rule(pick=PICK)
    def disband_a_convoy(self, pick):
        convoys = [i for i, seen in self.world.contract.open.items() if seen.request.followers]
        self.world.send(events.Disbanded(choose(convoys, pick)))

    @rule(priority=st.sampled_from(Priority))
    def give_up_on_each_model(self, priority):
        """This leaves loads behind, around which the lane has to grow."""
        for model in list(self.world.models):
            request = self.world.submit(model, priority, client=self.clients[0])
            for process in filter(self.world.can_step, self.world.alive):
                if not process.started:
                    self.world.step(process)
                    self.world.deliver(process)
            self.world.send(events.Cancelled(request))
            self.world.check()

    @precondition(lambda self: self.world.contract.having("held"))
    @rule(pick=PICK, model=PICK, ok=MOSTLY)
    def compilation_ends(self, pick, model, ok):
        """The model may turn out to equal another."""
        request = choose(self.world.contract.having("held"), pick).request
        if ok:
            model = choose(self.world.models, model)
            accelerator = self.world.accelerator_of(model)
            self.world.requests[request.id] = replace(request, model=model, accelerator=accelerator)
            self.world.send(events.Compiled(request.id, model, accelerator))
        else:
            self.world.troubled.add(request.id)
            self.world.send(events.Failed(request.id, FAILURE))

    def clients_requests(self):
        return [i for i, seen in self.world.contract.open.items() if not seen.request.is_batch]

    @precondition(clients_requests)
    @rule(pick=PICK, then_tick=MOSTLY)
    def cancel(self, pick, then_tick):
        self.world.send(events.Cancelled(choose(self.clients_requests(), pick)))
        self.end_turn(then_tick)

    @rule(client=CLIENTS)
    def client_leaves(self, client):
        self.world.send(events.ClientLeft(self.clients[client]))
        self.clients[client] = max(self.clients) + 1

    @rule(pick=PICK, warm=st.sets(st.sampled_from(Priority)), then_tick=MOSTLY, loads=MOSTLY)
    def want_warm_up(self, pick, warm, then_tick, loads):
        self.world.warm(choose(self.world.models, pick), *sorted(warm))
        self.end_turn(then_tick)
        if loads:
            self.deliver_all(self.step_all())

    def clients_references(self):
        reload = self.world.reload
        return [r for r in self.world.references if not (reload and r in reload.references)]

    @precondition(clients_references)
    @rule(pick=PICK)
    def release(self, pick):
        self.world.release(choose(self.clients_references(), pick))

    def unused_models(self):
        world = self.world
        used = {world.requests[i].model for i in world.contract.open}
        return world.models.keys() - used - {world.reload and world.reload.new}

    @rule(pick=PICK, kind=KIND, device=DEVICES)
    def swap_an_unused_model(self, pick, kind, device):
        world = self.world
        if unused := self.unused_models():
            world.unload(choose(sorted(unused), pick))
            world.add_model(kind, device)

    # Reloads. Requests may go on naming an old version, as those of sessions do.

    @precondition(lambda self: not self.world.reload)
    @rule(pick=PICK, kind=KIND, warm=st.sampled_from(Priority), then_tick=MOSTLY, loads=MOSTLY)
    def begin_a_reload(self, pick, kind, warm, then_tick, loads):
        self.world.warm(old := choose(self.world.models, pick), warm)
        Reload(self.world, old, kind)
        self.end_turn(then_tick)
        if loads:
            self.deliver_all(self.prepare_all())

    @precondition(lambda self: self.world.reload)
    @rule(waits_s=st.sampled_from([None, 0, 0.6]), then_tick=MOSTLY)
    def end_a_reload(self, waits_s, then_tick):
        """One that still waits is abandoned. The loser goes now, or after its last request."""
        for _ in range(0 if waits_s is None else 5):
            self.world.wait(waits_s)
            self.end_turn(then_tick=True)
            self.deliver_all(self.prepare_all())
        if (unwanted := self.world.reload.end()) in self.unused_models():
            self.world.unload(unwanted)
        self.end_turn(then_tick)

    # Python models.

    def in_a_request(self):
        """The workers that have been given a request, and have not finished it."""
        runs = (p for p in self.world.alive if hasattr(p.task, "request") and not p.replies)
        return [p for p in runs if not self.world.requests[p.task.request].is_burst]

    def able_to_call(self):
        return [p for p in self.in_a_request() if not (p.slot or p.has_computed)]

    @precondition(able_to_call)
    @rule(
        levels=st.lists(st.tuples(PICK, PICK, st.integers(1, 3)), min_size=1, max_size=4),
        priority=st.sampled_from([Priority.LOW, Priority.LOW, *Priority]),
        timeout_s=TIMEOUTS_S,
        cooperates=MOSTLY,
        rows=st.none() | ROWS,
    )
    def make_calls(self, levels, priority, timeout_s, cooperates, rows):
        """A client of the model's own has its own priority and timeout, and no checkpoints."""
        world = self.world
        for pick, model, count in levels:
            if able := self.able_to_call():
                process = choose([p for p in able if p.computes] or able, pick)
                if cooperates:
                    world.cooperate(process)
                for _ in range(count):
                    world.call(process, choose(world.models, model), priority, timeout_s, rows)
                    world.check()
                self.deliver_all(self.prepare_all())

    @precondition(lambda self: "gpu" in map(self.world.devices.get, self.world.models))
    @rule(priority=st.sampled_from(Priority), clients=st.lists(CLIENTS, min_size=3, max_size=5))
    def flood_a_pipeline(self, priority, clients):
        """Each request calls a model on the accelerator, and so leaves its core to the next."""
        world = self.world
        callee = next(model for model in world.models if world.accelerator_of(model))
        for client in clients:
            world.submit(next(iter(world.models)), priority, client=self.clients[client])
            self.deliver_all(self.prepare_all())
            self.deliver_all(self.prepare_all())
            for process in self.able_to_call():
                if process.computes and not world.requests[process.task.request].parent:
                    world.call(process, callee)
                    world.check()

    def prepare_all(self):
        """Let new workers start and load, and leave the requests running."""
        able = [p for p in self.world.alive if self.world.can_step(p)]
        preparing = [p for p in able if not hasattr(p.task, "request")]
        for process in preparing:
            self.world.step(process)
        return preparing

    def in_an_apps_request(self):
        requests = ((p, self.world.requests[p.task.request]) for p in self.in_a_request())
        return [p for p, request in requests if not (request.parent or request.is_batch)]

    @precondition(in_an_apps_request)
    @rule(pick=PICK, is_behind=st.booleans(), timeout_s=TIMEOUTS_S, then_tick=MOSTLY)
    def yield_a_result(self, pick, is_behind, timeout_s, then_tick):
        process = choose(self.in_an_apps_request(), pick)
        self.world.cooperate(process)
        request, deadline = process.task.request, self.world.now + timeout_s
        event = events.ReaderBehind(request) if is_behind else events.ReaderReady(request, deadline)
        self.world.send(event)
        self.end_turn(then_tick)

    def behind(self):
        return [i for i, seen in self.world.contract.open.items() if "reader" in seen.awaited]

    @precondition(behind)
    @rule(pick=PICK, timeout_s=TIMEOUTS_S)
    def a_reader_catches_up(self, pick, timeout_s):
        self.world.send(events.ReaderReady(choose(self.behind(), pick), self.world.now + timeout_s))

    @precondition(in_a_request)
    @rule(pick=PICK, hangs=st.booleans())
    def give_up_on_a_model_with_checkpoints(self, pick, hangs):
        process = choose(self.in_a_request(), pick)
        self.world.cooperate(process)
        process.hangs = hangs
        for request in self.world.members.get(process.task.request, [process.task.request]):
            self.world.send(events.Cancelled(request))
        self.world.wait(0.02)
        self.world.tick()

    # Workers.

    @precondition(lambda self: any(map(self.world.can_step, self.world.alive)))
    @rule(steps=st.lists(st.tuples(PICK, MOSTLY, MOSTLY), min_size=1, max_size=4), then_tick=MOSTLY)
    def workers_reply(self, steps, then_tick):
        """A reply that is not prompt may cross a suspension, an interruption or a kill."""
        for pick, ok, prompt in steps:
            if able := list(filter(self.world.can_step, self.world.alive)):
                self.world.step(process := choose(able, pick), ok)
                if prompt:
                    self.world.deliver(process)
        self.end_turn(then_tick)

    @precondition(lambda self: any(process.computes for process in self.world.alive))
    @rule(pick=PICK, timeout_s=TIMEOUTS_S)
    def replies_cross_urgent_requests(self, pick, timeout_s):
        replying = self.step_all()
        for client in self.clients[: self.world.cores.count]:
            self.world.submit(choose(self.world.models, pick), Priority.HIGH, timeout_s, client)
        self.deliver_all(replying)

    @precondition(lambda self: any(map(self.world.can_step, self.world.alive)))
    @rule()
    def replies_cross_deadlines(self):
        """The broker reads these before it looks at its alarms."""
        self.world.wait(0.04)
        self.deliver_all(self.step_all())

    @precondition(lambda self: any(p.replies for p in self.world.processes.values()))
    @rule(pick=PICK, then_tick=MOSTLY)
    def late_reply(self, pick, then_tick):
        self.world.deliver(choose([p for p in self.world.processes.values() if p.replies], pick))
        self.end_turn(then_tick)

    @precondition(lambda self: any(not p.dead for p in self.world.alive))
    @rule(pick=PICK, busy=MOSTLY, can_restart=MOSTLY, prompt=st.booleans())
    def worker_dies(self, pick, busy, can_restart, prompt):
        living = [p for p in self.world.alive if not p.dead]
        process = choose([p for p in living if p.task and busy] or living, pick)
        self.world.die(process, not (can_restart or process.started))
        while prompt and process.replies:
            self.world.deliver(process)

    @rule()
    def workers_catch_up(self):
        self.world.catch_up()

    @precondition(lambda self: self.world.outcomes)
    @rule(
        pick=PICK,
        kind=st.sampled_from([events.Finished, events.Failed, events.Cancelled, events.Compiled]),
    )
    def news_of_an_ended_request_changes_nothing(self, pick, kind):
        """Any event ends a rest of the policy's early, so that is slept through first."""
        while self.world.dispatcher.next_alarm() <= self.world.now + REST_S:
            self.world.sleep_until_the_alarm()
        assert self.world.send(kind(choose(self.world.outcomes, pick))) == []

    # The machine.

    @rule(picks=st.sets(PICK, max_size=2), then_tick=MOSTLY)
    def other_programs_take_cores(self, picks, then_tick):
        crowded = frozenset(choose(self.world.contract.cores, pick) for pick in picks)
        self.world.send(events.Crowded(crowded))
        self.end_turn(then_tick)

    @precondition(lambda self: any(process.computes for process in self.world.on_cores))
    @rule(picks=st.sets(PICK, max_size=2), then_tick=MOSTLY)
    def workers_block(self, picks, then_tick):
        """A blocked request's core goes to a suspended worker, if there is one."""
        world = self.world
        blocked = [choose([p for p in world.on_cores if p.computes], pick) for pick in picks]
        holding = [world.pool.assigned[request].id for request in world.cores.holders.values()]
        waiting = [worker.id for worker in world.pool.lanes if worker.waits]
        suspended = [p for p in world.alive if p.stopped and p.id not in waiting]
        world.survey(*blocked)
        if suspended and any(process.id in holding for process in blocked):
            assert not all(process.stopped for process in suspended)
        self.end_turn(then_tick)

    # Time.

    @rule(seconds=st.sampled_from([0.004, 0.02, 0.3, 2.5]), then_tick=st.booleans())
    def time_passes(self, seconds, then_tick):
        self.world.wait(seconds)
        self.end_turn(then_tick)

    @precondition(lambda self: self.world.dispatcher.next_alarm() < math.inf)
    @rule()
    def sleep_until_the_alarm(self):
        self.world.sleep_until_the_alarm()

    @invariant()
    def all_is_well(self):
        self.world.check()

    def teardown(self):
        """Left alone, every request ends, every load returns, and the lanes are warm and idle."""
        if (world := self.world) is None:
            return
        for seen in world.contract.having("held"):
            world.send(events.Cancelled(seen.request.id))
        for request in self.behind():
            world.send(events.ReaderReady(request))
        world.survey()
        world.settle()
        world.check()
        assert not world.contract.open and not world.unannounced
        assert all(p.task is None and p.models <= world.models.keys() for p in world.alive)
        slots.check_at_rest(world)
        width = 0 if world.power == "save" else min(world.cores.count, lanes.KEPT)
        for lane in Priority:
            workers = [process for process in world.on_cores if process.lane is lane]
            wanted = {model for model, warm in world.references.values() if lane in warm}
            for model in wanted - world.troubled:
                assert (
                    world.accelerator_of(model)
                    or sum(model in process.models for process in workers) >= width
                )
            assert len(workers) == width or all(process.models for process in workers)
            for model in world.models:
                assert sum(model in process.models for process in workers) <= max(width, 2)
