"""Translators for Fourier transforms and spectrograms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.importers.from_onnx.node import SourceNode, same_name, translates
from trilane.workers.compute.importers.from_onnx.tensors import element_type
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import MAX_WINDOW
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Mul
from trilane.workers.compute.ops.arithmetic.spectra import DFT, Frames, MelWeights
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.structure.movement import Shape, Slice
from trilane.workers.compute.ops.structure.views import Reshape

_LONGEST_CONVOLVED = 128
"""Frames of up to this length are transformed by a convolution, which is then faster."""


@translates("DFT")
def _dft(node: SourceNode) -> Sequence[Value]:
    if node.opset < 20:
        node.attributes.setdefault("axis", 1)
    return same_name(node)


@translates("STFT")
def _stft(node: SourceNode) -> Value:
    x, step, window, length = node.input(0), node.input(1), *map(node.optional_input, (2, 3))
    onesided = bool(node.attributes.pop("onesided", 1))
    if rank_of(x) == 2:  # PyTorch leaves out the last axis of a real signal.
        x = node.unsqueeze(x, 2)
    length = length or (node.emit(Shape(0, 1), window) if window else node.emit(Shape(1, 2), x))
    length = node.reshape(node.cast(length, np.int64), 1)
    window = window and node.emit(Reshape(allowzero=1), window, length)
    frames = node.emit(Frames(), x, step, length)  # This checks the operands, even if it is unused.
    is_real = x.meta.shape[-1] == 1
    if is_real and step.array is not None and length.array is not None:
        stride, points = step.array.item(), length.array.item()
        short = points <= _LONGEST_CONVOLVED and stride <= MAX_WINDOW
        if short and (not window or window.array is not None):
            bins = points // 2 + 1 if onesided else points
            return _convolved(node, x, window, stride, points, bins)
    if window:
        frames = node.emit(Mul(), frames, node.unsqueeze(window, 1))
    if is_real or not onesided:
        return node.emit(DFT(onesided=1 if onesided else 0), frames)
    kept = node.emit(Add(), node.emit(Div(), length, ints(2)), ints(1))
    return node.emit(Slice(), node.emit(DFT(), frames), ints([0]), kept, ints([2]))


def _convolved(
    node: SourceNode, x: Value, window: Value | None, stride: int, points: int, bins: int
) -> Value:
    """Transform a real signal by a convolution, with two filters for each bin."""
    wide = np.promote_types(x.dtype, np.float32)
    waves = _waves(points, wide.type)[:, None, :bins]
    weights = constant(np.stack([waves.real, waves.imag], -1).reshape(points, 1, -1), wide)
    if window:
        weights = node.emit(Mul(), weights, node.reshape(node.cast(window, wide), -1, 1, 1))
    spectra = node.emit(Conv(strides=(stride,)), node.cast(x, wide), weights)
    return node.cast(node.reshape(spectra, 0, 0, bins, 2), x.dtype)


def _waves(points: int, real: type[Any]) -> Array:
    """Make the (time, bin) matrix of a Fourier transform, with onnxruntime's errors of angle.

    Vocoders take the phase of parts that would be 0 but for those errors, and with the exact matrix
    Kokoro's sound differs by a third. So this transforms impulses as onnxruntime does, by
    Bluestein's chirp, with each angle computed in the type ``real``. A length that is a power of
    two needs no chirp, and gets the exact matrix.
    """
    if points.bit_count() == 1:
        return np.asarray(np.fft.fft(np.eye(points)))

    def turned(angles: Array) -> Array:
        return np.asarray(np.exp(-1j * angles.astype(float)), np.promote_types(real, np.complex64))

    def halving(x: Array) -> Array:
        if (size := x.shape[-1]) == 1:
            return x
        even, odd = (np.tile(halving(x[..., first::2]), 2) for first in (0, 1))
        return np.asarray(even + odd * turned(np.arange(size, dtype=real) * real(2 * np.pi / size)))

    size, times = 1 << (2 * points).bit_length(), np.arange(points, dtype=real)
    chirp, bins = turned(real(np.pi) * times * times / points), np.arange(points)
    echo = np.zeros(size, complex)
    echo[bins] = echo[-bins] = chirp.conj()
    spectra = halving(np.eye(points, size, dtype=complex) * chirp[:, None]) * halving(echo)
    return np.asarray(halving(spectra)[:, -bins] * chirp / size)


@translates("MelWeightMatrix")
def _mel_weights(node: SourceNode) -> Value:
    dtype = element_type(node.attributes.pop("output_datatype", 1))
    return node.cast(node.emit(MelWeights(), *node.inputs), dtype)
