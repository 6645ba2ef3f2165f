"""The three lanes of workers, which carry out the policy's actions."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from trilane.runtime.constraints import Priority
from trilane.runtime.errors import OperationFailedError
from trilane.runtime.protocol.client import Failure
from trilane.runtime.protocol.worker import Done, Prepared, Ready, Reply
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.policy.events import Event, Failed, Finished
from trilane.scheduler.pool.worker import Worker
from trilane.scheduler.processes.children import ForkServer
from trilane.scheduler.state import Model, OpenRequest

log = logging.getLogger("trilane")

_ABANDONED_PREPARATION_S = 1.0


class Lanes:
    """One worker per core for each priority, replaced as they die.

    A request never waits for another model's preparation: if that is all that its lane has left,
    the lane grows by a spare worker for as long as the preparation lasts.
    """

    def __init__(
        self,
        loop: Loop,
        templates: Mapping[Priority, ForkServer],
        cpus: Mapping[int, Sequence[int]],
        notify: Callable[[Event], None],
    ) -> None:
        self._loop = loop
        self._templates = templates
        self._cpus = cpus
        self.width = len(cpus)
        self._notify = notify
        self.least = self.width  # workers in a lane
        self._lanes: list[list[Worker]] = [[] for _ in Priority]
        self._assigned: dict[int, Worker] = {}
        self.changed = False  # a worker may have become one that needs warming
        for priority in Priority:
            self._refill(priority)

    def __iter__(self) -> Iterator[Worker]:
        return (worker for lane in reversed(self._lanes) for worker in lane)

    def is_starting(self, worker: Worker) -> bool:
        """Whether the worker can be expected to be ready in a moment."""
        return not worker.ready and not self._templates[worker.lane].crash_looping

    def lane(self, priority: Priority) -> Sequence[Worker]:
        return self._lanes[priority]

    def retire(self, worker: Worker) -> None:
        worker.kill()
        self._remove(worker)

    def start(self, call: OpenRequest, core: int) -> None:
        worker = self._assigned[call.request.id] = self._choose(call, core)
        worker.call = call
        worker.place(core)
        if worker.preparing is not None:
            worker.interrupt()  # the request itself will do what the trial run is for
        self._advance(worker)

    def suspend(self, request_id: int) -> None:
        self._assigned[request_id].pause()

    def resume(self, request_id: int, core: int) -> None:
        self._assigned[request_id].place(core)

    def interrupt(self, request_id: int) -> None:
        worker = self._assigned[request_id]
        if worker.call_sent:
            worker.interrupt()
        else:
            self._unassign(worker)
            self._notify(Finished(request_id))

    def kill(self, request_id: int) -> None:
        if worker := self._assigned.get(request_id):
            if worker.call_sent:
                self.retire(worker)
            self._unassign(worker)

    def drop_segment(self, app: int, segment: int) -> None:
        for worker in self:
            worker.drop_segment(app, segment)

    def drop_model(self, model: Model) -> None:
        for worker in self:
            worker.drop_model(model)
            if worker.preparing is model:
                worker.interrupt()
        self._loop.call_later(_ABANDONED_PREPARATION_S, lambda: self._stop_preparing(model))

    def _stop_preparing(self, model: Model) -> None:
        for worker in [worker for worker in self if worker.preparing is model]:
            self.retire(worker)

    def _choose(self, call: OpenRequest, core: int) -> Worker:
        lane, model = self._lanes[call.request.priority], call.ref.model
        best, best_rank = None, 0
        for worker in lane:
            if worker.call is not None or not worker.child.usable:
                continue
            if worker.preparing is not None:
                rank = 3 if worker.preparing is model else 0
            elif model.id not in worker.models:
                rank = 2 if worker.ready else 1
            elif worker.pinned_to == core:
                return worker
            else:
                rank = 4
            if rank > best_rank:
                best, best_rank = worker, rank
        return best or self._add_spare(call.request.priority)

    def _add_spare(self, priority: Priority) -> Worker:
        lane = self._lanes[priority]
        if len(lane) >= 2 * self.width:
            victim = next((worker for worker in reversed(lane) if worker.call is None), None)
            if victim is not None:
                self.retire(victim)
        return self._add(priority)

    def _add(self, priority: Priority) -> Worker:
        worker = Worker(
            self._templates[priority], priority, self._cpus, self._on_reply, self._on_death
        )
        self._lanes[priority].append(worker)
        self.changed = True
        return worker

    def _remove(self, worker: Worker) -> None:
        worker.preparing = None
        self._lanes[worker.lane].remove(worker)
        self._refill(worker.lane)
        self.changed = True

    def _refill(self, priority: Priority) -> None:
        while len(self._lanes[priority]) < self.least:
            self._add(priority)

    def _retire_spare(self, priority: Priority) -> None:
        lane = self._lanes[priority]
        while len(lane) > self.width and not any(worker.preparing for worker in lane):
            idle = [worker for worker in lane if worker.idle]
            if not idle:
                return
            spare = min(idle, key=lambda worker: len(worker.models))
            self.retire(spare)

    def _advance(self, worker: Worker) -> None:
        """Take the worker's call one step closer to running."""
        call = worker.call
        if call is None or worker.child.pid is None or worker.preparing is not None:
            return
        model, now = call.ref.model, time.monotonic()
        if model.id in worker.models:
            if now < call.request.deadline:
                worker.run(call)
        elif model.last_crash and model.crashes.looping and now < model.crashes.not_before:
            self._conclude(worker, call, model.last_crash)
        else:
            worker.prepare(model, warm=False)

    def _unassign(self, worker: Worker) -> None:
        """A preparation outlives the call that began it, or a slow one would never finish."""
        assert worker.call is not None
        del self._assigned[worker.call.request.id]
        worker.call, worker.call_sent = None, False
        if worker.preparing is None:
            worker.rest()
            if len(self._lanes[worker.lane]) > self.width:
                self._retire_spare(worker.lane)
        else:
            worker.pause()
            self.changed = True

    def _conclude(self, worker: Worker, call: OpenRequest, failure: Failure | None) -> None:
        call.failure = failure
        self._unassign(worker)
        self._notify(Finished(call.request.id) if failure is None else Failed(call.request.id))

    def _on_reply(self, worker: Worker, reply: Reply, fd: Fd | None) -> None:
        call = worker.call
        if isinstance(reply, Done) and call is not None and call.request.id == reply.ticket:
            call.outputs, call.spill = reply.outputs, fd
            self._conclude(worker, call, reply.failure)
        elif isinstance(reply, Prepared):
            self._on_prepared(worker, reply.failure)
        elif isinstance(reply, Ready):
            self.changed = True
            worker.enforce()
            self._advance(worker)

    def _on_prepared(self, worker: Worker, failure: Failure | None) -> None:
        model, worker.preparing = worker.preparing, None
        assert model is not None
        self.changed = True
        if failure is None:
            worker.models.add(model.id)
            model.crashes.succeeded()
            model.last_crash = None
            if worker.on_trial:
                model.failed_warm_ups = 0
            if model.image is None:
                worker.drop_model(model)
        else:
            model.failed_warm_ups += 1
        if worker.call is None:
            worker.rest()
            self._retire_spare(worker.lane)
        elif failure is None:
            self._advance(worker)
        else:
            self._conclude(worker, worker.call, failure)

    def _on_death(self, worker: Worker, cause: str) -> None:
        log.warning("a %s worker (pid %s) %s", worker.lane.name, worker.child.pid, cause)
        call, involved = worker.call, worker.call_sent or worker.preparing is not None
        if (model := worker.preparing) is not None:
            model.failed_warm_ups += 1
            model.crashes.failed()
            if not worker.on_trial:
                error = OperationFailedError(
                    f"each worker that opens the model dies; the last {cause}."
                )
                model.last_crash = Failure.of(error)
        self._remove(worker)
        if call is None:
            return
        if involved or self._templates[worker.lane].crash_looping:
            error = OperationFailedError(f"the worker for {call.ref.name!r} {cause}.")
            self._conclude(worker, call, Failure.of(error))
        else:
            self._hand_over(worker, call)

    def _hand_over(self, dead: Worker, call: OpenRequest) -> None:
        """The call never reached that process, so this is no replay."""
        heir = self._assigned[call.request.id] = self._choose(call, dead.core or 0)
        heir.call, heir.core, heir.paused = call, dead.core, dead.paused
        heir.enforce()
        self._advance(heir)
