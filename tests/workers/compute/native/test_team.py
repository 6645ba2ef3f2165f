"""Real helpers, on tasks that tell where they ran and that can be held up or made to fail."""

import os
import threading
from functools import cache

import numpy as np
import pytest

from tests.workers.compute.helpers import (
    WORKER,
    helped,
    helper_states,
    lending,
    needs_two_cpus,
    wait_for,
    wait_until_asleep,
)
from tests.workers.compute.native.support.machines import HOST_MACHINES
from trilane.runtime.system import linux
from trilane.workers.compute.executor.runner import WORKSPACE
from trilane.workers.compute.native import library, table
from trilane.workers.compute.native.assembler import assemble
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.sharing import assist
from trilane.workers.compute.native.kernels.walker import perform, walk
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team import TEAM, roster
from trilane.workers.compute.native.vector import atomics
from trilane.workers.compute.native.vector.control import call, leave_if, repeat
from trilane.workers.compute.native.vector.memory import argument, pointer
from trilane.workers.compute.native.vector.values import INDEX, INT32

pytestmark = needs_two_cpus

_VISIT, _TASKS, _NOWHERE = 1, 40, -1


@kernel
def _visit():
    """Note the CPU and the private address. Stay while the CPU is the held one, and fail on one."""

    def cpu():
        return call(pointer("getcpu", INDEX)).to(INT32).to(INDEX)

    first, rules = cpu(), pointer("rules", INDEX)
    pointer("private", INDEX)[0] = first
    pointer("place", INDEX)[0] = argument("private")
    atomics.store(pointer("began", INDEX), first)
    with repeat([]) as keep_going:
        keep_going(cpu().equals(atomics.load(rules)))
    atomics.store(pointer("ended", INDEX), cpu())
    leave_if(first.equals(rules[1]), 1)


@cache
def _code():
    return assemble([walk(), _visit(), assist(), perform()], HOST_MACHINES[0].target)


class Job:
    """Phases of tasks. The owner calls the checkpoint after each of its own."""

    def __init__(self, phases=1, held=_NOWHERE, failing=_NOWHERE):
        self.rules, self.library = np.array([held, failing]), library.Library(_code())
        self.began, self.ended, self.places = np.full((3, phases * _TASKS), _NOWHERE)
        self.table = recorded = table.Table(self.library, WORKSPACE.temporaries)
        fixed = {"rules": address_of(self.rules), "getcpu": linux.function_address("sched_getcpu")}
        notes = {"began": self.began, "ended": self.ended, "place": self.places}
        for phase in recorded.loop(phases):
            with recorded.shared(_TASKS * 50_000):
                private = recorded.private(INDEX, 1)
                for task in recorded.loop(_TASKS):
                    at = {n: address_of(x) + 8 * (phase * _TASKS + task) for n, x in notes.items()}
                    recorded.call(_VISIT, 50_000, **fixed, **at, private=private)

    def run(self, checkpoint=lambda: None, wish=2, threads=1):
        try:
            TEAM.begin(wish, threads, self.library.assist)
            self.table.runner(0, len(self.table.words), LookupError)(checkpoint)
        finally:
            TEAM.end()

    def wait_for(self, cpu):
        wait_for(lambda: cpu in self.began)


@pytest.fixture
def lender(monkeypatch):
    monkeypatch.setattr(library, "POLL_CYCLES", 0)
    with lending() as lender:
        yield lender
    wait_until_asleep()


@pytest.fixture
def patient(monkeypatch):
    """The owner takes no helper for stalled, however noisy the machine."""
    monkeypatch.setattr(roster, "_PATIENCE_S", 60)


def test_a_helper_works_on_the_lent_cpu_in_scratch_space_of_its_own(lender, patient):
    lender.lend()
    (job := Job(phases=3)).run(lambda: job.wait_for(lender.spare))
    assert set(job.ended) <= {lender.home, lender.spare}
    assert len(set(zip(job.began, job.places, strict=True))) == len(set(job.places))
    assert len(set(job.places)) == len(set(job.began))


def test_nobody_is_woken_for_a_cpu_that_another_worker_has_borrowed(lender):
    lender.lend(WORKER + 1)
    wait_until_asleep()
    before = helper_states()
    (job := Job()).run()
    assert set(job.began) == {lender.home} and helper_states() == before


def test_a_loan_of_a_cpu_that_does_not_exist_is_left_unused(lender):
    if lender.spare + 1 < os.cpu_count():
        pytest.skip("that CPU exists")
    lender.lend(cpu=lender.spare + 1)
    (job := Job()).run()
    assert set(job.began) == {lender.home}


def test_a_loan_that_comes_in_mid_phase_is_used(lender, patient):
    job, calls = Job(), iter(range(_TASKS))

    def lend_late():
        if (number := next(calls)) == 3:
            lender.lend()
        elif number == 4:
            job.wait_for(lender.spare)

    job.run(lend_late)
    assert set(job.ended) == {lender.home, lender.spare}


def _recall_in_mid_task(lender, job):
    """Give a checkpoint that lends, and recalls once the helper is in a task."""
    calls = iter(range(10**6))

    def checkpoint():
        if (number := next(calls)) == 0:
            lender.lend()
        elif number == 1:
            job.wait_for(lender.spare)
            lender.recall()

    return checkpoint


def test_a_recalled_helper_claims_nothing_more_even_if_the_owner_has_not_noticed(lender, patient):
    job = Job(held=lender.spare)
    recall = _recall_in_mid_task(lender, job)

    def checkpoint():
        recall()
        if lender.spare in job.began:
            job.rules[0] = _NOWHERE
            wait_until_asleep()

    job.run(checkpoint)
    assert (job.began == lender.spare).sum() == 1 and _NOWHERE not in job.ended


def test_a_recalled_helper_is_pulled_to_the_owners_cpu_to_finish_its_task(lender, patient):
    job = Job(held=lender.spare)
    job.run(_recall_in_mid_task(lender, job))
    assert (job.began == lender.spare).sum() == 1 and set(job.ended) == {lender.home}


def test_a_stalled_helper_is_pulled_and_later_sent_back_to_its_cpu(lender, monkeypatch):
    monkeypatch.setattr(roster, "_LONGEST_REST_S", 0.0001)
    job = Job(phases=20, held=lender.spare)

    def stalls_twice():
        job.began[:] = _NOWHERE
        job.run(os.sched_yield)
        assert set(job.ended) == {lender.home}
        return (job.began == lender.spare).sum() >= 2

    lender.lend()
    wait_for(stalls_twice)


def test_a_cpu_on_which_helpers_keep_stalling_is_left_alone(lender, monkeypatch):
    monkeypatch.setattr(roster, "_FIRST_REST_S", 60)
    monkeypatch.setattr(roster, "_LONGEST_REST_S", 60)
    job = Job(held=lender.spare)
    lender.lend()

    def wakes_nobody():
        wait_until_asleep()
        before = helper_states()
        job.run(os.sched_yield)
        wait_until_asleep()
        return helper_states() == before

    wait_for(wakes_nobody)


def test_an_interrupt_waits_for_the_task_under_way_and_leaves_the_rest(lender, patient):
    job, calls = Job(held=lender.spare), iter(range(_TASKS))
    release = threading.Timer(0.01, job.rules.fill, [_NOWHERE])

    def interrupt():
        if next(calls) == 0:
            lender.lend()
            return
        job.wait_for(lender.spare)
        release.start()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.run(interrupt)
    ended = job.ended.copy()
    release.join()
    wait_until_asleep()
    assert (job.began == ended).all() and (ended != _NOWHERE).sum() == 3


def test_a_call_that_fails_in_a_helper_fails_the_run_and_no_later_one(lender, patient):
    job, calls = Job(phases=2, failing=lender.spare), iter(range(2 * _TASKS))
    with pytest.raises(LookupError) as failure:
        job.run(lambda: job.wait_for(lender.spare) if next(calls) else lender.lend())
    assert job.table.words[failure.value.args[0]] == job.library.kernels[_VISIT][0]
    assert set(job.began[_TASKS:]) == {_NOWHERE}
    job.rules[1] = _NOWHERE
    job.run()


def test_helpers_sleep_while_the_owner_works_alone_and_wake_for_the_next_phase(lender, patient):
    job = Job()
    lender.lend()
    try:
        TEAM.begin(2, 1, job.library.assist)
        wait_until_asleep()
        job.table.runner(0, len(job.table.words), LookupError)(lambda: job.wait_for(lender.spare))
    finally:
        TEAM.end()


def test_a_forked_child_starts_only_the_helpers_that_it_wishes_for():
    job = Job()
    job.run(wish=2, threads=2)
    if not (child := os.fork()):
        try:
            counts = [len(helper_states()) + helped()]
            for wish, threads in ((3, 9), (9, 4)):
                job.run(wish=wish, threads=threads)
                counts.append(len(helper_states()))
            os._exit(counts != [0, 2, 3])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
