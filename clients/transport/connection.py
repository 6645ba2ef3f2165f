"""One connection to one run of a daemon: the protocol that every kind of client shares."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias

from trilane.clients.memory.segments import Segment
from trilane.clients.transport import abandonment, dialing, polling
from trilane.clients.transport.alarms import Alarms
from trilane.clients.transport.direct import DirectConnection, DirectConnections
from trilane.clients.transport.sender import Sender
from trilane.clients.transport.status_table import StatusTable
from trilane.clients.transport.stream_tally import StreamTally
from trilane.clients.transport.watchdog import Watchdog
from trilane.runtime.config.address import Address
from trilane.runtime.constraints import Constraints, Priority, RequestStatus
from trilane.runtime.errors import NotSupportedError, TrilaneError, UnavailableError
from trilane.runtime.protocol import client as messages
from trilane.runtime.protocol.channel import DONT_WAIT, MAX_MESSAGE_BYTES, Channel, encode
from trilane.runtime.protocol.client import NotLoaded, Outcome, Submit
from trilane.runtime.protocol.records import Failure
from trilane.runtime.system import linux, shm
from trilane.runtime.system.shm import Fd

Reply: TypeAlias = tuple[messages.Loaded | NotLoaded | messages.QueryResult, Fd | None]
OnReload: TypeAlias = Callable[[messages.Reloaded, Fd | None], None]
OnOutcome: TypeAlias = Callable[[Outcome, Fd | None], None]

OUTCOME_WAIT_S = 2.0
"""How long to wait for a cancelled request's outcome, before giving up on the daemon."""
_SLICE_S = 0.0001
_HIGH = Priority.HIGH


class Connection:
    """The lifeline, the sender of requests, and the thread that reads the answers.

    Any thread may call it, and no method waits for the daemon unless it says so. A daemon that is
    gone does not make sending fail: whatever waits for an answer is told instead.
    """

    def __init__(self, address: Address, name: str) -> None:
        self.welcome: Future[messages.Welcome | Failure] = Future()
        self.ended = False
        self._address = address
        self._token = os.urandom(messages.TOKEN_BYTES)
        self._lock = threading.RLock()  # re-entrant, since finalisers send too
        self._closing = False
        self._reason: Failure | None = None
        self._requests: dict[int, tuple[Submit, OnOutcome]] = {}
        self._queries: dict[int, Future[Reply]] = {}
        self._on_reload: dict[int, OnReload] = {}
        self._attached: set[int] = set()
        self._watchdog = Watchdog()
        self._max_message_bytes = MAX_MESSAGE_BYTES
        self.direct_connections = DirectConnections(address, self._token)
        with contextlib.ExitStack() as undo:
            self._lifeline = Channel(undo.enter_context(dialing.dial(address)), messages.RESPONSES)
            dialing.set_timeout(self._lifeline.socket, socket.SO_RCVTIMEO)
            self.alarms = Alarms()
            self.streams = StreamTally(self.alarms, partial(_offer, self._lifeline, self.welcome))
            table_fd = shm.allocate("status", messages.STATUS_SLOTS)
            self.status_table = StatusTable(table_fd)
            self._sender = Sender(address, self._token, self.direct_connections)
            undo.callback(self._sender.close)
            version, capabilities = messages.PROTOCOL_VERSION, messages.CAPABILITIES
            self._send_control(messages.Hello(version, self._token, name, capabilities), table_fd)
            self._reader = threading.Thread(target=self._read, name="trilane-reader", daemon=True)
            self._reader.start()
            undo.pop_all()

    def wait_for_welcome(self) -> messages.Welcome:
        """Wait for the daemon's answer to our greeting, and raise if that is a refusal."""
        if not abandonment.wait_while_awake(self.welcome, dialing.PATIENCE_S):
            raise dialing.unresponsive(self._address)
        if isinstance(welcome := self.welcome.result(), Failure):
            raise welcome.to_error()
        return welcome

    def require(self, capability: str, option: str) -> None:
        """Wait for the daemon's welcome, and raise unless it has what a user's option needs."""
        if capability not in self.wait_for_welcome().capabilities:
            raise NotSupportedError(
                f"the daemon at {self._address} is of an older release, which lacks {option}. "
                "Restart it with this release of Trilane, or leave the option out."
            )

    def attach(self, segment: Segment) -> None:
        """Give the daemon a segment, unless it has it already."""
        if segment.id not in self._attached:
            with self._lock:
                if segment.id not in self._attached:
                    self._send_control(messages.Attach(segment.id, segment.file_range), segment.fd)
                    self._attached.add(segment.id)

    def detach(self, segment: int) -> None:
        if segment in self._attached:
            self._attached.discard(segment)
            self._send_control(messages.Detach(segment))

    def ask(
        self, query: messages.ModelQuery, source: Fd | None, on_reload: OnReload | None = None
    ) -> Future[Reply]:
        """Send a query about a model, with its file if it has one. Returns the reply's future.

        Until the model is unloaded, the reader's thread calls ``on_reload`` with any news of it.
        """
        reply: Future[Reply] = Future()
        if on_reload is not None:
            self._on_reload[query.model] = on_reload
        with self._lock:
            if self.ended:
                reply.set_result((NotLoaded(query.model, self._why_ended()), None))
            else:
                self._queries[query.model] = reply
                self._send_control(query, source)
        return reply

    def trim(self, model: int) -> None:
        self._send_control(messages.Trim(model))

    def taken(self, request: int) -> None:
        self._send_control(messages.Taken(request))

    def unload(self, model: int) -> None:
        self._queries.pop(model, None)
        self._on_reload.pop(model, None)
        self._send_control(messages.Unload(model))

    def submit(
        self,
        submit: Submit,
        on_outcome: OnOutcome,
        hold: bool = False,
        direct: DirectConnection | None = None,
    ) -> None:
        """Send a request. ``on_outcome`` is called exactly once, usually on the reader's thread.

        Before that, it is called with each ``Partial`` of a generator.
        With ``hold`` it may wait for others to share a bundle with. It then leaves on ``flush``,
        ahead of any request that is not held, or when the next outcome arrives.
        With ``direct`` its answers come there, and the caller must pass them to ``deliver``.
        """
        submit.direct = direct.number if direct else 0
        packet = encode(submit, self._max_message_bytes)
        with self._lock:
            if not self.ended:
                is_lone = not self._requests
                self._requests[submit.request] = submit, on_outcome
                if hold:
                    self._sender.hold(packet, is_lone)
                elif not (direct and direct.offer(packet)):
                    self._sender.send(packet, is_lone, submit.priority is _HIGH)
                return
        on_outcome(self._final_outcome(submit.request), None)

    @property
    def held(self) -> int:
        """How many requests wait to be sent."""
        return len(self._sender.held)

    def flush(self) -> None:
        """Send the requests that are held."""
        if self._sender.held:
            self._while_open(self._sender.flush)

    def cancel(self, request: int) -> None:
        if entry := self._requests.get(request):
            entry[0].timeout_s = 0.0  # so that the watchdog expects the outcome at once
        packet = encode(messages.Cancel(request))
        self._while_open(partial(self._sender.send, packet, is_fence=True))

    def exchange(
        self, direct: DirectConnection, submit: Submit, constraints: Constraints
    ) -> tuple[Outcome, Fd | None]:
        """Send a request and wait for its outcome. Ctrl-C cancels the request.

        The direct connection is given back or dropped, whatever happens.
        """
        submit.direct = direct.number
        try:
            packet = encode(submit, self._max_message_bytes)
        except TrilaneError:
            self.direct_connections.give_back(direct)
            raise
        try:
            direct.request = submit
            if self._requests:  # it must not overtake those that took another route
                is_high = submit.priority is _HIGH
                self._while_open(partial(self._sender.send, packet, is_fence=is_high))
            else:
                direct.channel.send_packet(packet)
            if constraints.notimode:
                polling.poll(partial(direct.poller.poll, 0), constraints.priority)
            answer, spill = direct.channel.receive()
        except (EOFError, ConnectionError):
            answer, spill = None, None
        except BaseException:
            self.cancel(submit.request)
            direct.poller.poll(OUTCOME_WAIT_S * 1000)
            self.direct_connections.drop(direct)
            raise
        finally:
            direct.request = None
        if isinstance(answer, Outcome):
            self.direct_connections.give_back(direct)
            return answer, spill
        self.direct_connections.drop(direct)
        self.close(cancelling=False)  # The broker closes a direct one only with the rest.
        return self._final_outcome(submit.request), None

    def close(self, *, cancelling: bool = True) -> None:
        """Hang up, and wait a while for the broker to do so too, once it has ended our requests.

        Open requests end as cancelled, or as failed if ``cancelling`` is false.
        """
        if self.ended:
            return
        self._closing |= cancelling
        self.streams.report()
        for how in (socket.SHUT_WR, socket.SHUT_RDWR):
            with contextlib.suppress(OSError):
                self._lifeline.socket.shutdown(how)
            if threading.current_thread() is self._reader:
                return
            self._reader.join(OUTCOME_WAIT_S)  # which ends by settling what is open
            if self.ended:
                return

    def disown(self) -> None:
        """In a forked child, close our copies of the sockets, so that the parent's death shows."""
        self.ended = True
        self._lifeline.socket.close()
        self.direct_connections.disown()

    def _while_open(self, send: Callable[[], None]) -> None:
        if not self.ended:  # checked twice: at exit, the lock may never come free
            with self._lock:
                if not self.ended:
                    send()

    def _send_control(
        self, message: messages.Hello | messages.ControlMessage, fd: Fd | None = None
    ) -> None:
        packet = encode(message, self._max_message_bytes)
        if self.ended:
            return
        with self._lock:
            try:
                self._lifeline.send_packet(packet, fd)
            except ConnectionError:
                pass  # the reader is about to learn why
            except BlockingIOError:
                self._break(dialing.unresponsive(self._address))
            except OSError as error:
                self._break(UnavailableError(f"cannot send to the daemon: {error.strerror}."))

    def _break(self, error: TrilaneError) -> None:
        """End the connection, with this error as the reason that its callers get."""
        self._reason = self._reason or Failure.of(error)
        with contextlib.suppress(OSError):
            self._lifeline.socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        linux.request_slice(_SLICE_S)
        try:
            while True:
                try:
                    self.deliver(*self._lifeline.receive())
                    self.flush()
                except BlockingIOError:  # the daemon has been silent for a while
                    sent = [submit for submit, _ in self._requests.copy().values()]
                    if self._watchdog.is_overdue(sent + self.direct_connections.open_requests()):
                        raise dialing.unresponsive(self._address) from None
        except EOFError:
            pass
        except TrilaneError as error:
            self._break(error)
        finally:
            self._end()

    def deliver(self, answer: messages.Response, fd: Fd | None) -> None:
        """Pass an answer to whatever waits for it."""
        if isinstance(answer, Outcome):
            find = self._requests.get if type(answer) is messages.Partial else self._requests.pop
            if entry := find(answer.request, None):
                entry[1](answer, fd)
        elif isinstance(answer, messages.Outcomes):
            for outcome in answer.outcomes:
                self.deliver(outcome, None)
        else:
            self._take_note(answer, fd)

    def _take_note(self, answer: messages.Response, fd: Fd | None) -> None:
        if isinstance(answer, messages.Loaded | NotLoaded | messages.QueryResult):
            if reply := self._queries.pop(answer.model, None):
                reply.set_result((answer, fd))
        elif isinstance(answer, messages.Reloaded):
            if on_reload := self._on_reload.get(answer.model):
                on_reload(answer, fd)
        elif isinstance(answer, messages.Disconnect):
            self._reason = answer.failure
        elif isinstance(answer, messages.Welcome):
            self._max_message_bytes = answer.max_message_bytes
            if messages.BUNDLES in answer.capabilities:
                self._sender.allow_bundles(answer.max_message_bytes)
            self.welcome.set_result(answer)

    def _end(self) -> None:
        """Close the sockets, and answer every query and request that is still open."""
        self.alarms.close()
        self.streams.close()
        with self._lock:
            self.ended = True
            self._sender.close()
            self._lifeline.socket.close()
        self.direct_connections.close()
        if not self.welcome.done():
            self.welcome.set_result(self._why_ended())
        for model in list(self._queries):
            self.deliver(NotLoaded(model, self._why_ended()), None)
        for request in list(self._requests):
            self.deliver(self._final_outcome(request), None)

    def _why_ended(self) -> Failure:
        if self._closing:
            return Failure.of(UnavailableError("the client was closed."))
        lost = UnavailableError(
            f"the daemon at {self._address} has gone. Calls work again once it is back."
        )
        return self._reason or Failure.of(lost)

    def _final_outcome(self, request: int) -> Outcome:
        """Make up the outcome of a request that the connection's end has cut off."""
        if self._closing:
            return Outcome(request, RequestStatus.CANCELLED)
        return Outcome(request, RequestStatus.FAILED, self._why_ended())


def _offer(
    lifeline: Channel[messages.Response],
    welcome: Future[messages.Welcome | Failure],
    counts: messages.StreamCounts,
) -> bool:
    """Send counts if the daemon takes them. Return false if that has to wait."""
    if not welcome.done():
        return False
    answer = welcome.result()
    if isinstance(answer, messages.Welcome) and messages.STREAMS in answer.capabilities:
        try:
            lifeline.send_packet(encode(counts, answer.max_message_bytes), None, DONT_WAIT)
        except (OSError, TrilaneError) as error:  # Losing counts is no reason to fail a request.
            return not isinstance(error, BlockingIOError)
    return True
