"""A model as a session's steps see it, and how the state joins their messages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from trilane.clients.models.queries import ModelLease
from trilane.clients.models.view import ModelView
from trilane.clients.sessions.memory import Arrangement
from trilane.clients.sessions.tensors import StateTensor
from trilane.clients.transport.connection import Connection
from trilane.runtime.protocol.client import STATE, Submit

_Picker: TypeAlias = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class SessionView(ModelView):
    """A model without the tensors of its state, which the caller neither passes nor gets.

    ``plain_of`` and ``state_of`` pick the two kinds out of all the model's outputs.
    """

    def __init__(self, model: ModelView, state: Sequence[StateTensor]) -> None:
        self._model = model
        self._checked: Connection | None = None
        self.endpoint, self.name, self.device = model.endpoint, model.name, model.device
        self.defaults, self.notes, self.is_bare = model.defaults, model.notes, False
        self.state_names = [tensor.spec.name for tensor in state]
        self._pairs = tuple((tensor.output, tensor.input) for tensor in state)
        state_outputs, state_inputs = [x.output for x in state], [x.input for x in state]
        inputs = sorted({*range(len(model.inputs))} - {*state_inputs})
        outputs = sorted({*range(len(model.outputs))} - {*state_outputs})
        self.plain_of, self.state_of = _picker(outputs), _picker(state_outputs)
        self.set_tensors(_picker(inputs)(model.inputs), self.plain_of(model.outputs))
        self._order_inputs = _sorter(inputs + state_inputs)
        self._order_slots = _sorter(outputs + state_outputs)

    def check_open(self) -> None:
        self._model.check_open()

    def register(self, connection: Connection) -> ModelLease:
        if connection is not self._checked:
            self.require_state(connection)
        return self._model.register(connection)

    def retry_if_refused(self) -> None:
        self._model.retry_if_refused()

    def require_state(self, connection: Connection) -> None:
        connection.require(STATE, "sessions")
        self._checked = connection

    def remedy_for(self, inputs: Sequence[Any], out: object) -> str:
        """Return what to add to an error about these arguments, if they include the state."""
        is_named = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        has_state = (
            any(name in inputs[0] for name in self.state_names)
            if is_named
            else len(inputs) > len(self.inputs)
        ) or (isinstance(out, Sequence) and len(out) > len(self.outputs))
        return f" The session keeps {self.state_names}, so leave those out." if has_state else ""

    def add_state(self, submit: Submit, state: Arrangement) -> None:
        """Make a step of a message that has only the other tensors."""
        submit.inputs = self._order_inputs(submit.inputs + state.inputs)
        submit.outputs = self._order_slots(submit.outputs + state.slots)
        submit.state = self._pairs


def _picker(indices: Sequence[int]) -> _Picker:
    """Return a function that gives a tuple of the items at these indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _sorter(positions: Sequence[int]) -> _Picker:
    """Return a function that moves each item of a tuple to its position."""
    return _picker(sorted(range(len(positions)), key=positions.__getitem__))
