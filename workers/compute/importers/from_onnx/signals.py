"""Translators for Fourier transforms and spectrograms."""

from __future__ import annotations

from collections.abc import Sequence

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

_LONGEST_CONVOLVED = 256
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
            waves = _waves(points, points // 2 + 1 if onesided else points)
            waves *= window.array[:, None, None] if window and window.array is not None else 1
            spectra = node.emit(Conv(strides=(stride,)), x, constant(waves, x.dtype))
            return node.reshape(spectra, 0, 0, waves.shape[-1] // 2, 2)
    if window:
        frames = node.emit(Mul(), frames, node.unsqueeze(window, 1))
    if is_real or not onesided:
        return node.emit(DFT(onesided=1 if onesided else 0), frames)
    bins = node.emit(Add(), node.emit(Div(), length, ints(2)), ints(1))
    return node.emit(Slice(), node.emit(DFT(), frames), ints([0]), bins, ints([2]))


def _waves(points: int, bins: int) -> Array:
    """Make the weights of a convolution that gives each bin's real and imaginary part.

    They are rounded so that the sine of a half turn is 0, as in a fast transform.
    """
    turns = np.outer(np.arange(points), np.arange(bins)) % points / points
    waves: Array = np.exp(-2j * np.pi * turns).round(15).view(np.float64)
    return waves.reshape(points, 1, 2 * bins)


@translates("MelWeightMatrix")
def _mel_weights(node: SourceNode) -> Value:
    dtype = element_type(node.attributes.pop("output_datatype", 1))
    return node.cast(node.emit(MelWeights(), *node.inputs), dtype)
