"""Builds the steps that sample an image between its pixels."""

from __future__ import annotations

from typing import Any

from msgspec.structs import asdict

from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import warping as kernels
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, lowers
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.warping import Aligning, Warping
from trilane.workers.compute.native.vector.control import Extent
from trilane.workers.compute.ops.layers.regions import RoiAlign
from trilane.workers.compute.ops.layers.warping import GridSample

_MOST_SAMPLES = 16
"""With more samples along each axis of a bin, a row of bins would be too long a task."""


def _samples_planes(node: Node) -> bool:
    op: Any = node.op
    x, points = filter(None, node.inputs)
    return x.rank == 4 and x.dtype == points.dtype == FLOAT and op.mode != "cubic"


def _averages_floats(node: Node) -> bool:
    op: Any = node.op
    return (
        node.outputs[0].dtype == FLOAT and op.mode == "avg" and op.sampling_ratio <= _MOST_SAMPLES
    )


def _channels(draft: StepDraft) -> Extent:
    return Extent.whole("channels", draft.shape(0)[-1], draft.target.lanes)


@lowers([GridSample], _samples_planes)
def _warping(draft: StepDraft) -> StepSpec:
    kernel = kernels.sample_points(_channels(draft), kernels.Sampling(**asdict(draft.op)))
    return StepSpec(Warping, {"kernel": draft.number(kernel)})


@lowers([RoiAlign], _averages_floats)
def _aligning(draft: StepDraft) -> StepSpec:
    op, images = draft.op, draft.inputs[2]
    assert images
    kernel = kernels.align_regions(_channels(draft), images.dtype, op.sampling_ratio, op.centred)
    return StepSpec(Aligning, {"kernel": draft.number(kernel)})
