"""One request on the client's side: its arguments, its shared memory, and its result."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from trilane.clients.memory.placement import PIECE_ELEMENTS, Layout, Placement
from trilane.clients.memory.pool import Block, Pool, Slab, block_size_for
from trilane.clients.memory.segments import Shared
from trilane.clients.memory.spill import read_spill
from trilane.clients.models.queries import ModelLease
from trilane.clients.models.view import ModelView
from trilane.clients.requests.arguments import (
    Out,
    bind_inputs,
    bind_out,
    describe_inputs,
    describe_out,
    least_ranks,
)
from trilane.clients.requests.copying import copy_input
from trilane.clients.result import Result, numbered_outputs
from trilane.clients.transport.connection import Connection
from trilane.runtime import strings
from trilane.runtime.constraints import Constraints, RequestStatus
from trilane.runtime.errors import RequestTimeoutError
from trilane.runtime.protocol.client import TYPES, Outcome, Submit
from trilane.runtime.protocol.records import Output
from trilane.runtime.system.shm import Fd, format_size
from trilane.runtime.tensors import Array, TensorSpec

_nbytes = attrgetter("nbytes")
_FINISHED = RequestStatus.FINISHED
_REMEMBERED_BLOCKS = 256
"""How many of a slab's first blocks keep their placement. A caller in a loop reuses those."""


class PreparedRequest:
    """A request whose arguments have been checked. It neither sends nor waits.

    ``stage`` puts its inputs in shared memory and gives the message to send. ``conclude`` turns the
    outcome into a result, and ``release`` frees the memory.
    """

    __slots__ = (
        *("cancelled", "constraints", "id", "inputs", "model", "submitted_at"),
        *("_block", "_input_bytes", "_layout", "_lease", "_out", "_owns_inputs"),
        *("_placement", "_pool", "_ranks", "_specs"),
    )
    _keep: Callable[[Any], Array] = staticmethod(np.ndarray.copy)
    """Makes an output of the result from a view of the block, which ``release`` gives back."""

    def __init__(
        self, model: ModelView, inputs: Sequence[Any], out: Out, constraints: Constraints
    ) -> None:
        self.submitted_at = time.monotonic()
        model.check_open()
        self.model, self.constraints = model, constraints
        self.inputs: Sequence[Array | Shared] = inputs
        self.cancelled = False
        """Setting this, from any thread, ends a long copy of the inputs."""
        self._owns_inputs = False
        self._input_bytes = 0
        self._block: Block | None = None
        self._lease: ModelLease | None = None
        self._placement: Placement | None = None
        self._out: Sequence[Shared | None] | None = None
        self._ranks: Sequence[int] = ()
        layout = self._layout = model.last_layout
        """The layout of the model's last request, if this one's inputs are just like those."""
        if out is None and layout and layout.takes(inputs):
            self._specs = layout.specs
        else:
            self._layout = None
            self._bind(out)
        self.id = next(model.endpoint.request_ids)

    def _bind(self, out: Out) -> None:
        model, given = self.model, self.inputs
        specs: Sequence[TensorSpec]
        if model.is_bare:
            specs = describe_inputs(model.name, given)
            self._specs = tuple(map(strings.as_sent, specs))
        else:
            specs, self._specs = model.inputs, model.sent_inputs
        self.inputs = bind_inputs(model, specs, given)
        if model.notes.broadcasts and model.device == "core":
            self._ranks = least_ranks(model, given)
        if out is not None:
            outputs = describe_out(out) if model.is_bare else model.outputs
            self._out = bind_out(model, outputs, out, self.inputs)

    @property
    def bytes_to_copy(self) -> int:
        if layout := self._layout:
            return layout.input_bytes
        return sum(tensor.nbytes for tensor in self.inputs if not isinstance(tensor, Shared))

    @property
    def deadline(self) -> float:
        return self.submitted_at + (self.constraints.timeout_ms or math.inf) / 1000

    @property
    def block_bytes(self) -> int:
        """How much of the pool's memory it holds."""
        return block[0].block_size if (block := self._block) else 0

    def unstage(self) -> None:
        """Make a refused request ready for ``stage`` again, with copies of its inputs.

        If time runs out first, ``stage`` says so before it reads any input.
        """
        inputs = self.inputs
        if self._placement is not None:
            inputs = self._copies_of(self._placement.input_tensors())
        elif not self._owns_inputs:
            inputs = self._copies_of(inputs)
        self.release()
        self.inputs, self._owns_inputs = inputs, True

    def _copies_of(self, tensors: Sequence[Array | Shared]) -> list[Array | Shared]:
        if sum(x.size for x in tensors if not isinstance(x, Shared)) <= PIECE_ELEMENTS:
            return [x if isinstance(x, Shared) else x.copy() for x in tensors]
        copies = list(tensors)
        for index, (spec, tensor) in enumerate(zip(self._specs, tensors, strict=True)):
            if not isinstance(tensor, Shared):
                copies[index] = target = np.empty(tensor.shape, spec.dtype)
                copy_input(self.model.name, spec, tensor, target, self._is_over)
        return copies

    def stage(self, connection: Connection, pool: Pool) -> Submit:
        """Copy the plain arrays into one block, which also has room for the outputs.

        From here on the request holds its buffers, and none of the caller's arrays. A long copy
        ends with an error once the deadline has passed or the request is ``cancelled``.
        """
        layout, plain = self._layout, True
        if layout is None:
            layout, plain = self._lay_out()
        else:
            self._input_bytes = layout.input_bytes or 1
        self._pool, size = pool, block_size_for(layout.block_bytes)
        slab, offset = self._block = pool.take(size, self.constraints.priority)
        placement = slab.placements.get(offset)
        if placement is None or placement.layout is not layout:
            placement = self._place(connection, layout, slab, offset)
            if plain and offset < _REMEMBERED_BLOCKS * slab.block_size:
                slab.placements[offset] = placement
        if not self._fill(placement):
            del placement  # or the error's traceback would keep the block mapped
            raise self._why_over()
        self.inputs = ()
        return self._message(connection, placement)

    def _without_slots(self, submit: Submit, **fields: Any) -> Submit:
        """Have the results spilled, and their sizes not remembered as those of the outputs."""
        self._input_bytes = 0
        return replace(submit, outputs=(), **fields)

    def _lay_out(self) -> tuple[Layout, bool]:
        """Return the layout, and whether it is free of buffers, so that others may use it too."""
        given, model = self.inputs, self.model
        sizes = model.static_sizes or self._guess_sizes()
        layout, plain = model.last_layout, self._out is None and Shared not in map(type, given)
        if not (
            plain
            and layout
            and layout.specs is self._specs
            and layout.output_sizes == sizes
            and layout.shapes == [tensor.shape for tensor in given]
        ):
            layout = Layout(self._specs, given, self._out or [None] * len(sizes), sizes)
            model.last_layout = layout if plain else None
        return layout, plain

    def _fill(self, placement: Placement) -> bool:
        """Copy the plain inputs to their places. Return false if the request is over before."""
        arrays: Sequence[Any] = self.inputs
        if not placement.layout.is_large:
            for index, target in placement.targets:
                target[...] = arrays[index]
            return True
        return all(
            copy_input(self.model.name, self._specs[index], arrays[index], target, self._is_over)
            for index, target in placement.targets
        )

    def _is_over(self) -> bool:
        return self.cancelled or time.monotonic() >= self.deadline

    def _why_over(self) -> Exception:
        if self.cancelled:
            return CancelledError()
        return RequestTimeoutError(
            f"request {self.id} on {self.model.name!r} missed its timeout of "
            f"{self.constraints.timeout_ms:g} ms while its {format_size(self.bytes_to_copy)} of "
            "inputs were being copied. Raise timeout_ms, or for numbers fill a client.buffer, "
            "which needs no copy."
        )

    def _guess_sizes(self) -> Sequence[int]:
        self._input_bytes = sum(map(_nbytes, self.inputs)) or 1
        sizes = self.model.guess_sizes(self._input_bytes)
        return sizes + [0] * (len(self._out or ()) - len(sizes))

    def _place(self, connection: Connection, layout: Layout, slab: Slab, offset: int) -> Placement:
        if layout.has_strings:
            connection.require(TYPES, "tensors of text and bytes")
        out = self._out or [None] * len(layout.output_sizes)
        placement = Placement(layout, self.inputs, out, slab.segment, offset)
        for segment in placement.segments:
            connection.attach(segment)
        return placement

    def _message(self, connection: Connection, placement: Placement) -> Submit:
        lease = self._lease = self.model.register(connection)
        self._placement, constraints = placement, self.constraints
        timeout_s = constraints.timeout_ms and constraints.timeout_ms / 1000
        return Submit(
            self.id,
            lease.model,
            constraints.priority,
            self.submitted_at,
            timeout_s,
            0,
            None,
            placement.inputs,
            placement.output_slots,
        )

    def conclude(self, outcome: Outcome, spill: Fd | None) -> Result:
        """Return the outcome's result, or raise its error. ``release`` must follow."""
        if outcome.status is not _FINISHED:
            if outcome.failure is None:
                raise CancelledError(f"request {self.id} on {self.model.name!r} was cancelled.")
            self.model.retry_if_refused()
            raise outcome.failure.to_error()
        placement = self._placement
        assert placement is not None
        if outcome.outputs == placement.plain_outputs:
            arrays = tuple(map(self._keep, placement.last_views))
        else:
            arrays = self._collect(placement, outcome.outputs, spill)
        if self._ranks:
            arrays = tuple(map(_with_rank, arrays, self._ranks))
        return Result(
            arrays,
            self.model.output_names or numbered_outputs(len(arrays)),
            self.id,
            self.constraints.priority,
            outcome.queue_ms,
            outcome.run_ms,
            outcome.paused_ms,
            (time.monotonic() - self.submitted_at) * 1000,
            outcome.preemptions,
            outcome.cores,
            self.model.output_aliases,
            outcome.batch_size,
        )

    def _collect(
        self, placement: Placement, outputs: tuple[Output, ...], spill: Fd | None
    ) -> tuple[Array, ...]:
        """Read outputs that are spilled, packed, in buffers, or of other shapes than last time."""
        arrays = []
        for index, view in enumerate(placement.views(outputs)):
            if view is None:
                arrays.append(read_spill(spill, outputs[index]))
            else:
                is_in_buffer = placement.output_slots[index].strict
                arrays.append(view.view() if is_in_buffer else self._keep(view))
        if self._input_bytes and not self.model.static_sizes:
            self.model.remember_sizes(self._input_bytes, arrays)
        return tuple([strings.unpack(x) if x.dtype.names else x for x in arrays])

    def release(self) -> None:
        """Let go of the shared memory, and of the model's lease."""
        block = self._block
        self._block = self._placement = self._out = self._lease = None
        self.inputs = ()
        if block:
            self._pool.give_back(block)


def _with_rank(array: Array, least: int) -> Array:
    return array if array.ndim >= least else array[(None,) * (least - array.ndim)]
