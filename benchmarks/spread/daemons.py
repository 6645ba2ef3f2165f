"""The two daemons that are compared."""

from __future__ import annotations

from typing import NamedTuple

from tests.support.daemon import Daemon


class Pair(NamedTuple):
    """Both have every CPU, and only one of them has work at a time."""

    spread: Daemon
    unspread: Daemon

    def settle(self) -> None:
        """Wait until neither has a request, a warm-up or a compiler."""
        for daemon in self:
            daemon.settled()
