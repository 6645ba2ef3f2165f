"""Steps that move elements: strided copies, gathering and resizing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import (
    Arguments,
    Native,
    coalesced,
    offset,
    register,
    spread,
)
from trilane.workers.compute.native.table import TASK_CYCLES, Table
from trilane.workers.compute.ops.indexing import Lookup
from trilane.workers.compute.ops.resize import Move

COPY = 1
"""Every model's code has the kernel ``copy`` under this number."""
SQUARE = 8
"""The side of the blocks that are transposed in registers."""

_TASK_BYTES = 1 << 18
_TRANSPOSED_SIDE = 64
"""A square of this side fits the first-level cache, going and coming."""
_RUN_BYTES = 8
"""Starting a run costs as much as moving so many bytes."""


def copy(table: Table, target: Array, source: Array, transposers: Mapping[int, int] = {}) -> None:
    """Record a copy. ``transposers`` are the kernels that may help, by their blocks' heights."""
    if not target.size:
        return
    axes = coalesced(target.shape, target.strides, spread(source, target.shape).strides)
    axes.sort(key=lambda axis: -abs(axis[1]))
    out, x, size = address_of(target), table.hold(source), target.itemsize
    if axes and axes[-1][1:] == [size, size]:
        _copy_runs(table, out, x, axes[:-1], axes[-1][0] * size)
    elif size != 4 or not _transpose(table, out, x, axes, transposers):
        _copy_runs(table, out, x, axes, size)


def dense_copy(table: Table, x: Array) -> Array:
    dense = table.scratch(x.dtype, *x.shape)
    copy(table, dense, x)
    return dense


def _copy_runs(table: Table, out: int, x: int, axes: Sequence[list[int]], run: int) -> None:
    """Each axis is a size, a stride in the target and one in the source."""
    axes = [[1, 0, 0], [1, 0, 0], *axes]
    if axes[-1][0] * axes[-2][0] * run < 256:  # The two longest of the last three fill a call best.
        axes[-3:] = sorted(axes[-3:])
    shape, out_strides, x_strides = zip(*axes, strict=True)
    for outer, _ in table.tiles(shape[:-2], 1):
        for inner, (planes, rows) in table.tiles(shape[-2:], _TASK_BYTES // (run + _RUN_BYTES)):
            target, source = (
                offset(outer + inner, strides) for strides in (out_strides, x_strides)
            )
            for start, size in table.blocks(run, _TASK_BYTES):
                arguments = {"out": out + target + start, "x": x + source + start, "bytes": size}
                arguments |= {
                    "planes": planes,
                    "out_plane": out_strides[-2],
                    "x_plane": x_strides[-2],
                }
                arguments |= {"rows": rows, "out_step": out_strides[-1], "x_step": x_strides[-1]}
                table.call(COPY, planes * rows * (size + _RUN_BYTES) // 4, arguments)


def _transpose(
    table: Table, out: int, x: int, axes: list[list[int]], kernels: Mapping[int, int]
) -> bool:
    """Copy by blocks, if one axis is contiguous in the source and another in the target."""
    across = next((axis for axis in axes if axis[2] == 4 and axis[0] >= SQUARE), None)
    if not across or axes[-1][1] != 4:
        return False
    down, others = axes[-1], [axis for axis in axes[:-1] if axis is not across]
    height = min(down[0], SQUARE)
    if height not in kernels or (height < SQUARE and across[1] != 4 * height):
        return False
    rows, columns = down[0], across[0]
    shape, out_strides, x_strides = zip([1, 0, 0], *others, strict=True)
    widest = _TRANSPOSED_SIDE**2 // min(rows, _TRANSPOSED_SIDE) // SQUARE * SQUARE
    for outer, _ in table.tiles(shape, 1):
        for column, width in table.blocks(columns, widest):
            for row, count in table.blocks(rows, _TRANSPOSED_SIDE):
                arguments = {
                    "out": out + offset(outer, out_strides) + column * across[1] + row * 4,
                    "x": x + offset(outer, x_strides) + row * down[2] + column * 4,
                    "out_step": across[1] // 4,
                    "x_step": down[2] // 4,
                }
                table.call(
                    kernels[height], count * width, arguments | {"rows": count, "columns": width}
                )
    return True


@register
class Copies(Native, kw_only=True):
    transposers: dict[int, int] = {}

    def schedule(self, table: Table, epilogue: Arguments, *arrays: Any) -> None:
        for target, source in self.head.copies(*arrays):
            copy(table, target, source, self.transposers)


def _gather(
    table: Table, kernel: int, out: Array, x: Array, axis: int, indices: Array, wrap: bool
) -> None:
    size, count = x.shape[axis], indices.size
    run, planes = math.prod(x.shape[axis + 1 :]) * x.itemsize, math.prod(x.shape[:axis])
    arguments = {"size": size, "wrap": size * wrap, "out_step": run, "x_step": run}
    arguments |= {"out_plane": count * run, "x_plane": size * run}
    most = _TASK_BYTES // (run + _RUN_BYTES)
    for (plane, row), sizes in table.tiles((planes, count), most):
        for start, length in table.blocks(run, _TASK_BYTES):
            arguments |= {
                "out": address_of(out) + (plane * count + row) * run + start,
                "x": address_of(x) + plane * size * run + start,
                "indices": address_of(indices) + row * indices.itemsize,
            }
            arguments |= {"planes": sizes[0], "rows": sizes[1], "bytes": length}
            table.call(kernel, math.prod(sizes) * (length + _RUN_BYTES) // 2, arguments)


@register
class Gathering(Native, kw_only=True):
    kernel: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, indices: Array
    ) -> None:
        wrap = not isinstance(self.head, Lookup)
        _gather(table, self.kernel, out, x, self.head.axis % x.ndim, indices, wrap)

    def explain(self, out: Array, x: Array, indices: Array) -> None:  # type: ignore[override]
        self.head.check(x, indices)


@register
class Resizing(Native, kw_only=True):
    """One pass for each axis that changes. Only the last has the epilogue."""

    earlier: int
    last: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, *others: Any
    ) -> None:
        x = x.reshape(x.shape or 1)
        same = np.arange(len(x))[None]
        moves = self.head.moves(x.shape[: out.ndim], *others) or [Move(0, same, same * 0 + 1, same)]
        for move in moves:
            last = move is moves[-1]
            shape = (*x.shape[: move.axis], move.neighbours.shape[1], *x.shape[move.axis + 1 :])
            result = out if last else table.scratch(x.dtype, *shape)
            neighbours = np.ascontiguousarray(move.neighbours.T, np.int64)
            table.hold(neighbours)
            if self.head.mode == "nearest":
                _gather(table, self.last, result, x, move.axis, neighbours, False)
            else:
                arguments = epilogue | {"out": address_of(result)}
                self._blend(
                    table, self.last if last else self.earlier, arguments, x, move, neighbours
                )
            x = result

    def _blend(
        self,
        table: Table,
        kernel: int,
        arguments: Arguments,
        x: Array,
        move: Move,
        neighbours: Array,
    ) -> None:
        (length, taps), inner = neighbours.shape, math.prod(x.shape[move.axis + 1 :])
        weights = table.hold(np.ascontiguousarray(move.weights.T, np.float32))
        each = taps + self.formula.cost
        for plane in table.loop(math.prod(x.shape[: move.axis])):
            for (row, column), (rows, columns) in table.tiles((length, inner), TASK_CYCLES // each):
                arguments |= {
                    "x": address_of(x) + (plane * x.shape[move.axis] * inner + column) * x.itemsize,
                    "neighbours": address_of(neighbours) + row * taps * 8,
                    "weights": weights + row * taps * 4,
                    "origin": (plane * length + row) * inner + column,
                }
                arguments |= {"rows": rows, "columns": columns, "taps": taps, "row_step": inner}
                table.call(kernel, rows * (columns + 32) * each // 8, arguments)
