"""Clients' requests, from their submission to their outcome."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.errors import InvalidArgumentError, TrilaneError, UnavailableError
from trilane.runtime.protocol.client import Outcome, Submit
from trilane.runtime.protocol.records import Failure
from trilane.scheduler.cores import Cores
from trilane.scheduler.errors import explain
from trilane.scheduler.frontend import batches, calls, convoys
from trilane.scheduler.frontend.admission import check_burst, resolve
from trilane.scheduler.frontend.generators import Generators
from trilane.scheduler.frontend.outbox import MAX_OUTPUTS, Outbox
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.policy import events
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.processes.workers import WorkerProcess
from trilane.scheduler.state import Client, Convoy, OpenRequest
from trilane.scheduler.stats.counters import Counters

_FINISHED, _CANCELLED = RequestStatus.FINISHED, RequestStatus.CANCELLED
_HIGH = Priority.HIGH


class Requests:
    """Checks requests, gives them to the policy, and answers them.

    ``decide`` takes an event. ``release`` gets each request that has ended, if what it used may
    have to be freed.
    """

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        cores: Cores,
        policy: Scheduler,
        counters: Counters,
        workers: Mapping[int, WorkerProcess],
        decide: Callable[[events.Event], None],
        release: Callable[[OpenRequest], None],
    ) -> None:
        self._loop, self._settings, self._cores, self._policy = loop, settings, cores, policy
        self._counters, self._decide, self._release = counters, decide, release
        self._ids = itertools.count(2, 2)  # The odd ones are for batches.
        self._cpus_per_core = settings.cores_per_worker
        self.accepting = True
        self.by_id: dict[int, OpenRequest] = {}
        """Those that the policy knows of: with the batches, but not the followers of convoys."""
        self.bursts: dict[int, OpenRequest] = {}
        self.generators = Generators(settings, policy, workers, decide)
        self.outbox = Outbox()
        self._workers = workers

    # How they arrive.

    def submit(self, client: Client, submit: Submit) -> None:
        if request := self._open(client, submit):
            self._schedule(request)

    def submit_bundle(self, client: Client, submits: Sequence[Submit]) -> None:
        """Open each request in turn, and join runs of like ones into convoys."""
        leader, room = None, 0
        try:
            for submit in submits:
                if client.gone or (request := self._open(client, submit)) is None:
                    continue
                request.is_bundled = request.parent is None
                if room and leader and self._follow(leader, request):
                    room -= 1
                    continue
                if leader:
                    self._schedule(leader)
                leader, room = request, self._room_behind(request, len(submits))
        finally:
            if leader:
                self._schedule(leader)

    def _open(self, client: Client, submit: Submit) -> OpenRequest | None:
        """Check a request, and hold what it uses. If it is refused, answer it and return None."""
        if submit.request in client.requests:
            raise InvalidArgumentError(f"request {submit.request} is open already.")
        is_plain = self.accepting and not (client.worker or submit.generates or submit.burst)
        try:
            parent = None if is_plain else self._check(client, submit)
            ref, segments = resolve(client, submit)
        except TrilaneError as error:
            self._refuse(client, submit, error)
            return None
        sent_at = submit.submitted_at if submit.submitted_at < (now := time.monotonic()) else now
        request = OpenRequest(next(self._ids), submit, client, ref, segments, sent_at)
        client.requests[submit.request] = request
        self._counters.submitted += 1
        client.total_requests += 1
        if parent:
            request.parent, request.depth = parent, parent.depth + 1
        if submit.generates:
            self.generators.open(request)
        if submit.burst:
            self.bursts[request.id] = request
        if submit.priority is _HIGH and not client.is_urgent:
            client.hurry()
        ref.users += 1
        for segment in segments:
            segment.users += 1
        return request

    def _check(self, client: Client, submit: Submit) -> OpenRequest | None:
        """Raise if a request that is not plain is refused. Return its parent, if it is a call."""
        worker = self._workers.get(client.worker)
        running = worker.request if worker and not worker.slot else None
        if parent := calls.parent_of(client, submit, running):
            submit.priority = max(submit.priority, parent.submit.priority)
        elif not self.accepting:
            raise UnavailableError("the daemon is shutting down.")
        if submit.generates:
            self.generators.check(client, submit)
        if submit.burst:
            check_burst(submit, len(self.bursts), self._cores.count)
        return parent

    def _refuse(self, client: Client, submit: Submit, error: TrilaneError) -> None:
        failed = submit.model in client.failed_loads
        status = RequestStatus.FAILED if failed else RequestStatus.REJECTED
        outcome = Outcome(submit.request, status, Failure.of(error))
        if client.gone:
            outcome = Outcome(submit.request, status := _CANCELLED)
        client.direct.get(submit.direct, client.lifeline).send(outcome)
        if not client.is_for_calls:
            self._counters.record_refusal(client, submit, status)

    def _schedule(self, request: OpenRequest, is_unwanted: bool = False) -> None:
        """Give a request to the policy. One that is unwanted is cancelled before it can start."""
        request_id, submit, client, ref = request.id, request.submit, request.client, request.ref
        self.by_id[request_id] = request
        for_policy = events.Request(
            request_id,
            client.id,
            submit.priority,
            request.sent_at,
            math.inf if submit.timeout_s is None else request.sent_at + submit.timeout_s,
            ref.model.id,
            ref.name,
            submit.inputs,
            None,
            submit.burst is not None,
            len(request.convoy.followers) if request.convoy else 0,
        )
        for_policy.accelerator, capped = ref.model.accelerator, ref
        if ref.max_batch > 1:
            for_policy.rows = batches.rows_of(submit, ref.max_batch)
        if request.parent:
            for_policy.parent, for_policy.depth = request.parent.id, request.depth
            for_policy.client, capped = request.root.client.id, request.root.ref
        if capped.max_cores:
            cores = capped.max_cores // self._cpus_per_core
            cap_id = capped.id if capped.cap_id is None else capped.cap_id
            for_policy.cap = events.Cap(for_policy.client, cap_id, cores)
        if ref.held or ref.model.compiled is None:
            ref.held[request_id] = None
        is_unwanted |= client.gone
        self._decide(events.Submitted(for_policy, is_unwanted or request_id in ref.held))
        if is_unwanted:
            self._decide(events.Cancelled(request_id))

    # Convoys.

    def _room_behind(self, leader: OpenRequest, most: int) -> int:
        priority = leader.submit.priority
        ref = leader.ref
        if ref.pace is None or leader.parent or ref.max_batch > 1 or ref.model.accelerator:
            return 0
        if not self._policy.has_room(leader.client.id, priority, most):
            return 0
        is_behind = self._policy.count_waiting(priority) >= self._cores.count
        return convoys.room_behind(leader, convoys.LONG_S if is_behind else convoys.SHORT_S)

    def _follow(self, leader: OpenRequest, request: OpenRequest) -> bool:
        """Put a request behind a leader, and return whether it may be there."""
        pace = leader.convoy.pace if leader.convoy else leader.ref.pace
        if pace is None or not convoys.is_like(request.submit, leader.submit, pace):
            return False
        request.convoy = leader.convoy = leader.convoy or Convoy(leader.id, pace, [])
        request.convoy.followers.append(request)
        return True

    def on_started(self, convoy: Convoy, now: float) -> None:
        convoy.started_at = now
        self.disband_later(convoy, convoys.OVERDUE_S)

    def disband_later(self, convoy: Convoy, delay_s: float) -> None:
        self._loop.cancel(convoy.timer)
        convoy.timer = self._loop.call_later(delay_s, partial(self._disband_open, convoy))

    def _disband_open(self, convoy: Convoy, cancelled: int | None = None) -> None:
        unstarted = self._disband(self.by_id[convoy.leader])
        self._decide(events.Disbanded(convoy.leader))
        for request in unstarted:
            self._schedule(request, request.submit.request == cancelled)

    def _disband(self, leader: OpenRequest) -> list[OpenRequest]:
        """Answer the requests of a convoy that have finished, and return the unstarted ones."""
        assert leader.convoy is not None
        self._loop.cancel(leader.convoy.timer)
        finished, unstarted = convoys.disband(leader)
        for request, timings in finished:
            self._answer(request, _FINISHED, timings)
        return unstarted

    # Batches.

    def join(self, join: events.Join) -> None:
        self.by_id[join.id] = batches.join(join.id, [self.by_id[each] for each in join.members])

    def requeue(self, requeue: events.Requeue) -> None:
        batches.leave(request := self.by_id[requeue.id])
        request.show(RequestStatus.PENDING)

    # How they end.

    def cancel(self, client: Client, number: int) -> None:
        if (request := client.requests.get(number)) and request.convoy:
            self._disband_open(request.convoy, number)
        if request := client.requests.get(number):
            self._decide(events.Cancelled(request.id))

    def report(self, report: events.Report) -> OpenRequest:
        """Answer a request that the policy has ended, and return it."""
        request, status, timings = self.by_id.pop(report.id), report.status, report.timings
        if request.members is not None:  # Each member has a report of its own.
            return request
        if request.batch:
            batches.leave(request)
        unstarted = self._disband(request) if request.convoy else ()
        if request.ahead_s:
            timings.queue_s += request.ahead_s - request.later_s
            timings.run_s = max(timings.run_s - request.ahead_s, 0)
        if status is _FINISHED:
            if request.is_bundled:
                convoys.note_pace(request)
            self._answer(request, status, timings)
        else:
            request.outputs, request.spill = (), None
            failure = explain(request, report, self._settings)
            self._answer(request, status, timings, failure, report.limit is not None)
        for follower in unstarted:
            self._schedule(follower)
        return request

    def _answer(
        self,
        request: OpenRequest,
        status: RequestStatus,
        timings: events.Timings,
        failure: Failure | None = None,
        overloaded: bool = False,
    ) -> None:
        """Send the caller its outcome, and then count the request and release what it used."""
        client, submit, ref, outputs = request.client, request.submit, request.ref, request.outputs
        figures = timings.as_reported(self._cpus_per_core)
        outcome = Outcome(submit.request, status, failure, overloaded, outputs, *figures)
        connection = client.direct.get(submit.direct, client.lifeline)
        if request.is_bundled and not (failure or request.spill or len(outputs) > MAX_OUTPUTS):
            self.outbox.put(connection, outcome)
        else:
            connection.send(outcome, request.spill)
        self._counters.record(request, status, timings)
        del client.requests[submit.request]
        if submit.burst:
            del self.bursts[request.id]
        elif submit.generates:
            self.generators.close(request)
        if ref.held:
            ref.held.pop(request.id, None)
        ref.users -= 1
        may_free = ref.closed or client.gone
        for segment in request.segments:
            segment.users -= 1
            may_free |= segment.closed
        if may_free:
            self._release(request)
