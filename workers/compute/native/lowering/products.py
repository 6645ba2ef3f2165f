"""Chooses the tiles of matrix products, and packs weights in panels for them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import product, winograd
from trilane.workers.compute.native.kernels.formula import PLAIN, Formula
from trilane.workers.compute.native.kernels.product import HalfType, Tile
from trilane.workers.compute.native.lowering.families import (
    StepDraft,
    StepSpec,
    is_constant,
    lowers,
    shape_of,
)
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.layers import Layer, is_one_segment
from trilane.workers.compute.native.steps.products import UNROLL, Matrices, Product
from trilane.workers.compute.native.steps.winograd import WinogradLayer
from trilane.workers.compute.native.target import Dot, Target
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.ops.layers.matmul import Linear, MatMul
from trilane.workers.compute.passes.rewrite import operand
from trilane.workers.compute.shapes import Dim

_TILES = {16: [(6, 2), (4, 3), (8, 1)], 32: [(6, 4), (8, 3), (8, 2), (8, 1)]}
"""The tiles as (rows, vectors), by the number of registers. Each leaves room for a panel row."""
_TALL_TILES = [(8, 3), (12, 2), (8, 1)]
"""Tiles for AVX-512's floats, which load less of a panel that exceeds the first-level cache."""
_HELD_STEPS = 128
"""The first-level cache holds the widest panel up to this depth."""
_LONG_STEPS = 48
"""From this depth, a tile's sums take long enough to hide the prefetching of its results."""
_FEWEST_HALVED, _MOST_HALVED_ROWS = 1 << 16, 64
"""Fewer weights cost little to read, and so do weights that are each used for more rows."""
_TYPICAL_SIDE = 32
"""The side assumed for an image of dynamic size."""
_TRANSFORM_CYCLES = 4
"""The cost of Winograd's transforms, for each vector at each place of a block."""
_STREAMED_BYTES = 8
"""How many bytes of weights can be read in a cycle, even when they are prefetched."""
_FREE_BYTES = 2 << 20
"""Weights beyond this size are also charged for their memory, in cycles for each number."""
_HALVE: dict[HalfType, Callable[[Array], Array]] = {
    "bfloat16": lambda x: x[..., None].view(np.uint16)[..., 1],
    "float16": lambda x: x.astype(np.float16),
}


def _step_cycles(rows: int, vectors: int) -> float:
    """Estimate the cycles of one step, for each row of a tile.

    A CPU core does two multiplications or two loads in a cycle, with a latency of 4.
    """
    return max(vectors / 2, (vectors + rows) / (2 * rows), 4 / rows) if vectors else 0


def choose_tile(
    target: Target,
    columns: Dim,
    depth: Dim,
    dot: Dot | None = None,
    segments: int = 1,
    half_type: HalfType | None = None,
) -> Tile:
    """Choose the fastest tile for a product.

    Integers and bfloat16 need a spare register, which a tile of 4 rows and 3 vectors lacks.
    """
    spare = dot or half_type == "bfloat16"
    shapes = [s for s in _TILES[target.registers] if not (spare and s == (4, 3))]
    if target.machine == "aarch64" and not dot:  # On ARM, LLVM spills a sixth row of floats.
        shapes = [(5, 4), (6, 3), *shapes[2:]]
    if target.lanes == 16 and not dot and isinstance(depth, int) and depth * segments > _HELD_STEPS:
        shapes = list(_TALL_TILES)
    if isinstance(columns, int):
        vectors = -(-columns // target.lanes)
        shapes.sort(
            key=lambda s: vectors // s[1] * _step_cycles(*s) + _step_cycles(s[0], vectors % s[1])
        )
        shapes = [s for s in shapes if s[1] <= vectors] or shapes
    leftover = depth % UNROLL if isinstance(depth, int) else None
    return Tile(*shapes[0], leftover, dot=dot, half_type=half_type)


def tile_product(draft: StepDraft, tile: Tile, columns: Dim, formula: Formula) -> Product:
    """Add the kernels for a whole panel and for the last one, and describe them for the step."""
    lanes = draft.target.lanes
    width, known = tile.vectors * lanes, columns if isinstance(columns, int) else None
    whole = width if known is None else min(known, width)
    rest = None if known is None else known % width or whole
    return Product(
        rows=tile.rows,
        width=width,
        lanes=lanes,
        whole=draft.number(product.multiply(tile, whole, formula)),
        rest=draft.number(product.multiply(tile, rest, formula)),
        rest_width=lanes if known is None else width,
    )


def pack_panels(
    matrices: Array, width: int, first_rows: Array | None = None, depth: int = 1
) -> Array:
    """Pack (matrix, row, column) as (matrix, panel, bytes), with zeros where it falls short.

    ``depth`` rows are interleaved. ``first_rows``, of 32-bit numbers, go before the others.
    """
    count, rows, columns = matrices.shape
    if rows % depth:
        matrices = np.pad(matrices, ((0, 0), (0, -rows % depth), (0, 0)))
    steps, (whole, rest) = -(-rows // depth), divmod(columns, width)
    start, shape = 0 if first_rows is None else 4 * width, (count, whole + bool(rest))
    packed = np.zeros((*shape, start + steps * width * depth * matrices.itemsize), np.uint8)
    panels = (
        packed[..., start:].view(matrices.dtype).reshape((*shape, steps, width, depth), copy=False)
    )
    for first, number, used in ((0, whole, width), (whole, bool(rest), rest)):
        part = matrices[..., first * width : first * width + number * used]
        blocks = part.reshape(count, steps, depth, int(number), used).transpose(0, 3, 1, 4, 2)
        panels[:, first : first + number, :, :used] = blocks
    if first_rows is not None:
        packed[..., :start] = pack_panels(first_rows[:, None], width)
    return packed


def by_group(draft: StepDraft, weights: Array) -> Array:
    """View the weights as (group, element of a patch, filter)."""
    groups = getattr(draft.op, "group", 1)
    return weights.reshape(-1, groups, weights.shape[-1] // groups).swapaxes(0, 1)


def segment_length(draft: StepDraft) -> int:
    """Count the elements of a patch that lie next to each other in the input."""
    *kernel, depth, _ = draft.array(1).shape
    dilation = kernel and (draft.op.dilations or [1])[-1]
    return int(depth * (kernel[-1] if kernel and is_one_segment(dilation, draft.op.group) else 1))


def has_constant_weights(node: Node) -> bool:
    weights = operand(node, 1).array
    return weights is not None and weights.size > 0


def has_float_weights(node: Node) -> bool:
    return has_constant_weights(node) and is_constant(node.inputs[2]) and is_float(node)


def has_byte_weights(node: Node) -> bool:
    _, weights, zero, weights_zero = (operand(node, position) for position in range(4))
    matrix = isinstance(node.op, IntegerConv) or (weights.rank == 2 and weights_zero.rank in (0, 1))
    return matrix and has_constant_weights(node) and not zero.rank and is_constant(weights_zero)


@lowers([Conv, Linear], has_float_weights, "columns")
def _float_layer(draft: StepDraft) -> StepSpec:
    if side := _winograd_side(draft):
        return _winograd_layer(draft, side)
    matrices, bias = by_group(draft, draft.array(1)), draft.array(2)
    length = segment_length(draft)
    (groups, depth, columns), filters = matrices.shape, draft.array(1).shape[-1]
    half_type = _half_type(draft)
    tile = choose_tile(draft.target, columns, length, None, depth // length, half_type)
    # The processor prefetches a single stream by itself.
    scattered = filters > tile.vectors * draft.target.lanes
    tile = tile._replace(
        segmented=length < depth, biased=True, prefetches=scattered and depth >= _LONG_STEPS
    )
    chosen = tile_product(draft, tile, columns, draft.formula)
    biases = np.zeros((groups, columns), FLOAT) if bias is None else bias.reshape(groups, columns)

    def arrange() -> Array:
        weights = _HALVE[half_type](matrices) if half_type else matrices
        return pack_panels(weights, chosen.width, biases, 1 + (half_type == "bfloat16"))

    draft.pack(1, (groups, chosen.width, half_type), arrange)
    draft.absorb(2)
    return StepSpec(Layer, {"product": chosen})


def is_bound_by_weights(draft: StepDraft) -> bool:
    """Whether reading its weights may take much of a dense layer's time."""
    rows = math.prod(n for n in draft.shape(0)[:-1] if isinstance(n, int))
    return draft.array(1).size >= _FEWEST_HALVED and rows <= _MOST_HALVED_ROWS


def _half_type(draft: StepDraft) -> HalfType | None:
    """Find a type of 16 bits that holds a dense layer's weights exactly, if reading them matters.

    Most language models are trained in one, and a run for one token does little but read weights.
    """
    weights = draft.array(1)
    if not isinstance(draft.op, Linear) or not is_bound_by_weights(draft) or len(weights) % 2:
        return None
    # The first row alone settles it for most other weights.
    parts = weights[:1], weights
    if not any(np.bitwise_or.reduce(x.view(np.uint32), None) & 0xFFFF for x in parts):
        return "bfloat16"
    with np.errstate(over="ignore"):
        return "float16" if all((x.astype(np.float16) == x).all() for x in parts) else None


def _winograd_side(draft: StepDraft) -> int:
    """Choose the side of Winograd's square by time and memory, or 0 for a direct convolution."""
    op, (*kernel, channels, filters), lanes = draft.op, draft.array(1).shape, draft.target.lanes
    if kernel not in ([3, 3], [5, 5]) or max((op.group, *op.strides, *op.dilations)) > 1:
        return 0
    batch, *image, _ = shape_of(draft.node.outputs[0])
    images = batch if isinstance(batch, int) else 1
    sizes: list[int] = [size if isinstance(size, int) else _TYPICAL_SIDE for size in image]
    across, along = -(-channels // lanes), -(-filters // lanes)

    def cycles(side: int) -> float:
        block, places = (side - kernel[0] + 1, side**2) if side else (1, kernel[0] ** 2)
        blocks = images * math.prod(-(-size // block) for size in sizes)
        each = channels * along / 2 + bool(side) * (across + along + 1) * _TRANSFORM_CYCLES
        size = 4 * places * channels * filters
        memory = size / _STREAMED_BYTES + max(size - _FREE_BYTES, 0) * 4 / lanes
        return float(places * blocks * each + memory)

    return min([0, *(side for side in winograd.PAIRS if side > kernel[0])], key=cycles)


def _winograd_layer(draft: StepDraft, side: int) -> StepSpec:
    weights, bias = draft.array(1), draft.array(2)
    taps, _, channels, filters = weights.shape
    chosen = tile_product(draft, choose_tile(draft.target, filters, channels), filters, PLAIN)
    block = side - taps + 1

    def arrange() -> Array:
        matrix = winograd.filter_transform(side, taps)
        planes = np.kron(matrix, matrix).astype(FLOAT) @ weights.reshape(taps * taps, -1)
        return pack_panels(planes.reshape(-1, channels, filters), chosen.width)

    draft.pack(1, ("winograd", side), arrange)
    draft.pack(2, "bias", lambda: np.zeros(filters, FLOAT) if bias is None else bias)
    inputs = winograd.transform_inputs(side, block, draft.extent("channels", channels))
    results = winograd.transform_results(
        side, block, draft.extent("filters", filters), draft.formula
    )
    kernels = {"transform_inputs": draft.number(inputs), "transform_results": draft.number(results)}
    return StepSpec(WinogradLayer, {"side": side, "product": chosen, **kernels}, "WinogradConv")


def is_float(node: Node) -> bool:
    return node.outputs[0].dtype == FLOAT


@lowers([MatMul], is_float, lambda node: "columns" if node.inputs[1].rank > 1 else "plain")
def _matrices(draft: StepDraft) -> StepSpec:
    columns = draft.shape(1)[-1] if len(draft.shape(1)) > 1 else 1
    tile = choose_tile(draft.target, columns, draft.shape(0)[-1])
    return StepSpec(Matrices, {"product": tile_product(draft, tile, columns, draft.formula)})
