"""Matrix products with weights that were laid out for them beforehand.

BLAS copies both matrices into a layout of its own on every call, which costs as much as the
arithmetic unless there are hundreds of rows. On some processors OpenBLAS skips that for products
of up to a million multiplications. So there, weights are stored as narrow contiguous panels, and a
product is a batch of small ones: a few rows by one panel, which stays in the cache meanwhile.
"""

from __future__ import annotations

from typing import Annotated

import msgspec
import numpy as np

from trilane.runtime.tensors import Array

_BEST_WIDTH = 64
"""Four vectors of AVX-512, which with six rows is the kernel's own block."""
_KERNEL_ROWS = 6
_SMALL_PRODUCT = 100**3
_DEEPEST = 768
"""A deeper panel would push the rows out of the cache."""
_WIDEST, _LARGEST_WHOLE = 256, 1 << 16
"""Of a matrix that is one panel, because the best width does not divide it."""


class Panels(msgspec.Struct, frozen=True):
    """A matrix of shape (K, N) holds its bytes as (K / depth, N / width, depth, width)."""

    depth: Annotated[int, msgspec.Meta(ge=1)]
    width: Annotated[int, msgspec.Meta(ge=1)]

    def __post_init__(self) -> None:
        if self.depth * self.width * _KERNEL_ROWS > _SMALL_PRODUCT:
            raise ValueError("a panel is too large")

    @classmethod
    def to_suit(cls, total: int, columns: int) -> Panels | None:
        fewest = -(-total // _DEEPEST)
        count = next((n for n in range(fewest, 2 * fewest + 1) if n and total % n == 0), None)
        if not count or not columns:
            return None
        depth = total // count
        whole = [columns] if columns <= _WIDEST and depth * columns <= _LARGEST_WHOLE else []
        widths = (w for w in (_BEST_WIDTH, *whole, _BEST_WIDTH // 2) if columns % w == 0)
        return next((cls(depth, width) for width in widths), None)

    def arrange(self, weights: Array) -> Array:
        """Only the order of the bytes changes, so shape rules need not know."""
        blocks = weights.reshape(-1, self.depth, weights.shape[-1] // self.width, self.width)
        return np.ascontiguousarray(blocks.swapaxes(1, 2)).reshape(weights.shape)


def multiply(x: Array, weights: Array, out: Array, panels: Panels | None) -> Array:
    """``matmul`` for contiguous arrays with the same leading axes."""
    if panels is None:
        return np.matmul(x, weights, out)
    depth, (rows, total) = panels.depth, x.shape[-2:]
    x = x.reshape(-1, 1, rows, total)
    weights = weights.reshape(len(x), total // depth, -1, depth, panels.width)
    _multiply_part(x[..., :depth], weights[:, 0], out)
    for part in range(1, total // depth):
        piece = x[..., part * depth : (part + 1) * depth]
        out += _multiply_part(piece, weights[:, part], np.empty_like(out))
    return out


def _multiply_part(x: Array, panels: Array, out: Array) -> Array:
    """(matrix, 1, row, depth) by (matrix, panel, depth, width)."""
    (count, _, rows, depth), width = x.shape, panels.shape[3]
    results = out.reshape(count, rows, -1, width, copy=False).swapaxes(1, 2)
    most = _SMALL_PRODUCT // (depth * width)
    if rows <= most:
        np.matmul(x, panels, results)
        return out
    step = most - most % _KERNEL_ROWS
    whole = rows - rows % step
    tiles = x[:, 0, :whole].reshape(count, -1, step, depth)
    for index in range(panels.shape[1]):
        panel, result = panels[:, index], results[:, index]
        np.matmul(tiles, panel[:, None], result[:, :whole].reshape(count, -1, step, width))
        if whole < rows:
            np.matmul(x[:, 0, whole:], panel, result[:, whole:])
    return out
