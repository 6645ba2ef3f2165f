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

from trilane.runtime.protocol.worker import Role
from trilane.runtime.system import linux

_WORKER_SLICE_S = 0.01
_COMPILER_NICENESS = 10
_AUTOGROUP_RETRY_S, _AUTOGROUP_TRIES = 0.03, 30


def make_session_yield() -> None:
    """Give this session's processes, together, the least weight against other sessions.

    Where the kernel groups tasks by session, their own niceness counts only within the group. It
    lets ordinary users change one group every 0.1 s, machine-wide, so this is done once, in the
    fork server, and not in each worker.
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


def configure_child(role: Role) -> None:
    """Set a new child's time slice, its scheduling priority and its out-of-memory score."""
    with contextlib.suppress(OSError):  # Some sandboxes forbid this, which costs only latency.
        linux.request_slice(_WORKER_SLICE_S)
        if role == "yielding-workers":
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        elif role == "compilers":
            os.nice(_COMPILER_NICENESS)
    with contextlib.suppress(OSError):  # If memory runs out, kill this child, not the broker.
        Path("/proc/self/oom_score_adj").write_text("500")
