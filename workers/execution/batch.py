"""A batch in its worker: joining the members' inputs, and dividing the outputs among them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trilane.runtime.errors import InvalidDataError, OperationFailedError
from trilane.runtime.protocol.worker import Run
from trilane.runtime.tensors import Array, check_shape, undeclared
from trilane.workers.backends.base import Checkpoint
from trilane.workers.execution.io_binding import Delivery, IoBinding
from trilane.workers.execution.loaded_model import LoadedModel


class RowsError(OperationFailedError):
    """A model's outputs cannot be divided, which is no one member's fault."""


class _Member(NamedTuple):
    binding: IoBinding
    inputs: Sequence[Array]
    rows: slice


class Batch:
    """Checks the members again, since the broker cannot see the shape of a tensor of strings."""

    def __init__(self, model: LoadedModel, max_rows: int) -> None:
        self._model, self._max_rows = model, max_rows
        self._members: dict[int, _Member] = {}
        self.left_out: dict[int, int] = {}
        """The rows of each request for which there was no room."""
        self._name, self._rows = "", 0
        self._forms: list[tuple[object, ...]] = []
        self._outputs: Sequence[Array] = ()

    def __len__(self) -> int:
        return len(self._members)

    def add(self, run: Run, binding: IoBinding) -> None:
        """Take a member, if it is like the others and there is room."""
        with binding.access():
            inputs = self._model.packing.unpack_inputs(binding.inputs)
        forms: list[tuple[object, ...]] = [(x.dtype, x.shape[1:]) for x in inputs]
        counts = {len(array) if array.ndim else 0 for array in inputs}
        count = counts.pop() if len(counts) == 1 else 0
        if not 0 < count <= self._max_rows or forms != (self._forms or forms):
            return
        if self._rows + count > self._max_rows:
            self.left_out[run.request] = count
            return
        self._members[run.request] = _Member(binding, inputs, slice(self._rows, self._rows + count))
        self._name, self._rows, self._forms = run.name, self._rows + count, forms

    def compute(self, checkpoint: Checkpoint) -> None:
        if not self._members:
            raise InvalidDataError("no member of the batch can be joined.")
        with contextlib.ExitStack() as stack:
            for member in self._members.values():
                stack.enter_context(member.binding.access())
            columns = zip(*(member.inputs for member in self._members.values()), strict=True)
            inputs = [np.concatenate(column) for column in columns]
        for spec, array in zip(self._model.callers.inputs, inputs, strict=False):
            check_shape(self._name, spec, array.shape)
        for array in inputs:
            array.setflags(write=False)
        self._outputs = self._model.run_unpacked(inputs, checkpoint)
        if not _have_rows(self._outputs, self._rows):
            error = self._describe_rows()
            self._blame_members(inputs, checkpoint)
            raise error

    def deliver(self, request: int) -> Delivery:
        binding, _, rows = self._members[request]
        arrays = self._model.packing.pack_outputs([array[rows] for array in self._outputs])
        with binding.access():
            return binding.deliver(arrays)

    def _describe_rows(self) -> RowsError:
        specs, shapes = self._model.callers.outputs, [array.shape for array in self._outputs]
        index = next(n for n, shape in enumerate(shapes) if shape[:1] != (self._rows,))
        spec = specs[index] if index < len(specs) else undeclared("output", index, "f")
        return RowsError(
            f"{self._name!r} was given a batch of {self._rows} rows, and its output "
            f"{spec.name!r} has shape {shapes[index]}. With max_batch, each output needs a row "
            "for each row of the inputs. Use the model without max_batch."
        )

    def _blame_members(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> None:
        """Raise if only some members lose rows when they run alone, as when a model drops NaNs."""
        verdicts = set()
        for _, _, rows in self._members.values():
            outputs = self._model.run_unpacked([array[rows] for array in inputs], checkpoint)
            verdicts.add(_have_rows(outputs, rows.stop - rows.start))
            if len(verdicts) > 1:
                raise InvalidDataError("the outputs for some members lack their rows.")


def _have_rows(outputs: Sequence[Array], count: int) -> bool:
    return all(array.shape[:1] == (count,) for array in outputs)
