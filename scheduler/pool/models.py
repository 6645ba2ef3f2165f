"""What the pool knows of each model, and which models may share a worker.

Whatever makes a worker unavailable, be it a slow load or a kill, delays every model in it. So only
models of one group share workers.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from trilane.runtime.errors import OperationFailedError
from trilane.runtime.protocol.records import Failure, Input
from trilane.scheduler.backoff import Backoff

Group: TypeAlias = str | int
"""The name of a device whose models share workers, or the id of a model that has its own."""

SHARING_DEVICES = ("core", "onnxruntime")
"""These can end a run early, so a timeout or a cancellation seldom costs them a worker."""
MAX_APART = 32
"""At most so many models have workers of their own. Any more that should have are one group."""
_OVERFLOW = "overflow"
_MAX_WISHES = 256


@dataclass(eq=False, slots=True)
class Model:
    """What the pool has learnt about a model from the workers that loaded it."""

    id: int
    group: Group = SHARING_DEVICES[0]
    is_code: bool = False
    """Whether it is Python code, whose imports and threads stay in a worker that has loaded it."""
    load_s: float = 0.0
    """How long the last load took."""
    failed_loads: int = 0
    """How many have failed since the last that succeeded."""
    last_failure: Failure | None = None
    """Why the last of those failed."""
    crashes: Backoff = field(default_factory=Backoff)
    """Counts the workers that died while they loaded it."""
    last_crash: Failure | None = None
    trial_ended: bool = False
    trial_failed: bool = False
    """Whether a trial run has cost a worker. If so, there are no more of them."""
    unloaded_at: float | None = None
    wishes: dict[tuple[tuple[int, ...], ...], int] = field(default_factory=dict)
    """How many cores its requests could use, by their inputs' shapes, if that is more than one."""

    def note_crash(self, cause: str, now: float) -> None:
        """Note that a worker died as it loaded the model."""
        self.failed_loads += 1
        self.crashes.failed(now)
        error = OperationFailedError(f"each worker that opens the model dies; the last {cause}.")
        self.last_crash = self.last_failure = Failure.of(error)

    def is_resting(self, now: float) -> bool:
        """Whether it keeps killing workers, and the next attempt to load it is not due yet."""
        return self.crashes.crash_looping and now < self.crashes.not_before

    def wish_for(self, inputs: Iterable[Input]) -> int:
        return self.wishes.get(tuple([tensor.shape for tensor in inputs]), 1)

    def note_wish(self, inputs: Iterable[Input], cores: int) -> None:
        self.wishes[tuple(tensor.shape for tensor in inputs)] = cores
        if len(self.wishes) > _MAX_WISHES:
            del self.wishes[next(iter(self.wishes))]


class Models(dict[int, Model]):
    """The models that clients have loaded, by id."""

    def of(self, model_id: int, device: str = SHARING_DEVICES[0]) -> Model:
        """Return a model. One that is new joins the group that its device calls for."""
        if (model := self.get(model_id)) is None:
            model = self[model_id] = Model(model_id, device, device == "python")
            if device not in SHARING_DEVICES:
                self.set_apart(model)
        return model

    def set_apart(self, model: Model) -> None:
        """Give a model a group of its own, since it may cost its worker, or has done so."""
        if model.group not in (model.id, _OVERFLOW):
            apart = sum(other.group == other.id for other in self.values())
            model.group = model.id if apart < MAX_APART else _OVERFLOW
