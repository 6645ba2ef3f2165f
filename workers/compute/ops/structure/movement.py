"""Operators that copy elements to other places, and those that make tensors from shapes."""

from __future__ import annotations

from collections.abc import Sequence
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
        diagonal = 0 if k is None else min(max(k.item(), -x.shape[-2]), x.shape[-1])
        np.copyto(out, (np.triu if self.upper else np.tril)(x, diagonal))


@register
class Expand(Copying):
    operands = (Operand("x"), sizes("shape"))
    only_moves = True

    def shape(self, x: TensorMeta, shape: TensorMeta) -> shapes.Shape:
        return broadcast(x.shape, shape.dims())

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

    def copies(self, out: Array, x: Array) -> CopyPairs:
        yield out, x.transpose(self.perm)


@register
class Concat(Copying):
    axis: int

    variadic = True
    only_moves = True

    def shape(self, first: TensorMeta, *others: TensorMeta) -> shapes.Shape:
        axis = resolve_axis(self.axis, first.rank)
        result, total = with_dim(first.shape, axis, 0), first.shape[axis]
        for other in others:
            across = with_dim(other.shape, axis, 0)
            if other.rank != first.rank or any(map(differ, result, across)):
                raise OperandError(f"cannot join {first.shape} and {other.shape} on axis {axis}")
            pairs = zip(result, across, strict=True)
            result = tuple(new if isinstance(new, int) else old for old, new in pairs)
            total = total + other.shape[axis]
        return with_dim(result, axis, total)

    def copies(self, out: Array, *parts: Array) -> CopyPairs:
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
        parts = split.dims() if split else (*[each] * (count - 1), total - each * (count - 1))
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

    @staticmethod
    def _bounds(rank: int, *lists: TensorMeta | None) -> dict[int, shapes.Shape]:
        """Map each sliced axis to its start, end and step."""
        starts, ends, axes, steps = lists
        assert starts
        assert ends
        count = len(starts.dims())
        chosen = resolve_axes(axes.ints() if axes else range(count), rank)
        strides = steps.dims() if steps else (1,) * count
        if {len(ends.dims()), len(chosen), len(strides)} != {count}:
            raise OperandError("needs starts, ends, axes and steps of one length")
        return dict(zip(chosen, zip(starts.dims(), ends.dims(), strides, strict=True), strict=True))
