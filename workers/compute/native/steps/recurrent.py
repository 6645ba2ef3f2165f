"""Recurrent layers: for each time step, a matrix product and then the cell's arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import copy
from trilane.workers.compute.native.steps.layers import Packing
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import grid_offsets
from trilane.workers.compute.native.table import TASK_CYCLES, Table
from trilane.workers.compute.ops.layers.recurrent import check_lengths

_CYCLES_PER_UNIT = 16
_BYTE = np.dtype(np.uint8)


@register
class Recurrence(Native, kw_only=True):
    """The step of an RNN, a GRU or an LSTM. Its weights are (gate, panel, bytes)."""

    product: Product
    advance: int
    reset: int | None = None
    """The kernel of a GRU's reset gate, if that comes before the candidate's product."""

    checks = True
    steering = (2,)

    def schedule(self, table: Table, epilogue: Arguments, out: Array, *arrays: Any) -> None:
        op = self.head
        states, (x, weights, lengths, *others) = arrays[: op.states], arrays[op.states :]
        (times, batch, units), zero = out.shape, np.zeros((), FLOAT)
        for state, first in zip(states, others, strict=False):
            copy(table, state, zero if first is None else first)
        extra = next(iter(others[op.states :]), None)
        most = max(self._together(batch, units), 1)
        recalled = table.scratch(FLOAT, most, op.gates * units)
        reset = table.scratch(FLOAT, most, units)
        arguments = {"units": units, "times": times, "recalled": address_of(recalled)}
        arguments["reset"] = address_of(reset)
        arguments["extra"] = 0 if extra is None else address_of(extra)
        for item, count in table.blocks(batch, most):
            for name, state in zip(("state", "memory"), states, strict=False):
                arguments[name] = address_of(state) + 4 * item * units
            if lengths is not None:
                arguments["lengths"] = address_of(lengths) + item * lengths.itemsize
            for turn in table.loop(times):
                time = times - 1 - turn if op.reverse else turn
                for name, tensor in (("x", x), ("y", out)):
                    start = 4 * (time * batch + item) * tensor.shape[2]
                    arguments[name] = address_of(tensor) + start
                self._step(table, arguments | {"time": time, "batch": count}, weights, others[-2:])

    def _together(self, batch: int, units: int) -> int:
        """Choose how many sequences go through all their times together."""
        return min(TASK_CYCLES // (_CYCLES_PER_UNIT * units + 1), batch)

    def _step(self, table: Table, arguments: Arguments, weights: Array, last: list[Array]) -> None:
        """Record one time step. ``last`` holds the layer's last two operands."""
        units, count, gates = arguments["units"], arguments["batch"], self.head.gates
        cycles = _CYCLES_PER_UNIT * units * count

        def recall(source: str, gate: int) -> None:
            self.product.multiply(
                table,
                arguments[source],
                (count, units, units),
                4 * units,
                address_of(weights) + gate * weights.strides[0],
                origin=gate * units,
                out=arguments["recalled"],
                out_step=gates * units,
            )

        early = gates - (self.reset is not None)
        with table.shared(early * self.product.cycles(count, units, units)):
            for gate in table.loop(early):
                recall("state", gate)
        if self.reset is not None:
            table.call(self.reset, cycles, **arguments)
            recall("reset", gates - 1)
        table.call(self.advance, cycles, **arguments)

    def explain(self, out: Array, *arrays: Any) -> None:
        check_lengths(arrays[self.head.states + 2], len(out))


@register
class QuantisedRecurrence(Recurrence, kw_only=True):
    """The step of ``QuantisedLstmLayer``. Its weights are packed as those of an integer layer."""

    quantise: int
    packing: Packing

    def _together(self, batch: int, units: int) -> int:
        return batch  # They share the range of their state.

    def _step(self, table: Table, arguments: Arguments, weights: Array, last: list[Array]) -> None:
        units, count = arguments["units"], arguments["batch"]
        sizes = count * units, 1, 4, count * self.packing.stride(units) + ALIGNMENT, 4 * count + 4
        stored, zero, scale, packed, terms = (address_of(table.scratch(_BYTE, n)) for n in sizes)
        block = {"a": stored, "zero": zero, "scale": scale, "scales": address_of(last[0])}
        table.call(self.quantise, count * units, **arguments, **block, size=count * units)
        block.update(rows=count, depth=units, segments=1, origin=0, out_step=4 * units)
        block.update(out=arguments["recalled"], segment_offsets=table.hold(grid_offsets((), ())))
        block["offsets"] = table.hold(grid_offsets((count,), (units,)))
        block = self.packing.record(table, packed, terms, block)
        self.product.multiply_block(
            table, address_of(weights), weights.strides[1], 4 * units, **block
        )
        table.call(self.advance, _CYCLES_PER_UNIT * units * count, **arguments)
