"""The broker's handle on one worker process."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.worker import (
    INTERRUPT_SIGNAL,
    DropModel,
    DropSegment,
    Interrupt,
    Poll,
    Prepare,
    Reply,
    Run,
    Share,
    TrimModel,
)
from trilane.runtime.system import linux
from trilane.runtime.system.shm import Fd
from trilane.scheduler.processes.children import Child, ForkServer
from trilane.scheduler.state import Model, OpenRequest

_preparation_tickets = itertools.count(-1, -1)  # a run's ticket is its request's id, from 1 up


class Worker:
    """A call may be assigned at any time, but is sent only once the worker has its model open.

    Until then the process knows nothing of the call, which can end without costing it its life.
    """

    def __init__(
        self,
        fork_server: ForkServer,
        lane: Priority,
        cpus: Mapping[int, Sequence[int]],
        on_reply: Callable[[Worker, Reply, Fd | None], None],
        on_death: Callable[[Worker, str], None],
    ) -> None:
        self.lane = lane
        self._cpus = cpus
        label = lane.name.lower()
        self.child = Child(fork_server, label, partial(on_reply, self), partial(on_death, self))
        self.call: OpenRequest | None = None
        self.call_sent = False
        self.preparing: Model | None = None
        self.on_trial = False  # the preparation includes a trial run
        self.models: set[int] = set()
        self.core: int | None = None
        self.paused = False
        self.polls = False
        self.pinned_to: int | None = None
        self._stopped = False
        self._segments: set[tuple[int, int]] = set()
        self._ticket = 0
        self._trimmed_at: dict[int, int] = {}

    @property
    def ready(self) -> bool:
        return self.child.pid is not None

    @property
    def idle(self) -> bool:
        return self.call is None and self.preparing is None and self.child.usable

    def place(self, core: int) -> None:
        self.core, self.paused = core, False
        if self._stopped or core != self.pinned_to:
            self.enforce()

    def pause(self) -> None:
        self.core, self.paused = None, True
        self.enforce()

    def rest(self) -> None:
        """Its answer may have crossed a SIGSTOP, and it must be awake to drop what it is told."""
        self.core, self.paused = None, False
        if self._stopped:
            self.enforce()

    def enforce(self) -> None:
        """Make the process match ``core`` and ``paused``, without waiting for it."""
        if self.child.pid is None or not self.child.usable:
            return
        if self.core is not None and self.core != self.pinned_to:
            self._pin(self.child.pid, self._cpus[self.core])
            self.pinned_to = self.core
        if self.paused != self._stopped:
            spread = self.pinned_to is not None and len(self._cpus[self.pinned_to]) > 1
            if self.paused and spread:
                self.child.signal_threads(signal.SIGSTOP)
            else:
                self.child.signal(signal.SIGSTOP if self.paused else signal.SIGCONT)
            self._stopped = self.paused

    def _pin(self, pid: int, cpus: Sequence[int]) -> None:
        for thread in linux.threads_of(pid):
            with contextlib.suppress(OSError):  # it has just ended, or the core went offline
                os.sched_setaffinity(thread, cpus)

    def prepare(self, model: Model, *, warm: bool) -> None:
        compiled = model.compiled
        assert compiled is not None
        self.preparing, self.on_trial, self._ticket = model, warm, next(_preparation_tickets)
        self.child.send(Prepare(self._ticket, model.id, compiled, warm), model.image)

    def run(self, call: OpenRequest) -> None:
        app, submit = call.app.id, call.submit
        for segment in call.segments:
            if (app, segment.id) not in self._segments:
                self._segments.add((app, segment.id))
                self.child.send(Share(app, segment.id, segment.window), segment.fd)
        self.call_sent, self._ticket = True, call.request.id
        ref = call.ref
        self.child.send(
            Run(
                self._ticket,
                app,
                ref.model.id,
                ref.name,
                submit.inputs,
                submit.outputs,
                submit.profile_runs,
                submit.burst,
            )
        )

    @property
    def last_ticket(self) -> int:
        """Changes with each thing that it is given to do."""
        return self._ticket

    def interrupt(self) -> None:
        self.child.send(Interrupt(self._ticket))
        self.child.signal(INTERRUPT_SIGNAL)

    def kill(self) -> None:
        """When this returns, the process will never touch a client's memory again."""
        self.child.kill()
        linux.fence()

    def drop_segment(self, app: int, segment: int) -> None:
        if (app, segment) in self._segments:
            self._segments.remove((app, segment))
            self.child.send(DropSegment(app, segment))

    def poll_on(self, core: int | None) -> None:
        """While it is idle: stay awake on that core, or with ``None`` sleep."""
        if core is not None and core != self.pinned_to and self.child.pid is not None:
            self._pin(self.child.pid, self._cpus[core])
            self.pinned_to = core
        if self.polls != (core is not None):
            self.polls = not self.polls
            self.child.send(Poll(self.polls))

    def trim_model(self, model: Model) -> None:
        """Once for each time that it has worked, so that no flood of these can pile up."""
        if model.id in self.models and self._trimmed_at.get(model.id) != self._ticket:
            self._trimmed_at[model.id] = self._ticket
            self.child.send(TrimModel(model.id))

    def drop_model(self, model: Model) -> None:
        if model.id in self.models:
            self.models.remove(model.id)
            self._trimmed_at.pop(model.id, None)
            self.child.send(DropModel(model.id))
