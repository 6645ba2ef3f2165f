"""The open requests of one call to ``map``."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from typing import Any

import numpy as np

from trilane.clients.models.registration import Registration
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Waiter
from trilane.clients.result import Result
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import Overrides, RequestStatus
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.protocol.client import MAX_BUNDLE

_TIMED_OUT = RequestStatus.TIMED_OUT
_REQUESTS_PER_CORE = 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.05

_QUEUED_MS = 8.0
"""A window grows until it has this much work for each core, or a bundle for each."""
_LARGEST_WINDOW = 512  # half of the default max_client_requests
_SMALL_BYTES = 64 * 1024
_QUICK_ITEM_S = 0.001
"""Items that take longer, in the source, the daemon or the caller's loop, go one by one."""
_LONG_TIMEOUT_MS = 1000
"""A shorter timeout has no time to spare for a bundle."""
_NEVER_BLOCK = {
    *(list, tuple, deque, np.ndarray, type({}.values()), itertools.repeat),
    *(type(iter([])), type(iter(()))),
}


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

    While requests are short and small, the window is topped up in bundles. It grows only for a
    source that cannot block, since results that are ready would otherwise wait for more items.
    If requests are joined into batches, it grows until it has about two batches for each core.
    """

    def __init__(
        self,
        model: Registration,
        waiter: Waiter[Any],
        source: object,
        max_in_flight: int | None,
        return_exceptions: bool,
        constraints: Overrides,
    ) -> None:
        model.check_open()
        self._origin = model.endpoint.origin
        self._cores = model.endpoint.limits.cores
        self._size = self._least_size = window_size(max_in_flight, self._cores)
        constraints.setdefault("timeout_ms", None)
        self._constraints = model.defaults.override(**constraints)
        self._model, self._waiter = model, waiter
        self._return_exceptions = return_exceptions
        self._entries: deque[PendingRequest | InvalidDataError] = deque()
        """The requests in the items' order. A bad item's error keeps its place."""
        self._top_up_at = 0  # when no more than so many are left
        self._ended = False
        self._source_error: Exception | None = None
        self._may_block = type(source) not in _NEVER_BLOCK
        is_timed = self._constraints.timeout_ms is not None  # A longer queue would use that up.
        self._follows_batches = max_in_flight is None and not is_timed
        self._may_grow = self._follows_batches and not self._may_block
        self._may_bundle = (self._constraints.timeout_ms or math.inf) >= _LONG_TIMEOUT_MS
        self._holder: Connection | None = None  # where the latest requests may still be held
        self._was_refused = False
        self._is_light = False  # whether the latest items were small and quick
        self._last_top_up: tuple[float, int] | None = None  # its time, and the entries it left
        self._results, self._run_ms = 0, 0.0  # how many, and a mean that favours the latest

    def next_if_ready(self) -> Result | None:
        """Return what ``next`` would, if that is a result and takes no more than handing it out."""
        entries = self._entries
        if len(entries) <= self._top_up_at or self._was_refused or self._origin.forked:
            return None
        if isinstance(oldest := entries[0], PendingRequest) and type(oldest.value) is Result:
            entries.popleft()
            return self._note(oldest.value)
        return None

    async def next(self, items: Any, is_async: bool = False) -> Result | Exception | None:
        """Top the window up from an iterator, and return the oldest result, or ``None`` at the end.

        An error from the iterator is raised after the results of the items before it.
        """
        self._origin.check("map")
        if not self._ended and len(self._entries) <= self._top_up_at:
            await self._top_up(items, is_async)
        if self._entries:
            result = await self._pop()
            self._top_up_at = 0 if self._ended else self._low_mark()
            return result
        if self._source_error is not None:
            raise self._source_error
        return None

    async def cancel(self) -> None:
        """Cancel the requests that are still open."""
        requests = [entry for entry in self._entries if isinstance(entry, PendingRequest)]
        self._entries.clear()
        if not self._origin.forked:
            await self._waiter.cancel(requests)

    def _is_worth_bundling(self) -> bool:
        is_short = self._results > 0 and self._run_ms * _REQUESTS_PER_CORE < _QUEUED_MS
        return is_short and self._is_light and self._may_bundle

    def _low_mark(self) -> int:
        """Return how far the window may empty: by a bundle, or by one if bundles would not pay."""
        size = self._size
        if not self._is_worth_bundling():
            return size - 1
        return min(max(size // 2, size - MAX_BUNDLE, 2 * self._cores), size - 1)

    def _best_size(self) -> int:
        is_proven = self._results >= self._least_size // 2
        if not (self._may_grow and is_proven and self._is_worth_bundling()):
            return self._least_size
        per_core = int(_QUEUED_MS / max(self._run_ms, _QUEUED_MS / MAX_BUNDLE))
        return max(min(per_core * self._cores, _LARGEST_WINDOW), self._least_size)

    async def _top_up(self, items: Any, is_async: bool) -> None:
        entries, before = self._entries, len(self._entries)
        since, left = self._last_top_up or (time.monotonic(), 0)
        holds = self._is_worth_bundling() if self._may_block else self._may_bundle
        self._size, self._is_light = self._best_size(), True
        while not self._ended and len(entries) < self._size and not self._is_late():
            try:
                item = await anext(items) if is_async else next(items)
            except (StopIteration, StopAsyncIteration):
                self._ended = True
            except Exception as error:
                self._ended, self._source_error = True, error
            else:
                await self._add(item, holds)
        self._last_top_up = (now := time.monotonic()), len(entries)
        if now - since > (max(left, len(entries)) - before) * _QUICK_ITEM_S:
            self._is_light = False
        self._flush()

    def _is_late(self) -> bool:
        """Whether the oldest request has timed out, which the caller should hear at once."""
        oldest = self._entries[0] if self._entries else None
        return isinstance(oldest, PendingRequest) and oldest.outcome is _TIMED_OUT

    async def _add(self, item: Any, holds: bool) -> None:
        inputs, request = item if isinstance(item, tuple) else (item,), None
        try:
            prepared = PreparedRequest(self._model, inputs, None, self._constraints)
            request = PendingRequest(prepared, may_retry=True)
            if is_small := prepared.bytes_to_copy <= _SMALL_BYTES:
                request.start(holds)
            else:
                self._flush()
                await self._waiter.copy(request, request.start)
        except InvalidDataError as error:
            self._entries.append(error)
            self._ended = not self._return_exceptions
        except BaseException:
            if request and request.connection:
                self._entries.append(request)  # so that it is cancelled with the rest
            raise
        else:
            self._entries.append(request)
            if not is_small or prepared.block_bytes > 2 * _SMALL_BYTES:
                self._size, self._is_light = self._least_size, False
            self._holder = request.connection or self._holder
            if holds and self._may_block and not self._are_cores_fed():
                self._flush()

    def _are_cores_fed(self) -> bool:
        """Whether the daemon has a request of ours for each core.

        If so, requests may be held while the source blocks, since the next outcome sends them.
        """
        held = self._holder.held if self._holder else 0
        sent = itertools.islice(reversed(self._entries), held, held + self._cores)
        return sum(isinstance(r, PendingRequest) and r.value is None for r in sent) == self._cores

    def _flush(self) -> None:
        if holder := self._holder:
            self._holder = None
            holder.flush()

    async def _pop(self) -> Result | Exception:
        entries, pause_s = self._entries, _FIRST_PAUSE_S
        while isinstance(oldest := entries[0], PendingRequest):
            if not oldest.done:
                await self._waiter.wait(oldest)
            if oldest.again is None:
                break
            self._was_refused, self._may_bundle = True, False
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            await self._waiter.sleep(pause_s)
            await self._retry(1)
        entries.popleft()
        if self._was_refused:
            await self._retry(2)  # one for the room that this has left, and one to look for more
        value = oldest.value if isinstance(oldest, PendingRequest) else oldest
        if isinstance(value, Result):
            return self._note(value)
        assert value is not None
        if self._return_exceptions:
            return value
        raise value

    def _note(self, result: Result) -> Result:
        self._results += 1
        self._run_ms += (result.run_ms - self._run_ms) / min(self._results, MAX_BUNDLE)
        if result.batch_size > 1 and self._follows_batches:
            wanted = min(result.batch_size * (2 * self._cores + 1), _LARGEST_WINDOW)
            self._least_size = max(self._least_size, wanted)
        return result

    async def _retry(self, most: int) -> None:
        """Send up to ``most`` of the requests that were refused for overload again."""
        for index, entry in enumerate(list(self._entries)):
            if most and isinstance(entry, PendingRequest) and entry.done and entry.again:
                request = PendingRequest(entry.again, may_retry=True)
                await self._waiter.copy(request, request.start)
                self._entries[index] = request
                most -= 1
