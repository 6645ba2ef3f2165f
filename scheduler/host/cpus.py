"""Which cores the daemon may use."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import InvalidArgumentError
from trilane.scheduler.host.claims import Claims
from trilane.scheduler.host.topology import (
    SYSFS,
    Topology,
    parse_cpu_list,
    read_text,
    read_topology,
)
from trilane.scheduler.host.usage import idle_times

_MOST_CPUS = 8192  # Linux supports no more.
_WATCH_S = 0.05
"""How long to watch which CPUs are busy. The kernel counts idle time in hundredths of a second."""


def group_cores(
    settings: Settings, claims: Claims | None = None, sysfs: Path = SYSFS
) -> dict[int, list[int]]:
    """Divide the daemon's CPUs into groups of ``cores_per_worker``, each keyed by its first.

    A group's threads wait for the slowest of them, so it has CPUs of one speed where it can, and
    on different physical cores.
    """
    cpus, size = choose_cores(settings, claims, sysfs), settings.cores_per_worker
    if size > len(cpus) or (len(cpus) % size and (settings.cores or settings.cpus)):
        raise InvalidArgumentError(
            f"cores_per_worker is {size}, which does not divide the daemon's {len(cpus)} cores."
        )
    topology = read_topology(cpus, sysfs)
    cpus.sort(key=lambda cpu: (sum(other > cpu for other in topology.siblings[cpu]), -cpu))
    alike: list[int] = []
    mixed: list[int] = []
    for speed in sorted(set(topology.speed.values()), reverse=True):
        same = [cpu for cpu in cpus if topology.speed[cpu] == speed]
        whole = len(same) - len(same) % size
        alike += same[:whole]
        mixed += same[whole:]
    cpus = alike + mixed
    groups = (sorted(cpus[end - size : end]) for end in range(size, len(cpus) + 1, size))
    return {group[0]: group for group in sorted(groups)}


def choose_cores(
    settings: Settings, claims: Claims | None = None, sysfs: Path = SYSFS
) -> list[int]:
    """Return the CPUs that the settings name, or the best that the affinity and the quota allow.

    They are added to ``claims``, if that is given.
    """
    if claims is None:
        with contextlib.closing(Claims()) as brief:
            return choose_cores(settings, brief, sysfs)
    if settings.cpus is not None:
        allowed = _named(settings.cpus)
        count = len(allowed)
    else:
        allowed = os.sched_getaffinity(0)
        # This rounds down, since a daemon that overdraws its quota is throttled with all its lanes.
        count = settings.cores or max(1, math.floor(min(len(allowed), cpu_quota())))
    if count > len(allowed):
        raise InvalidArgumentError(
            f"cores is {count}, but this process may use only {len(allowed)}. "
            "To use CPUs outside its affinity mask, name them in cpus."
        )
    busy = busy_cpus() if count < len(allowed) else set()
    return _claim_best(count, read_topology(allowed, sysfs), claims, busy)


def _claim_best(count: int, topology: Topology, claims: Claims, busy: Collection[int]) -> list[int]:
    """Prefer CPUs that no daemon has, then idle ones, then whole cores, and then fast ones."""

    def drawbacks(cpu: int) -> tuple[int, ...]:
        shared = sum(claims.count(other) + (other in busy) for other in topology.siblings[cpu])
        # Among equals the last is best, since the first tends to take the machine's interrupts.
        return claims.count(cpu), cpu in busy, shared, -topology.speed[cpu], -cpu

    chosen: set[int] = set()
    while len(chosen) < count:
        best = min(topology.speed.keys() - chosen, key=drawbacks)
        if claims.add(best):
            chosen.add(best)
    return sorted(chosen)


def _named(given: str | Sequence[int]) -> set[int]:
    cpus = parse_cpu_list(given) if isinstance(given, str) else given
    if cpus is None:
        raise InvalidArgumentError(f"cpus must be a list such as 0,2-3, got {given!r}.")
    allowed = os.sched_getaffinity(0)
    if not cpus or not set(cpus) <= allowed:
        allowed = _permitted_cpus()
    if not cpus or not set(cpus) <= allowed:
        raise InvalidArgumentError(
            f"cpus must be among those that this process may use, {sorted(allowed)}, got {given!r}."
        )
    return set(cpus)


def _permitted_cpus() -> set[int]:
    """Return the CPUs that the kernel lets this process move to: those online in its cpuset."""
    inherited = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(_MOST_CPUS))
    except OSError:
        return inherited
    permitted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, inherited)
    return permitted


def busy_cpus(stat: str = "/proc/stat") -> set[int]:
    """Watch the CPUs for a moment, and return those that were idle for less than half of it."""
    before = idle_times(stat)
    time.sleep(_WATCH_S)
    after = idle_times(stat)
    return {cpu for cpu in after if after[cpu] - before.get(cpu, 0) < _WATCH_S / 2}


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
    text = read_text(path)
    return text.split(separator) if text else []
