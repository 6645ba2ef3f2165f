"""The registry of kernel families, each of which turns certain nodes into native steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node, Value, constant
from trilane.workers.compute.native.kernels.base import Kernel
from trilane.workers.compute.native.kernels.formula import Formula
from trilane.workers.compute.native.steps.base import FLOAT, Native
from trilane.workers.compute.native.target import Target
from trilane.workers.compute.native.vector.control import Extent
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.passes.duplicates import identity
from trilane.workers.compute.shapes import Dims, Shape, public_dims


@dataclass
class Module:
    """The kernels and the packed weights of the model that is being compiled."""

    target: Target
    kernels: dict[Kernel, int] = field(default_factory=dict)
    packed: dict[Hashable, Value] = field(default_factory=dict)
    packed_bytes: int = 0

    def number(self, kernel: Kernel) -> int:
        """Return a kernel's number in the model's code, adding the kernel if it is new."""
        return self.kernels.setdefault(kernel, len(self.kernels))


class StepDraft:
    """A node on its way to becoming a native step, as a family's builder sees it.

    ``formula`` is its epilogue, and ``inputs`` are the operands that the step will have.
    """

    def __init__(self, module: Module, node: Node, formula: Formula) -> None:
        self.node, self.formula, self.inputs = node, formula, list(node.inputs)
        self.op: Any = node.op
        self.target, self.number, self._module = module.target, module.number, module
        self.packed: dict[int, tuple[int, ...]] = {}

    def shape(self, position: int) -> Shape:
        return shape_of(self.node.inputs[position])

    def array(self, position: int) -> Any:
        """The elements of a constant operand, or ``None`` if it is left out."""
        value = self.node.inputs[position]
        return value and value.array

    def extent(self, name: str, size: object) -> Extent:
        return Extent.of(name, size, self.target.lanes)

    def pack(self, position: int, form: Hashable, arrange: Callable[[], Array]) -> None:
        """Replace a constant operand by what ``arrange`` makes of it.

        Nodes with the same constants and the same ``form`` share the result.
        """
        constants = (x if x and x.array is not None else None for x in self.node.inputs[1:])
        key, module = (position, form, *map(identity, constants)), self._module
        if key not in module.packed:
            module.packed[key] = constant(array := arrange())
            module.packed_bytes += array.nbytes
        if (original := self.array(position)) is not None:
            self.packed[position] = original.shape
        self.inputs[position] = module.packed[key]

    def absorb(self, position: int) -> None:
        """Drop a constant operand that has become part of the packed weights."""
        if (original := self.array(position)) is not None:
            self.packed[position] = original.shape
        self.inputs[position] = None


class StepSpec(NamedTuple):
    """What a builder returns: the step's class, its own fields, and its name in profiles."""

    kind: type[Native]
    fields: dict[str, Any]
    label: str | None = None


class Family(NamedTuple):
    """One way to run some operators natively: the nodes that it takes, and its builder."""

    accepts: Callable[[Node], object]
    build: Callable[[StepDraft], StepSpec]
    epilogue: Callable[[Node], Literal["none", "plain", "columns"]]
    """Says whether the step can end with a formula, and whether that may have "column" inputs."""


FAMILIES: dict[type[Operator], list[Family]] = {}


def lowers(
    kinds: Sequence[type[Operator]],
    accepts: Callable[[Node], object],
    epilogue: Any = "none",
    *,
    first: bool = False,
) -> Callable[[Callable[[StepDraft], StepSpec]], Callable[[StepDraft], StepSpec]]:
    """Register a builder for the nodes of these operators that ``accepts`` is true of.

    A builder for a special case goes ``first``, ahead of the general one.
    """

    def register(build: Callable[[StepDraft], StepSpec]) -> Callable[[StepDraft], StepSpec]:
        ending = epilogue if callable(epilogue) else lambda _: epilogue
        for kind in kinds:
            families = FAMILIES.setdefault(kind, [])
            families.insert(0 if first else len(families), Family(accepts, build, ending))
        return build

    return register


def family_for(node: Node) -> Family | None:
    """The first family that accepts a node."""
    return next((each for each in FAMILIES.get(type(node.op), ()) if each.accepts(node)), None)


def shape_of(value: Value | None) -> Shape:
    assert value and value.shape is not None
    return value.shape


def assumed_dims(*values: Value | None) -> tuple[Dims | None, ...]:
    """The sizes that a step's code may rely on, as ``Native.assumed`` holds them."""
    return tuple(public_dims(value.shape) if value else None for value in values)


def is_constant(*values: Value | None) -> bool:
    """Whether all these operands are constants. One that is left out counts as a constant."""
    return all(value.array is not None for value in values if value)


def is_float(node: Node) -> bool:
    return node.outputs[0].dtype == FLOAT
