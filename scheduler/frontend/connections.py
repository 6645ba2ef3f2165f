"""Clients arriving and leaving: the handshake, and whose order is whose."""

from __future__ import annotations

import itertools
import logging
import mmap
import socket
from functools import partial

from trilane.runtime.config.settings import KIB, MIB
from trilane.runtime.errors import (
    InvalidArgumentError,
    NotSupportedError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.channel import decode
from trilane.runtime.protocol.client import (
    CONTROL_MESSAGES,
    GREETINGS,
    MAX_DIRECT_CONNECTIONS,
    PROTOCOL_VERSION,
    REQUEST_MESSAGES,
    STATUS_SLOTS,
    TOKEN_BYTES,
    Disconnect,
    Failure,
    Greeting,
    Hello,
    Join,
    RequestMessage,
    Submit,
    Welcome,
)
from trilane.runtime.system import linux, shm
from trilane.runtime.system.shm import Fd
from trilane.scheduler.broker import Broker
from trilane.scheduler.frontend.access import Ceilings
from trilane.scheduler.io.connection import Connection
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.state import Client

log = logging.getLogger("trilane")

_GREETING_TIMEOUT_S = 10.0
_MAX_STRANGERS = 256
_ACCEPT_RETRY_S = 0.1


class ClientConnections:
    """A client need not wait for an answer to anything before it sends its first order.

    What it sent on the lifeline socket before the order is in the kernel by then, so an order that
    names something unknown is judged only after that socket has been read.
    """

    def __init__(
        self, loop: Loop, listener: socket.socket, broker: Broker, ceilings: Ceilings
    ) -> None:
        self.apps: dict[bytes, Client] = {}
        self._loop = loop
        self._listener = listener
        self._broker = broker
        self._ceilings = ceilings
        self._strangers: dict[int, tuple[Connection[Greeting], int]] = {}  # with their timers
        self._ids = itertools.count(1)
        self._app_ids = itertools.count(1)
        self._listen()

    def on_packet(self, packet: bytes) -> None:
        """Handle one ZeroMQ frame: the client's token, then an order."""
        token = packet[:TOKEN_BYTES]
        if token not in self.apps:
            self._catch_up()
        app = self.apps.get(token)
        if app is None:
            return  # from a client that has left, or meant for an earlier daemon
        try:
            order = decode(REQUEST_MESSAGES, packet[TOKEN_BYTES:])
            if _may_have_overtaken(app, order):
                self._catch_up()
                for line in list(app.lines.values()):
                    line.drain()
            self._broker.on_request(app, order)
        except TrilaneError as error:
            self._on_leaving(app, error)

    def dismiss_all(self, error: TrilaneError) -> None:
        for app in self.apps.values():
            self._say_farewell(app, error)

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), lambda _: self._accept())

    def _catch_up(self) -> None:
        for _ in range(_MAX_STRANGERS):
            if not self._accept():
                break
        self._hear_strangers()

    def _hear_strangers(self) -> None:
        """Oldest first, since a client's hello comes before its lines."""
        for connection, _timer in list(self._strangers.values()):
            connection.drain()

    def _accept(self) -> bool:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return False
        except OSError as error:  # out of descriptors; the listener would wake us without end
            if self._loop.unwatch(self._listener.fileno()):
                log.error("cannot accept a client: %s", error.strerror)
                self._loop.call_later(_ACCEPT_RETRY_S, self._listen)
            return False
        silent = UnavailableError("the daemon got no greeting in time.")
        if len(self._strangers) >= _MAX_STRANGERS:
            self._turn_away(next(iter(self._strangers)), silent)
        key = next(self._ids)
        turn_away = partial(self._turn_away, key)
        connection = Connection(
            self._loop, sock, GREETINGS, partial(self._greet, key, sock), turn_away
        )
        timer = self._loop.call_later(_GREETING_TIMEOUT_S, partial(turn_away, silent))
        self._strangers[key] = connection, timer
        self._hear_strangers()
        return True

    def _let_in(self, key: int) -> Connection[Greeting]:
        connection, timer = self._strangers.pop(key)
        self._loop.cancel(timer)
        return connection

    def _turn_away(self, key: int, error: TrilaneError | None) -> None:
        connection = self._let_in(key)
        if error is not None:
            log.warning("turned a connection away: %s", error)
            connection.send(Disconnect(Failure.of(error)))
        connection.close()

    def _greet(self, key: int, sock: socket.socket, greeting: Greeting, fd: Fd | None) -> None:
        if isinstance(greeting, Join):
            self._join(key, greeting)
            return
        self._check_hello(greeting)
        board = _map_board(fd)
        peer = linux.peer_of(sock)
        app = Client(
            next(self._app_ids),
            greeting.name,
            greeting.token,
            peer,
            board,
            self._ceilings.of(peer.uid),
        )
        on_control, on_end = partial(self._broker.on_control, app), partial(self._on_leaving, app)
        settings = self._broker.settings
        max_message_bytes = settings.max_message_kb * KIB
        self._let_in(key).detach()
        app.connection = Connection(
            self._loop, sock, CONTROL_MESSAGES, on_control, on_end, max_message_bytes
        )
        self.apps[app.token] = app
        log.info("app %r connected (pid %d, uid %d)", app.name, app.peer.pid, app.peer.uid)
        app.connection.send(
            Welcome(
                version=PROTOCOL_VERSION,
                cores=self._broker.lanes.width,
                max_memory_bytes=settings.max_client_memory_mb * MIB,
                max_segments=settings.max_client_buffers,
                max_model_bytes=settings.max_model_mb * MIB,
                max_message_bytes=max_message_bytes,
            )
        )

    def _check_hello(self, hello: Hello) -> None:
        if hello.version != PROTOCOL_VERSION:
            raise NotSupportedError(
                f"the client speaks protocol version {hello.version} and the daemon "
                f"{PROTOCOL_VERSION}. Install the same release of Trilane for both."
            )
        if not self._broker.accepting:
            raise UnavailableError("the daemon is shutting down.")
        if hello.token in self.apps:
            raise InvalidArgumentError("that token is in use.")
        if len(self.apps) >= self._broker.settings.max_clients:
            raise ResourceExhaustedError(
                f"the daemon has {len(self.apps)} clients, which is its max_clients."
            )

    def _join(self, key: int, join: Join) -> None:
        app = self.apps.get(join.token)
        if app is None:
            raise UnavailableError("the daemon does not know this client.")
        if join.line in app.lines or len(app.lines) >= MAX_DIRECT_CONNECTIONS:
            raise ResourceExhaustedError(
                f"a client has up to {MAX_DIRECT_CONNECTIONS} lines, each number once."
            )

        def on_end(error: TrilaneError | None) -> None:
            if error is None:
                app.lines.pop(join.line).close()
            else:
                self._on_leaving(app, error)

        sock, limit = self._let_in(key).detach(), self._broker.settings.max_message_kb * KIB
        on_request = partial(self._broker.on_request, app)
        app.lines[join.line] = Connection(
            self._loop, sock, REQUEST_MESSAGES, on_request, on_end, limit
        )

    def _on_leaving(self, app: Client, error: TrilaneError | None) -> None:
        if app.gone:
            return
        app.gone, app.at_fault = True, error is not None
        del self.apps[app.token]
        app.connection.stop_reading()
        if error is None:
            log.info("app %r left", app.name)
        else:
            log.warning("dropped app %r (pid %d): %s", app.name, app.peer.pid, error)
            self._say_farewell(app, error)
        self._broker.on_departure(app)

    def _say_farewell(self, app: Client, error: TrilaneError) -> None:
        app.connection.send(Disconnect(Failure.of(error)))


def _may_have_overtaken(app: Client, order: RequestMessage) -> bool:
    """Whether the order concerns a line that is not known yet, or a request sent on a line."""
    if isinstance(order, Submit):
        return bool(order.line) and order.line not in app.lines
    return order.request not in app.calls


def _map_board(fd: Fd | None) -> mmap.mmap:
    if shm.sealed_size(fd) != STATUS_SLOTS:
        raise InvalidArgumentError(f"the status board must have {STATUS_SLOTS} bytes.")
    assert fd is not None
    try:
        return shm.map_writable(fd)
    except OSError as error:
        raise InvalidArgumentError(f"cannot map the status board: {error.strerror}.") from None
