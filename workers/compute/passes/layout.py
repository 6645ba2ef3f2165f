"""Moves transposes towards the outputs until they cancel.

Importers wrap each channels-first convolution and pool in two transposes. After this pass a
network stays channels last from its first convolution to its last.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Node, Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Clip
from trilane.workers.compute.ops.arithmetic.elementwise import (
    Elementwise,
    Mul,
    Pow,
    Reciprocal,
    Sqrt,
    Sub,
)
from trilane.workers.compute.ops.arithmetic.normalisation import (
    LayerNormalization,
    LogSoftmax,
    Softmax,
)
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMean, Reduction
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.structure.movement import Concat, Slice, Transpose
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.ops.structure.views import View
from trilane.workers.compute.passes.rewrite import Site, operand, producer, scalar
from trilane.workers.compute.shapes import Shape, product


def _order(value: Value | None) -> tuple[int, ...] | None:
    """Return the order of the transpose that makes a value, if a transpose does."""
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
    if order is None or not producer(site.operand(0), Transpose):
        return None
    return transposed(site, site.operand(0), order)


def sink_past_elementwise(site: Site) -> Value | None:
    """Move a transpose past an elementwise operator, or a ``Concat``, whose axis then changes."""
    op, inputs = site.op, site.node.inputs
    if not isinstance(op, Elementwise | Concat) or isinstance(op, Clip):
        return None
    heavy = [x for x in inputs if x and x.array is None and not _is_light(x, site)]
    orders = {_order(value) for value in heavy}
    if len(orders) != 1 or not (order := orders.pop()) or len(order) != site.result.rank:
        return None
    if not site.budget.spend(sum(x.array.nbytes for x in inputs if x and x.array is not None)):
        return None
    if isinstance(op, Concat):
        op = Concat(order[op.axis])
    result = site.emit(op, *(_untransposed(site, value, order) for value in inputs if value))
    return transposed(site, result, order)


def _is_light(x: Value, site: Site) -> bool:
    """Whether an operand is broadcast, so that transposing it costs little."""
    if x.shape is None or site.result.shape is None or isinstance(site.op, Concat):
        return False
    return sum(n != 1 for n in x.shape) < sum(n != 1 for n in site.result.shape)


def _untransposed(site: Site, value: Value, order: tuple[int, ...]) -> Value:
    """Return the value whose transpose by ``order`` is this one."""
    if not value.rank:
        return value
    missing, inverse = len(order) - value.rank, np.argsort(order).tolist()
    if value.array is not None:
        return constant(value.array.reshape((1,) * missing + value.array.shape).transpose(inverse))
    if value.node and _order(value) == order:
        return operand(value.node, 0)
    return transposed(site, site.unsqueeze(value, *range(missing)) if missing else value, inverse)


def sink_past_listed_axes(site: Site) -> Value | None:
    """Move a transpose past an operator that names the axes that it changes."""
    op, x, others = site.op, site.operand(0), list(site.node.inputs[1:])
    if not isinstance(op, Resize | Pad | Slice | Softmax | LogSoftmax) or x.array is not None:
        return None
    if not (order := _order(x)) or site.result.shape is None:
        return None
    if isinstance(op, Resize):
        op = replace(op, axes=tuple(order[axis] for axis in op.resized_axes(len(order))))
    elif isinstance(op, Softmax | LogSoftmax):
        op = replace(op, axis=order[op.axis])
    else:  # Pad and Slice both take their axes as the fourth operand.
        every = range(len(order) if isinstance(op, Pad) else len(site.operand(1).meta.dims()))
        listed = others[2].meta.ints() if others[2] else every
        others[2] = constant([order[axis] for axis in listed], np.int64)
    return transposed(site, site.emit(op, _untransposed(site, x, order), *others), order)


def sink_past_reduction(site: Site) -> Value | None:
    op, x = site.op, site.operand(0)
    if not isinstance(op, Reduction) or site.result.shape is None:
        return None
    if x.array is not None or not (order := _order(x)):
        return None
    axes = [order[axis] for axis in op.reduced_axes(len(order), site.node.operands()[1])]
    kept = [axis for axis in order if op.keepdims or axis not in axes]
    exact = replace(op, noop_with_empty_axes=1)
    result = site.emit(exact, _untransposed(site, x, order), constant(axes, np.int64))
    return transposed(site, result, [sorted(kept).index(axis) for axis in kept])


def sink_past_normalisation(site: Site) -> Value | None:
    """Move a transpose past an instance normalisation, by writing that out as two means.

    The difference from the mean is computed twice, as that costs less than storing it.
    """
    op, x = site.op, site.operand(0)
    if not isinstance(op, LayerNormalization) or x.array is not None or not (order := _order(x)):
        return None
    rank, (_, scale, bias) = len(order), site.node.inputs
    if order != (0, rank - 1, *range(1, rank - 1)) or op.axis % rank != 2:
        return None
    if bias or scalar(scale) != 1 or not op.centres:
        return None
    x, spatial = _untransposed(site, x, order), ints(range(1, rank - 1))
    mean = site.emit(ReduceMean(), x, spatial)
    squares = site.emit(Pow(), site.emit(Sub(), mean, x), constant(2, x.dtype))
    variance = site.plus(site.emit(ReduceMean(), squares, spatial), op.epsilon)
    factor = site.emit(Reciprocal(), site.emit(Sqrt(), variance))
    return transposed(site, site.emit(Mul(), site.emit(Sub(), x, mean), factor), order)


def sink_past_reshape(site: Site) -> Value | None:
    """Move a transpose past a reshape.

    That works if each run of axes that the reshape merges or splits was together before the
    transpose too.
    """
    x, new = site.operand(0), site.result.shape
    if not isinstance(site.op, View) or x.array is not None or not (order := _order(x)):
        return None
    if not x.shape or not new or not (runs := _matching_runs(x.shape, new)):
        return None
    # An axis of size 1 can stand anywhere, so it does not keep others apart.
    places = sorted(order[axis] for axis, size in enumerate(x.shape) if size != 1)
    groups = [
        ([places.index(order[a]) for a in old if x.shape[a] != 1], old, to) for old, to in runs
    ]
    if any(ranks and max(ranks) - min(ranks) >= len(ranks) for ranks, _, _ in groups):
        return None
    groups.sort(key=lambda g: places[min(g[0])] if g[0] else order[g[1][0]] if g[1] else -1)
    inner = [order[axis] for _, old, _ in groups for axis in old]
    outer = [axis for _, _, to in groups for axis in to]
    source = _untransposed(site, x, order)
    if any(ranks != sorted(ranks) for ranks, _, _ in groups):
        if outer == sorted(outer):
            return None
        source = transposed(site, source, inner)
    sizes = [new[axis] for axis in outer]
    kept = [0 if source.meta.shape[i : i + 1] == (n,) else n for i, n in enumerate(sizes)]
    wanted = [n if isinstance(n, int) else -1 for n in kept]
    if wanted.count(-1) > 1:
        return None
    return transposed(site, site.reshape(source, *wanted), np.argsort(outer).tolist())


def _matching_runs(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Cut two shapes into the shortest runs of axes that are known to have equal sizes."""
    runs, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        a, b = old[i : i + 1], new[j : j + 1]
        m, n = (1, 1) if a == b else (1, 0) if a == (1,) else (0, 1) if b == (1,) else (1, 1)
        while old[i : i + m] != new[j : j + n]:
            have, need = product(old[i : i + m]), product(new[j : j + n])
            if not isinstance(have, int) or not isinstance(need, int) or not have * need:
                return []
            if i + m > len(old) or j + n > len(new):
                return []
            if have == need:
                break
            m, n = m + (have < need), n + (need < have)
        runs.append((range(i, i + m), range(j, j + n)))
        i, j = i + m, j + n
    return [] if 0 in old else runs
