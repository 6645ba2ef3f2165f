"""A request whose tensors are all in buffers, which are checked once for all its runs."""

from __future__ import annotations

import time

from trilane.clients.memory.placement import Layout, Placement
from trilane.clients.memory.pool import Pool
from trilane.clients.models.view import ModelView
from trilane.clients.requests.arguments import (
    as_buffers,
    bind_inputs,
    bind_out,
    describe_inputs,
    describe_out,
)
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import Constraints
from trilane.runtime.protocol.client import Submit


class BoundRequest(PreparedRequest):
    """A request whose tensors are all in buffers, and were checked by ``place_in_buffers``."""

    def __init__(self, model: ModelView, placement: Placement, constraints: Constraints) -> None:
        self.submitted_at = time.monotonic()
        model.check_open()
        self.model, self._placement, self.constraints = model, placement, constraints
        self.inputs, self.cancelled = (), False
        self._block = self._layout = None
        self._input_bytes, self._ranks = 0, ()
        self.id = next(model.endpoint.request_ids)

    def stage(self, connection: Connection, pool: Pool) -> Submit:
        assert self._placement is not None
        for segment in self._placement.segments:
            connection.attach(segment)
        return self._message(connection, self._placement)


def place_in_buffers(model: ModelView, inputs: object, outputs: object) -> Placement:
    """Check buffers against a model. Each side is a list, a mapping by name, or a single buffer."""
    model.check_open()
    given = as_buffers("inputs", model.name, model.inputs, inputs)
    out = as_buffers("outputs", model.name, model.outputs, outputs)
    specs = model.inputs if model.outputs else describe_inputs(model.name, given)
    shared = bind_inputs(model, specs, given)
    output_slots = bind_out(model, model.outputs or describe_out(out), out, shared)
    return Placement(
        Layout(specs, shared, output_slots, [0] * len(output_slots)), shared, output_slots, None, 0
    )
