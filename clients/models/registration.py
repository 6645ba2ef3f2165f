"""A model's registration with the daemon, which is made again after a restart or a fork."""

from __future__ import annotations

import contextlib
import numbers
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from trilane.clients.models.queries import (
    ModelLease,
    naming_errors,
    offer_file,
    parse_name,
    read_answer,
)
from trilane.clients.models.view import ModelView
from trilane.clients.tensor_info import Infos, parse_infos
from trilane.clients.transport import abandonment
from trilane.clients.transport.connection import Connection, Reply
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime import model_files
from trilane.runtime.constraints import Overrides, Priority, parse_member, parse_timeout
from trilane.runtime.errors import (
    InvalidArgumentError,
    NotSupportedError,
    RequestTimeoutError,
    ResourceExhaustedError,
)
from trilane.runtime.protocol.client import (
    MAX_BATCH,
    MAX_CORES,
    NOTES,
    SCALING,
    SIGNATURE,
    UNTIL_WARM,
    USE_CONVERSIONS,
    Load,
    Loaded,
    NotLoaded,
    Reloaded,
    Use,
)
from trilane.runtime.protocol.records import Notes
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import (
    signature_from_wire,
)

Warm = Iterable[Priority | str] | Priority | str | None
_Lookup = tuple[model_files.Original, ModelLease]

_SCALINGS = "TensorInfo's mean and std, and a quant that has a fraction or is for each channel"
_MORE_THAN_ANY_MACHINE_HAS = 2**31


class Registration(ModelView):
    """What a ``Model`` is underneath: its signature, its defaults, and its lease in the daemon.

    Making one only checks the options. ``upload`` or ``use`` must follow. It keeps the message that
    loaded the model, to send it again on a new connection.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        warm: Warm,
        max_cores: int | None,
        load_timeout_ms: float | None,
        constraints: Overrides,
        max_batch: int = 1,
    ) -> None:
        self.endpoint = endpoint
        self._lock = threading.RLock()
        self._lookup: _Lookup | None = None
        self._lease: ModelLease | None = None
        self._message: tuple[Load | Use, Fd | None] | None = None
        self._is_adopted = self.is_installed = False
        self._adopted_on: Connection | None = None
        self.is_left_behind = self._is_reloaded = False
        self.on_outdated: Callable[[], object] | None = None
        """The reader's thread calls this when a reload leaves the model behind."""
        _registrations.add(self)
        endpoint.check_usable()
        self.defaults = endpoint.defaults.override(**constraints)
        self._warm = _parse_warm(self.defaults.priority if warm is None else warm)
        self.max_cores = None
        if max_cores is not None:
            self.max_cores = _parse_count("max_cores", max_cores, ", or None for no limit")
        self.max_batch = _parse_count("max_batch", max_batch)
        self._timeout_ms = parse_timeout("load_timeout_ms", load_timeout_ms)
        self._started_at = time.monotonic()

    def use(self, name: str, input_info: Infos = None, output_info: Infos = None) -> None:
        """Register a model that the operator installed, and wait until it is ready."""
        self.name, self.is_installed = parse_name("name", name, "detector"), True
        conversions = parse_infos("input_info", input_info), parse_infos("output_info", output_info)
        use = Use(0, self.name, self._warm, self.max_cores, *conversions, max_batch=self.max_batch)
        with self._loading("use", self.name):
            self._adopt(self._offer(use, None))
        use.known_names = tuple(spec.name for spec in self.inputs), self.output_names

    def upload(
        self,
        source: model_files.Source,
        device: str,
        signature: str | None,
        input_info: Infos,
        output_info: Infos,
    ) -> None:
        """Send the client's own model, and wait until the daemon has compiled it."""
        path = model_files.path_of(source)
        self.name, device = model_files.name_of(path), parse_name("device", device, "core")
        load = Load(0, self.name, device, self._warm, 0, (), max_cores=self.max_cores)
        load.max_batch = self.max_batch
        load.priority = max((self.defaults.priority, *self._warm))
        if signature is not None:
            load.signature = parse_name("signature", signature, "serving_default")
        load.input_conversions = parse_infos("input_info", input_info)
        load.output_conversions = parse_infos("output_info", output_info)
        with self._loading("load", path):
            self._lookup = self._look_up(load, path)
            self._adopt(offer_file(self.endpoint, source, partial(self._offer_snapshot, load)))
        load.device = self.device  # after a restart it goes to the device that it had

    @property
    def metadata(self) -> dict[str, str]:
        if not self._knows_notes:
            raise NotSupportedError(
                f"the daemon at {self.endpoint.address} is of an older release, which lacks a "
                "model's metadata. Restart it with this release of Trilane, and load again."
            )
        return dict(self.notes.metadata)

    @property
    def is_outdated(self) -> bool:
        """Whether ``use`` might now give other tensors, or fail, after a reload or a restart."""
        return self.is_left_behind or (self._adopted_on is not None and self._adopted_on.ended)

    def is_open(self) -> bool:
        return self._message is not None and self.endpoint.usable

    def check_open(self) -> None:
        if self._message is None or not self.endpoint.usable:
            self.endpoint.check_usable()
            raise InvalidArgumentError(f"the model {self.name!r} is closed.")

    def register(self, connection: Connection) -> ModelLease:
        """Return the model's lease on this connection, loading it there if need be.

        This does not wait for the load. Requests may follow at once, as the broker holds them while
        it compiles.
        """
        if (lease := self._lease) and lease.connection is connection:
            return lease
        with self._lock:
            self.check_open()
            if self._lease is None or self._lease.connection is not connection:
                assert self._message is not None
                self._lease = self._send(connection, *self._message)
                if self._is_adopted:  # Its notes have been read already.
                    self._lease.drop_file()
            return self._lease

    def keep_warm(self, lanes: Iterable[Priority]) -> None:
        """Have these lanes keep the model warm too, and wait as ``load`` does.

        That takes a new lease, which replaces the present one unless the daemon refuses it.
        """
        self.check_open()
        assert self._message is not None
        (message, source), connection = self._message, self.endpoint.connection()
        self.retry_if_refused()
        if added := set(lanes) - set(message.warm):
            message = replace(message, warm=(*message.warm, *added))
            lease = _granted(self._send(connection, message, source))
            with self._lock:
                self._message, self._lease = (message, source), lease
        else:
            _granted(self.register(connection))

    def await_warm(self, lane: Priority) -> None:
        """Wait until the model is warm in a lane, on a request's core if need be, or raise why not.

        An older daemon cannot tell, so then this returns at once.
        """
        self.check_open()
        assert self._message is not None
        (message, source), connection = self._message, self.endpoint.connection()
        if UNTIL_WARM in connection.wait_for_welcome().capabilities:
            query = replace(message, warm=(lane,), until_warm=True)
            _granted(self._send(connection, query, source))

    def retry_if_refused(self) -> None:
        with self._lock:
            if self._lease and self._lease.is_refused:
                self._lease = None

    def trim(self) -> None:
        self.check_open()
        connection, pool = self.endpoint.connection_and_pool()
        pool.trim()
        if (lease := self._lease) and lease.connection is connection:
            connection.trim(lease.model)

    def close(self) -> None:
        """Take no more requests. The daemon keeps the model until its open requests have ended."""
        with self._lock:
            self._lease = self._message = None

    def start_anew(self) -> None:
        """In a forked child, leave the lease to the parent, and replace a lock that may be held."""
        self._lock, self._lease = threading.RLock(), None

    @contextlib.contextmanager
    def _loading(self, verb: str, subject: str | Path | None) -> Iterator[None]:
        """Unload at once whatever a failure leaves, since its traceback keeps this object alive."""
        try:
            with naming_errors(verb, subject):
                yield
        except BaseException:
            self.close()
            raise
        finally:
            self._lookup = None

    def _look_up(self, load: Load, path: Path | None) -> _Lookup | None:
        """Ask whether the daemon knows a large file already, while we are still copying it."""
        if (original := model_files.Original.of(path)) is None:
            return None
        query = replace(load, size=original.size, if_known=True)
        return original, self._send(self.endpoint.connection(), query, original.fd)

    def _send(self, connection: Connection, message: Load | Use, source: Fd | None) -> ModelLease:
        """Send a message under a new id, unless this daemon would ignore one of its options."""
        if message.max_cores is not None:
            connection.require(MAX_CORES, "max_cores")
        if message.max_batch > 1:
            connection.require(MAX_BATCH, "max_batch")
        if isinstance(message, Load) and message.signature is not None:
            connection.require(SIGNATURE, "the choice of a signature")
        conversions = *message.input_conversions, *message.output_conversions
        if isinstance(message, Use) and conversions:
            connection.require(USE_CONVERSIONS, "input_info and output_info for installed models")
        if any(each.scaling for each in conversions):
            connection.require(SCALING, _SCALINGS)
        query = replace(message, model=next(self.endpoint.model_ids))
        return ModelLease(connection, query, source, partial(_tell_of_reload, weakref.ref(self)))

    def on_reload(self, news: Reloaded, notes: Fd | None) -> None:
        """Follow a new version, on the reader's thread. This may come before ``_adopt`` is done."""
        self.is_left_behind = news.device is None
        if news.device is not None:
            with self._lock, contextlib.suppress(OSError, ResourceExhaustedError):
                self.notes = read_answer((news, notes), Notes) if news.has_notes else Notes()
                self.device = news.device
                self._is_reloaded = True
        elif self.on_outdated is not None:
            self.on_outdated()

    def _offer_snapshot(self, load: Load, snapshot: model_files.Snapshot) -> Reply:
        """Take the look-up's model if the file has not changed since, and else send the copy."""
        load.size, load.external_files = snapshot.size, snapshot.external_files
        if self._lookup and self._lookup[0].is_unchanged():
            self._lease = self._lookup[1]
            reply = self._offer(load, snapshot.fd)
            if isinstance(reply[0], Loaded) and self._lookup[0].is_unchanged():
                return reply
        self._lookup = self._lease = None
        return self._offer(load, snapshot.fd)

    def _offer(self, message: Load | Use, source: Fd | None) -> Reply:
        """Register with this message, unless there is a lease already, and wait for the reply."""
        abandonment.check()
        self._message = message, source
        reply = self.register(self.endpoint.connection()).reply
        left_s = self._timeout_ms and self._started_at + self._timeout_ms / 1000 - time.monotonic()
        if not abandonment.wait(reply, left_s):
            raise RequestTimeoutError(f"it took over the load_timeout_ms of {self._timeout_ms:g}.")
        return reply.result()

    def _adopt(self, reply: Reply) -> None:
        loaded, notes = reply
        if isinstance(loaded, NotLoaded):
            raise loaded.failure.to_error()
        assert isinstance(loaded, Loaded)
        self.set_tensors(*signature_from_wire(loaded.inputs, loaded.outputs))
        self.is_bare = not loaded.outputs
        with self._lock:
            if not self._is_reloaded:
                self.device = loaded.device
                self.notes = read_answer((loaded, notes), Notes) if loaded.has_notes else Notes()
        assert self._lease is not None
        self._adopted_on = self._lease.connection
        self._lease.drop_file()
        self._is_adopted = True
        self._knows_notes = NOTES in self._lease.connection.wait_for_welcome().capabilities


_registrations: weakref.WeakSet[Registration] = weakref.WeakSet()


def _granted(lease: ModelLease) -> ModelLease:
    """Wait for the daemon's answer to a lease, and raise if that is a refusal."""
    lease.drop_file()
    abandonment.wait(lease.reply)
    if isinstance(answer := lease.reply.result()[0], NotLoaded):
        raise answer.failure.to_error()
    return lease


def _tell_of_reload(model: weakref.ref[Registration], news: Reloaded, notes: Fd | None) -> None:
    if registration := model():
        registration.on_reload(news, notes)


def _start_all_anew() -> None:
    for registration in list(_registrations):
        registration.start_anew()


os.register_at_fork(after_in_child=_start_all_anew)  # It follows the endpoints' own.


def _parse_warm(warm: object) -> tuple[Priority, ...]:
    given = warm if isinstance(warm, Iterable) and not isinstance(warm, str) else [warm]
    return tuple({parse_member(Priority, "warm", priority) for priority in given})


def _parse_count(name: str, value: object, alternative: str = "") -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        return min(int(value), _MORE_THAN_ANY_MACHINE_HAS)
    raise InvalidArgumentError(
        f"{name} must be a whole number from 1 up{alternative}, got {value!r:.200}."
    )
