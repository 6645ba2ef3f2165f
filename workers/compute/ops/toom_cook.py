"""The matrices of Winograd's minimal filtering, F(block, taps).

A block of results of a correlation is Aᵀ[(G g) ⊙ (Bᵀ d)], for a filter g and the block + taps - 1
inputs d that it reads: one multiplication for each input, in place of block * taps in all. It is
the transpose of Toom-Cook multiplication, which evaluates polynomials and interpolates the product.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array

_POINTS = (1, -1, 0, 2, -0.5, -2, 0.5)
"""Besides infinity. The term at 1 goes into every result once, so a bias can be added to it."""

MAX_SIDE = len(_POINTS) + 1
"""Of block + taps - 1. Rounding errors grow quickly with it."""


class Transforms(NamedTuple):
    inputs: Array
    """Bᵀ"""
    filters: Array
    """G"""
    results: Array
    """Aᵀ"""


@cache
def transforms(block: int, taps: int) -> Transforms:
    side = block + taps - 1
    points = np.array(_POINTS[: side - 1], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the denominators into G, which is applied in float64, leaves Bᵀ exact.
    gaps = points[:, None] - points + np.eye(len(points))
    denominators = np.append(gaps.prod(axis=1), 1)[:, None]
    inputs = (np.linalg.inv(evaluation(side)).T * denominators).round(6)
    return Transforms(
        inputs.astype(np.float32, order="C"),
        evaluation(taps) / denominators,
        evaluation(block).T.astype(np.float32, order="C"),
    )
