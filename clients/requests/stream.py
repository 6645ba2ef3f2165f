"""The two frames of a stream: one in the daemon, and one that waits behind it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from trilane.clients.models.queries import parse_name
from trilane.clients.models.registration import Registration
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.waiter import Callback, JobT, Waiter, check_callback
from trilane.clients.transport.stream_tally import StreamLabel, StreamTally
from trilane.runtime.constraints import DropMode, Overrides, RequestStatus, parse_member
from trilane.runtime.errors import (
    DroppedError,
    InvalidArgumentError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import STREAMS, Outcome
from trilane.runtime.protocol.records import MAX_NAME_CHARS

_NAMES = "names for streams"


class FrameQueue(Generic[JobT]):
    """Sends the waiting frame when the one before it ends, and drops frames as ``mode`` says.

    Only one caller at a time may be in ``push``, and checks ``origin`` first.
    """

    _tally: StreamTally
    """That of the connection on which the last frame was counted."""

    def __init__(
        self,
        model: Registration,
        waiter: Waiter[JobT],
        name: str | None,
        mode: DropMode | str,
        callback: Callback[JobT],
        constraints: Overrides,
    ) -> None:
        model.check_open()
        self.origin = model.endpoint.origin
        self.mode = parse_member(DropMode, "mode", mode)
        self._constraints = model.defaults.override(**constraints)
        check_callback(callback)
        self._is_named = name is not None
        self.label = StreamLabel(_name_of(model, name), model.name, self._constraints.priority)
        self.dropped = 0
        self._model, self._waiter, self._callback = model, waiter, callback
        self._lock = threading.RLock()
        self._sent: PendingRequest | None = None
        self._waiting: PendingRequest | None = None
        self._closed = False

    async def push(self, inputs: Sequence[Any], tag: Any) -> JobT:
        if self._closed:
            raise InvalidArgumentError("the stream is closed.")
        prepared = PreparedRequest(self._model, inputs, None, self._constraints)
        while ahead := self._make_room():
            await self._waiter.wait(ahead)
        request = PendingRequest(prepared)
        job = self._waiter.job_for(request, tag, self._callback)
        await self._waiter.copy(request, partial(self._take, request))
        return job

    def close(self) -> list[PendingRequest]:
        """Take no more frames. Returns the last two, the older first, which may still be open."""
        if self.origin.forked:
            return []
        self._model.endpoint.report_streams()
        with self._lock:
            self._closed = True
            return [request for request in (self._sent, self._waiting) if request]

    def _make_room(self) -> PendingRequest | None:
        """Drop the waiting frame if the mode says so, or in WAIT mode return one to wait for."""
        with self._lock:
            self._advance()
            if self._waiting and self.mode is DropMode.WAIT:
                return self._sent
            if self._waiting is None or self.mode is DropMode.DROP_NEW:
                return None
            dropped, self._waiting = self._waiting, None
        self._drop(dropped)
        return None

    def _take(self, request: PendingRequest) -> None:
        """Copy the frame's inputs and queue it, or drop it if another frame is still waiting."""
        try:
            self._count_frame()
        except TrilaneError as error:
            request.refuse(error)
            return
        if self._waiting:
            self._drop(request)
        elif request.stage():
            with self._lock:
                self._waiting, request.withdraw = request, partial(self._withdraw, request)
                self._advance()

    def _count_frame(self) -> None:
        """Count a frame, or raise if a daemon that lacks names has taken over. This never waits."""
        connection = self._model.endpoint.connection()
        if self._is_named and connection.welcome.done():
            connection.require(STREAMS, _NAMES)
        self._tally = connection.streams
        self._tally.add(self.label, frames=1)

    def _advance(self, _: object = None) -> None:
        """Send the waiting frame, if the one before it has ended."""
        with self._lock:
            if (request := self._waiting) and (self._sent is None or self._sent.value is not None):
                self._sent, self._waiting = request, None
                request.send()
                request.withdraw = None
                request.on_done(self._advance)

    def _withdraw(self, request: PendingRequest) -> None:
        with self._lock:
            if self._waiting is not request:
                return
            self._waiting = None
        request.settle(Outcome(request.id, RequestStatus.CANCELLED), None)

    def _drop(self, request: PendingRequest) -> None:
        self.dropped += 1
        self._tally.add(self.label, dropped=1)
        reason = f"since {self._model.name!r} was behind"
        request.refuse(DroppedError(f"the stream dropped frame {request.id}, {reason}."))


def _name_of(model: Registration, name: str | None) -> str:
    """Check a stream's name, or make one of its model's name and a number."""
    if name is None:
        number = f"-{next(model.endpoint.stream_ids)}"
        return model.name[: MAX_NAME_CHARS - len(number)] + number
    name = parse_name("name", name, "door")
    with contextlib.suppress(UnavailableError):  # The frames will find out, once it is back.
        model.endpoint.connection().require(STREAMS, _NAMES)
    return name
