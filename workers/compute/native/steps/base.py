"""What all native steps share: the operator that they stand for, and a fused formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import msgspec
import numpy as np

from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.base import Operand, Operator, operator_from
from trilane.workers.compute.ops.layers.pool import Pool
from trilane.workers.compute.ops.layers.windows import Axis, Windowed
from trilane.workers.compute.shapes import Dims, OperandError, Shape, TensorMeta, differ
from trilane.workers.compute.workspace import DType

Arguments: TypeAlias = dict[str, int]

FLOAT = np.dtype(np.float32)


class Fused(msgspec.Struct, frozen=True):
    """What a plan needs to know of a formula. Its tensors are the step's last operands."""

    tensors: tuple[tuple[str, str], ...] = ()
    """The name and the ``Kind`` of each tensor that the formula reads."""
    constants: Arguments = msgspec.field(default_factory=dict)
    cost: int = 0


class Native(Operator, kw_only=True):
    """A step that runs as machine code: the operator ``head``, followed by a formula.

    A field that names a kernel holds that kernel's number in the model's code.
    """

    head: Any
    label: str
    formula: Fused = Fused()
    result_types: tuple[str, ...]
    assumed: tuple[Dims | None, ...]
    """The sizes that the code relies on: of each operand, and then of the first result."""
    packed: dict[int, tuple[int, ...]]
    """The shapes that the head's constant operands had, by position, before they were packed."""

    in_onnx = False
    foldable = False
    checks: ClassVar[bool] = False
    """Whether one of its kernels can fail on the data, as on an index that is out of range."""
    steering: ClassVar[tuple[int, ...]] = ()
    """The operands whose elements decide addresses. They never lie where a client can write."""

    def __post_init__(self) -> None:
        if isinstance(self.head, dict):
            self.head = operator_from(self.head)

    @property
    def name(self) -> str:
        return self.label

    @property
    def own(self) -> int:
        """How many of the operands are the head's."""
        return len(self.assumed) - 1 - len(self.formula.tensors)

    def operand(self, position: int) -> Operand:
        return self.head.operand(position) if position < self.own else Operand("term")

    def result_dtypes(self, dtypes: Sequence[DType | None]) -> list[DType]:
        return list(map(np.dtype, self.result_types))

    def shape(self, *operands: TensorMeta | None) -> list[Shape]:
        """Infer the shapes, and check them against ``assumed``, which native code relies on."""
        shapes = self.unchecked_shapes(operands)
        actual = [*(operand and operand.shape for operand in operands), shapes[0]]
        for shape, assumed in zip(actual, self.assumed, strict=True):
            if shape is None or assumed is None or shape == assumed:
                continue
            if len(shape) != len(assumed) or any(map(differ, shape, assumed)):  # type: ignore[arg-type]
                raise OperandError(f"was compiled for shape {assumed}, got {shape}")
        return shapes

    def unchecked_shapes(self, operands: Sequence[TensorMeta | None]) -> list[Shape]:
        """Run the head's shape rule, and check that the formula's tensors suit its result."""
        own = enumerate(operands[: self.own])
        given = [TensorMeta(self.packed[i]) if i in self.packed else x for i, x in own]
        shapes: list[Shape] = self.head.result_shapes(given)
        for (_, kind), operand in zip(self.formula.tensors, operands[self.own :], strict=True):
            needed = {"scalar": (), "column": shapes[0][-1:], "full": shapes[0]}[kind]
            if not operand or [n for n in operand.shape if n != 1] != [n for n in needed if n != 1]:
                raise OperandError(f"was compiled to combine its result with shape {needed}")
        return shapes

    def axes(self, x: Sequence[Any]) -> list[Axis]:
        """How the head's window slides over an input of this shape, if it has a window."""
        if not isinstance(self.head, Windowed):
            return []
        kernel = self.head.kernel_shape if isinstance(self.head, Pool) else self.packed[1][:-2]
        return self.head.axes(x, kernel)

    def record(self, table: Table, *arrays: Any, **_: Any) -> None:
        """Record the step's calls. It takes the results and then the operands, as ``run`` does."""
        count = len(self.result_types) + self.own
        tensors = zip(self.formula.tensors, arrays[count:], strict=True)
        arguments = {name: address_of(tensor) for (name, _), tensor in tensors}
        arguments |= self.formula.constants | {"out": address_of(arrays[0])}
        self.schedule(table, arguments, *arrays[:count])

    def schedule(self, table: Table, epilogue: Arguments, *arrays: Any, **_: Any) -> None:
        """Record the calls for the head's results and operands, given the epilogue's arguments.

        They may depend on the elements only of operands that decide shapes, since other steps with
        the same fields and shapes reuse them.
        """
        raise NotImplementedError

    def explain(self, *arrays: Any, **_: Any) -> None:
        """Raise the ``OperandError`` for which a kernel has refused these operands."""


STEPS: dict[str, type[Operator]] = {}
"""The native steps by name. They are not in ``OPERATORS``, so no client's file can name one."""

_Class = TypeVar("_Class", bound=type[Native])


def register(step: _Class) -> _Class:
    msgspec.msgpack.Decoder(step)
    STEPS[step.__name__] = step
    return step
