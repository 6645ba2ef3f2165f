"""Functions that each draw a node of one operator, or of a few that are alike."""

import math

import numpy as np

from tests.workers.compute.ops.against_engine import ANY, NUMBERS, node

DRAWS = []
_REDUCTIONS = "none", "add", "mul", "max", "min"


def draws(function):
    DRAWS.append(function)
    return function


@draws
def non_zero(d):
    return node("NonZero", d.tensor(d.shape(0), "float32", "int64", "bool", "uint8"))


@draws
def unique(d):
    x = d.tensor(d.shape(0, 3), "float32", "int64", "int8")
    axis = d.pick(None, d.axis(x.ndim)) if x.size else None  # onnxruntime aborts on empty slices.
    return node("Unique", x, outputs=4, axis=axis, sorted=d.number(0, 1))


@draws
def compress(d):
    x, condition = d.tensor(d.shape(0), *ANY), d.tensor(d.about([d.number(0, 9)]), bool)
    return node("Compress", x, condition, axis=d.pick(None, d.axis(x.ndim)))


def _elements(d):
    x = d.tensor(d.shape(), *ANY)
    axis = d.axis(x.ndim)
    shape = [d.pick(size, d.number(1, size)) for size in x.shape]
    shape[axis % x.ndim] = d.number(0, 6)
    return x, d.indices(d.about(shape), x.shape[axis % x.ndim], "int32", "int64"), axis


@draws
def gather_elements(d):
    x, indices, axis = _elements(d)
    return node("GatherElements", x, indices, axis=axis)


@draws
def scatter_elements(d):
    x, indices, axis = _elements(d)
    operands = x, indices, d.tensor(d.about(indices.shape), x.dtype)
    if d.rarely():
        return node("Scatter", *operands, axis=axis, opset=10)
    return node("ScatterElements", *operands, axis=axis, reduction=d.pick(*_REDUCTIONS))


@draws
def gather(d):
    x = d.tensor(d.shape(), *ANY)
    axis = d.axis(x.ndim)
    return node("Gather", x, d.indices(d.shape(0, 2), x.shape[axis % x.ndim]), axis=axis)


@draws
def gather_nd(d):
    x = d.tensor(d.shape(), *ANY)
    batch = d.number(0, x.ndim - 1)
    sizes = np.array(x.shape[batch : batch + d.number(not d.rarely(), x.ndim)], int)
    shape = *d.about(x.shape[:batch]), *d.shape(0, 2), len(sizes)
    return node("GatherND", x, d.indices(shape, sizes), batch_dims=batch)


@draws
def scatter_nd(d):
    x, count = d.tensor(d.shape(), *ANY), d.shape(0, 2)
    sizes = np.array(x.shape[: d.number(not d.rarely(), x.ndim)], int)
    updates = d.tensor(d.about([*count, *x.shape[len(sizes) :]]), x.dtype)
    indices = d.indices((*count, len(sizes)), sizes)
    return node("ScatterND", x, indices, updates, reduction=d.pick(*_REDUCTIONS))


@draws
def tensor_scatter(d):
    cache = d.tensor(d.shape(2), *ANY)
    axis, shape = d.axis(cache.ndim), list(cache.shape)
    shape[axis % cache.ndim] = d.number(0, shape[axis % cache.ndim] + d.rarely())
    starts = d.pick(None, d.rng.integers(-d.rarely(), d.pick(1, 2, 9), d.about(shape[:1])))
    update, mode = d.tensor(d.about(shape), cache.dtype), d.pick("linear", "circular")
    return node("TensorScatter", cache, update, starts, axis=axis, mode=mode, opset=24)


@draws
def one_hot(d):
    kinds = d.pick(["int64"] * 3, ["float32"] * 3, ["int64", "int32", "float32"])
    indices, depth = (
        d.tensor(d.shape(0, 3), kinds[0]),
        np.full(d.about([]), d.number(0, 4), kinds[1]),
    )
    return node(
        "OneHot", indices, depth, d.tensor(d.about([2]), kinds[2]), axis=d.axis(indices.ndim + 1)
    )


@draws
def reverse_sequence(d):
    x, batch = d.tensor(d.shape(2), *ANY), d.number(0, 1)
    lengths = d.rng.integers(0, x.shape[1 - batch] + 1 + d.rarely(), d.about([x.shape[batch]]))
    return node("ReverseSequence", x, lengths, batch_axis=batch, time_axis=1 - batch)


@draws
def bits(d):
    shape, kind = d.shape(0), d.pick("uint8", "uint32", "uint64", "int16", "int64")
    a, b = d.tensor(shape, kind) * 23, d.tensor(d.about(shape[1:]), kind) * 9
    return d.pick(
        node(d.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor"), a, b),
        node("BitwiseNot", a),
        node("BitShift", a, b, direction=d.pick("LEFT", "RIGHT")),
        node("BitCast", d.tensor(shape), to=d.pick(6, 12, 1, 7), opset=26),
    )


@draws
def top_k(d):
    shape = d.shape(1, 3)
    axis = d.axis(len(shape))
    size = shape[axis % len(shape)] = d.pick(d.number(0, 9), d.number(200, 900))
    x = d.pick(d.tensor(shape, *NUMBERS), d.noise(shape))
    count = d.pick(d.number(0, 3), d.number(0, size + d.rarely()))
    return node("TopK", x, [count], axis=axis, largest=d.number(0, 1), outputs=2)


@draws
def searches(d):
    x, name = d.tensor(d.shape(0)), d.pick("ArgMax", "ArgMin")
    flags = {"keepdims": d.number(0, 1), "select_last_index": d.number(0, 1)}
    hardmax = node("Hardmax", x, axis=d.pick(None, d.axis(x.ndim)), opset=d.pick(11, 13))
    return d.pick(node(name, x, axis=d.axis(x.ndim), **flags), hardmax)


@draws
def matrices(d):
    size, x = d.number(0, 4), d.tensor(d.about(d.shape(2, 2)), *NUMBERS)
    return d.pick(
        node("Det", d.noise(d.about([*d.shape(0, 2), size, size]))),
        node("EyeLike", x, k=d.number(-5, 5), dtype=d.pick(None, 1, 7)),
        node(
            "Trilu", d.tensor(d.shape(), *ANY), d.pick(None, d.number(-5, 5)), upper=d.number(0, 1)
        ),
    )


@draws
def reductions(d):
    name = d.pick(
        "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"
    )
    x = d.tensor(d.shape(0), *NUMBERS)
    x = abs(x) + 1 if name == "LogSum" else x
    flags = {"keepdims": d.number(0, 1), "noop_with_empty_axes": d.number(0, 1)}
    if d.pick(True, False, False):
        return node(
            f"Reduce{name}", x, axes=d.axes(x.ndim) or None, keepdims=d.number(0, 1), opset=12
        )
    return node(f"Reduce{name}", x, d.pick(None, *[np.int64(d.axes(x.ndim))] * 3), **flags)


@draws
def extreme_values(d):
    x = d.noise([3, 4], d.pick(1, 100, 1e4))
    x[0] = d.pick(x[0], -np.inf, [-np.inf, 0, 1, 2])
    return d.pick(
        node("ReduceLogSumExp", x, [1], keepdims=d.number(0, 1)),
        node("Celu", x[1:].clip(-80, 80), alpha=d.pick(-2.0, 0.5)),
        node("ReduceL2", np.full(4, 2**31 - 1, np.int32)),
    )


@draws
def global_lp_pool(d):
    return node("GlobalLpPool", d.noise(d.shape(3, 5)), p=d.pick(None, 1, 3))


@draws
def grid_sample(d):
    opset, axes = d.pick((16, 2), (20, 2), (20, 3))
    x = d.noise(d.shape(axes + 2, axes + 2))
    points = d.pick(d.noise, d.tensor)(d.about([len(x), *d.shape(axes, axes), axes]))
    points[d.rng.random(points.shape) < 0.05] = d.pick(np.nan, np.inf, -np.inf, 1e30)
    mode = d.pick("nearest", *(("linear", "cubic") if opset > 16 else ("bilinear", "bicubic")))
    flags = {
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.number(0, 1),
    }
    return node("GridSample", x, points, mode=mode, opset=opset, **flags)


def _regions(d, x):
    count = d.number(0, 4)
    regions = d.pick(d.noise, d.tensor)((count, 4)) * d.pick(1, 4) + np.float32([1, 1, 4, 4])
    return regions, d.rng.integers(-d.rarely(), max(len(x) + d.rarely(), 1), count)


@draws
def roi_align(d):
    x, opset = d.noise([*d.shape(2, 2), *d.numbers(2, 1, 9)]), d.pick(10, 16, 16)
    places = d.pick("half_pixel", "output_half_pixel") if opset > 10 else None
    return node(
        "RoiAlign",
        x,
        *_regions(d, x),
        opset=opset,
        mode=d.pick("avg", "max"),
        output_height=d.number(1, 3),
        output_width=d.number(1, 3),
        sampling_ratio=d.pick(0, 0, 1, 2, 3),
        spatial_scale=d.pick(1.0, 0.5, 0.3),
        coordinate_transformation_mode=places,
    )


@draws
def max_roi_pool(d):
    x = d.noise([*d.shape(2, 2), *d.numbers(2, 1, 9)])
    regions = np.column_stack(_regions(d, x)[::-1]).astype(np.float32)
    scale = d.pick(1.0, 0.5, 0.3)
    return node("MaxRoiPool", x, regions, pooled_shape=d.numbers(2, 1, 4), spatial_scale=scale)


def _windows(d, axes):
    """An image, a kernel, how often that fits along each axis, and the attributes."""
    image, kernel, pads = d.numbers(axes, 5, 7), d.numbers(axes, 1, 3), d.numbers(2 * axes, 0, 2)
    # With other than two axes, onnxruntime's Col2Im departs from the specification if dilated.
    strides, dilations = d.numbers(axes, 1, 2), d.numbers(axes, 1, 2 if axes == 2 else 1)
    room = np.add(image, pads[:axes]) + pads[axes:] - np.subtract(kernel, 1) * dilations
    places = ((room - 1) // strides + 1).tolist()
    return image, kernel, places, {"pads": pads, "strides": strides, "dilations": dilations}


@draws
def deform_conv(d):
    image, kernel, places, attributes = _windows(d, 2)
    (batch,), (group, groups, depth, filters) = d.shape(1, 1), d.numbers(4, 1, 2)
    taps = groups * math.prod(kernel)
    return node(
        "DeformConv",
        d.noise([batch, group * groups * depth, *image]),
        d.noise([group * filters, groups * depth, *kernel]),
        d.noise(d.about([batch, 2 * taps, *places]), 2),
        d.pick(None, d.noise([group * filters])),
        d.pick(None, d.noise([batch, taps, *places])),
        group=group,
        offset_group=groups,
        **attributes,
    )


@draws
def col2im(d):
    image, kernel, places, attributes = _windows(d, d.number(1, 3))
    x = d.tensor([d.number(1, 2), d.number(1, 2) * math.prod(kernel), math.prod(places)])
    return node("Col2Im", x, image, kernel, **attributes)


@draws
def views(d):
    x = d.tensor([d.pick(1, size) for size in d.shape(0)])
    ones = [axis - d.pick(0, x.ndim) for axis, size in enumerate(x.shape) if size == 1]
    sizes = [
        d.pick(size, size, 0, -1) for size in d.about(d.pick(x.shape, x.shape[::-1], [x.size]))
    ]
    return d.pick(
        node("Reshape", x, np.int64(sizes), allowzero=d.number(0, 1)),
        node("Flatten", x, axis=d.axis(x.ndim + 1)),
        node("Squeeze", x, d.pick(None, np.int64(ones[d.number(0, 1) :] * d.number(1, 2)))),
        node("Unsqueeze", x, d.pick(np.int64(d.axes(x.ndim + 1)), 0)),
    )


@draws
def movements(d):
    x = d.tensor(d.shape(0), *ANY)
    sizes = [d.pick(1, size) for size in (*d.shape(0, 1), *x.shape)]
    return d.pick(
        node("Tile", x, np.int64(d.about(d.numbers(x.ndim, 0, 2)))),
        node("Expand", x, np.int64(d.about(sizes))),
        node("Transpose", x, perm=d.rng.permutation(x.ndim).tolist() or None),
        node("Shape", x, start=d.number(-6, 6), end=d.number(-6, 6)),
        node("Where", d.tensor(d.about(sizes), bool), x, d.tensor(d.about(sizes), x.dtype)),
    )


@draws
def concat(d):
    shape = d.shape()
    axis = d.axis(len(shape))
    sizes = d.numbers(d.number(1, 3), 0, 2)
    shapes = [list(shape) if size else [n and d.pick(n, n, 2) for n in shape] for size in sizes]
    for each, size in zip(shapes, sizes, strict=True):
        each[axis % len(shape)] = size
    return node("Concat", *map(d.tensor, shapes), axis=axis)


@draws
def split(d):
    x, count = d.tensor([size * 2 for size in d.shape(1, 3)]), d.number(1, 4)
    axis = d.axis(x.ndim)
    cuts = sorted(d.numbers(count - 1, 0, x.shape[axis % x.ndim]))
    sizes = np.diff([0, *cuts, x.shape[axis % x.ndim]])
    return d.pick(
        node("Split", x, d.pick(sizes, sizes, sizes[:0], None), axis=axis, outputs=count, opset=13),
        node("Split", x, axis=axis, outputs=count, num_outputs=count),
    )


@draws
def slicing(d):
    x = d.tensor(d.shape())
    axes = d.axes(x.ndim)
    far = [2**63 - 1, -(2**63), 2**31 - 1, -(2**31)]
    starts, ends = ([d.pick(d.pick(*far), *d.numbers(2, -6, 6)) for _ in axes] for _ in "ab")
    steps = np.int64([d.pick(1, 2, -1, -2, d.pick(0, *far)) for _ in axes])
    lists = np.int64(starts), np.int64(ends), d.pick(None, np.int64(axes)), d.pick(None, steps)
    return node("Slice", x, *lists)


@draws
def pad(d):
    x, mode = d.tensor(d.shape(0, 3), *NUMBERS), d.pick("constant", "edge", "reflect", "wrap")
    axes = d.pick(None, np.int64(d.axes(x.ndim)))
    pads = np.int64(d.numbers(2 * (x.ndim if axes is None else len(axes)), d.pick(0, -2), 3))
    value = d.pick(None, d.tensor(d.about([]), x.dtype))
    return node("Pad", x, pads, value, axes, mode=mode)


@draws
def non_max_suppression(d):
    images, classes, count = d.shape(3, 3)
    most, overlap, floor = d.number(-1, 4), d.pick(0, 0.3, 1), d.pick(-9, 0)
    limits = np.int64(most), np.float32(overlap), np.float32(floor)
    given = [d.pick(None, *[np.full(d.pick([], [1], [2, 1]), limit)] * 3) for limit in limits]
    boxes, scores = abs(d.noise([images, count * 3, 4])), d.noise([images, classes, count * 3])
    return node("NonMaxSuppression", boxes, scores, *given, center_point_box=d.number(0, 1))
