"""Operators that make or run along sequences of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import (
    INDICES,
    INTEGERS,
    SINGLE,
    WIDE_FLOATS,
    Operand,
    Operator,
    register,
)
from trilane.workers.compute.shapes import Shape, TensorMeta, resolve_axis
from trilane.workers.compute.workspace import DType, Workspace


@register
class Range(Operator):
    stash_type: Literal[1] = 1

    operands = tuple(Operand(name, decides_shape=True) for name in ("start", "limit", "delta"))
    types = WIDE_FLOATS | INTEGERS

    def shape(self, *operands: TensorMeta) -> Shape:
        start, limit, delta = numbers = [operand.number() for operand in operands]
        if shapes.Unknown in map(type, numbers):
            return (shapes.Unknown(),)
        if delta == 0 or not all(map(math.isfinite, numbers)):
            raise shapes.OperandError(f"cannot count from {start} to {limit} in steps of {delta}")
        count = -((start - limit) // delta) if isinstance(delta, int) else (limit - start) / delta
        return (math.ceil(min(max(count, 0), 2**62)),)

    def run(self, work: Workspace, out: Array, start: Array, limit: Array, delta: Array) -> None:
        np.multiply(np.arange(len(out)), delta.reshape(()), out, casting="unsafe")
        out += start.reshape(())


@register
class CumSum(Operator):
    exclusive: Literal[0, 1] = 0
    reverse: Literal[0, 1] = 0

    operands = (Operand("x"), Operand("axis", INDICES))
    types = WIDE_FLOATS | INTEGERS
    ufunc: ClassVar[Any] = np.add

    def shape(self, x: TensorMeta, axis: TensorMeta) -> Shape:
        if isinstance(known := axis.number(), int):
            resolve_axis(known, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, axis: Array) -> None:
        along, direction = resolve_axis(axis.item(), x.ndim), -1 if self.reverse else 1
        x, out = (np.moveaxis(array, along, 0)[::direction] for array in (x, out))
        if self.exclusive:
            out[0] = self.ufunc.identity
            x, out = x[:-1], out[1:]
        self.ufunc.accumulate(x, 0, x.dtype, out)


@register
class CumProd(CumSum):
    ufunc = np.multiply


@register
class NGram(Operator):
    """Turns (..., tokens) into (..., windows, n), leaving out ``skip`` between neighbours."""

    n: Annotated[int, Meta(ge=1, le=2**16)]
    skip: Annotated[int, Meta(ge=0, le=2**16)] = 0

    types = INTEGERS
    in_onnx = False

    def shape(self, x: TensorMeta) -> Shape:
        count = x.shape[resolve_axis(-1, x.rank)] - (self.n - 1) * (self.skip + 1)
        return (*x.shape[:-1], max(count, 0) if isinstance(count, int) else count, self.n)

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        span = x.shape[-1] - out.shape[-2] + 1
        windows = np.lib.stride_tricks.sliding_window_view(x, span, axis=-1)
        np.copyto(out, windows[..., :: self.skip + 1])


def _fingerprint() -> Callable[[bytes], int]:
    """Return FarmHash's function, whose package is installed only where it has wheels."""
    try:
        import farmhash
    except ImportError:
        raise NotSupportedError("a daemon that lacks the package cityhash") from None
    return farmhash.Fingerprint64  # type: ignore[no-any-return]


@register
class LshBits(Operator):
    """Gives a bit for each seed: whether the weighted sum of the rows' fingerprints is positive."""

    operands = (Operand("x"), Operand("seeds", SINGLE), Operand("weights", SINGLE, optional=True))
    in_onnx = False
    foldable = False

    def dtype(self, shared: DType) -> DType:
        _fingerprint()
        return np.dtype(np.int32)

    def shape(self, x: TensorMeta, seeds: TensorMeta, weights: TensorMeta | None) -> Shape:
        resolve_axis(0, x.rank)
        if weights:
            shapes.check_same(weights.shape, x.shape[:1], "list of weights")
        return seeds.shape

    def run(
        self, work: Workspace, out: Array, x: Array, seeds: Array, weights: Array | None
    ) -> None:
        rows = [row.tobytes() for row in x]
        for place in np.ndindex(seeds.shape):
            work.checkpoint()
            keys = map(seeds[place].tobytes().__add__, rows)
            prints = np.fromiter(map(_fingerprint(), keys), np.uint64).view(np.int64)
            out[place] = (prints.astype(np.float64) * (1 if weights is None else weights)).sum() > 0
