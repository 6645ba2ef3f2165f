"""What the broker remembers about clients, and about what belongs to them."""

from __future__ import annotations

import mmap
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.client import Failure, Order, Output, Submit, Upkeep, Window
from trilane.runtime.protocol.worker import Compiled
from trilane.runtime.system.linux import Peer
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.connection import Link
from trilane.scheduler.policy.events import Request
from trilane.scheduler.pool.backoff import Backoff


@dataclass(eq=False, slots=True)
class App:
    """A client. The ids that it chooses are looked up only here, so it can name nobody else's."""

    id: int
    name: str
    token: bytes
    peer: Peer
    board: mmap.mmap
    ceiling: Priority
    link: Link[Upkeep] = field(init=False)
    lines: dict[int, Link[Order]] = field(default_factory=dict)
    segments: dict[int, Segment] = field(default_factory=dict)
    models: dict[int, Hold] = field(default_factory=dict)
    failed_loads: dict[int, Failure] = field(default_factory=dict)
    calls: dict[int, Call] = field(default_factory=dict)
    gone: bool = False
    at_fault: bool = False
    total_requests: int = 0
    allocated_bytes: int = 0
    freed_bytes: int = 0


@dataclass(eq=False, slots=True)
class Segment:
    """Shared memory. It is released once it is closed and no open request uses it."""

    id: int
    fd: Fd
    size: int  # 0 for a window, which is the client's memory and not the daemon's
    window: Window | None
    users: int = 0
    closed: bool = False


@dataclass(eq=False, slots=True)
class Model:
    """A model, under the name that it first came by."""

    id: int
    name: str
    holds: list[Hold] = field(default_factory=list)
    compiled: Compiled | None = None
    image: Fd | None = None
    size: int = 0  # of its file, and once it is compiled of its image
    failed_warm_ups: int = 0
    crashes: Backoff = field(default_factory=Backoff)  # of workers, while they prepared it
    last_crash: Failure | None = None  # of one that did no more than open it

    @property
    def warm(self) -> set[Priority]:
        return {level for hold in self.holds for level in hold.warm}

    @property
    def installed(self) -> bool:
        return any(hold.app is None for hold in self.holds)


@dataclass(eq=False, slots=True)
class Hold:
    """An app's claim on a model, or the operator's. It is released like a segment."""

    id: int
    app: App | None
    name: str
    model: Model
    warm: tuple[Priority, ...] = ()
    users: int = 0
    closed: bool = False


class Call(Struct, eq=False):
    """An open request: what the client sent, what it refers to, and what the worker answered."""

    request: Request
    submit: Submit
    app: App
    hold: Hold
    segments: Collection[Segment]
    outputs: tuple[Output, ...] = ()
    spill: Fd | None = None
    failure: Failure | None = None
