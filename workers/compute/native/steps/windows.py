"""Depthwise convolutions and pools, in one or two dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import copy
from trilane.workers.compute.native.table import TASK_CYCLES, Table
from trilane.workers.compute.ops.base import limits_of
from trilane.workers.compute.ops.integers import IntegerConv
from trilane.workers.compute.ops.pool import AveragePool, MaxPool
from trilane.workers.compute.ops.windows import Axis

_ONE_ROW = Axis(taps=1, stride=1, dilation=1, before=0, after=0, outputs=1)


@register
class Sliding(Native, kw_only=True):
    """The kernel takes ``pixels`` results at a time, and a row's taps in segments of ``taps``."""

    kernel: int
    pixels: int
    taps: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, *others: Any
    ) -> None:
        op, channels = self.head, x.shape[-1]
        down, across = [
            _ONE_ROW,
            *op.axes(x.shape, self.packed[1][:-2] if others else op.kernel_shape),
        ][-2:]
        height, width = (1, *x.shape[1:-1])[-2:]
        places = [
            (row * down.dilation - down.before, tap * across.dilation - across.before)
            for row in range(down.taps)
            for tap in range(0, across.taps, self.taps)
        ]
        addresses = table.scratch(np.dtype(np.int64), len(places) * self.pixels * self.taps + 8)
        arguments = epilogue | {
            "addresses": address_of(addresses),
            "segments": len(places),
            "segment_places": table.hold(np.array(places, np.int64)),
            "filling": self._filling(table, x, others),
            "weights": address_of(others[0]) if others else 0,
            "height": height,
            "width": width,
            "channels": channels,
            "pixel_bytes": channels * x.itemsize,
            "row_stride": down.stride,
            "out_row_step": across.outputs * channels,
        }
        if isinstance(op, AveragePool):
            arguments["row_counts"] = table.hold(op.counts(down, height).astype(FLOAT))
            arguments["column_counts"] = table.hold(op.counts(across, width).astype(FLOAT))
        each = (channels // 8 + 1) * (down.taps * across.taps + self.formula.cost + 2)
        for image in table.loop(len(x)):
            arguments["x"] = address_of(x) + image * x.strides[0]
            arguments["origin"] = image * out[0].size
            grid = table.tiles(
                (down.outputs, across.outputs), max(TASK_CYCLES // each, self.pixels), self.pixels
            )
            for (row, column), (rows, columns) in grid:
                arguments |= {
                    "first_row": row,
                    "rows": rows,
                    "first_column": column,
                    "columns": columns,
                }
                table.call(self.kernel, rows * columns * each, **arguments)

    def _filling(self, table: Table, x: Array, others: tuple[Array, ...]) -> int:
        """The address of a pixel that stands for the padding."""
        if isinstance(self.head, IntegerConv):
            pixel = table.scratch(x.dtype, x.shape[-1])
            copy(table, pixel, others[1])
            return address_of(pixel)
        neutral = limits_of(x.dtype)[0] if isinstance(self.head, MaxPool) else 0
        return table.hold(np.full(x.shape[-1], neutral, x.dtype))
