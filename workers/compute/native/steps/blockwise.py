"""Products with weights of a few bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import grid_offsets
from trilane.workers.compute.native.table import Table, even_size

_MOST_PACKED_ROWS = 8
"""For more rows of floats than this, it pays to dequantise each panel first."""
_LEAST_REUSE = 96
"""A dequantised panel serves at least this many rows, even if they overflow the cache."""


@register
class BlockwiseLayer(Native, kw_only=True):
    """The step of ``BlockwiseMatMul``. Its weights are (panel, bytes).

    Rounded rows, and a few rows of floats, are multiplied by the packed panels themselves.
    """

    prepare: int
    left_bytes: int
    """The size of one block of a prepared row."""
    packed_product: Product
    dequantise: int | None = None
    float_product: Product | None = None

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, *_: Any
    ) -> None:
        columns, blocks, _size = self.packed[1]
        x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        common = dict(epilogue, blocks=blocks, out_step=columns)
        if self.float_product and len(x) > _MOST_PACKED_ROWS:
            self._multiply_floats(table, self.float_product, common, x, weights)
        else:
            self._multiply_packed(table, common, self._prepared(table, x, blocks), weights)

    def _prepared(self, table: Table, x: Array, blocks: int) -> Array:
        left = table.scratch(np.dtype(np.uint8), len(x), blocks * self.left_bytes)
        size, total = x.shape[1] // blocks, len(x) * blocks
        with table.shared(total * (cycles := size + 16)) as limit:
            for first, count in table.blocks(total, limit // cycles + 1):
                source, target = address_of(x) + 4 * first * size, address_of(left)
                target += first * self.left_bytes
                table.call(self.prepare, count * cycles, x=source, left=target, count=count)
        return left

    def _multiply_packed(
        self, table: Table, common: Arguments, left: Array, weights: Array
    ) -> None:
        product, (rows, row_bytes), columns = self.packed_product, left.shape, common["out_step"]
        each = row_bytes * product.width // (4 * product.lanes)
        whole, rest = divmod(columns, product.width)
        with table.shared(rows * len(weights) * each) as limit:
            most = min(product.block_rows(row_bytes, 0, weights.nbytes), limit // each)
            for row, count in table.blocks(rows, even_size(rows, most, product.rows)):
                block = dict(common, left=address_of(left) + row * row_bytes, rows=count)
                for kernel, first, panels in (
                    (product.whole, 0, whole),
                    (product.rest, whole, rest > 0),
                ):
                    for turn in table.loop(panels):
                        block["panel"] = address_of(weights) + (first + turn) * weights.strides[0]
                        block["column"] = (first + turn) * product.width
                        table.call(kernel, count * each, **block, origin=row * columns)

    def _multiply_floats(
        self, table: Table, product: Product, common: Arguments, x: Array, weights: Array
    ) -> None:
        assert self.dequantise is not None
        (rows, depth), columns, width = x.shape, common["out_step"], product.width
        fitting = product.block_rows(4 * depth, depth, 4 * depth * columns)
        most = even_size(rows, max(fitting, _LEAST_REUSE), product.rows)
        common.update(offsets=table.hold(grid_offsets((most,), (4 * depth,))), depth=depth)
        whole, rest = divmod(columns, width)
        with table.shared(product.cycles(rows, depth, columns)):
            floats = table.private(FLOAT, depth, width)
            for row, count in table.blocks(rows, most):
                block = dict(common, a=address_of(x) + 4 * row * depth, rows=count)
                block.update(origin=row * columns, next_panel=0)
                for first, panels, used in ((0, whole, width), (whole, rest > 0, rest)):
                    for turn in table.loop(panels):
                        panel = address_of(weights) + (first + turn) * weights.strides[0]
                        with table.prepared():
                            cycles = depth * width // product.lanes
                            table.call(
                                self.dequantise, cycles, **common, panel=panel, floats=floats
                            )
                            block["column"] = (first + turn) * width
                            product.multiply_block(table, floats, 0, used, **block)
