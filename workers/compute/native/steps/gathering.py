"""Steps that pick rows by their indices: gathering and resizing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Arguments, Native, register
from trilane.workers.compute.native.steps.copies import RUN_BYTES
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.layers.resize import AxisResize


def _gather(
    table: Table, kernel: int, out: Array, x: Array, axis: int, indices: Array, wrap: bool
) -> None:
    size, count = x.shape[axis], indices.size
    run, outer = math.prod(x.shape[axis + 1 :]) * x.itemsize, math.prod(x.shape[:axis])
    with table.shared(outer * count * (run + RUN_BYTES) // 2) as limit:
        most = limit // (run + RUN_BYTES)
        for (plane, row), (planes, rows) in table.tiles((outer, count), most):
            for start, length in table.blocks(run, limit):
                table.call(
                    kernel,
                    planes * rows * (length + RUN_BYTES) // 2,
                    out=address_of(out) + (plane * count + row) * run + start,
                    out_plane=count * run,
                    out_step=run,
                    x=address_of(x) + plane * size * run + start,
                    x_plane=size * run,
                    x_step=run,
                    indices=table.hold(indices) + row * indices.itemsize,
                    size=size,
                    wrap=size * wrap,
                    planes=planes,
                    rows=rows,
                    bytes=length,
                )


@register
class Gathering(Native, kw_only=True):
    """The step of ``Gather`` and ``Lookup``."""

    kernel: int

    checks = True
    steering = (1,)

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, indices: Array
    ) -> None:
        _gather(table, self.kernel, out, x, self.head.axis % x.ndim, indices, self.head.from_end)

    def explain(self, out: Array, x: Array, indices: Array) -> None:
        self.head.check(x, indices)


@register
class ByteMapping(Native, kw_only=True):
    """The step of ``MapBytes``."""

    kernel: int

    steering = (0,)

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, entries: Array
    ) -> None:
        with table.shared(x.size) as limit:
            for start, size in table.blocks(x.size, limit):
                places = {"x": address_of(x) + start, "out": address_of(out) + start}
                table.call(self.kernel, size, **places, table=address_of(entries), size=size)


@register
class Resizing(Native, kw_only=True):
    """The step of ``Resize``, which makes one pass for each axis that changes.

    Only the last pass has the epilogue, so it has a kernel of its own.
    """

    earlier: int
    last: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, *others: Any
    ) -> None:
        moves = self.head.moves(x.shape, *others)
        if not moves:  # The epilogue still needs a pass.
            x, first = x[None], np.zeros((1, 1), int)
            moves = [AxisResize(0, first, first + 1, first)]
        for axis, neighbours, weights, _ in moves:
            last = axis == moves[-1].axis
            shape = (*x.shape[:axis], neighbours.shape[1], *x.shape[axis + 1 :])
            result = out if last else table.scratch(x.dtype, *shape)
            kernel, rows = self.last if last else self.earlier, neighbours.T.copy()
            if self.head.mode == "nearest":
                _gather(table, kernel, result, x, axis, rows, wrap=False)
            else:
                arguments = dict(epilogue, out=address_of(result))
                self._blend(table, kernel, arguments, x, axis, rows, weights.T.astype("f", "C"))
            x = result

    def _blend(
        self,
        table: Table,
        kernel: int,
        epilogue: Arguments,
        x: Array,
        axis: int,
        neighbours: Array,
        weights: Array,
    ) -> None:
        (length, taps), inner = neighbours.shape, math.prod(x.shape[axis + 1 :])
        each = taps + self.formula.cost
        planes = math.prod(x.shape[:axis])
        with table.shared(planes * length * (inner + 32) * each // 4) as limit:
            for plane in table.loop(planes):
                for (row, column), (rows, columns) in table.tiles((length, inner), limit // each):
                    table.call(
                        kernel,
                        rows * (columns + 32) * each // 4,
                        **epilogue,
                        origin=(plane * length + row) * inner + column,
                        x=address_of(x) + 4 * (plane * x.shape[axis] * inner + column),
                        neighbours=table.hold(neighbours) + row * neighbours.strides[0],
                        weights=table.hold(weights) + row * weights.strides[0],
                        rows=rows,
                        columns=columns,
                        taps=taps,
                        row_step=inner,
                    )
