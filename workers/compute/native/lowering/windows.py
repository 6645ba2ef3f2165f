"""Depthwise convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels.window import Window, slide
from trilane.workers.compute.native.lowering.families import Choice, Job, lowers, shape_of
from trilane.workers.compute.native.lowering.products import has_byte_weights, has_float_weights
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.windows import Block, Sliding
from trilane.workers.compute.ops.base import BYTES
from trilane.workers.compute.ops.layers.conv import Conv, Convolution
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.ops.layers.pool import AveragePool, MaxPool, Pool, SumPool

_MOST_TAPS = 4096
_MOST_BYTE_TAPS = 2**24 // 255**2
"""With no more, float32 holds every sum of products of bytes exactly."""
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
    return small and depth == 1 and filters == op.group > 1


def _is_small_pool(node: Node) -> bool:
    assert isinstance(node.op, Pool)
    small = len(node.op.kernel_shape) <= 2 and math.prod(node.op.kernel_shape) <= _MOST_TAPS
    return small and node.outputs[0].dtype in (FLOAT, *BYTES)


@lowers([Conv, IntegerConv], _is_depthwise, "columns", first=True)
def _depthwise(job: Job) -> Choice:
    weights, lanes = job.array(1), job.target.lanes

    def arrange() -> Array:
        taps = weights.reshape(-1, weights.shape[-1]).astype(FLOAT)
        if isinstance(job.op, IntegerConv):
            taps -= job.array(3)
            bias = -taps.sum(0)
        else:
            bias = np.zeros_like(taps[0]) if job.array(2) is None else job.array(2)
        rows = np.pad(np.vstack([bias, taps]), ((0, 0), (0, -len(bias) % lanes)))
        return rows.reshape(len(rows), -1, lanes).swapaxes(0, 1)

    job.pack(1, "depthwise", arrange)
    if isinstance(job.op, Conv):
        job.absorb(2)
    return _sliding(job, "weigh", weights.shape[:-2], "DepthwiseConv")


@lowers([MaxPool, SumPool, AveragePool], _is_small_pool, "columns")
def _pool(job: Job) -> Choice:
    return _sliding(job, _COMBINATIONS[type(job.op)], job.op.kernel_shape)


def _sliding(job: Job, combine: Any, kernel: Sequence[int], label: str | None = None) -> Choice:
    op, x, (*_, width, channels) = job.op, job.node.inputs[0], shape_of(job.node.outputs[0])
    assert x
    taps = max(n for n in range(1, _UNROLLED_TAPS + 1) if kernel[-1] % n == 0)
    stride, dilation = ((sizes or (1,))[-1] for sizes in (op.strides, op.dilations))
    known = channels if isinstance(channels, int) else None
    narrow = Window(combine, x.dtype, 1, taps, stride, dilation, known, None)
    if isinstance(width, int):  # A block costs about two pixels more than those that it computes.
        pixels = min(range(min(_PIXELS, width), 0, -1), key=lambda n: -(-width // n) * (n + 2))
        windows = [narrow._replace(pixels=pixels, margins=_margins(job, kernel))]
    else:
        windows = [narrow._replace(pixels=_PIXELS, margins=_margins(job, kernel)), narrow]
    extent = job.extent("channels", channels)
    blocks = [
        Block(job.number(slide(w, extent, job.formula)), w.pixels, w.margins) for w in windows
    ]
    return Choice(Sliding, {"blocks": blocks, "taps": taps}, label)


def _margins(job: Job, kernel: Sequence[int]) -> tuple[int, int]:
    """For a dynamic width, try some remainders by the stride. A plan checks that it was enough."""
    widths = [job.shape(0)[-2]]
    if not isinstance(widths[0], int):
        widths = list(range(_LARGE_SIZE, _LARGE_SIZE + _PIXELS))
    found = [job.op.axes([n] * len(job.shape(0)), kernel)[-1].margins(n) for n in widths]
    return max(before for before, _ in found), max(after for _, after in found)
