"""Joins consecutive steps on an image that exceeds the cache into one that runs in bands."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from trilane.workers.compute.ir.graph import Node, Value
from trilane.workers.compute.native.lowering.registry import assumed_dims, shape_of
from trilane.workers.compute.native.steps.bands import Banded, Member
from trilane.workers.compute.native.steps.copies import Copies
from trilane.workers.compute.native.steps.layers import Layer
from trilane.workers.compute.native.steps.windows import Sliding
from trilane.workers.compute.native.table import even_size
from trilane.workers.compute.ops.layers.conv import Convolution
from trilane.workers.compute.ops.layers.pool import MaxPool
from trilane.workers.compute.ops.structure.movement import Concat, Transpose
from trilane.workers.compute.passes.rewrite import sources_of
from trilane.workers.compute.shapes import is_static

_LARGE_BYTES = 640 << 10
"""A smaller result stays in the second-level cache anyway, so it ends a chain."""
_BAND_BYTES = 384 << 10
"""About how many bytes one band of all a chain's results should take."""
_WEIGHT_BYTES = 384 << 10
"""The most bytes of weights in a chain, since every band reads them all."""
_MOST_MEMBERS, _MOST_BANDS = 12, 64
"""They bound the length of the table, in which each band of each member has its own calls."""


def join_in_bands(steps: Sequence[Node], outputs: Collection[Value]) -> Iterator[Node]:
    last_reads = {x: index for index, step in enumerate(steps) for x in step.inputs}
    last_reads |= dict.fromkeys(outputs, len(steps))
    first = 0
    while first < len(steps):
        chain = steps[first : _end_of_chain(steps, first, last_reads) + 1]
        yield _banded(chain) if len(chain) > 1 else chain[0]
        first += len(chain)


def _end_of_chain(steps: Sequence[Node], first: int, last_reads: Mapping[Value | None, int]) -> int:
    """Find the last step of the chain that starts at ``first``.

    Only that step's result may be read after the chain.
    """
    end, needed_until, weights, results = first, 0, 0, 0
    for index, step in enumerate(steps[first : first + _MOST_MEMBERS], first):
        if not (_slides_down_rows(step) or (index == first and _transposes_image(step))):
            break
        weights += sum(x.array.nbytes for x in step.inputs if x and x.array is not None)
        most_bands = min(_MOST_BANDS, _sizes(step.outputs[0])[1])
        if weights > _WEIGHT_BYTES or results > most_bands * _BAND_BYTES:
            break
        if needed_until <= index:
            end = index
            if _bytes(step.outputs[0]) < _LARGE_BYTES:
                break
        needed_until = max(needed_until, last_reads[step.outputs[0]])
        results += _bytes(step.outputs[0])
    return end


def _sizes(value: Value | None) -> tuple[int, ...]:
    """Return a value's shape if it is static, and otherwise an empty tuple."""
    return shape if is_static(shape := shape_of(value)) else ()


def _bytes(value: Value) -> int:
    return math.prod(_sizes(value)) * value.dtype.itemsize


def _is_image(value: Value | None) -> bool:
    """Whether a value is one static image of several rows.

    A single row could be broadcast, and so be read whole by every band.
    """
    sizes = _sizes(value)
    return len(sizes) == 4 and sizes[0] == 1 and sizes[1] > 1


def _transposes_image(step: Node) -> bool:
    op = step.op
    return isinstance(op, Copies) and isinstance(op.head, Transpose) and _is_image(step.outputs[0])


def _slides_down_rows(step: Node) -> bool:
    """Whether a few rows of its result need only a few rows of its operands, and at least one."""
    op = step.op
    if isinstance(op, Copies) and isinstance(op.head, Concat):
        return op.head.axis % 4 == 3 and all(map(_is_image, step.inputs))
    if not isinstance(op, Layer | Sliding) or not isinstance(op.head, Convolution | MaxPool):
        return False
    if not all(is_static(shape_of(x)) for x in step.inputs if x) or not _is_image(step.outputs[0]):
        return False
    terms = zip(op.formula.tensors, step.inputs[op.own :], strict=True)
    whole = all(_sizes(x) == _sizes(step.outputs[0]) for (_, kind), x in terms if kind == "full")
    down = op.axes(_sizes(step.inputs[0]))[0]
    return whole and max(down.margins(_sizes(step.inputs[0])[1])) < down.span(1)


def _banded(chain: Sequence[Node]) -> Node:
    results = [step.outputs[0] for step in chain]
    read = (x for step in chain for x in step.inputs if x and x not in results)
    operands = list(dict.fromkeys(read))
    numbers = {x: number for number, x in enumerate(operands + results)}
    height = _sizes(results[-1])[1]
    op = Banded(
        head=None,
        label="+".join(dict.fromkeys(step.op.name for step in chain)),
        result_types=(results[-1].dtype.name,),
        assumed=assumed_dims(*operands, results[-1]),
        packed={},
        members=[Member(s.op, tuple(numbers[x] if x else None for x in s.inputs)) for s in chain],
        rows=even_size(height, height * _BAND_BYTES // sum(map(_bytes, results[:-1]))),
    )
    return Node(op, tuple(operands), tuple(sources_of(chain)), (results[-1],))
