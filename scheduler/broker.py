"""The path of a request: from a client's order, through the policy, to workers and back."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import STATUS_NAMES, Priority, RequestStatus
from trilane.runtime.errors import (
    InvalidArgumentError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import (
    Attach,
    ControlMessage,
    Detach,
    Failure,
    Outcome,
    RequestMessage,
    Submit,
    Trim,
    Unload,
)
from trilane.runtime.system.shm import Fd
from trilane.scheduler.errors import explain
from trilane.scheduler.frontend.admission import check_burst, resolve
from trilane.scheduler.frontend.segments import Segments
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.models.registry import ModelRegistry
from trilane.scheduler.policy import events
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.power import POWER_MODES
from trilane.scheduler.pool.warmup import Warming
from trilane.scheduler.processes.children import ForkServer
from trilane.scheduler.state import Client, ModelRef, OpenRequest
from trilane.scheduler.stats.counters import Counters, describe_app
from trilane.scheduler.stats.trace import Tracer

_FINISHED, _RUNNING, _PAUSED = RequestStatus.FINISHED, RequestStatus.RUNNING, RequestStatus.PAUSED


class Broker:
    """Carries out what the policy decides. It never touches a tensor, parses a model or waits."""

    def __init__(self, loop: Loop, settings: Settings, cores: Mapping[int, Sequence[int]]) -> None:
        self.settings = settings
        self.cpus = [cpu for group in cores.values() for cpu in group]
        self.counters = Counters()
        self.calls: dict[int, OpenRequest] = {}
        self.bursts: dict[int, OpenRequest] = {}
        self.accepting = True
        self.policy = Scheduler(
            cores,
            order=settings.policy,
            max_requests=settings.max_requests,
            max_client_requests=settings.max_client_requests,
        )
        normal, compilers = (ForkServer(loop, settings, role) for role in ("workers", "compilers"))
        low = ForkServer(loop, settings, "yielding-workers") if settings.low_yields else normal
        self._templates = {low, normal, compilers}
        compilers.start()  # its parsers take a second to import, which the first load is spared
        by_lane = {Priority.LOW: low, Priority.MID: normal, Priority.HIGH: normal}
        self.lanes = Lanes(loop, by_lane, cores, self._decide)
        self.tracer = Tracer(loop, self.lanes)
        self._warming = Warming(self.lanes)
        self.power = POWER_MODES[settings.power](loop, self.lanes, self._warming)
        self._segments = Segments(settings, self.lanes)
        self.registry = ModelRegistry(
            settings, compilers, self.lanes, self._warming, self._on_compiled
        )
        self._events: deque[events.Event] = deque()
        self._now = 0.0  # when the actions at hand were decided
        self._request_ids = itertools.count(1)
        self._verbs: dict[type, Callable[[Any], None]] = {
            events.Start: self._start,
            events.Suspend: self._suspend,
            events.Resume: self._resume,
            events.Interrupt: lambda action: self.lanes.interrupt(action.id),
            events.Kill: lambda action: self.lanes.kill(action.id),
            events.Report: self._report,
        }

    @property
    def crash_looping(self) -> bool:
        return any(fork_server.crash_looping for fork_server in self._templates)

    def on_request(self, app: Client, order: RequestMessage, _: Fd | None = None) -> None:
        if app.gone:
            return
        if isinstance(order, Submit):
            self._submit(app, order)
        elif call := app.calls.get(order.request):
            self._decide(events.Cancelled(call.request.id))

    def on_control(self, app: Client, message: ControlMessage, fd: Fd | None) -> None:
        if isinstance(message, Attach):
            self._segments.attach(app, message.segment, message.window, fd)
        elif isinstance(message, Detach):
            self._segments.detach(app, message.segment)
        elif isinstance(message, Unload):
            self.registry.unload(app, message.model)
        elif isinstance(message, Trim):
            self.registry.trim(app, message.model)
        else:
            self.registry.ask(app, message, fd)

    def on_departure(self, app: Client) -> None:
        for segment_id in list(app.segments):
            self._segments.detach(app, segment_id)
        for client_id in list(app.models):
            self.registry.unload(app, client_id)
        if not app.calls:
            self._hang_up(app)
        self._decide(events.ClientLeft(app.id))

    def tick(self) -> float:
        """Do what time and free cores call for, and say when to be called again."""
        if (alarm := self.policy.next_alarm()) <= time.monotonic():
            self._decide(events.Ticked())
            alarm = self.policy.next_alarm()
        self.power.tend(self.policy.free_cores)
        return alarm

    def stop_accepting(self) -> None:
        """Bursts would never end by themselves."""
        self.accepting = False
        for request_id in list(self.bursts):
            self._decide(events.Cancelled(request_id))

    def close(self) -> None:
        for worker in self.lanes:
            worker.kill()
        for fork_server in self._templates:
            fork_server.close()

    def _submit(self, app: Client, submit: Submit) -> None:
        if submit.request in app.calls:
            raise InvalidArgumentError(f"request {submit.request} is open already.")
        self.counters.submitted += 1
        app.total_requests += 1
        try:
            if not self.accepting:
                raise UnavailableError("the daemon is shutting down.")
            if submit.burst:
                check_burst(submit, len(self.bursts), self.lanes.width)
            ref, segments = resolve(app, submit)
        except TrilaneError as error:
            self._refuse(app, submit, error)
            return
        submitted_at = min(submit.submitted_at, time.monotonic())
        deadline = math.inf if submit.timeout_s is None else submitted_at + submit.timeout_s
        request_id = next(self._request_ids)
        request = events.Request(request_id, app.id, submit.priority, submitted_at, deadline)
        call = self.calls[request_id] = OpenRequest(request, submit, app, ref, segments)
        app.calls[submit.request] = call
        if submit.burst:
            self.bursts[request_id] = call
        ref.users += 1
        for segment in segments:
            segment.users += 1
        self._decide(events.Submitted(request, ref.model.compiled is None))

    def _refuse(self, app: Client, submit: Submit, error: TrilaneError) -> None:
        failed = submit.model in app.failed_loads
        status = RequestStatus.FAILED if failed else RequestStatus.REJECTED
        outcome = Outcome(submit.request, status, Failure.of(error))
        app.lines.get(submit.line, app.connection).send(outcome)
        self.counters.record(app, submit, None, status, events.Timings())

    def _on_compiled(self, app: Client, ref: ModelRef, failure: Failure | None) -> None:
        for call in [call for call in app.calls.values() if call.ref is ref]:
            call.failure = failure
            verb = events.Released if failure is None else events.Failed
            self._decide(verb(call.request.id))

    def _decide(self, event: events.Event) -> None:
        """An action can cause an event, which waits until the actions before it are done."""
        pending = self._events
        pending.append(event)
        if len(pending) > 1:
            return
        while pending:
            self._now = time.monotonic()
            for action in self.policy.handle(pending[0], self._now):
                self._verbs[type(action)](action)
            pending.popleft()

    def _start(self, start: events.Start) -> None:
        call = self.calls[start.id]
        if self._warming.cores:
            self._warming.vacate(start.core)
        self.lanes.start(call, start.core)
        _post(call, _RUNNING)
        if self.tracer.on:
            self.tracer.begin(call, start.core, "started", self._now)

    def _suspend(self, suspend: events.Suspend) -> None:
        self.lanes.suspend(suspend.id)
        _post(self.calls[suspend.id], _PAUSED)
        self.counters.preemptions += 1
        self.tracer.end(self.calls[suspend.id], "suspended", self._now)

    def _resume(self, resume: events.Resume) -> None:
        self._warming.vacate(resume.core)
        self.lanes.resume(resume.id, resume.core)
        _post(self.calls[resume.id], _RUNNING)
        if self.tracer.on:
            self.tracer.begin(self.calls[resume.id], resume.core, "resumed", self._now)

    def _report(self, report: events.Report) -> None:
        call = self.calls.pop(report.id)
        app, submit, timings, status = call.app, call.submit, report.timings, report.status
        failure = None
        if status is not _FINISHED:
            failure, call.outputs, call.spill = explain(call, report, self.settings), (), None
        outcome = Outcome(
            submit.request,
            status,
            failure,
            report.limit is not None,
            call.outputs,
            timings.queue_s * 1000,
            timings.run_s * 1000,
            timings.paused_s * 1000,
            timings.preemptions,
        )
        app.lines.get(submit.line, app.connection).send(outcome, call.spill)
        self.counters.record(app, submit, call.ref, status, timings)
        if self.tracer.on:
            self.tracer.end(call, STATUS_NAMES[status], self._now)
        self._let_go(call)

    def _let_go(self, call: OpenRequest) -> None:
        app, ref = call.app, call.ref
        del app.calls[call.submit.request]
        self.bursts.pop(call.request.id, None)
        ref.users -= 1
        if ref.closed:
            self.registry.release(ref)
        for segment in call.segments:
            segment.users -= 1
            if segment.closed:
                self._segments.release(app, segment)
        if app.gone and not app.calls:
            self._hang_up(app)

    def _hang_up(self, app: Client) -> None:
        """Only now, for the end of the connection tells a client that its buffers are its own."""
        app.connection.close()
        while app.lines:
            app.lines.popitem()[1].close()
        app.board.close()
        self.counters.settle()  # which then holds on to nothing of the app's
        self.counters.recent_apps.append(describe_app(app, {}))


def _post(call: OpenRequest, status: RequestStatus) -> None:
    """Show the status on the client's board, which wakes nobody."""
    if call.submit.slot is not None:
        call.app.board[call.submit.slot] = status
