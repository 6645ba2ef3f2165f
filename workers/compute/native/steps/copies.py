"""Strided copies, as steps of their own and as parts of others."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.library import COPY
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Arguments, Native, register
from trilane.workers.compute.native.steps.strides import coalesced, offset, spread
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.structure.movement import Concat, Split
from trilane.workers.compute.shapes import Shape

SQUARE = 8
"""The side of the blocks that are transposed in registers."""
RUN_BYTES = 8
"""Starting a run of bytes costs as much as moving this many. A byte costs at most a cycle."""

_TRANSPOSED_SIDE = 64
"""The first-level cache holds both the source and the target of a square of this side."""
_SHORT_CALL_BYTES = 256


def copy(table: Table, target: Array, source: Array, transposers: Mapping[int, int] = {}) -> None:
    """Record a copy. ``transposers`` are the kernels that may help, by their blocks' heights."""
    if not target.size:
        return
    axes = coalesced(target.shape, target.strides, spread(source, target.shape).strides)
    axes.sort(key=lambda axis: -abs(axis[1]))
    out, x, size = address_of(target), table.hold(source), target.itemsize
    run = axes[-1][0] * size if axes and axes[-1][1:] == [size, size] else size
    with table.shared(target.nbytes // run * (run + RUN_BYTES) // 2) as limit:
        if run > size:
            _copy_runs(table, out, x, axes[:-1], run, limit)
        elif size != 4 or not _transpose(table, out, x, axes, transposers):
            _copy_runs(table, out, x, axes, size, limit)


def dense_copy(table: Table, x: Array) -> Array:
    """Record a copy into contiguous scratch space, and return that."""
    dense = table.scratch(x.dtype, *x.shape)
    copy(table, dense, x)
    return dense


def _copy_runs(
    table: Table, out: int, x: int, axes: Sequence[list[int]], run: int, most: int
) -> None:
    """Record the copying of runs of ``run`` bytes, about ``most`` bytes in each call.

    Each axis is a size, a stride in the target and a stride in the source. One call covers two
    axes.
    """
    axes = [[1, 0, 0], [1, 0, 0], *axes]
    if axes[-1][0] * axes[-2][0] * run < _SHORT_CALL_BYTES:
        axes[-3:] = sorted(axes[-3:])
    shape, out_strides, x_strides = zip(*axes, strict=True)
    for outer, _ in table.tiles(shape[:-2], 1):
        for inner, (planes, rows) in table.tiles(shape[-2:], most // (run + RUN_BYTES)):
            for start, size in table.blocks(run, most):
                table.call(
                    COPY,
                    planes * rows * (size + RUN_BYTES) // 2,
                    out=out + offset(outer + inner, out_strides) + start,
                    out_plane=out_strides[-2],
                    out_step=out_strides[-1],
                    x=x + offset(outer + inner, x_strides) + start,
                    x_plane=x_strides[-2],
                    x_step=x_strides[-1],
                    planes=planes,
                    rows=rows,
                    bytes=size,
                )


def _transpose(
    table: Table, out: int, x: int, axes: list[list[int]], kernels: Mapping[int, int]
) -> bool:
    """Record a copy by transposed blocks, and say whether that was possible.

    One axis must be contiguous in the source, and another in the target.
    """
    across = next((axis for axis in axes if axis[2] == 4 and axis[0] >= SQUARE), None)
    if not across or axes[-1][1] != 4:
        return False
    (rows, _, x_step), (columns, out_step, _) = axes[-1], across
    height = min(rows, SQUARE)
    if height not in kernels or (height < SQUARE and out_step != 4 * height):
        return False
    others = (axis for axis in axes[:-1] if axis is not across)
    shape, out_strides, x_strides = zip([1, 0, 0], *others, strict=True)
    widest = _TRANSPOSED_SIDE**2 // min(rows, _TRANSPOSED_SIDE) // SQUARE * SQUARE
    for outer, _ in table.tiles(shape, 1):
        for column, width in table.blocks(columns, widest):
            for row, count in table.blocks(rows, _TRANSPOSED_SIDE):
                table.call(
                    kernels[height],
                    2 * count * width,
                    out=out + offset(outer, out_strides) + column * out_step + row * 4,
                    out_step=out_step // 4,
                    x=x + offset(outer, x_strides) + row * x_step + column * 4,
                    x_step=x_step // 4,
                    rows=count,
                    columns=width,
                )
    return True


@register
class Copies(Native, kw_only=True):
    """The step of any ``Copying`` operator."""

    transposers: dict[int, int]

    def is_view(self, x: Shape, result: Shape) -> bool:
        return bool(self.head.is_view(x, result))

    def schedule(self, table: Table, epilogue: Arguments, *arrays: Any) -> None:
        copies = list(self.head.copies(*arrays))
        cycles = sum(target.nbytes for target, _ in copies) // 2
        apart = isinstance(self.head, Concat | Split)  # Another's copy may read an earlier one's.
        with table.shared(cycles) if apart else contextlib.nullcontext():
            for target, source in copies:
                copy(table, target, source, self.transposers)
