"""Operators that copy a tensor, and write updates to the places that indices name."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import INDICES, Operand, Operator, register
from trilane.workers.compute.ops.structure.indexing import (
    check_elements,
    element_places,
    selected_rows,
    selected_shape,
)
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    TensorMeta,
    check_same,
    resolve_axis,
    with_dim,
)
from trilane.workers.compute.workspace import DType, Workspace

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Scattering(Operator):
    """The base of the scatters. Without a reduction, the last update of a place wins."""

    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"

    operands = (Operand("x"), Operand("indices", INDICES), Operand("updates"))

    def dtype(self, shared: DType) -> DType:
        if self.reduction == "mean" and shared.kind == "b":
            raise NotSupportedError("the mean of truth values")
        return shared

    def update(self, out: Array, places: Array, updates: Array) -> None:
        """Combine a list of updates with the elements of the flat ``out`` that they are for."""
        if self.reduction == "none":
            out[places] = updates
        elif self.reduction != "mean":
            _REDUCTIONS[self.reduction].at(out, places, updates)
        else:
            touched, which, counts = np.unique(places, return_inverse=True, return_counts=True)
            # Python's own integers cannot overflow.
            wide, mean = (
                (np.float64, np.divide) if out.dtype.kind == "f" else (object, np.floor_divide)
            )
            sums = out[touched].astype(wide)
            np.add.at(sums, which, updates.astype(wide))
            out[touched] = mean(sums, counts + 1)


@register
class ScatterElements(Scattering):
    axis: int = 0

    def shape(self, x: TensorMeta, indices: TensorMeta, updates: TensorMeta) -> Shape:
        check_elements(x, indices, self.axis)
        check_same(updates.shape, indices.shape, "tensor of updates")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, indices: Array, updates: Array) -> None:
        np.copyto(out, x)
        places = element_places(x.shape, indices, self.axis)
        self.update(out.ravel(), places.ravel(), updates.ravel())


@register
class ScatterND(Scattering):
    def shape(self, x: TensorMeta, indices: TensorMeta, updates: TensorMeta) -> Shape:
        check_same(updates.shape, selected_shape(x, indices), "tensor of updates")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, indices: Array, updates: Array) -> None:
        np.copyto(out, x)
        matrix, rows = selected_rows(out, indices)
        width = matrix.shape[1]
        if self.reduction == "none" and width > 1:
            matrix[rows] = updates.reshape(-1, width)
        else:
            places = rows[:, None] * width + np.arange(width)
            self.update(out.ravel(), places.ravel(), updates.ravel())


@register
class TensorScatter(Operator):
    """Writes a run of entries into a cache, from a start that each item of the batch has."""

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    operands = (Operand("cache"), Operand("update"), Operand("starts", INDICES, optional=True))

    def shape(self, cache: TensorMeta, update: TensorMeta, starts: TensorMeta | None) -> Shape:
        axis = resolve_axis(self.axis, cache.rank)
        room, count = cache.shape[axis], update.shape[resolve_axis(axis, update.rank)]
        if axis == 0 or (isinstance(room, int) and isinstance(count, int) and count > room):
            raise OperandError(f"cannot put {update.shape} into axis {axis} of {cache.shape}")
        check_same(update.shape, with_dim(cache.shape, axis, count), "tensor of updates")
        if starts:
            check_same(starts.shape, cache.shape[:1], "list of starts")
        return cache.shape

    def run(
        self, work: Workspace, out: Array, cache: Array, update: Array, starts: Array | None
    ) -> None:
        np.copyto(out, cache)
        out, update = out.swapaxes(1, self.axis), update.swapaxes(1, self.axis)
        room, count = out.shape[1], update.shape[1]
        first = np.zeros((1, 1), np.intp) if starts is None else starts[:, None]
        if first.min() < 0 or (self.mode == "linear" and first.max() > room - count):
            raise OperandError(f"has starts that put {count} entries outside a cache of {room}")
        out[np.arange(len(out))[:, None], (first % room + np.arange(count)) % room] = update
