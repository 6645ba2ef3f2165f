"""A worker process: it runs what the broker sends, one thing at a time."""

from __future__ import annotations

import contextlib
import select
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from trilane.runtime import memory
from trilane.runtime.channel import Channel
from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import Spec
from trilane.runtime.tensors import Signature, from_wire
from trilane.runtime.worker_protocol import (
    Command,
    Done,
    DropModel,
    DropSegment,
    Prepare,
    Prepared,
    Run,
    Share,
    Stop,
)
from trilane.workers.backends.base import Executable
from trilane.workers.backends.registry import find_backend
from trilane.workers.conversion import Converting
from trilane.workers.failures import failure_of
from trilane.workers.transfer import Segment, Transfer


class _Stopped(BaseException):
    """Unwinds a backend at its checkpoint, past any ``except Exception``."""


@dataclass(slots=True)
class _Model:
    name: str
    signature: Signature
    executable: Executable


def _signature(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Signature:
    return Signature(tuple(map(from_wire, inputs)), tuple(map(from_wire, outputs)))


class Worker:
    def __init__(self, broker: Channel[Command]) -> None:
        self._broker = broker
        self._models: dict[int, _Model] = {}
        self._segments: dict[tuple[int, int], Segment] = {}
        self._put_off: deque[tuple[Command, Fd | None]] = deque()
        self._ticket = 0
        self._transfer: Transfer | None = None
        self._mail = select.poll()
        self._mail.register(broker.socket, select.POLLIN)

    def serve(self) -> NoReturn:
        """Ends with ``EOFError`` or ``ConnectionError`` when the broker is gone."""
        while True:
            self._obey(*(self._put_off.popleft() if self._put_off else self._broker.receive()))

    def _obey(self, command: Command, fd: Fd | None) -> None:
        match command:
            case Run():
                self._broker.send(*self._run(command))
            case Share():
                self._segments[command.app, command.segment] = Segment(fd)
            case Prepare():
                self._broker.send(self._prepare(command, fd))
            case DropSegment():
                del self._segments[command.app, command.segment]
                self._transfer = None
            case DropModel():
                self._models.pop(command.model).executable.close()

    def _checkpoint(self) -> None:
        while self._mail.poll(0):
            try:
                command, fd = self._broker.receive()
            except EOFError:
                raise _Stopped from None
            if isinstance(command, DropSegment):
                self._obey(command, fd)  # it is not this run's, and need not wait for a long one
            elif not isinstance(command, Stop):
                self._put_off.append((command, fd))
            elif command.ticket == self._ticket:
                raise _Stopped

    def _run(self, run: Run) -> tuple[Done, Fd | None]:
        self._ticket = run.ticket
        model = self._models[run.model]
        try:
            transfer = self._transfer
            if transfer is None or not transfer.suits(run):
                transfer = Transfer(run, model.name, model.signature, self._segments)
                self._transfer = transfer
            arrays = model.executable.run(transfer.inputs, self._checkpoint)
            self._checkpoint()  # if the broker has died, the caller has its buffers back
            outputs, spill = transfer.deliver(arrays)
        except _Stopped:
            return Done(run.ticket), None
        except Exception as error:
            return Done(run.ticket, failure=failure_of(error)), None
        return Done(run.ticket, outputs), spill

    def _prepare(self, prepare: Prepare, image: Fd | None) -> Prepared:
        self._ticket, compiled = prepare.ticket, prepare.compiled
        try:
            if image is None:
                raise ResourceExhaustedError("the worker is out of file descriptors.")
            executable = find_backend(compiled.device)[1].open(memory.map_frozen(image))
        except Exception as error:
            return Prepared(failure_of(error))
        signature = _signature(compiled.inputs, compiled.outputs)
        if compiled.own is not None:
            executable = Converting(executable, signature, _signature(*compiled.own))
        self._models[prepare.model] = _Model(prepare.name, signature, executable)
        if prepare.warm:
            # A trial run that fails has made its point; a real one will report what is wrong.
            with contextlib.suppress(_Stopped, Exception):
                executable.warm(self._checkpoint)
        return Prepared()
