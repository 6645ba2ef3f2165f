"""A burst in its worker: one long request, which runs the model whenever its client asks."""

from __future__ import annotations

import math
import os
import select
import time
from collections.abc import Callable, Mapping

from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol import control_block
from trilane.runtime.protocol.channel import encode
from trilane.runtime.protocol.client import Outcome
from trilane.runtime.protocol.records import BurstChannel, Failure, Output
from trilane.workers.errors import failure_of
from trilane.workers.execution.housekeeper import Housekeeper
from trilane.workers.execution.io_binding import Delivery
from trilane.workers.execution.segments import Imported, Segment
from trilane.workers.execution.surplus import LONG_RUN_S


class Burst:
    """The worker's end of a burst. It checks the segments, which come from the client."""

    def __init__(
        self, channel: BurstChannel, segments: Mapping[int, Segment], count_cpus: Callable[[], int]
    ) -> None:
        self._ring, self._done = _eventfd(segments[channel.ring]), _eventfd(segments[channel.done])
        self._polls, self._count_cpus = channel.polls, count_cpus
        self._block = segments[channel.control].mapping
        if isinstance(segments[channel.control], Imported) or len(self._block) < control_block.SIZE:
            raise InvalidArgumentError(
                f"a burst's control block must be a memfd of {control_block.SIZE} bytes."
            )
        self._serial = self._length = 0

    def serve(
        self,
        run: Callable[[], Delivery],
        command_fd: int,
        handle_commands: Callable[[], None],
        housekeeper: Housekeeper,
        after_run: Callable[[float], None],
    ) -> None:
        """Call ``run`` each time that the client writes to its eventfd, and report the result.

        ``handle_commands`` is called whenever ``command_fd`` is readable. This goes on until the
        client closes the burst, or ``handle_commands`` raises. ``after_run`` gets the CPU
        seconds of each run that is long.
        """
        ring, done, block = self._ring, self._done, self._block
        poller = select.poll()
        for fd in (ring, command_fd):
            poller.register(fd, select.POLLIN)
        runs, written, written_cpus = 0, None, 0
        awake_until = math.inf if self._polls else 0.0
        self._write_outcome(Outcome(0, RequestStatus.RUNNING))
        control_block.REPORT.pack_into(block, 0, runs, 0, 0, self._serial, self._length, 0)
        os.eventfd_write(done, 1)
        while True:
            ready = housekeeper.wait(poller, awake_until)
            if len(ready) > 1 or ready[0][0] == command_fd:
                handle_commands()
                continue
            os.eventfd_read(ring)
            if block[control_block.CLOSING_OFFSET]:
                return
            started, started_cpu_s = time.monotonic(), time.thread_time()
            control_block.BUSY_SINCE.pack_into(block, control_block.BUSY_OFFSET, started)
            try:
                result: tuple[Output, ...] | Failure = run()[0]
            except Exception as error:
                result = failure_of(error)
            if (cpus := self._count_cpus()) != written_cpus or result is not written:
                written, written_cpus = result, cpus
                self._write_outcome(_outcome(result, cpus))
            runs, ended = runs + 1, time.monotonic()
            control_block.REPORT.pack_into(
                block, 0, runs, started, ended, self._serial, self._length, 0
            )
            os.eventfd_write(done, 1)
            if ended - started > LONG_RUN_S:
                after_run(time.thread_time() - started_cpu_s)

    def _write_outcome(self, outcome: Outcome) -> None:
        """Write an outcome to the control block, under a new serial number."""
        packet = encode(outcome)
        self._block[control_block.OUTCOME_OFFSET : control_block.OUTCOME_OFFSET + len(packet)] = (
            packet
        )
        self._serial, self._length = (self._serial + 1) % 2**32, len(packet)


def _eventfd(segment: Segment) -> int:
    if not isinstance(segment, Imported) or segment.kind != "anon_inode:[eventfd]":
        raise InvalidArgumentError("a burst's ring and done segments must be eventfds.")
    return segment.fd.number


def _outcome(result: tuple[Output, ...] | Failure, cpus: int) -> Outcome:
    if isinstance(result, Failure):
        return Outcome(0, RequestStatus.FAILED, result)
    return Outcome(0, RequestStatus.FINISHED, outputs=result, cores=cpus)
