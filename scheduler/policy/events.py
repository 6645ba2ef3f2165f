"""The policy's events, which are facts, and its actions, which are verbs.

Times are in seconds, on any one clock.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Literal, TypeAlias

from msgspec import Struct, field

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.protocol.records import Failure, Input


class Cap(Struct, frozen=True, gc=False):
    """The most cores that the requests on one reference to a model may hold at once."""

    client: int
    reference: int
    cores: int


class Rows(Struct, gc=False):
    """A request's ``count`` of rows, the ``most`` that its batch may have, and each row's form."""

    count: int
    most: int
    form: Hashable


class Request(Struct, gc=False):
    """What the policy and the pool know of a request. Ids grow with time, and are never reused.

    A client's request has an even id. A batch has the odd one after that of its first member.
    """

    id: int
    client: int
    priority: Priority
    submitted_at: float = 0.0
    deadline: float = math.inf
    model: int = 0
    model_name: str = ""
    inputs: tuple[Input, ...] = ()
    cap: Cap | None = None
    is_burst: bool = False
    followers: int = 0
    """How many further requests it stands for, as a convoy. They count against the limits."""
    parent: int = 0
    """If it is a *call*, this is the request that made it, and that waits for it without a core."""
    depth: int = 0
    accelerator: str | None = None
    rows: Rows | None = None  # It has them if it may be joined with others.
    is_batch: bool = False


class Timings(Struct, gc=False):
    """Where a request's time went."""

    queue_s: float = 0.0
    run_s: float = 0.0
    paused_s: float = 0.0
    preemptions: int = 0
    preemptions_caused: int = 0
    helper_s: float = 0.0  # This is the sum over the cores that it borrowed.
    cores: int = 1  # This is the most that it held at once, and 0 on an accelerator.
    waiting_s: float = 0.0  # It waited so long for its calls or its reader.
    batch_size: int = 1  # So many requests shared its run, and the time of that.

    def as_reported(self, cpus_per_core: int) -> tuple[float, float, float, int, int, int]:
        """Return the last fields of an ``Outcome``. To its caller, a request that waits runs."""
        run_ms = (self.run_s + self.waiting_s) * 1000
        cpus = self.cores * cpus_per_core
        paused_ms = self.paused_s * 1000
        return self.queue_s * 1000, run_ms, paused_ms, self.preemptions, cpus, self.batch_size


class Submitted(Struct, gc=False):
    """A request has arrived.

    One that is ``held`` counts against the limits and can expire, but waits for ``Compiled``.
    """

    request: Request
    held: bool = False


class RequestEvent(Struct, gc=False):
    """Something that happened to a request. It may arrive after that request has ended."""

    id: int


class Compiled(RequestEvent):
    """A held request's model is ready. Its id changes if the daemon had an equal one already."""

    model: int = 0
    accelerator: str | None = None


class Wished(RequestEvent):
    """A request that has started could use so many cores, its own included."""

    cores: int = 1


class Disbanded(RequestEvent):
    """A convoy is a single request from here on. Its followers have ended, or are submitted."""


class ReaderReady(RequestEvent):
    """A generator's reader has room for another result, which is due by a new deadline."""

    deadline: float = math.inf


class ReaderBehind(RequestEvent):
    """A generator's reader has no room. It has no core and no deadline until ``ReaderReady``."""


class Computed(RequestEvent):
    """A batch has the outputs of so many members. Its worker writes none before ``Deliver``."""

    size: int = 1
    left_out: dict[int, int] = field(default_factory=dict)
    """The true rows of the members for which there was no room. They may join another batch."""


class Finished(RequestEvent):
    """The worker is done with the request: it has written the outputs, or was interrupted.

    Of a batch, only the members that were ``delivered`` have their outputs.
    """

    delivered: frozenset[int] = frozenset()


class Failed(RequestEvent):
    """The request cannot be answered, and no worker is running it."""

    failure: Failure | None = None
    is_crash: bool = False  # Its worker died, for which one member of a batch may be to blame.


class Cancelled(RequestEvent):
    """The client no longer wants the request."""


class ClientLeft(Struct, gc=False):
    """A client has disconnected, which cancels all of its requests."""

    client: int


class Crowded(Struct, gc=False):
    """Other programs are keeping these cores busy, and no others."""

    cores: frozenset[int]


class LoansChanged(Struct, gc=False):
    """The pool may have borrowed cores, those of helpers included, or given some back."""


class SlotsFreed(Struct, gc=False):
    """The pool has made slots of an accelerator free, or has opened them to lower requests."""


class Ticked(Struct, gc=False):
    """Only time has passed."""


class Action(Struct, gc=False):
    """A decision about a request."""

    id: int


class Start(Action):
    core: int
    request: Request


class StartOnSlot(Action):
    """Start a request on its accelerator, where it is never suspended."""

    slot: int
    request: Request


class Join(Action):
    """Make a batch of these requests. It starts next, and stands for them until its ``Report``."""

    members: tuple[int, ...]


class Deliver(Action):
    """Have a batch's worker write the outputs of these members, which are all that are left."""

    members: tuple[int, ...]


class Requeue(Action):
    """A member's batch has ended without its outputs. It is queued again."""


class Suspend(Action):
    """Take the request's core away, until ``Resume``."""


class Wait(Action):
    """The request waits for its calls or its reader. It has no core until ``Resume``."""


class Wake(Action):
    """The request has stopped waiting, and is as if suspended."""


class Resume(Action):
    core: int


class Move(Action):
    """Have a running request go on on another core."""

    core: int


class Lend(Action):
    """Let a running request's helpers have these cores, and no others."""

    cores: tuple[int, ...]


class PassOver(Action):
    """Let others go first, since the request cannot finish. Those like it took ``took_s``."""

    took_s: float


class Defer(Action):
    """Let others go first, since too many requests of its model wait for their calls."""


class Interrupt(Action):
    """Ask the request's worker to end it. It keeps its core until it has, or until ``Kill``."""


class Kill(Action):
    """End the request at once, even if that costs its worker."""


class Report(Action):
    """Tell the caller the outcome. ``limit`` is the one that a rejected request met."""

    status: RequestStatus
    limit: Literal["client", "total"] | None = None
    timings: Timings = field(default_factory=Timings)
    failure: Failure | None = None


_Change: TypeAlias = Crowded | LoansChanged | SlotsFreed | Ticked
Event: TypeAlias = Submitted | RequestEvent | ClientLeft | _Change
