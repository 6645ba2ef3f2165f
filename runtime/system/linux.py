"""The system calls that Python lacks, or has only in some builds.

Builds made against an old C library, such as conda's, have no ``os.memfd_create`` or
``os.pidfd_open`` even where the kernel does.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_mmap = _libc["mmap"]
_mmap.restype = ctypes.c_void_p

_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_SCHED_SETATTR, _MEMBARRIER, _TGKILL = {"x86_64": (314, 324, 234), "aarch64": (274, 283, 131)}.get(
    os.uname().machine, (-1, -1, -1)
)

FUTEX = {"x86_64": 202, "aarch64": 98}.get(os.uname().machine, -1)
FUTEX_WAIT, FUTEX_WAKE = 128, 129
"""The number of the call ``futex``, and of its operations within one process."""

_MFD_CLOEXEC_ALLOW_SEALING = 0x3
_MAP_FIXED = 0x10
_TFD_TIMER_ABSTIME = 1
_PIDFD_SIGNAL_PROCESS_GROUP = 1 << 2
_SCHED_FLAG_RESET_ON_FORK = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MEMBARRIER_GLOBAL_EXPEDITED = 1 << 1
_MEMBARRIER_REGISTER_GLOBAL_EXPEDITED = 1 << 2

_AUTOGROUP_RETRY_S, _AUTOGROUP_TRIES = 0.03, 30
_BACKGROUND_SLICE_S = 0.015
"""This is longer than any worker's slice, so that a worker that wakes takes the core at once."""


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


def map_over(address: int, size: int, fd: int) -> None:
    """Replace a range of pages with a shared and writable mapping of a file."""
    place, length = ctypes.c_void_p(address), ctypes.c_size_t(size)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _checked(-(_mmap(place, length, protection, flags, fd, ctypes.c_long(0)) != address))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_PIDFD_OPEN, pid, 0))


def send_signal(pidfd: int, number: signal.Signals) -> None:
    """Signal exactly the process that the descriptor stands for, if it still lives."""
    with contextlib.suppress(ProcessLookupError):
        _checked(_libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, int(number), None, 0))


def signal_group(pid: int, pidfd: int, number: signal.Signals) -> bool:
    """Signal the process group that a process leads, and return whether it was still there."""
    if _signals_groups():
        flags = _PIDFD_SIGNAL_PROCESS_GROUP
        return not _libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, int(number), None, flags)
    # While the leader is there, the id of its group cannot have gone to another.
    return not (_libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, 0, None, 0) or _libc.killpg(pid, number))


@functools.cache
def _signals_groups() -> bool:
    """Whether a pidfd can stand for a group, as from Linux 6.9. Flags are checked before it is."""
    _libc.syscall(_PIDFD_SEND_SIGNAL, -1, 0, None, _PIDFD_SIGNAL_PROCESS_GROUP)
    return ctypes.get_errno() == errno.EBADF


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
    """Signal the group that a process leads, and each thread of that process.

    A signal for the process alone would wait until the one thread that it was given to runs.
    """
    threads = threads_of(pid)
    # Success shows that the pid is still in use, so the listed threads were not another's.
    if signal_group(pid, pidfd, number):
        for thread in threads:
            _libc.syscall(_TGKILL, pid, thread, int(number))


def trim_heap() -> None:
    """Give the C heap's free pages back to the system, where the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_heap() -> None:
    """Have malloc keep what is freed until ``trim_heap``, where the C library can be told to.

    By default it gives large blocks back at once, and their pages then fault again for the next.
    """
    if hasattr(_libc, "mallopt"):
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            _libc.mallopt(option, value)


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0))


def kill_group_at_exit() -> None:
    """Have the kernel kill the group that this process leads when it ends, however it ends.

    The process keeps both ends of a pipe. Whichever is closed first, the other then signals its
    owner, which is the group. A forked child gives up its copies, or they would keep it open.
    """
    ends = list(os.pipe())
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close_copies() -> None:
        while ends:
            os.close(ends.pop())

    os.register_at_fork(after_in_child=close_copies)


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


def set_affinity(threads: Iterable[int], cpus: Collection[int]) -> None:
    for thread in threads:
        with contextlib.suppress(OSError):  # It has just ended, or the CPUs went offline.
            os.sched_setaffinity(thread, cpus)


def function_address(name: str) -> int:
    """Return the address of one of the C library's functions, for machine code to call."""
    return ctypes.cast(_libc[name], ctypes.c_void_p).value or 0


def start_thread(name: str, function: int, argument: int, stack_bytes: int) -> int:
    """Start a thread at the address of a C function, and return its id.

    Python knows nothing of that thread, and it takes no signals.
    """
    handle, attributes = ctypes.c_ulong(), (ctypes.c_long * 16)()
    _libc.pthread_attr_init(attributes)
    _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes))
    pointers = ctypes.c_void_p(function), ctypes.c_void_p(argument)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if code := _libc.pthread_create(ctypes.byref(handle), attributes, *pointers):
            raise OSError(code, os.strerror(code))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        _libc.pthread_attr_destroy(attributes)
    _libc.pthread_setname_np(handle, name.encode())
    return ~(time.pthread_getcpuclockid(handle.value) >> 3)  # The kernel's clock ids hold it.


def current_cpu() -> int:
    return int(_libc.sched_getcpu())


def futex_waker(address: int) -> Callable[[], object]:
    """Return a function that wakes a thread that waits on the 32-bit word at an address."""
    return functools.partial(_libc.syscall, FUTEX, ctypes.c_void_p(address), FUTEX_WAKE, 1)


def futex_wait(address: int, value: int, seconds: float) -> None:
    """Sleep until woken, for at most so long, unless the 32-bit word has another value."""
    timeout = struct.pack("2l", *divmod(int(seconds * 1e9), 10**9))
    _libc.syscall(FUTEX, ctypes.c_void_p(address), FUTEX_WAIT, ctypes.c_uint32(value), timeout)


def set_policy(thread: int, policy: int) -> None:
    """Give a thread a scheduling policy that is not real-time. Only root may leave SCHED_IDLE."""
    present = os.sched_getscheduler(thread)
    kept = present & os.SCHED_RESET_ON_FORK  # Only root may clear this flag.
    if present != policy | kept:
        os.sched_setscheduler(thread, policy | kept, os.sched_param(0))


def request_slice(seconds: float, thread: int = 0) -> None:
    """Ask for a time slice for a thread, by default this one, and for those that it starts.

    From Linux 6.12, a waking task with a shorter slice preempts one with a longer slice, while
    their shares of the CPU stay equal. Elsewhere the request has no effect.
    """
    policy, nice = os.sched_getscheduler(thread), os.getpriority(os.PRIO_PROCESS, thread)
    flags = _SCHED_FLAG_RESET_ON_FORK if policy & os.SCHED_RESET_ON_FORK else 0
    policy &= ~os.SCHED_RESET_ON_FORK
    sched_attr = struct.pack("IIQiIQQQ", 48, policy, flags, nice, 0, int(seconds * 1e9), 0, 0)
    _libc.syscall(_SCHED_SETATTR, thread, sched_attr, 0)


def move_to_background(thread: int, niceness: int = 0) -> None:
    """Add to a thread's niceness, and let workers preempt it while it preempts nobody."""
    with contextlib.suppress(OSError):  # It has just ended, or a sandbox forbids this.
        os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + niceness)
        if os.sched_getscheduler(thread) != os.SCHED_IDLE:
            set_policy(thread, os.SCHED_BATCH)
        request_slice(_BACKGROUND_SLICE_S, thread)


def set_session_niceness(niceness: int) -> None:
    """Set the weight that this session's processes have, together, against other sessions.

    Where the kernel groups tasks by session, their own niceness counts only within the group. It
    lets ordinary users change one group every 0.1 s, machine-wide, so this may wait.
    """
    for _ in range(_AUTOGROUP_TRIES):
        try:
            Path("/proc/self/autogroup").write_text(str(niceness))
        except BlockingIOError:
            time.sleep(_AUTOGROUP_RETRY_S)
        except OSError:
            return  # This kernel does not group tasks by session.
        else:
            return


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


def peer_of(sock: socket.socket) -> Peer:
    return Peer(*struct.unpack("iI4x", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))
