"""Operators that read or write the elements that indices name."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import INDICES, Operand, Operator, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta
from trilane.workers.compute.workspace import DType, Workspace


def _check_range(indices: Array, size: int, *, from_end: bool = True) -> None:
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not (-size if from_end else 0) <= index < size:
            raise OperandError(f"got index {index}, out of range for {size} entries")


@register
class Gather(Operator):
    axis: int = 0

    operands = (Operand("x"), Operand("indices", INDICES))
    only_moves = True
    from_end: ClassVar[bool] = True
    """Whether a negative index counts from the end."""

    def shape(self, x: TensorMeta, indices: TensorMeta) -> Shape:
        axis = shapes.resolve_axis(self.axis, x.rank)
        return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def check(self, x: Array, indices: Array) -> None:
        """Raise if an index is out of range. The native step calls it to explain a failure."""
        _check_range(indices, x.shape[self.axis], from_end=self.from_end)

    def run(self, work: Workspace, out: Array, x: Array, indices: Array) -> None:
        self.check(x, indices)
        x.take(
            indices, self.axis, out, "wrap"
        )  # numpy's checking mode would make a temporary copy.


@register
class Lookup(Gather):
    """``Gather``, for which a negative index is a mistake."""

    in_onnx = False
    from_end = False


@register
class FindKeys(Operator):
    """Gives the place of each wanted key in a sorted list, or else 0, and whether it is there."""

    operands = (Operand("wanted"), Operand("keys"))
    types = INDICES
    in_onnx = False

    def dtype(self, shared: DType) -> list[DType]:
        return [np.dtype(np.int64), np.dtype(bool)]

    def shape(self, wanted: TensorMeta, keys: TensorMeta) -> list[Shape]:
        if keys.rank != 1 or keys.shape == (0,):
            raise OperandError(f"needs a list of keys, got shape {keys.shape}")
        if keys.data is not None and not keys.data.dtype.hasobject:
            self._check_sorted(keys.data)
        return [wanted.shape] * 2

    def run(self, work: Workspace, places: Array, hits: Array, wanted: Array, keys: Array) -> None:
        self._check_sorted(keys)
        np.minimum(keys.searchsorted(wanted), len(keys) - 1, out=places)
        np.equal(keys[places], wanted, out=hits)
        places *= hits

    @staticmethod
    def _check_sorted(keys: Array) -> None:
        if (keys[1:] <= keys[:-1]).any():
            raise OperandError("needs distinct keys in ascending order")


@register
class GatherElements(Operator):
    axis: int = 0

    operands = (Operand("x"), Operand("indices", INDICES))

    def shape(self, x: TensorMeta, indices: TensorMeta) -> Shape:
        axis = shapes.resolve_axis(self.axis, x.rank)
        beyond = (
            other != axis and isinstance(size, int) and isinstance(count, int) and count > size
            for other, (size, count) in enumerate(zip(x.shape, indices.shape, strict=False))
        )
        if x.rank != indices.rank or any(beyond):
            raise OperandError(f"cannot index shape {x.shape} with shape {indices.shape}")
        return indices.shape

    def run(self, work: Workspace, out: Array, x: Array, indices: Array) -> None:
        _check_range(indices, x.shape[self.axis])
        covered = [slice(count) for count in indices.shape]
        covered[self.axis] = slice(None)
        np.copyto(out, np.take_along_axis(x[tuple(covered)], indices, self.axis))


def _selected_shape(x: TensorMeta, indices: TensorMeta, batch: int = 0) -> Shape:
    """Return the shape that the coordinates in the last axis of ``indices`` select from ``x``.

    They start after the ``batch`` axes.
    """
    depth = indices.shape[-1] if indices.rank else 0
    if not isinstance(depth, int):
        raise shapes.UndecidedError
    if batch >= indices.rank or not 1 <= depth <= x.rank - batch:
        raise OperandError(f"cannot index shape {x.shape} with shape {indices.shape}")
    shapes.check_same(indices.shape[:batch], x.shape[:batch], "batch of indices")
    return (*indices.shape[:-1], *x.shape[batch + depth :])


def _coordinates(indices: Array, sizes: tuple[int, ...]) -> tuple[Array, ...]:
    columns = tuple(np.moveaxis(indices, -1, 0))
    for column, size in zip(columns, sizes, strict=False):
        _check_range(column, size)
    return columns


@register
class GatherND(Operator):
    batch_dims: Annotated[int, Meta(ge=0)] = 0

    operands = (Operand("x"), Operand("indices", INDICES))

    def shape(self, x: TensorMeta, indices: TensorMeta) -> Shape:
        return _selected_shape(x, indices, self.batch_dims)

    def run(self, work: Workspace, out: Array, x: Array, indices: Array) -> None:
        items, inner = math.prod(x.shape[: self.batch_dims]), x.shape[self.batch_dims :]
        coordinates = _coordinates(indices.reshape(items, -1, indices.shape[-1]), inner)
        selected = x.reshape(items, *inner)[np.arange(items)[:, None], *coordinates]
        np.copyto(out, selected.reshape(out.shape))


@register
class ScatterND(Operator):
    reduction: Literal["none", "add", "mul", "max", "min"] = "none"

    operands = (Operand("x"), Operand("indices", INDICES), Operand("updates"))

    def shape(self, x: TensorMeta, indices: TensorMeta, updates: TensorMeta) -> Shape:
        shapes.check_same(updates.shape, _selected_shape(x, indices), "tensor of updates")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, indices: Array, updates: Array) -> None:
        np.copyto(out, x)
        coordinates = _coordinates(indices, x.shape)
        if self.reduction == "none":
            out[coordinates] = updates
        else:
            ufuncs = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
            ufuncs[self.reduction].at(out, coordinates, updates)
