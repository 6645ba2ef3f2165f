"""Operators that change a tensor's shape and leave its bytes. They cost nothing in a plan."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import Operand, Operator, register, sizes
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, product
from trilane.workers.compute.workspace import Workspace


class View(Operator):
    """An operator whose result is the bytes of its first operand, in another shape."""

    only_moves = True

    def is_view(self, x: Shape, result: Shape) -> bool:
        return True

    def run(self, work: Workspace, out: Array, x: Array, *others: Any, **_: Any) -> None:
        np.copyto(out, x.reshape(out.shape))


@register
class Identity(View):
    def shape(self, x: TensorMeta) -> Shape:
        return x.shape


@register
class Reshape(View):
    allowzero: Literal[0, 1] = 0

    operands = (Operand("x"), sizes("shape"))

    def shape(self, x: TensorMeta, shape: TensorMeta) -> Shape:
        wanted = shape.dims()
        kept = [axis for axis, dim in enumerate(wanted) if self._keeps(x, axis, dim)]
        # A size that only a run will tell may turn out to be 0 or -1, which mean something else.
        result = [dim if isinstance(dim, int) else shapes.Unknown() for dim in wanted]
        for axis in kept:
            result[axis] = x.shape[axis]
        if -1 in wanted:
            # Leaving the kept axes out of the division makes it work for empty and unknown ones.
            free = wanted.index(-1)
            have = [dim for axis, dim in enumerate(x.shape) if axis not in kept]
            used = product(dim for axis, dim in enumerate(result) if axis not in (free, *kept))
            result[free] = _quotient(have, used) if used != 0 else -1
        invalid = any(isinstance(dim, int) and dim < 0 for dim in result)
        if invalid or shapes.differ(product(result), product(x.shape)):
            raise OperandError(f"cannot reshape {x.shape} to {wanted}")
        return tuple(result)

    def _keeps(self, x: TensorMeta, axis: int, dim: shapes.Dim) -> bool:
        """Whether a wanted size is known to be the one that ``x`` has on the same axis."""
        if dim == 0 and not self.allowzero:
            if axis >= x.rank:
                raise OperandError(f"cannot keep axis {axis} of shape {x.shape}")
            return True
        return axis < x.rank and dim == x.shape[axis]


def _quotient(factors: list[shapes.Dim], divisor: shapes.Dim) -> shapes.Dim:
    """Divide a product. If all its factors cancel but one that is unknown, return that one."""
    unknown = [dim for dim in factors if not isinstance(dim, int)]
    if len(unknown) == 1 and product(dim for dim in factors if isinstance(dim, int)) == divisor:
        return unknown[0]
    return product(factors) // divisor


@register
class Flatten(View):
    axis: int = 1

    def shape(self, x: TensorMeta) -> Shape:
        axis = x.rank if self.axis == x.rank else shapes.resolve_axis(self.axis, x.rank)
        return product(x.shape[:axis]), product(x.shape[axis:])


@register
class Squeeze(View):
    operands = (Operand("x"), sizes("axes", optional=True))

    def shape(self, x: TensorMeta, axes: TensorMeta | None) -> Shape:
        if axes is None or not axes.ints():
            if not shapes.is_static(x.shape):
                raise shapes.UndecidedError
            return tuple(dim for dim in x.shape if dim != 1)
        dropped = shapes.axis_set(axes.ints(), x.rank)
        if any(shapes.differ(x.shape[axis], 1) for axis in dropped):
            raise OperandError(f"needs size 1 on axes {dropped}, got shape {x.shape}")
        return tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped)


@register
class Unsqueeze(View):
    operands = (Operand("x"), sizes("axes"))

    def shape(self, x: TensorMeta, axes: TensorMeta) -> Shape:
        added = axes.ints()
        result = list(x.shape)
        for axis in sorted(shapes.resolve_axes(added, x.rank + len(added))):
            result.insert(axis, 1)
        return tuple(result)
