"""The open requests of one ``map``, without the waiting."""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from trilane.clients.memory.segments import Shared
from trilane.clients.models.registration import Registration
from trilane.clients.requests import job as jobs
from trilane.clients.requests.job import Job
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError

_REQUESTS_PER_CORE = 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.05


@dataclass(slots=True)
class _Entry:
    """An item that was bad has an ``error``; any other has a ``job``, and the call to repeat."""

    error: Exception | None = None
    prepared: PreparedRequest | None = None
    job: Job | None = None

    @property
    def overloaded(self) -> bool:
        return self.job is not None and self.job.done() and self.job._overloaded


class MapWindow:
    """Keeps results in order, and submits again whatever was refused for overload."""

    def __init__(
        self,
        model: Registration,
        max_in_flight: int | None,
        return_exceptions: bool,
        **constraints: Unpack[Overrides],
    ) -> None:
        model.check_open()
        if max_in_flight is None:
            max_in_flight = _REQUESTS_PER_CORE * model.endpoint.limits.cores
        if not isinstance(max_in_flight, int | np.integer) or max_in_flight < 1:
            raise InvalidArgumentError(f"max_in_flight must be 1 or more, got {max_in_flight!r}.")
        constraints.setdefault("timeout_ms", None)
        self._constraints = model.defaults.override(**constraints)
        self._model = model
        self._size = max_in_flight
        self._return_exceptions = return_exceptions
        self._entries: deque[_Entry] = deque()
        self._pause_s = _FIRST_PAUSE_S
        self._ended = False
        self._source_error: Exception | None = None

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def wants_item(self) -> bool:
        return not self._ended and len(self._entries) < self._size

    @property
    def oldest(self) -> Job | None:
        """The job to wait for before ``pause_s`` and ``pop``."""
        return self._entries[0].job

    def check(self, item: Any) -> PreparedRequest | None:
        """The item as a call for ``add``. A bad item takes its place in the order instead."""
        try:
            return PreparedRequest(
                self._model, item if isinstance(item, tuple) else (item,), None, self._constraints
            )
        except InvalidDataError as error:
            self._entries.append(_Entry(error))
            self._ended = not self._return_exceptions
            return None

    def add(self, prepared: PreparedRequest) -> None:
        # The source may reuse its array for the next item, while this one may be sent again.
        prepared.inputs = [t if isinstance(t, Shared) else t.copy() for t in prepared.inputs]
        self._entries.append(_Entry(None, prepared, jobs.submit(copy.copy(prepared))))

    def end(self, error: Exception | None = None) -> None:
        """There are no more items. An error from their source comes after the results so far."""
        self._ended, self._source_error = True, error

    def pause_s(self) -> float:
        """If the oldest was refused: how long to wait before ``retry``. Else 0."""
        if not self._entries[0].overloaded:
            self._pause_s = _FIRST_PAUSE_S
            return 0
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return self._pause_s

    def retry(self, most: int) -> None:
        for entry in self._entries:
            if most and entry.overloaded and entry.prepared is not None:
                entry.job = jobs.submit(copy.copy(entry.prepared))
                most -= 1

    def pop(self) -> Result | Exception:
        entry = self._entries.popleft()
        self.retry(2)  # one for the room that this has left, and one to see if there is more
        try:
            if entry.job is None:
                assert entry.error is not None
                raise entry.error
            return entry.job.result()
        except Exception as error:
            if self._return_exceptions:
                return error
            raise

    def finish(self) -> None:
        if self._source_error is not None:
            raise self._source_error

    def abandon(self) -> list[Job]:
        """Ask for what is open to be cancelled, newest first so that none of it starts."""
        open_jobs = [entry.job for entry in reversed(self._entries) if entry.job is not None]
        self._entries.clear()
        for job in open_jobs:
            job._ask_to_cancel()
        return open_jobs
