"""Steps that sample an image between its pixels."""

from __future__ import annotations

import math

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.table import Table, bits_of

_ADAPTIVE_SAMPLES = 4
"""How many samples a bin is taken to have along each axis, where its size decides that."""


def _sample_cycles(channels: int) -> int:
    return 20 + channels // 2


@register
class Warping(Native, kw_only=True):
    """The step of ``GridSample``."""

    kernel: int

    steering = (1,)

    def schedule(self, table: Table, _: Arguments, out: Array, x: Array, points: Array) -> None:
        (batch, height, width, channels), each = x.shape, math.prod(out.shape[1:-1])
        cycles, zeros = _sample_cycles(channels), table.hold(np.zeros(channels, FLOAT))
        with table.shared(batch * each * cycles) as limit:
            for (image, point), (images, count) in table.tiles((batch, each), limit // cycles, 16):
                table.call(
                    self.kernel,
                    images * count * cycles,
                    out=address_of(out) + (image * each + point) * channels * 4,
                    x=address_of(x) + image * height * width * channels * 4,
                    points=address_of(points) + (image * each + point) * 8,
                    zeros=zeros,
                    images=images,
                    count=count,
                    height=height,
                    width=width,
                    channels=channels,
                )


@register
class Aligning(Native, kw_only=True):
    """The step of ``RoiAlign``."""

    kernel: int

    checks = True
    steering = (1, 2)

    def schedule(
        self, table: Table, _: Arguments, out: Array, x: Array, regions: Array, images: Array
    ) -> None:
        total, out_height, out_width, channels = out.shape
        samples = (self.head.sampling_ratio or _ADAPTIVE_SAMPLES) ** 2
        cycles = out_width * samples * _sample_cycles(channels)
        with table.shared(total * out_height * cycles) as limit:
            for (first, top), (count, rows) in table.tiles(out.shape[:2], limit // cycles):
                table.call(
                    self.kernel,
                    count * rows * cycles,
                    out=address_of(out) + first * out[0].nbytes,
                    x=address_of(x),
                    regions=address_of(regions) + first * 16,
                    images=address_of(images) + first * images.itemsize,
                    scale=bits_of(self.head.spatial_scale, FLOAT),
                    count=count,
                    top=top,
                    rows=rows,
                    out_height=out_height,
                    out_width=out_width,
                    **dict(zip(("batch", "height", "width", "channels"), x.shape, strict=True)),
                )

    def explain(self, out: Array, x: Array, regions: Array, images: Array) -> None:
        self.head.check(x, regions, images)
