"""The most multiply-adds a second that one core does, with every operand in a register."""

from __future__ import annotations

import ctypes
import struct
import time

from trilane.workers.compute.native import loader
from trilane.workers.compute.native.assembler import assemble
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.target import Dot, Target, host
from trilane.workers.compute.native.vector.control import loop
from trilane.workers.compute.native.vector.memory import Span, argument, pointer
from trilane.workers.compute.native.vector.values import FLOAT, INT32, dot_add
from trilane.workers.compute.native.vector.writer import lanes

_SUMS, _TURNS, _TRIES = 12, 1_000_000, 100


@kernel
def _spin(dot: Dot | None) -> None:
    """An integer product takes the next sum as an operand, or it would be the same in each turn."""
    memory, one = pointer("memory", INT32 if dot else FLOAT), lanes()
    x, *sums = (memory[Span(index * one, one)] for index in range(_SUMS + 1))
    for _ in loop(0, argument("turns"), 1, sums):
        if dot:
            weights, pairs = x.bits_as(dot.weights), zip(sums, sums[1:] + sums[:1], strict=True)
            sums[:] = [
                dot_add(
                    dot,
                    total,
                    other.bits_as(dot.activations).resized(one * dot.depth),
                    weights.resized(one * dot.depth),
                )
                for total, other in pairs
            ]
        else:
            sums[:] = [x.multiply_add(x, total) for total in sums]
    for index, total in enumerate(sums):
        memory[Span(index * one, one)] = total


def _rate(target: Target, dot: Dot | None) -> float:
    code = assemble([_spin(dot)], target)
    text, memory = loader.executable(code.text), ctypes.create_string_buffer(4096)
    spin = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(loader.address_of(text))
    given = {"memory": ctypes.addressof(memory), "turns": _TURNS}
    arguments, times = struct.pack("2q", *map(given.get, code.entries[0].arguments)), []
    for _ in range(_TRIES):
        started = time.perf_counter()
        spin(arguments)
        times.append(time.perf_counter() - started)
    return _TURNS * _SUMS * target.lanes * (dot.depth if dot else 1) / min(times)


def measure_peaks() -> dict[str, float]:
    """Measure the peak in float32 and in exact products of bytes, with the host's instructions."""
    target, obstacle = host()
    if target is None:
        raise SystemExit(f"There is no peak to measure, since {obstacle}.")
    return {"float32": _rate(target, None), "int8": _rate(target, target.bytes or target.words)}


if __name__ == "__main__":
    for kind, rate in measure_peaks().items():
        print(f"{kind}: {rate / 1e9:.1f} billion multiply-adds a second")
