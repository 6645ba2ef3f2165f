"""Operators that copy elements to other places, and those that make tensors from shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.limits import MAX_NODES
from trilane.workers.compute.ops.base import (
    INDICES,
    Copying,
    CopyPairs,
    Operand,
    Operator,
    register,
    sizes,
)
from trilane.workers.compute.shapes import (
    OperandError,
    TensorMeta,
    Unknown,
    broadcast,
    differ,
    is_static,
    product,
    resolve_axes,
    resolve_axis,
    with_dim,
)
from trilane.workers.compute.workspace import DType, Workspace

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@register
class Shape(Operator):
    start: int = 0
    end: int | None = None

    reads_data = False
    result_type = np.dtype(np.int64)

    def shape(self, x: TensorMeta) -> shapes.Shape:
        return (len(x.shape[self.start : self.end]),)

    def run(self, work: Workspace, out: Array, x: TensorMeta) -> None:
        out[:] = x.shape[self.start : self.end]


@register
class Size(Operator):
    reads_data = False
    result_type = np.dtype(np.int64)

    def shape(self, x: TensorMeta) -> shapes.Shape:
        return ()

    def run(self, work: Workspace, out: Array, x: TensorMeta) -> None:
        out[()] = product(x.shape)


@register
class Tile(Copying):
    operands = (Operand("x"), sizes("repeats"))
    only_moves = True

    def shape(self, x: TensorMeta, repeats: TensorMeta) -> shapes.Shape:
        counts = repeats.dims()
        if len(counts) != x.rank or any(isinstance(n, int) and n < 0 for n in counts):
            raise OperandError(f"cannot repeat shape {x.shape} by {counts}")
        return tuple(dim if n == 1 else dim * n for dim, n in zip(x.shape, counts, strict=True))

    def copies(self, out: Array, x: Array, repeats: Array) -> CopyPairs:
        split = [n for pair in zip(repeats.reshape(-1), x.shape, strict=True) for n in pair]
        yield out.reshape(split), np.expand_dims(x, tuple(range(0, len(split), 2)))


@register
class Trilu(Operator):
    upper: Literal[0, 1] = 1

    operands = (Operand("x"), Operand("k", INDICES, optional=True))

    def shape(self, x: TensorMeta, k: TensorMeta | None) -> shapes.Shape:
        if x.rank < 2:
            raise OperandError(f"needs a matrix, got shape {x.shape}")
        if k:
            k.number()
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, k: Array | None) -> None:
        (rows, columns), bits = x.shape[-2:], np.dtype(f"i{x.itemsize}")
        diagonals, last = np.arange(1 - rows, columns), 0 if k is None else k.item()
        kept = -(diagonals >= last if self.upper else diagonals <= last).astype(bits)
        # Each row of the mask is the row above, moved along by one.
        mask = np.ndarray(
            (rows, columns), bits, kept, (rows - 1) * x.itemsize, (-x.itemsize, x.itemsize)
        )
        np.bitwise_and(x.view(bits), mask, out.view(bits))


@register
class Expand(Copying):
    operands = (Operand("x"), sizes("shape"))
    only_moves = True

    def shape(self, x: TensorMeta, shape: TensorMeta) -> shapes.Shape:
        return broadcast(x.shape, shape.dims())

    def is_view(self, x: shapes.Shape, result: shapes.Shape) -> bool:
        return x == result

    def copies(self, out: Array, x: Array, shape: Array) -> CopyPairs:
        yield out, x


@register
class Transpose(Copying):
    perm: tuple[int, ...] | None = None

    only_moves = True

    def order(self, rank: int) -> tuple[int, ...]:
        return tuple(reversed(range(rank))) if self.perm is None else self.perm

    def shape(self, x: TensorMeta) -> shapes.Shape:
        order = self.order(x.rank)
        if sorted(order) != list(range(x.rank)):
            raise OperandError(f"cannot put the axes of shape {x.shape} in the order {order}")
        return tuple(x.shape[axis] for axis in order)

    def is_view(self, x: shapes.Shape, result: shapes.Shape) -> bool:
        moved = [axis for axis in self.order(len(x)) if x[axis] != 1]
        return moved == sorted(moved)

    def copies(self, out: Array, x: Array) -> CopyPairs:
        yield out, x.transpose(self.perm)


@register
class Concat(Copying):
    axis: int

    variadic = True
    only_moves = True

    def shape(self, *parts: TensorMeta) -> shapes.Shape:
        """A part that has no length along the axis may have any other sizes, as in onnxruntime."""
        axis = resolve_axis(self.axis, parts[0].rank)
        if len(ranks := {part.rank for part in parts}) > 1:
            raise OperandError(f"cannot join tensors of the ranks {sorted(ranks)}")
        long = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        first = next((part for part in long if 0 not in part.shape), long[0])
        result = with_dim(first.shape, axis, 0)
        for part in long:
            across = with_dim(part.shape, axis, 0)
            if not any(map(differ, result, across)):
                pairs = zip(result, across, strict=True)
                result = tuple(new if isinstance(new, int) else old for old, new in pairs)
            elif 0 not in first.shape:
                raise OperandError(f"cannot join {first.shape} and {part.shape} on axis {axis}")
        return with_dim(result, axis, reduce(operator.add, (part.shape[axis] for part in parts)))

    def copies(self, out: Array, *arrays: Array) -> CopyPairs:
        parts = [part for part in arrays if part.size]
        yield from zip(_cut_like(out, parts, self.axis), parts, strict=True)


@register
class Split(Copying):
    num_outputs: Annotated[int, Meta(ge=1, le=MAX_NODES)]
    axis: int = 0
    equal: bool = False
    """Whether the parts must all be equal. Otherwise, without sizes, the last may be smaller."""

    operands = (Operand("x"), sizes("split", optional=True))

    def dtype(self, shared: DType) -> list[DType]:
        return [shared] * self.num_outputs

    def shape(self, x: TensorMeta, split: TensorMeta | None) -> list[shapes.Shape]:
        axis = resolve_axis(self.axis, x.rank)
        total, count = x.shape[axis], self.num_outputs
        each = (total + count - 1) // count
        parts = (split and split.dims()) or (*[each] * (count - 1), total - each * (count - 1))
        if len(parts) != count or differ(each * count if self.equal else sum(parts), total):
            raise OperandError(f"cannot split {total} into {count} parts of sizes {parts}")
        return [with_dim(x.shape, axis, part) for part in parts]

    def copies(self, *arrays: Array) -> CopyPairs:
        *outs, x, _ = arrays
        yield from zip(outs, _cut_like(x, outs, self.axis), strict=True)


def _cut_like(whole: Array, parts: Sequence[Array], axis: int) -> list[Array]:
    return np.split(whole, list(accumulate(part.shape[axis] for part in parts[:-1])), axis)


def _clamp(start: int, end: int, step: int, size: int) -> slice:
    """Make a Python slice. ONNX differs on a backward one that starts before the first element."""
    if step == 0:
        raise OperandError("cannot slice with a step of 0")
    return slice(max(start, -size), end, step)


@register
class Slice(Copying):
    open_ended: bool = False
    """Whether the largest int32 or int64 as an end means "to the end" when going backwards too."""

    operands = (
        Operand("x"),
        sizes("starts"),
        sizes("ends"),
        sizes("axes", optional=True),
        sizes("steps", optional=True),
    )
    only_moves = True

    def shape(self, x: TensorMeta, *lists: TensorMeta | None) -> shapes.Shape:
        result = list(x.shape)
        for axis, bounds in self._bounds(x.rank, *lists).items():
            known = (*bounds, x.shape[axis])
            result[axis] = len(range(known[3])[_clamp(*known)]) if is_static(known) else Unknown()
        return tuple(result)

    def copies(self, out: Array, x: Array, *arrays: Array | None) -> CopyPairs:
        lists = [TensorMeta.of(array) for array in arrays]
        index = [slice(None)] * x.ndim
        for axis, bounds in self._bounds(x.ndim, *lists).items():
            assert is_static(bounds)
            index[axis] = _clamp(bounds[0], bounds[1], bounds[2], x.shape[axis])
        yield out, x[tuple(index) or ...]

    def _bounds(self, rank: int, *lists: TensorMeta | None) -> dict[int, shapes.Shape]:
        """Map each sliced axis to its start, end and step."""
        starts, ends, axes, steps = lists
        assert starts
        assert ends
        count = len(starts.dims())
        chosen = resolve_axes(axes.ints() if axes else range(count), rank)
        strides = steps.dims() if steps else (1,) * count
        if {len(ends.dims()), len(chosen), len(strides)} != {count}:
            raise OperandError("needs starts, ends, axes and steps of one length")
        stops = (
            -(2**63)
            if self.open_ended and end in _OPEN_ENDS and isinstance(step, int) and step < 0
            else end
            for end, step in zip(ends.dims(), strides, strict=True)
        )
        return dict(zip(chosen, zip(starts.dims(), stops, strides, strict=True), strict=True))
