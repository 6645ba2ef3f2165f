"""Builds the steps for reductions, softmax and normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np

from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import lines as kernels
from trilane.workers.compute.native.kernels.formula import PLAIN
from trilane.workers.compute.native.lowering.registry import (
    StepDraft,
    StepSpec,
    is_constant,
    lowers,
    shape_of,
)
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.lines import Reducing, Rescaling
from trilane.workers.compute.native.vector.control import Extent
from trilane.workers.compute.ops.arithmetic.normalisation import (
    LayerNormalization,
    LogSoftmax,
    RMSNormalization,
    Softmax,
)
from trilane.workers.compute.ops.arithmetic.ranking import ArgMax, ArgMin
from trilane.workers.compute.ops.arithmetic.reductions import (
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceSum,
    Reduction,
)
from trilane.workers.compute.ops.base import BYTES
from trilane.workers.compute.shapes import Dim, Unknown, product

_PIECE, _STRIDED_PIECE = 1 << 17, 1 << 11
"""A reduction of a longer line is first done piece by piece, to keep its tasks short."""
_FLOAT32_TERMS = 1024
"""A sum of more terms than this is kept in float64."""


def line_axes(node: Node) -> range | None:
    """The axes that a node's lines run along, if they are known and next to each other."""
    op: Any = node.op
    rank = len(shape_of(node.inputs[0]))
    if not isinstance(op, Reduction):
        first = op.axis % rank
        return range(first, rank if isinstance(op, LayerNormalization) else first + 1)
    if not is_constant(node.inputs[1]):
        return None
    axes = sorted(op.reduced_axes(rank, node.operands()[1])) or [0, -1]
    return range(axes[0], axes[-1] + 1) if axes[-1] - axes[0] + 1 == len(axes) else None


def _reads_floats(node: Node) -> bool:
    return bool(node.inputs[0] and node.inputs[0].dtype == FLOAT and line_axes(node))


def _reads_floats_or_bytes(node: Node) -> bool:
    return bool(node.inputs[0] and node.inputs[0].dtype in (FLOAT, *BYTES) and line_axes(node))


def is_bare_normalisation(node: Node) -> bool:
    """Whether a layer normalisation has a scale of 1 and no bias."""
    _, scale, bias = node.inputs
    return bool(not bias and scale and scale.array is not None and (scale.array == 1).all())


def _columns_if_last(node: Node) -> str:
    rank = len(shape_of(node.inputs[0]))
    return "columns" if line_axes(node) == range(rank - 1, rank) else "plain"


def _lines(draft: StepDraft, size: Dim | None = None) -> tuple[kernels.Lines, Dim, dict[str, Any]]:
    """Return the kernel's view of the lines, their length, and the step's fields for their axes."""
    x, shape, axes = draft.node.inputs[0], draft.shape(0), line_axes(draft.node)
    assert x and axes
    size, inner = size or product(shape[axes.start : axes.stop]), product(shape[axes.stop :])
    name, length = ("size", size) if inner == 1 else ("columns", inner)
    extent = Extent.whole(name, length, draft.target.lanes)
    short = isinstance(length, int) and length < 4 * draft.target.lanes
    lines = kernels.Lines(x.dtype, inner == 1, extent, 1 if short or extent.size is not None else 4)
    return lines, size, {"first": axes.start, "last": axes.stop}


@lowers([Softmax, LogSoftmax], _reads_floats, _columns_if_last)
def _softmax(draft: StepDraft) -> StepSpec:
    lines, _, fields = _lines(draft)
    kernel = kernels.softmax if isinstance(draft.op, Softmax) else kernels.log_softmax
    fields |= {"kernel": draft.number(kernel(lines, draft.formula)), "cost": 24}
    return StepSpec(Rescaling, fields)


@lowers(
    [LayerNormalization, RMSNormalization],
    lambda n: _reads_floats(n) and is_bare_normalisation(n),
    _columns_if_last,
)
def _normalisation(draft: StepDraft) -> StepSpec:
    lines, _, fields = _lines(draft)
    kernel = draft.number(kernels.normalise(lines, draft.op.centres, draft.formula))
    return StepSpec(Rescaling, fields | {"kernel": kernel, "cost": 8})


@lowers([ArgMax, ArgMin], _reads_floats_or_bytes, "plain")
def _search(draft: StepDraft) -> StepSpec:
    lines, size, fields = _lines(draft)
    largest, last = isinstance(draft.op, ArgMax), bool(draft.op.select_last_index)
    keyed = lines.dtype != FLOAT and isinstance(size, int) and size <= kernels.KEYED_PLACES
    kernel = draft.number(kernels.find_extremum(lines, largest, last, keyed, draft.formula))
    return StepSpec(Reducing, fields | {"kernel": kernel, "cost": 8})


@lowers([ReduceSum, ReduceMean, ReduceMax, ReduceMin], _reads_floats, "plain")
def _reduction(draft: StepDraft) -> StepSpec:
    lines, size, fields = _lines(draft)
    piece = _PIECE if lines.contiguous else _STRIDED_PIECE
    short = isinstance(size, int) and size <= _FLOAT32_TERMS
    sums = isinstance(draft.op, ReduceSum)
    kernel: Any = kernels.total if sums else kernels.extremum
    mode = np.dtype(FLOAT if short else np.float64) if sums else isinstance(draft.op, ReduceMax)
    if isinstance(size, Unknown) or size > piece:
        lines = _lines(draft, Unknown())[0]
        fields |= {"piece": piece, "piecewise": draft.number(kernel(lines, mode, PLAIN))}
    fields |= {"kernel": draft.number(kernel(lines, mode, draft.formula)), "cost": 3}
    if isinstance(draft.op, ReduceMean):
        fields |= {"averages": True, "zero_if_empty": draft.op.zero_if_empty}
    return StepSpec(Reducing, fields)
