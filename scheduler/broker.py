"""The broker: it turns clients' messages into events, and carries out the actions that follow."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import STATUS_NAMES, Priority, RequestStatus
from trilane.runtime.protocol import client as messages
from trilane.runtime.protocol.client import Submit
from trilane.runtime.protocol.worker import Deliver, Ready
from trilane.runtime.system.shm import Fd
from trilane.scheduler.cores import Cores
from trilane.scheduler.dispatcher import Dispatcher, Event
from trilane.scheduler.errors import wrong_route
from trilane.scheduler.frontend.requests import Requests
from trilane.scheduler.frontend.segments import Segments
from trilane.scheduler.host.topology import describe_cores
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.models.compile_pauses import CompilePauses
from trilane.scheduler.models.installed import InstalledModels
from trilane.scheduler.models.registry import ModelRegistry
from trilane.scheduler.models.reloader import Reloader
from trilane.scheduler.policy import events
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.pool.events import AcceleratorFound, Announce
from trilane.scheduler.processes.forkserver import ForkServers
from trilane.scheduler.processes.workers import WorkerProcess, WorkerProcesses
from trilane.scheduler.state import Client, OpenRequest
from trilane.scheduler.stats.counters import Counters
from trilane.scheduler.stats.trace import Tracer
from trilane.scheduler.survey import Survey

_RUNNING, _PAUSED = RequestStatus.RUNNING, RequestStatus.PAUSED


class Broker:
    """Does the I/O around the dispatcher. It never touches a tensor, parses a model or waits."""

    def __init__(self, loop: Loop, settings: Settings, cpus: Mapping[int, Sequence[int]]) -> None:
        self.settings = settings
        self.cpus = [cpu for group in cpus.values() for cpu in group]
        self.cores = Cores(cpus, *describe_cores(cpus))
        policy = Scheduler(
            self.cores,
            order=settings.policy,
            max_requests=settings.max_requests,
            max_client_requests=settings.max_client_requests,
        )
        self.dispatcher = Dispatcher(self.cores, policy, settings.power)
        self.counters = Counters()
        workers: dict[int, WorkerProcess] = {}
        self.requests = Requests(
            loop, settings, self.cores, policy, self.counters, workers, self.decide, self._release
        )
        self._open, self._outbox = self.requests.by_id, self.requests.outbox
        self.tracer = Tracer(loop, self.dispatcher.holders, self._open)
        self.fork_servers = ForkServers(loop, settings, self._on_child_ready)
        self.registry = ModelRegistry(
            loop, settings, self.fork_servers.compilers, self.dispatcher.accelerators, self.decide
        )
        self.installed = InstalledModels(self.registry, settings)
        self.reloader = Reloader(loop, self.registry, self.installed)
        self.processes = WorkerProcesses(
            self.fork_servers,
            settings,
            cpus,
            workers,
            self._open,
            self.registry.models,
            self.decide,
            self.requests.generators.on_yielded,
        )
        self._survey = Survey(
            loop, cpus, self.cores, self.dispatcher.pool.lanes, self.processes, self.decide
        )
        self._compilers = self.fork_servers.compilers.children.values()
        self._compile_pauses = CompilePauses(loop, self._compilers, self._compilers_are_in_the_way)
        self._loop = loop
        self._segments = Segments(settings, self.processes)
        self._waiting: list[Event] = []
        self._now = 0.0
        """When the actions that are being carried out were decided, or 0 between events."""
        self._handlers: dict[type, Callable[[Any], None]] = {
            **self.processes.handlers,
            Announce: self.registry.announce,
            events.Start: self._on_core_given,
            events.Resume: self._on_core_given,
            events.StartOnSlot: self._on_slot_given,
            events.Join: self.requests.join,
            events.Deliver: self._on_deliver,
            events.Requeue: self.requests.requeue,
            events.Move: self._on_moved,
            events.Lend: self._on_lent,
            events.PassOver: self._on_passed_over,
            events.Defer: lambda _: None,
            events.Suspend: self._on_suspended,
            events.Wait: self._on_waiting,
            events.Wake: lambda _: self._survey.turn_on(),  # It may hold a lock that blocks a core.
            events.Interrupt: lambda _: None,  # The pool has turned these two into its own actions.
            events.Kill: lambda _: None,
            events.Report: self._report,
        }

    def decide(self, event: Event) -> None:
        """Give an event to the dispatcher, and carry out the actions that come back.

        An action can cause an event, which waits until the actions before it are done. If an
        action fails, the workers may not be as the dispatcher believes, so the daemon ends.
        """
        if self._now:
            self._waiting.append(event)
            return
        self._now = time.monotonic()
        try:
            for action in self.dispatcher.handle(event, self._now):
                self._handlers[type(action)](action)
        except Exception as error:  # Left as a TrilaneError, it would only disconnect a peer.
            history = self.dispatcher.describe_history()
            raise RuntimeError(f"the broker failed after these events:\n{history}") from error
        self._now = 0.0
        if self._compilers:
            self._compile_pauses.update()
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for later in waiting:
                self.decide(later)

    def tick(self) -> float:
        """Do some of what is due, timeouts included, and return the time of the next alarm."""
        if (alarm := self.dispatcher.next_alarm()) <= time.monotonic():
            self.decide(events.Ticked())
            if self.cores.loans or self.cores.holders:
                self._survey.turn_on()
            alarm = self.dispatcher.next_alarm()
        if self._outbox:
            self._outbox.flush()
        return alarm

    def on_request(self, client: Client, message: messages.Message, _: Fd | None = None) -> None:
        """Handle a message that came through ZeroMQ or on a direct connection."""
        if client.gone:
            return
        if isinstance(message, Submit):
            self.requests.submit(client, message)
        elif isinstance(message, messages.Submits):
            self.requests.submit_bundle(client, message.submits)
        elif isinstance(message, messages.Cancel):
            self.requests.cancel(client, message.request)
        else:
            raise wrong_route(message)

    def on_control(self, client: Client, message: messages.Message, fd: Fd | None) -> None:
        """Handle a message that came on the client's lifeline."""
        if isinstance(message, messages.Attach):
            self._segments.attach(client, message.segment, message.file_range, fd)
        elif isinstance(message, messages.Detach):
            self._segments.detach(client, message.segment)
        elif isinstance(message, messages.Unload):
            self.registry.unload(client, message.model)
        elif isinstance(message, messages.Trim):
            if ref := client.models.get(message.model):
                self._trim(ref.model.id)
        elif isinstance(message, messages.Taken):
            self.requests.generators.on_taken(client, message.request)
        elif isinstance(message, messages.StreamCounts):
            self.counters.record_stream(client, message)
        elif isinstance(message, messages.ModelQuery):
            self._on_query(client, message, fd)
        else:
            raise wrong_route(message)

    def _on_query(self, client: Client, query: messages.ModelQuery, fd: Fd | None) -> None:
        if isinstance(query, messages.Use | messages.PinVersion):
            self.installed.use(client, query)
        elif isinstance(query, messages.Reload):
            self.reloader.on_message(client, query.model)
        else:
            self.registry.query(client, query, fd)

    def on_departure(self, client: Client) -> None:
        """Cancel a client's requests, and release all that it holds."""
        self.decide(events.ClientLeft(client.id))
        self._loop.spread(self._release_holdings(client))

    def stop_accepting(self) -> None:
        """Refuse new requests, and cancel bursts, which never end by themselves."""
        self.requests.accepting = False
        for request_id in list(self.requests.bursts):
            self.decide(events.Cancelled(request_id))

    def close(self) -> None:
        self.processes.close()
        self._outbox.flush()
        self.fork_servers.close()

    def _on_child_ready(self, ready: Ready) -> None:
        """Learn of the accelerators. Plug-ins add some, and the broker does not import those."""
        for name, slots in ready.accelerators.items():
            if name not in self.dispatcher.accelerators:
                self.decide(AcceleratorFound(name, slots))

    def _compilers_are_in_the_way(self) -> bool:
        """Whether a request above LOW runs, and the compilers have no two free cores each."""
        running = (self._open[request].submit for request in self.cores.holders.values())
        is_urgent = any(submit.priority > Priority.LOW for submit in running)
        return is_urgent and len(self.cores.free) < 2 * len(self._compilers)

    def _release_holdings(self, client: Client) -> Iterator[None]:
        for segment_id in list(client.segments):
            self._segments.detach(client, segment_id)
            yield
        for ref_id in list(client.models):
            self.registry.unload(client, ref_id)
            yield
        self._hang_up(client)

    def _trim(self, model: int) -> None:
        for worker in self.dispatcher.workers():
            if model in worker.models:
                self.processes.by_id[worker.id].trim(model)

    def _on_core_given(self, action: events.Start | events.Resume) -> None:
        request = self._open[action.id]
        request.show(_RUNNING)
        if request.convoy and not request.convoy.started_at:
            self.requests.on_started(request.convoy, self._now)
        if self._survey.is_off:
            self._survey.turn_on()
        if self.tracer.on:
            how = "started" if isinstance(action, events.Start) else "resumed"
            self.tracer.begin(request, action.core, how, self._now)

    def _on_slot_given(self, start: events.StartOnSlot) -> None:
        request = self._open[start.id]
        request.show(_RUNNING)
        if self.tracer.on:
            self.tracer.begin(request, start.slot, "started", self._now)

    def _on_deliver(self, deliver: events.Deliver) -> None:
        self.processes.by_id[self._open[deliver.id].worker].send(Deliver(deliver.members))

    def _on_passed_over(self, pass_over: events.PassOver) -> None:
        self._open[pass_over.id].needed_s = pass_over.took_s

    def _on_moved(self, move: events.Move) -> None:
        if self.tracer.on:
            self.tracer.end(request := self._open[move.id], "moved", self._now)
            self.tracer.begin(request, move.core, "moved", self._now)

    def _on_suspended(self, suspend: events.Suspend) -> None:
        request = self._open[suspend.id]
        request.show(_PAUSED)
        if request.convoy:  # That can wait until the higher request is on its way.
            self.requests.disband_later(request.convoy, 0)
        self.counters.preemptions += 1
        self.tracer.end(request, "suspended", self._now)

    def _on_waiting(self, wait: events.Wait) -> None:
        request = self._open[wait.id]
        request.show(_RUNNING)
        self.tracer.end(request, "waiting", self._now)

    def _on_lent(self, lend: events.Lend) -> None:
        request = self._open[lend.id]
        self.processes.loans.change(request.worker, request.borrowed, lend.cores, self._now)
        request.borrowed = lend.cores
        if self.tracer.on:
            self.tracer.follow_helpers(request, self._now)

    def _report(self, report: events.Report) -> None:
        request = self.requests.report(report)
        if self.tracer.on:
            self.tracer.end(request, STATUS_NAMES[report.status], self._now)

    def _release(self, request: OpenRequest) -> None:
        """Free what has been closed, if this request was the last to use it."""
        if request.ref.closed:
            self.registry.release(request.ref)
        for segment in request.segments:
            if segment.closed:
                self._segments.release(segment)
        if request.client.gone:
            self._hang_up(request.client)

    def _hang_up(self, client: Client) -> None:
        """Close the connections of a client that has left, once it holds nothing.

        That tells it that no worker will touch its buffers.
        """
        if client.requests or client.segments or client.models or client.status_table.closed:
            return
        self._outbox.flush()
        client.lifeline.close()
        while client.direct:
            client.direct.popitem()[1].close()
        client.status_table.close()
        self.counters.record_departure(client)
