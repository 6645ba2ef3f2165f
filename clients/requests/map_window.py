"""The open requests of one call to ``map``."""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from trilane.clients.models.registration import Registration
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Waiter
from trilane.clients.result import Result
from trilane.runtime.constraints import Overrides, RequestStatus
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError

_TIMED_OUT = RequestStatus.TIMED_OUT
_REQUESTS_PER_CORE = 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.05


@dataclass(slots=True)
class _Entry:
    """An item's latest request, and an unsent ``original`` from which to make another."""

    original: PreparedRequest
    request: PendingRequest

    def start(self) -> None:
        """Send the request, and keep its inputs, since the source may reuse its arrays."""
        request, prepared = self.request, self.request.prepared
        request.start()
        self.original.keep_inputs(
            lambda: prepared.cancelled or (request.job.done() and not request.overloaded)
        )


def window_size(max_in_flight: int | None, cores: int) -> int:
    """Check ``max_in_flight``, or choose one that keeps so many cores fed."""
    if max_in_flight is None:
        return _REQUESTS_PER_CORE * cores
    if not isinstance(max_in_flight, int | np.integer) or max_in_flight < 1:
        raise InvalidArgumentError(f"max_in_flight must be 1 or more, got {max_in_flight!r}.")
    return max_in_flight


class MapWindow:
    """Keeps requests open for the next few items, and gives their results in order.

    A request that is refused for overload is sent again, after a pause that grows.
    """

    def __init__(
        self,
        model: Registration,
        waiter: Waiter[Any],
        max_in_flight: int | None,
        return_exceptions: bool,
        constraints: Overrides,
    ) -> None:
        model.check_open()
        self._size = window_size(max_in_flight, model.endpoint.limits.cores)
        constraints.setdefault("timeout_ms", None)
        self._constraints = model.defaults.override(**constraints)
        self._model, self._waiter = model, waiter
        self._return_exceptions = return_exceptions
        self._entries: deque[_Entry | InvalidDataError] = deque()  # a bad item keeps its place
        self._ended = False
        self._source_error: Exception | None = None

    async def next(self, items: Any, is_async: bool = False) -> Result | Exception | None:
        """Top the window up from an iterator, and return the oldest result, or ``None`` at the end.

        An error from the iterator is raised after the results of the items before it.
        """
        while not self._ended and len(self._entries) < self._size and not self._is_late():
            try:
                item = await anext(items) if is_async else next(items)
            except (StopIteration, StopAsyncIteration):
                self._ended = True
            except Exception as error:
                self._ended, self._source_error = True, error
            else:
                await self._add(item)
        if self._entries:
            return await self._pop()
        if self._source_error is not None:
            raise self._source_error
        return None

    async def cancel(self) -> None:
        """Cancel the requests that are still open."""
        requests = [entry.request for entry in self._entries if isinstance(entry, _Entry)]
        self._entries.clear()
        await self._waiter.cancel(requests)

    def _is_late(self) -> bool:
        """Whether the oldest request has timed out, which the caller should hear at once."""
        oldest = self._entries[0] if self._entries else None
        return isinstance(oldest, _Entry) and oldest.request.progress.outcome is _TIMED_OUT

    async def _add(self, item: Any) -> None:
        inputs, entry = item if isinstance(item, tuple) else (item,), None
        try:
            original = PreparedRequest(self._model, inputs, None, self._constraints)
            entry = _Entry(original, PendingRequest(copy.copy(original)))
            await self._waiter.copy(entry.request, entry.start)
        except InvalidDataError as error:
            self._entries.append(error)
            self._ended = not self._return_exceptions
        except BaseException:
            if entry and entry.request.progress.connection:
                self._entries.append(entry)  # so that it is cancelled with the rest
            raise
        else:
            self._entries.append(entry)

    async def _pop(self) -> Result | Exception:
        oldest, pause_s = self._entries[0], _FIRST_PAUSE_S
        while isinstance(oldest, _Entry):
            await self._waiter.wait(oldest.request)
            if not oldest.request.overloaded:
                break
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            await self._waiter.sleep(pause_s)
            await self._retry(1)
        self._entries.popleft()
        await self._retry(2)  # one for the room that this has left, and one to see if there is more
        try:
            if isinstance(oldest, InvalidDataError):
                raise oldest
            return oldest.request.job.result()
        except Exception as error:
            if self._return_exceptions:
                return error
            raise

    async def _retry(self, most: int) -> None:
        """Send up to ``most`` of the requests that were refused for overload again."""
        for entry in self._entries:
            if most and isinstance(entry, _Entry) and entry.request.overloaded:
                request = PendingRequest(copy.copy(entry.original))
                await self._waiter.copy(request, request.start)
                entry.request = request
                most -= 1
