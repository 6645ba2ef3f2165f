"""Claims on CPUs, by which the daemons of one machine keep out of each other's way.

A claim is an abstract socket that is bound and never listens. Every user sees it, only one process
can bind a name, and the kernel frees the name with its process. It is a hint, and excludes nobody.
"""

from __future__ import annotations

import errno
import itertools
import re
import socket
from collections import defaultdict
from pathlib import Path

from trilane.scheduler.host.topology import read_text


class Claims:
    """This daemon's claims, and what it knows of the others. Those on one CPU are numbered."""

    def __init__(self, prefix: str = "trilane-cpu") -> None:
        self._prefix = prefix
        self._sockets: list[socket.socket] = []
        self._numbers: defaultdict[int, set[int]] = defaultdict(set)
        bound = read_text(Path("/proc/net/unix"))
        for cpu, number in re.findall(rf" @{prefix}-([0-9]+)-([0-9]+)$", bound, re.MULTILINE):
            self._numbers[int(cpu)].add(int(number))

    def count(self, cpu: int) -> int:
        return len(self._numbers[cpu])

    def add(self, cpu: int) -> bool:
        """Claim a CPU. Return false if another daemon has just done so, which then counts."""
        number = next(n for n in itertools.count() if n not in self._numbers[cpu])
        self._numbers[cpu].add(number)
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(f"\0{self._prefix}-{cpu}-{number}")
        except OSError as error:
            sock.close()
            return error.errno != errno.EADDRINUSE  # Where a sandbox forbids claims, do without.
        self._sockets.append(sock)
        return True

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
