"""Our side's models: Python functions, as the peers' are."""

from __future__ import annotations

import numpy as np

from benchmarks.peers.work import timed
from trilane import TensorSpec
from trilane.backend import Function

_FLOATS = TensorSpec("x", [None], "float32")


def identity() -> Function:
    return Function(lambda x: x, [_FLOATS], [_FLOATS])


def identity_rows() -> Function:
    """Make an identity model with the batch axis that Triton's has."""
    rows = TensorSpec("x", [1, None], "float32"), TensorSpec("y", [1, None], "float32")
    return Function(lambda x: x, rows[:1], rows[1:])


def first() -> Function:
    """Make a model that returns the first four elements, however large its input is."""
    return Function(lambda x: x[:4], [_FLOATS], [_FLOATS])


def work() -> Function:
    return Function(lambda x: np.float32(timed(int(x[0]))), [_FLOATS], [_FLOATS])
