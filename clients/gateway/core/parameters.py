"""The ``parameters`` of the protocol's requests, tensors and answers."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

from trilane.clients.result import Result
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import NotSupportedError
from trilane.runtime.protocol.client import Outcome
from trilane.runtime.protocol.records import Count

_PRIORITIES = None, Priority.HIGH, Priority.MID, Priority.LOW


def number_of(priority: Priority) -> int:
    """Return a priority as the protocol counts them, where 1 is the highest."""
    return 3 - priority


class Parameters(Struct, frozen=True):
    """A request's parameters. A priority or a timeout of 0 is unset."""

    priority: Annotated[int, Meta(ge=0)] = 0
    timeout: Count = 0
    """In microseconds."""
    binary_data_output: bool = False
    triton_enable_empty_final_response: bool = False
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False

    @property
    def asked_priority(self) -> Priority | None:
        return _PRIORITIES[min(self.priority, 3)]

    def check_supported(self) -> None:
        if self.sequence_id or self.sequence_start or self.sequence_end:
            raise NotSupportedError("sequences are not supported: each request stands alone.")


class TensorParameters(Struct, frozen=True):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None

    def check_supported(self, name: str) -> None:
        if self.classification or self.shared_memory_region:
            raise NotSupportedError(
                f"{name!r}: classification and shared memory are not supported."
            )


def report(times: Outcome | Result, priority: Priority) -> dict[str, Any]:
    """Return an answer's parameters, which say where the time went."""
    return {
        "queue_ms": times.queue_ms,
        "run_ms": times.run_ms,
        "paused_ms": times.paused_ms,
        "preemptions": times.preemptions,
        "priority": number_of(priority),
    }
