"""Sampling between pixels: at points, and over regions."""

import numpy as np

from tests.workers.compute.native.cases.base import case
from tests.workers.compute.native.support.drawing import EPSILON
from trilane.workers.compute.ops.layers.regions import RoiAlign
from trilane.workers.compute.ops.layers.warping import GridSample

_PADDINGS = {mode: mode for mode in ("zeros", "border", "reflection")}


def _images(draw):
    return *draw.dims(1, 1, 3), *draw.dims(2, 1, 7), draw.dim(draw.width())


@case("Warping", 4, _PADDINGS)
def sampling_at_points(draw, padding):
    """Points and pixels are multiples of 1/8, so the weighted sums are exact."""
    shape, mode = _images(draw), draw.choice(["linear", "nearest"])
    op = GridSample(mode, padding, draw.number(0, 1), draw.chance(0.2))
    places = shape[0], *draw.dims(2, 1, 14), 2
    points = draw.sprinkled(draw.data(places) / (1 if draw.chance() else 2))
    x = draw.input(shape, data=draw.sprinkled(draw.data(shape), share=0.002))
    draw.expect(draw.emit(op, x, draw.operand(places, data=points)))


@case("Aligning", 4, {"fixed": 2, "adaptive": 0})
def aligning_regions(draw, samples):
    """A sample's place is rounded a few times, and neighbours differ by at most 6."""
    shape, (count,) = _images(draw), draw.dims(1, 1, 20)
    mode = draw.choice(["half_pixel", "output_half_pixel"])
    op = RoiAlign(*draw.numbers(2, 1, 4), samples, draw.choice([1, 0.3]), "avg", mode)
    regions = draw.noise((count, 4), draw.choice([2, 2, 20])) + np.float32([1, 1, 5, 5])
    images = draw.rng.integers(0, shape[0], count, draw.choice([np.int32, np.int64]))
    operands = draw.operand((count, 4), data=regions), draw.operand((count,), data=images)
    draw.expect(draw.emit(op, draw.input(shape), *operands), 100 * EPSILON)
