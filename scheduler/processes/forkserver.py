"""The broker's handles on the fork servers, and on the workers and compilers that they fork."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from signal import Signals
from typing import TypeAlias

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import TrilaneError
from trilane.runtime.protocol.channel import socket_pair
from trilane.runtime.protocol.worker import (
    EXITS,
    INTERRUPT_SIGNAL,
    REPLIES,
    Exited,
    Fork,
    Ready,
    Reply,
    Role,
)
from trilane.runtime.system import linux
from trilane.runtime.system.shm import Fd
from trilane.scheduler.backoff import Backoff
from trilane.scheduler.io.connection import Connection
from trilane.scheduler.io.loop import Loop

log = logging.getLogger("trilane")

OnReady: TypeAlias = Callable[[Ready], None]

_DYING_NICENESS = 10
_EXIT_PATIENCE_S, _EXIT_POLL_S = 2.0, 0.002
_THREAD_LIMITS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_SHORT_SPINS = {"OPENBLAS_THREAD_TIMEOUT": "18", "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "0"}
"""These keep a worker's idle threads from spinning on cores that have gone to another request."""


class Child(ABC):
    """A worker or a compiler, from the moment that its fork server is asked for it.

    It leads a process group, so that what it spawns is suspended, resumed and killed with it.
    Signals go through a pidfd, so they cannot reach another process that has been given the pid.
    """

    send: Callable[..., None]
    """Sends a message, and perhaps a descriptor. It may be called once the child is ready."""

    slot: tuple[str, int] | None = None
    """The accelerator and the slot that it serves, if any."""

    def __init__(self, fork_server: ForkServer, label: str, priority: Priority) -> None:
        self.fork_server, self.label, self.priority = fork_server, label, priority
        self.pid: int | None = None
        self.killed = False
        self.connection: Connection[Reply] | None = None
        self._pidfd: Fd | None = None
        self._has_several_cpus = len(fork_server.cpus) > 1
        self.id = fork_server.add(self)

    @abstractmethod
    def on_reply(self, reply: Reply, fd: Fd | None) -> None:
        """Handle a message from the process. The first is ``Ready``."""

    @abstractmethod
    def on_death(self, cause: str) -> None:
        """Handle the end of the process. This is not called after ``kill``."""

    def on_disconnect(self) -> None:  # noqa: B027
        """Handle the closing of its socket. ``on_death`` follows when the cause is known."""

    def connect(self, loop: Loop) -> Fd:
        """Make the child's socket, and return its far end."""
        near, far = socket_pair()
        self.connection = Connection(loop, near, REPLIES, self._on_message, self._on_hangup)
        self.send = self.connection.send
        return Fd(far.detach())

    def signal(self, number: Signals) -> None:
        """Signal the process and what it has spawned. An interrupt goes to the process alone."""
        if self.pid is None or self._pidfd is None:
            return
        if number == INTERRUPT_SIGNAL:
            linux.send_signal(self._pidfd.number, number)
        else:
            linux.signal_group(self.pid, self._pidfd.number, number)

    def pin(self, cpus: Sequence[int]) -> None:
        self._has_several_cpus = len(cpus) > 1
        if self.pid and self._pidfd:
            linux.set_affinity(linux.tasks_of(self.pid), cpus)

    def suspend(self) -> None:
        """Send SIGSTOP: to each thread, if they can be running on several CPUs."""
        if self._has_several_cpus and self.pid and self._pidfd:
            linux.signal_threads(self.pid, self._pidfd.number, signal.SIGSTOP)
        else:
            self.signal(signal.SIGSTOP)

    def kill(self) -> None:
        """End the process. One that is not ready yet exits when it finds its socket closed."""
        self._kill_family()
        self.killed = True
        self.fork_server.remove(self)
        if self.connection is not None:
            self.connection.close()

    def died(self, cause: str) -> None:
        if self.connection is not None:
            self.connection.drain()  # An answer that was sent just before the end still counts.
        if not self.killed:
            self.kill()
            self.on_death(cause)

    def _kill_family(self) -> None:
        """Kill the process, its group, and its descendants that have left the group.

        A dying process frees its own memory, which takes long if it has gigabytes. So each is first
        moved to the background, and may use any of the daemon's CPUs.
        """
        pid, pidfd, self._pidfd = self.pid, self._pidfd, None
        # Once stopped, the group neither starts processes nor frees their ids for others.
        if (
            pid is None
            or pidfd is None
            or not linux.signal_group(pid, pidfd.number, signal.SIGSTOP)
        ):
            return
        tasks = linux.tasks_of(pid)
        for task in tasks:
            linux.move_to_background(task, _DYING_NICENESS)
        linux.set_affinity(tasks, self.fork_server.cpus)
        for task in tasks:
            with contextlib.suppress(OSError):
                if os.getpgid(task) != pid:
                    os.kill(task, signal.SIGKILL)
        linux.signal_group(pid, pidfd.number, signal.SIGKILL)

    def _on_message(self, reply: Reply, fd: Fd | None) -> None:
        if self.pid is None and isinstance(reply, Ready):
            if fd is None:
                self.died("could not be adopted, since the daemon is out of descriptors")
                return
            self.pid, self._pidfd = reply.pid, fd
            self.fork_server.succeeded(reply)
        self.on_reply(reply, fd)

    def _on_hangup(self, error: TrilaneError | None) -> None:
        self._kill_family()
        if error is None:
            self.on_disconnect()
        else:
            self.died(f"was lost: {error}")


class ForkServer:
    """A process that has imported what its children need, and forks one when it is asked to.

    It is started, and restarted, on demand. While children fail to start, each new one is put off
    for longer.
    """

    def __init__(self, loop: Loop, settings: Settings, role: Role, on_ready: OnReady) -> None:
        self._loop, self._settings, self._role, self._on_ready = loop, settings, role, on_ready
        assert isinstance(settings.cpus, tuple), "the daemon has chosen its CPUs by now"
        self.cpus = settings.cpus
        self._has_forked = False
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection[Exited] | None = None
        self.children: dict[int, Child] = {}
        self._ids = itertools.count()
        self._on_slots: dict[int, tuple[str, int]] = {}
        """The slot of each child that was forked for one, until its process is gone."""
        self.backoff = Backoff()

    @property
    def crash_looping(self) -> bool:
        """Whether children keep failing to start.

        This is false while none is wanted, since only a successful start resets the backoff.
        """
        return self.backoff.crash_looping and bool(self.children)

    def add(self, child: Child) -> int:
        """Fork a child once the backoff allows it, and return its id."""
        child_id = next(self._ids)
        self.children[child_id] = child
        self._loop.call_later(self.backoff.not_before - time.monotonic(), lambda: self._fork(child))
        return child_id

    def remove(self, child: Child) -> None:
        self.children.pop(child.id, None)

    def succeeded(self, ready: Ready) -> None:
        self.backoff.succeeded()
        self._on_ready(ready)
        self._has_forked = True

    def start(self) -> Connection[Exited]:
        """Start the process, unless it is up."""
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
                self._loop, near.dup(), EXITS, self._on_exit, self._on_end
            )
        return self._connection

    def close(self) -> None:
        """Kill every child, and give the process a moment to reap them."""
        for child in list(self.children.values()):
            child.kill()
        if self._connection is not None and self._process is not None:
            self._connection.close()
            try:
                self._process.wait(2 if self._has_forked else 0)
            except subprocess.TimeoutExpired:
                self._process.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)

    def _fork(self, child: Child, waited_s: float = 0.0) -> None:
        """Fork a child. That of a slot first waits for the last one to let go of the device."""
        if child.killed:
            return
        if child.slot in self._on_slots.values() and waited_s < _EXIT_PATIENCE_S:
            self._loop.call_later(_EXIT_POLL_S, lambda: self._fork(child, waited_s + _EXIT_POLL_S))
            return
        try:
            fork = Fork(child.id, child.label, child.priority, child.slot is not None)
            self.start().send(fork, child.connect(self._loop))
            if child.slot is not None:
                self._on_slots[child.id] = child.slot
        except OSError as error:
            self.backoff.failed(time.monotonic())
            child.died(f"could not be started: {error.strerror}")

    def _on_exit(self, exited: Exited, _: Fd | None) -> None:
        self._on_slots.pop(exited.child, None)
        if child := self.children.get(exited.child):
            if child.pid is None:
                self.backoff.failed(time.monotonic())
            child.died(_describe_exit(exited.code))

    def _on_end(self, _: TrilaneError | None) -> None:
        assert self._connection is not None and self._process is not None
        log.error("the fork server (pid %d) died, and its children with it", self._process.pid)
        self._connection.close()
        self._process.kill()
        self._reap(self._process)
        self._connection = self._process = None
        self._on_slots.clear()
        self.backoff.failed(time.monotonic())
        orphans = [child for child in self.children.values() if child.connection]
        for child in orphans:  # Or the first one's death could start a request on the second.
            child.on_disconnect()
        for child in orphans:
            child.died("died with its fork server")

    def _reap(self, process: subprocess.Popen[bytes]) -> None:
        if process.poll() is None:
            self._loop.call_later(0.05, lambda: self._reap(process))


class ForkServers:
    """The fork server of the compilers, and that of each lane. MID, HIGH and slots share one."""

    def __init__(self, loop: Loop, settings: Settings, on_ready: OnReady) -> None:
        self.compilers = ForkServer(loop, settings, "compilers", on_ready)
        self.compilers.start()  # This spares the first load a second of importing parsers.
        self.lanes = dict.fromkeys(Priority, ForkServer(loop, settings, "workers", on_ready))
        if settings.low_yields:
            self.lanes[Priority.LOW] = ForkServer(loop, settings, "yielding-workers", on_ready)
        self._all = {self.compilers, *self.lanes.values()}

    @property
    def crash_looping(self) -> bool:
        return any(fork_server.crash_looping for fork_server in self._all)

    def close(self) -> None:
        for fork_server in self._all:
            fork_server.close()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = Signals(-code).name if -code in set(Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (out of memory?)" if code == -signal.SIGKILL else "")
