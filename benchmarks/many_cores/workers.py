"""The simulated workers, which obey the pool's actions and reply as time passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.many_cores.hardware import Clock, Cpus, Task
from benchmarks.many_cores.scenes import Costs
from trilane.scheduler.policy import events as policy
from trilane.scheduler.pool import events as pool

_START_S, _PREPARATION_S = 0.01, 0.002
"""To fork a worker, and to load or try a model. These are assumed, and end before any measuring."""


class Job(NamedTuple):
    """A kind of request: its model, its worker's time on one core, and the cores it could use."""

    model: int
    each_s: float
    wish: int = 1


@dataclass
class Process:
    core: int = 0
    is_stopped: bool = False
    is_warm: bool = False
    borrowed: tuple[int, ...] = ()
    helper_threads: int = 0
    task: Task | None = None


class Workers:
    def __init__(
        self,
        clock: Clock,
        cpus: Cpus,
        costs: Costs,
        spread: bool,
        reply: Callable[[pool.Event], None],
    ) -> None:
        self._clock, self._cpus, self._costs = clock, cpus, costs
        self._spread, self._reply = spread, reply
        self.by_id: dict[int, Process] = {}
        self._of_request: dict[int, Process] = {}

    def obey(self, action: pool.WorkerAction) -> None:
        process = self.by_id.setdefault(action.worker, Process())
        match action:
            case pool.Spawn():
                self._clock.at(self._clock.now + _START_S, self._reply, pool.Ready(action.worker))
            case pool.Terminate():
                process.is_stopped = True
                del self.by_id[action.worker]
            case pool.Pin():
                process.core = action.core
            case pool.Stop() | pool.Continue():
                process.is_stopped = isinstance(action, pool.Stop)
            case pool.Load():
                process.is_warm = True
                self._begin(process, _PREPARATION_S, pool.Loaded(action.worker))
            case pool.Trial():
                self._begin(process, _PREPARATION_S, pool.Done(action.worker))
            case pool.Interrupt() | pool.Send():
                pass  # A trial run is about to end anyway.
            case _:
                raise NotImplementedError(f"the simulated workers do not know {action}")
        self._place(process)

    def run(self, run: pool.Run, job: Job, count: int) -> None:
        process = self._of_request[run.request] = self.by_id[run.worker]
        seconds = self._costs.wake_s + count * job.each_s
        self._begin(process, seconds, pool.Done(run.worker), run.request)
        self._place(process)
        if self._spread and job.wish > run.wish:
            self._reply(pool.Wished(run.worker, job.wish))

    def lend(self, lend: policy.Lend) -> None:
        if process := self._of_request.get(lend.id):
            process.borrowed = lend.cores
            process.helper_threads = max(process.helper_threads, len(lend.cores))
            self._place(process)

    def revoke(self, request: int, each_s: float, followers: int) -> int:
        """Take back a convoy's requests that have not begun, and return how many they are."""
        process = self._of_request.get(request)
        if process is None or process.task is None:
            return 0
        self._place(process)
        unstarted = max(min(int(process.task.left_s / each_s), followers), 0)
        process.task.left_s -= unstarted * each_s
        self._place(process)
        return unstarted

    def _begin(self, process: Process, seconds: float, reply: pool.Event, request: int = 0) -> None:
        process.task = Task(seconds, partial(self._end, process, reply, request))

    def _end(self, process: Process, reply: pool.Event, request: int) -> None:
        process.task, process.borrowed = None, ()
        self._of_request.pop(request, None)
        self._reply(reply)

    def _place(self, process: Process) -> None:
        if process.task:
            cpus = () if process.is_stopped else (process.core, *process.borrowed)
            self._cpus.place(process.task, cpus, self._costs.speed(1 + len(process.borrowed)))
