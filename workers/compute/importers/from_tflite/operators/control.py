"""Translators for control flow, and for resource variables.

A variable stands for the tensor that was last assigned to it. So a branch merges the variables
that it assigns, and a loop carries them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import (
    Complex,
    Context,
    Item,
    RefusedWithinError,
    SourceNode,
    spec_of,
    translates,
)
from trilane.workers.compute.importers.from_tflite.scope import Handle
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ir.loops import Iteration, emit_loop
from trilane.workers.compute.ops.structure.branches import Gate, Merge, holds
from trilane.workers.compute.shapes import OperandError

_MOST_UNROLLED_ITERATIONS, _MOST_UNROLLED_TENSORS = 512, 30_000


def _operands(node: SourceNode) -> list[Item]:
    if not all(node.inputs):
        raise OperandError("lacks an input")
    return list(filter(None, node.inputs))


def _call(node: SourceNode, kind: str, inputs: Sequence[Item], context: Context) -> list[Item]:
    return node.call(node.option(f"{kind}SubgraphIndex"), inputs, context)


@translates("STABLEHLO_COMPOSITE")
def _composite(node: SourceNode) -> list[Item]:
    node.ignore("Name", "CompositeAttributesFormat", "Version")
    return _call(node, "Decomposition", _operands(node), node.context)


@translates("CALL_ONCE")
def _call_once(node: SourceNode) -> list[Item]:
    index, variables = node.option("InitSubgraphIndex"), node.variables
    if index not in variables.initialisers:
        if node.context != Context():
            raise NotSupportedError("a first call within a branch or a loop")
        with variables.initialising(index):
            node.call(index, [], node.context)
    return []


@translates("VAR_HANDLE")
def _var_handle(node: SourceNode) -> Handle:
    parts = (node.option(name, None) or b"" for name in ("Container", "SharedName"))
    container, name = (part.decode(errors="surrogateescape") for part in parts)
    return Handle(name, container)


def _handle(node: SourceNode) -> Handle:
    if not isinstance(handle := node.item(0), Handle):
        raise NotSupportedError("a variable that VAR_HANDLE does not name")
    return handle


@translates("ASSIGN_VARIABLE")
def _assign_variable(node: SourceNode) -> list[Item]:
    node.variables.assign(_handle(node), node[1])
    return []


@translates("READ_VARIABLE")
def _read_variable(node: SourceNode) -> Tensor:
    if (value := node.variables.read(_handle(node), spec_of(node.output()))) is None:
        raise RefusedWithinError
    return value


def _gated(node: SourceNode, x: Tensor, branch: tuple[Value, bool]) -> Tensor:
    """Let a tensor into a branch. A constant stays a constant."""
    if (value := node.value(x)).array is not None:
        return x
    condition, truth = branch
    return node.tensor(node.lowering.emit_exactly(Gate(truth), [condition, value])[0], x.quant)


def _entering(node: SourceNode, item: Item, branch: tuple[Value, bool]) -> Item:
    if isinstance(item, Complex):
        return Complex(_gated(node, item.real, branch), _gated(node, item.imag, branch))
    return _gated(node, item, branch) if isinstance(item, Tensor) else item


class _Outcome(NamedTuple):
    """A branch's results, the variables after it, and which of those it has assigned."""

    results: list[Item]
    variables: dict[Handle, Tensor | None]
    assigned: set[Handle]


def _branch(node: SourceNode, condition: Value, truth: bool) -> _Outcome:
    variables, before, branch = node.variables, node.variables.current, (condition, truth)
    entered = {name: x and _gated(node, x, branch) for name, x in before.items()}
    inputs = [_entering(node, item, branch) for item in _operands(node)[1:]]
    after = variables.current = dict(entered)
    try:
        context = replace(node.context, branch=branch)
        results = _call(node, "Then" if truth else "Else", inputs, context)
    finally:
        variables.current = before
    return _Outcome(
        results, after, {name for name in after if after[name] is not entered.get(name)}
    )


def _branches(node: SourceNode, condition: Value) -> tuple[dict[bool, _Outcome], str]:
    """Translate both branches. If one of them cannot be computed, say why in its place."""
    outcomes, fault = {}, ""
    for truth in (True, False):
        try:
            outcomes[truth] = _branch(node, condition, truth)
        except InvalidModelError as error:
            if fault:
                raise
            fault = f"takes a branch in which {error}"
    return outcomes, fault


@translates("IF")
def _if(node: SourceNode) -> Sequence[Item]:
    """If the condition is a constant, only the branch taken is read.

    Otherwise a branch that cannot be computed is a fault only of the runs that take it.
    """
    node.ignore("ThenSubgraphIndex", "ElseSubgraphIndex")
    condition, operands = node.value(node[0]), _operands(node)[1:]
    if condition.array is not None:
        return _call(node, "Then" if holds(condition.meta) else "Else", operands, node.context)
    if node.context.branch:  # Constants pass no gate, so a branch may be open within a closed one.
        outer, truth = node.context.branch
        (condition,) = node.lowering.emit_exactly(Gate(truth), [outer, condition])
    outcomes, fault = _branches(node, condition)
    route = Gate(True in outcomes, fault) if fault else Merge()

    def merged(*items: Item) -> Tensor:
        tensors = [x for x in items if isinstance(x, Tensor)]
        if len(tensors) < len(items):
            raise NotSupportedError("a result that is complex, or a resource")
        values = [condition, *map(node.value, tensors)]
        return node.tensor(node.lowering.emit_exactly(route, values)[0], tensors[0].quant)

    results, states, assigned = zip(*outcomes.values(), strict=True)
    for name in states[0]:
        if name in states[-1] and any(name in names for names in assigned):
            values = [state[name] for state in states]
            node.variables.current[name] = merged(*values) if all(values) else None
    if len(results[0]) != len(results[-1]):
        raise OperandError("has branches with different numbers of outputs")
    return list(map(merged, *results))


@translates("WHILE")
def _while(node: SourceNode) -> Sequence[Item]:
    """Emit the loop again for as long as that shows it to assign further variables."""
    if (results := _unrolled(node)) is not None:
        return results
    loop = _Loop(node)
    while (results := loop.emit()) is None:
        pass
    return results


def _goes_on(node: SourceNode, operands: Sequence[Item]) -> Value:
    results = _call(node, "Cond", operands, replace(node.context, repeats=True))
    if len(results) != 1 or not isinstance(results[0], Tensor):
        raise OperandError("needs a condition with one output")
    return node.value(results[0])


def _unrolled(node: SourceNode) -> list[Item] | None:
    """Write a loop out, if constants decide its length and the model stays small enough.

    Keras makes such loops of its recurrent layers. Their counter sets the shapes of slices, so as
    loops they would be planned anew in each iteration.
    """
    node.ignore("BodySubgraphIndex")
    operands, before = _operands(node), dict(node.variables.current)
    for _ in range(_MOST_UNROLLED_ITERATIONS):
        goes_on = _goes_on(node, operands)
        if goes_on.array is None or len(node.graph.recorder.tensors) > _MOST_UNROLLED_TENSORS:
            break
        if not holds(goes_on.meta):
            return operands
        operands = _call(node, "Body", operands, replace(node.context, repeats=True))
    node.variables.current = before
    return None


class _Loop:
    """A ``WHILE``. What its body hands on unchanged, such as weights, is not carried."""

    def __init__(self, node: SourceNode) -> None:
        self._node, self._operands = node, _operands(node)
        body = node.subgraphs[node.option("BodySubgraphIndex")]
        if not len(body.inputs) == len(body.outputs) == len(self._operands):
            raise OperandError(f"needs a body with {len(self._operands)} inputs and outputs")
        self._places = [
            place
            for place, item in enumerate(self._operands)
            if body.inputs[place] != body.outputs[place] and not isinstance(item, Handle)
        ]
        self._context = replace(node.context, repeats=True)
        self._begins = _goes_on(node, self._operands)
        if branch := node.context.branch:
            (self._begins,) = node.lowering.emit_exactly(Gate(branch[1]), [branch[0], self._begins])
        self._before = node.variables.current
        self._assigned: list[Handle] = []
        self._missed: list[Handle] = []

    def emit(self) -> list[Item] | None:
        """Return the loop's results, or ``None`` if it must carry more variables than it did."""
        node = self._node
        self._assigned += self._missed
        try:
            first = self._carried(self._operands, self._before)
            last = emit_loop(node.lowering, self._begins, first, self._iteration)
        finally:
            node.variables.current = self._before
        return None if last is None else self._unpack(last)

    def _iteration(self, _: Value, given: Sequence[Value]) -> Iteration | None:
        variables = self._node.variables
        variables.current = dict(self._before)
        operands = self._unpack(given)
        entered = dict(variables.current)
        results = _call(self._node, "Body", operands, self._context)
        if any(isinstance(a, Handle) and a != b for a, b in zip(operands, results, strict=True)):
            raise NotSupportedError("a body that swaps its variables")
        goes_on = _goes_on(self._node, results)
        changed = (name for name, x in entered.items() if x and x is not variables.current[name])
        self._missed = [name for name in changed if name not in self._assigned]
        return (
            None if self._missed else Iteration(goes_on, self._carried(results, variables.current))
        )

    def _carried(self, items: Sequence[Item], state: dict[Handle, Tensor | None]) -> list[Value]:
        values = []
        for item in [*(items[i] for i in self._places), *(state[name] for name in self._assigned)]:
            if item is None:
                raise RefusedWithinError
            if not isinstance(item, Tensor):
                raise NotSupportedError("a complex value that changes")
            values.append(self._node.value(item))
        return values

    def _unpack(self, values: Sequence[Value]) -> list[Item]:
        """Assign the variables among the carried values, and return the operands."""
        node, operands, remaining = self._node, list(self._operands), iter(values)

        def following(first: Item | None) -> Tensor:
            return node.tensor(next(remaining), first.quant if isinstance(first, Tensor) else None)

        for place in self._places:
            operands[place] = following(operands[place])
        node.variables.current |= {name: following(self._before[name]) for name in self._assigned}
        return operands
