"""A worker process: it runs what the broker sends, one thing at a time."""

from __future__ import annotations

import contextlib
import select
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import NoReturn

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.protocol.channel import Channel
from trilane.runtime.protocol.client import BurstChannel
from trilane.runtime.protocol.worker import (
    Command,
    Done,
    DropModel,
    DropSegment,
    Interrupt,
    Poll,
    Prepare,
    Prepared,
    Run,
    Share,
    TrimModel,
)
from trilane.runtime.system import linux
from trilane.runtime.system.shm import Fd
from trilane.workers.backends.registry import Registry
from trilane.workers.errors import failure_of
from trilane.workers.execution.burst import Burst
from trilane.workers.execution.interrupter import Interrupter
from trilane.workers.execution.io_binding import Delivery, Transfer
from trilane.workers.execution.loaded_model import Compute, OpenModel
from trilane.workers.execution.segments import Imported, Segment

_MOST_TRANSFERS = 64
_LINGER_S = 0.001
"""A worker stays awake this long for its next request, since a core that has slept runs slowly.
After a shorter request it waits only as long as that took, to leave a busy machine's cores free."""


class _Stopped(BaseException):
    """Unwinds a backend at its checkpoint, past any ``except Exception``."""


class Worker:
    def __init__(self, broker: Channel[Command], settings: Settings, registry: Registry) -> None:
        self._broker, self._registry = broker, registry
        self._threads = settings.cores_per_worker
        self._max_spill_bytes = settings.max_client_memory_mb * MIB
        self._models: dict[int, OpenModel] = {}
        self._segments: dict[tuple[int, int], Segment] = {}
        self._put_off: deque[tuple[Command, Fd | None]] = deque()
        self._ticket = self._model_id = 0
        self._transfers: dict[tuple[int, int], Transfer] = {}  # the last of some apps and models
        self._interrupter = Interrupter(self._interrupt)
        self._unwound: TracebackType | None = None
        """A stopped run's frames. They may hold much memory, so are freed after the answer."""
        self._polls, self._awake_until = False, 0.0
        self._linger_s = 0 if settings.power == "save" else _LINGER_S
        self._mail = select.poll()
        self._mail.register(broker.socket, select.POLLIN)

    def serve(self) -> NoReturn:
        """Ends with ``EOFError`` or ``ConnectionError`` when the broker is gone."""
        while True:
            while self._put_off:
                self._obey(*self._put_off.popleft())
            while (self._polls or time.monotonic() < self._awake_until) and not self._mail.poll(0):
                linux.yield_core()
            self._obey(*self._broker.receive())

    def _obey(self, command: Command, fd: Fd | None) -> None:
        match command:
            case Run():
                started = time.monotonic()
                self._broker.send(*self._run(command))
                self._unwound, ended = None, time.monotonic()
                self._awake_until = ended + min(ended - started, self._linger_s)
            case Share():
                segment = Imported(fd, command.window) if command.window else Segment(fd)
                self._segments[command.app, command.segment] = segment
            case Prepare():
                self._broker.send(self._prepare(command, fd))
            case DropSegment():
                del self._segments[command.app, command.segment]
                self._transfers.clear()
            case DropModel():
                self._models.pop(command.model).executable.close()
                self._tend_interrupter()
                linux.trim_heap()
            case TrimModel():
                self._models[command.model].executable.trim()
                linux.trim_heap()
            case Poll():
                self._polls = command.on

    def _checkpoint(self) -> None:
        while self._mail.poll(0):
            try:
                command, fd = self._broker.receive()
            except EOFError:
                raise _Stopped from None
            if isinstance(command, DropSegment):
                self._obey(command, fd)  # it is not this run's, and need not wait for a long one
            elif not isinstance(command, Interrupt):
                self._put_off.append((command, fd))
            elif command.ticket == self._ticket:
                raise _Stopped

    def _run(self, run: Run) -> tuple[Done, Fd | None]:
        self._ticket, self._model_id = run.ticket, run.model
        model = self._models[run.model]
        try:
            transfer = self._transfers.get((run.app, run.model))
            if transfer is None or not transfer.suits(run):
                transfer = self._new_transfer(run, model)
            if run.burst:
                return self._burst(run, run.burst, partial(self._compute, model.run, transfer))
            compute = model.profiler(run.profile_runs) if run.profile_runs else model.run
            outputs, spill = self._compute(compute, transfer)
        except _Stopped as stop:
            self._unwound = stop.__traceback__
            return Done(run.ticket), None
        except Exception as error:
            return Done(run.ticket, failure=failure_of(error)), None
        return Done(run.ticket, outputs), spill

    def _new_transfer(self, run: Run, model: OpenModel) -> Transfer:
        if len(self._transfers) >= _MOST_TRANSFERS:
            self._transfers.clear()
        transfer = Transfer(run, model.signature, self._segments, self._max_spill_bytes)
        self._transfers[run.app, run.model] = transfer
        return transfer

    def _compute(self, compute: Compute, transfer: Transfer) -> Delivery:
        try:
            for segment in transfer.imported:
                segment.begin_access()
            arrays = compute(transfer.inputs, self._checkpoint)
            self._checkpoint()  # if the broker has died, the caller has its buffers back
            return transfer.deliver(arrays)
        finally:
            for segment in transfer.imported:
                segment.end_access()

    def _burst(
        self, run: Run, channel: BurstChannel, compute: Callable[[], Delivery]
    ) -> tuple[Done, None]:
        def read_mail() -> None:
            """Between runs, other models may be dropped."""
            self._checkpoint()
            while self._put_off:
                self._obey(*self._put_off.popleft())

        segments = {
            n: self._segments[run.app, n] for n in (channel.ring, channel.done, channel.control)
        }
        Burst(channel, segments).serve(compute, self._broker.socket.fileno(), read_mail)
        return Done(run.ticket), None

    def _prepare(self, prepare: Prepare, image: Fd | None) -> Prepared:
        self._ticket, self._model_id = prepare.ticket, prepare.model
        try:
            if image is None:
                raise ResourceExhaustedError("the worker is out of file descriptors.")
            model = OpenModel(self._registry, prepare.compiled, image, self._threads)
        except Exception as error:
            return Prepared(failure_of(error))
        self._models[prepare.model] = model
        self._tend_interrupter()
        if prepare.warm:
            with contextlib.suppress(_Stopped):
                self._checkpoint()
                model.warm(self._checkpoint)
        return Prepared()

    def _interrupt(self) -> None:
        if model := self._models.get(self._model_id):
            model.executable.interrupt()

    def _tend_interrupter(self) -> None:
        self._interrupter.keep(any(model.interruptible for model in self._models.values()))
