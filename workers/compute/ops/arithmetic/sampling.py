"""Operators that draw random numbers.

Each run makes its own generator, so no run depends on an earlier one, which may have been another
client's. With a seed every run draws the same numbers, and without one every run draws new ones.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, Operator, register, sizes
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta
from trilane.workers.compute.workspace import DType, Workspace

_CHUNK = 1 << 15


class Random(Operator, kw_only=True):
    """The base of the random operators."""

    seed: float | None = None

    in_onnx = False
    foldable = False
    varies = True

    def generator(self) -> np.random.Generator:
        seed = None if self.seed is None else np.float64(self.seed).view(np.uint64)
        return np.random.default_rng(seed)


def _chunks(work: Workspace, out: Array) -> Iterator[Array]:
    for first in range(0, out.size, _CHUNK):
        work.checkpoint()
        yield out.reshape(-1)[first : first + _CHUNK]


class Noise(Random, kw_only=True):
    """Fills a tensor of a given shape with float32 numbers, or float64 ones if it is ``wide``."""

    wide: bool = False

    operands = (sizes("shape"),)

    def dtype(self, shared: DType) -> DType:
        return np.dtype(np.float64 if self.wide else np.float32)

    def shape(self, shape: TensorMeta) -> Shape:
        return shape.dims()


@register
class RandomUniform(Noise, kw_only=True):
    low: float = 0.0
    high: float = 1.0

    def run(self, work: Workspace, out: Array, shape: Array) -> None:
        generator = self.generator()
        for part in _chunks(work, out):
            part[...] = generator.random(len(part), part.dtype) * (self.high - self.low) + self.low


@register
class RandomNormal(Noise, kw_only=True):
    mean: float = 0.0
    scale: float = 1.0

    def run(self, work: Workspace, out: Array, shape: Array) -> None:
        generator = self.generator()
        for part in _chunks(work, out):
            part[...] = generator.standard_normal(len(part), part.dtype) * self.scale + self.mean


@register
class Multinomial(Random, kw_only=True):
    """Draws int64 classes for each row of logits. One that is not finite is never drawn.

    A row without a finite logit gives the number of classes, as in onnxruntime and LiteRT.
    """

    operands = (Operand("logits"), sizes("sample_size"))
    types = WIDE_FLOATS
    result_type = np.dtype(np.int64)

    def shape(self, logits: TensorMeta, sample_size: TensorMeta) -> Shape:
        if logits.rank != 2 or logits.shape[1] == 0:
            raise OperandError(f"needs logits as (batch, classes), got shape {logits.shape}")
        return logits.shape[0], sample_size.number()

    def run(self, work: Workspace, out: Array, logits: Array, sample_size: Array) -> None:
        generator = self.generator()
        for classes, row in zip(out, logits, strict=True):
            finite = np.isfinite(row)
            weights = np.exp(row - row.max(where=finite, initial=-np.inf))
            totals = np.where(finite, weights, 0).cumsum(dtype=np.float64)
            for part in _chunks(work, classes):
                part[...] = totals.searchsorted(generator.random(len(part)) * totals[-1], "right")
