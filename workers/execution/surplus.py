"""Telling when a model holds memory that only its past requests needed."""

from __future__ import annotations

import math
import resource
from dataclasses import dataclass

from trilane.runtime.config.settings import MIB
from trilane.runtime.system.pages import Meter

LONG_RUN_S = 0.001
"""A shorter run cannot have touched much memory, so it need not be recorded."""

_KEEP_S = 5.0
_ALLOWED_BYTES = 16 * MIB
"""A model may keep this much for good, so that a small one stays warm through any pause."""
_NOTABLE_BYTES = 4 * MIB


@dataclass(slots=True)
class _Account:
    """The memory that a model's runs have left behind, and the largest run that added to it."""

    held: int = 0
    elements: int = 0
    cpu_s: float = 0.0
    expires_at: float = math.inf


class Surplus:
    """Charges the worker's growth to the model that ran, whatever its backend.

    That memory expires ``_KEEP_S`` after the last run like the one that took it. So a stream of
    large requests keeps its memory, and a stream of small ones does not keep a large one's.
    """

    def __init__(self) -> None:
        self.due_at = math.inf
        """When some model's memory expires next."""
        self._accounts: dict[int, _Account] = {}
        self._meter = Meter()
        self._last = self._at_rest = self._meter.read()

    def record(self, model: int, elements: int, cpu_s: float, now: float) -> None:
        """Account for a run that has just ended, and whose inputs had so many elements."""
        before, self._last = self._last, self._meter.read()
        grown = self._last.private - before.private
        account = self._accounts.setdefault(model, _Account())
        account.held = max(account.held + grown, 0)
        if grown > _NOTABLE_BYTES:
            account.elements = max(account.elements, elements)
            account.cpu_s = max(account.cpu_s, cpu_s)
        # The values of the inputs may decide a run's size too, which only its time shows. That
        # bound is loose, since the run that took the memory was slowed by doing so.
        alike = 2 * elements >= account.elements and 16 * cpu_s >= account.cpu_s
        if account.held > _ALLOWED_BYTES and (alike or account.expires_at == math.inf):
            account.expires_at = now + _KEEP_S
            self._update()

    def take_expired(self, now: float) -> list[int]:
        """Return the models whose memory has expired, and close their accounts."""
        expired = [model for model, account in self._accounts.items() if account.expires_at <= now]
        for model in expired:
            self.forget(model)
        return expired

    def forget(self, model: int) -> None:
        self._accounts.pop(model, None)
        self._update()

    def rebase(self) -> None:
        """Charge nobody for what has changed since the last run: a load, a warm-up or a trim."""
        self._last = self._at_rest = self._meter.read()

    @property
    def room(self) -> float:
        """The address space that ``ulimit -v`` left at the last reading."""
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        return math.inf if limit == resource.RLIM_INFINITY else limit - self._last.mapped

    def is_cramped(self, *, ran_short: bool) -> bool:
        """Whether ``ulimit -v`` applies, and a run has lacked memory or half the room is taken."""
        room, taken = self.room, self._last.mapped - self._at_rest.mapped
        return room != math.inf and (ran_short or taken > room)

    def _update(self) -> None:
        self.due_at = min((x.expires_at for x in self._accounts.values()), default=math.inf)
