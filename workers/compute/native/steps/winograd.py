"""Convolution by Winograd's method: a few blocks at a time go through all three of its parts."""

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
_FEWEST_GROUPS = 6
"""With fewer groups of blocks, or long ones, the threads share each part of each group."""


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
        writing.update(filters=filters, bias=address_of(bias))
        each = places * product.cycles(most, channels, filters)
        by_groups = each <= TASK_CYCLES and count >= _FEWEST_GROUPS * most
        with table.shared(count * each // most) if by_groups else contextlib.nullcontext():
            inputs, results = (_Planes.take(table, places, most, n) for n in (channels, filters))
            for first, blocks in table.blocks(count, most):
                with table.task():
                    self._transform(table, self.transform_inputs, reading, inputs, first, blocks)
                    self._multiply(table, inputs, weights, results, (blocks, channels, filters))
                    self._transform(table, self.transform_results, writing, results, first, blocks)

    def _multiply(
        self,
        table: Table,
        inputs: _Planes,
        weights: Array,
        results: _Planes,
        shape: tuple[int, int, int],
    ) -> None:
        with table.shared(self.side**2 * self.product.cycles(*shape)):
            for place in table.loop(self.side**2):
                self.product.multiply(
                    table,
                    inputs.address + place * 4 * inputs.plane,
                    shape,
                    4 * inputs.step,
                    address_of(weights) + place * weights.strides[0],
                    origin=place * results.plane,
                    out=results.address,
                    out_step=results.step,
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
