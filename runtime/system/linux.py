"""The system calls that Python lacks, or has only in some builds.

Builds made against an old C library, such as conda's, have no ``os.memfd_create`` or
``os.pidfd_open`` even where the kernel does.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import time
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)

_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_SCHED_SETATTR, _MEMBARRIER, _TGKILL = {"x86_64": (314, 324, 234), "aarch64": (274, 283, 131)}.get(
    os.uname().machine, (-1, -1, -1)
)

_MFD_CLOEXEC_ALLOW_SEALING = 0x3
_TFD_TIMER_ABSTIME = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_MEMBARRIER_GLOBAL_EXPEDITED = 1 << 1
_MEMBARRIER_REGISTER_GLOBAL_EXPEDITED = 1 << 2


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC_ALLOW_SEALING))


def protect(address: int, size: int, protection: int) -> None:
    """Set whether a range of pages can be read, written or executed."""
    _checked(_libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_PIDFD_OPEN, pid, 0))


def send_signal(pidfd: int, number: signal.Signals) -> None:
    """Signal exactly the process that the descriptor stands for, if it still lives."""
    with contextlib.suppress(ProcessLookupError):
        _checked(_libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, int(number), None, 0))


def threads_of(pid: int) -> list[int]:
    """Return the ids of a process's threads, or only ``pid`` if they cannot be listed."""
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return [pid]


def tasks_of(pid: int) -> list[int]:
    """Return the ids of the threads of a process, and of those of all its descendants."""
    tasks = threads_of(pid)
    for thread in tuple(tasks):
        with (
            contextlib.suppress(OSError),
            open(f"/proc/{pid}/task/{thread}/children", "rb") as file,
        ):
            for child in file.read().split():
                tasks += tasks_of(int(child))
    return tasks


def signal_threads(pid: int, pidfd: int, number: signal.Signals) -> None:
    """Signal a process and each of its threads.

    A signal for the process alone would wait until the one thread that it was given to runs.
    """
    threads = threads_of(pid)
    # Success shows that the process is still there, so the listed threads were not another's.
    if _libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, int(number), None, 0) == 0:
        for thread in threads:
            _libc.syscall(_TGKILL, pid, thread, int(number))


def trim_heap() -> None:
    """Give the C heap's free pages back to the system, where the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0))


def set_process_name(name: str) -> None:
    """Set what ``top`` and ``ps -e`` show: 15 bytes at most."""
    _checked(_libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0))


def yield_core() -> None:
    """Let another task run. Unlike ``os.sched_yield`` before 3.13, this releases the GIL."""
    _libc.sched_yield()


def timer_create() -> int:
    """Return a descriptor that is readable from the time that ``timer_set`` gave it."""
    return _checked(_libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))


def timer_set(fd: int, at: float | None) -> None:
    """Set a timer to a time on ``time.monotonic``'s clock, or stop it."""
    expiry = (0, 0) if at is None else divmod(int(at * 1e9) + 1, 10**9)
    _checked(_libc.timerfd_settime(fd, _TFD_TIMER_ABSTIME, struct.pack("4l", 0, 0, *expiry), None))


def wait_readable(fd: int, seconds: float) -> None:
    """Sleep until there is input or a signal, or for a time that is not rounded to milliseconds."""
    timeout = struct.pack("ll", *divmod(int(seconds * 1e9), 10**9))
    watched = ctypes.create_string_buffer(struct.pack("ihh", fd, select.POLLIN, 0))
    _libc.ppoll(watched, ctypes.c_ulong(1), timeout, None)


def request_slice(seconds: float) -> None:
    """Ask for a time slice for this thread and those that it starts.

    From Linux 6.12, a waking task with a shorter slice preempts one with a longer slice, while
    their shares of the CPU stay equal. Elsewhere the request has no effect.
    """
    policy, nice = os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)
    sched_attr = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, int(seconds * 1e9), 0, 0)
    _libc.syscall(_SCHED_SETATTR, 0, sched_attr, 0)


def accept_fences() -> None:
    """Make this process one that ``fence`` waits for."""
    _libc.syscall(_MEMBARRIER, _MEMBARRIER_REGISTER_GLOBAL_EXPEDITED, 0, 0)


def fence() -> None:
    """Return once every running process that accepts fences has entered the kernel.

    One that was sent SIGKILL beforehand therefore executes nothing afterwards, although its exit
    may take seconds. Where a sandbox forbids the call, the same holds a few microseconds later.
    """
    _libc.syscall(_MEMBARRIER, _MEMBARRIER_GLOBAL_EXPEDITED, 0, 0)


class Peer(NamedTuple):
    """Who is at the other end of a Unix socket, according to the kernel."""

    pid: int
    uid: int
    gid: int


def peer_of(sock: socket.socket) -> Peer:
    return Peer(*struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))
