"""Groups elementwise nodes into formulas, and attaches formulas to the nodes that feed them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trilane.workers.compute.ir.graph import Node, Value, constant
from trilane.workers.compute.native.kernels.formula import Formula, Input, Kind, Term
from trilane.workers.compute.native.kernels.terms import FUNCTIONS, attributes
from trilane.workers.compute.native.lowering.registry import Family, shape_of
from trilane.workers.compute.native.steps.base import FLOAT, Fused
from trilane.workers.compute.native.table import bits_of
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Cast, Mul, Pow, Sub
from trilane.workers.compute.passes.rewrite import operand
from trilane.workers.compute.shapes import Shape, is_static
from trilane.workers.compute.workspace import DType

_SHORT_ROW, _LONGEST_REPEATED = 16, 1 << 13
_MOST_OPERANDS = 48
"""The most operands and attributes of a formula's nodes, so that its arguments fit a call."""


@dataclass(eq=False)
class Group:
    """Elementwise nodes that become one formula.

    ``members`` go from the last node to the first, and only the last has readers outside the group.
    ``head`` is the node whose epilogue the formula is, if there is one.
    """

    members: list[Node]
    head: Node | None = None
    operands: int = field(default=0, repr=False)

    @property
    def result(self) -> Value:
        return self.members[0].outputs[0]

    def inputs(self) -> list[Value]:
        inner = {node.outputs[0] for node in self.members}
        read = (x for node in reversed(self.members) for x in _operands(node))
        return [x for x in dict.fromkeys(read) if x not in inner]


def has_function(node: Node) -> bool:
    """Whether a formula can compute a node."""
    if type(node.op) not in FUNCTIONS or _size(node) > _MOST_OPERANDS:
        return False
    if isinstance(node.op, Pow):
        exponent, same = operand(node, 1).array, operand(node, 0).shape == node.outputs[0].shape
        if not (
            same and exponent is not None and exponent.size == 1 and math.isfinite(exponent.item())
        ):
            return False
    dtypes = {x.dtype for x in _operands(node)}
    if isinstance(node.op, Cast):  # Instructions convert float16 only to and from float32.
        dtypes.add(node.outputs[0].dtype)
        return np.dtype(np.float16) not in dtypes or FLOAT in dtypes
    exact = FUNCTIONS[type(node.op)].any_type
    return all(dtype == FLOAT or (exact and dtype.kind != "f") for dtype in dtypes)


def _operands(node: Node) -> list[Value]:
    return [x for x in node.inputs[: 1 if isinstance(node.op, Pow) else None] if x]


def _size(node: Node) -> int:
    return len(node.inputs) + len(node.op.__struct_fields__)


def _is_number(value: Value) -> bool:
    return value.array is not None and value.array.size == 1


def _dequantises(node: Node | None, depth: int = 3) -> bool:
    """Whether a node widens its operand, or scales or shifts what does.

    Such a node costs less to repeat for each reader than to store as floats.
    """
    if node and isinstance(node.op, Cast):
        return operand(node, 0).dtype.itemsize < node.outputs[0].dtype.itemsize
    if not node or depth <= 1 or not isinstance(node.op, Add | Sub | Mul):
        return False
    return _is_number(operand(node, 1)) and _dequantises(operand(node, 0).node, depth - 1)


def find_groups(
    nodes: Sequence[Node],
    outputs: Collection[Value],
    elementwise: Collection[Node],
    families: Mapping[Node, Family],
) -> list[Group]:
    """Group the elementwise nodes, working back from the outputs, and find each group's head."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in filter(None, node.inputs):
            readers[value].append(node)
    groups, groups_of = [], dict[Node, list[Group]]()

    def only_readers(value: Value) -> list[Group]:
        """The groups that read a value, if nothing else does."""
        if value in outputs or not all(reader in groups_of for reader in readers[value]):
            return []
        return list(dict.fromkeys(g for reader in readers[value] for g in groups_of[reader]))

    for node in (node for node in reversed(nodes) if node in elementwise):
        groups_of[node] = only_readers(node.outputs[0])
        fits = all(_fits(node, group) for group in groups_of[node])
        if not fits or not (len(groups_of[node]) == 1 or (groups_of[node] and _dequantises(node))):
            groups.append(Group([]))
            groups_of[node] = groups[-1:]
        for group in groups_of[node]:
            group.members.append(node)
            group.operands += _size(node)
    for group in groups:
        made = (x.node for x in group.inputs() if x.node in families and only_readers(x) == [group])
        heads = [node for node in made if node and _can_be_head(node, families[node], group)]
        group.head = max(heads, key=lambda node: node.serial, default=None)
    return groups


def _fits(node: Node, group: Group) -> bool:
    """Whether a node can join a group.

    One that is broadcast stays apart, or it would be computed again for each repetition.
    """
    own, wanted = shape_of(node.outputs[0]), shape_of(group.result)
    alike = [n == 1 for n in own] == [n == 1 for n in wanted]
    return alike and group.operands + _size(node) <= _MOST_OPERANDS


def _can_be_head(node: Node, family: Family, group: Group) -> bool:
    """Whether a group can be the epilogue of a node's kernel."""
    epilogue, result = family.epilogue(node), node.outputs[0]
    allowed = ["scalar", "full", *["column"] * (epilogue == "columns")]
    others = (_epilogue_kind(x, shape_of(result)) for x in group.inputs())
    return (
        epilogue != "none"
        and result.shape == group.result.shape
        and all(kind in allowed for kind in others)
    )


def _aligned(value: Value, shape: Shape) -> Shape:
    return (1,) * (len(shape) - len(shape_of(value))) + shape_of(value)


def _epilogue_kind(value: Value, shape: Shape) -> Kind | None:
    own, ones = _aligned(value, shape), (1,) * len(shape)
    kinds: dict[Shape, Kind] = {ones[1:] + shape[-1:]: "column", shape: "full", ones: "scalar"}
    return kinds.get(own)


def as_epilogue(head: Node, group: Group | None) -> tuple[Formula, Fused, list[Value]]:
    """Return what ``_formula`` does for a head's epilogue, which without a group only stores."""
    result = head.outputs[0]
    if group is None:
        return Formula((Input("head", result.dtype, "head"),), (), result.dtype), Fused(), []
    return _formula(
        group, lambda x: "head" if x is result else _epilogue_kind(x, shape_of(result)) or "full"
    )


def as_step(group: Group) -> tuple[Formula, Fused, list[Value], int]:
    """Return what ``_formula`` does for a group that is a step of its own, and its row axes.

    Those are how many of the last axes count as one row: each input has all of them or none.
    """
    shape, inputs = shape_of(group.result), group.inputs()
    inner, written = _lengthened(shape, inputs) or (_row_axes(shape, inputs), {})

    def kind(x: Value) -> Kind:
        row = _aligned(written.get(x, x), shape)[len(shape) - inner :]
        return "scalar" if row == (1,) * inner else "full"

    formula, fused, tensors = _formula(group, kind)
    return formula, fused, [written.get(x, x) for x in tensors], inner


def _lengthened(shape: Shape, inputs: Sequence[Value]) -> tuple[int, dict[Value, Value]] | None:
    """Make short rows longer by one axis, by repeating the constants that keep them short.

    A picture's three means are such a constant. Return the new row axes and constants.
    """
    stored = {x: x.array for x in inputs if x.array is not None and not _is_number(x)}
    longer = _row_axes(shape, inputs) + 1
    row = shape[-longer:]
    if longer > _row_axes(shape, [x for x in inputs if x.array is None]) or not is_static(row):
        return None
    if math.prod(row[1:]) >= _SHORT_ROW or math.prod(row) > _LONGEST_REPEATED:
        return None
    if any(math.prod(array.shape[:-longer]) != 1 for array in stored.values()):
        return None
    return longer, {x: constant(array * np.ones(row, x.dtype)) for x, array in stored.items()}


def _row_axes(shape: Shape, inputs: Sequence[Value]) -> int:
    """Count the last axes along which each input either varies throughout or is broadcast."""
    varies, inner = None, 0
    for axis in reversed(range(len(shape))):
        here = [_aligned(x, shape)[axis] != 1 for x in inputs]
        if shape[axis] != 1 and varies not in (None, here):
            break
        varies, inner = varies if shape[axis] == 1 else here, inner + 1
    return inner


def _formula(group: Group, kind_of: Callable[[Value], Kind]) -> tuple[Formula, Fused, list[Value]]:
    """Return a group's formula, what a plan needs of it, and the tensors that it reads."""
    inputs, constants, tensors = list[Input](), dict[str, int](), dict[Value, Input]()

    def add(dtype: DType, kind: Kind, number: float = 0) -> int:
        inputs.append(Input("head" if kind == "head" else f"term{len(inputs)}", dtype, kind))
        if kind == "constant":
            constants[inputs[-1].name] = bits_of(number, dtype)
        return len(inputs) - 1

    places = {}
    for x in group.inputs():
        if x.array is not None and _is_number(x):
            places[x] = add(x.dtype, "constant", x.array.item())
        else:
            places[x] = add(x.dtype, kind_of(x))
        if inputs[-1].kind not in ("head", "constant"):
            tensors[x] = inputs[-1]
    members = group.members[::-1]
    numbers = {
        node: [add(FLOAT, "constant", n) for n in attributes(node.op)[0]] for node in members
    }
    places |= {node.outputs[0]: place for place, node in enumerate(members, len(inputs))}
    terms = []
    for node in members:
        exponent = operand(node, 1).array if isinstance(node.op, Pow) else None
        parameters = attributes(node.op)[1] if exponent is None else (float(exponent.item()),)
        operands = (*(places[x] for x in _operands(node)), *numbers[node])
        terms.append(Term(FUNCTIONS[type(node.op)], operands, parameters))
    formula = Formula(tuple(inputs), tuple(terms), group.result.dtype)
    fused = Fused(tuple((x.name, x.kind) for x in tensors.values()), constants, formula.cost)
    return formula, fused, list(tensors)
