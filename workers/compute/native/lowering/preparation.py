"""Rewrites nodes into the forms that have native kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from trilane.runtime.tensors import Array
from trilane.workers.compute.emitter import ints
from trilane.workers.compute.graph import Graph, Value, constant
from trilane.workers.compute.native.lowering.families import is_constant
from trilane.workers.compute.native.lowering.lines import is_bare_normalisation, line_axes
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.ops.conv import Conv, Convolution
from trilane.workers.compute.ops.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.elementwise import Add, Mul
from trilane.workers.compute.ops.indexing import Gather
from trilane.workers.compute.ops.matmul import Linear
from trilane.workers.compute.ops.movement import Concat, Shape, Transpose
from trilane.workers.compute.ops.normalisation import LayerNormalization
from trilane.workers.compute.ops.pool import AveragePool
from trilane.workers.compute.ops.reductions import ReduceL2, ReduceMean, Reduction
from trilane.workers.compute.ops.views import Reshape
from trilane.workers.compute.ops.windows import Axis
from trilane.workers.compute.passes import rewrite_graph
from trilane.workers.compute.passes.rewrite import Site
from trilane.workers.compute.passes.simplify import drop_identity, fold_constants
from trilane.workers.compute.shapes import is_static

_MOST_GROWTH = 4
"""Of a transposed convolution's weights, when zeros fill them out."""
_ANY_SIZE = 1 << 20


def prepare(graph: Graph) -> Graph:
    first = [untranspose_convolution, pool_by_reduction]
    second = [drop_identity, fold_constants, repeat_channels, split_bias, split_normalisation]
    return rewrite_graph(graph, [first, [*second, split_reduction, reshape_for_transpose]])


def split_bias(site: Site) -> Value | None:
    if not isinstance(site.op, Conv | Linear) or is_constant(site.node.inputs[2]):
        return None
    return site.emit(Add(), site.emit(site.op, *site.node.inputs[:2]), site.operand(2))


def split_normalisation(site: Site) -> Value | None:
    """The scale and the bias become its epilogue."""
    if not isinstance(site.op, LayerNormalization) or is_bare_normalisation(site.node):
        return None
    x, scale, bias = site.node.inputs
    y = site.emit(Mul(), site.emit(site.op, x, constant([1], site.result.dtype)), scale)
    return site.emit(Add(), y, bias) if bias else y


def split_reduction(site: Site) -> Value | None:
    """Axes that are not next to each other are reduced one by one."""
    op, x = site.op, site.operand(0)
    if not isinstance(op, Reduction) or isinstance(op, ReduceL2) or site.result.shape is None:
        return None
    if (
        x.shape is None
        or x.dtype != FLOAT
        or not is_constant(site.node.inputs[1])
        or line_axes(site.node)
    ):
        return None
    for axis in sorted(op.reduced_axes(len(x.shape), site.node.operands()[1]), reverse=True):
        x = site.emit(op, x, ints([axis]))
    return x


def pool_by_reduction(site: Site) -> Value | None:
    op, x = site.op, site.operand(0)
    if not isinstance(op, AveragePool) or not x.shape or x.shape[1:-1] != op.kernel_shape:
        return None
    if any(op.pads) or op.auto_pad.startswith("SAME") or op.dilations:
        return None
    return site.emit(ReduceMean(), x, ints(range(1, len(x.shape) - 1)))


def reshape_for_transpose(site: Site) -> Value | None:
    """One that moves only axes of size 1 moves no element."""
    op, x, shape = site.op, site.operand(0), site.result.shape
    if not isinstance(op, Transpose) or not x.shape or not shape:
        return None
    order = op.order(len(shape))
    moved = [axis for axis in order if x.shape[axis] != 1]
    sizes = [0 if axis == order[axis] else size for axis, size in enumerate(shape)]
    wanted = [size if isinstance(size, int) else -1 for size in sizes]
    if moved != sorted(moved) or wanted.count(-1) > 1 or 0 in shape:
        return None
    return site.reshape(x, *wanted)


def repeat_channels(site: Site) -> Value | None:
    """A depthwise convolution with several filters for each channel gets one for each."""
    op, (x, *others) = site.op, site.node.inputs
    if not isinstance(op, Convolution) or op.group == 1 or not others[0] or others[0].array is None:
        return None
    *_, depth, filters = others[0].array.shape
    if depth > 1 or filters <= op.group or filters >= 8 * op.group:
        return None
    repeated = site.emit(Gather(-1), x, ints(np.arange(filters) // (filters // op.group)))
    return site.emit(replace(op, group=filters), repeated, *others)


def untranspose_convolution(site: Site) -> Value | None:
    """A transposed convolution is a plain one, with a set of filters for each phase of its stride.

    The phases are then interleaved, and what lies in the padding is cut off.
    """
    op, x = site.op, site.operand(0)
    if not isinstance(op, ConvTranspose) or not x.shape or not is_constant(*site.node.inputs[1:]):
        return None
    weights, bias = (value and value.array for value in site.node.inputs[1:])
    assert weights is not None
    sizes = [size if isinstance(size, int) else _ANY_SIZE for size in x.shape]
    axes = op.axes(sizes, weights.shape[:-2])
    reach = [-(-axis.span(1) // axis.stride) for axis in axes]
    grown = math.prod(taps * axis.stride for taps, axis in zip(reach, axes, strict=True))
    known = is_static(x.shape[1:-1]) or not op.output_shape
    if not (known and weights.size and len(axes) <= 3) or grown > _MOST_GROWTH * math.prod(
        weights.shape[:-2]
    ):
        return None
    # Each phase has a result for each input. The others that the padding leaves are to be made.
    before = [
        max(taps - 1 - axis.before // axis.stride, 0)
        for taps, axis in zip(reach, axes, strict=True)
    ]
    after = [
        max(-(-(a.before + a.outputs) // a.stride) - n, 0)
        for a, n in zip(axes, sizes[1:], strict=False)
    ]
    strides, groups = [axis.stride for axis in axes], op.group
    if bias is not None:
        bias = np.tile(bias.reshape(groups, -1), math.prod(strides)).reshape(-1)
    filters = constant(_by_phase(weights, axes, reach, groups))
    y = site.emit(
        Conv(pads=(*before, *after), group=groups),
        x,
        filters,
        None if bias is None else constant(bias),
    )
    y = _interleave(site, y, strides, groups, weights.shape[-1])
    for index, axis in enumerate(axes):
        start = axis.before - (reach[index] - 1 - before[index]) * axis.stride
        length = (sizes[index + 1] + before[index] + after[index] - reach[index] + 1) * axis.stride
        if surplus := length - start - axis.outputs:
            y = site.cut(y, index + 1, start, -surplus)
        elif start:
            y = site.cut(y, index + 1, start)
    return y


def _by_phase(weights: Array, axes: list[Axis], reach: list[int], groups: int) -> Array:
    """The weights of the plain convolution, with its filters as (group, *phase, filter)."""
    rank, (channels, filters) = len(axes), weights.shape[-2:]
    split = [n for taps, axis in zip(reach, axes, strict=True) for n in (taps, axis.stride)]
    full = np.zeros((*map(int.__mul__, split[::2], split[1::2]), channels, filters), weights.dtype)
    full[tuple(slice(0, axis.span(1), axis.dilation) for axis in axes)] = weights
    full = np.flip(full.reshape(*split, groups, -1, filters), tuple(range(0, 2 * rank, 2)))
    order = (*range(0, 2 * rank, 2), 2 * rank + 1, 2 * rank, *range(1, 2 * rank, 2), -1)
    return full.transpose(order).reshape(*reach, channels // groups, -1)


def _interleave(site: Site, y: Value, strides: list[int], groups: int, filters: int) -> Value:
    rank, shape = len(strides), y.tensor.shape
    split = site.reshape(y, *[0] * (rank + 1), groups, *strides, filters)
    pairs = (axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i))
    woven = site.transpose(split, 0, *pairs, rank + 1, 2 * rank + 2)
    sizes: Any = shape[1:-1]
    if is_static(sizes):
        return site.reshape(woven, 0, *np.multiply(sizes, strides).tolist(), groups * filters)
    scaled = site.emit(Mul(), site.emit(Shape(1, -1), y), ints(strides))
    return site.emit(
        Reshape(), woven, site.emit(Concat(0), ints([0]), scaled, ints([groups * filters]))
    )
