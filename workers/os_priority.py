"""How the kernel is to schedule each kind of process. None of it needs privileges.

The broker's signals decide the order of requests. These settings decide how soon the broker and the
clients get a core while workers keep every core busy, which is what remains of an urgent request's
tail latency.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.worker import Fork, Role
from trilane.runtime.system import linux

_URGENT_SLICE_S, _SLICE_S = 0.01, 0.012
"""A HIGH worker's slice is the shorter, so that it preempts another worker when it wakes."""
_SLOT_SLICE_S = 0.001
"""A slot's worker has no core of its own. It needs one briefly, and its device idles until then."""
_COMPILER_NICENESS = {Priority.HIGH: 8, Priority.MID: 11, Priority.LOW: 15}
"""Even a HIGH compiler weighs only a sixth of a worker, so that requests seldom wait for it."""


def configure_fork_server(role: Role) -> None:
    """Keep forking from delaying requests. No child can be less nice than its fork server."""
    if role == "yielding-workers":  # The LOW workers share this session, since setting one is slow.
        linux.set_session_niceness(19)
    linux.move_to_background(0, _COMPILER_NICENESS[Priority.HIGH] if role == "compilers" else 0)


def configure_child(role: Role, fork: Fork, settings: Settings) -> None:
    """Give a new child a process group, its scheduling priority and its out-of-memory score."""
    yields, priority = role == "yielding-workers", fork.priority
    if role == "compilers" and priority is Priority.LOW and settings.low_yields:
        yields = True
        os.setsid()
        linux.set_session_niceness(19)
    else:
        os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # Some sandboxes forbid this, which costs only latency.
        if role == "compilers":
            os.nice(_COMPILER_NICENESS[priority] - _COMPILER_NICENESS[Priority.HIGH])
        else:
            linux.set_policy(0, os.SCHED_OTHER)
            slice_s = _URGENT_SLICE_S if priority is Priority.HIGH else _SLICE_S
            linux.request_slice(_SLOT_SLICE_S if fork.is_for_slot else slice_s)
        if yields:  # This counts within a cpu cgroup, where the session's weight does not.
            linux.set_policy(0, os.SCHED_IDLE)
    with contextlib.suppress(OSError):  # If memory runs out, kill this child, not the broker.
        Path("/proc/self/oom_score_adj").write_text("500")
