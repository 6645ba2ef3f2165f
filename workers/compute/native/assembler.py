"""Turns kernels into machine code. Only this module imports LLVM, and only once it is needed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from trilane.runtime.system.shm import aligned
from trilane.workers.compute.ir.program import Code, Entry
from trilane.workers.compute.native import linker
from trilane.workers.compute.native.kernels.base import Kernel
from trilane.workers.compute.native.target import Target
from trilane.workers.compute.native.vector.writer import writing

_OPTIONS = "-disable-lsr", "-x86-machine-combiner=false", "-aarch64-enable-mcr=false"
"""These stop LLVM rewriting a loop's addresses or reordering its sums, which spills registers."""


def assemble(kernels: Iterable[Kernel], target: Target) -> Code:
    text, entries = bytearray(), []
    for kernel in kernels:
        piece, arguments = compile_kernel(kernel, target)
        entries.append(Entry(len(text), arguments))
        text += piece.ljust(aligned(len(piece)), b"\0")
    return Code(memoryview(text), entries)


@lru_cache(maxsize=4096)
def compile_kernel(kernel: Kernel, target: Target) -> tuple[bytes, tuple[str, ...]]:
    """Return a kernel's code, which is entered at its first byte, and its arguments' names."""
    with writing(target) as function:
        kernel.write(*kernel.parameters)
    module = _llvm().parse_assembly(function.text())
    module.verify()
    return linker.link(_machine(target).emit_object(module)), tuple(function.arguments)


@cache
def _llvm() -> Any:
    """Import and set up LLVM. Its optimiser is never run, since kernels are tuned in Python."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in _OPTIONS:
        llvm.set_option("trilane", option)
    return llvm


@cache
def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(f"{target.machine}-unknown-linux-gnu")
    return family.create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2,
        reloc="pic",
        codemodel="small",
    )
