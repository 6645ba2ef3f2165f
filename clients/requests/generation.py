"""The results of one call to ``generate``, from their arrival until they are read."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from trilane.clients.memory.pool import Pool
from trilane.clients.models.registration import Registration
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Waiter
from trilane.clients.result import Result
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import Overrides
from trilane.runtime.protocol.client import GENERATE, Outcome, Partial, Submit
from trilane.runtime.system.shm import Fd


class _Prepared(PreparedRequest):
    def stage(self, connection: Connection, pool: Pool) -> Submit:
        connection.require(GENERATE, "generate")
        return self._without_slots(super().stage(connection, pool), generates=True)


class _Request(PendingRequest):
    """The request itself. ``arrivals`` has its unread results, and last the one that is to come."""

    def __init__(self, prepared: PreparedRequest) -> None:
        super().__init__(prepared)
        self.arrivals = deque([PendingRequest(prepared)])

    def settle(self, outcome: Outcome, spill: Fd | None) -> None:
        arrival = self.arrivals[-1]
        if type(outcome) is not Partial:
            super().settle(outcome, spill)
            del arrival.prepared
            arrival.finish(self.value if isinstance(self.value, Exception) else StopIteration())
            return
        self.arrivals.append(PendingRequest(self.prepared))
        del arrival.prepared
        try:
            arrival.finish(self.prepared.conclude(outcome, spill))
        except Exception as error:
            arrival.finish(error.with_traceback(None))

    def take(self, arrival: PendingRequest) -> bool:
        """Count a result as read. Return false if another thread or task has read it first."""
        try:
            self.arrivals.remove(arrival)
        except (ValueError, IndexError):  # The latter says that a result came as it searched.
            return False
        if connection := self.connection:
            connection.taken(self.id)
        return True


class Generation:
    """Sends the request at once. The daemon stays only a few results ahead of ``next``."""

    _is_over = True  # The finaliser reads it, even if Ctrl-C cut __init__ short.

    def __init__(
        self, model: Registration, waiter: Waiter[Any], inputs: Sequence[Any], given: Overrides
    ) -> None:
        self._waiter = waiter
        self._request = _Request(_Prepared(model, inputs, None, model.defaults.override(**given)))
        if submit := self._request.stage():
            self._request.send()
        self._submit, self._is_over = submit, False
        self._expect_from(math.inf)

    async def next(self) -> Result | None:
        """Return the next result, or ``None`` after the last. An error or an interrupt ends it."""
        request = self._request
        request.origin.check("generator")
        while not self._is_over:
            arrival = request.arrivals[0]
            self._expect_from(time.monotonic())
            try:
                await self._waiter.wait(arrival)
            except self._waiter.interruption:
                await self.close()
                raise
            self._expect_from(math.inf)
            if self._is_over:  # It was closed meanwhile.
                break
            if not isinstance(value := arrival.value, Result):
                await self.close()
                if isinstance(value, Exception) and not isinstance(value, StopIteration):
                    raise value
            elif request.take(arrival):
                return value
        return None

    async def close(self) -> None:
        """Cancel the request, and wait for its outcome."""
        self._is_over = True
        if not self._request.origin.forked:
            await self._waiter.cancel([self._request])

    def __del__(self) -> None:
        if not self._is_over:
            self._request.ask_to_cancel()

    def _expect_from(self, start: float) -> None:
        """Tell the watchdog from when the timeout runs. It does not while nobody is reading."""
        if self._submit:
            self._submit.submitted_at = start
