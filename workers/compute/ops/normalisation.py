"""Softmax, and normalisations."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.shapes import Shape, Tensor, check_broadcasts_to, resolve_axis
from trilane.workers.compute.workspace import Workspace, shaped

_SHORT_AXIS = 8
"""numpy reduces slowly along a last axis shorter than this."""


@register
class Softmax(Operator):
    axis: int = -1

    types = WIDE_FLOATS

    def shape(self, x: Tensor) -> Shape:
        resolve_axis(self.axis, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        axis = self.axis % x.ndim
        outer, size = math.prod(x.shape[:axis]), x.shape[axis]
        x, out = x.reshape(outer, size, -1), out.reshape(outer, size, -1)
        short = size < _SHORT_AXIS and x.shape[2] == 1
        totals, columns = work.scratch(x.dtype, x.size // size, x.size * short)
        if short:
            columns = shaped(columns, 1, size, outer)
            np.copyto(columns, x.T)
            self._along_middle(columns, columns, totals.reshape(1, 1, outer))
            np.copyto(out.T, columns)
        else:
            self._along_middle(out, x, totals.reshape(outer, 1, -1))

    @staticmethod
    def _along_middle(out: Array, x: Array, totals: Array) -> None:
        np.subtract(x, x.max(1, out=totals, keepdims=True), out)
        np.exp(out, out)
        np.divide(out, out.sum(1, out=totals, keepdims=True), out)


@register
class LogSoftmax(Operator):
    axis: int = -1

    types = WIDE_FLOATS

    def shape(self, x: Tensor) -> Shape:
        resolve_axis(self.axis, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        """The largest term is 1. Leaving it out of the sum keeps a tiny remainder exact."""
        largest = x.argmax(self.axis, keepdims=True)
        np.subtract(x, np.take_along_axis(x, largest, self.axis), out)
        terms = np.exp(out, shaped(work.scratch(x.dtype, x.size)[0], *x.shape))
        np.put_along_axis(terms, largest, np.take_along_axis(out, largest, self.axis), self.axis)
        out -= np.log1p(terms.sum(self.axis, keepdims=True))


@register
class LpNormalization(Operator):
    axis: int = -1
    p: Literal[1, 2] = 2
    least_norm: float = 0.0

    types = WIDE_FLOATS

    def shape(self, x: Tensor) -> Shape:
        resolve_axis(self.axis, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        norms = np.linalg.norm(x, self.p, self.axis, keepdims=True)
        np.divide(x, np.where(norms == 0, 1, norms.clip(self.least_norm)), out)


@register
class LRN(Operator):
    """Channels last. ``alpha`` weighs the mean of the squares in the window."""

    size: Annotated[int, Meta(ge=1)]
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    types = WIDE_FLOATS

    def shape(self, x: Tensor) -> Shape:
        resolve_axis(-1, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        squares = np.square(x, shaped(work.scratch(x.dtype, x.size)[0], *x.shape))
        np.copyto(out, squares)
        for gap in range(1, min(self.size // 2 + 1, x.shape[-1])):
            out[..., :-gap] += squares[..., gap:]
            if gap <= (self.size - 1) // 2:
                out[..., gap:] += squares[..., :-gap]
        out *= self.alpha / self.size
        out += self.bias
        np.divide(x, np.power(out, self.beta, out), out)


@register
class LayerNormalization(Operator):
    axis: int = -1
    epsilon: float = 1e-5
    stash_type: Literal[1] = 1

    operands = (Operand("x"), Operand("scale"), Operand("bias", optional=True))
    types = WIDE_FLOATS

    def shape(self, x: Tensor, scale: Tensor, bias: Tensor | None) -> Shape:
        resolve_axis(self.axis, x.rank)
        check_broadcasts_to(scale.shape, x.shape, "scale")
        check_broadcasts_to(bias.shape if bias else (), x.shape, "bias")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, scale: Array, bias: Array | None) -> None:
        size = math.prod(x.shape[self.axis :])
        rows, centred = x.reshape(-1, size), out.reshape(-1, size)
        moment, ones = work.scratch(x.dtype, len(rows), size)
        ones.fill(1)
        np.matmul(rows, ones, moment)
        moment /= size
        np.subtract(rows, moment[:, None], centred)
        np.vecdot(centred, centred, moment)
        moment /= size
        moment += self.epsilon
        np.divide(centred, np.sqrt(moment, moment)[:, None], centred)
        out *= scale
        if bias is not None:
            out += bias
