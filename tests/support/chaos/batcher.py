"""The chaos test's apps of accelerators and batches."""

import contextlib

import numpy as np

from tests.support import models
from tests.support.accelerators import as_flags
from tests.support.chaos import row_models
from tests.support.chaos.apps import KILLED_MEANWHILE, App
from tests.support.waiting import until

PLUG_IN = f"{row_models.__name__}:Npu"
_MAX_BATCH = 8
_STUCK_MS = 2000
"""Longer than a slot's worker is given to leave a run that nobody waits for."""


def installing_row_models(folder):
    (file := folder / "slotted").write_bytes(b"installed")
    slotted = as_flags(slotted={"source": file, "device": "npu", "max_batch": _MAX_BATCH})
    return [*slotted, *(f"{name}={row_models.__name__}:{name}" for name in ("rowwise", "relay"))]


class Batcher(App):
    """No two requests have the same rows, so an answer that is another's does not pass.

    All such apps load the same models, so a batch may have members from several of them.
    """

    def __init__(self, daemon, name, seed, answers):
        super().__init__(daemon, name, seed, answers)
        self._numbers = np.random.default_rng(self._chance.getrandbits(64))
        self._models = self._load_models()

    def _load_models(self):
        load, joined = self.client.load, {"max_batch": _MAX_BATCH}
        return {
            "rows on a slot, alone": load(b"alone", device="npu"),
            "rows on a slot": load(b"joined", device="npu", **joined),
            "rows on the core": load(models.add(1, [None, None]), device="core", **joined),
            "rows in Python": self.client.model("rowwise", warm=[], **joined),
        }

    def _acts(self, stop):
        weights = {self._send_several: 6, self._cancel: 5, self._stick: 0.1, self._replace: 0.3}
        while not stop.wait(self._chance.expovariate(30)):
            yield from self._chance.choices(list(weights), weights.values())
        for tag in self._models:
            until(lambda tag=tag: self._recovers(tag), f"{tag} have recovered")

    def _recovers(self, tag):
        self._collect(list(self._open))
        before = self.outcomes["finished"]
        for _ in range(_MAX_BATCH):
            self._send_rows(tag, 2, 1, priority="mid", timeout_ms=None)
        self._collect(list(self._open))
        return self.outcomes["finished"] == before + _MAX_BATCH

    def _collect(self, entries):
        super()._collect(entries)
        for job, expected in (entry for entry in entries if not entry[0].cancelled()):
            if error := job.exception():
                assert not expected.size or row_models.REFUSAL not in str(error), "it is another's"
            elif job.result().batch_size > 1:
                assert job.result().batch_size <= _MAX_BATCH and "alone" not in job.tag
                self.acts[f"{job.tag}, and finished in a batch"] += 1

    def _send_rows(self, tag, width, ms, **terms):
        x = self._numbers.random((self._chance.choice([1, 1, 1, 2, 3, 9]), width), np.float32)
        x[0, 0] = ms
        expected = x + 1 if tag == "rows on the core" else x[:0] if ms < 0 else 2 * x
        self._send(self._models[tag], [x], expected, tag=tag, **terms)

    def _send_several(self):
        """Most of them could share a batch. A few fail, which they must do alone."""
        tag, width = self._chance.choice(list(self._models)), self._chance.choice([2, 2, 3, 5000])
        priority = self._terms()["priority"]
        for _ in range(self._chance.choice([1, 3, 10])):
            ms = -1 if self._chance.random() < 0.02 else self._chance.uniform(0, 4)
            self._send_rows(tag, width, ms, priority=priority)

    def _stick(self):
        self._send_rows(self._chance.choice(list(self._models)), 2, _STUCK_MS, timeout_ms=100)

    def _replace(self):
        """The old models are closed with their requests still open."""
        with contextlib.suppress(*KILLED_MEANWHILE):
            old, self._models = self._models, self._load_models()
            for model in old.values():
                model.close()


class Relayer(Batcher):
    """Its pipeline calls the accelerator. The daemon counts those calls under its name too."""

    def _load_models(self):
        return {
            "rows relayed to a slot, alone": self.client.model("relay", warm=[]),
            "rows relayed to a slot": self.client.model("relay", warm=[], max_batch=_MAX_BATCH),
        }
