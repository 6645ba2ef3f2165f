"""The queue of compilations, each of which gets a process of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trilane.runtime.constraints import Priority
from trilane.runtime.errors import OperationFailedError, ResourceExhaustedError
from trilane.runtime.protocol import worker as messages
from trilane.runtime.protocol.client import Load
from trilane.runtime.protocol.records import Failure
from trilane.runtime.protocol.worker import CompileResult, Reply, Task
from trilane.runtime.system.shm import Fd
from trilane.scheduler.processes.forkserver import Child, ForkServer
from trilane.scheduler.state import Client, Model

_AT_ONCE = 4


@dataclass(eq=False)
class _Compilation:
    model: Model
    owner: object
    priority: Priority
    task: Task
    source: Fd | None
    compiler: Child | None = None
    core_crash: str | None = None
    """How an earlier compiler ended while the compute core had the model."""

    @property
    def is_for_any_device(self) -> bool:
        return not isinstance(self.task, Load) or self.task.device == "auto"


class CompileQueue:
    """Runs a few compilations at a time, and one for each client or reload, so that none hogs it.

    Those of a lower priority do not count towards either limit, so they never hold up a higher one.

    Before it compiles, a compiler offers the model's key. If ``on_offer`` says that the daemon has
    that model already, the compilation ends there. Otherwise ``on_result`` gets its result.
    """

    def __init__(
        self,
        fork_server: ForkServer,
        on_offer: Callable[[Model, bytes], bool],
        on_result: Callable[[Model, CompileResult, Fd | None], None],
    ) -> None:
        self.fork_server, self.on_offer, self.on_result = fork_server, on_offer, on_result
        self._compilations: dict[Model, _Compilation] = {}

    def add(self, model: Model, owner: object, task: Task, source: Fd | None) -> None:
        priority = task.priority if isinstance(task, Load) else Priority.MID
        if isinstance(owner, Client):
            priority = min(priority, owner.max_priority)
        self._compilations[model] = _Compilation(model, owner, priority, task, source)
        self._start_more()

    def remove(self, model: Model) -> None:
        """End a model's compilation, if it has one."""
        compilation = self._compilations.pop(model, None)
        if compilation is not None and compilation.compiler is not None:
            compilation.compiler.kill()
            compilation.compiler = None
            self._start_more()

    def restart(self, model: Model) -> None:
        """Give a model's compilation a new process, since its own has died."""
        self._compilations[model].compiler = None
        self._start_more()

    def _start_more(self) -> None:
        busy: list[object] = []
        # Highest first, and within a priority those that have begun, and then the oldest.
        for each in sorted(
            self._compilations.values(), key=lambda each: (-each.priority, each.compiler is None)
        ):
            if each.compiler is None and len(busy) < _AT_ONCE and each.owner not in busy:
                each.compiler = _Compiler(self, each)
            if each.compiler is not None:
                busy.append(each.owner)


class _Compiler(Child):
    def __init__(self, queue: CompileQueue, compilation: _Compilation) -> None:
        super().__init__(queue.fork_server, "compile", compilation.priority)
        self._queue, self._compilation = queue, compilation
        self._device: str | None = None

    def on_reply(self, reply: Reply, fd: Fd | None) -> None:
        queue, model = self._queue, self._compilation.model
        if isinstance(reply, messages.Ready):
            self.send(self._compilation.task, self._compilation.source)
        elif isinstance(reply, messages.Noted) and fd is None:
            shortage = ResourceExhaustedError("the daemon is out of file descriptors.")
            self.on_reply(messages.NotCompiled(Failure.of(shortage)), None)
        elif isinstance(reply, messages.Noted):
            model.notes = fd
        elif isinstance(reply, CompileResult):
            queue.remove(model)
            queue.on_result(model, reply, fd)
        elif isinstance(reply, messages.Offer):
            self._device = reply.device
            if queue.on_offer(model, reply.key):
                queue.remove(model)
            else:
                self.send(messages.Proceed(self._compilation.core_crash))

    def on_death(self, cause: str) -> None:
        """Fail the load, unless the compute core had the model and another device may take it."""
        compilation = self._compilation
        if self._device == "core" and compilation.is_for_any_device and not compilation.core_crash:
            compilation.core_crash = cause
            self._queue.restart(compilation.model)
            return
        hint = f" It was on the device {self._device!r}; another may do." if self._device else ""
        error = OperationFailedError(f"the compiler {cause}.{hint}")
        self.on_reply(messages.NotCompiled(Failure.of(error)), None)
