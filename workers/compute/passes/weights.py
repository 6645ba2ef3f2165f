"""Folds the scales and shifts that follow a convolution, product or normalisation into it."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul
from trilane.workers.compute.ops.arithmetic.normalisation import LayerNormalization
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.matmul import Linear, MatMul
from trilane.workers.compute.passes.rewrite import Site, either_order, operand


def use_linear(site: Site) -> Value | None:
    """Replace a product with a constant matrix by ``Linear``, which can take a bias."""
    if not isinstance(site.op, MatMul) or site.result.dtype not in Linear.types:
        return None
    x, weights = site.operand(0), site.operand(1)
    if weights.array is None or weights.rank != 2:
        return None
    return site.emit(Linear(), x, weights)


def _per_channel(value: Value, target: Value) -> Array | None:
    """Return a finite constant as a vector, if it varies only along the target's last axis."""
    array = value.array
    if array is None or not target.shape or array.ndim > len(target.shape):
        return None
    channels = target.shape[-1]
    if not isinstance(channels, int) or array.size not in (1, channels):
        return None
    if any(dim != 1 for dim in array.shape[:-1]) or not np.isfinite(array).all():
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def fuse_scale_or_shift(site: Site) -> Value | None:
    """Fold a constant factor or term into the weights and bias of the layer before it.

    That covers biases, and batch normalisation, which importers write as a scale and a shift.
    """
    if not isinstance(site.op, Add | Mul):
        return None
    for result, other in either_order(site.node):
        node = site.sole_producer(result, Conv, Linear, LayerNormalization)
        if not node or (vector := _per_channel(other, result)) is None:
            continue
        x, weights, bias = operand(node, 0), operand(node, 1), node.inputs[2]
        offsets = bias.array if bias else np.zeros_like(vector)
        if weights.array is None or offsets is None:
            continue
        # Layers that share their weights, as ALBERT's do, go on sharing them.
        scales = isinstance(site.op, Mul)
        key = scales, weights, bias, other, len(vector)
        if key not in site.seen:
            if not site.budget.spend(offsets.nbytes + scales * weights.array.nbytes):
                continue
            site.seen[key] = (
                (constant(weights.array * vector), bias and constant(offsets * vector))
                if scales
                else (weights, constant(offsets + vector))
            )
        return site.emit(node.op, x, *site.seen[key], fusing=[node])
    return None
