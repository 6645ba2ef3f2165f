"""The part of the world that checks each of the dispatcher's actions as it obeys it."""

import collections

from tests.scheduler.simulation.process import Process
from trilane import RequestStatus
from trilane.runtime.protocol.worker import DropModel
from trilane.scheduler.pool import events as pool
from trilane.scheduler.pool.limits import SLOT_LOAD_S, SLOT_PATIENCE_S


class ActionJudge:
    def send(self, event):
        actions = self.dispatcher.handle(event, self.now)
        for action in actions:
            if isinstance(action, pool.Spawn):
                assert action.worker not in self.processes
                assert action.slot is None or all(p.slot != action.slot for p in self.alive)
                self.processes[action.worker] = Process(action.worker, action.lane, action.slot)
            elif isinstance(action, pool.WorkerAction):
                process = self.processes[action.worker]
                assert not process.terminated
                assert process.started or isinstance(action, pool.Terminate)
                getattr(self, f"on_{type(action).__name__.lower()}")(action, process)
            elif isinstance(action, pool.Announce):
                self.unannounced.remove(action.reference)
                if self.reload and action.reference in self.reload.waiting:
                    self.reload.the_answer_is_true(action)
            elif judge := getattr(self, f"after_{type(action).__name__.lower()}", None):
                judge(action)
        return actions

    def after_wait(self, _):
        self.most_waiting = max(self.most_waiting, len(self.pool.assigned))

    def after_join(self, join):
        self.requests[join.id] = (self.contract.open | self.contract.ended)[join.id].request
        self.members[join.id] = join.members

    def after_deliver(self, deliver):
        (process,) = (p for p in self.alive if getattr(p.task, "request", None) == deliver.id)
        assert process.has_computed and not process.interrupted
        assert self.outcomes.keys().isdisjoint(deliver.members)
        process.delivering = deliver.members

    def after_requeue(self, requeue):
        assert not self.is_being_written(requeue.id)

    def is_being_written(self, member):
        return any(member in (p.delivering or ()) and not p.dead for p in self.alive)

    def on_terminate(self, _, process):
        process.terminated = True
        if isinstance(process.task, pool.Run) and process.slot:
            has_hung = process.abandoned and process.task_s >= SLOT_PATIENCE_S - 1e-9
            assert process.dead or has_hung, "a run cost its slot's worker, and might have ended"
        elif isinstance(process.task, pool.Load) and process.slot:
            is_wanted = process.task.model in self.models and not process.dead
            assert not is_wanted or process.task_s >= SLOT_LOAD_S - 1e-6
            self.troubled.add(process.task.model)
        elif isinstance(process.task, pool.Run):
            self.costly.add((request := self.requests[process.task.request]).model)
            is_fit = not (process.dead or process.replies or process.abandoned or request.is_burst)
            is_fit &= request.id not in self.troubled and request.model in process.models
            assert not (is_fit and request.model in process.cooperating), "it had checkpoints"

    def on_pin(self, pin, process):
        assert not process.slot
        process.pinned_to = pin.core

    def on_stop(self, _, process):
        assert not process.stopped and not process.slot
        process.stopped = True

    def on_continue(self, _, process):
        assert process.stopped
        process.stopped = False

    def on_load(self, load, process):
        assert load.model in self.models and load.model not in process.models
        assert self.accelerator_of(load.model) == (process.slot and process.slot[0])
        for other in process.models:
            assert self.devices[other] == self.devices[load.model] != "python", "strangers share"
        assert process.code is None, "another model's imports are still there"
        process.code = load.model if self.devices[load.model] == "python" else None
        self.begin(load, process)

    def on_trial(self, trial, process):
        assert trial.model in process.models
        self.begin(trial, process)

    def on_run(self, run, process):
        request = self.requests[run.request]
        assert request.id not in self.runs | self.outcomes.keys(), "a request was replayed"
        assert self.now < request.deadline, "an expired request started"
        assert (
            process.slot or request.priority is process.lane
        ) and request.model in process.models
        self.runs.add(request.id)
        self.begin(run, process)

    def begin(self, task, process):
        assert process.task is None, "a worker does one thing at a time"
        process.task, process.task_s, process.interrupted = task, 0.0, False

    def on_interrupt(self, _, process):
        assert isinstance(process.task, pool.Run | pool.Trial) and not process.interrupted
        process.task_s, process.interrupted = 0.0, True

    def on_abandon(self, _, process):
        assert process.slot or self.requests[process.task.request].model in process.cooperating
        assert not process.abandoned
        process.task_s, process.interrupted, process.abandoned = 0.0, True, True
        if process.has_computed:  # It may be writing, so the broker kills it and closes its socket.
            process.dead = True
            process.replies = collections.deque([pool.Died(process.id, "was stopped")])

    def on_send(self, send, process):
        if isinstance(send.command, DropModel):
            process.models.remove(send.command.model)
        else:
            process.polls = send.command.on

    def after_report(self, report):
        request = self.requests[report.id]
        assert report.id not in self.outcomes, "a request got a second outcome"
        self.outcomes[report.id] = report.status
        running = [p for p in self.alive if getattr(p.task, "request", None) == report.id]
        assert all(p.abandoned for p in running), "the caller heard while a worker could write"
        assert not self.is_being_written(report.id), "the caller heard while its batch could write"
        if report.status is RequestStatus.FINISHED and not request.is_batch:
            assert report.id in self.answered
        if report.status is RequestStatus.FAILED:
            assert report.failure is not None
            place = request.accelerator or request.priority.name
            assert self.troubled & {request.id, request.model, place}
