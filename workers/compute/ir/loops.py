"""Adds a loop to the IR, and checks the loops of a graph that a client may have made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trilane.workers.compute.ir.emitter import Emitter, ints
from trilane.workers.compute.ir.graph import Node, Value
from trilane.workers.compute.limits import MAX_DEPTH
from trilane.workers.compute.ops.structure.loops import LoopEnd, LoopStart
from trilane.workers.compute.shapes import OperandError, public_dims


class Iteration(NamedTuple):
    """What one pass through a loop's body gives."""

    goes_on: Value
    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    """Values that the loop collects along a new first axis."""
    joined: Sequence[Value] = ()
    """Vectors that the loop collects end to end."""


def emit_loop(
    emitter: Emitter,
    condition: Value,
    initial: Sequence[Value],
    body: Callable[[Value, Sequence[Value]], Iteration | None],
    *,
    most: Value | None = None,
    sliced: Sequence[Value] = (),
) -> Sequence[Value] | None:
    """Emit a loop, and return its last carried values followed by what it has collected.

    ``body`` takes the iteration's number, and the carried values followed by a row of each of
    ``sliced``. It is first emitted for the initial shapes, and then again for as long as that shows
    further sizes to change. It returns ``None`` if it was refused, and then so does this function.

    Nothing that ``body`` emits may be used after the loop. Within a branch, some operand must have
    passed a ``Gate``, or the loop runs even if the branch is not taken.
    """
    operands = [most or ints(2**63 - 1), condition, *initial, *sliced]
    changing: list[tuple[int, ...] | None] = [()] * len(initial)
    while True:
        number, *given = emitter.emit_exactly(LoopStart(tuple(changing)), operands)
        if (result := body(number, given)) is None:
            return None
        if len(result.carried) != len(initial):
            raise OperandError("has a body with too few outputs")
        wider = list(map(_changing_axes, changing, given, result.carried))
        if wider == changing:
            break
        changing = wider
    rows = tuple(tuple(n or 0 for n in public_dims(x.shape) or ()) for x in result.stacked)
    values = *given[: len(initial)], *result.carried, *result.stacked, *result.joined
    end = LoopEnd(len(initial), rows, len(result.joined))
    return emitter.emit_exactly(end, [number, result.goes_on, *values])


def _changing_axes(
    known: tuple[int, ...] | None, before: Value, after: Value
) -> tuple[int, ...] | None:
    if before.shape is None or after.shape is None or before.rank != after.rank:
        return None
    pairs = enumerate(zip(before.shape, after.shape, strict=True))
    return tuple(axis for axis, (m, n) in pairs if m != n or axis in (known or ()))


def check_loops(nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
    """Raise ``ValueError`` unless the loops nest as brackets, and no value escapes from one."""
    bodies: list[list[Node]] = [[]]
    ended: set[Node | None] = set()
    for node in nodes:
        if any(x and x.node in ended for x in node.inputs):
            raise ValueError("a value escapes from a loop")
        if isinstance(node.op, LoopEnd):
            start = bodies[-1][0] if len(bodies) > 1 else None
            if not start or not _closes(node, start):
                raise ValueError("a loop ends that has not started")
            ended.update(bodies.pop())
        elif isinstance(node.op, LoopStart):
            if len(bodies) > MAX_DEPTH:
                raise ValueError(f"its loops nest over {MAX_DEPTH} deep")
            bodies.append([])
        bodies[-1].append(node)
    if len(bodies) > 1 or any(x.node in ended for x in outputs):
        raise ValueError("a value escapes from a loop")


def _closes(end: Node, start: Node) -> bool:
    assert isinstance(start.op, LoopStart) and isinstance(end.op, LoopEnd)
    count = end.op.carried
    given = end.inputs[:1] + end.inputs[2 : 2 + count]
    return count == len(start.op.changing) and given == start.outputs[: 1 + count]
