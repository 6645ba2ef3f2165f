"""Constant folding, and the removal of nodes that do nothing."""

from __future__ import annotations

import math

import numpy as np

from trilane.workers.compute.ir.graph import WORKSPACE, Value, constant
from trilane.workers.compute.limits import MAX_FOLDED_BYTES, MIB
from trilane.workers.compute.ops.arithmetic.activations import Clamp, Clip
from trilane.workers.compute.ops.arithmetic.elementwise import Cast
from trilane.workers.compute.ops.structure.movement import Transpose
from trilane.workers.compute.ops.structure.views import Identity, Reshape
from trilane.workers.compute.passes.rewrite import Site, scalar
from trilane.workers.compute.shapes import is_static


def fold_constants(site: Site) -> Value | None:
    """Compute a node whose operands are constant. A big result is left to run time."""
    node, result = site.node, site.result
    if len(node.outputs) > 1 or result.shape is None or not is_static(result.shape):
        return None
    if result.array is not None:
        return constant(result.array)
    arrays = [value.array for value in node.inputs if value]
    if not site.op.foldable or any(array is None for array in arrays):
        return None
    if isinstance(site.op, Transpose) and (x := arrays[0]) is not None and x.nbytes >= MIB:
        # Weights are rearranged again when they are packed, so a copy here would be a third one.
        return Value(result.dtype, result.shape, x.transpose(site.op.perm))
    elements = math.prod(result.shape)
    size = elements * result.dtype.itemsize
    grows = elements > sum(array.size for array in arrays if array is not None)
    if (grows and size > MAX_FOLDED_BYTES) or not site.budget.spend(size):
        return None
    (folded,) = site.op.evaluate(WORKSPACE, node.operands(), [result.shape], [result.dtype])
    return constant(folded)


def drop_identity(site: Site) -> Value | None:
    op, x = site.op, site.operand(0)
    same_type = isinstance(op, Cast) and x.dtype == site.result.dtype
    same_order = isinstance(op, Transpose) and x.rank and op.perm == tuple(range(x.rank))
    same_shape = isinstance(op, Reshape) and x.shape is not None and x.shape == site.result.shape
    return x if isinstance(op, Identity) or same_type or same_order or same_shape else None


def fix_reshape(site: Site) -> Value | None:
    """Replace a computed shape by a constant, if what it computes is the input's own sizes."""
    if not isinstance(site.op, Reshape):
        return None
    x, wanted = site.operand(0), site.operand(1)
    if x.shape is None or wanted.data is None or wanted.array is not None:
        return None
    dims = wanted.meta.dims()
    fixed = tuple(0 if x.shape[axis : axis + 1] == (dim,) else dim for axis, dim in enumerate(dims))
    if not is_static(fixed) or (site.op.allowzero and 0 in dims):
        return None
    return site.emit(Reshape(), x, constant(fixed, np.int64))


def fix_clip(site: Site) -> Value | None:
    """Replace a ``Clip`` of floats whose bounds are constant by a ``Clamp``."""
    if not isinstance(site.op, Clip) or site.result.dtype not in Clamp.types:
        return None
    x, *bounds = site.node.inputs
    limit = float(np.finfo(site.result.dtype).max)
    low = scalar(bounds[0]) if bounds[0] else -limit
    high = scalar(bounds[1]) if bounds[1] else limit
    return None if low is None or high is None else site.emit(Clamp(low, high), x)
