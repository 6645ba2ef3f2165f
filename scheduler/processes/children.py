"""The daemon's other processes: templates, and the workers and compilers that fork from them."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from signal import Signals

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import TrilaneError
from trilane.runtime.protocol.channel import socket_pair
from trilane.runtime.protocol.worker import EXITS, REPLIES, Exited, Fork, Ready, Reply, Role
from trilane.runtime.system import linux
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.connection import Connection
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.pool.backoff import Backoff

log = logging.getLogger("trilane")

_THREAD_LIMITS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_SHORT_SPINS = {"OPENBLAS_THREAD_TIMEOUT": "18", "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "0"}
"""A worker's idle threads must not spin on cores that have gone to another request."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (out of memory?)" if code == -signal.SIGKILL else "")


class Child:
    """A worker or a compiler, from the moment that it is asked for.

    ``on_reply`` first gets ``Ready``. ``on_death`` gets the cause, unless ``kill`` was the cause.
    Signals go through a pidfd, so they cannot reach a stranger that has been given the same pid.
    """

    def __init__(
        self,
        fork_server: ForkServer,
        label: str,
        on_reply: Callable[[Reply, Fd | None], None],
        on_death: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None
        self._fork_server = fork_server
        self._owner: tuple[Callable[[Reply, Fd | None], None], Callable[[str], None]] | None = (
            on_reply,
            on_death,
        )
        self._pidfd: Fd | None = None
        self._connection: Connection[Reply] | None = None
        self.label = label
        self.usable = True
        self.id = fork_server.enrol(self)

    def connect(self, loop: Loop) -> Fd:
        """Make the child's socket, and give its far end."""
        near, far = socket_pair()
        self._connection = Connection(loop, near, REPLIES, self._on_message, self._on_hangup)
        return Fd(far.detach())

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def send(self, message: msgspec.Struct, fd: Fd | None = None) -> None:
        if self._connection is not None:
            self._connection.send(message, fd)

    def signal(self, number: signal.Signals) -> None:
        if self._pidfd is not None:
            linux.send_signal(self._pidfd.number, number)

    def signal_threads(self, number: Signals) -> None:
        if self._pidfd is not None and self.pid is not None:
            linux.signal_threads(self.pid, self._pidfd.number, number)

    def kill(self) -> None:
        """One that is not ready yet has done nothing, and exits on finding its socket closed."""
        self.signal(signal.SIGKILL)
        self.usable = False
        self._owner = self._pidfd = None
        self._fork_server.forget(self)
        if self._connection is not None:
            self._connection.close()

    def died(self, cause: str) -> None:
        if self._connection is not None:
            self._connection.drain()  # an answer sent just before the end still counts
        if owner := self._owner:
            self.kill()
            linux.fence()
            owner[1](cause)

    def _on_message(self, reply: Reply, fd: Fd | None) -> None:
        if isinstance(reply, Ready):
            if fd is None:
                self.died("could not be adopted, since the daemon is out of descriptors")
                return
            self.pid, self._pidfd = reply.pid, fd
            self._fork_server.succeeded()
        if self._owner:
            self._owner[0](reply, fd)

    def _on_hangup(self, error: TrilaneError | None) -> None:
        """The template will tell the cause; until then the child only takes no new work."""
        self.usable = False
        self.signal(signal.SIGKILL)
        if error is not None:
            self.died(f"was lost: {error}")


class ForkServer:
    """A preloaded process from which children fork. It is started, and restarted, on demand.

    While children fail to start, new ones are put off for longer and longer.
    """

    def __init__(self, loop: Loop, settings: Settings, role: Role) -> None:
        self._loop = loop
        self._settings = settings
        self._role = role
        self._has_forked = False
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection[Exited] | None = None
        self._children: dict[int, Child] = {}
        self._ids = itertools.count()
        self._backoff = Backoff()

    @property
    def crash_looping(self) -> bool:
        """Only while a child is wanted, or no success could ever end it."""
        return self._backoff.looping and bool(self._children)

    def enrol(self, child: Child) -> int:
        child_id = next(self._ids)
        self._children[child_id] = child
        self._loop.call_later(
            self._backoff.not_before - time.monotonic(), lambda: self._fork(child)
        )
        return child_id

    def forget(self, child: Child) -> None:
        self._children.pop(child.id, None)

    def succeeded(self) -> None:
        self._backoff.succeeded()
        self._has_forked = True

    def close(self) -> None:
        """End every child, and give the template a moment to reap them."""
        for child in list(self._children.values()):
            child.kill()
        if self._connection is not None and self._process is not None:
            self._connection.close()
            try:
                self._process.wait(2 if self._has_forked else 0)
            except subprocess.TimeoutExpired:
                self._process.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)

    def _fork(self, child: Child) -> None:
        if not child.usable:
            return
        try:
            self.start().send(Fork(child.id, child.label), child.connect(self._loop))
        except OSError as error:
            self._backoff.failed()
            child.died(f"could not be started: {error.strerror}")

    def start(self) -> Connection[Exited]:
        """Start the process now, unless it is up."""
        if self._connection is not None:
            return self._connection
        near, far = socket_pair()
        own_session = self._role == "yielding-workers"
        threads = 1 if self._role == "compilers" else self._settings.cores_per_worker
        arguments = str(far.fileno()), msgspec.json.encode(self._settings).decode(), self._role
        with far, near:
            # In a process group of its own, a shell's job control cannot resume a suspended worker.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trilane.workers", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env=os.environ | dict.fromkeys(_THREAD_LIMITS, str(threads)) | _SHORT_SPINS,
                start_new_session=own_session,
                process_group=None if own_session else 0,
            )
            self._connection = Connection(
                self._loop, near.dup(), EXITS, self._on_exit, self._on_death
            )
        return self._connection

    def _on_exit(self, exited: Exited, _: Fd | None) -> None:
        if child := self._children.get(exited.child):
            if child.pid is None:
                self._backoff.failed()
            child.died(describe_exit(exited.code))

    def _on_death(self, _: TrilaneError | None) -> None:
        assert self._connection is not None and self._process is not None
        log.error("the template process %d died, and its workers with it", self._process.pid)
        self._connection.close()
        self._process.kill()
        self._reap(self._process)
        self._connection = self._process = None
        self._backoff.failed()
        for child in [child for child in self._children.values() if child.connected]:
            child.died("died with its template process")

    def _reap(self, process: subprocess.Popen[bytes]) -> None:
        if process.poll() is None:
            self._loop.call_later(0.05, lambda: self._reap(process))
