"""Generators: requests that give several results, each of which the broker passes on."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.client import Partial, Submit
from trilane.runtime.protocol.worker import Next, Yielded
from trilane.runtime.system.shm import Fd
from trilane.scheduler.policy import events
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.processes.workers import WorkerProcess
from trilane.scheduler.state import Client, OpenRequest

MAX_UNREAD, MAX_UNREAD_BYTES = 8, 16 * MIB
"""A generator waits once this much is unread, and goes on when half as much is."""


class Generators:
    """Keeps each generator close to its reader. Its worker needs ``Next`` after each result."""

    def __init__(
        self,
        settings: Settings,
        policy: Scheduler,
        workers: Mapping[int, WorkerProcess],
        decide: Callable[[events.Event], None],
    ) -> None:
        self._settings, self._policy = settings, policy
        self._workers, self._decide = workers, decide
        self._unread: dict[OpenRequest, list[int]] = {}
        """For each open generator, the sizes of the results that its reader has yet to take."""
        self._behind: set[OpenRequest] = set()

    def check(self, client: Client, submit: Submit) -> None:
        """Raise if a generator is refused. There is a limit, since each may hold a worker."""
        if submit.burst or submit.profile_runs or submit.state or submit.outputs:
            raise InvalidArgumentError(
                "a generator has no output slots and no state, and is no burst and no profile."
            )
        peers = [each.client for each in self._unread if each.submit.priority is submit.priority]
        for holder, count, limit in (
            ("this client", peers.count(client), "max_client_generators"),
            ("the daemon", len(peers), "max_generators"),
        ):
            if count >= getattr(self._settings, limit):
                raise ResourceExhaustedError(
                    f"{holder} has {count} {submit.priority.name} generators open, which is the "
                    f"limit {limit}. Read one to its end, or close it."
                )

    def open(self, request: OpenRequest) -> None:
        self._unread[request] = []

    def close(self, request: OpenRequest) -> None:
        del self._unread[request]
        self._behind.discard(request)

    def on_yielded(self, request: OpenRequest, yielded: Yielded, file: Fd | None) -> None:
        client, submit, unread = request.client, request.submit, self._unread[request]
        _, timings = self._policy.progress(request.id, time.monotonic())
        figures = timings.as_reported(self._settings.cores_per_worker)
        partial = Partial(
            submit.request, RequestStatus.FINISHED, None, False, yielded.outputs, *figures
        )
        client.direct.get(submit.direct, client.lifeline).send(partial, file)
        unread.append(yielded.size)
        if len(unread) > 1 and _fullness(unread) >= 1:
            self._behind.add(request)
            self._decide(events.ReaderBehind(request.id))
        else:
            self._go_on(request)

    def on_taken(self, client: Client, number: int) -> None:
        if (request := client.requests.get(number)) and (unread := self._unread.get(request)):
            del unread[0]
            if request in self._behind and (len(unread) <= 1 or _fullness(unread) <= 0.5):
                self._behind.remove(request)
                self._go_on(request)

    def _go_on(self, request: OpenRequest) -> None:
        self._workers[request.worker].send(Next())
        timeout_s = request.submit.timeout_s
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        self._decide(events.ReaderReady(request.id, deadline))


def _fullness(sizes: Sequence[int]) -> float:
    return max(len(sizes) / MAX_UNREAD, sum(sizes) / MAX_UNREAD_BYTES)
