"""What the broker remembers about each client, and about what belongs to it."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.protocol.client import Message, Submit
from trilane.runtime.protocol.records import Failure, FileRange, Output
from trilane.runtime.protocol.tickets import Tickets
from trilane.runtime.protocol.worker import Compiled
from trilane.runtime.system.linux import Peer
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.connection import Connection

next_serial = itertools.count(1).__next__


@dataclass(eq=False, slots=True)
class Client:
    """A connected program.

    It chooses the ids of its segments, models and requests. They are looked up only here, so it
    cannot name another client's.
    """

    id: int
    name: str
    token: bytes
    peer: Peer
    status_table: mmap.mmap
    max_priority: Priority
    takes_later_types: bool = False
    takes_notes: bool = False
    takes_reloads: bool = False
    worker: int = 0
    """The id of the worker in whose process it is, if a Python model has opened it."""
    is_for_calls: bool = False
    """Whether it is that worker's own, for ``backend.model``. Such a client is no app."""
    lifeline: Connection[Message] = field(init=False)
    direct: dict[int, Connection[Message]] = field(default_factory=dict)
    segments: dict[int, Segment] = field(default_factory=dict)
    models: dict[int, ModelRef] = field(default_factory=dict)
    pins: set[int] = field(default_factory=set)
    """The ids of those that only keep a session on its version."""
    failed_loads: dict[int, Failure] = field(default_factory=dict)
    requests: dict[int, OpenRequest] = field(default_factory=dict)
    is_urgent: bool = False  # It has made a HIGH request.
    gone: bool = False
    at_fault: bool = False
    total_requests: int = 0
    attached_bytes: int = 0
    """The size of its segments, which is what its limit applies to."""
    allocated_bytes: int = 0
    freed_bytes: int = 0

    def hurry(self) -> None:
        """Have the broker read its direct connections ahead of others."""
        self.is_urgent = True
        for connection in self.direct.values():
            connection.hurry()


@dataclass(eq=False, slots=True)
class Segment:
    """Shared memory that a client has attached.

    It is released once it is closed and has no ``users``, which are open requests. It is freed
    once it has no ``holders``, which are the client's table and each worker that has it mapped.
    """

    id: int
    client: Client
    fd: Fd
    size: int  # This is 0 for an imported file, whose memory is not the daemon's.
    file_range: FileRange | None
    users: int = 0
    holders: int = 1
    closed: bool = False

    def drop_holder(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.client.freed_bytes += self.size


@dataclass(eq=False, slots=True)
class Model:
    """A model that the daemon holds. Its name is the one under which it was first loaded."""

    id: int
    name: str
    refs: list[ModelRef] = field(default_factory=list)
    compiled: Compiled | None = None
    image: Fd | None = None
    notes: Fd | None = None
    size: int = 0  # This is the size of its file, and once it is compiled that of its image.
    accelerator: str | None = None  # This is its device, if that is an accelerator.

    @property
    def installed(self) -> bool:
        return any(ref.client is None for ref in self.refs)


@dataclass(eq=False, slots=True)
class ModelRef:
    """A client's reference to a model, or with no ``client`` the operator's.

    It is released once it is closed and has no ``users``, which are open requests.
    """

    id: int
    client: Client | None
    name: str
    model: Model
    warm: tuple[Priority, ...] = ()
    max_cores: int | None = None
    held: dict[int, None] = field(default_factory=dict)
    """The requests that wait for its compilation, or behind those, the oldest first."""
    users: int = 0
    closed: bool = False
    pace: Pace | None = None
    cap_id: int | None = None
    """The id of another reference, if it shares that one's ``max_cores``."""
    serial: int = field(default_factory=next_serial)
    """The pool's name for it. A reload may give a client's ``id`` to a new reference."""
    until_warm: bool = False
    """Whether its client is to hear only once it is warm, or that it cannot be warmed."""
    max_batch: int = 1


class Pace(Struct, gc=False):
    """The last bundled request on a model: its inputs' types and shapes, its outputs, its time."""

    forms: list[tuple[str, tuple[int, ...]]]
    outputs: tuple[Output, ...]
    took_s: float


class Convoy(Struct, eq=False, gc=False):
    """The requests that follow a leader. It has ``tickets`` once a worker has been given it."""

    leader: int
    pace: Pace
    followers: list[OpenRequest]
    tickets: Tickets | None = None
    started_at: float = 0.0
    timer: int = -1


class OpenRequest(Struct, eq=False, gc=False):
    """What a client submitted, what that refers to, and what the worker answered.

    ``id`` is the broker's own. The client's id for the request is in ``submit``.
    """

    id: int
    submit: Submit
    client: Client
    ref: ModelRef
    segments: Collection[Segment]
    sent_at: float
    outputs: tuple[Output, ...] = ()
    spill: Fd | None = None
    needed_s: float = 0.0  # If it was passed over, this is how long those like it had taken.
    took_s: float = 0.0  # This is by the worker's clock.
    worker: int = 0
    borrowed: tuple[int, ...] = ()
    is_bundled: bool = False
    convoy: Convoy | None = None
    ahead_s: float = 0.0  # For a convoy's last request, this is how long those before it ran,
    later_s: float = 0.0  # and this how long after the first it was sent.
    parent: OpenRequest | None = None  # It has one if it is a call.
    depth: int = 0
    batch: OpenRequest | None = None
    members: dict[int, OpenRequest] | None = None  # It has them if it stands for a batch.

    @property
    def root(self) -> OpenRequest:
        """The app's request to which this one belongs."""
        return self.parent.root if self.parent else self

    @property
    def caller(self) -> str | None:
        return self.parent.ref.name if self.parent else None

    @property
    def batch_size(self) -> int:
        return len(self.members) if self.members else 1

    def trade_places(self, other: OpenRequest) -> None:
        """Exchange what was submitted with another request of the same convoy."""
        self.submit, other.submit = other.submit, self.submit
        self.segments, other.segments = other.segments, self.segments
        self.sent_at, other.sent_at = other.sent_at, self.sent_at
        for request in (self, other):
            self.client.requests[request.submit.request] = request

    def show(self, status: RequestStatus) -> None:
        """Write the status to the client's status table, which wakes nobody."""
        if self.members is not None:
            for member in self.members.values():
                member.show(status)
        elif self.submit.slot is not None:
            self.client.status_table[self.submit.slot] = status
