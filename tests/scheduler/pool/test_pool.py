"""The pool's rules, one short history each, among simulated workers."""

import pytest

from tests.scheduler.simulation.reloads import Reload
from tests.scheduler.simulation.world import BAD_TRIAL, CRASHES, FAILURE, GOOD, HANGS, SLOW, World
from trilane import Priority, RequestStatus
from trilane.scheduler.policy.events import Cancelled, ReaderBehind
from trilane.scheduler.pool import events, lanes
from trilane.scheduler.pool.limits import IDLE_S, PATIENCE_S, TRIAL_PATIENCES
from trilane.scheduler.pool.models import MAX_APART
from trilane.scheduler.pool.warmup import STARVED_S

LOW, MID, HIGH = Priority
FINISHED, FAILED = RequestStatus.FINISHED, RequestStatus.FAILED


@pytest.fixture
def world():
    world = World()
    world.catch_up()
    yield world
    world.check()


def warming(world, kind, lane=MID):
    """A model of that kind, and the worker of the lane, once that has gone as far as it can."""
    model = world.add_model(kind)
    (worker,) = (process for process in world.alive if process.lane is lane)
    world.warm(model, lane)
    world.catch_up()
    return model, worker


def test_a_request_interrupts_the_trial_run_of_its_model_and_keeps_the_worker(world):
    model, worker = warming(world, SLOW)
    request = world.submit(model, MID)
    world.catch_up()
    assert world.outcomes == {request: FINISHED} and not worker.terminated


def test_a_trial_run_that_ignores_its_interruption_is_killed_and_not_tried_again(world):
    model, worker = warming(world, HANGS)
    request = world.submit(model, MID)
    world.settle()
    assert world.outcomes == {request: FINISHED} and worker.terminated
    assert world.now == PATIENCE_S
    world.warm(model, HIGH)
    world.catch_up()
    assert [p.lane for p in world.alive if model in p.models and not p.task] == [HIGH, MID]


@pytest.mark.parametrize(("kind", "patiences"), [(SLOW, 0), (HANGS, 1)])
def test_load_returns_even_if_the_trial_run_would_never_end(world, kind, patiences):
    model, _ = warming(world, kind)
    assert world.unannounced
    world.settle()
    assert not world.unannounced and world.now == (TRIAL_PATIENCES + patiences) * PATIENCE_S
    assert [process.lane for process in world.alive if model in process.models] == [MID]


def test_a_request_waits_out_only_one_stuck_trial_run():
    world = World(cores=[0, 1])
    model = world.add_model(HANGS)
    world.warm(model, MID)
    world.catch_up()
    request = world.submit(model, MID)
    world.tick()
    world.sleep_until_the_alarm()
    world.catch_up()
    assert world.outcomes == {request: FINISHED} and world.now == PATIENCE_S


def test_a_model_that_is_slow_to_load_gets_as_long_to_end_its_trial_run(world):
    model = world.add_model(HANGS)
    world.warm(model, MID)
    world.tick()
    world.wait(300)
    world.catch_up()
    world.submit(model, MID)
    world.settle()
    assert world.now == 600


def test_time_without_a_core_does_not_count_against_a_trial_run(world):
    model, worker = warming(world, HANGS, LOW)
    world.submit(model, LOW)
    world.wait(PATIENCE_S / 4)
    world.submit(world.add_model(), HIGH)
    world.wait(100)
    world.catch_up()
    assert not worker.terminated
    assert world.dispatcher.next_alarm() == world.now + PATIENCE_S * 3 / 4


def test_a_model_whose_trial_run_crashes_costs_one_worker_and_is_loaded_all_the_same(world):
    model, _ = warming(world, BAD_TRIAL)
    assert sum(process.terminated for process in world.processes.values()) == 1
    assert [process.lane for process in world.alive if model in process.models] == [MID]


def test_a_crash_looping_model_fails_a_request_once_even_at_its_deadline(world):
    model = world.add_model(CRASHES)
    for _ in range(3):
        world.wait(0.1)
        world.submit(model, MID)
        world.catch_up()
    deaths = len(world.processes)
    request = world.submit(model, MID, timeout_s=1e-9)
    assert world.outcomes[request] is FAILED
    world.wait(1e-9)
    world.settle()
    assert len(world.outcomes) == 4 and len(world.processes) == deaths


def test_when_a_suspended_worker_dies_its_request_fails_and_the_other_runs_on(world):
    model, worker = warming(world, GOOD, LOW)
    low, high = world.submit(model, LOW), world.submit(model, HIGH)
    assert worker.stopped
    world.die(worker)
    while worker.replies:
        world.deliver(worker)
    assert world.outcomes == {low: FAILED}
    world.catch_up()
    assert world.outcomes == {low: FAILED, high: FINISHED}


def test_a_request_that_never_reached_a_dead_worker_moves_to_another(world):
    model, worker = warming(world, HANGS)
    request = world.submit(model, MID)
    world.die(worker)
    world.catch_up()
    assert world.outcomes == {request: FINISHED}


def test_a_load_outlives_its_request(world):
    model = world.add_model()
    world.send(Cancelled(world.submit(model, MID)))
    world.catch_up()
    assert len(world.processes) == 3 and any(model in process.models for process in world.alive)


def test_a_request_takes_a_core_that_no_warm_up_is_using():
    world = World(cores=[0, 1])
    good = world.add_model()
    world.warm(good, HIGH)
    world.catch_up()
    world.send(Cancelled(world.submit(world.add_model(), LOW)))
    world.tick()
    (loading,) = (process for process in world.alive if process.task)
    world.cores.free.sort(key=lambda core: core == loading.pinned_to)
    world.submit(good, HIGH)
    assert not loading.stopped


@pytest.mark.parametrize("reply", [events.Ready, events.Loaded, events.Done])
def test_a_reply_out_of_turn_changes_nothing(world, reply):
    assert world.send(reply(world.alive[0].id)) == []


def test_to_save_power_an_unused_worker_exits():
    world = World(power="save")
    world.settle()
    assert not world.alive and world.now == IDLE_S


def test_a_warm_request_takes_one_action_on_its_worker_and_leaves_nothing_to_do(world):
    model, worker = warming(world, GOOD)
    actions = []
    handle = world.dispatcher.handle
    world.dispatcher.handle = lambda *event: actions.append(handle(*event)) or actions[-1]
    request = world.submit(model, MID)
    world.catch_up()
    on_workers = [a for each in actions for a in each if isinstance(a, events.WorkerAction)]
    assert on_workers == [events.Run(worker.id, request)] and len(actions) == 2


def test_the_history_replays_to_the_same_state(world):
    model, worker = warming(world, HANGS)
    world.submit(model, MID)
    world.submit(world.add_model(), HIGH, timeout_s=0.5)
    world.die(worker)
    world.settle()
    again = World().dispatcher
    for now, event in list(world.dispatcher.history)[1:]:
        again.handle(event, now)

    def state(dispatcher):
        return [(w.id, w.state, set(w.models), w.since) for w in dispatcher.pool.lanes]

    assert state(again) == state(world.dispatcher)


@pytest.mark.parametrize("cores", [[0], [0, 1], [0, 1, 2]])
def test_a_model_keeps_a_warm_worker_while_others_are_warmed_in_its_lane(cores):
    world = World(cores)
    camera = world.add_model()
    world.warm(camera, HIGH)
    world.catch_up()
    others = [world.add_model() for _ in range(3)]
    for model in others:
        world.warm(model, HIGH)
    world.tick()
    while able := list(filter(world.can_step, world.alive)):
        assert any(camera in process.models and not process.task for process in world.alive)
        world.step(able[0])
        world.deliver(able[0])
        world.tick()
    warm = [process.models for process in world.alive if process.lane is HIGH]
    assert warm == [{camera, *others}] * max(len(cores), 2)


def test_a_blocked_warm_up_lets_a_suspended_one_go_on(world):
    world.send(Cancelled(world.submit(world.add_model(), LOW)))
    world.send(Cancelled(world.submit(world.add_model(), HIGH)))
    world.tick()
    (blocked,) = (process for process in world.alive if process.computes)
    world.survey(blocked)
    world.tick()
    assert [process.lane for process in world.alive if process.computes] == [LOW]


def test_only_so_many_models_get_workers_of_their_own(world):
    for _ in range(MAX_APART + 10):
        world.devices[model := world.add_model(device="python")] = "plug-in"
        world.warm(model, MID)
        world.catch_up()
    assert sum(process.lane is MID for process in world.alive) == MAX_APART + 2


def test_lanes_on_a_large_machine_grow_with_their_requests_and_shrink_again():
    world = World(range(64))
    world.warm(model := world.add_model(), Priority.MID)
    world.settle()
    assert len(world.alive) == len(Priority) * lanes.KEPT

    def warm():
        return sum(model in process.models for process in world.alive)

    for _ in range(3):  # Later, the workers are on the right cores already.
        for client in range(lanes.KEPT):
            world.submit(model, Priority.MID, client=client)
        world.catch_up()
        assert warm() == 2 * lanes.KEPT
        world.settle()
        assert (warm(), len(world.alive)) == (lanes.KEPT, len(Priority) * lanes.KEPT)


@pytest.mark.parametrize("lane", Priority)
def test_a_load_waits_for_a_warm_up_that_can_have_the_core_of_a_high_helper(lane):
    world = World([0, 1])
    world.warm(running := world.add_model(), *Priority)
    world.catch_up()
    request = world.submit(running, Priority.HIGH)
    world.send(events.Wished(world.pool.assigned[request].id, 2))
    world.warm(world.add_model(), lane)
    world.tick()
    assert bool(world.cores.loans) == bool(world.unannounced) == (lane > Priority.LOW)
    assert bool(world.cores.helpers) == (lane is Priority.LOW)


def test_a_worker_whose_first_run_is_cut_short_does_a_trial_run(world):
    request = world.submit(model := world.add_model(), HIGH, timeout_s=1)
    world.warm(model, HIGH)
    process = world.processes[world.pool.assigned[request].id]
    while not isinstance(process.task, events.Run):
        world.step(process)
        world.deliver(process)
    world.wait(1)
    world.tick()
    world.step(process)
    world.deliver(process)
    world.tick()
    assert world.outcomes[request] is RequestStatus.TIMED_OUT
    assert process.task == events.Trial(process.id, model) and process.computes


def abandoning(world):
    """A model, and its MID worker, whose run was cancelled and has outlasted the grace."""
    model, worker = warming(world, GOOD)
    request = world.submit(model, MID)
    world.cooperate(worker)
    world.send(Cancelled(request))
    world.sleep_until_the_alarm()
    return model, worker


def test_a_request_moves_on_if_the_abandoned_run_before_it_spends_its_worker(world):
    model, worker = abandoning(world)
    second = world.submit(model, MID)
    assert worker.abandoned and world.pool.assigned[second].id == worker.id
    worker.replies.append(events.Done(worker.id, FAILURE, is_spent=True))
    world.catch_up()
    assert worker.terminated and world.outcomes[second] is FINISHED


def test_a_model_is_set_apart_if_its_abandoned_run_makes_way_for_another(world):
    model, worker = abandoning(world)
    generator = world.submit(world.add_model(), MID)
    other = world.processes[world.pool.assigned[generator].id]
    while not isinstance(other.task, events.Run):
        world.step(other)
        world.deliver(other)
    world.send(ReaderBehind(generator))
    world.submit(world.add_model(), MID)  # One core's group is full with these two.
    assert worker.terminated and world.pool.models[model].group == model


def test_a_reload_that_follows_an_abandoned_one_gets_its_own_time_to_find_a_core(world):
    old, _ = warming(world, GOOD)
    world.submit(old, HIGH)  # It holds the only core.
    first = Reload(world, old, GOOD)
    world.tick()
    world.wait(STARVED_S)
    first.end()
    second = Reload(world, old, GOOD)
    world.tick()
    assert second.waiting and world.pool.alarm == world.now + STARVED_S


def test_a_new_worker_whose_request_has_expired_before_it_was_ready_exits(world):
    warming(world, GOOD)
    world.submit(world.add_model(device="onnxruntime"), MID, timeout_s=0.03)
    world.tick()
    world.wait(0.04)
    world.step(new := world.alive[-1])
    world.deliver(new)
    world.settle()
    assert new.terminated
