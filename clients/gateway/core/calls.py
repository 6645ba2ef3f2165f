"""A request whose tensors go between a socket and shared memory without a copy in between."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from trilane.clients.gateway.core.tensors import as_binary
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
from trilane.runtime.protocol.records import Output
from trilane.runtime.strings import WIRE_DTYPES
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array

LARGE_BYTES = 2**20
"""Copying more than this at once would hold up a process's other requests."""
_AMPLE = 0.9  # of the daemon's limit, of which one priority may use a third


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
        self.outcome: Outcome | None = None
        self.on_outcome: Callable[[], object] | None = None
        """The event loop calls this once there is an ``outcome``."""
        self._reader, self._sources = reader, self.inputs
        self._is_open, self._copies = False, True
        self._submit: Submit | None = None
        self._copying: asyncio.Future[None] | None = None

    def close(self) -> None:
        """Free the shared memory. A request that is still open is cancelled first."""
        self._sources, self.on_outcome = (), None
        if self._is_open:
            self.on_outcome = self.close
            self.connection.cancel(self.id)
        elif self._copying and not self._copying.done():
            self.cancelled = True
            self._copying.add_done_callback(self._close_after)
        else:
            self.release()

    def places_of(self, arrays: Collection[Array]) -> list[memoryview] | None:
        """Return the bytes in shared memory of these inputs, or ``None`` if one is converted.

        If the call has yet to run, it is for the caller to fill them. It then also gets ``None`` if
        memory is short, since slow senders would keep it from requests that are complete.
        """
        indices = {
            id(x): index
            for index, (x, spec) in enumerate(zip(self._sources, self._specs, strict=True))
            if x.dtype == spec.dtype and x.dtype.kind in "iuf"
        }
        if not all(id(array) in indices for array in arrays):
            return None
        if self._submit is None:
            endpoint = self.model.endpoint
            if endpoint.free_bytes - self.bytes_to_copy < endpoint.limits.max_memory_bytes * _AMPLE:
                return None
            self._copies = False
            self._stage()
        assert self._placement is not None
        return [as_binary(self._placement.targets[indices[id(x)]][1]) for x in arrays]

    async def start(self, since: float) -> None:
        """Send the request, whose timeout counts from ``since``."""
        self.submitted_at = since
        if self._submit is None and self.bytes_to_copy > LARGE_BYTES:
            self._copying = self._reader.loop.run_in_executor(None, self._stage)
            await asyncio.shield(self._copying)
        elif self._submit is None:
            self._stage()
        self._direct = self._reader.direct_of(self.connection)
        self.send(since, self.constraints.timeout_ms)

    def send(self, since: float, timeout_ms: float | None) -> None:
        """Send a request for what the shared memory holds now. Any thread may call this."""
        submit = self._submit
        assert submit is not None
        submit.request = self.id = next(self.model.endpoint.request_ids)
        submit.submitted_at, submit.timeout_s = since, timeout_ms and timeout_ms / 1000
        self.outcome, self._is_open = None, True
        try:
            self.connection.submit(submit, self._settle, False, self._direct)
        except TrilaneError:
            self._is_open = False
            raise

    async def wait(self) -> int:
        """Wait for the outcome, and return the size of the outputs in bytes."""
        if self.outcome is None:
            has_come = asyncio.Event()
            self.on_outcome = has_come.set
            await has_come.wait()
        assert self.outcome is not None
        outputs = self.outcome.outputs
        return sum([math.prod(x.shape) * WIRE_DTYPES[x.dtype].itemsize for x in outputs])

    def result(self) -> Result:
        """Return the result, or raise the error, of a call that has its outcome."""
        assert self.outcome is not None
        return self.conclude(self.outcome, self._spill)

    @property
    def plain_outputs(self) -> tuple[Output, ...] | None:
        """The outputs of the result, if they are all numbers that lie in their slots."""
        return self._placement.plain_outputs if self._placement else None

    def _close_after(self, copying: asyncio.Future[None]) -> None:
        copying.exception()  # or the loop would log that nobody has seen it
        self.close()

    def _stage(self) -> None:
        self.connection, pool = self.model.endpoint.connection_and_pool()
        self._submit = self.stage(self.connection, pool)

    def _fill(self, placement: Placement) -> bool:
        return not self._copies or super()._fill(placement)

    def _settle(self, outcome: Outcome, spill: Fd | None) -> None:
        if threading.get_ident() != self._reader.thread:  # The connection has ended.
            with contextlib.suppress(RuntimeError):  # So has the loop.
                self._reader.loop.call_soon_threadsafe(self._settle, outcome, spill)
            return
        self.outcome, self._spill, self._is_open = outcome, spill, False
        if self.on_outcome:
            self.on_outcome()
