"""The blocking of matrix products, which dense layers, convolutions and attention all use."""

from __future__ import annotations

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import copy
from trilane.workers.compute.native.steps.strides import dense_strides, grid_offsets, offset, spread
from trilane.workers.compute.native.table import TASK_CYCLES, Table, even_size
from trilane.workers.compute.native.target import cache_bytes

UNROLL = 4
"""How many steps along the depth the kernel takes in each turn of its loop."""

_NEAR_BYTES = 48 << 10
"""The bytes of a block's rows, if the weights are few enough to stay in the second-level cache."""
_FAR_BYTES = min(cache_bytes(), 2 << 20) * 7 // 16
"""The bytes of a block's rows otherwise. They stay in that cache while the weights stream past."""
_CACHED_WEIGHTS = 128 << 10
_FEWEST_TILES = 4
_REREAD_WEIGHTS, _REREAD_ROWS = 1 << 20, 24
"""Weights of up to this size are cheap to read again for each block of at least so many rows."""


class Product(msgspec.Struct, frozen=True, kw_only=True):
    """The kernels that multiply rows by packed panels, and the size of their tile."""

    rows: int
    width: int
    lanes: int
    whole: int
    """The kernel for a full panel."""
    rest: int
    """The kernel for the last panel, if that is not full."""
    rest_width: int
    """The most columns that ``rest`` takes."""

    def block_rows(self, row_bytes: int, steps: int, weight_bytes: int) -> int:
        """Choose how many rows to multiply by all the panels before going on to the next rows."""
        budget = _NEAR_BYTES if weight_bytes <= _CACHED_WEIGHTS else _FAR_BYTES
        fitting = max(budget // max(row_bytes, 64), _FEWEST_TILES * self.rows)
        short = 4 * TASK_CYCLES * self.lanes // (self.width * (steps + 8))
        return max(min(fitting, short) // self.rows, 1) * self.rows

    def paired_rows(self, rows: int, most: int, weight_bytes: int) -> int:
        """Shrink blocks of ``most`` rows so that there is an even number of them, if that is cheap.

        Threads then divide the rows and not the columns, and so find in their own caches most of
        what they wrote in the step before.
        """
        if rows < 2 * _REREAD_ROWS or weight_bytes > _REREAD_WEIGHTS:
            return most
        blocks = -(-rows // (2 * most)) * 2
        return -(-rows // (blocks * self.rows)) * self.rows

    def cycles(self, rows: int, steps: int, columns: int) -> int:
        """Estimate the cost of a product, which takes ``steps`` steps along the depth."""
        width = -(-columns // self.lanes) * self.lanes
        return max(rows, self.rows) * (steps + 8) * width // (2 * self.lanes)

    def multiply_block(
        self, table: Table, panels: int, panel_bytes: int, columns: int, /, **block: int
    ) -> None:
        """Record the product of one block of rows with the panels at an address.

        Each call prefetches the panel that is used next, which is ``next_panel`` bytes further on.
        """
        distance = block.pop("next_panel", panel_bytes)
        rows, steps = block["rows"], block["depth"] * block.get("segments", 1)
        turns = max(-(-rows // self.rows) * steps // UNROLL, 1)
        block["ahead_step"] = min(-(-panel_bytes // turns), 2 * UNROLL * self.width)
        first, (whole, rest) = block.pop("column", 0), divmod(columns, self.width)
        with table.shared(self.cycles(rows, steps, columns)) as limit:
            each = self.cycles(self.rows, steps, self.width)
            tiles = max(limit // each, min(TASK_CYCLES // each, _FEWEST_TILES), 1)
            most = even_size(rows, tiles * self.rows, self.rows)
            for index in table.loop(whole):
                panel, column = panels + index * panel_bytes, first + index * self.width
                block.update(panel=panel, ahead=panel + distance, column=column)
                self._multiply_panel(table, self.whole, block, most, self.width)
            panel, column = panels + whole * panel_bytes, first + whole * self.width
            for start, count in table.blocks(rest, self.rest_width):
                block.update(panel=panel + 4 * start, ahead=panel + distance)
                block.update(column=column + start, columns=count)
                self._multiply_panel(table, self.rest, block, most, count)

    def _multiply_panel(
        self, table: Table, kernel: int, block: Arguments, most: int, columns: int
    ) -> None:
        """Record a block's product with one panel, in calls of at most ``most`` rows.

        Those start at whole tiles, so they do just what a single call would.
        """
        steps, part = block["depth"] * block.get("segments", 1), block.copy()
        prefetched = most // self.rows * (steps // UNROLL) * block["ahead_step"]
        whole, rest = divmod(block["rows"], most)
        for first, count, rows in ((0, whole, most), (whole, bool(rest), rest)):
            for turn in table.loop(count):
                row, ahead = (first + turn) * most, block["ahead"] + (first + turn) * prefetched
                part.update(rows=rows, ahead=ahead, offsets=block["offsets"] + 8 * row)
                part["origin"] = block["origin"] + row * block["out_step"]
                part["row_terms"] = block.get("row_terms", 0) + 4 * row
                table.call(kernel, self.cycles(rows, steps, columns), **part)

    def multiply(
        self,
        table: Table,
        a: int,
        shape: tuple[int, int, int],
        stride: int,
        panels: int,
        origin: int,
        **result: int,
    ) -> None:
        """Record a product of floats without biases, of the shape (rows, depth, columns).

        The left matrix is at the address ``a``, with its rows ``stride`` bytes apart. A row may
        be in ``segments`` of equal length.
        """
        rows, depth, columns = shape
        most = even_size(rows, self.block_rows(4 * depth, depth, 4 * depth * columns), self.rows)
        result.update(offsets=table.hold(grid_offsets((most,), (stride,))))
        result["depth"] = depth // result.get("segments", 1)
        with table.shared(self.cycles(*shape)):
            for row, count in table.blocks(rows, most):
                start = origin + row * result["out_step"]
                result.update(a=a + row * stride, rows=count, origin=start)
                self.multiply_block(table, panels, 4 * depth * self.width, columns, **result)

    def pack(self, table: Table, matrices: Array, transposers: Mapping[int, int] = {}) -> Array:
        """Record the packing of (..., depth, columns), to (..., panel, depth, width)."""
        *stack, depth, columns = matrices.shape
        whole, rest = divmod(columns, self.width)
        packed = table.scratch(FLOAT, *stack, whole + bool(rest), depth, self.width)
        split = matrices[..., : columns - rest].reshape(
            *stack, depth, whole, self.width, copy=False
        )
        with table.shared(matrices.nbytes // 2):
            copy(table, packed[..., :whole, :, :], split.swapaxes(-2, -3), transposers)
            if rest:
                copy(table, packed[..., -1, :, :rest], matrices[..., -rest:], transposers)
        return packed


@register
class Matrices(Native, kw_only=True):
    """The product of two stacks of matrices, neither of which is known beforehand."""

    product: Product

    def schedule(self, table: Table, epilogue: Arguments, out: Array, a: Array, b: Array) -> None:
        b = b if b.ndim > 1 else b[:, None]
        a = a if a.ndim > 1 and b.ndim > 2 else a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        shape = rows, depth, columns = a.shape[-2], a.shape[-1], b.shape[-1]
        stack, packed = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), self.product.pack(table, b)
        a, packed = spread(a, stack + a.shape[-2:]), spread(packed, stack + packed.shape[-3:])
        with table.shared(math.prod(stack) * self.product.cycles(*shape)):
            for starts, _ in table.tiles(stack, 1):
                left, right = (address_of(x) + offset(starts, x.strides) for x in (a, packed))
                origin = offset(starts, dense_strides(stack)) * rows * columns
                self.product.multiply(
                    table, left, shape, 4 * depth, right, origin, **epilogue, out_step=columns
                )
