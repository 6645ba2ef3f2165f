"""One version of a model, which a session keeps through reloads."""

from __future__ import annotations

import contextlib
import threading

from trilane.clients.models.queries import ModelLease, read_answer
from trilane.clients.models.registration import Registration
from trilane.clients.models.view import ModelView
from trilane.clients.transport import abandonment, dialing
from trilane.clients.transport.connection import Connection
from trilane.runtime.errors import UnavailableError
from trilane.runtime.protocol.client import RELOAD, Loaded, PinVersion
from trilane.runtime.protocol.records import Notes


class PinnedModel(ModelView):
    """The version that a model has now. After a restart of the daemon, it is the one there."""

    def __init__(self, model: Registration) -> None:
        self._model, self._lock = model, threading.RLock()
        self._pin: ModelLease | None = None
        self.endpoint, self.name, self.device = model.endpoint, model.name, model.device
        self.defaults, self.notes, self.is_bare = model.defaults, model.notes, model.is_bare
        self.set_tensors(model.inputs, model.outputs)
        if model.is_installed:
            with contextlib.suppress(UnavailableError):  # Its first request pins it instead.
                self._pin_now(model.endpoint.connection())

    def check_open(self) -> None:
        self._model.check_open()

    def register(self, connection: Connection) -> ModelLease:
        if (pin := self._pin) and pin.connection is connection:
            return pin
        lease = self._model.register(connection)
        if not self._model.is_installed or RELOAD not in connection.wait_for_welcome().capabilities:
            return lease
        with self._lock:
            if self._pin is None or self._pin.connection is not connection:
                self._pin = self._ask(connection, lease)
                self._pin.drop_file()
            return self._pin

    def retry_if_refused(self) -> None:
        self._model.retry_if_refused()
        if (pin := self._pin) and pin.is_refused:
            self._pin = None

    def release(self) -> None:
        """Let the daemon free the version, once the open requests have ended."""
        self._pin = None

    def _ask(self, connection: Connection, lease: ModelLease) -> ModelLease:
        return ModelLease(connection, PinVersion(next(self.endpoint.model_ids), lease.model), None)

    def _pin_now(self, connection: Connection) -> None:
        """Take the variables of the pinned version, since news of a reload may be on its way."""
        if RELOAD not in connection.wait_for_welcome().capabilities:
            return
        pin = self._pin = self._ask(connection, self._model.register(connection))
        if self.notes.variables and abandonment.wait_while_awake(pin.reply, dialing.PATIENCE_S):
            answer, _ = reply = pin.reply.result()
            if isinstance(answer, Loaded):
                self.notes = read_answer(reply, Notes) if answer.has_notes else Notes()
        pin.drop_file()
