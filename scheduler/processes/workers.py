"""The worker processes: the pool's actions become messages and signals, and replies events."""

from __future__ import annotations

import logging
import os
import signal
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.protocol import worker as messages
from trilane.runtime.protocol.tickets import Tickets
from trilane.runtime.system import linux
from trilane.runtime.system.shm import Fd
from trilane.scheduler.policy.events import Computed
from trilane.scheduler.pool import events
from trilane.scheduler.processes.forkserver import Child, ForkServer, ForkServers
from trilane.scheduler.processes.loan_table import LoanTable
from trilane.scheduler.state import Convoy, Model, OpenRequest, Segment

log = logging.getLogger("trilane")


Notify: TypeAlias = Callable[[events.Event | Computed], None]
OnYielded: TypeAlias = Callable[[OpenRequest, messages.Yielded, Fd | None], None]


class WorkerProcess(Child):
    """One worker's process, and the segments that it has mapped."""

    def __init__(
        self,
        fork_server: ForkServer,
        spawn: events.Spawn,
        cpus_per_core: int,
        loan_table: Fd | None,
        notify: Notify,
        on_yielded: OnYielded,
    ) -> None:
        super().__init__(fork_server, "slot" if spawn.slot else spawn.lane.name.lower(), spawn.lane)
        self._worker, self.slot = spawn.worker, spawn.slot
        self._notify, self._on_yielded = notify, on_yielded
        self._delivered: set[int] = set()
        self._writing: Fd | None = None
        self._cpus_per_core, self._loan_table = cpus_per_core, loan_table
        self._tickets: Tickets | None = None
        self.request: OpenRequest | None = None
        self._segments: set[Segment] = set()
        self._unmapping: deque[Segment] = deque()
        self._trimmed: set[int] = set()

    @property
    def is_in_burst(self) -> bool:
        return self.request is not None and self.request.submit.burst is not None

    def run(self, request: OpenRequest, wish: int) -> None:
        if request.members is not None:
            self._run_batch(request.id, request.members.values())
        elif request.convoy:
            self._run_convoy(self._prepare(request, wish), request.convoy)
        else:
            self.send(self._prepare(request, wish))
        self.request, request.worker = request, self._worker
        if self._trimmed:
            self._trimmed.clear()

    def _prepare(self, request: OpenRequest, wish: int) -> messages.Run:
        """Share the segments that a request needs, and return the message that runs it."""
        submit, ref = request.submit, request.ref
        if not self._segments.issuperset(request.segments):
            self._share(request)
        return messages.Run(
            request.id,
            request.client.id,
            ref.model.id,
            ref.name,
            submit.inputs,
            submit.outputs,
            submit.profile_runs,
            submit.burst,
            wish * self._cpus_per_core,
            request.client.takes_later_types,
            submit.state,
            submit.generates,
        )

    def _run_batch(self, batch: int, members: Collection[OpenRequest]) -> None:
        for member in members:
            self.send(messages.Member(self._prepare(member, 1)))
        self.send(messages.RunBatch(batch, min(member.ref.max_batch for member in members)))
        self._delivered.clear()

    def _share(self, request: OpenRequest) -> None:
        for segment in request.segments:
            if segment not in self._segments:
                self._segments.add(segment)
                segment.holders += 1
                share = messages.Share(request.client.id, segment.id, segment.file_range)
                self.send(share, segment.fd)

    def _run_convoy(self, first: messages.Run, convoy: Convoy) -> None:
        end, followers = None, convoy.followers
        try:
            if self._tickets is None:
                self._tickets = Tickets()
                end = self._tickets.far
            self._tickets.issue(len(followers))
        except OSError:  # The daemon is out of descriptors, so the followers go singly.
            self.send(first)
            return
        convoy.tickets = self._tickets
        for follower in followers:
            if not self._segments.issuperset(follower.segments):
                self._share(follower)
        tensors = [(follower.submit.inputs, follower.submit.outputs) for follower in followers]
        self.send(messages.RunConvoy(first, tensors, convoy.pace.outputs), end)

    def load(self, model: Model) -> None:
        assert model.compiled is not None
        self.send(messages.LoadModel(model.id, model.compiled), model.image)
        self._trimmed.clear()

    def interrupt(self) -> None:
        self.send(messages.Interrupt())
        self.signal(messages.INTERRUPT_SIGNAL)

    def abandon(self) -> None:
        """Interrupt the request, and kill the process only if it may be writing outputs."""
        self.request = None
        self.interrupt()
        linux.fence()
        if self._writing is None or os.pread(self._writing.number, 1, 0) != b"\0":
            self.kill()
            linux.fence()
            self._notify(events.Died(self._worker, "was stopped as it wrote its outputs"))

    def trim(self, model: int) -> None:
        """Ask at most once after each request or load, so that a flood of these cannot pile up."""
        if model not in self._trimmed:
            self._trimmed.add(model)
            self.send(messages.TrimModel(model))

    def unmap(self, segment: Segment) -> None:
        """Ask the worker to unmap a segment. One that is suspended holds it until it resumes."""
        if segment in self._segments:
            self._segments.remove(segment)
            self._unmapping.append(segment)
            self.send(messages.DropSegment(segment.client.id, segment.id))

    def terminate(self) -> None:
        """Kill the process. When this returns, it will never touch a client's memory again."""
        self.kill()
        linux.fence()
        for segment in (*self._segments, *self._unmapping):
            segment.drop_holder()

    def on_reply(self, reply: messages.Reply, fd: Fd | None) -> None:
        if isinstance(reply, messages.Done):
            self._on_done(reply, fd)
        elif isinstance(reply, messages.SegmentDropped) and self._unmapping:
            self._unmapping.popleft().drop_holder()
        elif isinstance(reply, messages.ModelLoaded):
            self._notify(events.Loaded(self._worker, reply.failure))
        elif isinstance(reply, messages.Wish):
            self._notify(events.Wished(self._worker, -(-reply.cpus // self._cpus_per_core)))
        elif isinstance(reply, messages.Yielded) and self.request:
            self._on_yielded(self.request, reply, fd)
        elif isinstance(reply, messages.Computed) and self.request:
            self._notify(Computed(self.request.id, reply.size, reply.left_out))
        elif isinstance(reply, messages.Cooperating) and fd:
            self._writing = fd
            self._notify(events.Cooperated(self._worker, reply.model))
        elif isinstance(reply, messages.Ready):
            self._on_ready()

    def _on_done(self, done: messages.Done, spill: Fd | None) -> None:
        event, request = events.Done(self._worker, done.failure, done.is_spent), self.request
        if request is not None and done.request == request.id:
            request.outputs, request.spill, request.took_s = done.outputs, spill, done.took_s
            if request.members is not None:
                event.delivered = frozenset(self._delivered)
            self.request = None
        elif request is not None:
            if request.members and (member := request.members.get(done.request or 0)):
                member.outputs, member.spill = done.outputs, spill
                self._delivered.add(member.id)
            return
        self._notify(event)

    def _on_ready(self) -> None:
        if self.priority is Priority.HIGH and self.connection:
            self.connection.hurry()
        if self._loan_table:
            self.send(messages.Spread(self._worker), self._loan_table)
        self._notify(events.Ready(self._worker))

    def on_disconnect(self) -> None:
        self._notify(events.Disconnected(self._worker))

    def on_death(self, cause: str) -> None:
        who = f"a worker of {self.slot[0]!r}" if self.slot else f"a {self.priority.name} worker"
        log.warning("%s (pid %s) %s", who, self.pid, cause)
        self._notify(events.Died(self._worker, cause, self.fork_server.backoff.crash_looping))


class WorkerProcesses:
    """The process of each worker in the pool. ``handlers`` has a function for each action."""

    def __init__(
        self,
        fork_servers: ForkServers,
        settings: Settings,
        cpus: Mapping[int, Sequence[int]],
        by_id: dict[int, WorkerProcess],
        requests: Mapping[int, OpenRequest],
        models: Mapping[int, Model],
        notify: Notify,
        on_yielded: OnYielded,
    ) -> None:
        self._fork_servers, self._listeners = fork_servers, (notify, on_yielded)
        self._cpus_per_core, self._spreads = (
            settings.cores_per_worker,
            settings.spread and len(cpus) > 1,
        )
        self.loans = LoanTable(cpus)
        self.by_id = by_id
        self.handlers: dict[type, Callable[[Any], None]] = {
            events.Spawn: self._spawn,
            events.Terminate: lambda action: by_id.pop(action.worker).terminate(),
            events.Pin: lambda action: by_id[action.worker].pin(cpus[action.core]),
            events.Stop: lambda action: by_id[action.worker].suspend(),
            events.Continue: lambda action: by_id[action.worker].signal(signal.SIGCONT),
            events.Load: lambda action: by_id[action.worker].load(models[action.model]),
            events.Trial: lambda action: by_id[action.worker].send(messages.Trial(action.model)),
            events.Run: lambda action: by_id[action.worker].run(
                requests[action.request], action.wish
            ),
            events.Interrupt: lambda action: by_id[action.worker].interrupt(),
            events.Abandon: lambda action: by_id[action.worker].abandon(),
            events.Send: lambda action: by_id[action.worker].send(action.command),
        }

    def with_pid(self, pid: int) -> int:
        """Return the id of the worker that has a pid, or 0."""
        return next((worker for worker, process in self.by_id.items() if process.pid == pid), 0)

    def unmap(self, segment: Segment) -> None:
        for process in self.by_id.values():
            process.unmap(segment)

    def close(self) -> None:
        while self.by_id:
            self.by_id.popitem()[1].terminate()

    def _spawn(self, spawn: events.Spawn) -> None:
        fork_server = self._fork_servers.lanes[spawn.lane]
        loan_table = self.loans.file if self._spreads and not spawn.slot else None
        self.by_id[spawn.worker] = WorkerProcess(
            fork_server, spawn, self._cpus_per_core, loan_table, *self._listeners
        )
