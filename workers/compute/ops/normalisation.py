"""Softmax and layer normalisation."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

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
