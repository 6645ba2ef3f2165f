"""Pools, channels last. A box is separable, so they reduce one axis at a time."""

from __future__ import annotations

import math
from itertools import product
from typing import Any, ClassVar, Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import INTEGERS, WIDE_FLOATS, limits_of, register
from trilane.workers.compute.ops.matmul import even_slices
from trilane.workers.compute.ops.windows import Axis, Extent, Windowed
from trilane.workers.compute.shapes import Shape, Tensor
from trilane.workers.compute.workspace import Workspace, shaped

_BAND_ELEMENTS = 1 << 16


class Pool(Windowed, kw_only=True):
    kernel_shape: tuple[Extent, ...]
    ceil_mode: Literal[0, 1] = 0

    combine: ClassVar[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(pad >= taps for pad, taps in zip(self.pads, self.kernel_shape * 2, strict=False)):
            raise ValueError("pads as large as the kernel")

    def rounds_up(self) -> bool:
        return bool(self.ceil_mode)

    def shape(self, x: Tensor) -> Shape:
        spatial = self.spatial_shape(x.shape, self.kernel_shape)
        return (x.shape[0], *spatial, x.shape[-1])

    def pool(self, work: Workspace, out: Array, x: Array, neutral: float) -> None:
        axes = self.axes(x.shape, self.kernel_shape)
        bands = even_slices(out.shape[1], _BAND_ELEMENTS // math.prod(x.shape[2:]))
        partial = [(bands[0].stop, *out.shape[2:i], *x.shape[i:]) for i in range(2, x.ndim - 1)]
        scratch = work.scratch(x.dtype, *map(math.prod, partial))
        between = [shaped(flat, *shape) for flat, shape in zip(scratch, partial, strict=True)]
        for image, band in product(range(len(x)), bands):
            work.checkpoint()
            result = out[image, band]
            stages = [x[image], *(stage[: len(result)] for stage in between), result]
            first = axes[0]._replace(before=axes[0].before - band.start * axes[0].stride)
            for index, axis in enumerate([first, *axes[1:]]):
                source, target = (stage.swapaxes(0, index) for stage in stages[index : index + 2])
                self._slide(target, source, axis, neutral)

    def _slide(self, out: Array, x: Array, axis: Axis, neutral: float) -> None:
        """Pool along the first axis: each tap goes into the outputs for which it is no padding."""
        taps = []
        for tap in range(axis.taps):
            offset = tap * axis.dilation - axis.before
            first = max(-(offset // axis.stride), 0)
            taken = x[first * axis.stride + offset :: axis.stride][: max(len(out) - first, 0)]
            taps.append((out[first : first + len(taken)], taken))
        taps.sort(key=lambda tap: len(tap[1]))
        if len(taps) > 1 and len(taps[-2][1]) == len(out):
            self.combine(taps.pop()[1], taps.pop()[1], out=out)
        else:
            out.fill(neutral)
        for target, taken in taps:
            self.combine(target, taken, out=target)


@register
class MaxPool(Pool, kw_only=True):
    types = WIDE_FLOATS | INTEGERS
    combine = np.maximum

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        self.pool(work, out, x, limits_of(x.dtype)[0])


@register
class SumPool(Pool, kw_only=True):
    types = WIDE_FLOATS
    in_onnx = False
    combine = np.add

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        self.pool(work, out, x, 0)


@register
class AveragePool(Pool, kw_only=True):
    count_include_pad: Literal[0, 1] = 0

    types = WIDE_FLOATS
    combine = np.add

    def __post_init__(self) -> None:
        super().__post_init__()
        # onnxruntime and the specification's own cases divide an overhanging window differently.
        if self.ceil_mode and self.count_include_pad and max(self.dilations, default=1) > 1:
            raise ValueError("dilations with ceil_mode and count_include_pad")

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        self.pool(work, out, x, 0)
        for index, axis in enumerate(self.axes(x.shape, self.kernel_shape), 1):
            along = np.moveaxis(out, index, -1)
            along /= self._counts(axis, x.shape[index]).astype(x.dtype)

    def _counts(self, axis: Axis, size: int) -> Array:
        """How many taps each output averages. A window that only meets padding gives 0."""
        low, high = (-axis.before, size + axis.after) if self.count_include_pad else (0, size)
        starts = np.arange(axis.outputs) * axis.stride - axis.before
        first = np.maximum(-((starts - low) // axis.dilation), 0)
        last = np.minimum(-((starts - high) // axis.dilation), axis.taps)
        counts: Array = np.maximum(last - first, 1)
        return counts
