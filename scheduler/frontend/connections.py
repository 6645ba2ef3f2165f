"""Clients' connections: the handshake, whose each message is, and their leaving."""

from __future__ import annotations

import itertools
import logging
import mmap
import select
import socket
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from trilane.runtime import errors
from trilane.runtime.config.settings import KIB, MIB
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import TrilaneError, UnavailableError
from trilane.runtime.protocol import client as messages
from trilane.runtime.protocol.channel import decode
from trilane.runtime.protocol.client import CLIENT_MESSAGES, TOKEN_BYTES, Message
from trilane.runtime.protocol.records import Failure
from trilane.runtime.protocol.worker import CALLS_CLIENT
from trilane.runtime.system import linux, shm
from trilane.runtime.system.shm import Fd
from trilane.scheduler.broker import Broker
from trilane.scheduler.errors import wrong_route
from trilane.scheduler.frontend.access import PriorityLimits, max_user_clients
from trilane.scheduler.io.connection import Connection, OnEnd, OnMessage
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.state import Client

log = logging.getLogger("trilane")

_GREETING_TIMEOUT_S = 10.0
_MAX_PENDING = 256
_ACCEPT_RETRY_S = 0.1


class _Pending(NamedTuple):
    """A connection that has not greeted yet. They are numbered in the order of their coming."""

    number: int
    connection: Connection[Message]
    peer: linux.Peer
    timer: int


class ClientConnections:
    """Accepts connections, which are pending until they greet, and passes messages to the broker.

    A client need not wait for any answer before it sends its first request, which can therefore
    overtake what it sent by another route. That is in the kernel by then, so a message that names
    something unknown is judged only after the other sockets have been read.
    """

    def __init__(
        self, loop: Loop, listener: socket.socket, broker: Broker, limits: PriorityLimits
    ) -> None:
        self.clients: dict[bytes, Client] = {}
        self._loop = loop
        self._listener = listener
        self._broker = broker
        self._limits = limits
        self._clients_by_uid = Counter[int]()
        self._pending: dict[int, _Pending] = {}  # by descriptor
        self._pending_by_uid: dict[int, dict[int, None]] = {}  # descriptors, the oldest first
        self._greetings = select.epoll()
        """Finds the pending connections that have sent something, however many are silent."""
        self._ids = itertools.count(1)
        self._client_ids = itertools.count(1)
        self._listen()

    def on_packet(self, packet: bytes) -> None:
        """Handle one ZeroMQ frame: the client's token, and then a message."""
        token = packet[:TOKEN_BYTES]
        if token not in self.clients:
            self._catch_up(lambda: token in self.clients)
        client = self.clients.get(token)
        if client is None:
            return  # Its client has left, or it was meant for an earlier daemon.
        try:
            message = decode(CLIENT_MESSAGES, packet[TOKEN_BYTES:])
            first = message.submits[0] if isinstance(message, messages.Submits) else message
            if _may_have_overtaken(client, first):
                self._catch_up(partial(_has_arrived, client, first))
            elif isinstance(first, messages.Submit) and first.priority is Priority.HIGH:
                _read_direct(client)  # The request before it may have been sent there.
            self._broker.on_request(client, message)
        except TrilaneError as error:
            self._on_leaving(client, error)

    def disconnect_all(self, error: TrilaneError) -> None:
        for client in self.clients.values():
            client.lifeline.send(messages.Disconnect(Failure.of(error)))

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), lambda _: self._accept())

    def _catch_up(self, has_arrived: Callable[[], bool]) -> None:
        """Read greetings, and accept the connections that are waiting, until something is here."""
        self._read_greetings()
        for _ in range(_MAX_PENDING):
            if has_arrived() or not self._accept():
                break

    def _read_greetings(self) -> None:
        """Read the oldest first, since a client's hello comes before its joins."""
        if self._pending:
            for pending in sorted(self._pending[fd] for fd, _ in self._greetings.poll(0)):
                pending.connection.drain()

    def _accept(self) -> bool:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return False
        except OSError as error:  # Out of descriptors, the listener would wake us without end.
            if self._loop.unwatch(self._listener.fileno()):
                log.error("cannot accept a client: %s", error.strerror)
                self._loop.call_later(_ACCEPT_RETRY_S, self._listen)
            return False
        key, peer = sock.fileno(), linux.peer_of(sock)
        reject = partial(self._reject, key)
        connection = Connection(
            self._loop, sock, CLIENT_MESSAGES, partial(self._greet, key), reject
        )
        silent = UnavailableError("the daemon got no greeting in time.")
        timer = self._loop.call_later(_GREETING_TIMEOUT_S, partial(self._give_up_on, key, silent))
        self._pending[key] = _Pending(next(self._ids), connection, peer, timer)
        self._pending_by_uid.setdefault(peer.uid, {})[key] = None
        self._greetings.register(key, select.EPOLLIN)
        self._read_greetings()
        if len(self._pending) > _MAX_PENDING:  # The user who has the most loses its oldest.
            most = max(self._pending_by_uid.values(), key=len)
            self._reject(next(iter(most)), silent)
        return True

    def _give_up_on(self, key: int, error: TrilaneError) -> None:
        """Reject a silent connection, unless it is a worker's, which may have been suspended."""
        if not self._broker.processes.with_pid(self._pending[key].peer.pid):
            self._reject(key, error)

    def _take_pending(self, key: int) -> Connection[Message]:
        _, connection, peer, timer = self._pending.pop(key)
        del self._pending_by_uid[peer.uid][key]
        if not self._pending_by_uid[peer.uid]:
            del self._pending_by_uid[peer.uid]
        self._greetings.unregister(key)
        self._loop.cancel(timer)
        return connection

    def _reject(self, key: int, error: TrilaneError | None) -> None:
        connection = self._take_pending(key)
        if error is not None:
            log.warning("turned a connection away: %s", error)
            connection.send(messages.Disconnect(Failure.of(error)))
        connection.close()

    def _greet(self, key: int, greeting: Message, fd: Fd | None) -> None:
        if isinstance(greeting, messages.Hello):
            self._on_hello(key, greeting, self._pending[key].peer, fd)
        elif isinstance(greeting, messages.Join):
            self._on_join(key, greeting)
        else:
            raise wrong_route(greeting)

    def _on_hello(self, key: int, hello: messages.Hello, peer: linux.Peer, fd: Fd | None) -> None:
        """Make a pending connection the lifeline of a new client."""
        self._check_hello(hello)
        worker = self._broker.processes.with_pid(peer.pid)
        is_for_calls = bool(worker) and hello.name == CALLS_CLIENT
        if not is_for_calls:
            self._check_room(peer.uid)
        status_table = _map_status_table(fd)
        limit = Priority.HIGH if is_for_calls else self._limits.of(peer.uid)
        client = Client(
            next(self._client_ids),
            hello.name,
            hello.token,
            peer,
            status_table,
            limit,
            takes_later_types=messages.TYPES in hello.capabilities,
            takes_notes=messages.NOTES in hello.capabilities,
            takes_reloads=messages.RELOAD in hello.capabilities,
            worker=worker,
            is_for_calls=is_for_calls,
        )
        on_control = partial(self._broker.on_control, client)
        client.lifeline = self._promote(key, on_control, partial(self._on_leaving, client))
        self.clients[client.token] = client
        self._clients_by_uid[peer.uid] += not is_for_calls
        log.info("app %r connected (pid %d, uid %d)", client.name, peer.pid, peer.uid)
        settings = self._broker.settings
        client.lifeline.send(
            messages.Welcome(
                version=messages.PROTOCOL_VERSION,
                cores=self._broker.cores.count,
                max_memory_bytes=settings.max_client_memory_mb * MIB,
                max_segments=settings.max_client_buffers,
                max_model_bytes=settings.max_model_mb * MIB,
                max_message_bytes=settings.max_message_kb * KIB,
                capabilities=messages.CAPABILITIES,
            )
        )

    def _check_hello(self, hello: messages.Hello) -> None:
        if hello.version != messages.PROTOCOL_VERSION:
            raise errors.NotSupportedError(
                f"the client speaks protocol version {hello.version} and the daemon "
                f"{messages.PROTOCOL_VERSION}. Install the same release of Trilane for both."
            )
        if hello.token in self.clients:
            raise errors.InvalidArgumentError("that token is in use.")

    def _check_room(self, uid: int) -> None:
        if not self._broker.requests.accepting:
            raise UnavailableError("the daemon is shutting down.")
        if (count := self._clients_by_uid.total()) >= self._broker.settings.max_clients:
            raise errors.ResourceExhaustedError(
                f"the daemon has {count} clients, which is its max_clients."
            )
        if (count := self._clients_by_uid[uid]) >= max_user_clients(self._broker.settings):
            raise errors.ResourceExhaustedError(
                f"user {uid} has {count} clients, which is the daemon's max_user_clients. "
                "Close one, or let threads share one."
            )

    def _on_join(self, key: int, join: messages.Join) -> None:
        """Make a pending connection a direct connection of the client that has this token."""
        client, most = self.clients.get(join.token), messages.MAX_DIRECT_CONNECTIONS
        if client is None:
            raise UnavailableError("the daemon does not know this client.")
        if join.direct in client.direct or len(client.direct) >= most:
            raise errors.ResourceExhaustedError(
                f"a client may have up to {most} direct connections, each with its own number."
            )

        def on_end(error: TrilaneError | None) -> None:
            if error is None:
                client.direct.pop(join.direct).close()
            else:
                self._on_leaving(client, error)

        on_request = partial(self._broker.on_request, client)
        client.direct[join.direct] = self._promote(key, on_request, on_end)
        if client.is_urgent:
            client.hurry()

    def _promote(
        self, key: int, on_message: OnMessage[Message], on_end: OnEnd
    ) -> Connection[Message]:
        """Give a pending connection's socket to new handlers."""
        sock, limit = self._take_pending(key).detach(), self._broker.settings.max_message_kb * KIB
        return Connection(self._loop, sock, CLIENT_MESSAGES, on_message, on_end, limit)

    def _on_leaving(self, client: Client, error: TrilaneError | None) -> None:
        if client.gone:
            return
        client.gone, client.at_fault = True, error is not None
        del self.clients[client.token]
        self._clients_by_uid[client.peer.uid] -= not client.is_for_calls
        client.lifeline.stop_reading()
        if error is None:
            log.info("app %r left", client.name)
        else:
            log.warning("dropped app %r (pid %d): %s", client.name, client.peer.pid, error)
            client.lifeline.send(messages.Disconnect(Failure.of(error)))
        self._broker.on_departure(client)


def _may_have_overtaken(client: Client, message: Message) -> bool:
    """Whether the message names a direct connection, or a request on one, that is not known yet."""
    if isinstance(message, messages.Submit):
        return bool(message.direct) and message.direct not in client.direct
    return isinstance(message, messages.Cancel) and message.request not in client.requests


def _read_direct(client: Client) -> None:
    for connection in list(client.direct.values()):
        connection.drain()


def _has_arrived(client: Client, message: Message) -> bool:
    """Read a client's direct connections, and say whether what the message names is known then."""
    _read_direct(client)
    return not _may_have_overtaken(client, message)


def _map_status_table(fd: Fd | None) -> mmap.mmap:
    if shm.sealed_size(fd) != messages.STATUS_SLOTS:
        raise errors.InvalidArgumentError(
            f"the status table must have {messages.STATUS_SLOTS} bytes."
        )
    assert fd is not None
    try:
        return shm.map_writable(fd)
    except OSError as error:
        raise errors.InvalidArgumentError(
            f"cannot map the status table: {error.strerror}."
        ) from None
