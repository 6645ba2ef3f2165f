"""Activations. Their kernels also work in place, so that other operators can end with one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import NUMBERS, SINGLE, WIDE_FLOATS, Operand, register
from trilane.workers.compute.ops.elementwise import Elementwise
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, check_same
from trilane.workers.compute.workspace import Workspace


def _scalars(*values: float) -> list[Array]:
    """A ufunc takes a microsecond longer to start on a Python number than on one of these."""
    return [np.array(value, np.float32) for value in values]


# erf(x) = tanh(c0 x + c1 x^3 + ...), to a relative error of 1e-7: a minimax fit on [0, 4.2].
# Past that the polynomial keeps growing, so no input needs clipping.
_ERF = _scalars(
    1.128379274,
    0.1027690549,
    -1.918271444e-4,
    -6.197893793e-4,
    8.763979459e-5,
    -5.669015902e-6,
    1.418930242e-7,
)
_GELU_TANH = _scalars(math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715)
# The normal distribution's tail beyond z is (c0 + c1 z + ...)^-32, to within 2e-7 / max(z, 1): a
# minimax fit on [0, 7]. Five squarings cost far less than numpy's exp or tanh.
_TAIL = _scalars(
    1.02189716, 0.02547973512, 0.01048202968, 1.422002202e-3, -8.222676697e-5, 2.036619254e-5
)
_TAIL_SQUARINGS = 5
_ZERO, _TAIL_END, _INFINITY = _scalars(0, 20, math.inf)


def _chunks(work: Workspace, out: Array, x: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Cache-sized pieces of ``out`` and ``x``, each with two temporaries."""
    out, x, chunks = out.reshape(-1), x.reshape(-1), work.chunks.view(x.dtype)
    for start in range(0, x.size, chunks.shape[1]):
        piece = slice(start, start + chunks.shape[1])
        first, second = chunks[:, : x[piece].size]
        yield out[piece], x[piece], first, second


def _polynomial(out: Array, x: Array, coefficients: Sequence[Array]) -> None:
    np.multiply(x, coefficients[-1], out)
    for coefficient in coefficients[-2:0:-1]:
        out += coefficient
        out *= x
    out += coefficients[0]


def _tanh_of_odd(out: Array, x: Array, square: Array, coefficients: Sequence[Array]) -> None:
    """tanh(c0 x + c1 x³ + ...)"""
    _polynomial(out, np.square(x, square), coefficients)
    out *= x
    np.tanh(out, out)


@register
class Erf(Elementwise):
    types = SINGLE

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        for result, piece, square, total in _chunks(work, out, x):
            _tanh_of_odd(total, piece, square, _ERF)
            np.copyto(result, total)


@register
class Gelu(Elementwise):
    approximate: Literal["none", "tanh"] = "none"

    types = SINGLE

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        kernel = self._exact if self.approximate == "none" else self._by_tanh
        for arrays in _chunks(work, out, x):
            kernel(*arrays)

    @staticmethod
    def _exact(out: Array, x: Array, size: Array, total: Array) -> None:
        """x Φ(x) = max(x, 0) - |x| tail(|x|)"""
        np.absolute(x, size).clip(_ZERO, _TAIL_END, out=size)
        _polynomial(total, size, _TAIL)
        for _ in range(_TAIL_SQUARINGS):
            total *= total
        np.divide(size, total, total)
        x.clip(_ZERO, _INFINITY, out=out)
        out -= total

    @staticmethod
    def _by_tanh(out: Array, x: Array, square: Array, total: Array) -> None:
        _tanh_of_odd(total, x, square, _GELU_TANH)
        total += 1
        total *= 0.5
        np.multiply(x, total, out)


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


@register
class Requantise(Elementwise):
    """Round to a whole number of quantisation steps, within the type's range.

    Values are first moved away from ``origin`` by ``nudge``: one amount, or one for each channel.
    """

    low: float
    high: float
    nudge: tuple[float, ...] = ()
    origin: float = 0.0

    types = SINGLE
    in_onnx = False

    def shape(self, x: Tensor) -> Shape:  # type: ignore[override]
        if len(self.nudge) > 1:
            check_same(x.shape[-1:], (len(self.nudge),), "last axis")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        if self.nudge:
            amounts = np.array(self.nudge, np.float32).squeeze()
            x = np.add(x, np.copysign(amounts, x - self.origin if self.origin else x), out)
        np.rint(x, out).clip(self.low, self.high, out=out)


@register
class LeakyRelu(Elementwise):
    alpha: float = 0.01

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        pick = np.maximum if self.alpha <= 1 else np.minimum
        for result, piece, leak, _ in _chunks(work, out, x):
            if self.alpha:
                pick(piece, np.multiply(piece, self.alpha, leak), out=result)
            else:  # 0 times infinity would be no number
                piece.clip(0, math.inf, out=result)


@register
class Elu(Elementwise):
    alpha: float = 1.0

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        for result, piece, below, _ in _chunks(work, out, x):
            np.expm1(piece.clip(-math.inf, 0, out=below), below)
            below *= self.alpha
            np.add(piece.clip(0, math.inf, out=result), below, result)


@register
class Softplus(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
        for result, piece, rest, _ in _chunks(work, out, x):
            np.log1p(np.exp(np.copysign(piece, -1, rest), rest), rest)
            np.add(piece.clip(0, math.inf, out=result), rest, result)


@register
class HardSigmoid(Elementwise):
    alpha: float = 0.2
    beta: float = 0.5

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.add(np.multiply(x, self.alpha, out), self.beta, out).clip(0, 1, out=out)


@register
class HardSwish(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        for result, piece, gate, _ in _chunks(work, out, x):
            HardSigmoid(1 / 6, 0.5).run(work, gate, piece)
            np.multiply(piece, gate, result)


Activation: TypeAlias = (
    Relu
    | Clamp
    | Requantise
    | Gelu
    | Sigmoid
    | Tanh
    | LeakyRelu
    | Elu
    | Softplus
    | HardSigmoid
    | HardSwish
)


def finish(
    work: Workspace, tile: Array, addend: Array | None, activation: Activation | None
) -> None:
    """End a fused step on a contiguous tile of its result, while that is in the cache."""
    if addend is not None:
        np.add(tile, addend, tile)
    if activation is not None:
        activation.run(work, tile, tile)
