"""What the broker remembers about clients, and about what belongs to them."""

from __future__ import annotations

import mmap
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.client import (
    ControlMessage,
    Failure,
    FileRange,
    Output,
    RequestMessage,
    Submit,
)
from trilane.runtime.protocol.worker import Compiled
from trilane.runtime.system.linux import Peer
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.connection import Connection
from trilane.scheduler.policy.events import Request
from trilane.scheduler.pool.backoff import Backoff


@dataclass(eq=False, slots=True)
class Client:
    """A client. The ids that it chooses are looked up only here, so it can name nobody else's."""

    id: int
    name: str
    token: bytes
    peer: Peer
    board: mmap.mmap
    ceiling: Priority
    connection: Connection[ControlMessage] = field(init=False)
    lines: dict[int, Connection[RequestMessage]] = field(default_factory=dict)
    segments: dict[int, Segment] = field(default_factory=dict)
    models: dict[int, ModelRef] = field(default_factory=dict)
    failed_loads: dict[int, Failure] = field(default_factory=dict)
    calls: dict[int, OpenRequest] = field(default_factory=dict)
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
    window: FileRange | None
    users: int = 0
    closed: bool = False


@dataclass(eq=False, slots=True)
class Model:
    """A model, under the name that it first came by."""

    id: int
    name: str
    refs: list[ModelRef] = field(default_factory=list)
    compiled: Compiled | None = None
    image: Fd | None = None
    size: int = 0  # of its file, and once it is compiled of its image
    failed_warm_ups: int = 0
    crashes: Backoff = field(default_factory=Backoff)  # of workers, while they prepared it
    last_crash: Failure | None = None  # of one that did no more than open it

    @property
    def warm(self) -> set[Priority]:
        return {level for ref in self.refs for level in ref.warm}

    @property
    def installed(self) -> bool:
        return any(ref.app is None for ref in self.refs)


@dataclass(eq=False, slots=True)
class ModelRef:
    """An app's claim on a model, or the operator's. It is released like a segment."""

    id: int
    app: Client | None
    name: str
    model: Model
    warm: tuple[Priority, ...] = ()
    users: int = 0
    closed: bool = False


class OpenRequest(Struct, eq=False):
    """An open request: what the client sent, what it refers to, and what the worker answered."""

    request: Request
    submit: Submit
    app: Client
    ref: ModelRef
    segments: Collection[Segment]
    outputs: tuple[Output, ...] = ()
    spill: Fd | None = None
    failure: Failure | None = None
