"""Translators for spectrograms, and for the complex tensors within them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.file import custom_name
from trilane.workers.compute.importers.from_tflite.node import (
    Complex,
    Item,
    SourceNode,
    Translator,
    translates,
)
from trilane.workers.compute.limits import MAX_LIST, MAX_WINDOW
from trilane.workers.compute.ops.arithmetic.spectra import DFT, Frames
from trilane.workers.compute.shapes import OperandError

_BY_PARTS = {
    *("ADD", "SUB", "NEG", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "BROADCAST_TO"),
    *("CONCATENATION", "PACK", "UNPACK", "SPLIT", "SPLIT_V", "SLICE", "STRIDED_SLICE", "GATHER"),
    *("PAD", "TILE", "REVERSE_V2", "SELECT", "SELECT_V2"),
}
"""The operators that treat the real and the imaginary parts alike, and each by itself."""


def by_parts(translator: Translator, node: SourceNode) -> Item | Sequence[Item]:
    """Call a translator that may know only real tensors, once for each part if need be."""
    name = node.operator.name

    def on(part: str) -> Item | Sequence[Item]:
        inputs = [getattr(x, part) if isinstance(x, Complex) else x for x in node.inputs]
        return translator(replace(node, inputs=inputs))

    if name == "CAST" and node.output().type.startswith("complex"):
        return _to_complex(node)
    if not any(isinstance(x, Complex) for x in node.inputs):
        return translator(node)
    if name in ("SHAPE", "RANK", "CAST"):
        return on("real")
    if name == "MUL":
        a, b = _complex(node, 0), _complex(node, 1)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    if name not in _BY_PARTS:
        return translator(node)
    parts = (x if isinstance(x, Sequence) else [x] for x in (on("real"), on("imag")))
    return list(map(Complex, *parts))


def _complex(node: SourceNode, position: int) -> Complex:
    if not isinstance(x := node.item(position), Complex):
        raise OperandError(f"needs a complex tensor as input {position}")
    return x


def _to_complex(node: SourceNode) -> Complex:
    node.ignore("InDataType", "OutDataType")
    graph, dtype = node.graph, np.float32 if node.output().type == "complex64" else np.float64
    if isinstance(x := node.item(0), Complex):
        return Complex(graph.cast(x.real, dtype), graph.cast(x.imag, dtype))
    return Complex(graph.cast(node[0], dtype), graph.broadcast_to(dtype(0), graph.shape(node[0])))


def _magnitude(node: SourceNode, x: Complex) -> Tensor:
    return node.graph.sqrt(x.real * x.real + x.imag * x.imag)


def _parts(node: SourceNode, pairs: Tensor) -> Complex:
    """Take apart what ``DFT`` gives, whose last axis has the two parts."""
    return Complex(*(node.graph.squeeze(x, [-1]) for x in node.graph.split(pairs, 2, -1)))


@translates("REAL")
def _real(node: SourceNode) -> Tensor:
    return _complex(node, 0).real


@translates("IMAG")
def _imag(node: SourceNode) -> Tensor:
    return _complex(node, 0).imag


@translates("COMPLEX_ABS")
def _complex_abs(node: SourceNode) -> Tensor:
    return _magnitude(node, _complex(node, 0))


@translates("RFFT2D")
def _rfft2d(node: SourceNode) -> Complex:
    """A transform of one axis comes as one of two, with a height of 1."""
    height, width = (node.graph.gather(node[1], axis) for axis in (0, 1))
    pairs = node.emit(DFT(onesided=1), node.graph.expand_dims(node[0], [-1]), width)
    if node.value(height).array != 1 or (node[0].shape or ())[-2:-1] != (1,):
        pairs = node.emit(DFT(), pairs, height, -3)
    return _parts(node, pairs)


class _SpectrogramOptions(msgspec.Struct):
    window_size: Annotated[int, msgspec.Meta(ge=2, le=MAX_WINDOW)]
    stride: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    magnitude_squared: bool = False


@translates(custom_name("AudioSpectrogram"))
def _audio_spectrogram(node: SourceNode) -> Tensor:
    """Turn (samples, channels) into (channels, frames, bins), under a periodic Hann window.

    A signal that is shorter than the window gives no frame. It is padded to one, which is dropped.
    """
    graph, options = node.graph, node.custom_options(_SpectrogramOptions)
    size, stride = options.window_size, options.stride
    missing = graph.maximum(size - node.size(node[0], 0), [0])
    signal = graph.pad(node[0], graph.reshape(node.join(0, missing, 0, 0), [2, 2]))
    signal = graph.expand_dims(graph.transpose(signal, (1, 0)), [2])
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)
    frames = node.emit(Frames(), signal, stride, size) * window[:, None]
    count = graph.where(graph.compare(missing, ">", 0), [0], node.size(frames, 1))
    frames = graph.slice(frames, [0], count, axes=[1])
    x = _parts(node, node.emit(DFT(onesided=1), frames, 1 << (size - 1).bit_length()))
    return x.real * x.real + x.imag * x.imag if options.magnitude_squared else _magnitude(node, x)


class _MfccOptions(msgspec.Struct):
    lower_frequency_limit: Annotated[float, msgspec.Meta(ge=0, lt=2**31)]
    upper_frequency_limit: Annotated[float, msgspec.Meta(ge=0, lt=2**31)]
    filterbank_channel_count: Annotated[int, msgspec.Meta(ge=1, le=MAX_LIST // 4)]
    dct_coefficient_count: Annotated[int, msgspec.Meta(ge=1)]


@translates(custom_name("Mfcc"))
def _mfcc(node: SourceNode) -> Tensor:
    """Take the cosine transform of the logarithms of triangular bands, evenly spaced in mels."""
    graph, options = node.graph, node.custom_options(_MfccOptions)
    low, high = int(options.lower_frequency_limit), int(options.upper_frequency_limit)
    bands, count = options.filterbank_channel_count, options.dct_coefficient_count
    rate, bins = node.number(1), node.known_size(0, -1)
    if not (low < high <= rate / 2 and count <= bands and 2 <= bins <= MAX_LIST + 1):
        raise NotSupportedError(f"{count} of {bands} bands from {low} to {high} Hz in {bins} bins")
    spacing = rate / 2 / (bins - 1)
    places = np.arange(bins)[:, None]
    mels, edges = np.log1p(places * spacing / 700), np.log1p(np.divide([low, high], 700))
    position = (mels - edges[0]) / (edges[1] - edges[0]) * (bands + 1)
    used = (places >= int(1.5 + low / spacing)) & (places <= int(high / spacing))
    triangles = np.maximum(1 - abs(position - np.arange(1, bands + 1)), 0) * used
    cosines = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    energies = graph.maximum(graph.sqrt(node[0]) @ triangles, 1e-12)
    return graph.matmul(graph.log(energies), cosines * np.sqrt(2 / bands))
