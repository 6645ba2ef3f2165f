"""Dense layers and direct convolutions, of floats or bytes.

Both are one matrix product. A convolution's rows are the patches of its padded input.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import copy
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import (
    coalesced,
    dense_strides,
    grid_offsets,
    offset,
    staggered,
)
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.layers.windows import Axis
from trilane.workers.compute.ops.structure.padding import padding_copies


class Packing(msgspec.Struct, frozen=True):
    """How the rows of an integer product are copied for the instruction that multiplies them."""

    kernel: int
    itemsize: int
    depth: int
    weights_zero: int

    def stride(self, length: int) -> int:
        """Return the bytes from one packed row of ``length`` elements to the next."""
        size = -(-length // self.depth) * self.depth * self.itemsize
        return staggered(size) if size > 4 * ALIGNMENT else size

    def record(self, table: Table, packed: int, terms: int, block: Arguments) -> Arguments:
        """Record the packing of a block of rows, and describe the packed block in the same way."""
        rows, length = block["rows"], block["depth"] * block["segments"]
        stride, block = self.stride(length), dict(block, packed_zero=terms, row_terms=terms + 4)
        table.call(
            self.kernel,
            rows * (length + 32) // 8,
            **block,
            packed=packed,
            packed_step=stride // self.itemsize,
            weights_zero=self.weights_zero,
        )
        offsets = table.hold(grid_offsets((rows,), (stride,)))
        return dict(block, a=packed, offsets=offsets, depth=-(-length // self.depth), segments=1)


@register
class Layer(Native, kw_only=True):
    """The step of a dense layer or a direct convolution. Its weights are (group, panel, bytes)."""

    product: Product
    packing: Packing | None = None

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, *others: Any
    ) -> None:
        *_, depth, filters = self.packed[1]
        groups, packing = len(weights), self.packing
        zero = others[0] if packing else np.zeros((), FLOAT)
        axes = self.axes(x.shape)
        x = _padded(table, x, axes, zero)
        shape, strides = _patches(x, axes, out.shape[:-1])
        length, segments = _segments(x, axes, depth)
        total = length * len(segments)
        # Neighbouring patches overlap, so a row of floats takes less of the cache than its length.
        row_bytes = packing.stride(total) if packing else min(4 * total, 2 * strides[-1])
        most = self.product.block_rows(row_bytes, total, weights.strides[0])
        if table.shares:
            most = self.product.paired_rows(math.prod(shape), most, weights.nbytes)
        common = dict(epilogue, depth=length, segments=len(segments), out_step=filters)
        common.update(segment_offsets=table.hold(segments), zero=table.hold(zero))
        columns, steps = filters // groups, -(-total // packing.depth) if packing else total
        with table.shared(groups * self.product.cycles(math.prod(shape), steps, columns)):
            if packing:
                packed = table.private(x.dtype, most * row_bytes + ALIGNMENT)
                terms = table.private(FLOAT, most + 1)
            for starts, sizes in table.tiles(shape, most, self.product.rows):
                for group in table.loop(groups):
                    block = dict(
                        common,
                        a=address_of(x) + offset(starts, strides) + group * depth * x.itemsize,
                        offsets=table.hold(grid_offsets(tuple(sizes), strides)),
                        rows=math.prod(sizes),
                        origin=offset(starts, dense_strides(shape)) * filters,
                        column=group * columns,
                    )
                    panels = address_of(weights) + group * weights.strides[0], weights.strides[1]
                    with table.prepared() if packing else contextlib.nullcontext():
                        block = packing.record(table, packed, terms, block) if packing else block
                        self.product.multiply_block(table, *panels, columns, **block)


def _padded(table: Table, x: Array, axes: Sequence[Axis], filling: Array) -> Array:
    """Record a padded copy of ``x`` if the windows reach outside it, and return the one to read."""
    before, spans = [axis.before for axis in axes], [axis.span(axis.outputs) for axis in axes]
    if not any(before) and all(map(int.__le__, spans, x.shape[1:])):
        return x
    padded = table.scratch(x.dtype, len(x), *spans, x.shape[-1])
    with table.shared(padded.nbytes // 2):
        for target, source in padding_copies(padded, x, [0, *before, 0], filling):
            copy(table, target, source)
    return padded


def _patches(x: Array, axes: Sequence[Axis], results: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Return the shape and the strides of the grid at whose points the patches start."""
    strides = list(x.strides[:-1])
    for index, axis in enumerate(axes, 1):
        strides[index] *= axis.stride
    return tuple(zip(*coalesced(results, strides) or [[1, 0]], strict=True))


def is_one_segment(dilation: int, groups: int) -> bool:
    """Whether the taps along the last axis read neighbouring elements."""
    return dilation == groups == 1


def _segments(x: Array, axes: Sequence[Axis], depth: int) -> tuple[int, Array]:
    """Cut a patch into contiguous segments. Return their length, and their offsets."""
    taps = [axis.taps for axis in axes]
    if axes and is_one_segment(axes[-1].dilation, x.shape[-1] // depth):
        depth, taps[-1] = depth * taps[-1], 1
    strides = (step * axis.dilation for step, axis in zip(x.strides[1:], axes, strict=False))
    return depth, grid_offsets(tuple(taps), tuple(strides))
