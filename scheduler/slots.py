"""The allocator of one accelerator's slots, each of which runs one request at a time."""

from __future__ import annotations

from trilane.runtime.constraints import Priority


class Slots:
    """Each slot is held by a request, is free, or is *out*: its process has other work.

    The policy takes free slots, and only the pool makes one free again. A run that has been
    abandoned therefore keeps its slot out until the device has really ended it.
    """

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count
        self.free: dict[int, int] = {}
        """The lowest priority that may take each free slot, the last to be freed last.

        That is above LOW while a warm-up waits for the slot.
        """
        self.holders: dict[int, int] = {}
        """The id of the request on each slot that is held."""

    def is_open_to(self, priority: Priority) -> bool:
        return any(lowest <= priority for lowest in self.free.values())

    def take(self, request: int) -> int:
        """Give a request a free slot: one that no warm-up waits for, if there is one."""
        slot = min(reversed(self.free), key=self.free.__getitem__)
        del self.free[slot]
        self.holders[slot] = request
        return slot
