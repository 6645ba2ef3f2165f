"""What the policy hears, and what it orders. Events are facts; actions are verbs.

Times are in seconds, on any one clock.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import astuple

from trilane.runtime.constraints import Priority, RequestStatus


class Request(Struct, gc=False):
    """``id`` is never used twice."""

    id: int
    client: int
    priority: Priority
    submitted_at: float = 0.0
    deadline: float = math.inf


class Timings(Struct, gc=False):
    """Where a request's time went."""

    queue_s: float = 0.0
    run_s: float = 0.0
    paused_s: float = 0.0
    preemptions: int = 0
    preemptions_caused: int = 0


class Submitted(Struct, gc=False):
    """A ``held`` request counts against the limits and can expire, but waits for ``Released``."""

    request: Request
    held: bool = False


class Released(Struct, gc=False):
    id: int


class Finished(Struct, gc=False):
    """The worker has let go of the request: it has the answer, or has obeyed ``Interrupt``."""

    id: int


class Failed(Struct, gc=False):
    """The request cannot be answered, and no worker is on it any more."""

    id: int


class Cancelled(Struct, gc=False):
    id: int


class ClientLeft(Struct, gc=False):
    client: int


class Ticked(Struct, gc=False):
    """Only time has passed."""


class Start(Struct, gc=False):
    id: int
    core: int


class Suspend(Struct, gc=False):
    id: int


class Resume(Struct, gc=False):
    id: int
    core: int


class Interrupt(Struct, gc=False):
    """Ask the worker to let go. It keeps its core until it has, or until ``Kill``."""

    id: int


class Kill(Struct, gc=False):
    id: int


class Report(Struct, gc=False):
    """Tell the caller the outcome. ``limit`` is the one that a rejected request met."""

    id: int
    status: RequestStatus
    limit: Literal["client", "total"] | None = None
    timings: Timings = field(default_factory=Timings)

    def __eq__(self, other: object) -> bool:
        """The account is a measurement, and no part of the decision."""
        return isinstance(other, Report) and astuple(self)[:3] == astuple(other)[:3]

    def __ne__(self, other: object) -> bool:
        return not self == other


News: TypeAlias = Released | Finished | Failed | Cancelled
"""Of one request that was submitted."""
Event: TypeAlias = Submitted | News | ClientLeft | Ticked
Action: TypeAlias = Start | Suspend | Resume | Interrupt | Kill | Report
