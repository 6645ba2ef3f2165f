"""A model's place in the daemon, made again whenever the daemon has restarted."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Unpack

from msgspec.structs import replace

from trilane.clients.memory.placement import Layout
from trilane.clients.models.queries import ModelLease, naming_errors, offer_file, parse_name
from trilane.clients.tensor_info import Infos, parse_infos
from trilane.clients.transport.connection import Connection, Reply
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime import model_files
from trilane.runtime.constraints import Overrides, Priority, parse_member, parse_timeout
from trilane.runtime.errors import InvalidArgumentError, RequestTimeoutError
from trilane.runtime.protocol.client import ExternalFile, Load, Loaded, NotLoaded, Use
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array, TensorSpec, signature_from_wire, static_size

Warm = Iterable[Priority | str] | Priority | str | None

_MAX_GUESS_BYTES = 64 * 2**20


class Registration(ABC):
    """Making one only checks the options; ``load`` then does the work, and waits."""

    name: str
    device: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    output_names: tuple[str, ...]
    static_sizes: list[int]
    """Of the outputs; empty if any depends on the request."""
    last_layout: Layout | None = None

    def __init__(
        self, endpoint: Endpoint, warm: Warm, load_timeout_ms: float | None, constraints: Overrides
    ) -> None:
        self.endpoint = endpoint
        self._lock = threading.RLock()
        self._closed: Future[None] = Future()
        self._lease: ModelLease | None = None
        self._request: tuple[Load | Use, Fd | None] | None = None
        endpoint.check_usable()
        self.defaults = endpoint.defaults.override(**constraints)
        self._warm = _parse_warm(self.defaults.priority if warm is None else warm)
        self._timeout_ms = parse_timeout("load_timeout_ms", load_timeout_ms)
        self._started_at = time.monotonic()

    @abstractmethod
    def load(self) -> None: ...

    def is_open(self) -> bool:
        return self._request is not None and self.endpoint.usable

    def check_open(self) -> None:
        if self._request is None or not self.endpoint.usable:
            self.endpoint.check_usable()
            raise InvalidArgumentError(f"the model {self.name!r} is closed.")

    def register(self, connection: Connection) -> ModelLease:
        """Requests may follow at once: the broker holds them while the model compiles."""
        if (lease := self._lease) and lease.connection is connection:
            return lease
        with self._lock:
            self.check_open()
            if self._lease is None or self._lease.connection is not connection:
                assert self._request is not None
                message, source = self._request
                message = replace(message, model=next(self.endpoint.model_ids))
                self._lease = ModelLease(connection, message, source)
            return self._lease

    def retry_if_refused(self) -> None:
        """A restarted daemon may have failed to load it for a passing reason."""
        with self._lock:
            reply = self._lease.reply if self._lease else None
            if reply and reply.done() and isinstance(reply.result()[0], NotLoaded):
                self._lease = None

    def guess_sizes(self, input_bytes: int) -> list[int]:
        """How much room to offer. A dynamic output is guessed to have grown with the inputs."""
        last_input_bytes, last_sizes = self._last_sizes
        if input_bytes == last_input_bytes and max(last_sizes, default=0) <= _MAX_GUESS_BYTES:
            return last_sizes
        statics = self._sizes or [None] * len(last_sizes)
        return [
            min(-(-last * input_bytes // last_input_bytes), _MAX_GUESS_BYTES)
            if static is None
            else static
            for static, last in zip(statics, last_sizes, strict=True)
        ]

    def remember_sizes(self, input_bytes: int, outputs: Iterable[Array]) -> None:
        self._last_sizes = input_bytes, [array.nbytes for array in outputs]

    def trim(self) -> None:
        self.check_open()
        connection, pool = self.endpoint.connection_and_pool()
        pool.trim()
        if (lease := self._lease) and lease.connection is connection:
            connection.trim(lease.model)

    def close(self) -> None:
        """The daemon keeps the model until its open requests have ended."""
        if self.endpoint.forked:
            return
        with self._lock:
            self._lease = self._request = None
            if not self._closed.done():
                self._closed.set_result(None)

    def _offer(
        self, message: Load | Use, source: Fd | None, lease: ModelLease | None = None
    ) -> Reply:
        with self._lock:
            if not self._closed.done():
                self._request, self._lease = (message, source), lease
            reply = self.register(self.endpoint.connection()).reply
        left_s = None
        if self._timeout_ms is not None:
            left_s = self._started_at + self._timeout_ms / 1000 - time.monotonic()
        either: list[Future[object]] = [reply, self._closed]  # type: ignore[list-item]
        wait(either, left_s and min(left_s, threading.TIMEOUT_MAX), FIRST_COMPLETED)
        if self._closed.done():
            raise InvalidArgumentError("the load was abandoned.")
        if not reply.done():
            raise RequestTimeoutError(f"it took over the load_timeout_ms of {self._timeout_ms:g}.")
        return reply.result()

    def _adopt(self, reply: Reply) -> None:
        loaded, _ = reply
        if isinstance(loaded, NotLoaded):
            raise loaded.failure.to_error()
        assert isinstance(loaded, Loaded)
        self.device = loaded.device
        self.inputs, self.outputs = signature_from_wire(loaded.inputs, loaded.outputs)
        self.output_names = tuple(spec.name for spec in self.outputs)
        self._sizes = [static_size(spec) for spec in self.outputs]
        self.static_sizes = [] if None in self._sizes else [size or 0 for size in self._sizes]
        self._last_sizes = 1, [size or 0 for size in self._sizes]


class Upload(Registration):
    """The client's own model. After a restart it goes to the device that it had."""

    def __init__(
        self,
        endpoint: Endpoint,
        source: model_files.Source,
        device: str,
        warm: Warm,
        load_timeout_ms: float | None,
        infos: tuple[Infos, Infos],
        **constraints: Unpack[Overrides],
    ) -> None:
        super().__init__(endpoint, warm, load_timeout_ms, constraints)
        self._source, self._path = source, model_files.path_of(source)
        self.name = model_files.name_of(self._path)
        self.device = parse_name("device", device, "core")
        self._conversions = (
            parse_infos("input_info", infos[0]),
            parse_infos("output_info", infos[1]),
        )

    def load(self) -> None:
        source, self._source = self._source, b""
        try:
            with naming_errors("load", self._path):
                self._lookup = self._look_up()
                self._adopt(offer_file(self.endpoint, source, self._offer_snapshot))
        finally:
            self._lookup = None
        with self._lock:
            if self._request and isinstance(load := self._request[0], Load):
                load.device = self.device

    def _offer_snapshot(self, snapshot: model_files.Snapshot) -> Reply:
        load = self._message(snapshot.size, snapshot.sidecars)
        if self._lookup and self._lookup[0].is_unchanged():
            reply = self._offer(load, snapshot.fd, self._lookup[1])
            if isinstance(reply[0], Loaded) and self._lookup[0].is_unchanged():
                return reply
        self._lookup = None
        return self._offer(load, snapshot.fd)

    def _look_up(self) -> tuple[model_files.Original, ModelLease] | None:
        if (original := model_files.Original.of(self._path)) is None:
            return None
        load = self._message(original.size, ())
        load.model, load.if_known = next(self.endpoint.model_ids), True
        return original, ModelLease(self.endpoint.connection(), load, original.fd)

    def _message(self, size: int, sidecars: tuple[ExternalFile, ...]) -> Load:
        return Load(0, self.name, self.device, self._warm, size, sidecars, *self._conversions)


class Installed(Registration):
    def __init__(
        self,
        endpoint: Endpoint,
        name: str,
        warm: Warm,
        load_timeout_ms: float | None,
        **constraints: Unpack[Overrides],
    ) -> None:
        super().__init__(endpoint, warm, load_timeout_ms, constraints)
        self.name = parse_name("name", name, "detector")

    def load(self) -> None:
        with naming_errors("use", self.name):
            self._adopt(self._offer(Use(0, self.name, self._warm), None))


def _parse_warm(warm: object) -> tuple[Priority, ...]:
    given = warm if isinstance(warm, Iterable) and not isinstance(warm, str) else [warm]
    return tuple({parse_member(Priority, "warm", priority) for priority in given})
