"""The sequences whose length depends on the run: a tensor's parts, and what a loop collects.

Each is kept as two tensors or fewer, from which the importer computes what a node asks of it.
"""

from __future__ import annotations

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.scope import TensorList
from trilane.workers.compute.ir.emitter import Emitter, ints, rank_of
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Mul
from trilane.workers.compute.ops.arithmetic.reductions import ReduceSum
from trilane.workers.compute.ops.arithmetic.sequences import Range
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Concat, Shape, Slice
from trilane.workers.compute.ops.structure.views import Reshape
from trilane.workers.compute.shapes import public_dims, resolve_axis


def _size(node: Emitter, x: Value, axis: int) -> Value:
    return node.emit(Gather(), node.emit(Shape(), x), ints(axis))


class Parts(TensorList):
    """A tensor that is split along an axis, by one size for all its parts or by a list of them."""

    def __init__(self, whole: Value, sizes: Value, axis: int, keeps_axis: bool) -> None:
        super().__init__([whole, sizes])
        self._axis, self._keeps_axis = axis, keeps_axis

    def length(self, node: Emitter) -> Value:
        whole, sizes = self.tensors
        if rank_of(sizes):
            return _size(node, sizes, 0)
        rounded_up = node.emit(Add(), _size(node, whole, self._axis), node.plus(sizes, -1))
        return node.emit(Div(), rounded_up, sizes)

    def item(self, node: Emitter, position: Value) -> Value:
        whole, sizes = self.tensors
        if not self._keeps_axis:
            return node.emit(Gather(self._axis), whole, position)
        if position.array is None or position.array < 0:  # Gather counts from the end, and checks.
            positions = node.emit(Range(), ints(0), self.length(node), ints(1))
            position = node.emit(Gather(), positions, position)
        position = node.reshape(position, 1)
        if rank_of(sizes):
            start = node.emit(ReduceSum(), node.emit(Slice(), sizes, ints([0]), position))
            end = node.emit(Add(), start, node.emit(Gather(), sizes, position))
        else:
            start, end = (node.emit(Mul(), sizes, node.plus(position, n)) for n in (0, 1))
        return node.emit(Slice(), whole, start, end, ints([self._axis]))


class Appended(TensorList):
    """A sequence that a loop carries, as its body sees it: only the items that it has appended."""

    def __init__(self) -> None:
        super().__init__([])
        self.origin = object()
        """Stays the same as items are appended, and so tells the carried sequences apart."""


class Collected(TensorList):
    """The items that a loop has appended: their elements end to end, and a stack of their shapes.

    ``item`` is one of them within the loop, and tells which of their sizes are fixed.
    """

    def __init__(self, elements: Value, shapes: Value, item: Value) -> None:
        super().__init__([elements, shapes])
        self._fixed = public_dims(item.shape)

    def length(self, node: Emitter) -> Value:
        return _size(node, self.tensors[1], 0)

    def joined(self, node: Emitter, axis: int, *, on_new_axis: bool) -> Value:
        """Concatenate or stack the items."""
        (elements, shapes), count = self.tensors, self.length(node)
        first = node.emit(Gather(), shapes, ints(0))
        rows = node.emit(ReduceSum(keepdims=0), node.cut(shapes, 1, 0, 1))  # the sum of first axes
        if self._fixed is None:
            if axis:
                raise NotSupportedError("items of unknown rank, on an axis after the first")
            outer, inner = (count, first) if on_new_axis else (rows, node.cut(first, 0, 1))
            return _reshape(node, elements, [outer, inner])
        axis = resolve_axis(axis, len(self._fixed) + on_new_axis)
        sizes = [
            node.emit(Gather(), first, ints(at)) if size is None else ints(size)
            for at, size in enumerate(self._fixed)
        ]
        if not on_new_axis and self._fixed[axis] is None:
            if axis:
                raise NotSupportedError("items whose sizes may differ on an axis after the first")
            return _reshape(node, elements, [rows, *sizes[1:]])
        order = list(range(1, 1 + len(sizes)))
        order.insert(axis, 0)
        stack = node.transpose(_reshape(node, elements, [count, *sizes]), *order)
        if on_new_axis:
            return stack
        sizes[axis] = node.emit(Mul(), count, sizes[axis])
        return _reshape(node, stack, sizes)


def _reshape(node: Emitter, x: Value, sizes: list[Value]) -> Value:
    shape = node.emit(Concat(0), *(node.reshape(size, -1) for size in sizes))
    return node.emit(Reshape(allowzero=1), x, shape)
