"""Softmax, and normalisations."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.shapes import Shape, TensorMeta, check_broadcasts_to, resolve_axis
from trilane.workers.compute.workspace import Workspace


class AlongAxis(Operator):
    """An operator that rescales each line of a tensor along ``axis``."""

    axis: int = -1

    types = WIDE_FLOATS

    def shape(self, x: TensorMeta) -> Shape:
        resolve_axis(self.axis, x.rank)
        return x.shape


@register
class Softmax(AlongAxis):
    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.exp(x - x.max(self.axis, keepdims=True), out)
        out /= out.sum(self.axis, keepdims=True)


@register
class LogSoftmax(AlongAxis):
    def run(self, work: Workspace, out: Array, x: Array) -> None:
        """The sum's largest term is 1. Leaving it out, for log1p, keeps a tiny remainder exact."""
        largest = x.argmax(self.axis, keepdims=True)
        np.subtract(x, np.take_along_axis(x, largest, self.axis), out)
        terms = np.exp(out)
        np.put_along_axis(terms, largest, np.take_along_axis(out, largest, self.axis), self.axis)
        out -= np.log1p(terms.sum(self.axis, keepdims=True))


@register
class LpNormalization(AlongAxis):
    """Divides each line by its norm, or by ``least_norm`` if that is more."""

    p: Literal[1, 2] = 2
    least_norm: float = 0.0

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        norms = np.linalg.norm(x, self.p, self.axis, keepdims=True)
        np.divide(x, np.where(norms == 0, 1, norms.clip(self.least_norm)), out)


@register
class LRN(Operator):
    """Local response normalisation, channels last. ``alpha`` weighs the window's mean square."""

    size: Annotated[int, Meta(ge=1)]
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    types = WIDE_FLOATS

    def shape(self, x: TensorMeta) -> Shape:
        resolve_axis(-1, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        squares = np.square(x)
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
    centres: ClassVar[bool] = True
    """Whether it first subtracts the mean."""

    def shape(self, x: TensorMeta, scale: TensorMeta, bias: TensorMeta | None) -> Shape:
        resolve_axis(self.axis, x.rank)
        check_broadcasts_to(scale.shape, x.shape, "scale")
        check_broadcasts_to(bias.shape if bias else (), x.shape, "bias")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, scale: Array, bias: Array | None) -> None:
        axes = tuple(range(self.axis % x.ndim, x.ndim))
        np.subtract(x, x.mean(axes, keepdims=True) if self.centres else 0, out)
        out /= np.sqrt(np.square(out).mean(axes, keepdims=True) + self.epsilon)
        out *= scale
        if bias is not None:
            out += bias


@register
class RMSNormalization(LayerNormalization):
    centres = False
