"""The geometry that convolutions and pools share. Tensors are (batch, *spatial, channels)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias

from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import MAX_WINDOW
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.matmul import even_slices
from trilane.workers.compute.shapes import Dim, OperandError, Shape, Unknown

Extent: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
Padding: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_WINDOW)]


class Axis(NamedTuple):
    """How a window slides along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    def span(self, outputs: int) -> int:
        """The length of padded input that this many outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


class Windowed(Operator, kw_only=True):
    """An empty list stands for the default on every axis."""

    strides: tuple[Extent, ...] = ()
    dilations: tuple[Extent, ...] = ()
    pads: tuple[Padding, ...] = ()
    """Before each axis, then after each."""
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"

    foldable = False

    def __post_init__(self) -> None:
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise ValueError("both pads and auto_pad")

    def rounds_up(self) -> bool:
        return False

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
        if isinstance(size, Unknown) or isinstance(taps, Unknown):
            return Unknown()
        outputs = self._axis(index, size, taps, rank).outputs
        if min(size, taps, outputs) < 1:
            raise OperandError(f"cannot fit a window of {taps} in an axis of size {size}")
        return outputs

    def _axis(self, index: int, size: int, taps: int, rank: int) -> Axis:
        stride = self.strides[index] if self.strides else 1
        dilation = self.dilations[index] if self.dilations else 1
        before, after = self.pads[index::rank] or (0, 0)
        reach = (taps - 1) * dilation + 1
        if self.auto_pad.startswith("SAME"):
            outputs = -(-size // stride)
            total = max((outputs - 1) * stride + reach - size, 0)
            before = (total + (self.auto_pad == "SAME_LOWER")) // 2
            return Axis(taps, stride, dilation, before, total - before, outputs)
        room = size + before + after - reach
        outputs = room // stride + 1
        if self.rounds_up() and room % stride and outputs * stride < size + before:
            outputs += 1
        return Axis(taps, stride, dilation, before, after, outputs)


def bands(batch: int, rows: int, most_rows: int) -> list[tuple[slice, slice]]:
    """Tiles of a result, as (images, rows), each contiguous. The first is the largest."""
    if most_rows >= rows:
        return [(images, slice(0, rows)) for images in even_slices(batch, most_rows // rows)]
    pieces = even_slices(rows, most_rows)
    return [(slice(image, image + 1), piece) for image in range(batch) for piece in pieces]


def copy_padded(padded: Array, x: Array, origin: Iterable[int], value: float = 0) -> None:
    """Fill ``padded`` with the part of ``x`` that starts at ``origin``, and ``value`` outside."""
    target, source = [slice(None)], [slice(None)]
    for axis, start in enumerate(origin, 1):
        length = padded.shape[axis]
        low = min(max(-start, 0), length)
        high = min(max(x.shape[axis] - start, low), length)
        if low:
            padded[(*target, slice(low))] = value
        if high < length:
            padded[(*target, slice(high, None))] = value
        target.append(slice(low, high))
        source.append(slice(low + start, high + start))
    padded[tuple(target)] = x[tuple(source)]
