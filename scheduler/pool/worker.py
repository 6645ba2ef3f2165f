"""A worker as the pool sees it: its states, the transitions between them, and its core."""

from __future__ import annotations

import enum

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.worker import DropModel
from trilane.scheduler.policy.events import Request
from trilane.scheduler.pool import events
from trilane.scheduler.pool.events import Disconnected, Done, Interrupt, Load, Loaded, Ready, Run
from trilane.scheduler.pool.models import Group, Model


class State(enum.StrEnum):
    """What a worker's process is doing. docs/architecture.md describes each state."""

    STARTING = enum.auto()
    IDLE = enum.auto()
    LOADING = enum.auto()
    TRIAL = enum.auto()
    ENDING_TRIAL = enum.auto()
    RUNNING = enum.auto()
    ABANDONED = enum.auto()
    DISCONNECTED = enum.auto()
    DEAD = enum.auto()


STARTING, IDLE, LOADING, TRIAL, ENDING_TRIAL, RUNNING, ABANDONED, DISCONNECTED, DEAD = State

TRANSITIONS: dict[State, dict[type, State]] = {
    STARTING: {Ready: IDLE},
    IDLE: {Load: LOADING, events.Trial: TRIAL, Run: RUNNING, Disconnected: DISCONNECTED},
    LOADING: {Loaded: IDLE},
    TRIAL: {Done: IDLE, Interrupt: ENDING_TRIAL},
    ENDING_TRIAL: {Done: IDLE},
    RUNNING: {Done: IDLE, Interrupt: RUNNING, events.Abandon: ABANDONED},
    ABANDONED: {Done: IDLE},
    DISCONNECTED: {},
}
"""The state that follows each action or event. From every state, ``Terminate`` leads to DEAD."""
for _exits in TRANSITIONS.values():
    _exits[events.Terminate] = DEAD

_BUSY = frozenset({LOADING, TRIAL, ENDING_TRIAL, RUNNING, ABANDONED})


class Worker:
    """One worker process. Its methods append the actions that they call for to ``actions``.

    ``state`` says what the process is doing, ``request`` whom it is for, and ``core`` where. A
    request may be assigned in any state, but the process hears of it only in ``Run``. Until then
    the request can end, or move to another worker, without costing this one its life.
    """

    def __init__(self, worker_id: int, lane: Priority, actions: list[events.Action]) -> None:
        self.id, self.lane, self._actions = worker_id, lane, actions
        self.state = STARTING
        self.since = 0.0
        """When it entered its state, plus its time suspended: ``now - since`` is time on a core."""
        self.request: Request | None = None
        self.waits = False
        """Whether its request waits for its calls or its reader, and so has no use for a core."""
        self.preparing: Model | None = None
        """The model of its load, its trial run or its abandoned run."""
        self.cooperating: set[int] = set()
        """The Python models that have reached a checkpoint here."""
        self.loaded_for = 0
        """The last request that had it load a model, and so took the place of a trial run."""
        self.models: dict[int, Model] = {}
        self._group: Group | None = None
        self.core: int | None = None
        """The core that its request holds, or that it has on loan."""
        self.pinned_to: int | None = None
        self.suspended_at: float | None = None
        self.polls = False

    @property
    def is_unused(self) -> bool:
        return self.request is None and self.state is IDLE

    @property
    def is_busy(self) -> bool:
        return self.state in _BUSY

    @property
    def could_resume(self) -> bool:
        """Whether it is suspended, and lacks nothing but a core."""
        return self.suspended_at is not None and not self.waits

    @property
    def group(self) -> Group | None:
        """The group of the models that it takes. It is *blank* while it has none."""
        return self._group if self.models or self.preparing else None

    def order(self, action: events.WorkerAction, now: float) -> None:
        """Move to the state that follows an action. One that the table lacks is a bug."""
        self.state, self.since = TRANSITIONS[self.state][type(action)], now
        self._actions.append(action)

    def hear(self, event: events.WorkerEvent, now: float) -> bool:
        """Move to the state that follows an event, and return whether the table has one."""
        state = TRANSITIONS[self.state].get(type(event))
        if state is not None:
            self.state, self.since = state, now
        return state is not None

    def load(self, model: Model, now: float) -> None:
        if self.group is None:
            self._group = model.group
        self.preparing = model
        self.order(Load(self.id, model.id), now)

    def drop(self, model: Model, now: float) -> None:
        del self.models[model.id]
        self.cooperating.discard(model.id)
        self._actions.append(events.Send(self.id, DropModel(model.id)))
        if self.state is IDLE:
            self.since = now

    def regroup(self, now: float) -> bool:
        """Follow a lone model to its new group, or drop those that have left this one.

        Returns whether that is done. A model that is about to be run or prepared has to wait.
        """
        held = {*self.models.values(), *filter(None, [self.preparing])}
        if len(held) == 1:
            self._group = held.pop().group
        needed = self.request.model if self.request and self.state is not RUNNING else None
        strangers = [model for model in held if model.group != self._group]
        movable = [m for m in strangers if m is not self.preparing and m.id != needed]
        for model in movable:
            self.drop(model, now)
        return movable == strangers

    def place(self, core: int | None, now: float) -> None:
        """Give the worker a core, or take its core away, and make the process match.

        A busy worker without a core is suspended. An idle one never is, since it has to unmap
        what it is told to. So call this after each reply too: the worker may have replied just
        before SIGSTOP arrived, and must then be continued.
        """
        self.core = core
        if core is None and self.state in _BUSY:
            if self.suspended_at is None:
                self.suspended_at = now
                self._actions.append(events.Stop(self.id))
            return
        if core is not None and core != self.pinned_to and self.state is not STARTING:
            self.pinned_to = core
            self._actions.append(events.Pin(self.id, core))
        if self.suspended_at is not None and self.state is not DEAD:
            self.since += now - max(self.suspended_at, self.since)
            self.suspended_at = None
            self._actions.append(events.Continue(self.id))


class SlotWorker(Worker):
    """The worker of an accelerator's slot. It takes any priority, and never has a core."""

    def __init__(self, worker_id: int, slot: int, actions: list[events.Action]) -> None:
        super().__init__(worker_id, Priority.HIGH, actions)
        self.slot = slot
        self.tried: set[int] = set()
        """The models that have had a run here."""

    @property
    def is_warming(self) -> bool:
        return self.state in (STARTING, LOADING, TRIAL, ENDING_TRIAL)

    def is_warm(self, model: Model) -> bool:
        return model.id in self.models and (model.id in self.tried or model.trial_failed)

    def serves_others(self, model: Model) -> bool:
        return len(self.models) > (model.id in self.models)

    def drop(self, model: Model, now: float) -> None:
        super().drop(model, now)
        self.tried.discard(model.id)
