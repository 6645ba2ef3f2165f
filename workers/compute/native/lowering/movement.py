"""Operators that move elements, and resizing."""

from __future__ import annotations

import numpy as np

from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import movement as kernels
from trilane.workers.compute.native.kernels.formula import PLAIN
from trilane.workers.compute.native.lowering.families import Choice, Job, lowers
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.copies import SQUARE, Copies
from trilane.workers.compute.native.steps.gathering import Gathering, Resizing
from trilane.workers.compute.ops.base import OPERATORS, Copying
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.structure.indexing import Gather, Lookup
from trilane.workers.compute.ops.structure.movement import Transpose

_MOST_INTERLEAVED = 4


@lowers([kind for kind in OPERATORS.values() if issubclass(kind, Copying)], lambda _: True)
def _copies(job: Job) -> Choice:
    result, heights = job.node.outputs[0], []
    if isinstance(job.op, Transpose) and result.dtype.itemsize == 4 and result.shape:
        last = result.shape[-1]
        heights = [last if isinstance(last, int) and 1 < last <= _MOST_INTERLEAVED else SQUARE]
    transposers = {height: job.number(kernels.transpose(height, SQUARE)) for height in heights}
    return Choice(Copies, {"transposers": transposers})


@lowers([Gather, Lookup], lambda _: True)
def _gathering(job: Job) -> Choice:
    assert job.inputs[1]
    return Choice(Gathering, {"kernel": job.number(kernels.gather(job.inputs[1].dtype))})


def _is_nearest(node: Node) -> bool:
    return isinstance(node.op, Resize) and not node.op.crops and node.op.mode == "nearest"


def _blends_floats(node: Node) -> bool:
    return isinstance(node.op, Resize) and not node.op.crops and node.outputs[0].dtype == FLOAT


@lowers([Resize], _is_nearest)
def _nearest(job: Job) -> Choice:
    kernel = job.number(kernels.gather(np.dtype(np.int64)))
    return Choice(Resizing, {"earlier": kernel, "last": kernel})


@lowers([Resize], _blends_floats, "plain")
def _interpolation(job: Job) -> Choice:
    columns = job.extent("columns", None)
    earlier, last = (job.number(kernels.blend(columns, f)) for f in (PLAIN, job.formula))
    return Choice(Resizing, {"earlier": earlier, "last": last})
