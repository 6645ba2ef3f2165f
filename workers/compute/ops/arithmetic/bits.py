"""Operators on the bits of numbers."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.elementwise import Binary, Elementwise
from trilane.workers.compute.ops.base import INTEGERS, register
from trilane.workers.compute.workspace import Workspace


@register
class BitwiseAnd(Binary):
    types = INTEGERS
    ufunc = np.bitwise_and


@register
class BitwiseOr(Binary):
    types = INTEGERS
    ufunc = np.bitwise_or


@register
class BitwiseXor(Binary):
    types = INTEGERS
    ufunc = np.bitwise_xor


@register
class BitwiseNot(Elementwise):
    types = INTEGERS
    ufunc = np.invert


@register
class BitShift(Binary):
    """A shift that is negative, or at least the type's width, moves all the bits out."""

    direction: Literal["LEFT", "RIGHT"]

    types = INTEGERS

    def run(self, work: Workspace, out: Array, x: Array, amount: Array) -> None:
        (np.left_shift if self.direction == "LEFT" else np.right_shift)(x, amount, out=out)
