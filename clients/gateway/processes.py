"""Running the gateway: a process for each HTTP station and one for gRPC, under a supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import multiprocessing.connection
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Protocol

import uvloop

from trilane.clients.aio.waiter import in_thread
from trilane.clients.gateway.core.service import DRAIN_S, MAX_CONNECTIONS, GatewayOptions, Service
from trilane.clients.gateway.http.server import Server
from trilane.clients.gateway.http.stations import YIELDING, Inbox, Station
from trilane.clients.models.registration import Registration
from trilane.clients.transport.endpoint import connect
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import InvalidArgumentError, OperationFailedError, TrilaneError
from trilane.runtime.system import linux

log = logging.getLogger("trilane")

_FORK = multiprocessing.get_context("fork")
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_RESTART_PAUSE_S = 1
_THREADS = 64  # They only wait for the daemon, for a slow model perhaps for long.
_SLICE_S = 0.001
_NICENESS = 10  # At 19, a full machine makes a timeout's answer a tenth of a second late.


class _Transport(Protocol):
    async def stop(self) -> None: ...


class _Role(NamedTuple):
    name: str
    start: Callable[[Service], _Transport]
    station: Station | None = None


class Gateway:
    """The supervisor. It loads the given models, and replaces any of its processes that dies.

    Each process is forked, and so connects to the daemon by itself, as a client of its own.
    """

    def __init__(
        self, address: str | None, files: Mapping[str, str], options: GatewayOptions
    ) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._endpoint, self._options = connect(address, "gateway"), options
        self._given: dict[str, Registration] = {}
        for name, path in files.items():
            constraints = Overrides(priority=options.default_priority)
            self._given[name] = model = Registration(self._endpoint, None, None, None, constraints)
            model.upload(path, "auto", None, None, None)
        self._running: dict[int, tuple[_Role, BaseProcess]] = {}

    def serve(
        self, host: str, port: int, grpc_port: int | None, on_ready: Callable[[list[str]], None]
    ) -> None:
        """Serve until a signal's handler raises. ``on_ready`` gets the URLs."""
        self._listener = _listen(host, port)
        inboxes = {station: Inbox() for station in Station}
        roles = [_Role(x.name, partial(self._start_http, x, inboxes), x) for x in Station]
        urls = [f"http://{_place_of(self._listener)}"]
        try:
            if grpc_port is not None:
                with _listen(host, grpc_port) as reserved:
                    place = _place_of(reserved)
                roles.append(_Role("GRPC", partial(self._start_grpc, place)))
                urls.insert(0, f"grpc://{place}")
            for report in [self._start(role) for role in roles]:
                _await_start(report)
            on_ready(urls)
            self._supervise()
        finally:
            self._listener.close()
            self._stop()

    def _supervise(self) -> None:
        while True:
            started_at = time.monotonic()
            for sentinel in multiprocessing.connection.wait(list(self._running)):
                assert isinstance(sentinel, int)
                role, process = self._running.pop(sentinel)
                process.join()
                if process.exitcode:
                    log.warning(
                        "the gateway's process %s ended with status %s, and is replaced",
                        *(role.name, process.exitcode),
                    )
                process.close()
                time.sleep(max(started_at + _RESTART_PAUSE_S - time.monotonic(), 0))
                self._start(role).close()

    def _stop(self) -> None:
        give_up_at = time.monotonic() + 2 * DRAIN_S
        for _, process in self._running.values():
            process.terminate()
        try:
            for _, process in self._running.values():
                process.join(max(give_up_at - time.monotonic(), 0))
        finally:
            for _, process in self._running.values():
                process.kill()

    def _start(self, role: _Role) -> Connection:
        """Fork a process, and return the pipe on which it says whether it has started."""
        report, reporter = _FORK.Pipe(duplex=False)
        process = _FORK.Process(target=self._run, args=(role, reporter, os.getpid()))
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            with reporter:
                process.start()
            self._running[process.sentinel] = role, process
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        return report

    def _run(self, role: _Role, reporter: Connection, supervisor: int) -> None:
        linux.die_with_parent()
        if os.getppid() != supervisor:
            return
        linux.set_process_name(f"gate-{role.name.lower()}")
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor passes it on as SIGTERM.
        if role.station is not Station.HIGH:
            self._listener.close()
        uvloop.run(self._serve_role(role, reporter))

    async def _serve_role(self, role: _Role, reporter: Connection) -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        loop.add_signal_handler(signal.SIGTERM, stopping.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        _set_priority(role.station)
        try:
            transport = role.start(Service(self._endpoint, self._given, self._options))
        except TrilaneError as error:
            _tell(reporter, error)
            raise SystemExit(1) from None
        loading = asyncio.create_task(in_thread(partial(self._load_given, reporter)))
        await stopping.wait()
        loading.cancel()
        await transport.stop()
        self._endpoint.close()

    def _load_given(self, reporter: Connection) -> None:
        """Load the given models on this process's own connection, and then say that it is ready."""
        with contextlib.suppress(TrilaneError):  # Its requests will say what is wrong.
            for model in self._given.values():
                model.keep_warm(())
        _tell(reporter, None)

    def _start_http(
        self, station: Station, inboxes: Mapping[Station, Inbox], service: Service
    ) -> _Transport:
        listener = self._listener if station is Station.HIGH else None
        return Server(service, station, inboxes, listener)

    def _start_grpc(self, place: str, service: Service) -> _Transport:
        from trilane.clients.gateway.grpc import methods, server  # grpcio must not cross a fork.

        return server.Server(service, place, methods.methods(service))


def _set_priority(station: Station | None) -> None:
    """Have the kernel run this process as soon as it wakes, or if it yields, after the others.

    SCHED_IDLE would be worse. The kernel would take this process's core for a free one and wake
    urgent tasks there, where those of other sessions do not always preempt it.
    """
    if station not in YIELDING:
        linux.request_slice(_SLICE_S)
        return
    os.setsid()
    linux.set_session_niceness(_NICENESS)
    linux.move_to_background(0, _NICENESS)


def _tell(reporter: Connection, error: TrilaneError | None) -> None:
    with reporter, contextlib.suppress(BrokenPipeError):  # Nobody waits for a replacement.
        reporter.send(error)


def _await_start(report: Connection) -> None:
    with report:
        try:
            error = report.recv()
        except EOFError:
            error = OperationFailedError("a process of the gateway ended as it started.")
    if error:
        raise error


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2 * MAX_CONNECTIONS)
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidArgumentError(f"cannot listen on {host!r}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
    listener.setblocking(False)
    return listener


def _place_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
