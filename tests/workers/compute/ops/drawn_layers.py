"""Functions that each draw a node of a layer or of arithmetic, in awkward sizes and types."""

import numpy as np

from tests.workers.compute.ops.against_engine import NUMBERS, node
from tests.workers.compute.ops.drawn_nodes import draws

_FLOATS = "float32", "float32", "float64"


def _window(d, rank):
    """Often larger than the image."""
    kernel = d.numbers(rank, 1, 4)
    pads = d.pick(None, [d.number(0, taps - 1) for taps in kernel * 2])
    return {"kernel_shape": kernel, "strides": d.numbers(rank, 1, 4), "pads": pads}


@draws
def pools(d):
    rank = d.number(1, 3)
    x = d.noise([d.number(not d.rarely(), 2), *d.numbers(rank + 1, 1, 6)])
    op_type, others = d.pick(
        ("MaxPool", {}), ("LpPool", {}), ("AveragePool", {"count_include_pad": d.number(0, 1)})
    )
    return node(op_type, x, **_window(d, rank), ceil_mode=d.number(0, 1), **others)


@draws
def convolutions(d):
    rank, (groups, depth, filters) = d.number(1, 3), d.numbers(3, 1, 3)
    window = _window(d, rank)
    x = d.noise([d.number(not d.rarely(), 2), groups * depth, *d.numbers(rank, 1, 7)])
    op_type, sizes = d.pick(
        ("Conv", [groups * filters, depth]), ("ConvTranspose", [groups * depth, filters])
    )
    weights = d.noise([*sizes, *window["kernel_shape"]])
    bias = d.pick(None, d.noise([groups * filters]))
    return node(op_type, x, weights, bias, group=groups, **window)


@draws
def products(d):
    dtype, (rows, depth, columns) = d.pick(*NUMBERS), d.shape(3, 3)
    if d.pick(True, False):
        shapes = ([*d.pick([], [1], [2]), *sizes] for sizes in ([rows, depth], [depth, columns]))
        return node("MatMul", *(d.tensor(d.pick(s, s, [depth]), dtype) for s in shapes))
    addend = d.about(d.pick([], [columns], [rows, 1], [rows, columns]))
    shapes = [rows, depth], [columns, depth], addend
    return node("Gemm", *(d.tensor(shape, "float32") for shape in shapes), transB=1, beta=0.5)


@draws
def arithmetic(d):
    dtype, shape = d.pick(*NUMBERS, "uint8", "float16"), d.shape(0)
    op_type = d.pick("Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "PRelu", "Sum")
    other = [d.pick(1, size) for size in shape[d.number(0, len(shape)) :]]
    return node(op_type, d.tensor(shape, dtype), d.tensor(d.about(other), dtype))


@draws
def powers(d):
    base, shape = d.tensor(shape := d.shape(0), *NUMBERS), d.pick([], shape)
    return node("Pow", np.where(base == 0, 1, base), d.tensor(shape, "int32", "int64"))


@draws
def normalisations(d):
    x = d.noise([max(size, 2) for size in d.shape(3)], dtype=d.pick(*_FLOATS))
    axis = d.axis(x.ndim)
    scale, by_channel = d.noise(x.shape[axis:], dtype=x.dtype), d.noise(x.shape[1:2], dtype=x.dtype)
    return d.pick(
        node("LayerNormalization", x, scale, d.pick(None, scale), axis=axis, epsilon=0.1),
        node("InstanceNormalization", x, by_channel, by_channel, epsilon=0.1),
        node("BatchNormalization", x, by_channel, by_channel, by_channel, by_channel**2 + 1),
        node(d.pick("Softmax", "LogSoftmax"), x, axis=axis, opset=d.pick(11, 13)),
        node("LpNormalization", x, axis=axis, p=d.number(1, 2)),
    )


@draws
def sizes_in_a_row(d):
    """Old exporters give a list of sizes the shape (1, n)."""
    x = d.tensor(d.numbers(2, 1, 3))
    return d.pick(node("Pad", x, [d.numbers(4, 0, 2)]), node("Expand", x, [[2, 1, 1]]))


@draws
def half_precision(d):
    x, points = (d.tensor(shape, "float16") / 2 for shape in ([1, 2, 3, 3], [1, 2, 2, 2]))
    offsets, weights = (d.tensor(shape, "float16") for shape in ([1, 8, 2, 2], [1, 2, 2, 2]))
    q, mask = d.noise([1, 2, 3, 4]), d.tensor([3, 3], "float16")
    return d.pick(
        node("GridSample", x, points, align_corners=1),
        node("DeformConv", x, weights, offsets, opset=22),
        node("Attention", q, q, q, mask * 0, opset=23),
    )


@draws
def affine_grid(d):
    rank, batch = d.number(2, 3), d.number(1, 2)
    theta = None if d.rarely() else d.noise([batch, rank, rank + 1], dtype=d.pick(*_FLOATS))
    sizes = [batch, *d.numbers(rank + 1, 1, 3)]
    return node("AffineGrid", theta, sizes, align_corners=d.number(0, 1), static=True)
