"""Compilations: each in a process of its own, a few at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trilane.runtime.errors import OperationFailedError
from trilane.runtime.protocol.client import Failure
from trilane.runtime.protocol.worker import (
    CompileResult,
    NotCompiled,
    Offer,
    Proceed,
    Ready,
    Reply,
    Task,
)
from trilane.runtime.system.shm import Fd
from trilane.scheduler.processes.children import Child, ForkServer
from trilane.scheduler.state import Client, Model

_AT_ONCE = 4


@dataclass(eq=False)
class _Job:
    model: Model
    owner: Client | Model
    task: Task
    source: Fd | None
    child: Child | None = None
    device: str | None = None  # the one that it is trying


class Compilers:
    """Each app has one compilation going at most, so that none can keep the others waiting.

    ``on_offer`` hears a model's key, and ends the compilation by saying that it has that model.
    """

    def __init__(
        self,
        fork_server: ForkServer,
        on_offer: Callable[[Model, bytes], bool],
        on_finding: Callable[[Model, CompileResult, Fd | None], None],
    ) -> None:
        self._fork_server = fork_server
        self._on_offer = on_offer
        self._on_finding = on_finding
        self._jobs: dict[Model, _Job] = {}

    def start(self, model: Model, app: Client | None, task: Task, source: Fd | None) -> None:
        self._jobs[model] = _Job(model, app or model, task, source)
        self._start_more()

    def abandon(self, model: Model) -> None:
        job = self._jobs.pop(model, None)
        if job is not None and job.child is not None:
            job.child.kill()
            job.child = None
            self._start_more()

    def _start_more(self) -> None:
        busy = {job.owner for job in self._jobs.values() if job.child is not None}
        for job in self._jobs.values():
            if len(busy) < _AT_ONCE and job.owner not in busy:
                busy.add(job.owner)
                job.child = Child(
                    self._fork_server,
                    "compile",
                    partial(self._on_reply, job),
                    partial(self._on_death, job),
                )

    def _on_reply(self, job: _Job, reply: Reply, fd: Fd | None) -> None:
        if job.child is None:
            return
        if isinstance(reply, Ready):
            job.child.send(job.task, job.source)
        elif isinstance(reply, CompileResult):
            self.abandon(job.model)
            self._on_finding(job.model, reply, fd)
        elif isinstance(reply, Offer):
            job.device = reply.device
            if self._on_offer(job.model, reply.key):
                self.abandon(job.model)
            else:
                job.child.send(Proceed())

    def _on_death(self, job: _Job, cause: str) -> None:
        hint = f" It was on the device {job.device!r}; another may do." if job.device else ""
        error = OperationFailedError(f"the compiler {cause}.{hint}")
        self._on_reply(job, NotCompiled(Failure.of(error)), None)
