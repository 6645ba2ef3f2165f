"""The state of one simulated worker process."""

import collections
from dataclasses import dataclass, field

from trilane import Priority
from trilane.scheduler.pool import events as pool


@dataclass
class Process:
    id: int
    lane: Priority
    slot: tuple[str, int] | None = None
    started: bool = False
    dead: bool = False
    terminated: bool = False
    pinned_to: int | None = None
    stopped: bool = False
    polls: bool = False
    task: pool.WorkerAction | None = None  # until its reply has been delivered
    task_s: float = 0.0  # on a core, since the task began or was interrupted
    interrupted: bool = False
    abandoned: bool = False
    hangs: bool = False  # Its run will reach no further checkpoint, once it is abandoned.
    has_computed: bool = False  # Its batch waits for the broker's word, or has had it.
    delivering: tuple[int, ...] | None = None
    cooperating: set[int] = field(default_factory=set)
    models: set[int] = field(default_factory=set)
    code: int | None = None  # the Python model that it has begun to load
    replies: collections.deque = field(default_factory=collections.deque)  # on their way

    @property
    def computes(self):
        return self.task is not None and not self.stopped
