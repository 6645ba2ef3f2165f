"""The broker process, from claiming its address to its exit."""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from trilane.runtime.config.address import Address, served_at
from trilane.runtime.config.settings import KIB, Settings
from trilane.runtime.config.sources import Sources
from trilane.runtime.errors import OperationFailedError, UnavailableError
from trilane.runtime.system import linux
from trilane.scheduler.broker import Broker
from trilane.scheduler.frontend.access import PriorityLimits, group_id
from trilane.scheduler.frontend.connections import ClientConnections
from trilane.scheduler.host.claims import Claims
from trilane.scheduler.host.cpus import group_cores
from trilane.scheduler.host.logs import logging_at
from trilane.scheduler.host.systemd import Notifier
from trilane.scheduler.io.closer import start_closer
from trilane.scheduler.io.listeners import Listeners, bind
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.io.zmq_reader import ZmqReader
from trilane.scheduler.pool.worker import STARTING
from trilane.scheduler.stats.report import Stats
from trilane.scheduler.stats.server import StatsServer

log = logging.getLogger("trilane")

_SLICE_S = 0.0001
_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


def serve(
    settings: Settings,
    on_ready: Callable[[Address, Sequence[int]], None],
    *,
    sources: Sources | None = None,
    owner: socket.socket | None = None,
    notifier: Notifier | None = None,
) -> None:
    """Run the daemon until SIGTERM or SIGINT, or until ``owner`` hangs up.

    This takes over the process: its signals, its limits, its log and its main thread. A reload
    reads the settings from ``sources`` again, if there are any.
    """
    gid, limits, notifier = group_id(settings), PriorityLimits(settings), notifier or Notifier()
    address = served_at(settings.address, gid)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with (
        logging_at(settings.log_level),
        contextlib.closing(Loop()) as loop,
        contextlib.closing(Claims()) as claims,
        _signals() as signals,
        contextlib.ExitStack() as stack,
    ):
        _schedule_as_broker()
        start_closer()
        cores = group_cores(settings, claims)
        # The fork servers learn from the settings which CPUs were chosen.
        placed = replace(settings, cores=None, cpus=tuple(itertools.chain(*cores.values())))
        sockets = stack.enter_context(bind(address, gid, settings.max_message_kb * KIB))
        broker = Broker(loop, placed, cores)
        connections = ClientConnections(loop, sockets.lifeline, broker, limits)
        with contextlib.closing(_Daemon(loop, sockets, broker, connections, notifier)) as daemon:
            loop.watch(signals.fileno(), lambda _: daemon.on_signal(signals.recv(1)[0]))
            if owner is not None:
                loop.watch(owner.fileno(), lambda _: daemon.stop(0))
            if daemon.start():
                gc.freeze()  # Later collections then have little to walk through.
                on_ready(address, broker.cpus)
                daemon.run(settings, sources)


def _schedule_as_broker() -> None:
    """Take the ordinary scheduling policy and a short slice, which later threads inherit.

    Under an inherited real-time policy, a worker would keep the broker from its core.
    """
    try:
        for thread in linux.threads_of(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                linux.set_policy(thread, os.SCHED_OTHER)
    except OSError as error:
        log.warning(
            "cannot leave the scheduling policy that the daemon inherited: %s. "
            "Urgent requests may be late; start it from an ordinary thread.",
            error.strerror,
        )
    linux.request_slice(_SLICE_S)


@contextlib.contextmanager
def _signals() -> Iterator[socket.socket]:
    """Yield a socket on which SIGTERM, SIGINT and SIGHUP arrive as bytes, and do nothing else."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])  # The mask is inherited too.
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_IGN)  # The daemon is ending already.


class _Daemon:
    """The main loop, through its three phases: starting, serving and draining."""

    def __init__(
        self,
        loop: Loop,
        sockets: Listeners,
        broker: Broker,
        connections: ClientConnections,
        notifier: Notifier,
    ) -> None:
        self._loop = loop
        self._notifier = notifier
        self._broker = broker
        self._connections = connections
        self._stop_at = math.inf
        ZmqReader(loop, sockets.requests, self._connections.on_packet)
        StatsServer(
            loop,
            sockets.stats,
            Stats(broker, connections.clients.values()).report,
            broker.tracer.read,
        )

    def start(self) -> bool:
        """Wait for the workers and the installed models. Return false if told to stop first."""
        broker, workers = self._broker, self._broker.dispatcher.pool.lanes
        self._notifier.extend_start(self._loop, broker.installed.are_ready)
        while broker.requests.accepting:
            if broker.installed.are_ready() and all(w.state is not STARTING for w in workers):
                break
            if broker.fork_servers.crash_looping:
                raise OperationFailedError("the workers cannot start; their errors are above.")
            self._loop.turn(broker.tick())
        return broker.requests.accepting

    def run(self, settings: Settings, sources: Sources | None) -> None:
        """Serve until told to stop, and then while requests are open and may still finish."""
        broker, turn = self._broker, self._loop.turn
        self._notifier.ready(self._loop)
        broker.reloader.open(settings, sources, self._notifier)
        while broker.requests.accepting:
            turn(broker.tick())
        wake_at = broker.tick()
        while broker.requests.by_id and time.monotonic() < self._stop_at:
            turn(min(wake_at, self._stop_at))
            wake_at = broker.tick()

    def on_signal(self, number: int) -> None:
        """SIGHUP reloads. A first SIGTERM lets open requests finish, unlike Ctrl-C or a second."""
        if number == signal.SIGHUP:
            self._broker.reloader.on_signal()
            return
        drain = number == signal.SIGTERM and self._broker.requests.accepting
        log.info("stopping on %s", signal.Signals(number).name)
        self.stop(self._broker.settings.drain_ms / 1000 if drain else 0)

    def stop(self, within_s: float) -> None:
        self._notifier.stopping()
        self._broker.reloader.close()
        self._broker.stop_accepting()
        self._stop_at = min(self._stop_at, time.monotonic() + within_s)

    def close(self) -> None:
        self._broker.close()  # No worker may be alive when the clients hear of the end.
        self._connections.disconnect_all(UnavailableError("the daemon was shut down."))
