"""Background work that keeps a number of requests open."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Self

from trilane.clients.requests.job import Job
from trilane.clients.sync.client import Model
from trilane.runtime.constraints import Priority
from trilane.runtime.tensors import Array


class Flood:
    """Keeps ``depth`` requests open within a ``with`` block, and cancels them at its end."""

    def __init__(
        self, model: Model, inputs: Mapping[str, Array], priority: Priority, depth: int
    ) -> None:
        self._model = model
        self._inputs = inputs
        self._priority = priority
        self._depth = depth
        self._lock = threading.Lock()
        self._open: set[Job] = set()
        self._stopped = False
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        for _ in range(self._depth):
            self._submit()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._stopped, jobs = True, list(self._open)
        for job in sorted(jobs, key=lambda job: -job.id):
            job.cancel()
        if self._error is not None and error_type is None:
            raise self._error

    def _submit(self) -> None:
        with self._lock:
            if not self._stopped:
                self._open.add(
                    self._model.submit(
                        self._inputs, priority=self._priority, timeout_ms=None, callback=self._next
                    )
                )

    def _next(self, job: Job) -> None:
        with self._lock:
            self._open.discard(job)
        if job.cancelled():
            return
        if error := job.exception():
            self._error = error
        else:
            self._submit()
