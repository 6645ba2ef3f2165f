"""The instruction sets that code is generated for, and which of them this machine has."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trilane.workers.compute.native import loader

CHOICE = "TRILANE_ISA"
"""The environment variable that names an instruction set, or "none" for the numpy kernels."""


class Dot(NamedTuple):
    """An instruction that adds ``depth`` exact integer products to each 32-bit lane."""

    activations: str
    weights: str
    depth: int
    intrinsic: str | None = None
    """LLVM's name for it. Without one, it is written as multiplications and additions."""
    saturates: bool = False
    """Whether it first adds pairs of products in 16 bits, which is exact only for small weights."""


class Target(NamedTuple):
    """An instruction set that the core can generate code for."""

    name: str
    machine: str
    cpu: str
    features: str
    """LLVM's names for what the set has beyond ``cpu``."""
    flags: str
    """The flags that ``/proc/cpuinfo`` must list for a processor to have it."""
    lanes: int
    """How many float32 numbers a register holds."""
    registers: int
    words: Dot
    """Its dot product of 16-bit integers."""
    bytes: Dot | None = None
    """Its dot product of 8-bit integers, if it has one."""


_V3 = "avx2 fma bmi1 bmi2 f16c movbe abm"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_AVX2 = Target(
    *("avx2", "x86_64", "x86-64-v3", "", _V3, 8, 16),
    words=Dot("int16", "int16", 2, "x86.avx2.pmadd.wd"),
    bytes=Dot("uint8", "int8", 4, "x86.avx2.pmadd.ub.sw", saturates=True),
)
_AVX512 = Target(
    *("avx512", "x86_64", "x86-64-v4", "", _V4, 16, 32),
    words=Dot("int16", "int16", 2, "x86.avx512.pmaddw.d.512"),
    bytes=Dot("uint8", "int8", 4, "x86.avx512.pmaddubs.w.512", saturates=True),
)
_NEON = Target("neon", "aarch64", "generic", "+neon", "asimd", 4, 32, Dot("int16", "int16", 1))

TARGETS = {
    target.name: target
    for target in (  # The best comes first.
        _AVX512._replace(
            name="avx512-vnni",
            features="+avx512vnni",
            flags=f"{_V4} avx512_vnni",
            bytes=Dot("uint8", "int8", 4, "x86.avx512.vpdpbusd.512"),
        ),
        _AVX512,
        _AVX2._replace(
            name="avx2-vnni",
            features="+avxvnni",
            flags=f"{_V3} avx_vnni",
            bytes=Dot("uint8", "int8", 4, "x86.avx512.vpdpbusd.256"),
        ),
        _AVX2,
        _NEON._replace(
            name="neon-dot",
            features="+neon,+dotprod",
            flags="asimd asimddp",
            bytes=Dot("int8", "int8", 4, "aarch64.neon.sdot.v4i32.v16i8"),
        ),
        _NEON,
    )
}


class Host(NamedTuple):
    """The instruction set that this machine uses, or the reason why it uses none."""

    target: Target | None
    obstacle: str | None = None
    """Why there is no target."""


@cache
def processor_flags() -> tuple[str, ...]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return tuple(listed[1].split()) if listed else ()


@cache
def cache_bytes() -> int:
    """Return the size of a CPU core's second-level cache, or a small size if that is unknown."""
    path = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(path.read_text().strip("K\n")) << 10 if path.exists() else 512 << 10


def supported_targets() -> list[Target]:
    machine, flags = os.uname().machine, set(processor_flags())
    return [t for t in TARGETS.values() if t.machine == machine and flags >= set(t.flags.split())]


def host() -> Host:
    """Choose the instruction set to compile for on this machine."""
    targets, chosen = supported_targets(), os.environ.get(CHOICE)
    if chosen == "none":
        return Host(None, f"{CHOICE} is 'none'")
    if not targets:
        return Host(None, "the processor has neither AVX2 nor NEON")
    named = [target for target in targets if target.name == chosen or not chosen]
    if not named:
        names = ", ".join(target.name for target in targets)
        return Host(None, f"{CHOICE} is {chosen!r}, and this processor has only {names}")
    if refusal := loader.refusal():
        return Host(None, f"the system forbids executable memory ({refusal})")
    return Host(named[0])
