"""Pools, channels last. Their windows are separable, so they reduce one axis at a time."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import INTEGERS, WIDE_FLOATS, limits_of, register
from trilane.workers.compute.ops.layers.windows import Axis, Windowed, WindowSize
from trilane.workers.compute.shapes import Shape, TensorMeta
from trilane.workers.compute.workspace import Workspace


class Pool(Windowed, kw_only=True):
    """The base of the pools. ``combine`` is the numpy function that merges two taps.

    In onnxruntime a window may be larger than the image. It gives one output if the excess is less
    than the stride, and none up to twice the stride. Its ``SAME`` pads as if without dilation.
    """

    kernel_shape: tuple[WindowSize, ...]
    ceil_mode: Literal[0, 1] = 0

    combine: ClassVar[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(pad >= taps for pad, taps in zip(self.pads, self.kernel_shape * 2, strict=False)):
            raise ValueError("pads as large as the kernel")

    def rounds_up(self, room: int) -> bool:
        return bool(self.ceil_mode) or (self.as_onnxruntime and room < 0)

    def fewest_outputs(self) -> int:
        return int(not self.as_onnxruntime)

    def same_padding(self, spare: int, taps: int, dilation: int) -> int:
        return taps - spare if self.as_onnxruntime else super().same_padding(spare, taps, dilation)

    def shape(self, x: TensorMeta) -> Shape:
        spatial = self.spatial_shape(x.shape, self.kernel_shape)
        return (x.shape[0], *spatial, x.shape[-1])

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        neutral = limits_of(x.dtype)[0] if self.combine is np.maximum else 0
        for index, axis in enumerate(self.axes(x.shape, self.kernel_shape), 1):
            along = x.swapaxes(0, index)
            pooled = np.full((axis.outputs, *along.shape[1:]), neutral, x.dtype)
            for tap in range(axis.taps):
                work.checkpoint()
                results, inputs = axis.meeting(tap, len(along))
                self.combine(pooled[results], along[inputs], out=pooled[results])
            x = pooled.swapaxes(0, index)
        np.copyto(out, x)


@register
class MaxPool(Pool, kw_only=True):
    types = WIDE_FLOATS | INTEGERS
    combine = np.maximum


@register
class SumPool(Pool, kw_only=True):
    types = WIDE_FLOATS
    in_onnx = False
    combine = np.add


@register
class AveragePool(Pool, kw_only=True):
    count_include_pad: Literal[0, 1] = 0

    types = WIDE_FLOATS
    combine = np.add

    def __post_init__(self) -> None:
        super().__post_init__()
        # onnxruntime and the specification's own cases give different results for these.
        overhangs = self.ceil_mode and self.count_include_pad
        if max(self.dilations, default=1) > 1 and (overhangs or "SAME" in self.auto_pad):
            raise ValueError("dilations with SAME, or with ceil_mode and count_include_pad")

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        super().run(work, out, x)
        for index, axis in enumerate(self.axes(x.shape, self.kernel_shape), 1):
            along = np.moveaxis(out, index, -1)
            along /= self.counts(axis, x.shape[index]).astype(x.dtype)

    def counts(self, axis: Axis, size: int) -> Array:
        """Count the taps that each output averages.

        The count is at least 1, so a window that meets only padding averages to 0.
        """
        low, high = (-axis.before, size + axis.after) if self.count_include_pad else (0, size)
        starts = np.arange(axis.outputs) * axis.stride - axis.before
        first = np.maximum(-((starts - low) // axis.dilation), 0)
        last = np.minimum(-((starts - high) // axis.dilation), axis.taps)
        counts: Array = np.maximum(last - first, 1)
        return counts
