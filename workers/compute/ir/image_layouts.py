"""Tells which of a model's tensors are images, and where their channels are."""

from __future__ import annotations

from collections.abc import Sequence

from trilane.workers.compute.ir.graph import Node, Value
from trilane.workers.compute.ops.arithmetic.elementwise import Elementwise
from trilane.workers.compute.ops.arithmetic.normalisation import Softmax
from trilane.workers.compute.ops.arithmetic.quantisation import Affine
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.layers.windows import Windowed
from trilane.workers.compute.ops.structure.blocks import Blocks
from trilane.workers.compute.ops.structure.movement import Concat, Slice, Transpose
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.ops.structure.views import Identity

_KEEPS_AXES = Affine | Identity | Pad | Resize | Slice | Softmax


def trace_layouts(nodes: Sequence[Node]) -> dict[Value, str]:
    """Label each value that is an image as "NCHW" or "NHWC".

    The labels start at the convolutions and pools. They spread back through any preprocessing, and
    on to the outputs.
    """
    layouts: dict[Value, str] = {}
    for node in [*reversed(nodes), *nodes]:
        op, result = node.op, node.outputs[0]
        operands = node.inputs if isinstance(op, Elementwise | Concat) else node.inputs[:1]
        images = [x for x in operands if x and x.rank == 4 and x.array is None]
        if not images or result.rank != 4:
            continue
        if isinstance(op, Windowed | Blocks):
            layouts.update(dict.fromkeys([*images, result], "NHWC"))
        elif isinstance(op, Transpose):
            _carry(layouts, images[0], op.order(4), result)
        elif isinstance(op, Elementwise | Concat | _KEEPS_AXES):
            for image in images:
                _carry(layouts, image, range(4), result)
    return layouts


def _carry(layouts: dict[Value, str], x: Value, order: Sequence[int], result: Value) -> None:
    """Pass a layout in either direction between ``x`` and its transpose by ``order``."""
    for before in ("NCHW", "NHWC"):
        after = "".join(before[axis] for axis in order)
        if after in ("NCHW", "NHWC") and (layouts.get(x) == before or layouts.get(result) == after):
            layouts.setdefault(x, before)
            layouts.setdefault(result, after)
