"""Operators that read the elements that indices name."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import BYTES, INDICES, NUMBERS, Operand, Operator, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta
from trilane.workers.compute.workspace import DType, Workspace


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
        shapes.check_range(indices, x.shape[self.axis], from_end=self.from_end)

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
class MapBytes(Operator):
    """Replaces each byte by its entry in a table of 256, counting a signed byte as unsigned."""

    operands = (Operand("x", BYTES), Operand("table"))
    types = BYTES
    in_onnx = False

    def shape(self, x: TensorMeta, table: TensorMeta) -> Shape:
        shapes.check_same(table.shape, (256,), "table")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, table: Array) -> None:
        table.take(x.view(np.uint8), None, out, "clip")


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


def _from_start(indices: Array, size: int) -> Array:
    """Check indices, and turn those that count from the end into ones that count from 0."""
    places = indices.astype(np.intp, copy=False)
    if places.size and places.view(np.uintp).max() >= size:  # As unsigned, negatives are huge.
        shapes.check_range(places, size)
        return places + (places < 0) * size
    return places


def check_elements(x: TensorMeta, indices: TensorMeta, axis: int) -> None:
    """Raise unless ``indices`` lies within ``x`` on every axis but the one that it indexes."""
    axis = shapes.resolve_axis(axis, x.rank)
    beyond = (
        other != axis and isinstance(size, int) and isinstance(count, int) and count > size
        for other, (size, count) in enumerate(zip(x.shape, indices.shape, strict=False))
    )
    if x.rank != indices.rank or any(beyond):
        raise OperandError(f"cannot index shape {x.shape} with shape {indices.shape}")


def element_places(shape: tuple[int, ...], indices: Array, axis: int) -> Array:
    """Return where in a flattened tensor the elements are that ``indices`` names along an axis."""
    steps = [math.prod(shape[other + 1 :]) for other in range(len(shape))]
    places, step = _from_start(indices, shape[axis]), steps.pop(axis)
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    del positions[axis]
    starts = sum(map(np.multiply, positions, steps))
    return np.add(places if step == 1 else places * step, starts)


@register
class GatherElements(Operator):
    axis: int = 0

    operands = (Operand("x"), Operand("indices", INDICES))

    def shape(self, x: TensorMeta, indices: TensorMeta) -> Shape:
        check_elements(x, indices, self.axis)
        return indices.shape

    def run(self, work: Workspace, out: Array, x: Array, indices: Array) -> None:
        x.take(element_places(x.shape, indices, self.axis), None, out, "clip")


def selected_shape(x: TensorMeta, indices: TensorMeta, batch: int = 0) -> Shape:
    """Return the shape that the coordinates in the last axis of ``indices`` select from ``x``.

    They start after the ``batch`` axes, whose items each take an equal share of them.
    """
    depth = indices.shape[-1] if indices.rank else 0
    if not isinstance(depth, int):
        raise shapes.UndecidedError
    if batch >= indices.rank or depth > x.rank - batch:
        raise OperandError(f"cannot index shape {x.shape} with shape {indices.shape}")
    items, count = shapes.product(x.shape[:batch]), shapes.product(indices.shape[:-1])
    result = (*indices.shape[:-1], *x.shape[batch + depth :])
    if shapes.differ(count // items * items if items else 0, count) and not shapes.may_be_empty(
        result
    ):
        raise OperandError(f"cannot share indices of shape {indices.shape} among {items} items")
    return result


def selected_rows(x: Array, indices: Array, batch: int = 0) -> tuple[Array, Array]:
    """View ``x`` as a matrix, and list the rows that the coordinates in ``indices`` name."""
    end = batch + indices.shape[-1]
    items = math.prod(x.shape[:batch])
    rows = np.arange(items).repeat(math.prod(indices.shape[:-1]) // items)
    for column, size in zip(np.moveaxis(indices, -1, 0), x.shape[batch:end], strict=True):
        rows *= size
        rows += _from_start(column.ravel(), size)
    return x.reshape(math.prod(x.shape[:end]), math.prod(x.shape[end:])), rows


@register
class GatherND(Operator):
    batch_dims: Annotated[int, Meta(ge=0)] = 0

    operands = (Operand("x"), Operand("indices", INDICES))

    def shape(self, x: TensorMeta, indices: TensorMeta) -> Shape:
        return selected_shape(x, indices, self.batch_dims)

    def run(self, work: Workspace, out: Array, x: Array, indices: Array) -> None:
        matrix, rows = selected_rows(x, indices, self.batch_dims)
        matrix.take(rows, 0, out.reshape(len(rows), -1), "clip")


@register
class OneHot(Operator):
    """Adds an axis of ``depth`` classes. ``values`` holds what is off, and then what is on."""

    axis: int = -1

    operands = (
        Operand("indices", NUMBERS),
        Operand("depth", NUMBERS, decides_shape=True),
        Operand("values"),
    )

    def shape(self, indices: TensorMeta, depth: TensorMeta, values: TensorMeta) -> Shape:
        axis, classes = shapes.resolve_axis(self.axis, indices.rank + 1), depth.number()
        shapes.check_same(values.shape, (2,), "list of values")
        if not isinstance(classes, shapes.Unknown):
            if not 0 <= classes < math.inf:
                raise OperandError(f"cannot have {classes} classes")
            classes = int(classes)
        return (*indices.shape[:axis], classes, *indices.shape[axis:])

    def run(self, work: Workspace, out: Array, indices: Array, depth: Array, values: Array) -> None:
        classes, inner = out.shape[self.axis], math.prod(out.shape[self.axis :][1:])
        wanted = np.trunc(indices.reshape(-1, inner), dtype=np.float64)
        rows, columns = ((wanted >= -classes) & (wanted < classes)).nonzero()
        hot = wanted[rows, columns].astype(np.intp)
        out.fill(values[0])
        out.reshape(-1, classes, inner)[rows, hot, columns] = values[1]


@register
class ReverseSequence(Operator):
    """Reverses the first elements of each sequence, as many as its length says."""

    batch_axis: int = 1
    time_axis: int = 0

    operands = (Operand("x"), Operand("lengths", INDICES))

    def shape(self, x: TensorMeta, lengths: TensorMeta) -> Shape:
        batch, _ = shapes.resolve_axes((self.batch_axis, self.time_axis), x.rank)
        shapes.check_same(lengths.shape, (x.shape[batch],), "list of lengths")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, lengths: Array) -> None:
        out, x = (np.moveaxis(a, (self.batch_axis, self.time_axis), (0, 1)) for a in (out, x))
        times, ends = np.arange(x.shape[1]), lengths[:, None]
        if ends.min() < 0 or ends.max() > len(times):
            raise OperandError(f"needs lengths from 0 to {len(times)}")
        out[...] = x[np.arange(len(x))[:, None], np.where(times < ends, ends - 1 - times, times)]
