"""A gRPC server on grpcio's completion queue, whose calls are served on the event loop.

grpcio's own two servers are built on the same layer. They pass each step of a call between threads,
which costs a tiny request more than the whole daemon does. Here a call crosses once, when its first
message has come. That layer is not public, so no other module touches it.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from grpc import StatusCode
from grpc._cython import cygrpc

from trilane.clients.gateway.core.calls import LARGE_BYTES
from trilane.clients.gateway.core.errors import RefusalError, explain, log, shutting_down
from trilane.clients.gateway.core.service import (
    DRAIN_S,
    KEEP_ALIVE_S,
    MAX_CONNECTIONS,
    PATIENCE_S,
    Service,
    most_connections,
)
from trilane.runtime.errors import InvalidArgumentError, NotSupportedError
from trilane.runtime.system import linux

_Then: TypeAlias = Callable[[Any], object]
"""It gets the event of a finished operation, on the queue's thread."""

_ACCEPTED_AT_ONCE = 8
_OK = StatusCode.OK.value[0]
_SWITCH_S = 0.0002
_MAX_DETAILS = 1000  # Clients refuse a status that takes over 8 KiB once it is escaped.
_SWEEP_S = 5
_HANDSHAKE_S = 10  # Until then, a connection that says nothing keeps its place from other callers.
_FOR_EVER_S = 1e12  # A call without a deadline has one that is further off than this.


class Rpc:
    """One call. ``deadline`` and ``received_at``, of its last message, are on our own clock."""

    def __init__(self, event: Any, server: Server) -> None:
        self._call, self._server = event.call, server
        self.headers = dict(event.invocation_metadata or ())
        self.received_at = time.monotonic()
        left_s = event.call_details.deadline - time.time()
        self.deadline = self.received_at + left_s if left_s < _FOR_EVER_S else None
        self.expires_at = math.inf
        self.interrupt: Callable[[], object] | None = None
        """Ends the work on it, which then finishes it. The event loop calls this."""
        self._opening = [cygrpc.SendInitialMetadataOperation(None, 0)]

    def left_ms(self) -> float | None:
        """Return the time from the last message to the deadline, if there is one. It is never 0."""
        if self.deadline is None:
            return None
        return max((self.deadline - self.received_at) * 1000, 0.001)

    def start(self, operations: list[Any], then: _Then | None = None) -> None:
        self._call.start_server_batch(operations, (self, then))

    def receive(self, then: _Then) -> None:
        self.start([cygrpc.ReceiveMessageOperation(0)], then)

    def message_of(self, operations: list[Any]) -> bytes | None:
        self.received_at = time.monotonic()
        message: bytes | None = operations[0].message()
        return message

    async def read(self) -> bytes | None:
        """Return a stream's next message, or ``None`` at its end."""
        return self.message_of(await self._perform([cygrpc.ReceiveMessageOperation(0)]))

    async def write(self, message: bytes) -> None:
        """Send a message of a stream, and wait until the caller has room for another."""
        opening, self._opening = self._opening, []
        self.expires_at = time.monotonic() + PATIENCE_S
        await self._perform([*opening, cygrpc.SendMessageOperation(message, 0)])
        self.expires_at = math.inf

    def serve(self, work: Coroutine[Any, Any, bytes | None]) -> asyncio.Task[bytes | None]:
        """Have a task do the work, and finish the call with what that gives."""

        def on_done(task: asyncio.Task[bytes | None]) -> None:
            # If the caller has cancelled the call, nobody hears the reason.
            self.finish(shutting_down() if task.cancelled() else task.exception() or task.result())

        task = self._server.loop.create_task(work)
        task.add_done_callback(on_done)
        self.interrupt = task.cancel
        return task

    def finish(self, outcome: bytes | BaseException | None) -> None:
        """End the call with its one answer, with an error, or after a stream's last answer."""
        operations, code, details = self._opening, _OK, b""
        if isinstance(outcome, BaseException):
            _, status, message = explain(outcome)
            code, details = StatusCode[status].value[0], message.encode(errors="replace")
            details = details[:_MAX_DETAILS]
        elif outcome is not None:
            operations.append(cygrpc.SendMessageOperation(outcome, 0))
        operations.append(cygrpc.SendStatusFromServerOperation(None, code, details, 0))
        self.interrupt, self.expires_at = None, time.monotonic() + PATIENCE_S
        self.start(operations, lambda _: self._server.on_finished(self))

    def cancel(self) -> None:
        self._call.cancel()

    async def _perform(self, operations: list[Any]) -> list[Any]:
        """Wait until the operations are done, and return them, since they hold their results."""
        done = asyncio.Event()
        self.start(operations, lambda _: self._server.loop.call_soon_threadsafe(done.set))
        await done.wait()
        return operations


class Method(NamedTuple):
    """``serve`` gets a call's first message, and returns the answer unless it is a stream's.

    ``shortcut`` is asked before, on the queue's thread, whether it takes the call on instead.
    """

    serve: Callable[[Rpc, bytes], Coroutine[Any, Any, bytes | None]]
    needs_token: bool = True
    is_stream: bool = False
    shortcut: Callable[[Rpc, bytes], bool] | None = None


class Server:
    def __init__(self, service: Service, place: str, methods: Mapping[str, Method]) -> None:
        self._service, self.loop = service, asyncio.get_running_loop()
        self._methods = {name.encode(): method for name, method in methods.items()}
        self._open: set[Rpc] = set()
        self._is_draining = False
        self._is_quiet = True
        """Whether no large message has come since the last sweep."""
        # grpcio copies each message while it holds the GIL, which takes far longer in fresh pages.
        linux.keep_heap()
        sys.setswitchinterval(_SWITCH_S)
        options = {
            b"grpc.so_reuseport": 0,  # or a second gateway would take half of the callers
            b"grpc.max_receive_message_length": min(service.options.max_body_bytes, 2**31 - 1),
            b"grpc.max_allowed_incoming_connections": most_connections(),
            b"grpc.server_handshake_timeout_ms": _HANDSHAKE_S * 1000,
            b"grpc.max_connection_idle_ms": KEEP_ALIVE_S * 1000,
        }
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        if not self._server.add_http2_port(place.encode()):
            raise InvalidArgumentError(f"cannot listen for gRPC on {place}.")
        self._server.start()
        self._accepting = 0
        self._accept(_ACCEPTED_AT_ONCE)
        threading.Thread(target=self._poll, name="trilane-grpc", daemon=True).start()
        self.loop.call_later(_SWEEP_S, self._expire)

    async def stop(self) -> None:
        """Take no more calls, and give the open ones a while to finish."""
        self._is_draining, stopped = True, self.loop.create_future()
        tag = None, lambda _: self.loop.call_soon_threadsafe(stopped.set_result, None)
        self._server.shutdown(self._queue, tag)
        await asyncio.wait([stopped], timeout=DRAIN_S)
        for rpc in self._open.copy():
            self._interrupt(rpc)
        await asyncio.wait([stopped], timeout=1)

    def _poll(self) -> None:
        while True:
            try:
                self._handle(self._queue.poll())
            except Exception:  # It must not end the thread on which every call depends.
                if not self.loop.is_closed():
                    log.exception("the gateway could not handle a gRPC call")

    @staticmethod
    def _handle(event: Any) -> None:
        if then := event.tag[1]:
            then(event)

    def _accept(self, least: int) -> None:
        """Keep so many requests for new calls under way."""
        with contextlib.suppress(ValueError):  # The server is shutting down.
            while self._accepting < least:
                self._server.request_call(self._queue, self._queue, (None, self._on_call))
                self._accepting += 1

    def _on_call(self, event: Any) -> None:
        if not event.success:
            return
        rpc = Rpc(event, self)
        try:
            method = self._admit(rpc, event.call_details.method)
        except (RefusalError, NotSupportedError) as error:
            rpc.finish(error)
        else:
            self._open.add(rpc)
            rpc.expires_at = math.inf if method.is_stream else rpc.received_at + PATIENCE_S
            rpc.receive(partial(self._on_message, rpc, method))
        self._accepting -= 1
        self._accept(1)  # The rest can wait until the call has been answered.

    def on_finished(self, rpc: Rpc) -> None:
        self._open.discard(rpc)
        self._accept(_ACCEPTED_AT_ONCE)

    def _admit(self, rpc: Rpc, name: bytes) -> Method:
        """Return a call's method, or refuse the call before its message is read."""
        if (method := self._methods.get(name)) is None:
            raise NotSupportedError(f"the gateway has no method {name.decode('latin-1')!r:.200}.")
        if method.needs_token:
            self._service.authorise(rpc.headers)
            if len(self._open) >= MAX_CONNECTIONS:
                message = f"the gateway has {MAX_CONNECTIONS:,} open calls, and takes no more."
                raise RefusalError("resource_exhausted", message)
        return method

    def _on_message(self, rpc: Rpc, method: Method, event: Any) -> None:
        rpc.expires_at = math.inf
        if (message := rpc.message_of(event.batch_operations)) is None:
            rpc.finish(None if method.is_stream else InvalidArgumentError("no request was sent."))
            return
        if not (method.shortcut and method.shortcut(rpc, message)):
            self._is_quiet &= len(message) <= LARGE_BYTES
            self.loop.call_soon_threadsafe(rpc.serve, method.serve(rpc, message))
        rpc.start([cygrpc.ReceiveCloseOnServerOperation(0)], partial(self._on_close, rpc))

    def _on_close(self, rpc: Rpc, event: Any) -> None:
        if event.batch_operations[0].cancelled():
            self.loop.call_soon_threadsafe(self._interrupt, rpc)

    def _interrupt(self, rpc: Rpc) -> None:
        if rpc.interrupt:
            rpc.interrupt()
        elif self._is_draining:
            rpc.cancel()

    def _expire(self) -> None:
        now = time.monotonic()
        for rpc in self._open.copy():
            if now > rpc.expires_at:
                rpc.cancel()
        if self._is_quiet:
            linux.trim_heap()
        self._is_quiet = True
        self.loop.call_later(_SWEEP_S, self._expire)
