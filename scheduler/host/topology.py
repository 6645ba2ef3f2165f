"""What kind of CPUs the machine has: how fast each is, and which share a physical core."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")

_ALIKE = 0.9
"""A CPU with this share of another's speed is of the same class."""


@dataclass(frozen=True)
class Topology:
    """The speed and the siblings of some CPUs."""

    speed: dict[int, int]
    """A class for each CPU, from 0 for the slowest."""
    siblings: dict[int, frozenset[int]]
    """The other CPUs of the same physical core, including any that were not asked about."""


def read_topology(cpus: Iterable[int], root: Path = SYSFS) -> Topology:
    """Describe these CPUs. Where sysfs says nothing, they are equally fast and have no siblings."""
    folders = {cpu: root / f"devices/system/cpu/cpu{cpu}" for cpu in cpus}
    # On ARM the capacity tells the kinds apart. On x86 it is often the same for all of them.
    classes = _classes(folders, "cpu_capacity")
    if len(set(classes.values())) < 2:
        # The firmware's figure comes last, since AMD also uses it to rank cores of one kind.
        classes = _classes(folders, "cpufreq/cpuinfo_max_freq") or _classes(
            folders, "acpi_cppc/highest_perf"
        )
    efficient = _read_list(root / "devices/cpu_atom/cpus")
    kinds = {cpu: (cpu not in efficient, classes.get(cpu, 0)) for cpu in folders}
    slowest_first = sorted(set(kinds.values()))
    return Topology(
        speed={cpu: slowest_first.index(kind) for cpu, kind in kinds.items()},
        siblings={
            cpu: _read_list(folder / "topology/thread_siblings_list") - {cpu}
            for cpu, folder in folders.items()
        },
    )


def parse_cpu_list(text: str) -> list[int] | None:
    """Parse a list such as ``0,2-3``, or return None if the text is not one."""
    cpus: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            return None
        cpus.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
    return cpus


def read_text(path: Path) -> str:
    """Return what a file of the kernel's says, or nothing if this kernel does not have it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_list(path: Path) -> frozenset[int]:
    return frozenset(parse_cpu_list(read_text(path)) or ())


def describe_cores(
    cores: Mapping[int, Sequence[int]], root: Path = SYSFS
) -> tuple[dict[int, int], dict[int, set[int]]]:
    """Return the speed and the siblings of each of the daemon's cores, which are groups of CPUs."""
    core_of = {cpu: core for core, cpus in cores.items() for cpu in cpus}
    topology = read_topology(core_of, root)
    speeds = {core: min(topology.speed[cpu] for cpu in cpus) for core, cpus in cores.items()}
    siblings = {
        core: {core_of.get(other, core) for cpu in cpus for other in topology.siblings[cpu]}
        - {core}
        for core, cpus in cores.items()
    }
    return speeds, siblings


def _classes(folders: Mapping[int, Path], file: str) -> dict[int, int]:
    """Map each CPU to the highest figure of its class, or return nothing if one has no figure."""
    texts = {cpu: read_text(folder / file) for cpu, folder in folders.items()}
    if not all(text.isdecimal() and int(text) for text in texts.values()):
        return {}
    classes: dict[int, int] = {}
    top = 0
    for figure, cpu in sorted(((int(text), cpu) for cpu, text in texts.items()), reverse=True):
        if not top or figure < _ALIKE * top:
            top = figure
        classes[cpu] = top
    return classes
