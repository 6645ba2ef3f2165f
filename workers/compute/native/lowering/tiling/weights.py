"""Tells which layers' weights can be packed at load, and packs them in panels."""

from __future__ import annotations

import math

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.lowering.registry import StepDraft, is_constant, is_float
from trilane.workers.compute.native.steps.layers import is_one_segment
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.passes.rewrite import operand

_FEWEST_WEIGHTS, _MOST_ROWS = 1 << 16, 64
"""Fewer weights cost little to read, and so do weights that are each used for more rows."""


def has_constant_weights(node: Node) -> bool:
    weights = operand(node, 1).array
    return weights is not None and weights.size > 0


def has_float_weights(node: Node) -> bool:
    return has_constant_weights(node) and is_constant(node.inputs[2]) and is_float(node)


def has_byte_weights(node: Node) -> bool:
    _, weights, zero, weights_zero = (operand(node, position) for position in range(4))
    matrix = isinstance(node.op, IntegerConv) or (weights.rank == 2 and weights_zero.rank in (0, 1))
    return matrix and has_constant_weights(node) and not zero.rank and is_constant(weights_zero)


def is_bound_by_weights(draft: StepDraft) -> bool:
    """Whether reading its weights may take much of a dense layer's time."""
    rows = math.prod(n for n in draft.shape(0)[:-1] if isinstance(n, int))
    return draft.array(1).size >= _FEWEST_WEIGHTS and rows <= _MOST_ROWS


def by_group(draft: StepDraft, weights: Array) -> Array:
    """View the weights as (group, element of a patch, filter)."""
    groups = getattr(draft.op, "group", 1)
    return weights.reshape(-1, groups, weights.shape[-1] // groups).swapaxes(0, 1)


def segment_length(draft: StepDraft) -> int:
    """Count the elements of a patch that lie next to each other in the input."""
    *kernel, depth, _ = draft.array(1).shape
    dilation = kernel and (draft.op.dilations or [1])[-1]
    return int(depth * (kernel[-1] if kernel and is_one_segment(dilation, draft.op.group) else 1))


def pack_panels(
    matrices: Array, width: int, first_rows: Array | None = None, depth: int = 1
) -> Array:
    """Pack (matrix, row, column) as (matrix, panel, bytes), with zeros where it falls short.

    ``depth`` rows are interleaved. ``first_rows``, of 32-bit numbers, go before the others.
    """
    count, rows, columns = matrices.shape
    if rows % depth:
        matrices = np.pad(matrices, ((0, 0), (0, -rows % depth), (0, 0)))
    steps, (whole, rest) = -(-rows // depth), divmod(columns, width)
    start, shape = 0 if first_rows is None else 4 * width, (count, whole + bool(rest))
    packed = np.zeros((*shape, start + steps * width * depth * matrices.itemsize), np.uint8)
    panels = (
        packed[..., start:].view(matrices.dtype).reshape((*shape, steps, width, depth), copy=False)
    )
    for first, number, used in ((0, whole, width), (whole, bool(rest), rest)):
        part = matrices[..., first * width : first * width + number * used]
        blocks = part.reshape(count, steps, depth, int(number), used).transpose(0, 3, 1, 4, 2)
        panels[:, first : first + number, :, :used] = blocks
    if first_rows is not None:
        packed[..., :start] = pack_panels(first_rows[:, None], width)
    return packed
