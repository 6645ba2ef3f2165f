"""The chaos test's app of pipelines and generators."""

import contextlib
import itertools

import numpy as np

from tests.support import pipelines
from tests.support.chaos.apps import OUTCOMES, App
from tests.support.waiting import until

COMPOSED = "double", "pipeline", "fan", "recursive", "doubling"
INSTALLING = pipelines.installed(*COMPOSED)


class Composer(App):
    """The daemon counts its calls under its name too, so the two counts cannot be compared."""

    def __init__(self, daemon, seed, answers):
        super().__init__(daemon, "composer", seed, answers)
        self._models = {name: self.client.model(name, warm=[]) for name in COMPOSED}
        self._unread = []

    def _acts(self, stop):
        weights = {self._nest: 4, self._cancel: 1, self._generate: 1, self._read: 4}
        while not stop.wait(self._chance.expovariate(25)):
            yield from self._chance.choices(list(weights), weights.values())
        while self._unread:
            yield self._read
        until(self._recovers, "the pipelines and generators have recovered")

    def _recovers(self):
        self._collect(list(self._open))
        before = self.acts.copy()
        self._nest(timeout_ms=None)
        self._generate(timeout_ms=None)
        self._collect(list(self._open))
        while self._unread:
            self._read()
        return {"pipelines, and finished", "generators read to their end"} <= set(
            self.acts - before
        )

    def _rows(self):
        return np.float32([[self._chance.random()] * 3 for _ in range(self._chance.randint(1, 40))])

    def _nest(self, **terms):
        rows = self._rows()
        name, inputs, expected = self._chance.choice(
            [
                ("pipeline", [rows[0]], 2 * rows[0] + 1),
                ("fan", [["pipeline"], rows[:4]], 2 * rows[:4] + 1),
                ("fan", [["double"], rows], 2 * rows),
                ("recursive", [2, 2], np.int64(4)),
            ]
        )
        self._send(self._models[name], inputs, expected, tag="pipelines", **terms)

    def _generate(self, **terms):
        """A third open one replaces the oldest, which is dropped."""
        rows = self._rows()
        results = self._models["doubling"].generate(rows, **self._terms() | terms)
        self._unread = [*self._unread[-1:], (results, iter(2 * rows))]

    def _read(self):
        if self._unread:
            results, expected = entry = self._unread.pop(self._chance.randrange(len(self._unread)))
            with contextlib.suppress(*tuple(OUTCOMES)[1:]):
                pairs = zip(results, expected, strict=True)
                same = [np.array_equal(x[0], y) for x, y in itertools.islice(pairs, 6)]
                assert all(same)
                if same:
                    self._unread.append(entry)
                else:
                    self.acts["generators read to their end"] += 1
