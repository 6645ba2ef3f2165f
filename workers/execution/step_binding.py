"""Binding a step of a session, whose state's outputs become inputs of the next step.

The pairs come from the client unchecked, so nothing here trusts them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.protocol.worker import Run
from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import Array, Signature, TensorSpec, fits
from trilane.workers.backends.base import Places
from trilane.workers.execution.io_binding import Delivery, IoBinding
from trilane.workers.execution.segments import Segment

_SMALL_BYTES = 4096
"""Copying so much onto itself costs less than finding out that it is in place."""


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
        self.places: Places = {out: (index, self._slot_of(out)) for out, index in run.state}
        self._presents = [(out, self.inputs[index]) for out, index in run.state]
        self._copies: list[tuple[int, Array, bool]] = []

    def deliver(self, arrays: Sequence[Array]) -> Delivery:
        if len(arrays) != len(self._declared):
            self._specs_of(arrays)  # This says what was promised.
        forms: list[object] = [(array.shape, array.dtype) for array in arrays]
        for out, present in self._presents:
            if (array := arrays[out]) is present or _is_view_of(array, present):
                forms[out] = None
        outputs, copies, spill = self._outputs, self._copies, None
        if forms != self._forms:
            self._check_shapes(arrays)
            unchanged = {out: present for out, present in self._presents if forms[out] is None}
            outputs, targets, spill = self._place_all(arrays, unchanged)
            copies = [
                (index, target, index in self.places and target.nbytes > _SMALL_BYTES)
                for index, target in enumerate(targets)
                if index not in unchanged
            ]
            if spill is None:
                self._forms, self._outputs, self._copies = forms, outputs, copies
        for index, target, is_large_state in copies:
            if not (is_large_state and _is_view_of(arrays[index], target)):
                target[...] = arrays[index]
        return outputs, spill

    def _check_shapes(self, arrays: Sequence[Array]) -> None:
        for out, index in self._run.state:
            spec = self._signature.inputs[index]
            if not fits(spec.shape, arrays[out].shape):
                raise InvalidDataError(
                    f"output {self._declared[out].name!r} of {self._run.name!r} has shape "
                    f"{arrays[out].shape}, so it cannot be the next {spec.name!r}, which needs "
                    f"shape {spec.shape}."
                )

    def _check_pairs(self) -> None:
        run, (inputs, outputs) = self._run, self._signature
        if run.burst or run.profile_runs:
            raise InvalidArgumentError("a burst or a profile cannot have state.")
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

    def _slot_of(self, out: int) -> Array:
        slot, name = self._run.outputs[out], self._declared[out].name
        segment = self._segments[self._run.client, slot.segment]
        place = segment.view(TensorSpec(name, None, np.uint8), (slot.size,), slot.offset)
        if not place.flags.writeable or slot.offset % ALIGNMENT:
            raise InvalidDataError(
                f"the slot for the state {name!r} must be writable, and aligned to "
                f"{ALIGNMENT} bytes."
            )
        return place


def _is_view_of(array: Array, contiguous: Array) -> bool:
    """Whether an array has just the bytes of another, with its shape and type."""
    return (
        array.base is not None
        and array.shape == contiguous.shape
        and np.may_share_memory(array, contiguous)
        and array.dtype == contiguous.dtype
        and array.flags.c_contiguous
        and array.ctypes.data == contiguous.ctypes.data
    )
