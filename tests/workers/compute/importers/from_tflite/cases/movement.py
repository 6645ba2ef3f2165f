"""Operators that move, pick or overwrite elements."""

import numpy as np

from tests.support.tflite_files import given, result, stored
from tests.workers.compute.importers.from_tflite.cases.base import (
    POSITIVE,
    ROW,
    SHAPE,
    WHOLE,
    X,
    case,
)
from tests.workers.compute.models import integers, noise


def moving_cases():
    yield case("RESHAPE", X, [4, -1])
    yield case("RESHAPE", X, options="Reshape", newShape=[-1, 2, 2])
    yield case("SQUEEZE", given(noise(1, 3, 1)), options="Squeeze", squeezeDims=[-1])
    yield case("SQUEEZE", given(noise(1, 3, 1)), options="Squeeze")
    yield case("EXPAND_DIMS", X, -1)
    yield case("TILE", X, [1, 2, 1, 3])
    yield case("BROADCAST_TO", ROW, [3, 4])
    yield case("FILL", [2, 3], given(np.float32(7)))
    yield case("SHAPE", X, to=[result(np.int32)], options="Shape", outType=2)
    yield case("TRANSPOSE", X, [3, 0, -2, 1])
    yield case("DEPTH_TO_SPACE", X, options="DepthToSpace", blockSize=2)
    yield case("SPACE_TO_DEPTH", given(noise(1, 4, 6, 3)), options="SpaceToDepth", blockSize=2)
    yield case("CONCATENATION", X, POSITIVE, options="Concatenation", axis=-2)
    yield case("PACK", X, POSITIVE, options="Pack", valuesCount=2, axis=-1)
    yield case("UNPACK", X, to=[result()] * 4, options="Unpack", num=4, axis=3)
    yield case("SPLIT", 1, X, to=[result()] * 3, options="Split", numSplits=3)
    yield case("SPLIT_V", X, [2, -1, 1], 2, to=[result()] * 3, options="SplitV", numSplits=3)
    yield case("GATHER_ND", X, given(np.int32([[1, 5], [0, 2], [1, 0]])))
    yield case("GATHER", X, given(np.int32([[5, 0]])), options="Gather", axis=1)
    yield case("EMBEDDING_LOOKUP", given(np.int32([2, 0])), noise(3, 4))
    yield case(
        "EMBEDDING_LOOKUP", given(np.int32([2, 0])), stored(integers(np.int8, 3, 4), (0.1, 0))
    )
    yield case(
        "HASHTABLE_LOOKUP",
        given(np.int32([9, 4, -1])),
        [-1, 3, 9],
        noise(3, 4),
        to=[result(), result(np.uint8)],
    )
    yield case("PAD", X, [[0, 0], [1, 2], [0, 3], [0, 0]])
    yield case("PADV2", X, [[0, 1], [1, 2], [0, 0], [2, 0]], np.float32([2.5]))
    for mode in (0, 1):
        yield case(
            "MIRROR_PAD", X, [[0, 0], [1, 2], [3, 0], [0, 0]], options="MirrorPad", mode=mode
        )
    yield case("SLICE", X, given(np.int32([0, 1, 2, 3])), [1, -1, 3, -1])
    bounds = [1, -1, 1, 0], [2, 1, 6, 3], [1, -2, 2, 1]
    for masks in (
        {},
        {"beginMask": 6, "endMask": 10},
        {"shrinkAxisMask": 5},
        {"ellipsisMask": 1},
        {"newAxisMask": 2, "shrinkAxisMask": 1},
    ):
        yield case("STRIDED_SLICE", X, *bounds, options="StridedSlice", **masks)
        computed = [given(np.int32(bound)) for bound in bounds[:2]]
        yield case("STRIDED_SLICE", X, *computed, bounds[2], options="StridedSlice", **masks)
    offsets = [0, 1, 2, 0], [2, 3, 2, 4], [1, 1, 1, 2]
    yield case("STRIDED_SLICE", X, *offsets, options="StridedSlice", offset=True)
    from_the_end = given(np.int32([-1, -2, 5, -9])), [1, 2, -3, 2], [1, 1, -1, 1]
    for masks in ({}, {"beginMask": 6}, {"endMask": 2, "shrinkAxisMask": 1}):
        yield case("STRIDED_SLICE", X, *from_the_end, options="StridedSlice", offset=True, **masks)
    sizes = given(np.int32([2, -1, 1]))
    yield case("SPLIT_V", X, sizes, 2, to=[result()] * 3, options="SplitV", numSplits=3)
    yield case("RANK", X, to=[result(np.int32)])
    yield case("ZEROS_LIKE", X)
    yield case("BITCAST", X, to=[result(np.int32)])
    shapes = given(np.int32([2, 1, 3])), given(np.int32([5, 1]))
    yield case("BROADCAST_ARGS", *shapes, to=[result(np.int32)])
    yield case("REVERSE_V2", X, [-2])
    yield case("REVERSE_V2", X, [1, 2])
    lengths = given(np.int32([5, 0]))
    yield case("REVERSE_SEQUENCE", X, lengths, options="ReverseSequence", seqDim=2)
    yield case("SPACE_TO_BATCH_ND", X, [2, 3], [[1, 1], [0, 2]])
    yield case("SPACE_TO_BATCH_ND", given(noise(2, 7, 3)), [4], [[1, 0]])
    yield case("BATCH_TO_SPACE_ND", given(noise(12, 2, 3, 2)), [2, 3], [[1, 0], [2, 1]])
    yield case("BATCH_TO_SPACE_ND", given(noise(8, 2, 3)), [4], [[1, 2]])


def indexing_cases():
    def indices(*values):
        return given(np.int32(values))

    for axis, batch in ((1, 1), (2, 1), (-1, -1)):
        picks = indices([3, 0, 1], [2, 2, 0])
        yield case("GATHER", X, picks, options="Gather", axis=axis, batchDims=batch)
    table = stored(integers(np.int8, 3, 4), ([0.1, 0.2, 0.3], 0))
    yield case("EMBEDDING_LOOKUP", indices(2, 0), table)
    yield case("TOPK_V2", given(X.array.round()), 3, to=[result(), result(np.int32)])
    yield case("WHERE", given(X.array > 1), to=[result(np.int64)])
    yield case("WHERE", given(X.array.round()), to=[result(np.int64)])
    repeats, both = given(np.float32([3, 1, 3, 2, 1, 7])), [result(), result(np.int32)]
    yield case("UNIQUE", repeats, to=both, options="Unique")
    for axis in (-1, 0, 1):
        hot = indices([0, -1], [3, 9]), 4, np.array(2, "f"), np.array(-1, "f")
        yield case("ONE_HOT", *hot, options="OneHot", axis=axis)
    yield case("MATRIX_DIAG", X)
    yield case("MATRIX_SET_DIAG", X, given(noise(2, 6, 4)))
    yield case("MATRIX_SET_DIAG", given(noise(2, 3, 5)), given(noise(2, 3)))
    yield case("SCATTER_ND", indices([1, 2], [0, 0], [1, 2]), given(noise(3, 4)), [2, 3, 4])
    for places, shape in ((indices(1, 4), [5]), (indices([0, 1], [2, 2]), [3, 4])):
        operands = places, shape, given(noise(2)), np.array(9, "f")
        yield case("SPARSE_TO_DENSE", *operands, options="SparseToDense")
    yield case("SEGMENT_SUM", given(noise(5, 3)), indices(0, 0, 1, 2, 2))
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        for x in (WHOLE, given(noise(3, 2))):
            operands = x, indices(1, -1, 1), 2 + (x is WHOLE)
            yield case(f"UNSORTED_SEGMENT_{kind}", *operands, to=[result(x.array.dtype)])
    for shape in ((1, 2, 3, 2), (2, 1, 7, 4), SHAPE):
        yield case("DYNAMIC_UPDATE_SLICE", X, given(noise(*shape, seed=1)), indices(1, 9, -2, 1))


CASES = [*moving_cases(), *indexing_cases()]
