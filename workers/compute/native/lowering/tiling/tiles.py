"""Chooses the tile of a matrix product, and adds the kernels for it."""

from __future__ import annotations

from trilane.workers.compute.native.kernels import product
from trilane.workers.compute.native.kernels.formula import Formula
from trilane.workers.compute.native.kernels.product import HalfType, Tile
from trilane.workers.compute.native.lowering.registry import StepDraft
from trilane.workers.compute.native.steps.products import UNROLL, Product
from trilane.workers.compute.native.target import Dot, Target
from trilane.workers.compute.shapes import Dim

_TILES = {16: [(6, 2), (4, 3), (8, 1)], 32: [(6, 4), (8, 3), (8, 2), (8, 1)]}
"""The tiles as (rows, vectors), by the number of registers. Each leaves room for a panel row."""
_TALL_TILES = [(8, 3), (12, 2), (8, 1)]
"""Tiles for AVX-512's floats, which load less of a panel that exceeds the first-level cache."""
_HELD_STEPS = 128
"""The first-level cache holds the widest panel up to this depth."""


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
