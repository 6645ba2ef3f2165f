"""Builds the steps for depthwise convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels.window import Window, slide
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, lowers, shape_of
from trilane.workers.compute.native.lowering.tiling.weights import (
    has_byte_weights,
    has_float_weights,
)
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.windows import Block, Sliding
from trilane.workers.compute.ops.base import BYTES
from trilane.workers.compute.ops.layers.conv import Conv, Convolution
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.ops.layers.pool import AveragePool, MaxPool, Pool, SumPool

_MOST_TAPS = 4096
_MOST_BYTE_TAPS = 2**24 // 255**2
"""Up to this many taps, float32 holds every sum of products of bytes exactly."""
_UNROLLED_TAPS, _PIXELS = 7, 8
_LARGE_SIZE = 1 << 32
_COMBINATIONS: dict[type, Any] = {MaxPool: "max", SumPool: "sum", AveragePool: "mean"}


def _is_depthwise(node: Node) -> bool:
    op, floats = node.op, isinstance(node.op, Conv)
    stored = has_float_weights(node) if floats else has_byte_weights(node)
    if not isinstance(op, Convolution) or not stored:
        return False
    *kernel, depth, filters = cast("tuple[int, ...]", shape_of(node.inputs[1]))
    small = len(kernel) <= 2 and math.prod(kernel) <= (_MOST_TAPS if floats else _MOST_BYTE_TAPS)
    return small and not op.may_skip_start(kernel) and depth == 1 and filters == op.group > 1


def _is_small_pool(node: Node) -> bool:
    assert isinstance(node.op, Pool)
    small = len(node.op.kernel_shape) <= 2 and math.prod(node.op.kernel_shape) <= _MOST_TAPS
    return (
        small
        and not node.op.may_skip_start(node.op.kernel_shape)
        and node.outputs[0].dtype in (FLOAT, *BYTES)
    )


@lowers([Conv, IntegerConv], _is_depthwise, "columns", first=True)
def _depthwise(draft: StepDraft) -> StepSpec:
    weights, lanes = draft.array(1), draft.target.lanes

    def arrange() -> Array:
        taps = weights.reshape(-1, weights.shape[-1]).astype(FLOAT)
        if isinstance(draft.op, IntegerConv):
            taps -= draft.array(3)
            bias = -taps.sum(0)
        else:
            bias = np.zeros_like(taps[0]) if draft.array(2) is None else draft.array(2)
        rows = np.pad(np.vstack([bias, taps]), ((0, 0), (0, -len(bias) % lanes)))
        return rows.reshape(len(rows), -1, lanes).swapaxes(0, 1)

    draft.pack(1, "depthwise", arrange)
    if isinstance(draft.op, Conv):
        draft.absorb(2)
    return _sliding(draft, "weigh", weights.shape[:-2], "DepthwiseConv")


@lowers([MaxPool, SumPool, AveragePool], _is_small_pool, "columns")
def _pool(draft: StepDraft) -> StepSpec:
    return _sliding(draft, _COMBINATIONS[type(draft.op)], draft.op.kernel_shape)


def _sliding(
    draft: StepDraft, combine: Any, kernel: Sequence[int], label: str | None = None
) -> StepSpec:
    op, x, (*_, width, channels) = draft.op, draft.node.inputs[0], shape_of(draft.node.outputs[0])
    assert x
    taps = max(n for n in range(1, _UNROLLED_TAPS + 1) if kernel[-1] % n == 0)
    stride, dilation = ((sizes or (1,))[-1] for sizes in (op.strides, op.dilations))
    known = channels if isinstance(channels, int) else None
    narrow = Window(combine, x.dtype, 1, taps, stride, dilation, known, None)
    if isinstance(width, int):  # A block costs about two pixels more than those that it computes.
        pixels = min(range(min(_PIXELS, width), 0, -1), key=lambda n: -(-width // n) * (n + 2))
        windows = [narrow._replace(pixels=pixels, margins=_margins(draft, kernel))]
    else:
        windows = [narrow._replace(pixels=_PIXELS, margins=_margins(draft, kernel)), narrow]
    extent = draft.extent("channels", channels)
    blocks = [
        Block(draft.number(slide(w, extent, draft.formula)), w.pixels, w.margins) for w in windows
    ]
    return StepSpec(Sliding, {"blocks": blocks, "taps": taps}, label)


def _margins(draft: StepDraft, kernel: Sequence[int]) -> tuple[int, int]:
    """Find how far the window reaches past the start and the end of a row.

    For a dynamic width, this tries several remainders by the stride, and each plan checks that the
    result is enough.
    """
    widths = [draft.shape(0)[-2]]
    if not isinstance(widths[0], int):
        widths = list(range(_LARGE_SIZE, _LARGE_SIZE + _PIXELS))
    found = [draft.op.axes([n] * len(draft.shape(0)), kernel)[-1].margins(n) for n in widths]
    return max(before for before, _ in found), max(after for _, after in found)
