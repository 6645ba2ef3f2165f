"""Hearing from the broker in the middle of a run."""

from __future__ import annotations

import math
import mmap
import select
import time
from collections import deque
from collections.abc import Callable

from trilane.runtime.protocol import worker as messages
from trilane.runtime.protocol.channel import Channel
from trilane.runtime.protocol.worker import Command
from trilane.runtime.system import linux, shm
from trilane.runtime.system.shm import Fd
from trilane.workers.execution.chores import Chores

_UNDISTURBED_S = 0.05
"""A run makes no way for chores until it has lasted this long."""


class Interrupted(BaseException):
    """Unwinds a backend at its checkpoint, past any ``except Exception``."""


class Checkpoints:
    """Reads the commands that arrive during a run. Most are ``deferred`` until it has ended."""

    def __init__(
        self,
        broker: Channel[Command],
        unmapping: Chores,
        drop_segment: Callable[[messages.DropSegment], None],
    ) -> None:
        self._broker, self._unmapping, self._drop_segment = broker, unmapping, drop_segment
        self.poller = select.poll()
        self.poller.register(broker.socket, select.POLLIN)
        self.deferred: deque[tuple[Command, Fd | None]] = deque()
        self.started = 0.0
        """When the present run began."""
        self.is_interrupted = False
        """This stays set until the next run, in case a model catches what is raised."""
        self.writing: bytearray | mmap.mmap = bytearray(1)
        """Its byte is 1 from before a run's last checkpoint until its outputs are written."""
        self._writing_file: Fd | None = None
        self._cooperating: set[int] = set()
        self._word: messages.Word | None = None

    def check(self) -> None:
        """Raise if the run is interrupted or the broker is gone. Backends call it between steps."""
        while not self.is_interrupted and self.poller.poll(0):
            self._receive()
        if self.is_interrupted:
            raise Interrupted
        unmapping = self._unmapping
        if unmapping.due_at != math.inf and time.monotonic() > self.started + _UNDISTURBED_S:
            unmapping.take_turn()

    def yield_and_check(self) -> None:
        """Offer the core first. The kernel may have preempted the broker for this worker."""
        linux.yield_core()
        self.check()

    def wait_for_word(self) -> messages.Word:
        """Sleep until the broker lets the run go on, or raise if it interrupts it instead."""
        while self._word is None and not self.is_interrupted:
            self._receive()
        if (word := self._word) is None:
            raise Interrupted
        self._word = None
        return word

    def cooperate(self, model: int) -> None:
        """Tell the broker, once, that a model's runs can be abandoned, and show it ``writing``."""
        if model not in self._cooperating:
            if self._writing_file is None:
                file = shm.allocate("writing", 1)
                self.writing, self._writing_file = shm.map_writable(file), file
            self._cooperating.add(model)
            self._broker.send(messages.Cooperating(model), self._writing_file)

    def forget(self, model: int) -> None:
        self._cooperating.discard(model)

    def _receive(self) -> None:
        try:
            command, fd = self._broker.receive()
        except EOFError:
            command, fd = messages.Interrupt(), None
        if isinstance(command, messages.Interrupt):
            self.is_interrupted, self._word = True, None
        elif isinstance(command, messages.Word):
            self._word = command
        elif isinstance(command, messages.DropSegment):  # This request does not use it.
            self._drop_segment(command)
        else:
            self.deferred.append((command, fd))
