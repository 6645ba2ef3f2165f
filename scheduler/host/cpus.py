"""Which cores the daemon may use."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import InvalidArgumentError


def group_cores(settings: Settings) -> dict[int, list[int]]:
    """Divide the daemon's CPUs into groups of ``cores_per_worker``, each keyed by its first."""
    cpus, size = choose_cores(settings), settings.cores_per_worker
    spare = len(cpus) % size
    if size > len(cpus) or (spare and (settings.cores or settings.cpus)):
        raise InvalidArgumentError(
            f"cores_per_worker is {size}, which does not divide the daemon's {len(cpus)} cores."
        )
    return {cpus[first]: cpus[first : first + size] for first in range(spare, len(cpus), size)}


def choose_cores(settings: Settings) -> list[int]:
    """Return the CPUs that the settings name, or as many as the affinity and the quota allow."""
    allowed = sorted(os.sched_getaffinity(0))
    if settings.cpus is not None:
        cpus = _parse_list(settings.cpus) if isinstance(settings.cpus, str) else settings.cpus
        if not cpus or not set(cpus) <= set(allowed):
            raise InvalidArgumentError(
                f"cpus must be among those that this process may use, {allowed}, "
                f"got {settings.cpus!r}."
            )
        return sorted(set(cpus))
    # This rounds down, since a daemon that overdraws its quota is throttled with all its lanes.
    count = settings.cores or max(1, math.floor(min(len(allowed), cpu_quota())))
    if count > len(allowed):
        raise InvalidArgumentError(
            f"cores is {count}, but this process may use only {len(allowed)}."
        )
    return allowed[-count:]  # The first core tends to take the machine's interrupts.


def _parse_list(text: str) -> list[int]:
    cpus: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise InvalidArgumentError(f"cpus must be a list such as 0,2-3, got {text!r}.")
        cpus.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
    return cpus


def cpu_quota(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> float:
    """Return the tightest quota, in cores, of this process's cgroup and those above it."""
    return min(map(_quota_of, _cgroups(membership, root)), default=math.inf)


def _cgroups(membership: Path, root: Path) -> Iterator[Path]:
    for line in _words(membership, separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / group for group in (own, *own.parents))


def _quota_of(group: Path) -> float:
    words = _words(group / "cpu.max") or [
        *_words(group / "cpu.cfs_quota_us"),
        *_words(group / "cpu.cfs_period_us"),
    ]
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else math.inf


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return path.read_text().strip().split(separator)
    except OSError:
        return []
