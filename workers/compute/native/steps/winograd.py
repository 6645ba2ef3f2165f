"""Convolution by Winograd's method: a group of blocks at a time goes through its three parts."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import staggered
from trilane.workers.compute.native.table import TASK_CYCLES, Table, even_size

_MANY_WEIGHTS, _BLOCKS_FOR_MANY = 4 << 20, 64
"""From this size the weights miss the cache, so each pass over them must serve many blocks."""
_PRIVATE_INPUTS = 400 << 10
"""Transformed inputs of up to this size stay in a thread's cache from one panel to the next."""


class _Planes(NamedTuple):
    """Scratch space as (place, block, channel). Its steps count floats."""

    address: int
    plane: int
    step: int

    @classmethod
    def take(cls, table: Table, places: int, blocks: int, channels: int) -> _Planes:
        """The planes are an odd number of cache lines apart."""
        step = staggered(4 * channels) // 4
        plane = blocks * step | 16
        return cls(table.private(FLOAT, places, plane), plane, step)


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
        writing.update(out_step=filters, bias=address_of(bias))
        # A task takes a group through to the results of a few panels, in one thread's cache.
        # Where that would be too much, the threads share each of the three parts instead.
        each = places * product.cycles(most, channels, product.width)
        is_private = 4 * places * most * channels <= _PRIVATE_INPUTS and each <= TASK_CYCLES
        phase = table.shared(places * product.cycles(count, channels, filters))
        with phase if is_private and table.shares else contextlib.nullcontext(0) as limit:
            panels = max(min(2 * limit, TASK_CYCLES) // each, 1) if limit else filters
            width = min(even_size(filters, panels * product.width, product.width), filters)
            inputs, results = (_Planes.take(table, places, most, n) for n in (channels, width))
            for first, blocks in table.blocks(count, most):
                group = first, blocks
                with table.prepared():
                    with table.task():
                        self._transform(table, self.transform_inputs, reading, inputs, *group)
                    for column, columns in table.blocks(filters, width):
                        writing.update(column=column, filters=columns)
                        with table.task():
                            self._multiply(table, inputs, weights, results, blocks, column, columns)
                            self._transform(table, self.transform_results, writing, results, *group)

    def _multiply(
        self,
        table: Table,
        inputs: _Planes,
        weights: Array,
        results: _Planes,
        blocks: int,
        column: int,
        columns: int,
    ) -> None:
        """Record each place's product, for so many filters from the panel at ``column`` on."""
        *_, channels, filters = self.packed[1]
        shape = blocks, channels, columns
        place_bytes, panel_bytes, _ = weights.strides
        panels = address_of(weights) + column * (panel_bytes // self.product.width)
        with table.shared(self.side**2 * self.product.cycles(*shape)):
            for place in table.loop(self.side**2):
                self.product.multiply(
                    table,
                    inputs.address + place * 4 * inputs.plane,
                    shape,
                    4 * inputs.step,
                    panels + place * place_bytes,
                    origin=place * results.plane,
                    out=results.address,
                    out_step=results.step,
                    next_panel=panel_bytes if columns == filters else place_bytes,
                )

    def _transform(
        self, table: Table, kernel: int, image: Arguments, planes: _Planes, first: int, blocks: int
    ) -> None:
        each = planes.step * self.side**2 * (8 + self.formula.cost) // 16
        with table.shared(blocks * each) as limit:
            for start, count in table.blocks(blocks, max(limit // each, 1)):
                table.call(
                    kernel,
                    count * each,
                    **image,
                    planes=planes.address + 4 * start * planes.step,
                    plane=planes.plane,
                    block_step=planes.step,
                    first=first + start,
                    count=count,
                )
