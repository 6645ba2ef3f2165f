"""The core's own graph: values made by applying operators, with types and shapes inferred.

A graph is never edited. A pass builds another, and whatever no output depends on drops out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trilane.runtime.protocol.records import Variables
from trilane.runtime.tensors import Array, Quant, Signature
from trilane.workers.compute.limits import MAX_RANK
from trilane.workers.compute.ops.arithmetic.elementwise import Cast
from trilane.workers.compute.ops.base import INDICES, Operator
from trilane.workers.compute.shapes import (
    Shape,
    TensorMeta,
    UndecidedError,
    Unknown,
    is_small,
    is_static,
)
from trilane.workers.compute.workspace import DType, Workspace

WORKSPACE = Workspace()
"""The workspace in which the compiler evaluates operators on constants."""

_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Value:
    """An input, a constant, or the result of a node."""

    dtype: DType
    shape: Shape | None
    """The shape, or ``None`` if not even the rank is known."""
    data: Array | None = None
    """The elements, as in ``TensorMeta``. A small result has them whenever its operands do."""
    node: Node | None = field(default=None, repr=False)
    """The node that produces it. An input or a constant has none."""

    def __post_init__(self) -> None:
        # If this may be a list of sizes, each gets an Unknown, which operators then carry along.
        shape = self.shape
        if self.data is None and self.dtype in INDICES and shape is not None and is_static(shape):
            count = math.prod(shape)
            if len(shape) <= 1 and 0 < count <= MAX_RANK:
                self.data = np.array([Unknown() for _ in range(count)]).reshape(shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def array(self) -> Array | None:
        """The elements, if all are known."""
        return None if self.data is None or self.data.dtype.hasobject else self.data

    @property
    def meta(self) -> TensorMeta:
        """What a shape rule sees of the value. Raises ``UndecidedError`` if its rank is unknown."""
        if self.shape is None:
            raise UndecidedError
        return TensorMeta(self.shape, self.data)


@dataclass(eq=False, slots=True)
class Node:
    """One application of an operator. ``None`` stands for an operand that is left out."""

    op: Operator
    inputs: tuple[Value | None, ...]
    sources: tuple[str, ...]
    """The nodes of the model file whose work this one does."""
    outputs: tuple[Value, ...] = ()
    serial: int = field(default_factory=lambda: next(_serials))
    """Counts up as nodes are made, so sorting by it puts each node after its operands."""

    def operands(self) -> list[TensorMeta | None]:
        return [value.meta if value else None for value in self.inputs]


@dataclass(frozen=True)
class IrGraph:
    """A model as its named inputs and outputs. Its nodes are found from the outputs."""

    inputs: dict[str, Value]
    outputs: list[tuple[str, Value]]
    input_quants: Mapping[str, Quant | None] = field(default_factory=dict)
    output_quants: Mapping[str, Quant | None] = field(default_factory=dict)
    signature: Signature | None = None
    """The signature, fixed before optimising so that a model looks the same on any backend."""
    budget_bytes: int | None = None
    """The most bytes that its constants may grow to, fixed before the first rewrite."""
    input_aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    output_aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The further names of inputs and of outputs, by their own names."""
    variables: Variables | None = None
    """The hidden ones are the last of the inputs, and the last of the outputs."""

    def nodes(self) -> list[Node]:
        """List the nodes that the outputs depend on, in the order in which they were made."""
        found: set[Node] = set()
        pending = [value for _, value in self.outputs]
        while pending:
            node = pending.pop().node
            if node and node not in found:
                found.add(node)
                pending.extend(filter(None, node.inputs))
        return sorted(found, key=lambda node: node.serial)


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    array = np.asarray(data, dtype, order="C")
    return Value(array.dtype, array.shape, array)


def make_node(op: Operator, inputs: Iterable[Value | None], sources: Sequence[str] = ()) -> Node:
    """Apply an operator, and infer the types and shapes of its results.

    Raises ``OperandError`` or ``NotSupportedError`` if the operator cannot take these inputs.
    """
    given = tuple(inputs)
    node = Node(op, given + (None,) * (len(op.operands) - len(given)), tuple(sources))
    dtypes = op.result_dtypes([value.dtype if value else None for value in node.inputs])
    try:
        operands = node.operands()
        shapes = op.result_shapes(operands)
    except UndecidedError:
        node.outputs = tuple(Value(dtype, None, None, node) for dtype in dtypes)
        return node
    known = _propagate(op, operands, shapes, dtypes) or [None] * len(shapes)
    node.outputs = tuple(Value(*facts, node) for facts in zip(dtypes, shapes, known, strict=True))
    return node


def _fit(sizes: Array) -> bool:
    """Whether a cast to int32 would leave these sizes as they are."""
    return all(isinstance(size, Unknown) or abs(size) < 2**31 for size in sizes.flat)


def _propagate(
    op: Operator, operands: list[TensorMeta | None], shapes: list[Shape], dtypes: list[DType]
) -> Sequence[Array | None]:
    """Compute the elements of small results, as far as they are known.

    An operator that only moves elements can move ``Unknown`` ones too. That is how a size is traced
    from ``Shape``, through ``Gather`` and ``Concat``, to a ``Reshape``.
    """
    if not op.foldable or not all(map(is_small, shapes)):
        return []
    partial = not op.reads_data
    for position, operand in enumerate(operands if op.reads_data else []):
        if operand and operand.data is None:
            return []
        if operand and operand.data is not None and operand.data.dtype.hasobject:
            keeps_sizes = isinstance(op, Cast) and dtypes[0] in INDICES and _fit(operand.data)
            if not (op.only_moves or keeps_sizes) or op.operand(position).types:
                return []
            partial = True
    if not partial:
        return op.evaluate(WORKSPACE, operands, shapes, dtypes)
    for position, operand in enumerate(operands):
        moved = op.reads_data and not op.operand(position).types
        if moved and operand and operand.data is not None:
            operand.data = operand.data.astype(object)
    (result,) = op.evaluate(WORKSPACE, operands, shapes, [np.dtype(object)])
    return [result.astype(dtypes[0]) if is_static(tuple(result.flat)) else result]
