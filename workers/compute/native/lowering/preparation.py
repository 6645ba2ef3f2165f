"""Rewrites nodes into the forms that have native kernels."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import IrGraph, Value, constant
from trilane.workers.compute.native.lowering.families.lines import is_bare_normalisation, line_axes
from trilane.workers.compute.native.lowering.registry import is_constant
from trilane.workers.compute.native.lowering.tiling.weights import has_byte_weights
from trilane.workers.compute.native.lowering.transposed import untranspose_convolution
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Cast, Mul, Sub
from trilane.workers.compute.ops.arithmetic.normalisation import LayerNormalization
from trilane.workers.compute.ops.arithmetic.reductions import ReduceL2, ReduceMean, Reduction
from trilane.workers.compute.ops.layers.conv import Conv, Convolution
from trilane.workers.compute.ops.layers.integers import IntegerMatMul
from trilane.workers.compute.ops.layers.matmul import Linear, MatMul
from trilane.workers.compute.ops.layers.pool import AveragePool
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Transpose
from trilane.workers.compute.passes import duplicates, rewrite_graph
from trilane.workers.compute.passes.rewrite import Rule, Site, operand
from trilane.workers.compute.passes.simplify import drop_identity, fold_constants
from trilane.workers.compute.shapes import is_static


def prepare(graph: IrGraph) -> IrGraph:
    first: list[Rule] = [untranspose_convolution, pool_by_reduction, split_bias, multiply_as_floats]
    tidy: list[Rule] = [drop_identity, fold_constants]
    second = [repeat_channels, split_normalisation, split_reduction, reshape_for_transpose]
    return rewrite_graph(graph, [first, [*tidy, *second], duplicates.RULES])


def split_bias(site: Site) -> Value | None:
    """Move a bias that is not constant out of its layer, into an ``Add``."""
    if not isinstance(site.op, Conv | Linear) or is_constant(site.node.inputs[2]):
        return None
    y, bias = site.emit(site.op, *site.node.inputs[:2]), site.operand(2)
    if not y.shape or not is_static(filters := y.shape[-1:]):
        return None
    # The reshape checks the bias's size, which Add would broadcast.
    return site.emit(Add(), y, site.reshape(bias, *filters))


def multiply_as_floats(site: Site) -> Value | None:
    """Multiply bytes as floats where no integer kernel takes them, and floats are wanted anyway.

    That is so in quantised attention. The sums stay exact up to 2²⁴.
    """
    node = site.sole_producer(site.operand(0), IntegerMatMul) if isinstance(site.op, Cast) else None
    if not node or site.result.dtype != FLOAT or has_byte_weights(node):
        return None
    x, weights, *zeros = (site.cast(operand(node, position), FLOAT) for position in range(4))
    steps = [
        site.unbroadcast(site.emit(Sub(), y, z), y)
        for y, z in zip((x, weights), zeros, strict=True)
    ]
    return site.emit(MatMul(), *steps, fusing=[node])


def split_normalisation(site: Site) -> Value | None:
    """Move a normalisation's scale and bias into nodes of their own, to become its epilogue."""
    if not isinstance(site.op, LayerNormalization) or is_bare_normalisation(site.node):
        return None
    x, scale, bias = site.node.inputs
    y = site.emit(Mul(), site.emit(site.op, x, constant([1], site.result.dtype)), scale)
    return site.unbroadcast(site.emit(Add(), y, bias) if bias else y, site.operand(0))


def split_reduction(site: Site) -> Value | None:
    """Reduce axes one by one if they are not next to each other."""
    op, x = site.op, site.operand(0)
    if not isinstance(op, Reduction) or isinstance(op, ReduceL2) or site.result.shape is None:
        return None
    if x.shape is None or x.dtype != FLOAT:
        return None
    if not is_constant(site.node.inputs[1]) or line_axes(site.node):
        return None
    for axis in sorted(op.reduced_axes(len(x.shape), site.node.operands()[1]), reverse=True):
        x = site.emit(op, x, ints([axis]))
    return x


def pool_by_reduction(site: Site) -> Value | None:
    """Replace an average pool whose window is the whole image by a mean."""
    op, x = site.op, site.operand(0)
    if not isinstance(op, AveragePool) or not x.shape or x.shape[1:-1] != op.kernel_shape:
        return None
    if any(op.pads) or op.auto_pad.startswith("SAME") or op.dilations:
        return None
    return site.emit(ReduceMean(), x, ints(range(1, len(x.shape) - 1)))


def reshape_for_transpose(site: Site) -> Value | None:
    """Replace a transpose that moves only axes of size 1 by a reshape, which copies nothing."""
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
    """Repeat the input channels of a depthwise convolution that has several filters for each.

    The depthwise kernel then has one filter for each channel, as it needs.
    """
    op, others = site.op, site.node.inputs[1:]
    if not isinstance(op, Convolution) or op.group == 1 or not others[0] or others[0].array is None:
        return None
    *kernel, depth, filters = others[0].array.shape
    if depth > 1 or filters <= op.group or filters >= 8 * op.group:
        return None
    # The reshape checks the number of channels, since Gather would accept more.
    if not (x := site.operand(0)).shape or x.shape[-1] != op.group:
        x = site.reshape(x, 0, *[0] * len(kernel), op.group)
    repeated = site.emit(Gather(-1), x, ints(np.arange(filters) // (filters // op.group)))
    return site.emit(replace(op, group=filters), repeated, *others)
