"""Translators for products, convolutions, pools and resizing."""

from __future__ import annotations

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.lowering import make
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import Blockwise, SourceNode, translates
from trilane.workers.compute.importers.from_tflite.operators.arithmetic import same_name
from trilane.workers.compute.ops.arithmetic.quantisation import Quantise
from trilane.workers.compute.ops.layers.blockwise import Bits, BlockwiseMatMul, PackBits
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.layers.integers import IntegerMatMul, sums_fit

_BITS: dict[str, Bits] = {"int2": 2, "int4": 4}


@translates("FULLY_CONNECTED")
def _fully_connected(node: SourceNode) -> Tensor:
    node.ignore("QuantizedBiasType")
    x, keep_axes = node[0], node.option("KeepNumDims", False)
    symmetric = not (node.option("AsymmetricQuantizeInputs", False) or node.declared(1).blocks)
    activation = node.activation if _is_hybrid(node) else node.clamp
    if _is_hybrid(node):
        if not keep_axes:
            x = node.graph.reshape(x, [-1, *node.declared(1).shape[1:]])
        weights = node.blockwise(1)
        if weights and (y := _hybrid_product(node, x, weights, symmetric=symmetric)):
            return node.graph.add(y, node.optional(2) or 0, activation=activation)
        x = node.graph.dynamic_fake_quant(x, axis=-1, symmetric=symmetric)
    operands = x, node[1], node.optional(2)
    return same_name(node, *operands, keep_axes=keep_axes, activation=activation)


def _hybrid_product(
    node: SourceNode, x: Tensor, weights: Blockwise, *, symmetric: bool
) -> Tensor | None:
    """Multiply rounded rows by weights that stay integers, if their form allows."""
    graph, bits = node.graph, _BITS.get(node.declared(1).type, 8)
    if bits == 8 and not node.declared(1).blocks:
        fits = sums_fit(node.value(weights.steps).meta, np.zeros(1, np.int8), 0)
        return _integer_product(node, x, weights, symmetric=symmetric) if fits else None
    if weights.size * bits % 8:
        return None
    shape = graph.shape(weights.scales)
    packed = node.emit(PackBits(bits), graph.reshape(weights.steps, node.join(shape, weights.size)))
    zeros = node.emit(PackBits(bits), graph.broadcast_to(np.int8(0), shape))
    rounded = graph.dynamic_fake_quant(x, axis=-1, symmetric=symmetric)
    return node.emit(BlockwiseMatMul(bits), rounded, packed, weights.scales, zeros)


def _integer_product(node: SourceNode, x: Tensor, weights: Blockwise, *, symmetric: bool) -> Tensor:
    """Each row becomes (bytes + offset) * scale. Its offset multiplies the sums of the weights."""
    graph, zero = node.graph, np.int8(0)
    low = graph.minimum(graph.min(x, [-1], keep_axes=True), 0)
    high = graph.maximum(graph.max(x, [-1], keep_axes=True), 0)
    scale = graph.maximum(high, graph.neg(low)) / 127 if symmetric else (high - low) / 255
    scale = graph.where(graph.compare(scale, "==", 0), 1, scale)
    steps, offset = graph.round(x / scale), graph.round(low / scale) + 128
    left = node.emit(Quantise.saturating(zero.dtype), steps if symmetric else steps - offset)
    sums = node.emit(IntegerMatMul(), left, graph.transpose(weights.steps, (1, 0)), zero, zero)
    y = graph.cast(sums, np.float32)
    if not symmetric:
        y += offset * graph.sum(graph.cast(weights.steps, np.float32), [1])
    return y * scale * graph.reshape(weights.scales, [-1])


def _is_hybrid(node: SourceNode) -> bool:
    """Whether a float input meets integer weights.

    LiteRT then quantises the input on the fly, which shows in the results.
    """
    return node[0].dtype == np.float32 and "int" in node.declared(1).type


@translates("BATCH_MATMUL")
def _batch_matmul(node: SourceNode) -> Tensor:
    def operand(position: int, flipped: bool) -> Tensor:
        *outer, rows, columns = range(max(node.rank(position), 2))
        x = node[position] if node.quant else node.real(position)
        return node.graph.transpose(x, (*outer, columns, rows)) if flipped else x

    node.ignore("AsymmetricQuantizeInputs")
    a, b = operand(0, node.option("AdjX", False)), operand(1, node.option("AdjY", False))
    return node.graph.matmul(a, b, quant=node.quant)


def _with_channels(node: SourceNode) -> Tensor:
    """Return the first input, with the declared channels if they cannot be inferred."""
    x, declared = node[0], node.declared(0).signature
    if x.shape and x.shape[-1] is not None:
        return x
    if len(declared) != 4 or declared[3] < 1:
        raise NotSupportedError("a dynamic number of channels")
    return node.graph.reshape(x, node.join(*(node.size(x, axis) for axis in range(3)), declared[3]))


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(node: SourceNode) -> Tensor:
    node.ignore("QuantizedBiasType", "DepthMultiplier")  # As in LiteRT, the shapes decide.
    options = {}
    x, depth = _with_channels(node), node.known_size(1, -1)
    channels = (x.shape or (0,))[-1] or 0
    if node.operator.name == "CONV_2D" and channels > depth > 0:
        options["groups"] = channels // depth
    symmetric = node.operator.name == "CONV_2D" and node[1].quant is not None
    return same_name(
        node,
        node.graph.dynamic_fake_quant(x, symmetric=symmetric) if _is_hybrid(node) else x,
        node[1],
        node.optional(2),
        stride=node.pair("Stride{}"),
        dilation=node.pair("Dilation{}Factor"),
        padding=node.padding,
        activation=node.clamp,
        **options,
    )


@translates("TRANSPOSE_CONV")
def _transpose_conv(node: SourceNode) -> Tensor:
    node.ignore("QuantizedBiasType")
    listed = node.value(node[0]).data  # Some sizes, such as the batch, may be unknown.
    size = [] if listed is None else listed.reshape(-1).tolist()[1:3]
    stride, operands = node.pair("Stride{}"), (node[1], node.optional(3))
    options = {"stride": stride, "activation": node.clamp}
    if list(map(type, size)) == [int, int]:
        return same_name(node, node[2], *operands, padding=node.padding, size=size, **options)
    whole = same_name(node, _extended(node), *operands, **options)
    return _cropped(node, whole, stride, [node.known_size(1, axis) for axis in (1, 2)])


def _extended(node: SourceNode) -> Tensor:
    """Pad a transposed convolution's input, so that its result covers any size asked for."""
    return node.graph.pad(node[2], [[0, 0], *[[0, 1]] * (node.rank(2) - 2), [0, 0]])


def _cropped(node: SourceNode, whole: Tensor, strides: tuple[int, ...], spans: list[int]) -> Tensor:
    """Cut a transposed convolution's result to the shape that the first input gives."""
    graph, axes = node.graph, list(range(1, len(spans) + 1))
    sizes = graph.gather(node.wide(node[0]), axes)
    starts = sizes * 0
    if node.padding == "same":
        starts = graph.maximum((sizes - 1) / strides * strides + spans - sizes, 0) / 2
    return graph.slice(whole, starts, starts + sizes, axes=axes)


@translates("CONV_3D", "CONV_3D_TRANSPOSE")
def _conv_3d(node: SourceNode) -> Tensor:
    graph = node.graph
    strides, dilations = (
        tuple(node.option(pattern.format(axis)) for axis in "DHW")
        for pattern in ("Stride{}", "Dilation{}Factor")
    )
    window = {"strides": strides, "dilations": dilations}
    if node.operator.name == "CONV_3D":
        op = make(Conv, auto_pad="SAME_UPPER" if node.padding == "same" else "VALID", **window)
        y = node.emit(op, node[0], node[1], node.optional(2))
    else:
        weights = graph.transpose(node[1], (0, 1, 2, 4, 3))
        y = node.emit(make(ConvTranspose, **window), _extended(node), weights, node.optional(3))
        spans = [(node.known_size(1, axis) - 1) * dilations[axis] + 1 for axis in range(3)]
        y = _cropped(node, y, strides, spans)
    return graph.add(y, 0, activation=node.clamp) if node.clamp else y


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(node: SourceNode) -> Tensor:
    size, stride = node.pair("Filter{}", "Height", "Width"), node.pair("Stride{}")
    x, padding = node.like_output(0), node.padding
    return same_name(node, x, size, stride=stride, padding=padding, activation=node.clamp)


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: SourceNode) -> Tensor:
    corners, centres = node.option("AlignCorners", False), node.option("HalfPixelCenters", False)
    name = node.operator.name.removesuffix("_NEIGHBOR")
    return node.apply(name, node[0], node[1], align_corners=corners, half_pixel=centres)
