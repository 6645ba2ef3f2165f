"""What a worker and the broker tell each other about the cores for a request's helpers."""

from __future__ import annotations

import math
import mmap

from trilane.runtime.protocol.channel import Channel
from trilane.runtime.protocol.loan_table import CHANGES, FIRST_CPU, SERIAL_BITS
from trilane.runtime.protocol.worker import Command, Wish
from trilane.runtime.system.shm import Fd
from trilane.workers.compute.native.team import TEAM


class Spreading:
    """Passes the team's wishes to the broker, and the broker's loans to the team."""

    def __init__(self, broker: Channel[Command], own_cpus: int) -> None:
        self._broker, self._own_cpus, self._cpus = broker, own_cpus, own_cpus
        self.known_wish = math.inf
        """How many CPUs the broker knows that the request can use. Only requests get helpers."""
        self._loans, self._worker, self._changes = memoryview(bytes(8)).cast("q"), 0, 0

    def attach(self, worker: int, loan_table: Fd | None) -> None:
        if loan_table:
            table = mmap.mmap(loan_table.number, 0, prot=mmap.PROT_READ)
            self._loans, self._worker = memoryview(table).cast("q"), worker
            TEAM.attach(table, worker, self._on_wish)

    def count_cpus(self) -> int:
        """Count the worker's own CPUs and those that it has on loan."""
        if self._loans[CHANGES] != self._changes:
            self._changes = self._loans[CHANGES]
            borrowers = [loan >> SERIAL_BITS for loan in self._loans[FIRST_CPU:]]
            self._cpus = self._own_cpus + borrowers.count(self._worker)
        return self._cpus

    def _on_wish(self, cpus: int) -> None:
        if cpus > self.known_wish:
            self.known_wish = cpus
            self._broker.send(Wish(cpus))
