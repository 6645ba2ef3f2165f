"""Translators for the operators that read an image at places which the model computes."""

from __future__ import annotations

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.attention import in_float32
from trilane.workers.compute.importers.from_onnx.operators.spatial import channels_last, window_rank
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Mul, Sub
from trilane.workers.compute.ops.arithmetic.logic import Less, Where
from trilane.workers.compute.ops.arithmetic.sequences import Range
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.warping import DeformedTaps, GridSample
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Concat, Split
from trilane.workers.compute.shapes import OperandError

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_MOST_OFFSET_GROUPS = 1024


@translates("GridSample")
@in_float32
def _grid_sample(node: SourceNode) -> Value:
    x, points, mode = node.input(0), node.input(1), node.attributes.get("mode", "linear")
    node.attributes["mode"] = _OLD_MODES.get(mode, mode)
    rank = 4 if node.opset < 20 else rank_of(x, points)
    return channels_last(node, node.operator(), rank, x, points)


@translates("AffineGrid")
@in_float32
def _affine_grid(node: SourceNode) -> Value:
    """The specification's function fails on a batch of one."""
    theta, sizes = node.input(0), node.input(1)
    counts = [theta.shape[1]] if theta.rank == 3 and theta.shape else []
    counts += [sizes.shape[0] - 2] if sizes.rank == 1 and sizes.shape else []
    if not (rank := next((n for n in (2, 3) if n in counts), 0)):
        raise NotSupportedError("a number of axes that is not known until the model runs")
    aligned, sizes = node.attributes.pop("align_corners", 0), node.reshape(sizes, rank + 2)
    matrix = node.reshape(theta, 0, *[1] * rank, rank, rank + 1)
    grid = node.emit(Gather(-1), matrix, ints(rank))
    for column in range(rank):
        size = node.emit(Gather(), sizes, ints(-1 - column))
        places = node.cast(node.emit(Range(), ints(0), size, ints(1)), theta.dtype)
        last = node.plus(node.cast(size, theta.dtype), -1)
        distance = node.emit(Sub(), node.times(places, 2), last)
        coordinates = node.emit(Div(), distance, last if aligned else node.plus(last, 1))
        if aligned:  # A single pixel lies at the end, as in onnxruntime.
            one = constant(1, theta.dtype)
            coordinates = node.emit(Where(), node.emit(Less(), last, one), one, coordinates)
        along = node.reshape(coordinates, -1, *[1] * (column + 1))
        grid = node.emit(
            Add(), grid, node.emit(Mul(), along, node.emit(Gather(-1), matrix, ints(column)))
        )
    return grid


@translates("RoiAlign", "MaxRoiPool")
@in_float32
def _region_pool(node: SourceNode) -> Value:
    if node.op_type == "RoiAlign" and node.opset < 16:
        node.attributes["coordinate_transformation_mode"] = "output_half_pixel"
    return channels_last(node, node.operator(), 4, node.input(0), *node.inputs[1:])


@translates("DeformConv")
@in_float32
def _deform_conv(node: SourceNode) -> Value:
    """Sample every tap of every result along a new axis, and then convolve along that axis."""
    groups, rank = (
        node.attributes.pop("offset_group", 1),
        window_rank(node, *map(node.input, (0, 1))),
    )
    if groups < 1:
        raise OperandError(f"cannot have {groups} groups of offsets")
    if groups > _MOST_OFFSET_GROUPS:
        raise NotSupportedError(f"over {_MOST_OFFSET_GROUPS:,} groups of offsets")

    def parts(x: Value, count: int = groups) -> list[Value]:
        whole = node.transpose(x, 0, *range(2, rank), 1)
        return list(node.emit_all(Split(count, -1, equal=True), [whole])) if count > 1 else [whole]

    (x,), weights, taps = parts(node.input(0), 1), node.input(1), node.operator(DeformedTaps)
    assert isinstance(taps, DeformedTaps)
    kernel, samples = node.transpose(weights, *range(2, rank), 1, 0), []
    for channels, offsets in zip(parts(node.input(0)), parts(node.input(2)), strict=True):
        points = node.emit(taps, x, kernel, offsets)
        samples.append(node.emit(GridSample(in_pixels=True), channels, points))
    if mask := node.optional_input(4):
        masks = (node.unsqueeze(part, -1) for part in parts(mask))
        samples = [node.emit(Mul(), *pair) for pair in zip(samples, masks, strict=True)]
    joined = node.emit(Concat(-1), *samples) if groups > 1 else samples[0]
    line = node.unsqueeze(
        node.transpose(node.reshape(weights, 0, 0, -1), 2, 1, 0), *range(rank - 2)
    )
    result = node.emit(Conv(group=taps.group), joined, line, node.optional_input(3))
    return node.transpose(node.squeeze(result, -2), 0, rank - 1, *range(1, rank - 1))
