"""Fourier transforms, and what spectrograms need besides.

A complex tensor has a last axis of 2, for the real and the imaginary part. A real signal has a
last axis of 1.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import (
    FLOATS,
    INDICES,
    WIDE_FLOATS,
    Operand,
    Operator,
    register,
    sizes,
)
from trilane.workers.compute.shapes import (
    Dim,
    OperandError,
    Shape,
    TensorMeta,
    Unknown,
    differ,
    resolve_axis,
    with_dim,
)
from trilane.workers.compute.workspace import DType, Workspace, check_memory

_CHUNK = 1 << 16
"""About how many points are transformed between two checkpoints."""
_FFT_BYTES = 256
"""The most memory that numpy needs for each point of one transform, whose length may be prime."""


def _positive(number: Dim, name: str) -> Dim:
    if isinstance(number, int) and number < 1:
        raise OperandError(f"needs a {name} of at least 1, got {number}")
    return number


def _check_parts(x: TensorMeta, allowed: tuple[int, ...]) -> None:
    if x.rank < 2 or all(differ(x.shape[-1], parts) for parts in allowed):
        parts = " or ".join(map(str, allowed))
        raise OperandError(f"needs a signal with a last axis of {parts}, got shape {x.shape}")


@register
class DFT(Operator):
    """The discrete Fourier transform along one axis, by default the one before the last.

    The signal is first cut, or padded with zeros, to ``dft_length``. With ``onesided``, a real
    signal gives the first ``dft_length // 2 + 1`` bins, and the inverse takes those and gives a
    real signal.
    """

    inverse: Literal[0, 1] = 0
    onesided: Literal[0, 1] = 0

    operands = (Operand("x"), sizes("dft_length", optional=True), sizes("axis", optional=True))
    types = WIDE_FLOATS

    def shape(self, x: TensorMeta, length: TensorMeta | None, axis: TensorMeta | None) -> Shape:
        to_real = self.onesided and self.inverse
        _check_parts(x, (1, 2) if not self.onesided else (2,) if to_real else (1,))
        along, parts = axis.number() if axis else -2, 1 if to_real else 2
        if isinstance(along, Unknown):
            return (*(Unknown() for _ in x.shape[1:]), parts)
        if (along := resolve_axis(along, x.rank)) == x.rank - 1:
            raise OperandError("cannot transform the last axis, which holds a number's parts")
        whole = 2 * (x.shape[along] - 1) if to_real else x.shape[along]
        points = _positive(length.number() if length else whole, "dft_length")
        bins = points // 2 + 1 if self.onesided and not self.inverse else points
        return with_dim((*x.shape[:-1], parts), along, bins)

    def run(
        self, work: Workspace, out: Array, x: Array, length: Array | None, axis: Array | None
    ) -> None:
        along = -2 if axis is None else axis.item()
        points = max(x.shape[along], out.shape[along]) if length is None else length.item()
        if self.onesided and self.inverse:
            points = out.shape[along]
        check_memory(points * _FFT_BYTES)
        outer = math.prod(x.shape[:along])
        inner = math.prod(x.shape[along:][1:-1])
        x, out = (_numbers(a).reshape(outer, a.shape[along], inner) for a in (x, out))
        if not x.size:
            out[...] = 0
            return
        fft = np.fft
        transform = ((fft.fft, fft.ifft), (fft.rfft, fft.irfft))[self.onesided][self.inverse]
        columns = min(inner, _CHUNK // points + 1)
        rows = _CHUNK // (points * columns) + 1
        for row in range(0, outer, rows):
            for column in range(0, inner, columns):
                work.checkpoint()
                part = np.s_[row : row + rows, :, column : column + columns]
                out[part] = transform(x[part], points, 1)


def _numbers(parts: Array) -> Array:
    """View a last axis of 2 as one complex number."""
    return (
        parts.view(np.promote_types(parts.dtype, np.complex64)) if parts.shape[-1] == 2 else parts
    )


@register
class Frames(Operator):
    """Cuts (batch, time, parts) into (batch, frame, time, parts). Frames may overlap."""

    operands = (Operand("x"), sizes("step"), sizes("length"))
    in_onnx = False

    def shape(self, x: TensorMeta, step: TensorMeta, length: TensorMeta) -> Shape:
        if x.rank != 3:
            raise OperandError(f"needs a signal of rank 3, got shape {x.shape}")
        points = _positive(length.number(), "frame length")
        room = x.shape[1] - points
        if isinstance(room, int) and room < 0:
            raise OperandError(f"cannot fit a frame of {points} in a signal of {x.shape[1]}")
        return x.shape[0], room // _positive(step.number(), "frame step") + 1, points, x.shape[2]

    def run(self, work: Workspace, out: Array, x: Array, step: Array, length: Array) -> None:
        frames = np.lib.stride_tricks.sliding_window_view(x, out.shape[2], 1)
        np.copyto(out, frames[:, :: step.item()].swapaxes(2, 3))


@register
class MelWeights(Operator):
    """Makes a (bin, band) matrix of triangular filters, which are evenly spaced in mels."""

    operands = (
        sizes("bands"),
        sizes("dft_length"),
        Operand("sample_rate", INDICES),
        Operand("lowest_hertz", FLOATS),
        Operand("highest_hertz", FLOATS),
    )
    in_onnx = False

    def dtype(self, shared: DType) -> DType:
        return np.dtype(np.float64)

    def shape(self, *operands: TensorMeta) -> Shape:
        bands, length, *_ = (operand.number() for operand in operands)
        return length // 2 + 1, bands

    def run(self, work: Workspace, out: Array, *operands: Array) -> None:
        bands, length, rate, *edges = (operand.item() for operand in operands)
        places = np.floor((length + 1) * np.array(edges) / rate)
        if not ((places >= 0) & (places < len(out))).all():
            raise OperandError(f"needs edges from 0 to half of {rate} Hz, got {edges}")
        low, high = 2595 * np.log10(1 + np.array(edges, np.float64) / 700)
        mels = low + (high - low) / (bands + 2) * np.arange(bands + 2)
        corners = np.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        rows = _CHUNK // bands + 1
        for first in range(0, len(out), rows):
            work.checkpoint()
            bins = np.arange(first, min(first + rows, len(out)))[:, None]
            slopes = np.where(
                bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)
            )
            inside = (left < bins) & (bins < right)
            out[first : first + rows] = np.where(bins == peak, 1, np.where(inside, slopes, 0))
