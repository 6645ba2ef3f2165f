"""The allocator of one accelerator's slots, each of which runs one request at a time."""

from __future__ import annotations

from collections.abc import Container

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
        self.models: dict[int, Container[int]] = dict.fromkeys(range(count), ())
        """The models that each slot's process has loaded."""

    def is_open_to(self, priority: Priority) -> bool:
        return any(lowest <= priority for lowest in self.free.values())

    def take(self, request: int, priority: Priority, model: int) -> int:
        """Give a request a free slot: one that has its model, and that no warm-up waits for."""
        able = (slot for slot in reversed(self.free) if self.free[slot] <= priority)
        slot = min(able, key=lambda slot: (model not in self.models[slot], self.free[slot]))
        del self.free[slot]
        self.holders[slot] = request
        return slot
