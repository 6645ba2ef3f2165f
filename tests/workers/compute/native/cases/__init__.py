"""Functions that each draw a random graph for one kind of native step."""

from tests.workers.compute.native.cases import (  # noqa: F401
    attention,
    bands,
    blockwise,
    convolutions,
    formulas,
    lines,
    movement,
    products,
    recurrences,
    warping,
)
from tests.workers.compute.native.cases.base import CASES

__all__ = ["CASES"]
