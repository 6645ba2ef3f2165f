"""The geometry that convolutions and pools share. Tensors are (batch, *spatial, channels)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec import Meta

from trilane.workers.compute.limits import MAX_WINDOW
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.shapes import Dim, OperandError, Shape, Unknown

WindowSize: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
Padding: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_WINDOW)]


class Axis(NamedTuple):
    """How a window slides along one axis.

    A tap is one place of the window, and ``before`` and ``after`` are the padding.
    """

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    def span(self, outputs: int) -> int:
        """The length of padded input that this many outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def margins(self, size: int) -> tuple[int, int]:
        """How far the windows reach past the start of an input of this size, and past its end."""
        return self.before, max(self.span(self.outputs) - self.before - size, 0)

    def meeting(self, tap: int, size: int) -> tuple[slice, slice]:
        """The outputs for which a tap falls within an input of this size, and where it falls."""
        offset = tap * self.dilation - self.before
        first = max(-(offset // self.stride), 0)
        count = max(min(-((offset - size) // self.stride), self.outputs) - first, 0)
        start = first * self.stride + offset
        return slice(first, first + count), slice(start, start + count * self.stride, self.stride)


class Windowed(Operator, kw_only=True):
    """The base of convolutions and pools. An empty list stands for the default on every axis."""

    strides: tuple[WindowSize, ...] = ()
    dilations: tuple[WindowSize, ...] = ()
    pads: tuple[Padding, ...] = ()
    """The padding before each axis, and then the padding after each."""
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"
    as_onnxruntime: bool = False
    """Whether to follow onnxruntime where it departs from ONNX's specification and from TFLite.

    Its ``SAME`` padding is negative where a stride skips many elements. A convolution may have an
    empty input, if padding makes room. ``Pool`` and ``ConvTranspose`` have further differences.
    """

    foldable = False

    def __post_init__(self) -> None:
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise ValueError("both pads and auto_pad")

    def rounds_up(self, room: int) -> bool:
        """Whether a last window that overhangs the padded input still gives an output.

        ``room`` is how much longer that input is than the window.
        """
        return False

    def fewest_outputs(self) -> int:
        return 1

    def same_padding(self, spare: int, taps: int, dilation: int) -> int:
        """Return the sum of an axis's ``SAME`` pads, if the last window has so many elements."""
        total = (taps - 1) * dilation + 1 - spare
        return total + (total < 0) if self.as_onnxruntime else max(total, 0)

    def may_skip_start(self, kernel: Sequence[int]) -> bool:
        """Whether the padding before some axis can be negative."""
        gaps = (stride - taps for stride, taps in zip(self.strides, kernel, strict=False))
        return self.as_onnxruntime and self.auto_pad.startswith("SAME") and max((0, *gaps)) > 1

    def check_rank(self, x: Shape, rank: int, *others: Sequence[int]) -> None:
        lengths = {len(by_axis) or rank for by_axis in (self.strides, self.dilations, *others)}
        if not rank or {*lengths, len(x) - 2} != {rank} or len(self.pads) not in (0, 2 * rank):
            raise OperandError(f"has attributes or an input that do not suit a {rank}-d window")

    def spatial_shape(self, x: Shape, kernel: Shape) -> Shape:
        rank = len(kernel)
        self.check_rank(x, rank)
        return tuple(self._outputs(i, x[i + 1], taps, rank) for i, taps in enumerate(kernel))

    def axes(self, x: Sequence[int], kernel: Sequence[int]) -> list[Axis]:
        return [self._axis(i, x[i + 1], taps, len(kernel)) for i, taps in enumerate(kernel)]

    def _outputs(self, index: int, size: Dim, taps: Dim, rank: int) -> Dim:
        if isinstance(taps, Unknown):
            return Unknown()
        if isinstance(size, Unknown):  # All that can be known is whether the size stays the same.
            axis = self._axis(index, MAX_WINDOW, taps, rank)
            return size if axis.stride == 1 and axis.outputs == MAX_WINDOW else Unknown()
        outputs = self._axis(index, size, taps, rank).outputs
        if min(size + self.as_onnxruntime, taps) < 1 or outputs < self.fewest_outputs():
            raise OperandError(f"cannot fit a window of {taps} in an axis of size {size}")
        return outputs

    def _axis(self, index: int, size: int, taps: int, rank: int) -> Axis:
        stride = self.strides[index] if self.strides else 1
        dilation = self.dilations[index] if self.dilations else 1
        before, after = self.pads[index::rank] or (0, 0)
        reach = (taps - 1) * dilation + 1
        if self.auto_pad.startswith("SAME"):
            total = self.same_padding((size - 1) % stride + 1, taps, dilation)
            before = int((total + (self.auto_pad == "SAME_LOWER")) / 2)
            after = total - before
        room = size + before + after - reach
        outputs = room // stride + 1
        if self.rounds_up(room) and room % stride and outputs * stride < size + before:
            outputs += 1
        return Axis(taps, stride, dilation, before, after, outputs)


def taps_of(
    axes: Sequence[Axis], shape: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]]:
    """Yield each tap of a window, the results for which it is not padding, and their inputs."""
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        results, inputs = zip(*map(Axis.meeting, axes, tap, shape[1:]), strict=True)
        yield tap, (slice(None), *results), (slice(None), *inputs)
