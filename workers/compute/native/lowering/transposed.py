"""Rewrites a transposed convolution as a plain one, with filters for each phase of its stride.

The phases are then interleaved, and what lies in the padding is cut off.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.native.lowering.registry import is_constant
from trilane.workers.compute.ops.arithmetic.elementwise import Mul
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.layers.windows import Axis
from trilane.workers.compute.ops.structure.movement import Concat, Shape
from trilane.workers.compute.ops.structure.views import Reshape
from trilane.workers.compute.passes.rewrite import Site
from trilane.workers.compute.shapes import is_static

_MOST_GROWTH = 4
"""The most by which the weights may grow when zeros fill them out."""
_ANY_SIZE = 1 << 20
"""A stand-in for a dynamic size. No amount that is worked out here depends on it."""


class _Phases(NamedTuple):
    """One axis of the plain convolution, and what to cut off the ends of its interleaved result."""

    taps: int
    before: int
    after: int
    start: int
    surplus: int

    @classmethod
    def of(cls, axis: Axis, size: int) -> _Phases:
        """Work out one axis. The result's place ``q * stride + r`` is phase r of plain result q."""
        taps, end = -(-axis.span(1) // axis.stride), axis.before + axis.outputs
        first = min(axis.before // axis.stride, taps - 1)
        stop = max(-(-end // axis.stride), size)
        start, surplus = axis.before - first * axis.stride, stop * axis.stride - end
        return cls(taps, taps - 1 - first, stop - size, start, surplus)


def untranspose_convolution(site: Site) -> Value | None:
    op, x = site.op, site.operand(0)
    if not isinstance(op, ConvTranspose) or not x.shape or not is_constant(site.node.inputs[2]):
        return None
    weights, bias = site.operand(1).array, site.node.inputs[2]
    if weights is None or not weights.size or (op.output_shape and not is_static(x.shape[1:-1])):
        return None
    sizes = [size if isinstance(size, int) else _ANY_SIZE for size in x.shape]
    axes = op.axes(sizes, weights.shape[:-2])
    phases, strides = list(map(_Phases.of, axes, sizes[1:])), [axis.stride for axis in axes]
    reach = [phase.taps for phase in phases]
    growth = math.prod(reach + strides) / math.prod(weights.shape[:-2])
    size = int(growth * weights.nbytes)
    if len(axes) > 3 or growth > _MOST_GROWTH or not site.budget.spend(size):
        return None
    if bias and bias.array is not None:
        bias = constant(np.tile(bias.array.reshape(op.group, -1), math.prod(strides)).reshape(-1))
    pads = (*(phase.before for phase in phases), *(phase.after for phase in phases))
    filters = constant(_by_phase(weights, axes, reach, op.group))
    y = site.emit(Conv(pads=pads, group=op.group), x, filters, bias)
    y = _interleave(site, y, strides, op.group, weights.shape[-1])
    for axis, phase in enumerate(phases, 1):
        if phase.start or phase.surplus:
            y = site.cut(y, axis, phase.start, -phase.surplus or 2**62)
    return y


def _by_phase(weights: Array, axes: list[Axis], reach: list[int], groups: int) -> Array:
    """Make the weights of the plain convolution, with its filters as (group, *phase, filter)."""
    rank, (channels, filters) = len(axes), weights.shape[-2:]
    split = [n for taps, axis in zip(reach, axes, strict=True) for n in (taps, axis.stride)]
    full = np.zeros((*map(int.__mul__, split[::2], split[1::2]), channels, filters), weights.dtype)
    full[tuple(slice(0, axis.span(1), axis.dilation) for axis in axes)] = weights
    full = np.flip(full.reshape(*split, groups, -1, filters), tuple(range(0, 2 * rank, 2)))
    order = (*range(0, 2 * rank, 2), 2 * rank + 1, 2 * rank, *range(1, 2 * rank, 2), -1)
    return full.transpose(order).reshape(*reach, channels // groups, -1)


def _interleave(site: Site, y: Value, strides: list[int], groups: int, filters: int) -> Value:
    """Move the phases from the channels into the spatial axes."""
    rank, shape = len(strides), y.meta.shape
    split = site.reshape(y, *[0] * (rank + 1), groups, *strides, filters)
    pairs = (axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i))
    woven = site.transpose(split, 0, *pairs, rank + 1, 2 * rank + 2)
    sizes: Any = shape[1:-1]
    if is_static(sizes):
        return site.reshape(woven, 0, *np.multiply(sizes, strides).tolist(), groups * filters)
    scaled = site.emit(Mul(), site.emit(Shape(1, -1), y), ints(strides))
    wanted = site.emit(Concat(0), ints([0]), scaled, ints([groups * filters]))
    return site.emit(Reshape(), woven, wanted)
