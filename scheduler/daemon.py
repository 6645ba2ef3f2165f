"""The broker process, from claiming its address to its exit."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import zmq

from trilane.runtime import linux
from trilane.runtime.address import Address, candidates
from trilane.runtime.errors import OperationFailedError, UnavailableError
from trilane.runtime.settings import Settings
from trilane.scheduler.broker import Broker
from trilane.scheduler.cores import choose_cores
from trilane.scheduler.link import start_closer
from trilane.scheduler.loop import Loop
from trilane.scheduler.reception import Reception
from trilane.scheduler.sockets import Inbox, Sockets, bind
from trilane.scheduler.stats import Stats

log = logging.getLogger("trilane")

_SLICE_S = 0.0001
_ORDERS_PER_TURN = 16


def serve(
    settings: Settings,
    on_ready: Callable[[Address, Sequence[int]], None],
    owner: socket.socket | None = None,
) -> None:
    """Be the daemon until SIGTERM or SIGINT, or until ``owner`` hangs up.

    This takes over the process: its signals, its limits and its main thread.
    """
    address, cores = candidates(settings.address)[0], choose_cores(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    linux.request_slice(_SLICE_S)  # before ZeroMQ starts its thread, which inherits it
    start_closer()
    with bind(address) as sockets, contextlib.closing(Loop()) as loop:
        daemon = _Daemon(loop, sockets, Broker(loop, settings, cores))
        if owner is not None:
            loop.watch(owner.fileno(), lambda _: daemon.stop(0))
        with _signals(loop, daemon.on_signal), contextlib.closing(daemon):
            if daemon.start():
                gc.freeze()  # later collections then have little to walk through
                on_ready(address, cores)
                daemon.run()


@contextlib.contextmanager
def _signals(loop: Loop, handler: Callable[[int], None]) -> Iterator[None]:
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        loop.watch(reader.fileno(), lambda _: handler(reader.recv(1)[0]))
        signal.set_wakeup_fd(writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)


class _Daemon:
    def __init__(self, loop: Loop, sockets: Sockets, broker: Broker) -> None:
        self._loop = loop
        self._sockets = sockets
        self._broker = broker
        self._stats = Stats(broker)
        self._reception = Reception(loop, sockets.lifeline, broker)
        self._stop_at = math.inf
        Inbox(loop, sockets.requests, self._read_order, _ORDERS_PER_TURN)
        Inbox(loop, sockets.stats, self._answer_stats, 1)

    def start(self) -> bool:
        """Serve until every worker is up. False if told to stop first."""
        broker = self._broker
        while broker.accepting and not all(worker.ready for worker in broker.lanes):
            if broker.crash_looping:
                raise OperationFailedError("the workers cannot start; their errors are above.")
            self._loop.turn(broker.tick())
        return broker.accepting

    def run(self) -> None:
        broker = self._broker
        while True:
            wake_at = broker.tick()
            if not broker.accepting and (not broker.calls or time.monotonic() >= self._stop_at):
                return
            self._loop.turn(min(wake_at, self._stop_at))

    def on_signal(self, number: int) -> None:
        """A first SIGTERM lets open requests finish. Ctrl-C, or a second signal, does not."""
        drain = number == signal.SIGTERM and self._broker.accepting
        log.info("stopping on %s", signal.Signals(number).name)
        self.stop(self._broker.settings.drain_ms / 1000 if drain else 0)

    def stop(self, within_s: float) -> None:
        self._broker.accepting = False
        self._stop_at = min(self._stop_at, time.monotonic() + within_s)

    def close(self) -> None:
        self._broker.close()  # first, so that no worker outlives what the clients are told
        self._reception.dismiss_all(UnavailableError("the daemon was shut down."))

    def _read_order(self) -> None:
        self._reception.on_packet(self._sockets.requests.recv())

    def _answer_stats(self) -> None:
        *envelope, question = self._sockets.stats.recv_multipart()
        if question == b"stats":
            answer = self._stats.report(self._reception.apps.values())
        else:
            answer = {"error": "send the single frame b'stats'"}
        frames = [*envelope[:4], msgspec.msgpack.encode(answer)]
        self._sockets.stats.send_multipart(frames, zmq.DONTWAIT)
