"""The chaos test's operator, who reloads two models while an app of its own uses them."""

import contextlib

import numpy as np

from tests.support import models
from tests.support.chaos.apps import KILLED_MEANWHILE, OUTCOMES, App
from tests.support.site import factory
from tests.support.waiting import PATIENCE_S, until

ZEROS = np.zeros(4, np.float32)


class Operator(App):
    """Each version adds its own number. A restart installs what a refused reload left on disk."""

    def __init__(self, daemon, seed, answers, site):
        super().__init__(daemon, "operator", seed, answers)
        self._site, self._written, self._installed = site, 0, 0
        assert self._install_next()
        self._models = [self.client.model(name) for name in ("file", "code")]

    def uninstall(self):
        self._site.install(file=None, code=None)
        assert self.client.reload()["removed"] == ["file", "code"]

    def _acts(self, stop):
        while not stop.wait(self._chance.expovariate(5)):
            yield self._straddle_a_reload
        until(self._straddle_a_reload, "a reload succeeds")

    def _install_next(self):
        self._written += 1
        self._site.install(file=models.add(self._written), code=factory(self._written))
        with contextlib.suppress(*KILLED_MEANWHILE):
            self.client.reload()
            self._installed = self._written
        return self._installed == self._written

    def _straddle_a_reload(self):
        """Keep requests and a session open through a reload, and say if all of it succeeded."""
        oldest, pid = self._installed, self._pid()
        jobs = [model.submit(ZEROS, **self._terms()) for model in self._models * 4]
        with self._models[0].session(state={"y": "x"}, timeout_ms=None) as session:
            first = self._added_by_step(session)
            is_reloaded = self._install_next()
            second = self._added_by_step(session)
        is_comparable = first and second and pid and pid == self._pid()
        assert not is_comparable or first == second, "a session has changed its version"
        self._check(jobs, oldest)
        self._check(
            [model.submit(ZEROS, timeout_ms=None) for model in self._models], self._installed
        )
        self.acts["reloads"] += is_reloaded
        return is_reloaded and is_comparable

    def _pid(self):
        with contextlib.suppress(*KILLED_MEANWHILE):
            return self.client.stats()["pid"]

    def _added_by_step(self, session):
        with contextlib.suppress(*KILLED_MEANWHILE):
            before = session.state["x"][0]
            session.run()
            return session.state["x"][0] - before

    def _check(self, jobs, oldest):
        for job in jobs:
            with contextlib.suppress(*tuple(OUTCOMES)[1:]):
                assert oldest <= job.result(2 * PATIENCE_S)[0][0] <= self._written
            assert job.done(), f"{job} hangs"
