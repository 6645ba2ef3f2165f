"""One station's connections: taking them in, serving them, passing them on, and ending them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Awaitable, Mapping

from trilane.clients.gateway.core.errors import RefusalError, shutting_down
from trilane.clients.gateway.core.service import DRAIN_S, Service, most_connections
from trilane.clients.gateway.http import routes
from trilane.clients.gateway.http.connection import Connection, HungUpError
from trilane.clients.gateway.http.messages import Response, read_head
from trilane.clients.gateway.http.request import Request
from trilane.clients.gateway.http.stations import YIELDING, Inbox, Station
from trilane.runtime.errors import TrilaneError

_SWEEP_S = 1
_ACCEPTS_AT_ONCE = 16


class _MovedError(Exception):
    """The request belongs to another station."""

    def __init__(self, station: Station) -> None:
        self.station = station


class Server:
    """Serves the requests of one station, and passes the others on.

    A connection's next request may be a higher one. So between requests it waits at HIGH, or at MID
    while that has no long work, which spares the usual priority two moves for each request.
    """

    def __init__(
        self,
        service: Service,
        station: Station,
        inboxes: Mapping[Station, Inbox],
        listener: socket.socket | None,
    ) -> None:
        self.service, self._station, self._inboxes = service, station, inboxes
        self._listener, self._loop = listener, asyncio.get_running_loop()
        self._connections: dict[Connection, None] = {}
        """The one that has gone longest without a request is first."""
        self._long_work: set[Connection] = set()
        self._keeps_any, self._is_draining = station not in YIELDING, False
        self._sweep: asyncio.TimerHandle | None = None
        self._most = most_connections()
        self._loop.add_reader(inboxes[station].outlet.fileno(), self._take_in)
        self._listen()

    async def stop(self) -> None:
        """Take no more requests, and give the open ones a while to finish."""
        self._is_draining = True
        if self._listener:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
        self._take_in()
        self._interrupt_idle()
        for _ in range(2):  # The second round is for telling the callers.
            if tasks := [each.task for each in self._connections if each.task]:
                for task in (await asyncio.wait(tasks, timeout=DRAIN_S))[1]:
                    task.cancel()

    def move_to(self, station: Station, connection: Connection) -> None:
        if station is not self._station and not self._is_draining:
            raise _MovedError(station)
        connection.transcript = None

    async def before_long_work(self, connection: Connection) -> None:
        if self._station in YIELDING:
            connection.go_gently()
        elif self._station is Station.MID:
            self._long_work.add(connection)
            self._interrupt_idle()
            await asyncio.sleep(0)  # They leave in this turn of the loop.

    def _listen(self) -> None:
        if self._listener and not self._is_draining:
            self._loop.add_reader(self._listener.fileno(), self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, _ = listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    self._make_room()
                    self._loop.remove_reader(listener.fileno())  # or it would wake us without end
                    self._loop.call_later(0.05, self._listen)
                return
            sock.setblocking(False)
            self._add(sock, b"", 0.0)

    def _take_in(self) -> None:
        for arrival in self._inboxes[self._station].take_all():
            self._add(*arrival)

    def _add(self, sock: socket.socket, unread: bytes, received_at: float) -> None:
        if len(self._connections) >= self._most and not self._make_room():
            message = f"the gateway has {self._most:,} open requests, and takes no more."
            refusal = routes.refuse(RefusalError("resource_exhausted", message), "")
            with sock, contextlib.suppress(OSError):
                sock.sendmsg([refusal.head(keeps_alive=False), *refusal.parts])
            return
        connection = Connection(sock, unread, received_at)
        self._connections[connection] = None
        connection.task = self._loop.create_task(self._serve(connection))
        connection.task.add_done_callback(lambda _: self._remove(connection))
        self._sweep = self._sweep or self._loop.call_later(_SWEEP_S, self._expire)

    def _remove(self, connection: Connection) -> None:
        self._connections.pop(connection, None)
        connection.task = None
        connection.close()

    def _make_room(self) -> bool:
        """Close the connection that has been idle longest, and return whether there was one."""
        for connection in self._connections:
            if (
                connection.is_idle
                and connection.task
                and not (connection.unread or connection.peek())
            ):
                del self._connections[connection]
                return connection.task.cancel()
        return False

    def _expire(self) -> None:
        now = time.monotonic()
        for connection in self._connections:
            connection.expire(now)
        self._sweep = self._loop.call_later(_SWEEP_S, self._expire) if self._connections else None

    def _interrupt_idle(self) -> None:
        for connection in self._connections:
            if connection.is_idle:
                connection.interrupt()

    def keeps_idle(self) -> bool:
        return self._keeps_any and not (self._is_draining or self._long_work)

    async def _serve(self, connection: Connection) -> None:
        try:
            while not self._is_draining or connection.unread:
                if not (connection.unread or self.keeps_idle()):
                    await self._pass_on(connection, Station.HIGH, b"")
                    return
                if await connection.await_request():
                    self._connections[connection] = self._connections.pop(connection, None)
                    if not await self._exchange(connection):
                        return
        except _MovedError as moved:
            await self._pass_on(connection, moved.station, b"".join(connection.transcript or ()))
        except HungUpError:
            pass
        finally:  # The task's callback comes a turn later, and a newcomer may want the place now.
            self._connections.pop(connection, None)

    async def _pass_on(self, connection: Connection, station: Station, unread: bytes) -> None:
        connection.unwatch()
        with contextlib.suppress(OSError):  # Too many descriptors are under way, so it is closed.
            await self._inboxes[station].put(connection.socket, unread, connection.received_at)

    async def _exchange(self, connection: Connection) -> bool:
        """Answer one request, and return whether the connection may carry another."""
        try:
            request = Request(self, connection, await read_head(connection))
        except (RefusalError, TrilaneError) as error:
            refusal = routes.refuse(error, "")
            await connection.write([refusal.head(keeps_alive=False), *refusal.parts])
            await connection.linger()
            return False
        try:
            keeps_alive = await self._answer(request, routes.answer(request))
            if keeps_alive and request.sequel:
                keeps_alive = await self._answer(request, request.sequel())
        finally:
            request.sequel = None  # which refers to the request
            self._long_work.discard(connection)
            connection.go_freely()
            for call in request.calls:
                call.close()
        if not (self._is_draining or request.body.has_arrived):
            await connection.linger()
        return keeps_alive

    async def _answer(self, request: Request, work: Awaitable[Response | None]) -> bool:
        """Send the response that the work gives, or its error."""
        try:
            response = await work
        except (HungUpError, _MovedError):
            raise
        except asyncio.CancelledError:
            if not self._is_draining:
                raise
            response = routes.refuse(shutting_down(), request.head.path)
        except Exception as error:
            response = routes.refuse(error, request.head.path)
        if response is None:
            return True
        keeps_alive = request.body.skip() and request.head.keeps_alive and not self._is_draining
        parts = () if request.head.method == "HEAD" else response.parts
        await request.connection.write([response.head(keeps_alive), *parts])
        return keeps_alive
