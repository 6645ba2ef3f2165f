"""Depthwise convolutions and pools, in one or two dimensions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import copy
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.base import limits_of
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.ops.layers.pool import AveragePool, MaxPool
from trilane.workers.compute.ops.layers.windows import Axis

_INDEX = np.dtype(np.int64)
_ONE_ROW = Axis(taps=1, stride=1, dilation=1, before=0, after=0, outputs=1)


class Block(NamedTuple):
    """A kernel that takes ``pixels`` at a time, of rows whose margins are no wider than these."""

    kernel: int
    pixels: int
    margins: tuple[int, int] | None

    def suits(self, axis: Axis, size: int) -> bool:
        within = self.margins is None or all(map(int.__le__, axis.margins(size), self.margins))
        return within and self.pixels <= axis.outputs


@register
class Sliding(Native, kw_only=True):
    """The step of a depthwise convolution or a pool."""

    blocks: list[Block]
    """The kernels to choose from. The first that suits the input is used."""
    taps: int
    """How many taps one segment of the window has."""

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, *others: Any
    ) -> None:
        op, channels = self.head, x.shape[-1]
        axes = self.axes(x.shape)
        (down, across), (height, width) = [_ONE_ROW, *axes][-2:], (1, *x.shape[1:-1])[-2:]
        kernel, pixels, _ = next(block for block in self.blocks if block.suits(across, width))
        places = [
            (row * down.dilation - down.before, tap * across.dilation - across.before)
            for row in range(down.taps)
            for tap in range(0, across.taps, self.taps)
        ]
        arguments = dict(
            epilogue,
            segments=len(places),
            segment_places=table.hold(np.array(places, _INDEX)),
            filling=self._filling(table, x, across.span(pixels), others),
            weights=address_of(others[0]) if others else 0,
            height=height,
            width=width,
            channels=channels,
            row_stride=down.stride,
            out_row_step=across.outputs * channels,
            last_block=across.outputs - pixels,
        )
        if isinstance(op, AveragePool):
            arguments["row_counts"] = table.hold(op.counts(down, height).astype(FLOAT))
            arguments["column_counts"] = table.hold(op.counts(across, width).astype(FLOAT))
        each = (channels // 8 + 1) * (down.taps * across.taps + self.formula.cost + 2)
        grid = down.outputs, across.outputs
        with table.shared(len(x) * down.outputs * across.outputs * each) as limit:
            arguments["addresses"] = table.private(_INDEX, len(places), pixels * self.taps + 1)
            most = max(limit // each, pixels)
            for image in table.loop(len(x)):
                arguments.update(x=address_of(x) + image * x.strides[0], origin=image * out[0].size)
                for (row, column), (rows, columns) in table.tiles(grid, most, pixels):
                    arguments.update(first_row=row, rows=rows, first_column=column, columns=columns)
                    table.call(kernel, rows * columns * each, **arguments)

    def _filling(self, table: Table, x: Array, count: int, others: tuple[Array, ...]) -> int:
        """Fill ``count`` pixels with what stands for the padding, and return their address."""
        pixels = table.scratch(x.dtype, count, x.shape[-1])
        if isinstance(self.head, IntegerConv):
            copy(table, pixels[0], others[1])
            copy(table, pixels[1:], pixels[0])
        else:
            neutral = limits_of(x.dtype)[0] if isinstance(self.head, MaxPool) else 0
            copy(table, pixels, np.full(x.shape[-1], neutral, x.dtype))
        return address_of(pixels)
