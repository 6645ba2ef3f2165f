"""Preparing models ahead of their requests, on cores that no request wants."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.worker import Worker
from trilane.scheduler.state import ModelRef

_MOST_FAILED_WARM_UPS = 3


class Warming:
    """Keeps every worker of a hold's ``warm`` lanes prepared, replacements included."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._refs: dict[ModelRef, None] = {}
        self._waiters: dict[ModelRef, Callable[[], None]] = {}
        self.cores: dict[int, Worker] = {}  # those that warm-ups are using
        self._unfinished = False

    def add(self, ref: ModelRef, on_settled: Callable[[], None]) -> None:
        """``on_settled`` is called once the model is warm, or no core is free to warm it."""
        self._refs[ref] = None
        self._waiters[ref] = on_settled
        self._unfinished = True

    def remove(self, ref: ModelRef) -> None:
        self._refs.pop(ref, None)
        self._waiters.pop(ref, None)

    def vacate(self, core: int) -> None:
        """A request needs this core."""
        worker = self.cores.pop(core, None)
        if worker is not None and _warms_on(worker, core):
            worker.pause()

    def tend(self, free_cores: Sequence[int]) -> None:
        """Put free cores to use. When everything is warm this costs nothing."""
        if not (self._unfinished or self._lanes.changed):
            return
        self._lanes.changed, self._unfinished = False, True
        self.cores = {core: w for core, w in self.cores.items() if _warms_on(w, core)}
        for core in free_cores:
            if core not in self.cores and not self._occupy(core):
                self._unfinished = bool(self.cores) or any(self._cold())
                break
        for ref in [ref for ref in self._waiters if not self._progresses(ref, free_cores)]:
            self._waiters.pop(ref)()

    def _occupy(self, core: int) -> bool:
        worker = next((w for w in self._lanes if _warms_on(w, None)), None)
        if worker is None:
            found = next(((h.model, w) for h, w in self._cold() if w.idle and w.ready), None)
            if found is None:
                return False
            model, worker = found
            worker.place(core)
            worker.prepare(model, warm=True)
        worker.place(core)
        self.cores[core] = worker
        return True

    def _cold(self) -> Iterator[tuple[ModelRef, Worker]]:
        for ref in reversed(self._refs):  # the newest first, since its `load` may be waiting
            if ref.model.failed_warm_ups < _MOST_FAILED_WARM_UPS:
                for worker in self._lanes:
                    if worker.lane in ref.warm and ref.model.id not in worker.models:
                        yield ref, worker

    def _progresses(self, ref: ModelRef, free_cores: Sequence[int]) -> bool:
        if any(w.preparing is ref.model and w.lane in ref.warm for w in self.cores.values()):
            return True
        return len(self.cores) < len(free_cores) and any(
            cold is ref and self._lanes.is_starting(worker) for cold, worker in self._cold()
        )


def _warms_on(worker: Worker, core: int | None) -> bool:
    return worker.preparing is not None and worker.call is None and worker.core == core
