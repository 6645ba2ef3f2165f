"""What a Python model may ask of the process that runs it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from trilane.runtime.config.address import Address
from trilane.runtime.constraints import Priority
from trilane.workers.backends.base import Checkpoint


class Context:
    """There is one in each process. Outside a worker it has no daemon, and never a run.

    A model's other threads may call ``checkpoint`` too. That reads the worker's socket, so ``lock``
    keeps them from doing so at once, and after their run has ended.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.daemon: tuple[Address, Priority] | None = None
        """The address of the worker's daemon, and its lane."""
        self.cooperate: Callable[[], None] = lambda: None
        """Tells the broker that the running model has checkpoints."""
        self.lock = threading.RLock()
        self._checkpoint: Checkpoint | None = None

    @property
    def is_running(self) -> bool:
        return self._checkpoint is not None

    def begin(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def end(self) -> None:
        with self.lock:
            self._checkpoint = None

    def checkpoint(self) -> None:
        with self.lock:
            if self._checkpoint is not None:
                self.cooperate()
                self._checkpoint()


CONTEXT = Context()
os.register_at_fork(after_in_child=CONTEXT.reset)  # A model's subprocess is no worker.


def checkpoint() -> None:
    """Raise if the running request has been cancelled or has timed out. Elsewhere, do nothing.

    A model that calls it is stopped without costing its worker. What it raises derives from
    ``BaseException``, and must be let through. A call costs about a microsecond.
    """
    CONTEXT.checkpoint()
