"""A model's place in the daemon, made again whenever the daemon has restarted."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Unpack

from trilane.clients import sources
from trilane.clients.endpoint import Endpoint
from trilane.clients.session import Session
from trilane.clients.tensor_info import Infos, parse_infos
from trilane.runtime.constraints import Overrides, Priority, parse_member, parse_timeout
from trilane.runtime.errors import (
    InvalidArgumentError,
    RequestTimeoutError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import MAX_NAME_CHARS, Load, Loaded, NotLoaded
from trilane.runtime.tensors import Array, TensorSpec, from_wire, static_size
from trilane.runtime.text import encodable

Warm = Iterable[Priority | str] | Priority | str | None

_MAX_GUESS_BYTES = 64 * 2**20


class Lease:
    """A model in one session. It is unloaded with the last reference, which a request may hold.

    So the message can overtake no request, and the next ``load`` finds its room free.
    """

    def __init__(self, session: Session, load: Load, source: Fd) -> None:
        self.session = session
        self.model = load.model
        self.answer = session.load(load, source)

    def __del__(self) -> None:
        self.session.unload(self.model)


class Registration:
    """Making one only checks the options; ``load`` then does the work, and waits."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    output_names: tuple[str, ...]

    def __init__(
        self,
        endpoint: Endpoint,
        source: sources.Source,
        device: str,
        warm: Warm,
        load_timeout_ms: float | None,
        infos: tuple[Infos, Infos],
        **constraints: Unpack[Overrides],
    ) -> None:
        self.endpoint = endpoint
        self._lock = threading.RLock()
        self._closed: Future[None] = Future()
        self._lease: Lease | None = None
        self._snapshot: sources.Snapshot | None = None
        endpoint.check_usable()
        self._path = sources.path_of(source)
        self._source = source
        self.name = sources.name_of(self._path)
        self.defaults = endpoint.defaults.override(**constraints)
        self.device = _parse_device(device)
        self._warm = _parse_warm(self.defaults.priority if warm is None else warm)
        self._wishes = parse_infos("input_info", infos[0]), parse_infos("output_info", infos[1])
        self._timeout_ms = parse_timeout("load_timeout_ms", load_timeout_ms)

    def load(self) -> None:
        try:
            loaded = self._negotiate()
        except UnavailableError:
            raise
        except TrilaneError as error:
            subject = "the model" if self._path is None else encodable(repr(str(self._path)))
            raise type(error)(f"cannot load {subject}: {error}") from None
        finally:
            self._source = b""
        self.device = loaded.device
        self.inputs = tuple(map(from_wire, loaded.inputs))
        self.outputs = tuple(map(from_wire, loaded.outputs))
        self.output_names = tuple(spec.name for spec in self.outputs)
        self._static_sizes = [static_size(spec) for spec in self.outputs]
        self._dynamic = None in self._static_sizes
        self._last_sizes = 1, [0] * len(self.outputs)

    def check_open(self) -> None:
        self.endpoint.check_usable()
        if self._snapshot is None:
            raise InvalidArgumentError(f"the model {self.name!r} is closed.")

    def register(self, session: Session) -> Lease:
        """Requests may follow at once: the broker holds them while the model compiles."""
        if (lease := self._lease) and lease.session is session:
            return lease
        with self._lock:
            self.check_open()
            if self._lease is None or self._lease.session is not session:
                snapshot, model = self._snapshot, next(self.endpoint.model_ids)
                assert snapshot is not None
                load = Load(
                    model,
                    self.name,
                    self.device,
                    self._warm,
                    snapshot.size,
                    snapshot.sidecars,
                    *self._wishes,
                )
                self._lease = Lease(session, load, snapshot.fd)
            return self._lease

    def retry_if_refused(self) -> None:
        """A restarted daemon may have failed to load it for a passing reason."""
        with self._lock:
            answer = self._lease.answer if self._lease else None
            if answer and answer.done() and isinstance(answer.result(), NotLoaded):
                self._lease = None

    def output_sizes(self, input_bytes: int) -> list[int]:
        """How much room to offer. A dynamic output is guessed to have grown with the inputs."""
        if not self._dynamic:
            return self._static_sizes  # type: ignore[return-value]
        last_input_bytes, last_sizes = self._last_sizes
        return [
            min(-(-last * max(input_bytes, 1) // last_input_bytes), _MAX_GUESS_BYTES)
            if static is None
            else static
            for static, last in zip(self._static_sizes, last_sizes, strict=True)
        ]

    def remember_sizes(self, input_bytes: int, outputs: Iterable[Array]) -> None:
        if self._dynamic:
            self._last_sizes = max(input_bytes, 1), [array.nbytes for array in outputs]

    def close(self) -> None:
        """The daemon keeps the model until its open requests have ended."""
        if self.endpoint.forked:
            return
        with self._lock:
            self._lease = self._snapshot = None
            if not self._closed.done():
                self._closed.set_result(None)

    def _negotiate(self) -> Loaded:
        started, max_bytes = time.monotonic(), self.endpoint.limits.max_model_bytes
        try:
            snapshot = sources.snapshot(self._source, self._path, max_bytes)
            answer = self._offer(snapshot, started)
            if isinstance(answer, NotLoaded) and answer.missing and self._path is not None:
                snapshot = sources.with_sidecars(snapshot, self._path, answer.missing, max_bytes)
                answer = self._offer(snapshot, started)
        except TrilaneError:
            raise
        except OSError as error:
            raise ResourceExhaustedError(f"no memory file for it: {error.strerror}.") from None
        if isinstance(answer, NotLoaded):
            raise answer.failure.to_error()
        return answer

    def _offer(self, snapshot: sources.Snapshot, started: float) -> Loaded | NotLoaded:
        with self._lock:
            if not self._closed.done():
                self._snapshot, self._lease = snapshot, None
            answer = self.register(self.endpoint.connection().session).answer
        left_s = None
        if self._timeout_ms is not None:
            left_s = min(
                started + self._timeout_ms / 1000 - time.monotonic(), threading.TIMEOUT_MAX
            )
        either: list[Future[object]] = [answer, self._closed]  # type: ignore[list-item]
        wait(either, left_s, FIRST_COMPLETED)
        if self._closed.done():
            raise InvalidArgumentError("the load was abandoned.")
        if not answer.done():
            raise RequestTimeoutError(f"it took over the load_timeout_ms of {self._timeout_ms:g}.")
        return answer.result()


def _parse_device(device: object) -> str:
    if not isinstance(device, str) or len(encodable(device)) > MAX_NAME_CHARS:
        raise InvalidArgumentError(f"device must be a name such as 'core', got {device!r:.200}.")
    return encodable(device)


def _parse_warm(warm: object) -> tuple[Priority, ...]:
    given = warm if isinstance(warm, Iterable) and not isinstance(warm, str) else [warm]
    return tuple({parse_member(Priority, "warm", level) for level in given})
