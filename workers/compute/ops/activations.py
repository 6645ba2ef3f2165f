"""Activations. Their kernels also work in place, so that other operators can end with one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import NUMBERS, SINGLE, WIDE_FLOATS, Operand, register
from trilane.workers.compute.ops.elementwise import Elementwise
from trilane.workers.compute.shapes import OperandError, Shape, Tensor
from trilane.workers.compute.workspace import CHUNK_ELEMENTS, Workspace

# erf(x) = tanh(c0 x + c1 x^3 + ...), to a relative error of 1e-7: a minimax fit on [0, 4.2].
# Past that the polynomial keeps growing, so no input needs clipping.
_ERF = (
    1.128379274,
    0.1027690549,
    -1.918271444e-4,
    -6.197893793e-4,
    8.763979459e-5,
    -5.669015902e-6,
    1.418930242e-7,
)
# x (1 + tanh(g)) / 2 = x / (1 + exp(-2 g)), and numpy's exp is faster than its tanh.
_GELU = {
    "none": [-2 * c / math.sqrt(2) ** (2 * k + 1) for k, c in enumerate(_ERF)],
    "tanh": [-2 * math.sqrt(2 / math.pi) * c for c in (1, 0.044715)],
}


def _odd_polynomial(
    work: Workspace, coefficients: Sequence[float], out: Array, x: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield cache-sized chunks of ``out``, of ``x``, and of c0 x + c1 x^3 + ..."""
    out, x = out.reshape(-1), x.reshape(-1)
    highest, *middle, lowest = (np.array(c, np.float32) for c in reversed(coefficients))
    for start in range(0, x.size, CHUNK_ELEMENTS):
        chunk = x[start : start + CHUNK_ELEMENTS]
        square, total = work.chunks[0, : chunk.size], work.chunks[1, : chunk.size]
        np.multiply(chunk, chunk, square)
        np.multiply(square, highest, total)
        for coefficient in middle:
            np.add(total, coefficient, total)
            np.multiply(total, square, total)
        np.add(total, lowest, total)
        np.multiply(total, chunk, total)
        yield out[start : start + CHUNK_ELEMENTS], chunk, total


@register
class Erf(Elementwise):
    types = SINGLE

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        for result, _, polynomial in _odd_polynomial(work, _ERF, out, x):
            np.tanh(polynomial, result)


@register
class Gelu(Elementwise):
    approximate: Literal["none", "tanh"] = "none"

    types = SINGLE

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        for result, chunk, total in _odd_polynomial(work, _GELU[self.approximate], out, x):
            np.exp(total, total)
            np.add(total, 1, total)
            np.divide(chunk, total, result)


@register
class Relu(Elementwise):
    types = NUMBERS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        if x.dtype.kind == "f":
            x.clip(0, math.inf, out=out)  # Twice as fast as ``maximum`` with a scalar.
        else:
            np.maximum(x, 0, out=out)


@register
class Sigmoid(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.negative(x, out)
        np.exp(out, out)
        np.add(out, 1, out)
        np.divide(1, out, out)


@register
class Tanh(Elementwise):
    types = WIDE_FLOATS
    ufunc = np.tanh


@register
class Clip(Elementwise):
    operands = (Operand("x"), Operand("min", optional=True), Operand("max", optional=True))
    types = NUMBERS

    def shape(self, x: Tensor, *bounds: Tensor | None) -> Shape:  # type: ignore[override]
        for bound in filter(None, bounds):
            if any(isinstance(dim, int) and dim != 1 for dim in bound.shape):
                raise OperandError(f"needs scalar bounds, got shape {bound.shape}")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, *bounds: Array | None) -> None:
        limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        low, high = (None if bound is None else bound.reshape(()) for bound in bounds)
        x.clip(limits.min if low is None else low, limits.max if high is None else high, out=out)


@register
class Clamp(Elementwise):
    """``Clip`` with constant bounds."""

    low: float
    high: float

    types = WIDE_FLOATS
    in_onnx = False

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        x.clip(self.low, self.high, out=out)


Activation: TypeAlias = Relu | Clamp | Gelu | Sigmoid | Tanh


def finish(
    work: Workspace,
    tile: Array,
    bias: Array | None,
    residual: Array | None,
    activation: Activation | None,
) -> None:
    """End a fused step on a contiguous tile of its result, while that is in the cache."""
    if bias is not None:
        np.add(tile, bias, tile)
    if residual is not None:
        np.add(tile, residual, tile)
    if activation is not None:
        activation.run(work, tile, tile)
