"""Convolution by Winograd's method: a few blocks at a time go through all three of its phases."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import staggered
from trilane.workers.compute.native.table import TASK_CYCLES, Table, even_size

_MANY_WEIGHTS, _BLOCKS_FOR_MANY = 4 << 20, 64
"""From this size the weights miss the cache, so each pass over them must serve many blocks."""


@register
class WinogradLayer(Native, kw_only=True):
    """The step of a Winograd convolution. Its weights are (place in the square, panel, bytes)."""

    side: int
    product: Product
    transform_inputs: int
    transform_results: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, bias: Array
    ) -> None:
        taps, _, channels, filters = self.packed[1]
        block, places, product = self.side - taps + 1, self.side**2, self.product
        vertical, horizontal = self.axes(x.shape)
        grid = {"down": -(-out.shape[1] // block), "across": -(-out.shape[2] // block)}
        count = len(x) * grid["down"] * grid["across"]
        fitting = product.block_rows(4 * places * (channels + filters), channels, _MANY_WEIGHTS)
        most = max(fitting, _BLOCKS_FOR_MANY * (weights.nbytes >= _MANY_WEIGHTS))
        most = even_size(count, most, product.rows)
        inputs, results = (_planes(table, places, most, size) for size in (channels, filters))
        reading = dict(
            grid,
            x=address_of(x),
            image_bytes=x.strides[0],
            height=x.shape[1],
            width=x.shape[2],
            channels=channels,
            pixel_bytes=4 * channels,
            top=vertical.before,
            left=horizontal.before,
            filling=table.hold(np.zeros(channels, FLOAT)),
        )
        writing = dict(grid, **epilogue, height=out.shape[1], width=out.shape[2])
        writing.update(filters=filters, bias=address_of(bias))
        for first, blocks in table.blocks(count, most):
            self._transform(table, self.transform_inputs, reading, inputs[:, :blocks], first)
            for place in table.loop(places):
                product.multiply(
                    table,
                    address_of(inputs) + place * inputs.strides[0],
                    (blocks, channels, filters),
                    inputs.strides[1],
                    address_of(weights) + place * weights.strides[0],
                    origin=place * (results.strides[0] // 4),
                    out=address_of(results),
                    out_step=results.shape[2],
                )
            self._transform(table, self.transform_results, writing, results[:, :blocks], first)

    def _transform(
        self, table: Table, kernel: int, image: Arguments, planes: Array, first: int
    ) -> None:
        places, blocks, step = planes.shape
        each = step * places * (8 + self.formula.cost) // 16
        for start, count in table.blocks(blocks, max(TASK_CYCLES // each, 1)):
            table.call(
                kernel,
                count * each,
                **image,
                planes=address_of(planes) + 4 * start * step,
                plane=planes.strides[0] // 4,
                block_step=step,
                first=first + start,
                count=count,
            )


def _planes(table: Table, places: int, blocks: int, channels: int) -> Array:
    """Take scratch space as (place, block, channel).

    The planes are an odd number of cache lines apart.
    """
    step = staggered(4 * channels) // 4
    planes = table.scratch(FLOAT, places, blocks * step | 16)
    return planes[:, : blocks * step].reshape(places, blocks, step, copy=False)
