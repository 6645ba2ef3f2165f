"""Computes once what a model computes several times, and drops what changes nothing.

Exporters ask for a dynamic size anew at each use, and so a model may have several times as many
nodes for shapes as for arithmetic. Each costs nothing in a run, but something in every new plan.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby

import msgspec
import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Node, Value, constant, make_node
from trilane.workers.compute.limits import MAX_ELEMENTS
from trilane.workers.compute.ops.arithmetic.elementwise import Binary
from trilane.workers.compute.ops.arithmetic.logic import Equal, Where
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.structure.movement import Concat, Expand, Shape, Slice, Transpose
from trilane.workers.compute.ops.structure.views import Reshape
from trilane.workers.compute.passes.rewrite import Rule, Site, operand, producer
from trilane.workers.compute.passes.simplify import fold_constants
from trilane.workers.compute.shapes import Unknown, broadcast, is_small


def identity(value: Value | None) -> Hashable:
    """Return what tells a value from others. Small constants with the same elements are alike."""
    if value and value.array is not None and is_small(value.shape):
        return value.dtype, value.shape, value.array.tobytes()
    return value


def _first(site: Site, node: Node) -> Node:
    """Return the first node of this pass that does what this one does."""
    key = msgspec.msgpack.encode(node.op), *map(identity, node.inputs)
    first: Node = site.seen.setdefault(key, node)
    return first


def _emit_once(site: Site, op: Operator, *inputs: Value) -> Value:
    return _first(site, make_node(op, inputs, site.sources)).outputs[0]


def fold_once(site: Site) -> Value | None:
    """Fold constants, so that nodes that rearrange the same weights alike share one copy."""
    if any(x and x.array is None for x in site.node.inputs):
        return fold_constants(site)
    key = fold_once, _first(site, site.node)
    if key not in site.seen:
        site.seen[key] = fold_constants(site)
    folded: Value | None = site.seen[key]
    return folded


def merge_duplicate(site: Site) -> Sequence[Value] | None:
    if site.has_control_flow or not site.op.foldable:
        return None
    first = _first(site, site.node)
    return None if first is site.node else first.outputs


def rebuild_sizes(site: Site) -> Value | None:
    """Make a list of sizes straight from constants and from the places where each size came up.

    A size comes up in the first tensor whose shape is asked for, or as the first result that is
    just that number. The nodes that picked, moved and joined the sizes then have no readers.
    """
    result, sizes = site.result, site.result.data
    if site.has_control_flow or len(site.node.outputs) > 1:
        return None
    if sizes is None or not sizes.dtype.hasobject or sizes.ndim > 1:
        return None
    if result.dtype != np.int64:  # A number that is not a size may have lost its upper half.
        site.seen.update((n, None) for n in sizes.flat if not _is_size(site, n))
        return None
    if any(site.seen.get(n, n) is None for n in sizes.flat if isinstance(n, Unknown)):
        return None
    new = [n for n in sizes.flat if isinstance(n, Unknown) and n not in site.seen]
    if isinstance(site.op, Shape):
        x = site.operand(0)
        x = operand(node, 0) if (node := producer(x, Transpose)) else x
        site.seen.update((size, (x, x.meta.shape.index(size))) for size in new)
    elif new:
        site.seen.update((size, (result, None)) for size in new if sizes.size == 1)
        return None
    parts = []
    for known, run in groupby(sizes.flat, lambda size: not isinstance(size, Unknown)):
        numbers = list(run)
        parts += [ints(numbers)] if known else [_size(site, size) for size in numbers]
    listed = _emit_once(site, Concat(0), *parts) if len(parts) > 1 else parts[0]
    return listed if sizes.ndim else _emit_once(site, Reshape(), listed, ints([]))


def _size(site: Site, size: Unknown) -> Value:
    """Return a list of one size."""
    x, axis = site.seen[size]
    if axis is not None:
        return _emit_once(site, Shape(axis, axis + 1), x)
    return x if x.rank else _emit_once(site, Reshape(), x, ints([1]))


def settle_sign(site: Site) -> Value | None:
    """Compare a shape with negative numbers, as PyTorch does to see if an ``expand`` has a -1."""
    if not isinstance(site.op, Equal):
        return None
    sizes, numbers = site.operand(0).data, site.operand(1).array
    if sizes is None or numbers is None or not (numbers < 0).all():
        return None
    if not all(_is_size(site, size) for size in sizes.flat):
        return None
    return constant(np.zeros(np.broadcast_shapes(sizes.shape, numbers.shape), bool))


def _is_size(site: Site, number: Unknown | int) -> bool:
    if isinstance(number, Unknown):
        origin = site.seen.get(number)
        return origin is not None and origin[1] is not None
    return number >= 0


def drop_needless(site: Site) -> Value | None:
    """Drop a ``Slice``, an ``Expand`` or a ``Where`` whose result is one of its operands."""
    op, inputs, shape = site.op, site.node.inputs, site.result.shape
    if shape is None:
        return None
    if isinstance(op, Slice):
        starts, ends, _, steps = (x.array if x else np.ones(()) for x in inputs[1:])
        whole = _all_are(starts, 0) and _all_are(steps, 1)
        return inputs[0] if whole and ends is not None and (ends >= MAX_ELEMENTS).all() else None
    if isinstance(op, Expand) and site.operand(1).meta.dims() == site.operand(0).shape:
        return inputs[0]
    if isinstance(op, Where) and _all_are(site.operand(0).array, 0):
        return inputs[2] if {site.operand(i).shape for i in range(3)} == {shape} else None
    return None


def _all_are(array: Array | None, number: int) -> bool:
    return array is not None and bool((array == number).all())


def broadcast_in_place(site: Site) -> Value | None:
    """Leave out an ``Expand`` to the other operand's shape, as in ``x + zeros_like(x)``."""
    if not isinstance(site.op, Binary) or site.result.shape is None:
        return None
    inputs = [site.operand(0), site.operand(1)]
    for position, (x, other) in enumerate((inputs, inputs[::-1])):
        if (node := producer(x, Expand)) and x.shape == other.shape:
            inputs[position] = small = operand(node, 0)
            wanted = operand(node, 1).meta.dims()
            if broadcast(small.meta.shape, other.meta.shape) == other.shape == wanted:
                return site.emit(site.op, *inputs, fusing=[node])
            break
    return None


RULES: list[Rule] = [settle_sign, drop_needless, broadcast_in_place, rebuild_sizes, merge_duplicate]
