"""Steps that are made of matrix products: dense and convolutional layers, and attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from trilane.runtime.memory import ALIGNMENT, aligned
from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import (
    FLOAT,
    Arguments,
    Native,
    coalesced,
    dense_strides,
    offset,
    register,
    spread,
)
from trilane.workers.compute.native.steps.movement import copy, dense_copy
from trilane.workers.compute.native.table import TASK_CYCLES, Table, bits_of, even_size
from trilane.workers.compute.ops.padding import padding_copies
from trilane.workers.compute.ops.windows import Axis, Windowed

UNROLL = 4
"""The kernel takes so many steps in each turn of its loop."""

_NEAR_BYTES = 16 << 10
"""The rows of a block, while the weights are few enough to stay in the second-level cache."""
_FAR_BYTES = 224 << 10
"""The rows of a block otherwise. They stay in that cache while the weights stream past."""
_CACHED_WEIGHTS = 128 << 10
_BYTE = np.dtype(np.uint8)


@lru_cache(maxsize=256)
def grid_offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """The offset of each point of a grid, in C order."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return offsets.reshape(-1)


class Product(msgspec.Struct, frozen=True, kw_only=True):
    """The kernels that multiply rows by packed panels, and the size of their tile."""

    rows: int
    width: int
    lanes: int
    whole: int
    rest: int
    """For the last panel, if it is not full."""
    rest_width: int
    """The most columns that ``rest`` takes."""

    def panels(self, columns: int) -> int:
        return -(-columns // self.width)

    def block_rows(self, row_bytes: int, steps: int, weight_bytes: int) -> int:
        """How many rows to take past all the panels before the next rows."""
        budget = _NEAR_BYTES if weight_bytes <= _CACHED_WEIGHTS else _FAR_BYTES
        fitting = max(budget // max(row_bytes, 64), 4 * self.rows)
        short = 4 * TASK_CYCLES * self.lanes // (self.width * (steps + 8))
        return max(min(fitting, short) // self.rows, 1) * self.rows

    def multiply(
        self, table: Table, arguments: Arguments, panels: int, panel_bytes: int, columns: int
    ) -> None:
        """Record the product of the rows that the arguments describe and the panels at an address."""
        rows, depth, segments = arguments["rows"], arguments["depth"], arguments.get("segments", 1)
        turns = -(-rows // self.rows) * segments * (depth // UNROLL)
        cycles = max(rows, 4) * (segments * depth + 8) * self.width // (2 * self.lanes)
        arguments = arguments | {
            "ahead_step": min(-(-panel_bytes // max(turns, 1)), 2 * 4 * self.width)
        }
        first, (whole, rest) = arguments.get("column", 0), divmod(columns, self.width)
        for index in table.loop(whole):
            panel = panels + index * panel_bytes
            arguments |= {
                "panel": panel,
                "ahead": panel + panel_bytes,
                "column": first + index * self.width,
            }
            table.call(self.whole, cycles, arguments)
        for start, count in table.blocks(rest, self.rest_width):
            panel = panels + whole * panel_bytes
            arguments |= {
                "panel": panel + 4 * start,
                "ahead": panel + panel_bytes,
                "columns": count,
            }
            table.call(
                self.rest, cycles, arguments | {"column": first + whole * self.width + start}
            )

    def row_blocks(
        self, table: Table, a: int, rows: int, stride: int, depth: int, weight_bytes: int
    ) -> Iterator[tuple[int, Arguments]]:
        """Cut a float matrix, whose rows are so many bytes apart, into blocks for ``multiply``."""
        most = even_size(rows, self.block_rows(4 * depth, depth, weight_bytes), self.rows)
        offsets = table.hold(grid_offsets((most,), (stride,)))
        for row, count in table.blocks(rows, most):
            yield row, {"a": a + row * stride, "offsets": offsets, "rows": count, "depth": depth}

    def pack(self, table: Table, matrices: Array, transposers: Mapping[int, int]) -> Array:
        """Record the packing of (..., depth, columns), to (..., panel, depth, width)."""
        *stack, depth, columns = matrices.shape
        packed = table.scratch(FLOAT, *stack, self.panels(columns), depth, self.width)
        whole, rest = divmod(columns, self.width)
        split = matrices[..., : columns - rest].reshape(
            *stack, depth, whole, self.width, copy=False
        )
        copy(table, packed[..., :whole, :, :], split.swapaxes(-2, -3), transposers)
        if rest:
            copy(table, packed[..., -1, :, :rest], matrices[..., columns - rest :], transposers)
        return packed


class Packing(msgspec.Struct, frozen=True):
    """How the rows of an integer product are copied for the instruction that multiplies them."""

    kernel: int
    itemsize: int
    depth: int
    weights_zero: int


@register
class Layer(Native, kw_only=True):
    """A convolution or a dense layer, of floats or bytes. Weights are (group, panel, bytes)."""

    product: Product
    packing: Packing | None = None

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, *others: Any
    ) -> None:
        *kernel, depth, filters = self.packed[1]
        groups, axes = len(weights), []
        zero = others[0].reshape(()) if self.packing else np.zeros((), FLOAT)
        if isinstance(self.head, Windowed):
            axes = self.head.axes(x.shape, kernel)
            x = _padded(table, x, axes, zero)
        steps = [step * axis.stride for step, axis in zip(x.strides[1:], axes, strict=False)]
        pixels = coalesced(out.shape[:-1], [x.strides[0], *steps] if axes else x.strides[:-1])
        shape, strides = zip(*pixels or [[1, 0]], strict=True)
        length, segments = _segments(x, axes, depth)
        arguments = epilogue | {"depth": length, "out_step": filters, "segments": len(segments)}
        arguments |= {"segment_offsets": table.hold(segments), "zero": table.hold(zero)}
        total = length * len(segments)
        footprint = (
            total * self.packing.itemsize
            if self.packing
            else min(4 * total, strides[-1] * 2 if axes and total > depth else 4 * total)
        )
        most = self.product.block_rows(footprint, total, weights.nbytes // groups)
        packed = self._packed_rows(table, most, total) if self.packing else {}
        for starts, sizes in table.tiles(shape, most, self.product.rows):
            arguments["rows"], first = math.prod(sizes), offset(starts, dense_strides(shape))
            arguments |= {"offsets": table.hold(grid_offsets(tuple(sizes), strides))}
            for group in table.loop(groups):
                arguments["a"] = (
                    address_of(x) + offset(starts, strides) + group * depth * x.itemsize
                )
                if self.packing:
                    table.call(
                        self.packing.kernel, arguments["rows"] * total // 8, packed | arguments
                    )
                place = {"origin": first * filters, "column": group * (filters // groups)}
                panels = address_of(weights) + group * weights.strides[0]
                self.product.multiply(
                    table, arguments | packed | place, panels, weights.strides[1], filters // groups
                )

    def _packed_rows(self, table: Table, rows: int, total: int) -> Arguments:
        """The arguments that describe a block of packed rows, to the packer and to the product."""
        assert self.packing
        itemsize, steps = self.packing.itemsize, -(-total // self.packing.depth)
        stride = steps * self.packing.depth * itemsize
        stride += ALIGNMENT * (stride % 1024 == 0)  # Or all rows would meet in a few cache sets.
        packed = address_of(table.scratch(_BYTE, rows * stride + ALIGNMENT))
        terms = address_of(table.scratch(FLOAT, rows + 1))
        return {
            "packed": packed,
            "packed_step": stride // itemsize,
            "packed_zero": terms,
            "row_terms": terms + 4,
            "weights_zero": self.packing.weights_zero,
        } | {
            "a": packed,
            "offsets": table.hold(grid_offsets((rows,), (stride,))),
            "depth": steps,
            "segments": 1,
        }


def _padded(table: Table, x: Array, axes: Sequence[Axis], filling: Array) -> Array:
    if not any(
        axis.before or axis.span(axis.outputs) > n
        for axis, n in zip(axes, x.shape[1:], strict=False)
    ):
        return x
    padded = table.scratch(
        x.dtype, len(x), *(axis.span(axis.outputs) for axis in axes), x.shape[-1]
    )
    for target, source in padding_copies(
        padded, x, [0, *(axis.before for axis in axes), 0], filling
    ):
        copy(table, target, source)
    return padded


def is_one_segment(dilation: int, groups: int) -> bool:
    """Whether the taps along the last axis read neighbouring elements."""
    return dilation == groups == 1


def _segments(x: Array, axes: Sequence[Axis], depth: int) -> tuple[int, Array]:
    """A patch is several contiguous segments. Give their length, and their offsets."""
    taps = [axis.taps for axis in axes]
    if axes and is_one_segment(axes[-1].dilation, x.shape[-1] // depth):
        depth, taps[-1] = depth * taps[-1], 1
    strides = (step * axis.dilation for step, axis in zip(x.strides[1:], axes, strict=False))
    return depth, grid_offsets(tuple(taps), tuple(strides))


@register
class WinogradLayer(Native, kw_only=True):
    """Weights are (place in the square, panel, bytes)."""

    side: int
    product: Product
    transform_inputs: int
    transform_results: int

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, weights: Array, bias: Array
    ) -> None:
        taps, _, channels, filters = self.packed[1]
        block, places = self.side - taps + 1, self.side**2
        vertical, horizontal = self.head.axes(x.shape, (taps, taps))
        down, across = -(-out.shape[1] // block), -(-out.shape[2] // block)
        count, product = len(x) * down * across, self.product
        most = even_size(
            count, self._blocks_at_once(channels + filters, weights.nbytes), product.rows
        )
        # A spare line in each row and each plane keeps them from meeting in a few cache sets.
        steps = [aligned(4 * size) // 4 + 16 * (size % 256 == 0) for size in (channels, filters)]
        inputs, results = (
            table.scratch(FLOAT, places, most * step + 16 * (1 + most * step // 16 % 2))
            for step in steps
        )
        grid = {"down": down, "across": across}
        reading = grid | {"x": address_of(x), "image_bytes": x.strides[0], "channels": channels}
        reading |= {"height": x.shape[1], "width": x.shape[2], "pixel_bytes": 4 * channels}
        reading |= {"top": vertical.before, "left": horizontal.before}
        reading["filling"] = table.hold(np.zeros(channels, FLOAT))
        writing = grid | epilogue | {"height": out.shape[1], "width": out.shape[2]}
        writing |= {"filters": filters, "bias": address_of(bias)}
        for first, blocks in table.blocks(count, most):
            self._transform(table, self.transform_inputs, reading, inputs, steps[0], first, blocks)
            for place in table.loop(places):
                a = address_of(inputs) + place * inputs.strides[0]
                panels = address_of(weights) + place * weights.strides[0]
                for row, rows in product.row_blocks(
                    table, a, blocks, 4 * steps[0], channels, weights.nbytes
                ):
                    rows |= {"out": address_of(results), "out_step": steps[1]}
                    rows["origin"] = place * results.shape[1] + row * steps[1]
                    product.multiply(table, rows, panels, weights.strides[1], filters)
            self._transform(
                table, self.transform_results, writing, results, steps[1], first, blocks
            )

    def _blocks_at_once(self, size: int, weight_bytes: int) -> int:
        """The planes should stay in the cache, but each pass over the weights should pay too."""
        fitting = _FAR_BYTES // (4 * self.side**2 * size)
        return max(fitting, 4 * self.product.rows if weight_bytes < 4 << 20 else 64)

    def _transform(
        self,
        table: Table,
        kernel: int,
        arguments: Arguments,
        planes: Array,
        step: int,
        first: int,
        blocks: int,
    ) -> None:
        each = step * self.side**2 * (8 + self.formula.cost) // 16
        for start, count in table.blocks(blocks, max(TASK_CYCLES // each, 1)):
            place = {"planes": address_of(planes) + 4 * start * step, "plane": planes.shape[1]}
            place |= {"block_step": step, "first": first + start, "count": count}
            table.call(kernel, count * each, arguments | place)


@register
class Matrices(Native, kw_only=True):
    """The product of two stacks of matrices, neither of which is known beforehand."""

    product: Product

    def schedule(self, table: Table, epilogue: Arguments, out: Array, a: Array, b: Array) -> None:
        b = b if b.ndim > 1 else b[:, None]
        a = a if a.ndim > 1 and b.ndim > 2 else a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        stack, packed = (
            np.broadcast_shapes(a.shape[:-2], b.shape[:-2]),
            self.product.pack(table, b, {}),
        )
        a, packed = spread(a, stack + a.shape[-2:]), spread(packed, stack + packed.shape[-3:])
        for starts, _ in table.tiles(stack, 1):
            left, right = (address_of(x) + offset(starts, x.strides) for x in (a, packed))
            first = offset(starts, dense_strides(stack)) * rows
            for row, block in self.product.row_blocks(
                table, left, rows, 4 * depth, depth, 4 * depth * columns
            ):
                block |= epilogue | {"origin": (first + row) * columns, "out_step": columns}
                self.product.multiply(table, block, right, 4 * depth * self.product.width, columns)


@register
class Attention(Native, kw_only=True):
    """Scores are made and used for a few queries of one head at a time, so they stay in cache."""

    scoring: Product
    attend: int
    blending: Product
    transposers: dict[int, int]

    def schedule(
        self,
        table: Table,
        epilogue: Arguments,
        out: Array,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
    ) -> None:
        (batch, queries, heads, width), keys, depth = out.shape, v.shape[1], q.shape[3]
        q = spread(q, (batch, queries, heads, depth)).swapaxes(1, 2)
        k = spread(k, (len(k), keys, *k.shape[2:])).transpose(0, 2, 3, 1)
        k, v = (
            self.scoring.pack(table, k, self.transposers),
            self.blending.pack(table, v.swapaxes(1, 2), {}),
        )
        k, v = (spread(x, (batch, heads, *x.shape[2:])) for x in (k, v))
        step = k.shape[2] * self.scoring.width  # Whole panels are scored, and the surplus ignored.
        step += 16 * (step % 256 == 0)
        most = even_size(
            queries, max(_NEAR_BYTES // (4 * step + 4), 4 * self.scoring.rows), self.scoring.rows
        )
        scores = address_of(table.scratch(FLOAT, most, step))
        weighing = {"x": scores, "x_step": step, "size": keys, "origin": 0, "out_step": 0}
        weighing["scale"] = bits_of(self.head.scale, FLOAT)
        if mask is not None:
            if mask.shape[-1:] != (keys,):
                mask = dense_copy(table, spread(mask, (*mask.shape[:-1], keys)))
            mask = spread(mask, (batch, heads, queries, keys))
        for starts, _ in table.tiles((batch, heads), 1):
            keyed, valued = (address_of(x) + offset(starts, x.strides) for x in (k, v))
            for row, rows in table.blocks(queries, most):
                block = {"a": address_of(q) + offset([*starts, row], q.strides), "depth": depth}
                block |= {
                    "offsets": table.hold(grid_offsets((most,), q.strides[2:3])),
                    "rows": rows,
                }
                block |= {"out": scores, "origin": 0, "out_step": step}
                columns = k.shape[2] * self.scoring.width
                self.scoring.multiply(table, block, keyed, 4 * depth * self.scoring.width, columns)
                if mask is not None:
                    weighing["mask"] = address_of(mask) + offset([*starts, row], mask.strides)
                    weighing["mask_step"] = mask.strides[2] // 4
                table.call(self.attend, 2 * rows * (keys + 32), weighing | {"outer": rows})
                block |= {
                    "a": scores,
                    "offsets": table.hold(grid_offsets((most,), (4 * step,))),
                    "depth": keys,
                }
                block |= epilogue | {"out_step": heads * width}
                block["origin"] = ((starts[0] * queries + row) * heads + starts[1]) * width
                self.blending.multiply(table, block, valued, 4 * keys * self.blending.width, width)
