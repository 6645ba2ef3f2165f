"""Moves transposes towards the outputs until they cancel.

Importers wrap each channels-first convolution and pool in two transposes. After this pass a
network stays channels last from its first convolution to its last.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from trilane.workers.compute.graph import Node, Value, constant
from trilane.workers.compute.ops.activations import Clip, Requantise
from trilane.workers.compute.ops.elementwise import Elementwise
from trilane.workers.compute.ops.movement import Concat, Slice, Transpose
from trilane.workers.compute.ops.normalisation import Softmax
from trilane.workers.compute.ops.padding import Pad
from trilane.workers.compute.ops.reductions import Reduction
from trilane.workers.compute.ops.resize import Resize
from trilane.workers.compute.passes.rewrite import Site, maker, operand


def _order(value: Value | None) -> tuple[int, ...] | None:
    """The order of the transpose that makes a value."""
    if value and value.node and isinstance(value.node.op, Transpose) and value.rank is not None:
        return value.node.op.order(value.rank)
    return None


def transposed(site: Site, x: Value, order: Sequence[int], fusing: Sequence[Node] = ()) -> Value:
    """Transpose a value, merging with the transpose that made it."""
    if (earlier := _order(x)) is not None and x.node:
        order, fusing = [earlier[axis] for axis in order], [x.node, *fusing]
        x = operand(x.node, 0)
    if list(order) == sorted(order):
        return x
    return site.emit(Transpose(tuple(order)), x, fusing=fusing)


def merge_transposes(site: Site) -> Value | None:
    order = _order(site.result)
    if order is None or not maker(site.operand(0), Transpose):
        return None
    return transposed(site, site.operand(0), order)


def sink_past_elementwise(site: Site) -> Value | None:
    """Also past ``Concat``, which treats every axis but one alike."""
    op, inputs = site.op, site.node.inputs
    if not isinstance(op, Elementwise | Concat) or isinstance(op, Clip | Requantise):
        return None
    orders = {_order(value) for value in inputs if value and value.array is None}
    if len(orders) != 1 or not (order := orders.pop()) or len(order) != site.result.rank:
        return None
    if not site.budget.spend(sum(x.array.nbytes for x in inputs if x and x.array is not None)):
        return None
    if isinstance(op, Concat):
        op = Concat(order[op.axis])
    result = site.emit(op, *(_untransposed(value, order) for value in inputs if value))
    return transposed(site, result, order)


def _untransposed(value: Value, order: tuple[int, ...]) -> Value:
    if value.array is None:
        assert value.node
        return operand(value.node, 0)
    if not value.rank:
        return value
    full_rank = value.array.reshape((1,) * (len(order) - value.rank) + value.array.shape)
    return constant(full_rank.transpose(np.argsort(order)))


def sink_past_listed_axes(site: Site) -> Value | None:
    """For the operators that name the axes that they change, and leave the others alone."""
    op, x, others = site.op, site.operand(0), list(site.node.inputs[1:])
    if not isinstance(op, Resize | Pad | Slice | Softmax) or x.array is not None:
        return None
    if not (order := _order(x)) or site.result.shape is None:
        return None
    if isinstance(op, Resize):
        op = replace(op, axes=tuple(order[axis] for axis in op.resized_axes(len(order))))
    elif isinstance(op, Softmax):
        op = Softmax(order[op.axis])
    else:  # Both have their axes after two other operands.
        every = range(len(order) if isinstance(op, Pad) else len(site.operand(1).tensor.dims()))
        listed = others[2].tensor.ints() if others[2] else every
        others[2] = constant([order[axis] for axis in listed], np.int64)
    return transposed(site, site.emit(op, _untransposed(x, order), *others), order)


def sink_past_reduction(site: Site) -> Value | None:
    op, x = site.op, site.operand(0)
    if not isinstance(op, Reduction) or site.result.shape is None:
        return None
    if x.array is not None or not (order := _order(x)):
        return None
    axes = [order[axis] for axis in op.reduced_axes(len(order), site.node.operands()[1])]
    kept = [axis for axis in order if op.keepdims or axis not in axes]
    exact = replace(op, noop_with_empty_axes=1)
    result = site.emit(exact, _untransposed(x, order), constant(axes, np.int64))
    return transposed(site, result, [sorted(kept).index(axis) for axis in kept])
