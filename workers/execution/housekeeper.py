"""Giving a worker's memory back, away from the path of its requests."""

from __future__ import annotations

import math
import select
import time
from collections.abc import Iterator, Mapping

from trilane.runtime.protocol.channel import Channel
from trilane.runtime.protocol.worker import Command, ModelDropped, Run, SegmentDropped
from trilane.runtime.system import linux, pages
from trilane.workers.execution.chores import Chores
from trilane.workers.execution.loaded_model import LoadedModel
from trilane.workers.execution.segments import Segment
from trilane.workers.execution.surplus import Surplus


class Housekeeper:
    """Unmaps dropped segments, closes dropped models, and trims those whose memory has expired.

    A worker never frees the pages of a segment or an image. The broker holds a segment until
    ``SegmentDropped``, and gets an image back with ``ModelDropped``.
    """

    def __init__(self, broker: Channel[Command], models: Mapping[int, LoadedModel]) -> None:
        self.due_at = math.inf
        """When there is next something to do."""
        self.unmapping = Chores()
        """The chores on segments. Unlike those on models, they may be done during a run."""
        self.surplus = Surplus()
        self._broker, self._models = broker, models
        self._trimming = Chores()
        self._to_trim: set[int] = set()

    def wait(self, poller: select.poll, awake_until: float) -> list[tuple[int, int]]:
        """Do chores until ``poller`` has events, and return those. No model may be running.

        A turn that is due comes first, so that a worker that is never idle gets its turns too.
        The wait spins until ``awake_until``, and then sleeps.
        """
        while True:
            now = time.monotonic()
            if now >= self.due_at:
                self._take_turn()
            elif now < awake_until:
                if ready := poller.poll(0):
                    return ready
                linux.yield_core()
            elif ready := poller.poll(
                None if self.due_at == math.inf else (self.due_at - now) * 1000
            ):
                return ready

    def _take_turn(self) -> None:
        now = time.monotonic()
        if now >= self.surplus.due_at:
            for model in self.surplus.take_expired(now):
                self.trim(model)
        min(self.unmapping, self._trimming, key=lambda chores: chores.due_at).take_turn()
        self._update()

    def record(self, run: Run, cpu_s: float) -> None:
        """Account for the memory that a long run has left behind."""
        elements = sum(math.prod(tensor.shape) for tensor in run.inputs)
        self.surplus.record(run.model, elements, cpu_s, time.monotonic())
        self._update()

    def make_room(self, segment: Segment) -> None:
        """Unmap at once as much as a new segment holds, so that dropped ones cannot pile up."""
        if self.unmapping.due_at != math.inf:
            self.unmapping.hurry(2 + segment.size // pages.STEP_BYTES)

    def drop_segment(self, segment: Segment) -> None:
        is_brief = self.unmapping.due_at == math.inf and segment.size <= pages.STEP_BYTES
        self.unmapping.add(self._unmap(segment))
        if is_brief:
            self.unmapping.hurry()
        self._update()

    def drop_model(self, model_id: int, model: LoadedModel) -> None:
        self.surplus.forget(model_id)
        self._trimming.add(self._close(model))
        self._update()

    def trim(self, model_id: int) -> None:
        self.surplus.forget(model_id)
        if model_id not in self._to_trim:
            self._to_trim.add(model_id)
            self._trimming.add(self._trim(model_id))
        self._update()

    def finish(self) -> None:
        """Do every chore at once, for when memory is short."""
        self.unmapping.hurry()
        self._trimming.hurry()

    def _unmap(self, segment: Segment) -> Iterator[None]:
        yield from segment.close_in_steps()
        self._broker.send(SegmentDropped())

    def _close(self, model: LoadedModel) -> Iterator[None]:
        yield from model.close_in_steps()
        file = model.file
        del model
        self._broker.send(ModelDropped(), file)
        del file
        yield from self._trim_heap()

    def _trim(self, model_id: int) -> Iterator[None]:
        self._to_trim.remove(model_id)
        if model := self._models.get(model_id):
            for _ in model.executable.trim_in_steps():
                self.surplus.rebase()
                yield
        yield from self._trim_heap()

    def _trim_heap(self) -> Iterator[None]:
        yield
        linux.trim_heap()
        self.surplus.rebase()

    def _update(self) -> None:
        self.due_at = min(self.unmapping.due_at, self._trimming.due_at, self.surplus.due_at)
