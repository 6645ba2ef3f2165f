"""Padding, and cropping."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import Operand, Operator, register, sizes
from trilane.workers.compute.ops.windows import copy_padded
from trilane.workers.compute.shapes import Dim, OperandError, Shape, Tensor, resolve_axes
from trilane.workers.compute.workspace import Workspace


@register
class Pad(Operator):
    """``pads`` lists what goes before each axis, then what goes after. A negative amount crops."""

    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant"

    operands = (
        Operand("x"),
        sizes("pads"),
        Operand("value", optional=True),
        sizes("axes", optional=True),
    )

    def shape(self, x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None) -> Shape:
        if value:
            value.number()
        result = []
        for size, (before, after) in zip(x.shape, _amounts(x.rank, pads, axes), strict=True):
            result.append(size if before == after == 0 else size + before + after)
            if isinstance(size, int) and isinstance(before, int) and isinstance(after, int):
                kept = size + min(before, 0) + min(after, 0)
                if self.mode != "constant" and kept < (max(before, after) > 0):
                    raise OperandError(f"cannot pad an axis of size {size} by {before} and {after}")
        return tuple(result)

    def run(
        self,
        work: Workspace,
        out: Array,
        x: Array,
        pads: Array,
        value: Array | None,
        axes: Array | None,
    ) -> None:
        amounts = np.array(_amounts(x.ndim, Tensor.of(pads), Tensor.of(axes)), int).reshape(-1, 2)
        if self.mode == "constant" or not x.ndim:
            filling = 0 if value is None else value.item()
            copy_padded(out[None], x[None], -amounts[:, 0], filling)
            return
        cropped = zip(x.shape, (-amounts).clip(0), strict=True)
        kept = x[tuple(slice(before, size - after) for size, (before, after) in cropped)]
        np.copyto(out, np.pad(kept, amounts.clip(0), self.mode))


def _amounts(rank: int, pads: Tensor, axes: Tensor | None) -> list[tuple[Dim, Dim]]:
    chosen, listed = resolve_axes(axes.ints() if axes else range(rank), rank), pads.dims()
    if len(listed) != 2 * len(chosen):
        raise OperandError(f"needs {2 * len(chosen)} amounts of padding, got {len(listed)}")
    by_axis = dict(zip(chosen, zip(listed, listed[len(chosen) :], strict=False), strict=True))
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]
