"""Asking the daemon about a model file or about its devices, and what a load shares with that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import msgspec

from trilane.clients.transport import abandonment
from trilane.clients.transport.connection import Connection, OnReload, Reply
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime import model_files
from trilane.runtime.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import (
    RELOAD,
    ModelQuery,
    NotLoaded,
    QueryDevices,
    QuerySupport,
    Reload,
)
from trilane.runtime.protocol.records import MAX_NAME_CHARS
from trilane.runtime.reports import Device, ReloadReport, Verdict
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd
from trilane.runtime.text import encodable

_T = TypeVar("_T")


class ModelLease:
    """A model's id on one connection. Making it sends the query, and dropping it sends ``Unload``.

    Each open request holds a reference. So ``Unload`` can overtake no request, and yet is sent at
    once, which frees the model's share of the limits for the next ``load``.
    """

    def __init__(
        self,
        connection: Connection,
        query: ModelQuery,
        source: Fd | None,
        on_reload: OnReload | None = None,
    ) -> None:
        self.connection = connection
        self.model = query.model
        self.reply = connection.ask(query, source, on_reload)

    @property
    def is_refused(self) -> bool:
        return self.reply.done() and isinstance(self.reply.result()[0], NotLoaded)

    def drop_file(self) -> None:
        """Keep the reply without its memfd, which would cost a descriptor as long as the lease."""
        whole, bare = self.reply, Future[Reply]()
        whole.add_done_callback(lambda done: bare.set_result((done.result()[0], None)))
        self.reply = bare

    def __del__(self) -> None:
        if hasattr(self, "model"):  # Ctrl-C may have come before __init__.
            self.connection.unload(self.model)


def parse_name(option: str, name: object, example: str) -> str:
    if not isinstance(name, str) or len(encodable(name)) > MAX_NAME_CHARS:
        raise InvalidArgumentError(
            f"{option} must be a name such as {example!r}, got {name!r:.200}."
        )
    return encodable(name)


@contextlib.contextmanager
def naming_errors(verb: str, subject: str | Path | None) -> Iterator[None]:
    """Put "cannot VERB SUBJECT" in front of errors, except those about the daemon's absence."""
    try:
        yield
    except UnavailableError:
        raise
    except TrilaneError as error:
        named = "the model" if subject is None else encodable(repr(str(subject)))
        raise type(error)(f"cannot {verb} {named}: {error}") from None


def offer_file(
    endpoint: Endpoint, source: model_files.Source, ask: Callable[[model_files.Snapshot], Reply]
) -> Reply:
    """Call ``ask`` with a copy of a model, and again with its external files if it needs them."""
    path, max_bytes = model_files.path_of(source), endpoint.limits.max_model_bytes
    try:
        snapshot = model_files.snapshot(source, path, max_bytes)
        answer, fd = ask(snapshot)
        if isinstance(answer, NotLoaded) and answer.missing and path is not None:
            return ask(model_files.with_external_files(snapshot, path, answer.missing, max_bytes))
    except TrilaneError:
        raise
    except OSError as error:
        raise ResourceExhaustedError(f"no memory file for it: {error.strerror}.") from None
    return answer, fd


def devices(endpoint: Endpoint) -> list[Device]:
    return read_answer(
        _wait_for(endpoint, QueryDevices(next(endpoint.model_ids)), None), list[Device]
    )


def reload(endpoint: Endpoint) -> ReloadReport:
    endpoint.connection().require(RELOAD, "reloading")
    reply = _wait_for(endpoint, Reload(next(endpoint.model_ids)), None)
    return read_answer(reply, ReloadReport)


def supported_operations(
    endpoint: Endpoint, source: model_files.Source, device: str
) -> list[Verdict]:
    endpoint.check_usable()
    name = parse_name("device", device, "core")

    def ask(snapshot: model_files.Snapshot) -> Reply:
        query = QuerySupport(next(endpoint.model_ids), name, snapshot.size, snapshot.external_files)
        return _wait_for(endpoint, query, snapshot.fd)

    with naming_errors("examine", model_files.path_of(source)):
        return read_answer(offer_file(endpoint, source, ask), list[Verdict])


def _wait_for(endpoint: Endpoint, query: ModelQuery, source: Fd | None) -> Reply:
    lease = ModelLease(endpoint.connection(), query, source)
    abandonment.wait(lease.reply)
    return lease.reply.result()


def read_answer(reply: tuple[object, Fd | None], kind: type[_T]) -> _T:
    """Decode the memfd that came with a reply, or raise the reply's error."""
    answer, fd = reply
    if isinstance(answer, NotLoaded):
        raise answer.failure.to_error()
    if fd is None:
        raise ResourceExhaustedError("this process has no file descriptor left for the answer.")
    return msgspec.msgpack.decode(shm.map_frozen(fd), type=kind)
