"""A request whose tensors go between a socket and shared memory without a copy in between."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from trilane.clients.memory.placement import Placement
from trilane.clients.models.view import ModelView
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport.connection import Connection
from trilane.clients.transport.direct import DirectConnection
from trilane.runtime.constraints import Constraints
from trilane.runtime.errors import TrilaneError
from trilane.runtime.protocol.channel import DONT_WAIT
from trilane.runtime.protocol.client import Outcome, Submit
from trilane.runtime.strings import WIRE_DTYPES
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array

LARGE_BYTES = 2**20
"""Copying more than this at once would hold up a process's other requests."""


class OutcomeReader:
    """A direct connection that the event loop reads, so that no thread stands in between."""

    def __init__(self) -> None:
        self.loop, self.thread = asyncio.get_running_loop(), threading.get_ident()
        self._direct: dict[Connection, DirectConnection] = {}

    def direct_of(self, connection: Connection) -> DirectConnection | None:
        """Return the direct connection beside this lifeline, unless none can be opened."""
        direct = self._direct.get(connection)
        if direct is None and (direct := connection.direct_connections.take()):
            self._direct[connection] = direct
            self.loop.add_reader(direct.channel.socket.fileno(), self._read, connection, direct)
        return direct

    def _read(self, connection: Connection, direct: DirectConnection) -> None:
        try:
            connection.deliver(*direct.channel.receive(DONT_WAIT))
        except BlockingIOError:
            pass
        except (EOFError, OSError, TrilaneError):
            self.loop.remove_reader(direct.channel.socket.fileno())
            connection.direct_connections.drop(self._direct.pop(connection))
            connection.close(cancelling=False)


class Call(PreparedRequest):
    """A request whose result lies in shared memory, and so is valid only until ``close``."""

    _keep = staticmethod(np.ndarray.view)

    def __init__(
        self,
        reader: OutcomeReader,
        model: ModelView,
        inputs: Sequence[Any],
        constraints: Constraints,
    ) -> None:
        super().__init__(model, inputs, None, constraints)
        self._reader, self._is_open, self._copies = reader, False, True
        self._staged: tuple[Connection, Submit] | None = None
        self._copying: asyncio.Future[object] | None = None

    def close(self) -> None:
        """Free the shared memory. A request that is still open is cancelled first."""
        if self._is_open and self._staged:
            self._outcome.cancel()
            self._staged[0].cancel(self.id)
        elif self._copying and not self._copying.done():
            self.cancelled = True
            self._copying.add_done_callback(lambda copying: (copying.exception(), self.release()))
        else:
            self.release()

    def reserve(self, blanks: Sequence[Array]) -> list[Array] | None:
        """Return the place in shared memory of each input, for the caller to fill.

        ``blanks`` are the arrays that stood for the inputs, in any order. If the model needs one
        of them converted, this gives ``None`` and the call is of no further use.
        """
        indices = {id(array): index for index, array in enumerate(self.inputs)}
        order = [indices.get(id(blank), -1) for blank in blanks]
        if -1 in order or any(
            x.dtype != spec.dtype for x, spec in zip(self.inputs, self._specs, strict=True)
        ):
            return None
        self._copies = False
        self._stage()
        assert self._placement is not None
        return [self._placement.targets[index][1] for index in order]

    async def run(self, since: float) -> int:
        """Send the request and wait for its outcome. Its timeout counts from ``since``.

        Returns the size of the outputs in bytes.
        """
        self.submitted_at = since
        if self._staged is None and self.bytes_to_copy > LARGE_BYTES:
            self._copying = self._reader.loop.run_in_executor(None, self._stage)
            await asyncio.shield(self._copying)
        connection, submit = self._staged or self._stage()
        submit.submitted_at = since
        self._outcome: asyncio.Future[tuple[Outcome, Fd | None]] = self._reader.loop.create_future()
        connection.submit(submit, self._settle, direct=self._reader.direct_of(connection))
        self._is_open = not self._outcome.done()
        outcome, _ = await self._outcome
        return sum([math.prod(x.shape) * WIRE_DTYPES[x.dtype].itemsize for x in outcome.outputs])

    def result(self) -> Result:
        """Return the result, or raise the error, of a call that has run."""
        return self.conclude(*self._outcome.result())

    def _stage(self) -> tuple[Connection, Submit]:
        connection, pool = self.model.endpoint.connection_and_pool()
        self._staged = connection, self.stage(connection, pool)
        return self._staged

    def _fill(self, placement: Placement) -> bool:
        return not self._copies or super()._fill(placement)

    def _settle(self, outcome: Outcome, spill: Fd | None) -> None:
        if threading.get_ident() != self._reader.thread:  # The connection has ended.
            self._reader.loop.call_soon_threadsafe(self._settle, outcome, spill)
            return
        self._is_open = False
        if self._outcome.cancelled():
            self.release()
        else:
            self._outcome.set_result((outcome, spill))
