"""What a client is underneath its interface: it outlives sessions, as daemons come and go."""

from __future__ import annotations

import atexit
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import zmq

from trilane.clients.memory.pool import Pool
from trilane.clients.memory.segments import Segment, Segments
from trilane.clients.transport import dialing
from trilane.clients.transport.callbacks import Callbacks
from trilane.clients.transport.connection import Session
from trilane.clients.transport.embedded import EmbeddedDaemon
from trilane.runtime.config.address import Address, PathLike, candidates
from trilane.runtime.constraints import Constraints, Priority, parse_wait
from trilane.runtime.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import MAX_NAME_CHARS, Failure, FileRange, Welcome
from trilane.runtime.system.shm import Fd
from trilane.runtime.text import encodable


class Connection(NamedTuple):
    """Blocks die with their session, since a dead daemon's workers may be slow to follow it."""

    session: Session
    pool: Pool


class Endpoint:
    def __init__(
        self, address: Address, name: str, defaults: Constraints, daemon: EmbeddedDaemon | None
    ) -> None:
        self.address = address
        self.name = name
        self.defaults = defaults
        self.forked = False
        self.usable = True
        self.callbacks = Callbacks()
        self.request_ids = itertools.count(1)
        self.model_ids = itertools.count(1)
        self._segments = Segments(partial(_detach, weakref.ref(self)))
        self._daemon = daemon
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        _endpoints.add(self)
        try:
            self.limits = self._handshake()
        except BaseException:
            self.close()
            raise

    def __del__(self) -> None:
        self.close()

    def check_usable(self) -> None:
        if self.forked:
            raise UnavailableError(
                "this client was inherited through fork, and belongs to the parent process. "
                "Connect again in the child."
            )
        if not self.usable:
            raise UnavailableError("this client is closed.")

    def connection(self) -> Connection:
        """The present connection, or without waiting a new one if the daemon has come back."""
        connection = self._connection
        if connection is not None and not connection.session.ended.is_set():
            return connection
        self.check_usable()
        with self._lock:
            self.check_usable()
            if self._connection is None or self._connection.session.ended.is_set():
                self._connection = Connection(self._open_session(), Pool(self._segments))
            return self._connection

    def allocate(self, size: int) -> Segment:
        session, pool = self.connection()
        if not self._segments.fits(size):
            pool.trim()
        segment = self._segments.create("buffer", size)
        session.attach(segment)
        return segment

    def adopt(self, fd: Fd, window: FileRange, mapping: mmap.mmap | None) -> Segment:
        if not self._segments.fits(0):
            self.connection().pool.trim()
        return self._segments.adopt(fd, window, mapping)

    def doorbell(self) -> Segment:
        return self.adopt(Fd(os.eventfd(0)), FileRange(0, 0), None)

    def stats(self) -> dict[str, Any]:
        self.check_usable()
        return dialing.fetch_stats(self.address)

    def close(self) -> None:
        if not self.usable:
            return
        with self._lock:
            self.usable, connection, self._connection = False, self._connection, None
        if connection is not None:
            connection.session.close()
        self.callbacks.close()
        if self._daemon is not None:
            self._daemon.stop()

    def _open_session(self) -> Session:
        try:
            session = Session(self.address, self.name)
        except TrilaneError:
            raise
        except (OSError, zmq.ZMQError) as error:
            raise ResourceExhaustedError(f"cannot connect: {error.strerror}.") from None
        session.welcome.add_done_callback(partial(_adopt_limits, weakref.ref(self)))
        return session

    def _handshake(self) -> Welcome:
        try:
            welcome = self.connection().session.welcome.result(dialing.PATIENCE_S)
        except TimeoutError:
            raise dialing.unresponsive(self.address) from None
        if isinstance(welcome, Failure):
            raise welcome.to_error()
        self._set_limits(welcome)
        return welcome

    def _set_limits(self, welcome: Welcome) -> None:
        self.limits = welcome
        self._segments.max_bytes = welcome.max_memory_bytes
        self._segments.max_count = welcome.max_segments

    def _disown(self) -> None:
        self.forked, self.usable = True, False
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.session.disown()
        if self._daemon is not None:
            self._daemon.disown()


def _detach(reference: weakref.ref[Endpoint], segment: int) -> None:
    if (endpoint := reference()) and (connection := endpoint._connection):
        connection.session.detach(segment)


def _adopt_limits(reference: weakref.ref[Endpoint], answer: Future[Welcome | Failure]) -> None:
    if (endpoint := reference()) and isinstance(welcome := answer.result(), Welcome):
        endpoint._set_limits(welcome)


def connect(
    address: PathLike | None, name: str | None, priority: Priority | str, wait_ms: float | None
) -> Endpoint:
    name, defaults = _app_name(name), Constraints().override(priority=priority)
    found = dialing.find(candidates(address), parse_wait(wait_ms))
    return Endpoint(found, name, defaults, None)


def embed(name: str | None, priority: Priority | str, settings: Mapping[str, object]) -> Endpoint:
    name, defaults = _app_name(name), Constraints().override(priority=priority)
    daemon = EmbeddedDaemon(settings)
    return Endpoint(daemon.address, name, defaults, daemon)


def _app_name(name: str | None) -> str:
    if name is None:
        script = Path(sys.argv[0] if sys.argv else "")
        name = script.parent.name if script.name == "__main__.py" else script.stem
        return encodable(name if name and name[0] != "-" else "python")[:MAX_NAME_CHARS]
    if not isinstance(name, str) or len(encodable(name)) > MAX_NAME_CHARS:
        raise InvalidArgumentError(
            f"name must be text of at most {MAX_NAME_CHARS} characters, got {name!r:.200}."
        )
    return encodable(name)


_endpoints: weakref.WeakSet[Endpoint] = weakref.WeakSet()


def _close_all() -> None:
    for endpoint in list(_endpoints):
        endpoint.close()


def _disown_all() -> None:
    for endpoint in list(_endpoints):
        endpoint._disown()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
