"""The operators that express a loop in a flat program.

The steps between a ``LoopStart`` and its ``LoopEnd`` are the loop's body, which the runner repeats.
Passes and kernels treat them like any others. The body may read whatever was computed before the
loop, but its own results leave only through the ``LoopEnd``. Loops nest as brackets do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from trilane.workers.compute.ops.base import ALL_TYPES, Operand, Operator, register
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    TensorMeta,
    UndecidedError,
    Unknown,
    differ,
)
from trilane.workers.compute.workspace import DType

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


class Bracket(Operator):
    """One end of a loop. Its first two operands are a count and a condition. It has no kernel."""

    operands = (Operand("values", ALL_TYPES),)
    variadic = True
    in_onnx = False
    foldable = False
    varies = True

    def value_dtypes(self, dtypes: Sequence[DType | None], least: int) -> list[DType]:
        """Check the operands' types, and return those after the count and the condition."""
        super().result_dtypes(dtypes)
        given = [dtype for dtype in dtypes if dtype is not None]
        if given[:2] != [_INT64, _BOOL] or len(given) < 2 + least:
            raise OperandError("needs an int64 count, a bool condition, and its carried values")
        return given[2:]


@register
class LoopStart(Bracket):
    """Takes the most iterations, whether to begin, the carried values and the tensors to slice.

    It gives the iteration's number, the carried values as they are then, and that row of each
    sliced tensor. The loop also ends when those run out of rows.
    """

    changing: tuple[tuple[int, ...] | None, ...]
    """The axes of each carried value whose size may change, or ``None`` if its rank may."""

    def result_dtypes(self, dtypes: Sequence[DType | None]) -> list[DType]:
        return [_INT64, *self.value_dtypes(dtypes, len(self.changing))]

    def shape(self, most: TensorMeta, condition: TensorMeta, *values: TensorMeta) -> list[Shape]:
        most.number(), condition.number()
        sliced = [x.shape for x in values[len(self.changing) :]]
        if not all(sliced) or any(differ(shape[0], sliced[0][0]) for shape in sliced):
            raise OperandError(f"needs scanned inputs of one length, got shapes {sliced}")
        carried = []
        for x, axes in zip(values, self.changing, strict=False):
            if axes is None:
                raise UndecidedError
            carried.append(tuple(Unknown() if i in axes else n for i, n in enumerate(x.shape)))
        return [(), *carried, *(shape[1:] for shape in sliced)]


@register
class LoopEnd(Bracket):
    """Gives the last carried values, and what it has collected from each iteration.

    It takes the iteration's number, whether to go on, the carried values as ``LoopStart`` gave
    them, their next values, the values to stack, and the vectors to join end to end.
    """

    carried: Annotated[int, msgspec.Meta(ge=0)]
    rows: tuple[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], ...]
    """The shape of a row of each stack, for a loop without iterations."""
    joined: Annotated[int, msgspec.Meta(ge=0)] = 0

    def result_dtypes(self, dtypes: Sequence[DType | None]) -> list[DType]:
        count = self.carried
        values = self.value_dtypes(dtypes, 2 * count)
        if values[:count] != values[count : 2 * count]:
            raise OperandError("has a body that changes the type of a carried value")
        if len(values) != 2 * count + len(self.rows) + self.joined or not values:
            raise OperandError("has a body with the wrong number of outputs")
        return values[count:]

    def shape(
        self, iteration: TensorMeta, condition: TensorMeta, *values: TensorMeta
    ) -> list[Shape]:
        condition.number()
        rows = (
            [n if isinstance(n, int) else Unknown() for n in x.shape]
            for x in values[2 * self.carried :][: len(self.rows)]
        )
        collected = [(Unknown(), *row) for row in (*rows, *[()] * self.joined)]
        return [*(x.shape for x in values[: self.carried]), *collected]
