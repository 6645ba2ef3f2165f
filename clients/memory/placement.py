"""Where a request's tensors lie in shared memory. A caller in a loop uses the same places again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.clients.memory.segments import Segment, Shared
from trilane.runtime.protocol.records import Input, Output, OutputSlot
from trilane.runtime.strings import WIRE_DTYPES, WIRE_NAMES
from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import Array, TensorSpec

PIECE_ELEMENTS = 2**20
"""How many elements of a plain array are copied between two looks at the clock."""


class Layout:
    """The shapes and sizes of a request's tensors. Those not in buffers share one block."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        inputs: Sequence[Array | Shared],
        out: Sequence[Shared | None],
        output_sizes: Sequence[int],
    ) -> None:
        self.specs, self.output_sizes = specs, output_sizes
        self.shapes = [tensor.shape for tensor in inputs]
        sizes = [
            x.size * spec.dtype.itemsize
            for spec, x in zip(specs, inputs, strict=True)
            if not isinstance(x, Shared)
        ]
        self.input_bytes = sum(sizes)
        self.has_strings = any(spec.dtype.names for spec in specs)
        self.is_large = sum(x.size for x in inputs if not isinstance(x, Shared)) > PIECE_ELEMENTS
        sizes += [size for shared, size in zip(out, output_sizes, strict=False) if shared is None]
        self.block_bytes = sum(map(aligned, sizes))
        self._kinds = [(spec.dtype, x.shape) for spec, x in zip(specs, inputs, strict=True)]

    def takes(self, inputs: Sequence[object]) -> bool:
        """Whether these are plain arrays of just its types and shapes, and so need no check."""
        if len(inputs) != len(self._kinds):
            return False
        for index, (dtype, shape) in enumerate(self._kinds):
            x = inputs[index]
            if type(x) is not np.ndarray or x.dtype is not dtype or x.shape != shape:
                return False
        return True


class Placement:
    """A layout put at ``offset`` in a pool's segment, with a place for each tensor.

    ``inputs`` and ``output_slots`` go into the request's message, and ``segments`` must be attached
    before it is sent. ``targets`` are the arrays to which the plain inputs are copied, by index.
    """

    def __init__(
        self,
        layout: Layout,
        inputs: Sequence[Array | Shared],
        out: Sequence[Shared | None],
        block: Segment | None,
        offset: int,
    ) -> None:
        self.layout = layout
        self.targets: list[tuple[int, Array]] = []
        self._buffers = [x if isinstance(x, Shared) else None for x in inputs]
        self._block, self._next = block, offset
        self._segments = {block.id: block} if block else {}
        self.inputs = tuple(map(self._input, range(len(inputs)), layout.specs, inputs))
        self.output_slots = tuple(map(self._output_slot, out, layout.output_sizes))
        self.segments = list(self._segments.values())
        self._outputs: tuple[Output, ...] | None = None
        self.last_views: list[Array | None] = []
        self.plain_outputs: tuple[Output, ...] | None = None
        """The outputs of ``last_views``, unless one of them is spilled, packed or in a buffer."""

    def input_tensors(self) -> list[Array | Shared]:
        """Return each input as it lies in shared memory: a buffer's memory, or a target."""
        targets = dict(self.targets)
        return [shared or targets[index] for index, shared in enumerate(self._buffers)]

    def views(self, outputs: tuple[Output, ...]) -> list[Array | None]:
        """Return a view of each output in its slot, or ``None`` for one that was spilled."""
        if outputs != self._outputs:
            views = [self._view(index, output) for index, output in enumerate(outputs)]
            is_plain = not any(view is None or view.dtype.names for view in views) and not any(
                slot.strict for slot in self.output_slots
            )
            self.last_views, self._outputs = views, outputs
            self.plain_outputs = outputs if is_plain else None
        return self.last_views

    def _input(self, index: int, spec: TensorSpec, tensor: Array | Shared) -> Input:
        if isinstance(tensor, Shared):
            segment, offset = self._adopt(tensor)
        else:
            segment, offset = self._take(tensor.size * spec.dtype.itemsize)
            target = np.ndarray(tensor.shape, spec.dtype, segment.mapping, offset)
            self.targets.append((index, target))
        return Input(segment.id, offset, WIRE_NAMES[spec.dtype], tensor.shape)

    def _output_slot(self, shared: Shared | None, size: int) -> OutputSlot:
        segment, offset = self._take(size) if shared is None else self._adopt(shared)
        capacity = size if shared is None else shared.nbytes
        return OutputSlot(segment.id, offset, capacity, strict=shared is not None)

    def _adopt(self, shared: Shared) -> tuple[Segment, int]:
        self._segments[shared.segment.id] = shared.segment
        return shared.segment, shared.offset

    def _take(self, size: int) -> tuple[Segment, int]:
        assert self._block is not None
        offset, self._next = self._next, self._next + aligned(size)
        return self._block, offset

    def _view(self, index: int, output: Output) -> Array | None:
        if output.spill_offset is not None:
            return None
        slot = self.output_slots[index]
        mapping = self._segments[slot.segment].mapping
        return np.ndarray(output.shape, WIRE_DTYPES[output.dtype], mapping, slot.offset)
