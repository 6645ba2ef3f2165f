"""How the kernel is to schedule each kind of process. None of it needs privileges.

The broker's signals decide the order of requests. These settings decide how soon the broker and the
clients get a core while workers keep every core busy, which is what remains of an urgent request's
tail latency.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.worker import Role
from trilane.runtime.system import linux

_URGENT_SLICE_S, _SLICE_S = 0.01, 0.012
"""A HIGH worker's slice is the shorter, so that it preempts another worker when it wakes."""
_COMPILER_NICENESS = {Priority.HIGH: 8, Priority.MID: 11, Priority.LOW: 15}
"""Even a HIGH compiler weighs only a sixth of a worker, so that requests seldom wait for it."""
_AUTOGROUP_RETRY_S, _AUTOGROUP_TRIES = 0.03, 30


def configure_fork_server(role: Role) -> None:
    """Keep forking from delaying requests. No child can be less nice than its fork server."""
    if role == "yielding-workers":
        _make_session_yield()
    linux.move_to_background(0, _COMPILER_NICENESS[Priority.HIGH] if role == "compilers" else 0)


def configure_child(role: Role, priority: Priority, settings: Settings) -> None:
    """Give a new child a process group, its scheduling priority and its out-of-memory score."""
    yields = role == "yielding-workers"
    if role == "compilers" and priority is Priority.LOW and settings.low_yields:
        yields = True
        os.setsid()
        _make_session_yield()
    else:
        os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # Some sandboxes forbid this, which costs only latency.
        if role == "compilers":
            os.nice(_COMPILER_NICENESS[priority] - _COMPILER_NICENESS[Priority.HIGH])
        else:
            linux.set_policy(0, os.SCHED_OTHER)
            linux.request_slice(_URGENT_SLICE_S if priority is Priority.HIGH else _SLICE_S)
        if yields:  # This counts within a cpu cgroup, where the session's weight does not.
            linux.set_policy(0, os.SCHED_IDLE)
    with contextlib.suppress(OSError):  # If memory runs out, kill this child, not the broker.
        Path("/proc/self/oom_score_adj").write_text("500")


def _make_session_yield() -> None:
    """Give this session's processes, together, the least weight against other sessions.

    Where the kernel groups tasks by session, their own niceness counts only within the group. It
    lets ordinary users change one group every 0.1 s, machine-wide, so the LOW workers share the
    session of their fork server.
    """
    for _ in range(_AUTOGROUP_TRIES):
        try:
            Path("/proc/self/autogroup").write_text("19")
        except BlockingIOError:
            time.sleep(_AUTOGROUP_RETRY_S)
        except OSError:
            return  # This kernel does not group tasks by session.
        else:
            return
