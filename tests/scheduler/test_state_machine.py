"""The policy and the worker pool together, through random histories."""

import math

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import (
    run_state_machine_as_test,
)

from tests.scheduler.simulation.machine import Daemon
from trilane.scheduler.policy import events, helpers, joinable, lifecycle, queues, turns
from trilane.scheduler.pool import lanes, pool, slot_pool, warmup, worker

SETTINGS = settings(
    max_examples=500, stateful_step_count=50, derandomize=True, deadline=None, database=None
)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """These histories have few requests, so steps and lanes must be small for them to matter."""
    monkeypatch.setattr(turns, "STEP", 2)
    monkeypatch.setattr(turns, "MASS", 1)
    monkeypatch.setattr(turns, "SPARE_CALLERS", 1)
    monkeypatch.setattr(lanes, "KEPT", 2)


def test_no_history_breaks_a_promise():
    run_state_machine_as_test(Daemon, settings=SETTINGS)


def lift_the_limit(monkeypatch, module, name, state):
    limit = getattr(module, name)
    monkeypatch.setattr(module, name, lambda w, *a: math.inf if w.state is state else limit(w, *a))


def let_a_trial_run_ignore_its_interruption(monkeypatch):
    lift_the_limit(monkeypatch, pool, "time_limit", worker.ENDING_TRIAL)


def forget_a_refused_request_before_the_policy_has_heard(monkeypatch):
    class Forgetful(pool.Pool):
        def _start(self, start, now):
            super()._start(start, now)
            if any(isinstance(e, events.Failed) and e.id == start.id for e in self.for_policy):
                self.assigned.pop(start.id).request = None

    monkeypatch.setattr("trilane.scheduler.dispatcher.Pool", Forgetful)


def let_every_helper_keep_its_core(monkeypatch):
    monkeypatch.setattr(helpers.Helpers, "yield_to", lambda *_: False)


def never_lend_a_core_that_a_request_has_left(monkeypatch):
    monkeypatch.setattr(helpers, "DELAY_S", math.inf)


def let_a_reload_wait_no_longer_than_a_load(monkeypatch):
    add = warmup.WarmUps.add
    monkeypatch.setattr(warmup.WarmUps, "add", lambda *given: add(*given[:-1], is_awaited=False))


def start_calls_in_the_order_of_their_arrival(monkeypatch):
    monkeypatch.setattr(queues.DeepestFirst, "rank", queues.Fifo.rank)


def free_the_slot_of_an_abandoned_run(monkeypatch):
    is_unused = property(lambda w: w.request is None and w.state in (worker.IDLE, worker.ABANDONED))
    monkeypatch.setattr(worker.SlotWorker, "is_unused", is_unused)


def let_an_abandoned_run_keep_its_slot_for_ever(monkeypatch):
    lift_the_limit(monkeypatch, slot_pool, "slot_time_limit", worker.ABANDONED)


def join_rows_of_any_form(monkeypatch):
    monkeypatch.setattr(joinable, "_key_of", lambda r: (r.model, r.cap, r.depth))


def end_a_member_while_its_outputs_are_written(monkeypatch):
    stop = lifecycle.Lifecycle._stop_member  # noqa: SLF001

    def stop_at_once(self, entry, batch, *rest):
        batch.is_delivering = False
        stop(self, entry, batch, *rest)

    monkeypatch.setattr(lifecycle.Lifecycle, "_stop_member", stop_at_once)


def let_pipelines_take_ever_more_workers(monkeypatch):
    monkeypatch.setattr(turns.Turns, "_full_pipelines", lambda *_: set())


@pytest.mark.parametrize(
    ("add_fault", "finders"),
    [
        (let_a_trial_run_ignore_its_interruption, "no_worker_is_stuck"),
        (let_every_helper_keep_its_core, "no_helper_delays_a_request"),
        (never_lend_a_core_that_a_request_has_left, "no_wish_goes_unmet"),
        (forget_a_refused_request_before_the_policy_has_heard, "each_started_request_has_a_worker"),
        (start_calls_in_the_order_of_their_arrival, "check_order"),
        (let_a_reload_wait_no_longer_than_a_load, "the_answer_is_true"),
        (free_the_slot_of_an_abandoned_run, "check_workers its_request_is_next"),
        (let_an_abandoned_run_keep_its_slot_for_ever, "it_comes_back"),
        (join_rows_of_any_form, "on_join"),
        (end_a_member_while_its_outputs_are_written, "leave_batch"),
        (let_pipelines_take_ever_more_workers, "take_core"),
    ],
)
def test_the_machine_finds_a_fault_that_is_put_in(monkeypatch, add_fault, finders):
    add_fault(monkeypatch)
    monkeypatch.setattr(Daemon, "teardown", lambda self: None)  # Only the steps' checks count.
    until_found = settings(SETTINGS, max_examples=2500, phases=[Phase.generate])
    with pytest.raises(AssertionError) as caught:
        run_state_machine_as_test(Daemon, settings=until_found)
    assert caught.traceback[-1].name in finders.split()
