"""How long requests take, so that under overload no core is spent on one that cannot finish."""

from __future__ import annotations

import math

from trilane.scheduler.policy.events import Request

MARGIN = 1.5
"""A request needs this multiple of the longest recent run like it."""
HALF_LIFE_S = 1.0
"""The longest run is forgotten at this rate, as shorter ones finish."""
FRESH = 0.8
"""A request with this share of its timeout left gets a try, so a wrong estimate is corrected."""
RETRY_S = 0.6
"""While runs miss their deadlines, such tries are this far apart, and one runs at a time."""
_MAX_ESTIMATES = 4096


class Estimate:
    """The time that one kind of request takes from its start, suspensions included."""

    def __init__(self, longest_s: float) -> None:
        self.longest_s = longest_s
        self._finished_at = -math.inf
        self._retry_at: float | None = None  # It is set from a miss until a run finishes.

    def is_late(self, request: Request, now: float) -> bool:
        """Whether the request would probably miss its deadline if it started now."""
        left_s = request.deadline - now
        if left_s >= MARGIN * self.longest_s:
            return False
        is_fresh = left_s >= FRESH * (request.deadline - request.submitted_at)
        return not is_fresh or now < (self._retry_at or 0)

    def started(self, request: Request, now: float) -> None:
        if self._retry_at is not None:
            self._retry_at = max(now + RETRY_S, request.deadline)

    def finished(self, took_s: float, now: float) -> None:
        self.longest_s = max(
            took_s, self.longest_s * 0.5 ** ((now - self._finished_at) / HALF_LIFE_S)
        )
        self._finished_at, self._retry_at = now, None

    def missed(self, took_s: float, waited_s: float, now: float) -> None:
        """Note a run that timed out. It needed more than it got, so the next may wait less."""
        self.longest_s = max(self.longest_s, took_s + waited_s / 2)
        self._finished_at, self._retry_at = now, self._retry_at or now - took_s + RETRY_S


class Estimates:
    """An estimate for each kind of request: one client, one model and about one size of input."""

    def __init__(self) -> None:
        self._by_kind: dict[tuple[int, ...], Estimate] = {}
        """The least recently used come first. A key without a client has the latest of any."""

    def of(self, request: Request) -> Estimate:
        """Return the request's estimate. A client's first begins from another client's."""
        size = sum([math.prod(tensor.shape) for tensor in request.inputs]).bit_length()
        known, shared = self._by_kind, (request.model, size)
        latest = known.pop(shared, None)
        estimate = known.pop(own := (*shared, request.client), None)
        estimate = estimate or Estimate(latest.longest_s if latest else 0.0)
        known[own] = known[shared] = estimate
        while len(known) > _MAX_ESTIMATES:
            del known[next(iter(known))]
        return estimate
