"""The fork server: a process that imports everything once, and forks workers or compilers."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

from trilane.runtime.config.address import served_at
from trilane.runtime.config.settings import Settings
from trilane.runtime.protocol.channel import Channel, Incoming
from trilane.runtime.protocol.worker import COMMANDS, FORKS, TASKS, Exited, Fork, Ready, Role
from trilane.runtime.system import linux
from trilane.runtime.system.shm import Fd
from trilane.workers import os_priority, signals
from trilane.workers.backends.context import CONTEXT
from trilane.workers.backends.core import preload_compiler
from trilane.workers.backends.registry import Registry
from trilane.workers.execution.worker import Worker

_COULD_NOT_FORK = 71  # EX_OSERR
_Work: TypeAlias = Callable[[socket.socket, Fork], None]


def serve_forks(sock: socket.socket, settings: Settings, role: Role, cpus: Sequence[int]) -> None:
    """Fork when asked and report each exit, on ``cpus``, until the broker hangs up."""
    linux.set_process_name("trilane-tmpl")
    work = _preload(settings, role)
    linux.set_affinity(linux.threads_of(os.getpid()), cpus)
    os_priority.configure_fork_server(role)
    linux.trim_heap()
    gc.freeze()  # Otherwise each child's first collection would copy every shared page.
    server = _ForkServer(sock, settings, role, work)
    with contextlib.suppress(EOFError, ConnectionError):
        server.serve()
    server.end_children()


def _preload(settings: Settings, role: Role) -> _Work:
    """Import all that a child needs, and return the function that it runs on its socket."""
    sys.path += [os.path.expanduser(folder) for folder in settings.import_path]
    registry = Registry(settings.backend, settings.accelerator)

    def report_ready(broker: Channel[Incoming]) -> Channel[Incoming]:
        ready = Ready(os.getpid(), registry.accelerators)
        broker.send(ready, Fd(linux.pidfd_open(os.getpid())))
        return broker

    if role != "compilers":
        return lambda sock, fork: Worker(
            report_ready(Channel(sock, COMMANDS)), settings, registry, fork.is_for_slot
        ).serve()
    from trilane.workers.compilation import service

    preload_compiler()
    return lambda sock, _: service.Compiler(
        report_ready(Channel(sock, TASKS)), settings, registry
    ).serve()


class _ForkServer:
    """Forks a child for each ``Fork`` message, and sends ``Exited`` when one ends."""

    def __init__(
        self,
        sock: socket.socket,
        settings: Settings,
        role: Role,
        work: _Work,
    ) -> None:
        self._work = work
        self._broker = Channel(sock, FORKS)
        self._settings, self._role = settings, role
        self._children: dict[int, tuple[int, int]] = {}  # by pidfd: the broker's id and the pid
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def serve(self) -> NoReturn:
        while True:
            for fd, _ in self._poll.poll():
                if fd in self._children:
                    self._reap(fd)
                else:
                    self._fork(*self._broker.receive())

    def end_children(self) -> None:
        for pidfd in self._children:
            linux.send_signal(pidfd, signal.SIGKILL)
        for _, pid in self._children.values():
            os.waitpid(pid, 0)

    def _reap(self, pidfd: int) -> None:
        child, pid = self._children.pop(pidfd)
        self._poll.unregister(pidfd)
        os.close(pidfd)
        self._broker.send(Exited(child, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))

    def _fork(self, fork: Fork, far_end: Fd | None) -> None:
        assert far_end is not None
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            print(f"trilane: cannot fork: {error.strerror}", file=sys.stderr)
            self._broker.send(Exited(fork.child, _COULD_NOT_FORK))
            return
        if pid == 0:
            self._become_child(fork, far_end, parent)
        pidfd = linux.pidfd_open(pid)
        self._children[pidfd] = fork.child, pid
        self._poll.register(pidfd, select.POLLIN)

    def _become_child(self, fork: Fork, far_end: Fd, parent: int) -> NoReturn:
        """Drop the server's descriptors, do the child's work, and exit without any clean-up."""
        try:
            linux.die_with_parent()
            self._broker.socket.close()
            for pidfd in self._children:
                os.close(pidfd)
            if os.getppid() == parent:  # Otherwise it died before die_with_parent took effect.
                linux.set_process_name(f"trilane-{fork.label}")
                os_priority.configure_child(self._role, fork, self._settings)
                linux.kill_group_at_exit()
                signals.restore_in_forks()
                linux.accept_fences()
                if self._role != "compilers":
                    address = served_at(self._settings.address, self._settings.group)
                    CONTEXT.daemon = address, fork.priority
                self._work(socket.socket(fileno=far_end.number), fork)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
