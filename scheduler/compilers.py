"""Compilations: each in a process of its own, a few at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trilane.runtime.errors import OperationFailedError
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import Failure
from trilane.runtime.worker_protocol import Compile, Compiled, NotCompiled, Ready, Reply
from trilane.scheduler.children import Child, Template
from trilane.scheduler.records import Model

_AT_ONCE = 4


@dataclass(eq=False)
class _Job:
    model: Model
    order: Compile
    source: Fd
    child: Child | None = None


class Compilers:
    """Each app has one compilation going at most, so that none can keep the others waiting."""

    def __init__(
        self,
        template: Template,
        on_result: Callable[[Model, Compiled | NotCompiled, Fd | None], None],
    ) -> None:
        self._template = template
        self._on_result = on_result
        self._jobs: dict[Model, _Job] = {}

    def compile(self, model: Model, order: Compile, source: Fd) -> None:
        self._jobs[model] = _Job(model, order, source)
        self._start_more()

    def abandon(self, model: Model) -> None:
        job = self._jobs.pop(model, None)
        if job is not None and job.child is not None:
            job.child.kill()
            job.child = None
            self._start_more()

    def _start_more(self) -> None:
        busy = {job.model.app for job in self._jobs.values() if job.child is not None}
        for job in self._jobs.values():
            if len(busy) < _AT_ONCE and job.model.app not in busy:
                busy.add(job.model.app)
                job.child = Child(
                    self._template,
                    "compile",
                    partial(self._on_reply, job),
                    partial(self._on_death, job),
                )

    def _on_reply(self, job: _Job, reply: Reply, fd: Fd | None) -> None:
        if isinstance(reply, Ready) and job.child is not None:
            job.child.send(job.order, job.source)
        elif isinstance(reply, Compiled | NotCompiled):
            self.abandon(job.model)
            self._on_result(job.model, reply, fd)

    def _on_death(self, job: _Job, cause: str) -> None:
        error = OperationFailedError(f"the compiler {cause}.")
        self._on_reply(job, NotCompiled(Failure.of(error)), None)
