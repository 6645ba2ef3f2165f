"""Calls: how a Python model runs other installed models, through a client in its worker.

The broker knows that client by its name and its pid, and so knows whose calls these are.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterable, Iterator
from functools import cache, partial
from typing import Any, Protocol

from trilane.clients.closing import Closing
from trilane.clients.models.queries import parse_name
from trilane.clients.models.registration import Registration
from trilane.clients.requests.map_window import window_size
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.sessions.driver import SessionDriver
from trilane.clients.sessions.tensors import Initial, StateNames
from trilane.clients.sync.client import Session
from trilane.clients.sync.waiter import WAITER, run
from trilane.clients.tensor_info import Infos, parse_infos
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.config.address import Address
from trilane.runtime.constraints import Constraints, Priority
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError, TrilaneError
from trilane.runtime.protocol.client import MAX_BUNDLE
from trilane.runtime.protocol.worker import CALLS_CLIENT
from trilane.runtime.tensors import Array, TensorSpec

_BATCH_BYTES = 64 * 2**20

_lock = threading.RLock()
_registrations: dict[str, Registration] = {}


class Context(Protocol):
    """What the worker's process provides. ``daemon`` is its address and its lane."""

    daemon: tuple[Address, Priority] | None

    @property
    def is_running(self) -> bool: ...

    def checkpoint(self) -> None: ...


class CalledSession(Closing):
    """A ``Session`` without ``submit``, since a request is stopped while it has open calls."""

    def __init__(self, session: Session, context: Context) -> None:
        self._session, self._context = session, context
        self.inputs, self.outputs = session.inputs, session.outputs

    @property
    def state(self) -> dict[str, Array]:
        return self._session.state

    def run(self, *inputs: Any) -> Result:
        with _between_checkpoints(self._context):
            return self._session.run(*inputs)

    def reset(self) -> None:
        self._session.reset()

    def close(self) -> None:
        self._session.close()


class CalledModel:
    """An installed model, from ``trilane.backend.model``, for use inside a request.

    Its calls have that request's priority, deadline and app, and each is a checkpoint.
    """

    def __init__(self, name: str, input_info: Infos, output_info: Infos, context: Context) -> None:
        self.name, self._context = parse_name("name", name, "detector"), context
        self._infos = input_info, output_info
        conversions = parse_infos("input_info", input_info), parse_infos("output_info", output_info)
        self._key = repr((self.name, conversions))
        try:
            self._registration()  # From a factory, this has the model warmed ahead of its calls.
        except TrilaneError:
            if context.is_running:
                raise

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._registration().inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._registration().outputs

    @property
    def metadata(self) -> dict[str, str]:
        return self._registration().metadata

    def run(self, *inputs: Any) -> Result:
        """Run the model and wait for the result. The request has no core meanwhile."""
        with _between_checkpoints(self._context):
            return run(self._prepare(inputs))

    def map(
        self,
        items: Iterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """Lazily give a result for each item, as ``Model.map`` does. Up to 32 are open at once."""
        size = MAX_BUNDLE if max_in_flight is None else window_size(max_in_flight, 1)
        return self._map(iter(items), min(size, MAX_BUNDLE), return_exceptions)

    def session(self, *, state: StateNames = None, initial: Initial = None) -> CalledSession:
        """Open a session, as ``Model.session`` does. Its steps are calls."""
        steps = SessionDriver(self._registration(), WAITER, state, initial, {})
        return CalledSession(Session(steps), self._context)

    def _map(self, items: Iterator[Any], size: int, lenient: bool) -> Generator[Any, None, None]:
        while True:
            batch: list[PendingRequest | InvalidDataError] = []
            try:
                self._run_batch(itertools.islice(items, size), batch)
            except Exception:  # The source has raised. The results of the items before come first.
                yield from _values(batch, lenient)
                raise
            if not batch:
                return
            yield from _values(batch, lenient)

    def _run_batch(
        self, items: Iterator[Any], batch: list[PendingRequest | InvalidDataError]
    ) -> None:
        self._context.checkpoint()
        staged: list[PendingRequest] = []
        size = 0
        try:
            for item in items:  # The source may make calls too, so nothing is held back yet.
                inputs = item if isinstance(item, tuple) else (item,)
                try:
                    request = PendingRequest(self._prepare(inputs))
                    if not request.stage() and request.overloaded and staged:
                        self._run_staged(staged)  # That frees their shared memory.
                        (request := PendingRequest(self._prepare(inputs))).stage()
                    if not request.done:
                        staged.append(request)
                        size += request.prepared.block_bytes
                    batch.append(request)
                except InvalidDataError as error:
                    batch.append(error)
                if size >= _BATCH_BYTES:
                    break
        finally:
            self._run_staged(staged)

    def _run_staged(self, staged: list[PendingRequest]) -> None:
        """Send calls in one bundle, since the first to arrive stops this process until they end."""
        for request in staged:
            request.send(hold=True)
        if staged:
            staged[0].endpoint.connection().flush()
        while staged:
            staged.pop().wait()
        self._context.checkpoint()

    def _prepare(self, inputs: tuple[Any, ...]) -> PreparedRequest:
        model = self._registration()
        return PreparedRequest(model, inputs, None, model.defaults)

    def _registration(self) -> Registration:
        if self._context.daemon is None:
            raise InvalidArgumentError(
                f"{self.name!r} can be used only inside a request, by the worker that runs it. "
                "A factory may take a model, but can neither run it nor read its tensors."
            )
        with _lock:
            if (model := _registrations.get(self._key)) is None or model.is_outdated:
                model = Registration(_endpoint(*self._context.daemon), None, None, None, {})
                model.on_outdated = partial(_registrations.pop, self._key, None)
                model.use(self.name, *self._infos)
                _registrations[self._key] = model
            return model

    def __repr__(self) -> str:
        return f"<CalledModel {self.name!r}>"


@contextlib.contextmanager
def _between_checkpoints(context: Context) -> Iterator[None]:
    """Wrap a call. If its request is stopped, that is raised in place of the call's own error."""
    context.checkpoint()
    try:
        yield
    finally:
        context.checkpoint()


def _values(batch: Iterable[PendingRequest | InvalidDataError], lenient: bool) -> Iterator[Any]:
    for entry in batch:
        value = entry.value if isinstance(entry, PendingRequest) else entry
        if isinstance(value, Exception) and not lenient:
            raise value
        yield value


@cache
def _endpoint(address: Address, lane: Priority) -> Endpoint:
    return Endpoint(address, CALLS_CLIENT, Constraints(lane, None), None)
