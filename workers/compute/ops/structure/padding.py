"""Padding, and cropping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, cast

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import Copying, CopyPairs, Operand, register, sizes
from trilane.workers.compute.shapes import (
    Dim,
    OperandError,
    Shape,
    TensorMeta,
    may_be_empty,
    resolve_axis,
)


@register
class Pad(Copying):
    """Pads or crops.

    ``pads`` lists what goes before each axis and then what goes after each, and a negative amount
    crops.
    """

    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant"

    operands = (
        Operand("x"),
        sizes("pads"),
        Operand("value", optional=True),
        sizes("axes", optional=True),
    )

    def shape(
        self, x: TensorMeta, pads: TensorMeta, value: TensorMeta | None, axes: TensorMeta | None
    ) -> Shape:
        if value:
            value.number()
        by_axis = list(zip(x.shape, _amounts(x.rank, pads, axes), strict=True))
        result = tuple(size if a == b == 0 else size + a + b for size, (a, b) in by_axis)
        for size, (before, after) in by_axis if self.mode != "constant" else ():
            if isinstance(size, int) and isinstance(before, int) and isinstance(after, int):
                kept = size + min(before, 0) + min(after, 0)
                if kept < (max(before, after) > 0) and not may_be_empty(result):
                    raise OperandError(f"cannot pad an axis of size {size} by {before} and {after}")
        return result

    def copies(
        self, out: Array, x: Array, pads: Array, value: Array | None, axes: Array | None
    ) -> CopyPairs:
        amounts = _amounts(x.ndim, TensorMeta(pads.shape, pads), TensorMeta.of(axes))
        filling = np.zeros((), x.dtype) if value is None else value.reshape(())
        return padding_copies(
            out, x, [cast(int, before) for before, _ in amounts], filling, self.mode
        )


def padding_copies(
    out: Array, x: Array, before: Sequence[int], filling: Array, mode: str = "constant"
) -> CopyPairs:
    """List the copies that put ``x`` at the offsets ``before``, and then fill the margins."""
    inner, kept = [], []
    for amount, size, length in zip(before, x.shape, out.shape, strict=True):
        low = min(max(amount, 0), length)
        high = min(max(size + amount, low), length)
        inner.append(slice(low, high))
        kept.append(slice(low - amount, high - amount))
    yield out[tuple(inner) or ...], x[tuple(kept) or ...]
    for axis in reversed(range(x.ndim)):
        line = out[tuple(inner[:axis])].swapaxes(0, axis)
        low, high = inner[axis].start, inner[axis].stop
        yield from _margin(line, low, high, filling, mode)
        yield from _margin(line[::-1], len(line) - high, len(line) - low, filling, mode)


def _margin(line: Array, low: int, high: int, filling: Array, mode: str) -> CopyPairs:
    """List the copies that fill the end of an axis, whose real elements are ``low`` to ``high``."""
    if high == len(line):
        return
    if mode in ("constant", "edge") or high - low == 1:
        yield line[high:], filling if mode == "constant" else line[high - 1 : high]
        return
    period, filled = high - low, high
    if mode != "wrap":  # A mirror image comes first. With it, the pattern repeats.
        image = line[low:high][::-1][mode == "reflect" :][: len(line) - high]
        yield line[high : high + len(image)], image
        period, filled = 2 * (period - (mode == "reflect")), high + len(image)
    while count := min(period, len(line) - filled):
        yield line[filled : filled + count], line[filled - period :][:count]
        period, filled = 2 * period, filled + count


def _amounts(rank: int, pads: TensorMeta, axes: TensorMeta | None) -> list[tuple[Dim, Dim]]:
    """Return the padding of every axis, as (before, after). An axis takes its last amounts."""
    chosen = [resolve_axis(axis, rank) for axis in (axes.ints() if axes else range(rank))]
    listed = pads.dims()
    if len(listed) != 2 * len(chosen):
        raise OperandError(f"needs {2 * len(chosen)} amounts of padding, got {len(listed)}")
    by_axis = dict(zip(chosen, zip(listed, listed[len(chosen) :], strict=False), strict=True))
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]
