"""The path of a request: from a client's order, through the policy, to workers and back."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import (
    Attach,
    Detach,
    Failure,
    Order,
    Outcome,
    Submit,
    Trim,
    Unload,
    Upkeep,
)
from trilane.runtime.settings import Settings
from trilane.scheduler import events
from trilane.scheduler.access import Ceilings
from trilane.scheduler.children import Template
from trilane.scheduler.lanes import Lanes
from trilane.scheduler.ledger import Ledger, describe_app, describe_request
from trilane.scheduler.library import Library
from trilane.scheduler.loop import Loop
from trilane.scheduler.policy import Scheduler
from trilane.scheduler.records import App, Call, Hold, Segment
from trilane.scheduler.segments import Segments
from trilane.scheduler.verdicts import explain
from trilane.scheduler.warming import Warming

log = logging.getLogger("trilane")

_MAX_UNREAD_SPILLS = 256


class Broker:
    """Carries out what the policy decides. It never touches a tensor, parses a model or waits."""

    def __init__(
        self, loop: Loop, settings: Settings, cores: Mapping[int, Sequence[int]], ceilings: Ceilings
    ) -> None:
        self._ceilings = ceilings
        self.settings = settings
        self.cpus = [cpu for group in cores.values() for cpu in group]
        self.ledger = Ledger()
        self.calls: dict[int, Call] = {}
        self.accepting = True
        self.policy = Scheduler(
            cores,
            max_requests=settings.max_requests,
            max_client_requests=settings.max_client_requests,
        )
        normal, compilers = (
            Template(loop, settings, "workers"),
            Template(loop, settings, "compilers"),
        )
        low = Template(loop, settings, "yielding-workers") if settings.low_yields else normal
        self._templates = {low, normal, compilers}
        compilers.start()  # its parsers take a second to import, which the first load is spared
        by_lane = {Priority.LOW: low, Priority.MID: normal, Priority.HIGH: normal}
        self.lanes = Lanes(loop, by_lane, cores, self._decide)
        self._warming = Warming(self.lanes)
        self._segments = Segments(settings, self.lanes)
        self.library = Library(
            settings, ceilings, compilers, self.lanes, self._warming, self._on_compiled
        )
        self._events: deque[events.Event] = deque()
        self._request_ids = itertools.count(1)

    @property
    def crash_looping(self) -> bool:
        return any(template.crash_looping for template in self._templates)

    def on_order(self, app: App, order: Order) -> None:
        if isinstance(order, Submit):
            self._submit(app, order)
        elif call := app.calls.get(order.request):
            self._decide(events.Cancelled(call.request.id))

    def on_upkeep(self, app: App, message: Upkeep, fd: Fd | None) -> None:
        if isinstance(message, Attach):
            self._segments.attach(app, message.segment, fd)
        elif isinstance(message, Detach):
            self._segments.detach(app, message.segment)
        elif isinstance(message, Unload):
            self.library.unload(app, message.model)
        elif isinstance(message, Trim):
            self.library.trim(app, message.model)
        else:
            self.library.ask(app, message, fd)

    def on_departure(self, app: App) -> None:
        for segment_id in list(app.segments):
            self._segments.detach(app, segment_id)
        for client_id in list(app.models):
            self.library.unload(app, client_id)
        if app.calls:
            self._decide(events.ClientLeft(app.id))
        else:
            self._hang_up(app)

    def tick(self) -> float:
        """Do what time and free cores call for, and say when to be called again."""
        if (alarm := self.policy.next_alarm()) <= time.monotonic():
            self._decide(events.Ticked())
            alarm = self.policy.next_alarm()
        self._warming.tend(self.policy.free_cores)
        return alarm

    def close(self) -> None:
        for worker in self.lanes:
            worker.kill()
        for template in self._templates:
            template.close()

    def _submit(self, app: App, submit: Submit) -> None:
        if submit.request in app.calls:
            raise InvalidArgumentError(f"request {submit.request} is open already.")
        self.ledger.submitted += 1
        app.total_requests += 1
        try:
            hold, segments = self._resolve(app, submit)
        except TrilaneError as error:
            self._refuse(app, submit, error)
            return
        submitted_at = min(submit.submitted_at, time.monotonic())
        deadline = math.inf if submit.timeout_s is None else submitted_at + submit.timeout_s
        request_id = next(self._request_ids)
        request = events.Request(request_id, app.id, submit.priority, submitted_at, deadline)
        call = Call(request, submit, app, hold, segments)
        self.calls[request_id] = app.calls[submit.request] = call
        hold.users += 1
        for segment in segments:
            segment.users += 1
        self._decide(events.Submitted(request, hold.model.compiled is None))

    def _resolve(self, app: App, submit: Submit) -> tuple[Hold, list[Segment]]:
        if not self.accepting:
            raise UnavailableError("the daemon is shutting down.")
        self._ceilings.check(app.peer.uid, submit.priority)
        if app.link.backlog_fds > _MAX_UNREAD_SPILLS:
            raise ResourceExhaustedError(
                f"this client has left over {_MAX_UNREAD_SPILLS} results unread."
            )
        ids = {tensor.segment for tensor in submit.inputs + submit.outputs}
        if submit.model not in app.models or not ids <= app.segments.keys():
            app.link.drain()  # they were sent first, but by another route
            if unknown := ids - app.segments.keys():
                raise InvalidArgumentError(f"this client has no segment {min(unknown)}.")
        hold = app.models.get(submit.model)
        if hold is None or hold.closed:
            if failure := app.failed_loads.get(submit.model):
                raise failure.to_error()
            raise InvalidArgumentError(f"this client has no model {submit.model}.")
        return hold, [app.segments[segment] for segment in ids]

    def _refuse(self, app: App, submit: Submit, error: TrilaneError) -> None:
        failed = submit.model in app.failed_loads
        status = RequestStatus.FAILED if failed else RequestStatus.REJECTED
        outcome = Outcome(submit.request, status, Failure.of(error))
        app.lines.get(submit.line, app.link).send(outcome)
        self.ledger.record(app, describe_request(app, submit, None, status, events.Account()))

    def _on_compiled(self, app: App, hold: Hold, failure: Failure | None) -> None:
        for call in [call for call in app.calls.values() if call.hold is hold]:
            call.failure = failure
            verb = events.Released if failure is None else events.Failed
            self._decide(verb(call.request.id))

    def _decide(self, event: events.Event) -> None:
        """An action can cause an event, which waits until the actions before it are done."""
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            for action in self.policy.handle(self._events[0], time.monotonic()):
                self._act(action)
            self._events.popleft()

    def _act(self, action: events.Action) -> None:
        match action:
            case events.Report():
                self._report(action)
            case events.Start():
                self._warming.vacate(action.core)
                self.lanes.start(self.calls[action.id], action.core)
                self._post(action.id, RequestStatus.RUNNING)
            case events.Suspend():
                self.lanes.suspend(action.id)
                self._post(action.id, RequestStatus.PAUSED)
                self.ledger.preemptions += 1
            case events.Resume():
                self._warming.vacate(action.core)
                self.lanes.resume(action.id, action.core)
                self._post(action.id, RequestStatus.RUNNING)
            case events.Interrupt():
                self.lanes.interrupt(action.id)
            case events.Kill():
                self.lanes.kill(action.id)

    def _post(self, request_id: int, status: RequestStatus) -> None:
        """Show the status on the client's board, which wakes nobody."""
        call = self.calls[request_id]
        if call.submit.slot is not None:
            call.app.board[call.submit.slot] = status

    def _report(self, report: events.Report) -> None:
        call = self.calls.pop(report.id)
        app, submit, account = call.app, call.submit, report.account
        finished = report.status is RequestStatus.FINISHED
        outcome = Outcome(
            submit.request,
            report.status,
            None if finished else explain(call, report, self.settings),
            report.limit is not None,
            call.outputs if finished else (),
            account.queue_s * 1000,
            account.run_s * 1000,
            account.paused_s * 1000,
            account.preemptions,
        )
        app.lines.get(submit.line, app.link).send(outcome, call.spill if finished else None)
        del app.calls[submit.request]
        call.hold.users -= 1
        self.library.release(call.hold)
        for segment in call.segments:
            segment.users -= 1
            self._segments.release(app, segment)
        row = describe_request(app, submit, call.hold.model.id, report.status, account)
        self.ledger.record(app, row, account.preemptions_caused)
        log.debug("request %d of app %r: %s", submit.request, app.name, report)
        if app.gone and not app.calls:
            self._hang_up(app)

    def _hang_up(self, app: App) -> None:
        """Only now, for the end of the connection tells a client that its buffers are its own."""
        app.link.close()
        while app.lines:
            app.lines.popitem()[1].close()
        app.board.close()
        self.ledger.recent_apps.append(describe_app(app))
