"""The open requests of one priority, wherever they run: their limits, and which are overdue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from trilane.scheduler.heap import IdHeap
from trilane.scheduler.policy.events import Request
from trilane.scheduler.policy.line import PENDING, Entry


class Backlog:
    def __init__(self, entries: dict[int, Entry]) -> None:
        self._entries = entries
        self.open = 0
        self.calls = 0
        """How many calls are open. They are not in ``open`` or ``by_client``, nor in any limit."""
        self.followers = Counter[int]()
        """How many requests of each client follow the leaders of convoys."""
        self.by_client: dict[int, dict[int, Entry]] = {}
        self.departed: set[int] = set()
        """The clients that have left, and whose requests are not all cancelled yet."""
        self.deadlines = IdHeap()
        """The deadlines of the requests that have not started."""

    def open_of(self, client: int) -> int:
        return len(self.by_client.get(client, ())) + self.followers[client]

    def count_followers(self, client: int, change: int) -> None:
        self.open += change
        self.followers[client] += change
        if not self.followers[client]:
            del self.followers[client]

    def forget(self, request: Request) -> None:
        """Stop counting a request that has ended."""
        self.open -= 1
        if request.followers:
            self.count_followers(request.client, -request.followers)
        own = self.by_client[request.client]
        del own[request.id]
        if not own:
            del self.by_client[request.client]
            self.departed.discard(request.client)

    def overdue(self, now: float) -> Iterator[Entry]:
        """Yield the requests that are to end without starting. End each before taking the next."""
        while self.deadlines.lowest <= now and (expired := self.deadlines.first()) is not None:
            yield self._entries[expired]
        while self.departed:
            own = self.by_client.get(client := next(iter(self.departed)), {})
            if pending := next((e for e in own.values() if e.status is PENDING), None):
                yield pending
            else:
                self.departed.remove(client)
