"""What the policy hears, and what it orders. Events are facts; actions are verbs.

Times are in seconds, on any one clock.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trilane.runtime.constraints import Priority, RequestStatus


@dataclass(slots=True)
class Request:
    """``id`` is never used twice."""

    id: int
    client: int
    priority: Priority
    submitted_at: float = 0.0
    deadline: float = math.inf


@dataclass(slots=True)
class Account:
    """Where a request's time went."""

    queue_s: float = 0.0
    run_s: float = 0.0
    paused_s: float = 0.0
    preemptions: int = 0
    preemptions_caused: int = 0


@dataclass(slots=True)
class Submitted:
    """A ``held`` request counts against the limits and can expire, but waits for ``Released``."""

    request: Request
    held: bool = False


@dataclass(slots=True)
class Released:
    id: int


@dataclass(slots=True)
class Finished:
    """The worker has let go of the request: it has the answer, or has obeyed ``Interrupt``."""

    id: int


@dataclass(slots=True)
class Failed:
    """The request cannot be answered, and no worker is on it any more."""

    id: int


@dataclass(slots=True)
class Cancelled:
    id: int


@dataclass(slots=True)
class ClientLeft:
    client: int


@dataclass(slots=True)
class Ticked:
    """Only time has passed."""


@dataclass(slots=True)
class Start:
    id: int
    core: int


@dataclass(slots=True)
class Suspend:
    id: int


@dataclass(slots=True)
class Resume:
    id: int
    core: int


@dataclass(slots=True)
class Interrupt:
    """Ask the worker to let go. It keeps its core until it has, or until ``Kill``."""

    id: int


@dataclass(slots=True)
class Kill:
    id: int


@dataclass(slots=True)
class Report:
    """Tell the caller the outcome. ``limit`` is the one that a rejected request met."""

    id: int
    status: RequestStatus
    limit: Literal["client", "total"] | None = None
    account: Account = field(default_factory=Account, compare=False)


News: TypeAlias = Released | Finished | Failed | Cancelled
"""Of one request that was submitted."""
Event: TypeAlias = Submitted | News | ClientLeft | Ticked
Action: TypeAlias = Start | Suspend | Resume | Interrupt | Kill | Report
