"""The operators that express an ``If`` in a flat program.

All that enters a branch passes a ``Gate``, and its results meet the other branch's in a ``Merge``.
The planner knows the condition, and leaves out every step that depends on a closed gate.
"""

from __future__ import annotations

from trilane.workers.compute.ops.base import BOOL, Operand, Operator, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, UndecidedError, Unknown

_CONDITION = Operand("condition", BOOL, decides_shape=True)


def holds(condition: TensorMeta) -> bool:
    assert condition.data is not None
    if condition.data.size != 1:
        raise OperandError(f"needs one truth value, got shape {condition.shape}")
    return bool(condition.data.item())


class Route(Operator):
    """An operator that the planner resolves from its condition. It has no kernel."""

    in_onnx = False
    foldable = False

    def passes(self, condition: TensorMeta) -> int | None:
        """Return the position of the operand that becomes the result, or ``None`` if none does."""
        raise NotImplementedError


@register
class Gate(Route):
    """Lets a value into a branch if the condition equals ``open_if``."""

    open_if: bool
    fault: str = ""
    """What is wrong with the other branch, if it cannot be computed. A run that takes it fails."""

    operands = (_CONDITION, Operand("x"))

    def shape(self, condition: TensorMeta, x: TensorMeta) -> Shape:
        return x.shape

    def passes(self, condition: TensorMeta) -> int | None:
        if holds(condition) == self.open_if:
            return 1
        if self.fault:
            raise OperandError(self.fault)
        return None


@register
class Merge(Route):
    """Gives the result of whichever branch was taken."""

    operands = (_CONDITION, Operand("if_true"), Operand("if_false"))

    def shape(self, condition: TensorMeta, a: TensorMeta, b: TensorMeta) -> Shape:
        if a.rank != b.rank:
            raise UndecidedError
        return tuple(m if m == n else Unknown() for m, n in zip(a.shape, b.shape, strict=True))

    def passes(self, condition: TensorMeta) -> int:
        return 1 if holds(condition) else 2
