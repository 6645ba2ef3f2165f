"""The queued requests that may be joined into batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable

from trilane.scheduler.policy.events import Request

MAX_MEMBERS = 128
"""A batch has at most so many requests, since the broker starts and ends them all in one step."""


class Joinable:
    """Keeps like requests together, the oldest first."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, dict[int, Request]] = {}

    def add(self, request: Request) -> None:
        self._by_key.setdefault(_key_of(request), {})[request.id] = request

    def discard(self, request: Request) -> None:
        if (like := self._by_key.get(key := _key_of(request))) is not None:
            like.pop(request.id, None)
            if not like:
                del self._by_key[key]

    def companions(self, first: Request, may_start: Callable[[Request], bool]) -> list[int]:
        """Choose the requests to run with one that has left the queue.

        The batch keeps to the ``max_batch`` of every member.
        """
        assert first.rows is not None
        total, most, chosen = first.rows.count, first.rows.most, list[int]()
        like = self._by_key.get(_key_of(first), {})
        for request in itertools.islice(like.values(), 2 * MAX_MEMBERS):
            rows = request.rows
            assert rows is not None
            if total + rows.count <= min(most, rows.most) and may_start(request):
                total, most = total + rows.count, min(most, rows.most)
                chosen.append(request.id)
                if total == most or len(chosen) + 1 == MAX_MEMBERS:
                    break
        return chosen


def _key_of(request: Request) -> Hashable:
    assert request.rows is not None
    return request.model, request.rows.form, request.cap, request.depth
