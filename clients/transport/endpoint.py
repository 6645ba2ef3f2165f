"""What a client is underneath its interface, and the two ways to make one."""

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

import zmq

from trilane.clients.memory.pool import Pool
from trilane.clients.memory.segments import Segment, Segments, Shared
from trilane.clients.origin import Origin
from trilane.clients.transport import dialing
from trilane.clients.transport.callbacks import Callbacks
from trilane.clients.transport.connection import Connection
from trilane.clients.transport.embedded import EmbeddedDaemon
from trilane.runtime.config.address import Address, PathLike, candidates
from trilane.runtime.constraints import Constraints, Priority, parse_wait
from trilane.runtime.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import Welcome
from trilane.runtime.protocol.records import MAX_NAME_CHARS, Failure, FileRange
from trilane.runtime.system.shm import Fd
from trilane.runtime.text import encodable


class Endpoint:
    """A client's lasting state: its name, its defaults, its shared memory and its ids.

    It outlives its connections, of which it makes a new one whenever the daemon has restarted,
    and in a forked child.
    """

    usable = False  # The finaliser reads it, even if Ctrl-C cut __init__ short.

    def __init__(
        self, address: Address, name: str, defaults: Constraints, daemon: EmbeddedDaemon | None
    ) -> None:
        self.address = address
        self.name = name
        self.defaults = defaults
        self.origin = Origin()
        self.callbacks = Callbacks()
        self.request_ids = itertools.count(1)
        self.model_ids = itertools.count(1)
        self.stream_ids = itertools.count(1)
        self.buffers: weakref.WeakKeyDictionary[object, Shared | None] = weakref.WeakKeyDictionary()
        """The memory of each of the client's buffers, or ``None`` once the buffer is closed."""
        self.inherited_buffers: weakref.WeakSet[object] = weakref.WeakSet()
        self._segments = Segments(partial(_detach, weakref.ref(self)))
        self._daemon = daemon
        self._lock = threading.RLock()
        self._current: tuple[Connection, Pool] | None = None
        self.usable = True
        _endpoints.add(self)
        try:
            self.set_limits(self.connection().wait_for_welcome())
        except BaseException:
            self.close()
            raise

    def __del__(self) -> None:
        self.close()

    def check_usable(self) -> None:
        if not self.usable:
            raise UnavailableError("this client is closed.")

    def connection_and_pool(self) -> tuple[Connection, Pool]:
        """Give the open connection and its memory pool, or make both anew if it has ended.

        This does not wait for a daemon to come back. A pool is never used again with the next
        connection, since a dead daemon's workers may still write to it.
        """
        current = self._current
        if current is not None and not current[0].ended:
            return current
        self.check_usable()
        with self._lock:
            self.check_usable()
            if self._current is None or self._current[0].ended:
                self._current = self._open()
            return self._current

    def connection(self) -> Connection:
        return self.connection_and_pool()[0]

    @property
    def free_bytes(self) -> int:
        """How much more shared memory the daemon's limit allows."""
        return self._segments.max_bytes - self._segments.used_bytes

    def allocate(self, size: int, purpose: str = "buffer") -> Segment:
        """Make and attach a segment outside the pool, freeing the pool's idle memory if need be."""
        connection, pool = self.connection_and_pool()
        if not self._segments.fits(size):
            pool.trim()
        segment = self._segments.create(purpose, size)
        connection.attach(segment)
        return segment

    def adopt(self, fd: Fd, file_range: FileRange, mapping: mmap.mmap | None) -> Segment:
        """Make a segment of an existing descriptor, freeing the pool's idle ones if need be."""
        if not self._segments.fits(0):
            self.connection_and_pool()[1].trim()
        return self._segments.adopt(fd, file_range, mapping)

    def eventfd(self) -> Segment:
        """Make an eventfd, as a segment, so that it can be attached for a burst."""
        return self.adopt(Fd(os.eventfd(0)), FileRange(0, 0), None)

    def detach(self, segment: int) -> None:
        if current := self._current:
            current[0].detach(segment)

    def report_streams(self) -> None:
        """Bring the daemon's counts of this client's streams up to date."""
        if current := self._current:
            current[0].streams.report()

    def close(self) -> None:
        if not self.usable:
            return
        with self._lock:
            self.usable, current, self._current = False, self._current, None
        if current is not None:
            current[0].close()
        self.callbacks.close()
        if self._daemon is not None:
            self._daemon.stop()

    def _open(self) -> tuple[Connection, Pool]:
        try:
            connection = Connection(self.address, self.name)
        except TrilaneError:
            raise
        except (OSError, zmq.ZMQError) as error:
            raise ResourceExhaustedError(f"cannot connect: {error.strerror}.") from None
        try:
            connection.welcome.add_done_callback(partial(_adopt_limits, weakref.ref(self)))
            return connection, Pool(self._segments, connection.alarms.call_later)
        except BaseException:  # After Ctrl-C, its reader's thread would keep it open for ever.
            connection.close()
            raise

    def set_limits(self, welcome: Welcome) -> None:
        self.limits = welcome
        self._segments.max_bytes = welcome.max_memory_bytes
        self._segments.max_count = welcome.max_segments

    def start_anew(self) -> None:
        """In a forked child, let go of what is the parent's without ending it.

        The next call then connects, as after a restart of the daemon. Locks are replaced, since
        the threads that may hold them are gone.
        """
        self.origin.forked, self.origin = True, Origin()
        self._lock, self.callbacks = threading.RLock(), Callbacks()
        self.inherited_buffers.update(self.buffers)
        self._segments = self._segments.successor()
        if self._current is not None:
            self._current[0].disown()
        if self._daemon is not None:
            self._daemon.disown()
        self._current = self._daemon = None


def _detach(reference: weakref.ref[Endpoint], segment: int) -> None:
    if endpoint := reference():
        endpoint.detach(segment)


def _adopt_limits(reference: weakref.ref[Endpoint], answer: Future[Welcome | Failure]) -> None:
    if (endpoint := reference()) and isinstance(welcome := answer.result(), Welcome):
        endpoint.set_limits(welcome)


def connect(
    address: PathLike | None,
    name: str | None,
    priority: Priority | str = Priority.MID,
    wait_ms: float | None = 0,
) -> Endpoint:
    """Find a daemon and connect to it."""
    name, defaults = _app_name(name), Constraints().override(priority=priority)
    found = dialing.find(candidates(address), parse_wait(wait_ms))
    return Endpoint(found, name, defaults, None)


def embed(name: str | None, priority: Priority | str, settings: Mapping[str, object]) -> Endpoint:
    """Start a private daemon and connect to it."""
    name, defaults = _app_name(name), Constraints().override(priority=priority)
    daemon = EmbeddedDaemon(settings)
    return Endpoint(daemon.address, name, defaults, daemon)


def _app_name(name: str | None) -> str:
    """Check the client's display name, or take it from the script that is running."""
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


def _start_all_anew() -> None:
    for endpoint in list(_endpoints):
        endpoint.start_anew()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_start_all_anew)
