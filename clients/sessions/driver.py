"""What callers do with a session, in both clients."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from trilane.clients.models.pinned import PinnedModel
from trilane.clients.models.registration import Registration
from trilane.clients.requests.arguments import Out
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Callback, JobT, Waiter, check_callback
from trilane.clients.result import Result
from trilane.clients.sessions.memory import StateMemory
from trilane.clients.sessions.queue import StepQueue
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
from trilane.runtime.tensors import Array


class SessionDriver(StepQueue, Generic[JobT]):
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
        super().__init__(StateMemory(model.endpoint, tensors))
        self._closed = False
        with contextlib.suppress(UnavailableError):  # The steps will find out, once it is back.
            self._arrange_ahead()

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

    def _enter(self, step: Step) -> None:
        with self._lock:
            self._check_open()
            self._open[step] = None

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
