"""What the public ``Session`` of the blocking and the asyncio client have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, Unpack

from trilane.clients.requests.arguments import Out
from trilane.clients.sessions.driver import SessionDriver
from trilane.runtime.constraints import Overrides
from trilane.runtime.tensors import Array, TensorSpec

Job = TypeVar("Job")  # It has the name of each client's own class, since help() shows it.


class SessionHandle(Generic[Job]):
    """The members of a session that never wait."""

    def __init__(self, steps: SessionDriver[Job]) -> None:
        self._steps = steps

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """What a step takes: the model's inputs, without the state."""
        return self._steps.model.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """What a step gives: the model's outputs, without the state."""
        return self._steps.model.outputs

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state after the last step that has succeeded, by input name."""
        return self._steps.read()

    def submit(
        self,
        *inputs: Any,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        out: Out = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        """Queue a step behind those that are open. The options are those of ``Model.submit``."""
        return self._steps.submit(self._steps.prepare(inputs, out, constraints), tag, callback)

    def __repr__(self) -> str:
        return f"<Session on {self._steps.model.name!r}>"
