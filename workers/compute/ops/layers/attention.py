"""Scaled dot-product attention, its cache of keys and values, and rotary embeddings."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.normalisation import Softmax
from trilane.workers.compute.ops.base import INDICES, WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    TensorMeta,
    Unknown,
    broadcast,
    check_same,
    differ,
    is_static,
    resolve_axis,
    with_dim,
)
from trilane.workers.compute.workspace import Workspace


@register
class FusedAttention(Operator):
    """``softmax(scale * q @ k.T + mask) @ v`` for each head, broadcasting as those operators do.

    q, k, v and the result are (batch, position, head, feature), as projections give and take them.
    The mask broadcasts with (batch, head, query, key).
    """

    scale: float = 1.0
    nan_to_zero: bool = False
    """Whether a query whose keys are all masked gives zeros, as it does in PyTorch."""
    repeats: Annotated[int, Meta(ge=1)] | None = 1
    """How many neighbouring heads share each of k and v. ``None`` means as many as q needs."""
    heads_first: tuple[bool, bool] = (False, False)
    """Whether k, and whether v, is (batch, head, position, feature) instead, as a cache is."""
    broadcasts: bool = True
    """Whether q may be broadcast. If not, the result is known to have q's first three sizes."""

    operands = (Operand("q"), Operand("k"), Operand("v"), Operand("mask", optional=True))
    types = WIDE_FLOATS
    in_onnx = False
    foldable = False

    def shape(self, q: TensorMeta, k: TensorMeta, v: TensorMeta, mask: TensorMeta | None) -> Shape:
        if {q.rank, k.rank, v.rank} != {4} or (mask and mask.rank > 4):
            raise OperandError("needs operands of rank 4")
        k, v = (
            x if first else _permuted(x, 0, 2, 1, 3)
            for x, first in zip((k, v), self.heads_first, strict=True)
        )
        k, v = self._repeated(q, k, v)
        scores = MatMul().shape(_permuted(q, 0, 2, 1, 3), _permuted(k, 0, 1, 3, 2))
        scores = broadcast(scores, mask.shape) if mask else scores
        result = MatMul().shape(TensorMeta(scores), v)
        result = _permuted(TensorMeta(result), 0, 2, 1, 3).shape
        return result if self.broadcasts else _like(q, result)

    def _repeated(self, q: TensorMeta, k: TensorMeta, v: TensorMeta) -> list[TensorMeta]:
        if self.repeats == 1:
            return [k, v]
        heads, shared = q.shape[2], k.shape[1]
        if self.repeats:
            heads = shared * self.repeats
        if not shared or differ(shared, v.shape[1]) or differ(heads // shared * shared, heads):
            raise OperandError(f"cannot share {shared} keys and {v.shape[1]} values among {heads}")
        return [TensorMeta(with_dim(x.shape, 1, heads)) for x in (k, v)]

    def by_head(self, k: Array, v: Array) -> list[Array]:
        """View k and v as (batch, head, position, feature)."""
        pairs = zip((k, v), self.heads_first, strict=True)
        return [x if first else x.swapaxes(1, 2) for x, first in pairs]

    def run(
        self, work: Workspace, out: Array, q: Array, k: Array, v: Array, mask: Array | None
    ) -> None:
        k, v = (x.repeat(out.shape[2] // x.shape[1], 1) for x in self.by_head(k, v))
        scores = q.swapaxes(1, 2) @ k.swapaxes(2, 3) * self.scale
        work.checkpoint()
        scores = scores if mask is None else scores + mask
        if scores.size:
            Softmax().run(work, scores, scores)
        if self.nan_to_zero:
            scores[np.isnan(scores)] = 0
        out[...] = (scores @ v).swapaxes(1, 2)


def _like(x: TensorMeta, result: Shape) -> Shape:
    """Check that a result has the sizes of ``x`` on all axes but the last, and give it those."""
    if len(result) != x.rank or any(map(differ, result[:-1], x.shape)):
        raise OperandError(f"has operands that would broadcast shape {x.shape} to {result}")
    return (*x.shape[:-1], result[-1])


def _permuted(x: TensorMeta, *order: int) -> TensorMeta:
    return TensorMeta(tuple(x.shape[axis] for axis in order))


@register
class ExtendCache(Operator):
    """Gives each item's first ``kept`` positions of the past, then its new ones, and then zeros.

    The tensors are (batch, head, position, feature). The result has ``length`` positions, or as
    many as the past if that has more.
    """

    operands = (
        Operand("new"),
        Operand("past", optional=True),
        Operand("kept", INDICES),
        Operand("length", INDICES, decides_shape=True),
    )
    types = WIDE_FLOATS
    in_onnx = False

    def shape(
        self, new: TensorMeta, past: TensorMeta | None, kept: TensorMeta, length: TensorMeta
    ) -> Shape:
        if new.rank != 4 or (past and past.rank != 4):
            raise OperandError("needs keys and values of rank 4")
        have, wanted = past.shape[2] if past else 0, length.number()
        check_same(with_dim((past or new).shape, 2, 0), with_dim(new.shape, 2, 0), "cache")
        check_same(kept.shape, new.shape[:1], "list of lengths")
        sizes = have, wanted
        return with_dim(new.shape, 2, max(sizes) if is_static(sizes) else Unknown())

    def check(self, out: Array, new: Array, past: Array | None, kept: Array) -> None:
        """Raise if an item's positions do not fit. The native step calls it to explain that."""
        have, count = 0 if past is None else past.shape[2], new.shape[2]
        for start in kept.tolist():
            if not 0 <= start <= min(have, out.shape[2] - count):
                raise OperandError(
                    f"cannot put {count} positions after {start}, in a cache of {have} "
                    f"that grows to {out.shape[2]}"
                )

    def run(
        self, work: Workspace, out: Array, new: Array, past: Array | None, kept: Array, _: Array
    ) -> None:
        self.check(out, new, past, kept)
        past, count = new[:, :, :0] if past is None else past, new.shape[2]
        for item, start in enumerate(kept.tolist()):
            work.checkpoint()
            out[item, :, :start] = past[item, :, :start]
            out[item, :, start : start + count] = new[item]
            out[item, :, start + count :] = 0


@register
class Rotate(Operator):
    """A rotary position embedding: ``x * cos + turned(x) * sin``, with broadcasting.

    The features come in pairs, and turning makes (-b, a) of each (a, b).
    """

    interleaved: bool = False
    """Whether a pair is two neighbours. Otherwise it has a feature in each half of the axis."""
    broadcasts: bool = True
    """Whether x may be broadcast. If not, the result is known to have its shape."""

    operands = (Operand("x"), Operand("cos"), Operand("sin"))
    types = WIDE_FLOATS
    in_onnx = False

    def shape(self, x: TensorMeta, cos: TensorMeta, sin: TensorMeta) -> Shape:
        features = x.shape[resolve_axis(-1, x.rank)]
        if differ(features // 2 * 2, features):
            raise OperandError(f"needs an even number of features, got {features}")
        for angles in (cos, sin):
            check_same(angles.shape[-1:], (features,), "row of angles")
        result = (*broadcast(x.shape[:-1], cos.shape[:-1], sin.shape[:-1]), features)
        return result if self.broadcasts else _like(x, result)

    def run(self, work: Workspace, out: Array, x: Array, cos: Array, sin: Array) -> None:
        axis, pairs = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        a, b = np.unstack(x.reshape(*x.shape[:-1], *pairs), axis=axis)
        np.add(x * cos, np.stack([-b, a], axis).reshape(x.shape) * sin, out)
