"""Builds the steps for operators that move elements, and for resizing."""

from __future__ import annotations

import numpy as np

from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import movement as kernels
from trilane.workers.compute.native.kernels.formula import PLAIN
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, lowers
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.copies import SQUARE, Copies
from trilane.workers.compute.native.steps.gathering import ByteMapping, Gathering, Resizing
from trilane.workers.compute.ops.base import OPERATORS, Copying
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.structure.indexing import Gather, Lookup, MapBytes
from trilane.workers.compute.ops.structure.movement import Transpose

_MOST_INTERLEAVED = 4


@lowers([kind for kind in OPERATORS.values() if issubclass(kind, Copying)], lambda _: True)
def _copies(draft: StepDraft) -> StepSpec:
    result, heights = draft.node.outputs[0], []
    if isinstance(draft.op, Transpose) and result.dtype.itemsize == 4 and result.shape:
        last = result.shape[-1]
        heights = [last if isinstance(last, int) and 1 < last <= _MOST_INTERLEAVED else SQUARE]
    transposers = {height: draft.number(kernels.transpose(height, SQUARE)) for height in heights}
    return StepSpec(Copies, {"transposers": transposers})


@lowers([Gather, Lookup], lambda _: True)
def _gathering(draft: StepDraft) -> StepSpec:
    assert draft.inputs[1]
    return StepSpec(Gathering, {"kernel": draft.number(kernels.gather(draft.inputs[1].dtype))})


@lowers([MapBytes], lambda _: True)
def _byte_mapping(draft: StepDraft) -> StepSpec:
    return StepSpec(ByteMapping, {"kernel": draft.number(kernels.map_bytes())})


def _is_nearest(node: Node) -> bool:
    return isinstance(node.op, Resize) and not node.op.crops and node.op.mode == "nearest"


def _blends_floats(node: Node) -> bool:
    return isinstance(node.op, Resize) and not node.op.crops and node.outputs[0].dtype == FLOAT


@lowers([Resize], _is_nearest)
def _nearest(draft: StepDraft) -> StepSpec:
    kernel = draft.number(kernels.gather(np.dtype(np.int64)))
    return StepSpec(Resizing, {"earlier": kernel, "last": kernel})


@lowers([Resize], _blends_floats, "plain")
def _interpolation(draft: StepDraft) -> StepSpec:
    columns = draft.extent("columns", None)
    earlier, last = (draft.number(kernels.blend(columns, f)) for f in (PLAIN, draft.formula))
    return StepSpec(Resizing, {"earlier": earlier, "last": last})
