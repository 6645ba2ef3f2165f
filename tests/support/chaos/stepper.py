"""The chaos test's app of sessions."""

import numpy as np
from onnx import helper

from tests.support import models
from tests.support.chaos.apps import App
from tests.support.waiting import PATIENCE_S, until

KEPT = np.arange(1000)
LOGGING = models.build(
    [
        helper.make_node("Concat", ["log", "numbers"], ["next_log"], axis=0),
        helper.make_node("ReduceSum", ["next_log"], ["sum"]),
        helper.make_node("Identity", ["kept"], ["next_kept"]),
    ],
    [models.tensor(name, np.int64, [None]) for name in ("log", "numbers", "kept")],
    [models.tensor(name, np.int64, [None]) for name in ("next_log", "sum", "next_kept")],
)
_MOST_NUMBERS = 2**19


class Stepper(App):
    """Its sessions last through every phase, and each must hold just the steps that succeeded.

    The daemon never hears of a step that ends while it waits, so the counts cannot be compared.
    """

    def __init__(self, daemon, seed, answers):
        super().__init__(daemon, "stepper", seed, answers)
        options = {
            "state": {"next_log": "log", "next_kept": "kept"},
            "initial": {"log": KEPT[:0], "kept": KEPT},
        }
        self._logs = {
            self.client.load(LOGGING, device="core").session(**options): KEPT[:0] for _ in range(3)
        }

    def _acts(self, stop):
        while not stop.wait(self._chance.expovariate(50)):
            yield self._step
        until(self._step, "the sessions have recovered")

    def _step(self):
        """Run or queue a few steps, and return whether any succeeded."""
        session = self._chance.choice(list(self._logs))
        steps = [self._numbers() for _ in range(self._chance.choice([1, 1, 5]))]
        if len(steps) == 1:
            ends = [lambda: session.run(steps[0], **self._terms())]
        else:
            jobs = [session.submit(numbers, **self._terms()) for numbers in steps]
            if self._chance.random() < 0.3:
                self._chance.choice(jobs).cancel()
            ends = [lambda job=job: job.result(2 * PATIENCE_S) for job in jobs]
        log = before = self._logs[session]
        for numbers, end in zip(steps, ends, strict=True):
            if self._count(end, np.array([log.sum() + numbers.sum()])):
                log = np.append(log, numbers)
                self.acts["steps that finished"] += 1
            else:
                self.acts["steps that did not"] += 1
        state = session.state
        assert np.array_equal(state["log"], log) and np.array_equal(state["kept"], KEPT)
        self._logs[session] = log
        if len(log) > _MOST_NUMBERS:
            session.reset()
            self._logs[session] = log[:0]
        return log is not before

    def _numbers(self):
        return np.full(int(2 ** self._chance.uniform(0, 16)), self._chance.randrange(1, 1000))
