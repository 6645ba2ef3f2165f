"""Operations on 64-bit words that threads share. Each orders the memory accesses around it."""

from __future__ import annotations

from trilane.workers.compute.native.vector.memory import Pointer
from trilane.workers.compute.native.vector.values import BOOL, INDEX, Value, emit, intrinsic
from trilane.workers.compute.native.vector.writer import current


def load(word: Pointer) -> Value:
    return emit(f"load atomic i64, {word} acquire, align 8", INDEX)


def store(word: Pointer, value: Value) -> None:
    current().lines.append(f"store atomic {value}, {word} release, align 8")


def add(word: Pointer, amount: int) -> None:
    current().assign(f"atomicrmw add {word}, i64 {amount} acq_rel")


def swap(word: Pointer, new: int) -> Value:
    """Store a number, and return what the word held."""
    return emit(f"atomicrmw xchg {word}, i64 {new} acq_rel", INDEX)


def swap_if(word: Pointer, expected: Value, new: Value) -> Value:
    """Store the new value if the word holds the expected one, and say whether it did."""
    pair = current().assign(f"cmpxchg {word}, {expected}, {new} acq_rel acquire")
    return emit(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)


def pause() -> None:
    """Tell the processor that this thread is only waiting."""
    if current().target.machine == "aarch64":
        intrinsic("aarch64.hint", "void", "i32 1")
    else:
        intrinsic("x86.sse2.pause", "void")
