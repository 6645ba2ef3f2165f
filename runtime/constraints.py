"""A request's constraints (priority, timeout and notification mode), and its statuses."""

from __future__ import annotations

import enum
import math
import numbers
from dataclasses import dataclass
from typing import TypedDict, TypeVar, Unpack

from trilane.runtime.errors import InvalidArgumentError


class Priority(enum.IntEnum):
    """How urgent a request is. It may suspend running requests of any lower priority."""

    LOW = 0
    MID = 1
    HIGH = 2


class NotiMode(enum.IntEnum):
    """How the caller waits: asleep in the kernel, or awake and checking."""

    INTERRUPT = 0
    POLLING = 1


class DropMode(enum.IntEnum):
    """What a stream does with a new frame while one is in the daemon and another waits.

    ``DROP_OLD`` drops the waiting frame, ``DROP_NEW`` drops the new one, and ``WAIT`` blocks.
    """

    DROP_OLD = 0
    WAIT = 1
    DROP_NEW = 2


class RequestStatus(enum.IntEnum):
    """How far a request has come. ``PAUSED`` means suspended; the last five are final outcomes."""

    PENDING = 0
    RUNNING = 1
    PAUSED = 2
    FINISHED = 3
    TIMED_OUT = 4
    CANCELLED = 5
    FAILED = 6
    REJECTED = 7


PRIORITY_NAMES = tuple(priority.name.lower() for priority in Priority)
STATUS_NAMES = tuple(status.name.lower() for status in RequestStatus)
OUTCOME_NAMES = STATUS_NAMES[RequestStatus.FINISHED :]

_Member = TypeVar("_Member", bound=enum.IntEnum)


def parse_member(kind: type[_Member], option: str, value: object) -> _Member:
    """Return the enum's member, given the member itself or its name in any letter case.

    Numbers are refused, because other servers count priorities from the other end.
    """
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.upper() in kind.__members__:
        return kind[value.upper()]
    names = ", ".join(repr(member.name.lower()) for member in kind)
    raise InvalidArgumentError(f"{option} must be one of {names}, got {value!r}.")


def parse_timeout(option: str, value: object) -> float | None:
    """Check a timeout in milliseconds. Return ``None`` for no limit, which infinity also means."""
    if value is None or value == math.inf:
        return None
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0:
        return float(value)
    raise InvalidArgumentError(
        f"{option} must be a number above 0, or None for no limit, got {value!r}."
    )


def parse_wait(wait_ms: object) -> float:
    """Check a wait in milliseconds and return it in seconds. ``None`` becomes infinity."""
    if wait_ms is None:
        return math.inf
    if isinstance(wait_ms, numbers.Real) and float(wait_ms) >= 0:
        return float(wait_ms) / 1000
    raise InvalidArgumentError(f"wait_ms must be 0 or more, or None, got {wait_ms!r}.")


class Overrides(TypedDict, total=False):
    """The keyword arguments that set constraints. One that is left out is inherited."""

    priority: Priority | str
    timeout_ms: float | None
    notimode: NotiMode | str


@dataclass(frozen=True, slots=True)
class Constraints:
    """How a request is to be served: its priority, its timeout and how its caller waits."""

    priority: Priority = Priority.MID
    timeout_ms: float | None = 3000.0
    notimode: NotiMode = NotiMode.INTERRUPT

    def override(self, **given: Unpack[Overrides]) -> Constraints:
        """Return these constraints with the given ones checked and put in their place."""
        if not given:
            return self
        if unknown := given.keys() - Overrides.__optional_keys__:
            raise InvalidArgumentError(
                f"unknown option {min(unknown)!r}; "
                "the constraints are priority, timeout_ms and notimode."
            )
        return Constraints(
            parse_member(Priority, "priority", given.get("priority", self.priority)),
            parse_timeout("timeout_ms", given.get("timeout_ms", self.timeout_ms)),
            parse_member(NotiMode, "notimode", given.get("notimode", self.notimode)),
        )
