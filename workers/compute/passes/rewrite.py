"""Rebuilds a graph node by node, letting rules put something better in each node's place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import IrGraph, Node, Value, make_node
from trilane.workers.compute.ir.program import describe
from trilane.workers.compute.limits import BUDGET_BYTES, BUDGET_PER_WEIGHT_BYTE, MAX_SOURCES
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.structure.branches import Route
from trilane.workers.compute.ops.structure.loops import Bracket
from trilane.workers.compute.shapes import OperandError


def _weight(nodes: Sequence[Node]) -> int:
    """Count the bytes of the constants that these nodes read."""
    stored = {x for node in nodes for x in node.inputs if x and not x.node}
    return sum(value.array.nbytes for value in stored if value.array is not None)


class Budget:
    """Limits the bytes of a graph's constants, those that a pass adds included.

    Without it, a model that uses one weight in many nodes could make the compiler copy it for each.
    """

    def __init__(self, graph: IrGraph) -> None:
        self._left = self.most = graph.budget_bytes or (
            BUDGET_BYTES + BUDGET_PER_WEIGHT_BYTE * _weight(graph.nodes())
        )

    def start_pass(self, nodes: Sequence[Node]) -> None:
        self._left = self.most - _weight(nodes)

    def spend(self, size: int) -> bool:
        """Take this many bytes from the budget if it has them, and say whether it had."""
        if size > self._left:
            return False
        self._left -= size
        return True


class Survey(NamedTuple):
    """What the rules of one pass know of the whole graph."""

    readers: Counter[Value]
    has_control_flow: bool
    """Whether it has a branch or a loop, and so values that are not there for every later node."""
    seen: dict[Hashable, Any]
    """What rules have noted of earlier nodes."""


class Site(Emitter):
    """A node that a rule may replace. Its inputs have been rewritten already.

    A rule looks back from the node with ``producer``, and builds the replacement with ``emit``. It
    removes nothing: a node that others still read stays, so a rule cannot break them.
    """

    def __init__(self, node: Node, survey: Survey, budget: Budget) -> None:
        super().__init__(node.sources)
        self.node, self.op, self.result = node, node.op, node.outputs[0]
        self.readers, self.has_control_flow, self.seen = survey
        self.budget = budget

    def operand(self, position: int) -> Value:
        return operand(self.node, position)

    def sole_producer(self, value: Value | None, *kinds: type[Operator]) -> Node | None:
        """As ``producer``, but only if the value has one reader, so that fusing repeats no work."""
        return producer(value, *kinds) if value and self.readers[value] <= 1 else None

    def emit(self, op: Operator, *inputs: Value | None, fusing: Sequence[Node] = ()) -> Value:
        """Add a node that does the work of this one, and of the nodes in ``fusing``."""
        return make_node(op, inputs, sources_of([*fusing, self.node])).outputs[0]

    def unbroadcast(self, y: Value, x: Value) -> Value:
        """Give ``y`` the shape of ``x``, so that a run fails if broadcasting has made it larger."""
        return y if y.shape == x.shape else self.reshape_like(y, x)


def sources_of(nodes: Sequence[Node]) -> list[str]:
    """List the model file's nodes whose work these nodes do, up to ``MAX_SOURCES`` of them."""
    return list(dict.fromkeys(name for node in nodes for name in node.sources))[-MAX_SOURCES:]


Rule: TypeAlias = Callable[[Site], Value | Sequence[Value] | None]
"""Returns what is to replace a node's results, or ``None`` to leave the node alone."""


def producer(value: Value | None, *kinds: type[Operator]) -> Node | None:
    """The node that makes a value, if its operator is of one of these kinds."""
    return value.node if value and value.node and isinstance(value.node.op, kinds) else None


def operand(node: Node, position: int) -> Value:
    value = node.inputs[position]
    assert value
    return value


def either_order(node: Node) -> list[tuple[Value, Value]]:
    """Return the two operands of a node in both orders."""
    a, b = operand(node, 0), operand(node, 1)
    return [(a, b), (b, a)]


def scalar(value: Value | None) -> float | None:
    """Return the number in a constant that has one element and at most one axis."""
    if value and value.array is not None and value.array.size == 1 and value.array.ndim <= 1:
        return float(value.array.item())
    return None


def apply_rules(graph: IrGraph, rules: Sequence[Rule], budget: Budget) -> IrGraph:
    """Apply to each node the first rule that matches it."""
    nodes = graph.nodes()
    budget.start_pass(nodes)
    readers = Counter(value for node in nodes for value in node.inputs if value)
    readers.update(value for _, value in graph.outputs)
    survey = Survey(readers, any(isinstance(node.op, Route | Bracket) for node in nodes), {})
    renamed: dict[Value, Value] = {}
    for old in nodes:
        try:
            inputs = [renamed.get(value, value) if value else None for value in old.inputs]
            site = Site(make_node(old.op, inputs, old.sources), survey, budget)
            better = next(filter(None, (rule(site) for rule in rules)), None)
        except OperandError as error:  # Folding can bring out a mismatch that was hidden.
            raise InvalidModelError(f"{describe(old.op, old.sources)} {error}") from None
        results = [better] if isinstance(better, Value) else better or site.node.outputs
        for before, after in zip(old.outputs, results, strict=True):
            renamed[before] = after
            readers[after] += readers[before]
    return replace(graph, outputs=[(name, renamed.get(x, x)) for name, x in graph.outputs])
