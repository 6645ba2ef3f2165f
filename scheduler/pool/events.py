"""The pool's events, which are facts, and its actions, which are verbs.

Workers, models and requests appear by their ids, none of which is ever used twice.
"""

from __future__ import annotations

from typing import TypeAlias

from msgspec import Struct

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.records import Failure
from trilane.runtime.protocol.worker import DropModel, Poll
from trilane.scheduler.policy import events as policy

Reference: TypeAlias = int
"""The serial number of a client's or the operator's reference to a model."""


class Event(Struct, gc=False):
    """Something that happened to a worker or to a model."""


class WorkerEvent(Event):
    """Something that a worker did. It may arrive after the pool has killed that worker."""

    worker: int


class Ready(WorkerEvent):
    """The process has started."""


class Loaded(WorkerEvent):
    """The worker has loaded its model, or has failed to."""

    failure: Failure | None = None


class Done(WorkerEvent):
    """The worker has ended its request or its trial run, perhaps because it was interrupted."""

    failure: Failure | None = None
    is_spent: bool = False  # The failure has left it unfit for more work.
    delivered: frozenset[int] = frozenset()  # These members of a batch have their outputs.


class Wished(WorkerEvent):
    """The worker's request could use so many cores."""

    cores: int


class Cooperated(WorkerEvent):
    """A Python model has reached a checkpoint in this worker, so it can end a run by itself."""

    model: int


class Disconnected(WorkerEvent):
    """The worker's socket has closed. ``Died`` follows, once the cause is known."""


class Died(WorkerEvent):
    """The process has ended. ``crash_looping`` says that new ones keep failing to start."""

    cause: str
    crash_looping: bool = False


class Blocked(Event):
    """These workers, and no others, have a core but are asleep, as when they wait for a lock."""

    workers: frozenset[int]


class AcceleratorFound(Event):
    """The daemon has this accelerator. This comes once, before any model on it."""

    name: str
    slots: int


class WarmUpWanted(Event):
    """A client wants a model kept warm in these lanes. ``Announce`` will answer.

    It comes before any request on that model, even if there are no lanes. That of a reload, or
    with ``until_warm``, ``is_awaited``: it may share a busy core, and waits for a core a while.
    """

    reference: Reference
    model: int
    lanes: tuple[Priority, ...]
    device: str
    is_awaited: bool = False


class ReferenceReleased(Event):
    """A client has stopped using a model, and no longer wants it warm."""

    reference: Reference


class ModelUnloaded(Event):
    """The model's last reference has been released."""

    model: int


class Announce(Struct, gc=False):
    """Let the client's ``load`` return: its model is warm, or no core is free to warm it.

    Only an awaited warm-up says which: it has a ``failure`` to load, ``is_cold``, or is done. On an
    accelerator, any warm-up has the ``failure``.
    """

    reference: Reference
    failure: Failure | None = None
    is_cold: bool = False


class WorkerAction(Struct, gc=False):
    """Something to do to a worker's process."""

    worker: int


class Spawn(WorkerAction):
    """Start the process. ``Ready`` or ``Died`` will answer."""

    lane: Priority
    slot: tuple[str, int] | None = None  # It serves this slot of an accelerator, at any priority.


class Terminate(WorkerAction):
    """Kill the process if it is alive, and forget it. It touches no client's memory after this."""


class Pin(WorkerAction):
    core: int


class Stop(WorkerAction):
    """Suspend the process, with SIGSTOP."""


class Continue(WorkerAction):
    """Resume the process, with SIGCONT."""


class Load(WorkerAction):
    """Have the worker load a model. ``Loaded`` will answer."""

    model: int


class Trial(WorkerAction):
    """Have the worker run a model on zeros. ``Done`` will answer."""

    model: int


class Run(WorkerAction):
    """Have the worker run a request. ``Done`` will answer."""

    request: int
    wish: int = 1  # This is how many cores the last request like it could use.


class Interrupt(WorkerAction):
    """Ask the worker to end its request or its trial run at the next checkpoint."""


class Abandon(WorkerAction):
    """Interrupt a request whose outcome cannot wait. It writes to no client's memory after this.

    ``Done`` will answer, or ``Died`` if that could be ensured only by killing the process.
    """


class Send(WorkerAction):
    """Send a command that has no answer, and leaves the worker in its state."""

    command: DropModel | Poll


Action: TypeAlias = WorkerAction | Announce | policy.Action
"""The dispatcher puts the policy's decisions among the pool's actions, for the broker to see."""
