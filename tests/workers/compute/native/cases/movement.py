"""Copies, transpositions, gathering and resizing. Moves have to keep every element as it is."""

import math
from typing import get_args, get_type_hints

import numpy as np

from tests.workers.compute.native.cases.base import by_name, case
from tests.workers.compute.native.support.drawing import EPSILON
from tests.workers.compute.native.support.epilogues import expect_with_epilogue
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import constant, make_node
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.structure.blocks import DepthToSpace, SpaceToDepth
from trilane.workers.compute.ops.structure.indexing import Gather, Lookup, MapBytes
from trilane.workers.compute.ops.structure.movement import (
    Concat,
    Expand,
    Slice,
    Split,
    Tile,
    Transpose,
)
from trilane.workers.compute.ops.structure.padding import Pad

_TYPES = "float32", "float32", "int32", "uint8", "bool", "int16", "float64"
_SEEDS = 3


def _options(kind, attribute):
    return get_args(get_type_hints(kind)[attribute])


def _tensor(draw, shape, dtype=None):
    dtype = np.dtype(dtype or draw.choice(_TYPES))
    return draw.input(shape, dtype, draw.noise(shape).astype(dtype) if dtype.kind == "f" else None)


def _shape(draw, least=1):
    """One axis is long, and it may be any."""
    shape = list(draw.dims(draw.number(least, 4), 1, 5))
    shape[draw.choice([-1, *range(len(shape))])] = draw.dim(draw.number(1, 70))
    return shape


@case("Copies", 2 * _SEEDS)
def transposition(draw):
    shape = [draw.dim(size + 1) for size in _shape(draw, 2)]
    shape[draw.number(0, len(shape) - 1)] = draw.dim(draw.number(2, 40))
    order = tuple(draw.rng.permutation(len(shape)).tolist())
    order = order[::-1] if list(order) == sorted(order) else order
    draw.expect(draw.emit(Transpose(order), _tensor(draw, shape)))


@case("Copies", 2, {"2": (2, 2), "3": (3, 3), "4": (4, 4), "many": (8, 80)})
def transposition_of_channels(draw, channels):
    """Elements of 32 bits are transposed in registers."""
    shape = *draw.dims(1, 1, 2), draw.number(*channels), *draw.dims(2, 3, 14)
    draw.expect(draw.emit(Transpose((0, 2, 3, 1)), _tensor(draw, shape, "float32")))


@case("Copies", _SEEDS)
def concatenation(draw):
    shape, dtype = _shape(draw), draw.choice(_TYPES)
    axis, sizes = draw.number(0, len(shape) - 1), [*draw.dims(draw.number(1, 3), 0, 20), 1]
    parts = [_tensor(draw, [*shape[:axis], size, *shape[axis + 1 :]], dtype) for size in sizes]
    draw.expect(draw.emit(Concat(axis), *parts))


@case("Copies", _SEEDS)
def splitting(draw):
    shape, sizes = _shape(draw), [*draw.numbers(draw.number(1, 3), 0, 20), 1]
    axis = draw.number(0, len(shape) - 1)
    shape[axis] = draw.dim(sum(sizes))
    for part in make_node(Split(len(sizes), axis), [_tensor(draw, shape), ints(sizes)]).outputs:
        draw.expect(part)


@case("Copies", 2 * _SEEDS)
def slicing(draw):
    shape = _shape(draw)
    shape[0] += 1
    steps = [draw.choice([1, 1, 1, 2, 3, -1, -2]) for _ in shape]
    spans = [sorted(draw.numbers(2, 0, size - 1)) for size in shape]
    spans[0] = [1, shape[0] - 1]
    bounds = [
        (first, last + 1) if step > 0 else (last, first - 1 - size)
        for (first, last), step, size in zip(spans, steps, shape, strict=True)
    ]
    lists = *zip(*bounds, strict=True), range(len(shape)), steps
    draw.expect(draw.emit(Slice(), _tensor(draw, shape), *map(ints, lists)))


@case("Copies", _SEEDS)
def tiling(draw):
    shape = _shape(draw)
    repeats = draw.rng.permutation([2, *draw.numbers(len(shape) - 1, 1, 3)])
    draw.expect(draw.emit(Tile(), _tensor(draw, shape), ints(repeats)))


@case("Copies", _SEEDS)
def expansion(draw):
    shape = _shape(draw)
    x = _tensor(draw, [draw.dim(1) if draw.chance() else size for size in shape])
    draw.expect(draw.emit(Expand(), x, ints([2, *shape])))


@case("Copies", 2, by_name(DepthToSpace, SpaceToDepth))
def blocks(draw, kind):
    block, (batch, rows, columns, channels) = draw.number(2, 3), draw.numbers(4, 1, 7)
    deep, wide = (block**2, 1) if kind is DepthToSpace else (1, block)
    shape = map(draw.dim, (batch, rows * wide, columns * wide, channels * deep))
    op = kind(block, draw.choice(_options(kind, "mode")))
    draw.expect(draw.emit(op, _tensor(draw, list(shape))))


@case("Copies", _SEEDS, {mode: mode for mode in _options(Pad, "mode")})
def padding(draw, mode):
    """The reference makes the same list of copies, so numpy's own padding is the judge."""
    shape = _shape(draw)[-3:]
    x = _tensor(draw, shape)
    crops = [[draw.number(0, (size - 1) // 2) * draw.chance(0.2) for size in shape] for _ in "ab"]
    pads = [[-crop or draw.choice([0, 1, 2, 13]) for crop in side] for side in crops]
    pads[draw.number(0, 1)][0] = draw.number(1, 3)
    kept = [slice(max(-a, 0), size + min(b, 0)) for a, b, size in zip(*pads, shape, strict=True)]
    value = draw.operand((), x.dtype) if mode == "constant" and draw.chance() else None
    filling = {"constant_values": draw.reference(value)} if value else {}
    padded = np.pad(draw.reference(x)[*kept], np.maximum(pads, 0).T, mode, **filling)
    draw.expect(draw.emit(Pad(mode), x, ints(np.ravel(pads)), value), oracle=padded)


@case("Gathering", _SEEDS, by_name(Gather, Lookup))
def gathering(draw, kind):
    shape, count = _shape(draw), draw.dims(draw.number(0, 2), 1, 9)
    axis = draw.number(-len(shape), len(shape) - 1)
    size, dtype = shape[axis], draw.choice([np.int32, np.int64])
    ends = np.array([-size * (kind is Gather), size - 1])
    indices = draw.sprinkled(draw.rng.integers(*ends, count, dtype, endpoint=True), ends, 0.3)
    draw.expect(draw.emit(kind(axis), _tensor(draw, shape), draw.operand(count, data=indices)))


@case("ByteMapping", 2)
def byte_mapping(draw):
    given, wanted = (draw.choice(["int8", "uint8"]) for _ in range(2))
    x, table = draw.input((*draw.dims(2, 1, 5), draw.width()), given), draw.operand([256], wanted)
    entries = draw.reference(table)[draw.reference(x).astype(int) % 256]
    draw.expect(draw.emit(MapBytes(), x, table), oracle=entries)


def _resize(draw, mode, dtype):
    shape = (*draw.dims(1, 1, 2), *draw.dims(2, 1, 9), draw.dim(draw.width()))
    axes = draw.choice([(1, 2), (1, 2), (2,), (2, 3), (0, 1, 2)])
    places = set(_options(Resize, "coordinate_transformation_mode")) - {"tf_crop_and_resize"}
    op = Resize(
        mode,
        draw.choice(sorted(places)),
        draw.choice(_options(Resize, "nearest_mode")),
        antialias=draw.number(0, mode != "nearest"),
        axes=axes,
    )
    if draw.chance():
        targets = None, ints(draw.numbers(len(axes), 1, 20))
    else:
        targets = constant([draw.choice([1, 1.5, 2, 3]) for _ in axes], np.float32), None
    return draw.emit(op, _tensor(draw, shape, dtype), None, *targets)


@case("Resizing", _SEEDS)
def nearest_resizing(draw):
    draw.expect(_resize(draw, "nearest", None))


@case("Resizing", 2, {"linear": "linear", "cubic": "cubic"})
def interpolation(draw, mode):
    """A pass rounds once or twice for each tap, and its weights' sizes add up to less than 2."""
    y = _resize(draw, mode, "float32")
    x, _, *targets = (value and draw.reference(value) for value in y.node.inputs)
    taps = sum(math.sqrt(len(move.weights)) for move in y.node.op.moves(x.shape, None, *targets))
    expect_with_epilogue(draw, y, 2 * taps * EPSILON * abs(x).max(), columns=False)
