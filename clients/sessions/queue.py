"""A session's open steps: one in the daemon, and those that wait behind it.

A step's plain inputs are copied at once, but it is sent only when those before it have succeeded.
It leaves the queue before its caller can see its outcome, so that a failure reaches just the steps
that were submitted without knowing of it.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

from trilane.clients.models.pinned import PinnedModel
from trilane.clients.models.registration import Registration
from trilane.clients.requests.arguments import Out
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Callback, JobT, Waiter, check_callback
from trilane.clients.result import Result
from trilane.clients.sessions.memory import Arrangement, StateMemory
from trilane.clients.sessions.step import Step
from trilane.clients.sessions.tensors import Initial, StateNames, choose_state
from trilane.clients.sessions.view import SessionView
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import (
    InvalidArgumentError,
    InvalidDataError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import Output, Submit
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array

_LONGEST_ALARM_S = 3600


class StepQueue(Generic[JobT]):
    """What a ``Session`` is underneath. Any thread may call it."""

    def __init__(
        self,
        model: Registration,
        waiter: Waiter[JobT],
        state: StateNames,
        initial: Initial,
        constraints: Overrides,
    ) -> None:
        model.check_open()
        self._origin, self._waiter = model.endpoint.origin, waiter
        self._defaults = model.defaults.override(**constraints)
        self._version = PinnedModel(model)
        tensors = choose_state(self._version, state, initial)
        self.model = SessionView(self._version, tensors)
        self._memory = StateMemory(model.endpoint, tensors)
        self._lock = threading.RLock()
        self._open: OrderedDict[Step, None] = OrderedDict()
        self._dropped: list[Step] = []
        """Steps that will never be sent, and whose callers have yet to be told."""
        self._successes = 0
        self._alarm = partial(_call, weakref.WeakMethod(self._drop_overdue))
        self._closed = False
        with contextlib.suppress(UnavailableError):  # The steps will find out, once it is back.
            self._arrange_ahead()

    # What callers do.

    def prepare(self, inputs: Sequence[Any], out: Out, constraints: Overrides) -> Step:
        """Check a step's arguments. Bad ones raise, and concern no other step."""
        if self._closed or self._origin.forked:
            self._check_open()
        chosen = self._defaults.override(**constraints) if constraints else self._defaults
        try:
            step = Step(self.model, inputs, out, chosen)
        except InvalidDataError as error:
            raise InvalidDataError(f"{error}{self.model.remedy_for(inputs, out)}") from None
        step.queue = self
        return step

    def submit(self, step: Step, tag: Any, callback: Callback[JobT]) -> JobT:
        check_callback(callback)
        request = step.request = PendingRequest(step)
        try:
            job = self._waiter.job_for(request, tag, callback)
            self._enter(step)
            self._stage(step, request)
        except BaseException:
            self._abandon(step)
            raise
        return job

    async def run(self, step: Step) -> Result:
        """Run a step. If the wait is interrupted, the state stays even though the step finished."""
        request = step.request = PendingRequest(step)
        step.is_awaited = True
        try:
            self._enter(step)
            await self._waiter.copy(request, partial(self._stage, step, request))
            result = await self._waiter.result(request)
            self.leave(step)
            self._advance()
        except BaseException:
            self._abandon(step)
            raise
        return result

    def run_directly(self, step: Step) -> Result | None:
        """Run a step on a direct connection, and block. If it would have to wait, do nothing."""
        connection, pool = self.model.endpoint.connection_and_pool()
        direct, step.connection = None, connection
        try:
            with self._lock:
                if self._open or self._closed:
                    return None
                if (direct := connection.direct_connections.take()) is None:
                    return None
                self._open[step] = None
            message = PreparedRequest.stage(step, connection, pool)
            self._add_state(step, message)
            taken, direct = direct, None
            result = step.conclude(*connection.exchange(taken, message, step.constraints))
            PreparedRequest.release(step)
            if self._open:
                self._advance()
        except BaseException as error:
            if direct:
                connection.direct_connections.give_back(direct)
            step.error = error if isinstance(error, TrilaneError) else None
            step.release()
            self._advance()
            step.error = None  # or its traceback would keep the session
            raise
        return result

    def read(self) -> dict[str, Array]:
        """Copy the state. The lock would hold up results, so it is kept only for a second try."""
        self._check_open()
        with self._lock:
            successes, copy = self._successes, self._memory.copier()
        values = copy()
        with self._lock:
            return values if successes == self._successes else self._memory.copier()()

    async def reset(self) -> None:
        self._check_open()
        await self._reset_after_open_steps()
        with self._lock, contextlib.suppress(TrilaneError):  # The next step will say what is wrong.
            if not (self._open or self._closed):
                self._arrange_ahead()

    async def close(self, *, cancelling: bool = False) -> None:
        if self._origin.forked:  # The thread that holds the lock may be the parent's.
            return
        with self._lock:
            self._closed, steps = True, list(self._open)
            self._reset_after(steps[-1] if steps else None)
        if cancelling:
            if steps and steps[0].request is None:
                steps[0].connection.cancel(steps[0].id)
            await self._waiter.cancel([step.request for step in steps if step.request])
        else:
            await self._reset_after_open_steps()
        self._version.release()

    def _check_open(self) -> None:
        if self._closed or self._origin.forked:
            self._origin.check("session")
            raise InvalidArgumentError("the session is closed.")

    def _arrange_ahead(self) -> None:
        connection = self.model.endpoint.connection()
        self.model.require_state(connection)
        self._memory.arrange(connection)

    async def _reset_after_open_steps(self) -> None:
        with self._lock:
            steps = list(self._open)
            self._reset_after(steps[-1] if steps else None)
        for step in reversed(steps):
            while step in self._open:
                if step.request and not step.request.done:
                    await self._waiter.wait(step.request, 0.1)  # Bad inputs wake no waiter.
                else:  # Nor does a caller in ``run``, when it takes its result.
                    await self._waiter.sleep(0.001)

    def _reset_after(self, step: Step | None) -> None:
        if step is None:
            self._memory.reset()
        else:
            step.then_resets = True

    # How a step gets to the daemon.

    def _enter(self, step: Step) -> None:
        with self._lock:
            self._check_open()
            self._open[step] = None

    def _stage(self, step: Step, request: PendingRequest) -> None:
        """Copy a step's inputs, and send it or leave it to wait."""
        if message := request.stage():
            request.on_done(self._advance)
            with self._lock:
                step.message, request.withdraw = message, partial(self._withdraw, step)
                if step not in self._open:  # One before it has failed meanwhile.
                    self._drop(step)
                elif step is not next(iter(self._open)):
                    self._set_alarm(step)
        self._advance()

    def _add_state(self, step: Step, message: Submit) -> None:
        with self._lock:
            self.model.add_state(message, self._memory.arrange(step.connection))
            step.is_in_daemon = True

    def _advance(self, _: object = None) -> None:
        """Send the first step if it is waiting, and end those that were dropped."""
        with self._lock:
            if (first := next(iter(self._open), None)) and (message := first.message):
                first.message = None
                assert first.request is not None
                try:
                    self._add_state(first, message)
                except TrilaneError as error:
                    first.request.refuse(error)
                else:
                    first.request.send()
            dropped, self._dropped = self._dropped, []
        for step in dropped:
            step.end_unsent()

    # How it leaves the queue.

    def succeed(self, step: Step, outputs: tuple[Output, ...], spill: Fd | None) -> None:
        with self._lock:
            if step in self._open:
                step.after = self._memory.after(outputs, spill)
                if not step.is_awaited:
                    self._commit(step, step.after)

    def leave(self, step: Step) -> None:
        """Take a step out, with its state if it has succeeded, or else with those behind it."""
        with self._lock:
            if step in self._open and step.after:
                self._commit(step, step.after)
            elif step in self._open:
                self._cut_off(step)

    def _commit(self, step: Step, after: Arrangement) -> None:
        self._successes += 1
        self._memory.now, step.after = after, None
        del self._open[step]
        if step.then_resets:
            self._memory.reset()

    def _cut_off(self, failed: Step) -> None:
        if failed.is_in_daemon:
            failed.kept = self._memory.now
            self._memory.distrust()
        gone = []
        while failed in self._open:
            gone.append(self._open.popitem()[0])
        for step in reversed(gone):
            if step is not failed:
                step.error = step.error_behind(failed)
            if step.message:
                self._drop(step)
        if any(step.then_resets for step in gone):
            self._reset_after(next(reversed(self._open), None))

    def _drop(self, step: Step) -> None:
        if not step.is_dropped:
            step.message, step.is_dropped = None, True
            self._dropped.append(step)

    def _withdraw(self, step: Step) -> None:
        with self._lock:
            if step.message:
                self.leave(step)
        self._advance()

    def _abandon(self, step: Step) -> None:
        """End a step whose caller has had an exception, at whatever point that came."""
        request = step.request
        with self._lock:
            step.after = None
            self.leave(step)
            if request and not request.was_sent and hasattr(request, "prepared"):
                self._drop(step)
        self._advance()

    def _set_alarm(self, step: Step) -> None:
        if (left_s := step.deadline - time.monotonic()) != math.inf:
            step.connection.alarms.call_later(min(left_s, _LONGEST_ALARM_S), self._alarm)

    def _drop_overdue(self) -> None:
        with self._lock:
            now = time.monotonic()
            if late := next((x for x in self._open if x.message and x.deadline <= now), None):
                late.error = late.timed_out()
                self.leave(late)
            if waiting := [step for step in self._open if step.message]:
                self._set_alarm(min(waiting, key=lambda step: step.deadline))
        self._advance()


def _call(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    if method := reference():
        method()
