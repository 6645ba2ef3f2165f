"""A formula as a step of its own, with any broadcasting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Native, register
from trilane.workers.compute.native.steps.copies import dense_copy
from trilane.workers.compute.native.steps.strides import coalesced, offset, spread
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.shapes import Shape, TensorMeta, broadcast

_WIDEST_SPAN = 64


@register
class Map(Native, kw_only=True):
    """The step of a formula that has no head.

    The last ``inner`` axes of the result are one row, along which the kernel's vectors run. Along a
    row, a "full" operand has every element and a "scalar" has one.
    """

    inner: int
    kernel: int

    def unchecked_shapes(self, operands: Sequence[TensorMeta | None]) -> list[Shape]:
        ones = (1,) * len(self.assumed[-1] or ())  # A constant in the formula may have added axes.
        return [broadcast(ones, *(operand.shape for operand in operands if operand))]

    def record(self, table: Table, out: Array, *operands: Any) -> None:
        outer = out.shape[: out.ndim - self.inner]
        row, tensors = out.shape[len(outer) :], {"out": (out, True)}
        for (name, kind), x in zip(self.formula.tensors, operands, strict=True):
            x = x.reshape((1,) * (out.ndim - x.ndim) + x.shape)
            # The two differ if a dynamic size turned out to be 1.
            if kind == "full" and x.shape[len(outer) :] != row:
                x = dense_copy(table, spread(x, x.shape[: len(outer)] + row))
            tensors[name] = spread(x, out.shape), kind == "full"
        strides = (x.strides[: len(outer)] for x, _ in tensors.values())
        axes = coalesced(outer, *strides) or [[1] + [0] * len(tensors)]
        shape, *by_tensor = zip(*axes, strict=True)
        length, each = math.prod(row), self.formula.cost + 2 * len(tensors)
        with table.shared(math.prod(shape) * (length + 8) * each // 8) as limit:
            most = max(4 * limit // each // _WIDEST_SPAN, 1) * _WIDEST_SPAN
            for starts, _ in table.tiles(shape[:-1], 1):
                for first, rows in table.blocks(shape[-1], max(most // (length + 8), 1)):
                    for column, columns in table.blocks(length, most):
                        arguments = self.formula.constants | {"rows": rows, "columns": columns}
                        for (name, (x, full)), steps in zip(
                            tensors.items(), by_tensor, strict=True
                        ):
                            start = offset([*starts, first], steps) + column * x.itemsize * full
                            arguments[name] = address_of(x) + start
                            arguments[f"{name}_step"] = steps[-1] // x.itemsize
                        table.call(self.kernel, rows * (columns + 8) * each // 8, **arguments)
