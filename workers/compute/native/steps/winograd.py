"""Convolution by Winograd's method: a group of blocks at a time goes through its three parts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import staggered
from trilane.workers.compute.native.table import TASK_CYCLES, Table, even_size

LINE_BLOCK = 4
"""How many results a block along one axis has."""

_MANY_WEIGHTS, _BLOCKS_FOR_MANY = 4 << 20, 64
"""From this size the weights miss the cache, so each pass over them must serve many blocks."""
_PRIVATE_INPUTS = 400 << 10
"""Transformed inputs of up to this size stay in a thread's cache from one panel to the next."""


class _Planes(NamedTuple):
    """Scratch space as (place, block, channel). Its steps count floats."""

    address: int
    plane: int
    step: int
    places: int
    pieces: Sequence[int]
    """The blocks that make one row of a product, counted from the row's own."""

    @classmethod
    def take(
        cls, table: Table, places: int, blocks: int, channels: int, pieces: Sequence[int] = (0,)
    ) -> _Planes:
        """The planes are an odd number of cache lines apart."""
        step = staggered(4 * channels) // 4
        plane = blocks * step | 16
        return cls(table.private(FLOAT, places, plane), plane, step, places, pieces)


class _Winograd(Native, kw_only=True):
    """The base of Winograd's convolutions. Their weights are (place, panel, bytes)."""

    side: int
    product: Product
    transform_inputs: int
    transform_results: int

    def _convolve(
        self,
        table: Table,
        reading: Arguments,
        writing: Arguments,
        weights: Array,
        count: int,
        pieces: Sequence[int] = (0,),
    ) -> None:
        """Record so many blocks. Each sums the products of the blocks that are ``pieces`` ahead."""
        *_, channels, filters = self.packed[1]
        places, product, depth = len(weights), self.product, channels * len(pieces)
        fitting = product.block_rows(4 * places * (channels + filters), depth, _MANY_WEIGHTS)
        most = max(fitting, _BLOCKS_FOR_MANY * (weights.nbytes >= _MANY_WEIGHTS), 2 * pieces[-1])
        most = even_size(count, most, product.rows)
        reading.update(channels=channels, filling=table.hold(np.zeros(channels, FLOAT)))
        # A task takes a group through to the results of a few panels, in one thread's cache.
        # Where that would be too much, the threads share each of the three parts instead.
        each = places * product.cycles(most, depth, product.width)
        is_private = 4 * places * most * channels <= _PRIVATE_INPUTS and each <= TASK_CYCLES
        phase = table.shared(places * product.cycles(count, depth, filters))
        with phase if is_private and table.shares else contextlib.nullcontext(0) as limit:
            panels = max(min(2 * limit, TASK_CYCLES) // each, 1) if limit else filters
            width = min(even_size(filters, panels * product.width, product.width), filters)
            inputs = _Planes.take(table, places, most + pieces[-1], channels, pieces)
            results = _Planes.take(table, places, most, width)
            for first, blocks in table.blocks(count, most):
                group, read = (first, blocks), (first, blocks + pieces[-1])
                with table.prepared():
                    with table.task():
                        self._transform(table, self.transform_inputs, reading, inputs, *read)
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
        shape = blocks, channels * len(inputs.pieces), columns
        segments = table.hold(np.array(inputs.pieces, np.int64) * 4 * inputs.step)
        place_bytes, panel_bytes, _ = weights.strides
        panels = address_of(weights) + column * (panel_bytes // self.product.width)
        with table.shared(inputs.places * self.product.cycles(*shape)):
            for place in table.loop(inputs.places):
                self.product.multiply(
                    table,
                    inputs.address + place * 4 * inputs.plane,
                    shape,
                    4 * inputs.step,
                    panels + place * place_bytes,
                    origin=place * results.plane,
                    segments=len(inputs.pieces),
                    segment_offsets=segments,
                    out=results.address,
                    out_step=results.step,
                    next_panel=panel_bytes if columns == filters else place_bytes,
                )

    def _transform(
        self, table: Table, kernel: int, image: Arguments, planes: _Planes, first: int, blocks: int
    ) -> None:
        each = planes.step * planes.places * (8 + self.formula.cost) // 16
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


@register
class WinogradLayer(_Winograd, kw_only=True):
    """The step of a convolution of images, whose blocks are square."""

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, bias: Array
    ) -> None:
        taps, _, channels, filters = self.packed[1]
        block, (vertical, horizontal) = self.side - taps + 1, self.axes(x.shape)
        grid = {"down": -(-out.shape[1] // block), "across": -(-out.shape[2] // block)}
        reading = dict(
            grid,
            x=address_of(x),
            image_bytes=x.strides[0],
            height=x.shape[1],
            width=x.shape[2],
            pixel_bytes=4 * channels,
            top=vertical.before,
            left=horizontal.before,
        )
        writing = dict(grid, **epilogue, height=out.shape[1], width=out.shape[2])
        writing.update(out_step=filters, bias=address_of(bias))
        self._convolve(table, reading, writing, weights, len(x) * grid["down"] * grid["across"])


@register
class WinogradLine(_Winograd, kw_only=True):
    """The step of a convolution along one axis. ``kernels/winograd_lines.py`` has the method."""

    pieces: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, bias: Array
    ) -> None:
        (axis,) = self.axes(x.shape)
        pieces = range(0, self.pieces * axis.dilation, axis.dilation)
        blocks = -(-axis.outputs // (LINE_BLOCK * axis.dilation)) * axis.dilation + pieces[-1]
        reading = {"x": address_of(x), "length": x.shape[1], "before": axis.before}
        writing = dict(epilogue, length=axis.outputs, out_step=out.shape[2], bias=address_of(bias))
        reading["blocks"] = writing["blocks"] = blocks
        self._convolve(table, reading, writing, weights, len(x) * blocks - pieces[-1], pieces)
