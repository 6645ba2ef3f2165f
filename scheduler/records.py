"""What the broker remembers about clients, and about what belongs to them."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, field

from trilane.runtime.constraints import Priority
from trilane.runtime.linux import Peer
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import Failure, Order, Output, Submit, Upkeep
from trilane.runtime.worker_protocol import Compiled
from trilane.scheduler.events import Request
from trilane.scheduler.link import Link


@dataclass(eq=False, slots=True)
class App:
    """A client. The ids that it chooses are looked up only here, so it can name nobody else's."""

    id: int
    name: str
    token: bytes
    peer: Peer
    board: mmap.mmap
    link: Link[Upkeep] = field(init=False)
    lines: dict[int, Link[Order]] = field(default_factory=dict)
    segments: dict[int, Segment] = field(default_factory=dict)
    models: dict[int, Model] = field(default_factory=dict)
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
    size: int
    users: int = 0
    closed: bool = False


@dataclass(eq=False, slots=True)
class Model:
    """A model, released like a segment. ``id`` is the daemon's, ``client_id`` its owner's."""

    id: int
    client_id: int
    app: App
    name: str
    warm: tuple[Priority, ...]
    compiled: Compiled | None = None
    image: Fd | None = None
    size: int = 0  # of its file, and once it is compiled of its image
    failed_warm_ups: int = 0
    users: int = 0
    closed: bool = False


@dataclass(eq=False, slots=True)
class Call:
    """An open request: what the client sent, what it refers to, and what the worker answered."""

    request: Request
    submit: Submit
    app: App
    model: Model
    segments: list[Segment]
    outputs: tuple[Output, ...] = ()
    spill: Fd | None = None
    failure: Failure | None = None
