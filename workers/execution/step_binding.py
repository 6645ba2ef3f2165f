"""Binding a step of a session, whose state's outputs become inputs of the next step.

The pairs come from the client unchecked, so nothing here trusts them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.protocol.records import UNCHANGED
from trilane.runtime.protocol.worker import Run
from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import Array, Signature, fits
from trilane.workers.backends.base import Places
from trilane.workers.compute.native.loader import address_of
from trilane.workers.execution.io_binding import Delivery, IoBinding, Placed, Settled
from trilane.workers.execution.segments import Segment


class StepBinding(IoBinding):
    """A binding that copies no state which is unchanged, or was computed in its slot."""

    def __init__(
        self,
        run: Run,
        signature: Signature,
        segments: Mapping[tuple[int, int], Segment],
        max_spill_bytes: int,
    ) -> None:
        super().__init__(run, signature, segments, max_spill_bytes)
        self._signature = signature
        self._check_pairs()
        self.places = self._places()
        self._state = [(out, self.inputs[i], place) for out, (i, place) in self.places.items()]

    def deliver(self, arrays: Sequence[Array], settled: Settled = None) -> Delivery:
        if len(arrays) != len(self._declared):
            self._specs_of(arrays)  # This says what was promised.
        found: dict[int, int | None] = {}
        for out, present, place in self._state:
            if (array := arrays[out]) is present:
                found[out] = UNCHANGED
            elif array.base is not None and array.flags.c_contiguous:
                address = address_of(array)
                if array.shape == present.shape and address == address_of(present):
                    found[out] = UNCHANGED
                elif address == address_of(place) and array.nbytes <= len(place):
                    found[out] = None
        return IoBinding.deliver(self, arrays, found)

    def _place_all(self, arrays: Sequence[Array], settled: Settled) -> Placed:
        specs = self._signature.inputs
        for out, index in self._run.state:
            if not fits(specs[index].shape, arrays[out].shape):
                raise InvalidDataError(
                    f"output {self._declared[out].name!r} of {self._run.name!r} has shape "
                    f"{arrays[out].shape}, so it cannot be the next {specs[index].name!r}, which "
                    f"needs shape {specs[index].shape}."
                )
        return super()._place_all(arrays, settled)

    def _check_pairs(self) -> None:
        run, (inputs, outputs) = self._run, self._signature
        if run.burst or run.profile_runs or run.generates:
            raise InvalidArgumentError("a burst, a profile or a generator cannot have state.")
        if any(len(set(side)) != len(run.state) for side in zip(*run.state, strict=True)):
            raise InvalidDataError("the request's state names a tensor twice.")
        for out, index in run.state:
            if out >= len(outputs) or index >= len(inputs):
                raise InvalidDataError(
                    f"{run.name!r} declares {len(inputs)} inputs and {len(outputs)} outputs, "
                    f"but the request's state goes from output {out} to input {index}."
                )
            if outputs[out].dtype != inputs[index].dtype or inputs[index].dtype.names:
                raise InvalidDataError(
                    f"output {outputs[out].name!r} of {run.name!r} cannot be the next "
                    f"{inputs[index].name!r}: state is numbers, of one type on both sides."
                )

    def _places(self) -> Places:
        run, places = self._run, {}
        wholes = {
            number: np.frombuffer(self._segments[run.client, number].mapping, np.uint8)
            for number in {run.outputs[out].segment for out, _ in run.state}
        }
        for out, index in run.state:
            slot = run.outputs[out]
            place = wholes[slot.segment][slot.offset : slot.offset + slot.size]
            if len(place) != slot.size or slot.offset % ALIGNMENT or not place.flags.writeable:
                raise InvalidDataError(
                    f"the slot for the state {self._declared[out].name!r} must lie inside a "
                    f"writable segment, and be aligned to {ALIGNMENT} bytes."
                )
            places[out] = index, place
        return places
